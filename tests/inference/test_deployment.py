"""Tests that `predict`, `export` and the MLflow model reproduce the checkpoint's outputs, and tests of `refit`."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

import headsweep
import probe_data
from commands import load_mlflow_model
from headsweep import InputError
from headsweep.config.sweep_file import load_sweep_file
from headsweep.sweep.plan import create_plan
from headsweep_trainers import confhead, regressor, uncertainty
from headsweep_trainers.probe import load_probe
from in_process import train_and_store_sweep
from samples import DIGITS, ROOT, make_contract_case, write_behavior_sweep, write_sweep

pytestmark = pytest.mark.extended


def write_unlabeled_arrays(directory, names):
    """Copy the arrays in `names` to unlabeled files. Return their directory and one stacked tensor per name."""
    files = sorted((directory / "data").glob("*/*.npz"))[:5]
    (directory / "raw").mkdir()
    for index, file in enumerate(files):
        np.savez(directory / f"raw/{index}.npz", **{name: np.load(file)[name] for name in names})
    return directory / "raw", *(
        torch.tensor(np.stack([np.load(file)[name] for file in files])).float() for name in names
    )


def make_confhead_case(directory, best):
    raw, x = write_unlabeled_arrays(directory, ["inputs"])
    return raw, x.numpy(), [x], confhead.load_head(best)[0].p_error(x)


def make_uncertainty_case(directory, best):
    raw, x, sigma = write_unlabeled_arrays(directory, ["x0_pred", "sigma"])
    joined = torch.cat([x, sigma.view(-1, 1, 1, 1, 1).expand_as(x[:, :1])], 1)
    return raw, joined.numpy(), [joined], uncertainty.load_head(best)(x, sigma)


def make_regressor_case(directory, best):
    table = pd.read_csv(directory / "data.csv")[:6].drop(columns="action")
    x = torch.tensor(table.state.to_numpy("float32")).unfold(0, 2, 1)[..., None].contiguous()
    noise = torch.randn(1, 8, 4, 1, generator=torch.Generator().manual_seed(0)).repeat(5, 1, 1, 1)
    return (
        probe_data.write_csv(table, directory / "raw.csv"),
        x.numpy(),
        [x, noise],
        regressor.load_policy(best).denoise(x, noise),
    )


def make_digits_case(directory, best):
    x, w = torch.tensor(load_digits().data[:5] / 16).float(), torch.load(best)["model"]
    np.save(directory / "raw.npy", x.double())
    return (
        directory / "raw.npy",
        x.numpy(),
        [x],
        (x @ w["0.weight"].T + w["0.bias"]).relu() @ w["3.weight"].T + w["3.bias"],
    )


def make_probe_case(directory, best):
    """Return the probe's inputs and its expected output, computed directly with `transformers`."""
    from transformers import AutoModel, AutoTokenizer

    table, w = probe_data.make_text_table(5)[["text"]], torch.load(best)["head"]
    tokens = AutoTokenizer.from_pretrained(directory / "bert")(table.text.tolist(), padding=True, return_tensors="pt")
    cls_features = AutoModel.from_pretrained(directory / "bert")(**tokens, output_hidden_states=True).hidden_states[1][
        :, 0
    ]
    expected = ((cls_features - w["mean"]) / w["std"] @ w["net.1.weight"].T + w["net.1.bias"]).softmax(1)
    inputs = [tokens["input_ids"], tokens["attention_mask"]]
    return probe_data.write_csv(table, directory / "raw.csv"), table.text.to_numpy(str), inputs, expected


def make_probe_of_images_case(directory, best):
    probe, files = load_probe(best), sorted(map(str, (directory / "data/red").iterdir()))
    return directory / "data/red", np.array(files), [probe.backbone.read(files)["pixel_values"]], probe.predict(files)


def make_sweep_settings(name, directory):
    if name == "probe":
        data = {"path": probe_data.write_csv(probe_data.make_text_table(), directory / "data.csv")}
        data["backbone"] = probe_data.save_text_backbone(directory / "bert")
        return {"trainer": name, "data": data, "parameters": {"epochs": 2, "layer": 1, "pooling": "cls"}}
    if name == "probe_of_images":
        data = {
            "path": probe_data.write_images(directory / "data", 5),
            "backbone": probe_data.save_image_backbone(directory / "vit"),
        }
        return {"trainer": "probe", "data": data, "parameters": {"epochs": 2, "pooling": "both", "widths": [4]}}
    content = make_contract_case(name, directory)[0]
    content["parameters"] |= {"use_sigma": True} if name == "uncertainty" else {}
    return content


