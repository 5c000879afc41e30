"""Tests that sweeps stored by earlier versions of headsweep still load.

Each `stored/format-N.zip` holds a sweep of each built-in trainer, stopped during its second trial, with its data and
the output of `results`. Never regenerate an archive: add a new one for each new format.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import headsweep
from commands import assert_mlflow_matches_results, read_results, read_trial_history, run_cli
from headsweep.storage.manifest import FORMAT_VERSION
from samples import ROOT

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("name", ["confhead", "uncertainty", "regressor"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_sweep_reports_the_same_scores_and_resumes(tmp_path, version, name):
    shutil.unpack_archive(ROOT / f"tests/stored/format-{version}.zip", tmp_path)
    directory = tmp_path / name
    path, stored = directory / "sweep.yaml", json.loads((directory / "results.json").read_text())
    before = read_results(path)
    assert [row["status"] for row in before] == ["completed", "unfinished"]
    for row, stored_row in zip(before, stored, strict=True):
        assert {key: row[key] for key in stored_row} == stored_row | {"dir": row["dir"]}

    (data,) = directory.glob("data*")
    scores = headsweep.evaluate(f"{before[0]['dir']}/best.pt", data).query("subset == 'all'")
    assert dict(zip(scores.metric, scores.value, strict=True))["dev_loss"] == pytest.approx(
        before[0]["metrics"]["dev_loss"], rel=1e-4
    )

    epochs = {row["trial"]: read_trial_history(row) for row in before}
    run_cli("run", path)
    after = read_results(path)
    assert [(row["status"], row["epochs"]) for row in after] == [("completed", 12)] * 2
    for row in after:  # The compared histories include timestamps, so equality shows that no epoch was retrained.
        assert read_trial_history(row)[: len(epochs[row["trial"]])] == epochs[row["trial"]]
    assert_mlflow_matches_results(f"sqlite:///{directory}/runs/mlflow.db", "sweep", after)


@pytest.fixture
def format_1_sweep_path(tmp_path):
    """Extract the format 1 sweeps of custom trainers, and return the path of the sweep file.

    They were run with `precision: auto` on a CPU with bf16 support. Trial 2 of the `Sound` trainer is unfinished.
    """
    shutil.unpack_archive(ROOT / "tests/stored/format-1-own.zip", tmp_path)
    return tmp_path / "sweep.yaml"


def test_format_1_user_sweep_resumes_in_its_recorded_precision(format_1_sweep_path):
    (trial,) = [row["trial"] for row in read_results(format_1_sweep_path) if row["status"] == "unfinished"]
    before = next(read_trial_history(row) for row in read_results(format_1_sweep_path) if row["trial"] == trial)
    format_1_sweep_path.with_name("trainers.py").write_text(
        "# A comment\n" + format_1_sweep_path.with_name("trainers.py").read_text()
    )
    assert "Precision: bf16" in run_cli("run", format_1_sweep_path).stderr
    after = {row["trial"]: read_trial_history(row) for row in read_results(format_1_sweep_path)}
    assert len(after) == 2 and after[trial][: len(before)] == before
    expected = json.loads(format_1_sweep_path.with_name("uninterrupted.json").read_text())
    assert [epoch["dev_loss"] for epoch in after[trial]] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("OnSelf", "all trials shared self.network"),
        ("FrozenNorm", "was set to train mode"),
        ("Detached", "weights with no gradient decayed"),
        ("InPlace", "in-place changes to its batch"),
        ("ZeroGrad", "multiplied the gradients"),
        ("Unfrozen", "frozen or unfrozen during training"),
        ("RandomSplit", "different random split"),
    ],
)
def test_sweep_that_format_1_trained_incorrectly_loads_but_does_not_resume(format_1_sweep_path, name, reason):
    overrides = {"name": name, "trainer": f"{format_1_sweep_path.parent}/trainers.py:{name}", "parameters.epochs": 1}
    with pytest.raises(headsweep.InputError, match=reason):
        headsweep.run(format_1_sweep_path, overrides)
    assert headsweep.results(format_1_sweep_path, overrides).dev_loss.notna().tolist() == [True]
    assert json.loads((format_1_sweep_path.parent / "runs" / name / "sweep.json").read_text())["format"] == 1


def test_format_1_checkpoint_and_cache_sweep_retain_rules_version(tmp_path):
    """Use a cache in which `data.rules` affects both the labels and the inputs.

    Its depth range is 2 to 20 m, and the grid cells within `radius` of different radar points overlap.
    """
    shutil.unpack_archive(ROOT / "tests/stored/format-1-cache.zip", tmp_path)
    path, winner = tmp_path / "sweep.yaml", read_results(tmp_path / "sweep.yaml")[0]

    def evaluate_dev_loss(**overrides):
        scores = headsweep.evaluate(winner["dir"], tmp_path / "data", "dev", overrides=overrides)
        return scores.query("subset == 'all' and metric == 'dev_loss'").value.item()

    assert evaluate_dev_loss() == pytest.approx(winner["metrics"]["dev_loss"], rel=1e-5)
    assert evaluate_dev_loss(rules=2) != pytest.approx(winner["metrics"]["dev_loss"], rel=1e-3)
    run_cli("run", path)
    expected = json.loads((tmp_path / "uninterrupted.json").read_text())
    for row in read_results(path):
        assert [epoch["dev_loss"] for epoch in read_trial_history(row)] == pytest.approx(
            expected.pop(row["trial"]), rel=1e-4
        )
    assert not expected
    with pytest.raises(headsweep.InputError, match=r"data\.rules was 1 and is now 2"):
        headsweep.check(path, {"data.rules": 2})


@pytest.fixture
def format_2_directory(tmp_path):
    """Extract the completed format 2 sweeps of custom trainers, a script's trainer class and the probe trainer."""
    shutil.unpack_archive(ROOT / "tests/stored/format-2-own.zip", tmp_path)
    return tmp_path


