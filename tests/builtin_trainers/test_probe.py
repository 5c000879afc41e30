"""Tests of the probe trainer: input formats, splitting, loss, metrics and backbones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics

import headsweep
import probe_data
from commands import read_results, run_cli
from headsweep import InputError
from headsweep.config.sweep_file import load_sweep_file
from headsweep.sweep.plan import create_plan
from headsweep_trainers.probe import backbone, load_probe, scores
from headsweep_trainers.probe.examples import Examples
from headsweep_trainers.probe.settings import Data
from headsweep_trainers.probe.splitting import split_examples
from in_process import train_trials
from probe_data import make_numeric_table, write_csv
from samples import write_sweep

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backbones")
    return {
        "image": probe_data.save_image_backbone(directory / "vit"),
        "text": probe_data.save_text_backbone(directory / "bert"),
    }


def create_probe_plan(directory, path, **data):
    return create_plan(load_sweep_file(write_sweep(directory, trainer="probe", data={"path": str(path), **data})))


def get_dev_labels_and_features(plan):
    prepared = plan.trainer.get_prepared_data()
    features = prepared.features.gather_rows(prepared.get_output_names(-1, "auto"), plan.split.dev.tensors[0])
    return [name.casefold() for name in plan.trainer.classes], plan.split.dev.tensors[1].tolist(), features.tolist()


def test_image_directory_sweep_predicts_new_images(tmp_path, backbones):
    probe_data.write_images(tmp_path / "photos")
    probe_data.write_images(tmp_path / "new", 2, seed=1)
    shutil.copytree(backbones["image"], tmp_path / "vit")
    (tmp_path / "colours.yaml").write_text(
        "trainer: probe\ndata: {path: photos, backbone: vit, folds: 3}\n"
        "parameters:\n  batch_size: 8\n  lr: 0.03\n  layer: {values: [1, -1]}\n"
    )
    output = run_cli("run", "colours.yaml", cwd=tmp_path).stdout
    assert "as the mean of 3 folds" in output and "a linear model on the default features" in output
    (row, _) = read_results(tmp_path / "runs/colours")
    checkpoints = [torch.load(f"{replicate['dir']}/best.pt") for replicate in row["replicates"]]
    assert [checkpoint["headsweep"]["fold"] for checkpoint in checkpoints] == [0, 1, 2]
    assert (checkpoints[0]["classes"], len(checkpoints[0]["head"])) == (["blue", "green", "red"], 4)
    for replicate in row["replicates"]:  # Each replicate is evaluated on its own fold.
        scored = headsweep.evaluate(f"{replicate['dir']}/best.pt", tmp_path / "photos").set_index("metric").value
        assert scored["dev_loss"] == pytest.approx(replicate["metrics"]["dev_loss"], rel=1e-4)
    assert len({replicate["metrics"]["dev_loss_linear"] for replicate in row["replicates"]}) == 3

    run_cli("predict", "colours.yaml", "--data", "new", "--out", "new.csv", cwd=tmp_path)
    table = pd.read_csv(tmp_path / "new.csv")
    assert table.prediction.tolist() == [Path(path).parent.name for path in table.path] and len(table) == 6
    with open(tmp_path / "vit/config.json", "a") as file:
        file.write("\n")
    with pytest.raises(InputError, match="do not match the revision"):
        load_probe(f"{row['dir']}/best.pt")


def test_backbone_runs_once_per_example_and_second_sweep_uses_cache(tmp_path, backbones, monkeypatch):
    batch_sizes, pooled = [], backbone.Backbone.compute_pooled_outputs
    monkeypatch.setattr(
        backbone.Backbone,
        "compute_pooled_outputs",
        lambda instance, x, *mask: batch_sizes.append(len(x)) or pooled(instance, x, *mask),
    )
    data = {"path": write_csv(probe_data.make_text_table(61), tmp_path / "texts.csv"), "backbone": backbones["text"]}
    first = train_trials(write_sweep(tmp_path, trainer="probe", data=data), [{"layer": 0}, {"pooling": "both"}])
    assert (sum(batch_sizes), [result.error for _, result in first]) == (61, [None, None])
    train_trials(write_sweep(tmp_path, trainer="probe", data=data | {"split_seed": 1}), [{"layer": 1}], "second")
    assert sum(batch_sizes) == 61


def test_features_are_invariant_to_padding(backbones):
    model = backbone.Backbone(backbones["text"], "", "text", 99, False)
    texts = probe_data.make_text_table(5).text.tolist()
    torch.testing.assert_close(model(texts)["2/mean"], torch.cat([model([text])["2/mean"] for text in texts]))


@pytest.mark.parametrize("form", ["semicolons", "title", "case", "xlsx", "parquet", "npz", "id"])
def test_table_formats_load_identically(tmp_path, form):
    table, path, settings = make_numeric_table(), tmp_path / "other.csv", {}
    expected = get_dev_labels_and_features(create_probe_plan(tmp_path, write_csv(table, tmp_path / "clean.csv")))
    match form:
        case "semicolons":
            write_csv(table, path, sep=";", decimal=",", encoding="utf-8-sig")
        case "title":
            path.write_text(f"My measurements\n\n{table.to_csv(index=False)}\n,,,\n")
        case "case":
            write_csv(table.assign(label=table.label.mask(table.index % 9 == 0, table.label.str.upper() + " ")), path)
            settings = {"label_case": "merge"}
        case "xlsx":
            table.rename(columns=str.upper).to_excel(path := tmp_path / "other.xlsx", index=False)
        case "parquet":
            table[["label"]].assign(e=list(table[["a", "b", "c"]].to_numpy())).to_parquet(
                path := tmp_path / "e.parquet"
            )
        case "npz":
            np.savez(path := tmp_path / "e.npz", x=table[["a", "b", "c"]], y=table.label.to_numpy(str))
        case "id":
            table.assign(ID=range(len(table))).to_csv(path)
    assert get_dev_labels_and_features(create_probe_plan(tmp_path, path, **settings)) == expected


def test_predefined_splits_are_preserved_and_test_split_does_not_affect_training(tmp_path):
    table, histories = make_numeric_table(), []
    for name, scale in (("one", 1), ("other", 100)):
        (tmp_path / name).mkdir()
        splits = {"Train": table[:80], "val": table[80:100], "test": table[100:].assign(a=table.a * scale)}
        for split_name, rows in splits.items():
            write_csv(rows, tmp_path / name / f"{split_name}.csv")
        assert [len(create_probe_plan(tmp_path, name).split.part(x)) for x in ("train", "dev", "test")] == [80, 20, 20]
        histories.append(train_trials(tmp_path / "sweep.yaml", [{"epochs": 2}], name)[0][1].history[-1])
    assert all(histories[0][key] == histories[1][key] for key in ("dev_loss", "dev_loss_linear", "train_loss"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign(label=x.label.mask(x.index == 5, "odd")), "the class odd has one example"),
        (lambda x: x.assign(label=x.label.mask(x.index == 5, "")), "line 7, column label: the value is missing"),
        (lambda x: x.assign(b=x.b.mask(x.index == 3)), "line 5, column b: the value is missing"),
        (lambda x: x.assign(label=["NA", *[0, 1] * 59, "NA"]), "line 2, column label: 'NA' is a missing value"),
        (lambda x: x.assign(note="some words"), "column note: .* set data.backbone"),
        (lambda x: x.rename(columns={"label": "kind"}), "data.target: no default column .* a, b, c, kind"),
        (lambda x: x.assign(label=range(len(x))), "120 distinct integers. Set it to `classify` or `regress`"),
        (lambda x: x.assign(split="holdout"), "'holdout' is not train, validation or test"),
    ],
)
def test_invalid_table_error_includes_location_and_cause(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        create_probe_plan(tmp_path, write_csv(change(make_numeric_table()), tmp_path / "bad.csv"))


def test_corrupt_image_is_reported_and_hub_code_never_runs(tmp_path, backbones):
    directory = Path(probe_data.write_images(tmp_path / "photos", 3))
    custom_backbone = Path(shutil.copytree(backbones["image"], tmp_path / "own"))
    (custom_backbone / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (custom_backbone / "config.json").write_text(
        json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}})
    )
    with pytest.raises(InputError, match="requires trust_remote_code"):
        create_probe_plan(tmp_path, directory, backbone=str(custom_backbone))
    assert not (tmp_path / "ran").exists()
    (directory / "red/1.PNG").write_bytes((directory / "red/1.PNG").read_bytes()[:200])
    with pytest.raises(InputError, match=r"red/1\.PNG is corrupt"):
        create_probe_plan(tmp_path, directory, backbone=backbones["image"])


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 14), st.integers(0, 40)), min_size=30, max_size=90),
    st.integers(0, 9),
    st.sampled_from([None, 3]),
)
def test_train_and_dev_share_no_group_or_duplicate(rows, seed, folds):
    targets, groups, texts = map(np.array, zip(*rows, strict=True))
    texts = [f"{group // 2} {text}" for group, text in zip(groups, texts, strict=True)]
    examples, dev_indices = Examples("text", texts, [], groups=pd.Series(groups)), []
    for fold in range(folds or 1):
        data = Data(path="", split_seed=seed, folds=folds)
        data._fold = fold
        try:
            parts = split_examples(examples, targets, ["a", "b", "c"], data)
        except InputError:
            assume(False)
        excluded_indices = set(range(len(rows))).difference(parts.train, parts.dev)
        assert len(parts.dev) and {texts[row] for row in excluded_indices} <= {texts[row] for row in parts.dev}
        for keys in (groups, np.array(texts)):
            assert not set(keys[parts.train]) & set(keys[parts.dev])
        dev_indices += parts.dev.tolist()
    assert len(dev_indices) == len(set(dev_indices))


def test_frequent_text_does_not_merge_groups():
    texts = ["thanks" if row % 7 == 0 else str(row) for row in range(2000)]
    examples = Examples("text", texts, [], groups=pd.Series(np.arange(2000) // 10))
    assert len(split_examples(examples, np.arange(2000) % 2, ["a", "b"], Data(path="")).dev) == 200


def test_alternative_split_names_are_recognized(tmp_path, backbones):
    for seed, name in enumerate(["training_set", "seg_test"]):
        probe_data.write_images(tmp_path / "photos" / name, 3, seed)
    probe_plan = create_probe_plan(tmp_path, "photos", backbone=backbones["image"])
    assert (probe_plan.trainer.classes, len(probe_plan.split.test)) == (["blue", "green", "red"], 9)

    table = make_numeric_table().assign(group=np.arange(120) % 30)
    (tmp_path / "tables").mkdir()
    for name, rows in {"train": table[:100], "test": table[100:], "notes": table[:1]}.items():
        write_csv(rows, tmp_path / f"tables/{name}.csv")
    first_note, second_note = create_probe_plan(tmp_path, "tables").split.notes
    assert "notes.csv is ignored" in first_note and second_note.startswith(
        "20 test example(s) have a duplicate or their group"
    )
    write_csv(table[100:].drop(columns="c"), tmp_path / "tables/test.csv")
    with pytest.raises(InputError, match=r"test\.csv has no column c"):
        create_probe_plan(tmp_path, "tables")


def test_decimal_point_is_not_thousands_separator_and_inputs_can_be_overridden(tmp_path):
    table = make_numeric_table().assign(label=np.tile([1.25, 2.5, 3.75], 40))
    assert (
        create_probe_plan(tmp_path, write_csv(table, tmp_path / "t.csv", float_format="%.3f")).trainer.classes is None
    )
    ((directory, _),) = train_trials(tmp_path / "sweep.yaml", [{"epochs": 1}])
    renamed_path = write_csv(table.rename(columns={"a": "z"}), tmp_path / "other.csv")
    headsweep.predict(
        directory / "best.pt", renamed_path, tmp_path / "p.npy", overrides={"data.inputs": ["z", "b", "c"]}
    )
    expected = load_probe(directory / "best.pt").predict(table[["a", "b", "c"]])
    np.testing.assert_allclose(np.load(tmp_path / "p.npy"), expected, rtol=1e-5)


def test_split_is_stratified():
    targets = np.repeat([0, 1, 2], [200, 50, 4])
    examples = Examples("text", list(map(str, range(254))), [])
    assert np.bincount(targets[split_examples(examples, targets, list("abc"), Data(path="")).dev]).tolist() == [
        20,
        5,
        1,
    ]


def test_loss_and_metrics_match_pytorch_and_scikit_learn(tmp_path):
    probe_plan = create_probe_plan(tmp_path, write_csv(make_numeric_table(400), tmp_path / "t.csv"), dev_fraction=0.4)
    trainer = probe_plan.trainer
    params = probe_plan.trainer.Params(class_weight="balanced", label_smoothing=0.2, widths=[5])
    model, batch = trainer.model(params), trainer.prepare(probe_plan.split.dev.tensors, [params], False)
    logits, targets = model(batch["numbers"]).detach(), batch["target"]
    weights = 1 / probe_plan.split.train.tensors[1].bincount()
    assert torch.div(*trainer.loss(model, batch, params)).item() == pytest.approx(
        F.cross_entropy(logits, targets, weights, label_smoothing=0.2).item(), rel=1e-5
    )
    actual = trainer.summarise(scores.measure_outputs(logits, targets, None) | {"target": targets}, params)
    assert [actual[f"dev_{name}"] for name in ("accuracy", "macro_f1", "loss")] == pytest.approx(
        [
            metrics.accuracy_score(targets, logits.argmax(1)),
            metrics.f1_score(targets, logits.argmax(1), average="macro"),
            metrics.log_loss(targets, logits.softmax(1)),
        ],
        rel=1e-5,
    )


def test_regression_is_scored_in_target_units_and_beats_linear_baseline(tmp_path):
    table = make_numeric_table(600, regress=True)
    probe_plan = create_probe_plan(tmp_path, write_csv(table, tmp_path / "t.csv"))
    assert probe_plan.definition.objective.metric == "dev_mae"
    ((directory, result),) = train_trials(tmp_path / "sweep.yaml", [{"widths": [32], "lr": 0.03, "epochs": 20}])
    best, dev = min(result.history, key=lambda epoch: epoch["dev_mae"]), table.iloc[probe_plan.split.dev.tensors[0]]
    predicted = load_probe(directory / "best.pt").predict(dev[["a", "b", "c"]])
    expected = [metrics.mean_absolute_error(dev.label, predicted), metrics.r2_score(dev.label, predicted)]
    assert [best["dev_mae"], best["dev_r2"]] == pytest.approx(expected, rel=1e-3)
    assert best["dev_mae"] < best["dev_mae_linear"] / 3