@pytest.mark.parametrize("name", ["confhead", "uncertainty", "regressor", "digits", "probe", "probe_of_images"])
def test_deployed_formats_match_checkpoint(tmp_path, monkeypatch, name):
    directory = train_and_store_sweep(write_sweep(tmp_path, **make_sweep_settings(name, tmp_path)), [{}])
    checkpoint_path = Path(directory.get_trial_directory(directory.read_trials()[0].id).location, "best.pt")
    custom_trainer = DIGITS if name == "digits" else None
    with torch.no_grad():
        input_path, mlflow_input, inputs, expected = globals()[f"make_{name}_case"](tmp_path, checkpoint_path)

    def assert_matches_expected(actual):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-4)

    assert headsweep.predict(checkpoint_path, input_path, tmp_path / "out.npy", custom_trainer) == 5
    assert_matches_expected(np.load(tmp_path / "out.npy"))

    headsweep.export(checkpoint_path, tmp_path / "model.pt2", "pt2", custom_trainer)
    assert_matches_expected(torch.export.load(tmp_path / "model.pt2").module()(*inputs).detach())
    names = headsweep.export(checkpoint_path, tmp_path / "model.onnx", "onnx", custom_trainer)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_matches_expected(session.run(None, {key: x.numpy() for key, x in zip(names, inputs, strict=True)})[0])
    assert len(session.run(None, {key: x[:1].numpy() for key, x in zip(names, inputs, strict=True)})[0]) == 1

    assert_matches_expected(load_mlflow_model(directory, monkeypatch).predict(mlflow_input))

    if name == "regressor":
        headsweep.predict(checkpoint_path, input_path, tmp_path / "out.csv")
        table = pd.read_csv(tmp_path / "out.csv")
        assert table.step.tolist() == [1, 2, 3, 4, 5]
        np.testing.assert_allclose([*map(json.loads, table.prediction)], expected.mean(1)[..., 0], rtol=1e-4)


def test_predict_preserves_row_order_and_never_overwrites(tmp_path):
    path = write_sweep(tmp_path, trainer=DIGITS, parameters={"epochs": 4, "lr": 0.02})
    train_and_store_sweep(path, [{}])
    headsweep.predict(path, "example", tmp_path / "all.npz")
    assert (np.load(tmp_path / "all.npz")["prediction"].argmax(1) == load_digits().target).mean() > 0.9
    with pytest.raises(InputError, match="exists"):
        headsweep.predict(path, "example", path.parent / "all.npz")
    with pytest.raises(InputError, match="generates or locates its data"):
        headsweep.predict(path, path, tmp_path / "other.csv")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["all.npz", "runs", "sweep.yaml"]


def test_predict_applies_prepare_and_rejects_augmentation(tmp_path):
    path = write_behavior_sweep(tmp_path / "a", "InputScalingInPrepare", parameters={"lr": 0.05})
    loss = headsweep.results(train_and_store_sweep(path, [{}]).location).dev_loss[0]
    headsweep.predict(path, "example", tmp_path / "p.csv")
    predicted = pd.read_csv(tmp_path / "p.csv").query("split == 'dev'")
    targets = create_plan(load_sweep_file(path)).split.dev[:][1]
    assert ((predicted.prediction - targets[:, 0].numpy()) ** 2).mean() == pytest.approx(loss, rel=1e-4)
    train_and_store_sweep(
        path := write_sweep(tmp_path / "b", trainer=f"{ROOT}/examples/cnn.py:CNN", parameters={"epochs": 1}), [{}]
    )
    with pytest.raises(InputError, match="augments these examples at random"):
        headsweep.predict(path, "example", tmp_path / "q.csv")


def test_refit_equals_trial_on_train_and_dev_and_resumes_after_interruption(tmp_path, monkeypatch):
    from headsweep.training.loop import Pack

    path = write_behavior_sweep(tmp_path / "a", "ValidTrainer", parameters={"lr": 0.05})
    best_epoch = headsweep.results(train_and_store_sweep(path, [{}]).location).best_epoch[0]
    run_epoch, epochs = Pack.run_epoch, []

    def run_epoch_with_interrupt(pack, progress):
        epochs.append(None)
        return run_epoch(pack, progress) if len(epochs) != 2 else raise_interrupt()

    def raise_interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Pack, "run_epoch", run_epoch_with_interrupt)
        with pytest.raises(KeyboardInterrupt):
            headsweep.refit(path)
        result = headsweep.refit(path)
        assert headsweep.refit(path) == result
    assert (result["epochs"], len(epochs)) == (best_epoch, best_epoch + 1) == (3, 4)
    joined = train_and_store_sweep(write_behavior_sweep(tmp_path / "b", "TrainDevUnion", parameters={"lr": 0.05}), [{}])
    expected = torch.load(f"{joined.get_trial_directory(joined.read_trials()[0].id).location}/best.pt")["model"]
    torch.testing.assert_close(torch.load(result["checkpoint"])["model"], expected)


def test_folds_hold_out_each_group_once_and_trainer_ignoring_folds_is_rejected(tmp_path):
    from headsweep.data.loading import open_data

    plan = create_plan(
        load_sweep_file(write_sweep(tmp_path, trainer=DIGITS, data={"path": "example", "folds": 4}, seeds=2))
    )
    folds = [open_data(plan.definition.trainer_class, plan.sweep.data, fold=fold)[1].dev_groups for fold in range(4)]
    assert (sorted(group for fold in folds for group in fold), plan.identity.replicate_count) == (list(range(18)), 8)
    with pytest.raises(InputError, match="the same dev data for each fold"):
        create_plan(
            load_sweep_file(write_behavior_sweep(tmp_path, "ValidTrainer", data={"path": "example", "folds": 4}))
        )
