import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

import headsweep
from headsweep import InputError
from headsweep.devices.hardware import Hardware
from headsweep_trainers import sparsification
from headsweep_trainers.confhead import ConfHead, fast_layers, load_head, metrics, sparse_layers
from headsweep_trainers.npz import read_validated_npz
from in_process import DEVICES, assert_histories_close, needs_gpu, train_trials
from samples import write_npz_images, write_sweep


def test_default_head_has_94657_parameters():
    head = ConfHead(68)
    assert sum(weight.numel() for weight in head.parameters()) == 94_657
    assert [key for key in head.state_dict() if "bias" not in key] == [
        "mean",
        "std",
        *(f"net.{n}.weight" for n in (0, 2, 4, 6)),
    ]


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=2).filter(lambda c: len({y for _, y in c}) == 2))
def test_auroc_and_auprc_match_scikit_learn_with_ties(cells):
    scores, labels = zip(*cells, strict=True)
    counts = metrics.count_labels_by_score(torch.tensor(scores).float(), torch.tensor(labels))
    assert metrics.compute_auroc(*counts).item() == pytest.approx(roc_auc_score(labels, scores))
    assert metrics.compute_auprc(*counts).item() == pytest.approx(average_precision_score(labels, scores))


def compute_reference_curve(scores, errors):
    ranked = [
        error
        for _, error in sorted(zip(scores, errors, strict=True), key=lambda cell: cell[0])
        if not math.isnan(error)
    ]
    return np.array([np.mean(ranked[: len(ranked) - k * len(ranked) // 50]) for k in range(50)])


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0, 9, width=32) | st.just(math.nan)), max_size=120))
def test_sparsification_curve_matches_reference(cells):
    scores, errors = zip(*cells, (2, 1.0), strict=True)
    curve = sparsification.compute_curve(torch.tensor([scores]).float(), torch.tensor([errors]))[0]
    assert curve.tolist() == pytest.approx(compute_reference_curve(scores, errors))
    assert (curve >= sparsification.compute_oracle_curve(torch.tensor([errors]))[0] - 1e-9).all()


def test_constant_score_has_zero_sparsification_gain():
    error = torch.rand(200, 500, generator=torch.Generator().manual_seed(0))
    curve = sparsification.compute_curve(torch.zeros_like(error), error).mean(0)
    assert abs(curve[0] - curve.mean()) < 0.005


def test_metrics_match_recomputation_from_loaded_head(tmp_path):
    data = {"path": write_npz_images(tmp_path / "data", (40, 12), (3, 30, 30)), "dev_fraction": 0.5, "eval_tau": 0.07}
    parameters = {"widths": [8], "tau": 0.15, "class_weight": 6, "lr": 0.02, "epochs": 40, "batch_size": 4}
    path = write_sweep(tmp_path, trainer="confhead", data=data, metric="dev_loss", parameters=parameters)
    ((directory, outcome),) = train_trials(path, [{}])
    head, inputs, fields = load_head(directory / "best.pt")
    assert (inputs["labels"]["tau"], fields["pos_weight"], head.training) == (0.15, 6, False)
    (group,) = headsweep.hold_out(["g0", "g1"], headsweep.Data(path="", dev_fraction=0.5))
    files = [np.load(file) for file in (tmp_path / "data" / group).iterdir()]
    x, error = (np.stack([file[name] for file in files]) for name in ("inputs", "error"))
    p_error, is_labelled = head.p_error(torch.tensor(x)).detach().numpy()[:, 0], ~np.isnan(error)
    curves = [
        (compute_reference_curve(p[s], e[s]), compute_reference_curve(e[s], e[s]))
        for p, e, s in zip(p_error, error, is_labelled, strict=True)
        if s.any()
    ]
    p, e = p_error[is_labelled], error[is_labelled]
    bins = np.minimum(p * 15, 14).astype(int)
    expected = {
        "dev_ause": np.mean([curve - best for curve, best in curves]),
        "dev_aurg": np.mean([curve[0] - curve.mean() for curve, _ in curves]),
        "dev_auroc": roc_auc_score(e > 0.07, p),
        "dev_auprc": average_precision_score(e > 0.07, p),
        "dev_brier": brier_score_loss(e > 0.15, p),
        "dev_ece": np.abs(np.bincount(bins, p - (e > 0.15))).sum() / len(p),
    }
    best = outcome.history[fields["epoch"] - 1]
    assert {name: best[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    # `p_error` corrects for `class_weight`, so it is a calibrated probability, unlike the sigmoid of the logits.
    assert abs(p.mean() - (e > 0.15).mean()) < 0.03 < 0.1 < head(torch.tensor(x)).sigmoid().mean() - (e > 0.15).mean()


def test_normalization_statistics_use_only_train_split(tmp_path):
    data = write_npz_images(tmp_path / "data")
    (group,) = headsweep.hold_out([f"g{n}" for n in range(4)], headsweep.Data(path=""))
    for file in (tmp_path / "data").glob("*/*.npz"):
        arrays = dict(np.load(file))
        arrays["inputs"][1] = 1000 if file.parent.name == group else 0.1
        np.savez(file, **arrays)
    ((directory, _),) = train_trials(
        write_sweep(tmp_path, trainer="confhead", data=data), [{"epochs": 1, "widths": [2]}]
    )
    head = load_head(directory)[0]
    assert (head.mean[1].item(), head.std[1].item()) == pytest.approx((0.1, 1))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"inputs": np.zeros((3, 12, 10))}, "has no array named error"),
        ({"inputs": np.zeros((4, 12, 10)), "error": np.zeros((12, 10))}, r"inputs has shape \(4, 12, 10\)"),
        ({"inputs": np.zeros((3, 12, 10)), "error": np.zeros((10, 12))}, "error has shape"),
        ({"inputs": np.full((3, 12, 10), np.nan), "error": np.zeros((12, 10))}, r"inputs is nan at \(0, 0, 0\)"),
        ({"inputs": np.zeros((3, 12, 10)), "error": -np.ones((12, 10))}, "NaN for no label"),
        ({"inputs": np.array([print]), "error": np.zeros((12, 10))}, "plain numeric arrays"),
    ],
)
def test_invalid_file_error_includes_file_name(tmp_path, arrays, message):
    data = write_npz_images(tmp_path / "data")
    for group in range(4):
        np.savez(tmp_path / "data" / f"g{group}" / "bad.npz", **arrays)
    with pytest.raises(InputError, match=rf"bad\.npz.*{message}"):
        headsweep.check(write_sweep(tmp_path, trainer="confhead", data=data))


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_checkpoint_loading_executes_no_code(tmp_path):
    torch.save({"head": FileCreatingPayload(str(tmp_path / "ran"))}, tmp_path / "pickled.pt")
    with pytest.raises(InputError, match="tensors and plain values only"):
        load_head(tmp_path / "pickled.pt")
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    torch.save({"headsweep": {"trainer": f"{tmp_path}/code.py:T"}}, tmp_path / "naming.pt")
    with pytest.raises(InputError, match="--trainer"):
        headsweep.evaluate(tmp_path / "naming.pt", "example")
    assert not (tmp_path / "ran").exists()