def test_format_2_averaged_model_is_deployed_and_new_trials_get_new_code_version(format_2_directory):
    path = format_2_directory / "Average.yaml"
    (stored_row,) = read_results(path)
    headsweep.predict(path, "example", format_2_directory / "out.npy")
    targets = torch.randn(60, 2, generator=torch.Generator().manual_seed(0)).sum(1, keepdim=True).numpy()
    assert ((np.load(format_2_directory / "out.npy") - targets)[40:] ** 2).mean() == pytest.approx(
        stored_row["metrics"]["dev_loss"]
    )
    run_cli("run", path, "--set", "parameters.lr={values: [0.1, 0.2]}")
    assert {row["params"]["lr"]: row["code"] for row in read_results(path)} == {0.1: "1", 0.2: "2"}
    assert stored_row["trial"] in [row["trial"] for row in read_results(path)]


@pytest.mark.parametrize(
    ("name", "reason"), [("Adapter", "stayed in eval mode"), ("Unshuffled", "restarted the loader")]
)
def test_sweep_that_format_2_trained_incorrectly_does_not_resume(format_2_directory, name, reason):
    with pytest.raises(headsweep.InputError, match=f"{reason}.*--accept-changes"):
        headsweep.run(format_2_directory / f"{name}.yaml", {"parameters.lr": 0.2})
    assert headsweep.results(format_2_directory / f"{name}.yaml").dev_loss.notna().tolist() == [True]


def test_format_2_script_resumes_its_sweep(format_2_directory):
    (stored_row,) = read_results(format_2_directory / "runs/Script")
    subprocess.run([sys.executable, "script.py", "0.1", "0.2"], cwd=format_2_directory, check=True)
    rows = {row["trial"]: row["metrics"] for row in read_results(format_2_directory / "runs/Script")}
    assert len(rows) == 2 and rows[stored_row["trial"]] == stored_row["metrics"]


def test_format_2_probe_preserves_split_and_labels(format_2_directory):
    """Use a table with few columns, duplicate rows, and labels that differ only in letter case."""
    path = format_2_directory / "probe.yaml"
    scores = headsweep.evaluate(path, format_2_directory / "table.csv").set_index("metric").value
    assert scores["dev_loss"] == pytest.approx(read_results(path)[0]["metrics"]["dev_loss"], rel=1e-4)
    run_cli("run", path, "--set", "parameters.lr={values: [0.1, 0.2]}")
    assert len({row["metrics"]["dev_loss_linear"] for row in read_results(path)}) == 1 < len(read_results(path))