@needs_gpu
@pytest.mark.parametrize(("channels", "widths"), [(68, [64, 64, 32]), (3, [5, 7]), (16, [1]), (4, [])])
def test_fast_gpu_layers_match_accuracy_of_reference_layers(channels, widths):
    torch.manual_seed(0)
    net = ConfHead(channels, widths).net.to("cuda", memory_format=torch.channels_last)
    x = torch.randn(4, 30, 40, channels, device="cuda").bfloat16().permute(0, 3, 1, 2)
    with torch.autocast("cuda", torch.bfloat16):
        outputs = [fast_layers.run_layers(net, fast_layers.pad_channels(x)), net(x)]
    outputs.append(net(x.float()))
    results = ([y.float(), *torch.autograd.grad(y.float().square().sum(), net.parameters())] for y in outputs)
    for fast, reference, exact in zip(*results, strict=True):
        assert (fast - exact).norm() <= 1.5 * (reference - exact).norm() + 0.01 * exact.norm()


@given(hnp.arrays(bool, hnp.array_shapes(min_dims=3, max_dims=3, max_side=7)), st.lists(st.integers(1, 5), max_size=3))
def test_sparse_layers_match_dense_logits_and_gradients(mask, widths):
    torch.manual_seed(0)
    mask, net = torch.tensor(mask), ConfHead(3, widths).net.double()
    x = torch.randn(*mask.shape, 3).double().permute(0, 3, 1, 2)
    outputs = sparse_layers.run_layers(net, x, sparse_layers.find_patches(mask)), net(x)[:, 0][mask]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), net.parameters())] for y in outputs))


def test_sparse_label_training_in_bf16_matches_fp32(tmp_path, monkeypatch):
    data = write_npz_images(tmp_path / "data", shape=(3, 10, 40))  # Only 30% of the cells have a label.
    path = write_sweep(tmp_path, trainer="confhead", data=data, parameters={"epochs": 3, "lr": 0.01})
    find_patches_mock = Mock(wraps=sparse_layers.find_patches)
    monkeypatch.setattr(sparse_layers, "find_patches", find_patches_mock)
    heads = [{"widths": [8, 8]}, {"widths": []}]
    fp32, bf16 = (train_trials(path, heads, precision, precision=precision) for precision in ("fp32", "bf16"))
    assert find_patches_mock.called
    for (_, exact), (_, sparse) in zip(fp32, bf16, strict=True):
        assert_histories_close(
            *([{"loss": e[k]} for e in o.history for k in ("train_loss", "dev_loss")] for o in (exact, sparse)), 0.01
        )


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_scores_match_fp32_within_seed_noise(tmp_path, device):
    if not Hardware(torch.device(device), 1).native_bf16:
        pytest.skip("bf16 would be emulated")
    data, parameters = {"path": "example", "dev_fraction": 0.25}, {"widths": [32, 32], "lr": 0.005}
    path = write_sweep(tmp_path, trainer="confhead", data=data, parameters=parameters)
    seeds = [{"replicate": replicate} for replicate in range(8)]
    fp32, bf16 = (
        np.array(
            [min(e["dev_ause"] for e in o.history) for _, o in train_trials(path, seeds, precision, device, precision)]
        )
        for precision in ("fp32", "bf16")
    )
    print(
        f"dev_ause: fp32 {fp32.mean():.5f} +- {fp32.std(ddof=1):.5f}, bf16 {bf16.mean():.5f} +- {bf16.std(ddof=1):.5f}"
    )
    assert abs(bf16.mean() - fp32.mean()) < fp32.std(ddof=1)


@given(
    hnp.arrays(st.sampled_from(["f2", "f4", "u1", "i8"]), hnp.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from([np.savez, np.savez_compressed]),
    st.booleans(),
)
def test_repeated_read_matches_numpy_load(tmp_path, array, save, transposed):
    array = array.T if transposed else array
    save(tmp_path / "a.npz", before=np.arange(3), array=array, after=np.ones(2))
    np.testing.assert_array_equal(
        read_validated_npz(str(tmp_path / "a.npz"), ["after", "array"])["array"], array, strict=True
    )
