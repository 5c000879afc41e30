"""Tests of recovery from truncated files. A finished epoch is retrained only if its weights are lost."""

import json
import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch

import headsweep
from commands import assert_mlflow_matches_results, read_results, read_trial_history, run_cli
from headsweep.storage.backend import LocalFolder
from headsweep.storage.json_lists import read_list
from headsweep.training import checkpoints
from in_process import assert_histories_close, train_trials
from samples import write_sweep

pytestmark = pytest.mark.extended


def truncate_file(file):
    os.truncate(file, file.stat().st_size // 2)


def read_json(directory, name):
    return json.loads((directory / name).read_text())


@pytest.mark.parametrize("epochs", [2, 40])
@pytest.mark.parametrize("corrupt_filename", ["history.json", "best.pt"])
def test_corrupt_file_is_rebuilt_from_the_last_checkpoint(tmp_path, corrupt_filename, epochs):
    path = write_sweep(tmp_path, parameters={"epochs": 200, "lr": 0.01})
    ((directory, result),) = train_trials(path, [{}], epochs=epochs)
    os.truncate(directory / corrupt_filename, 40)
    train_trials(path, [{}], epochs=epochs)  # The second call loads the trial and trains no further epoch.
    assert read_json(directory, "history.json") == result.history
    assert torch.load(directory / "best.pt", weights_only=True)["epoch"] == epochs


def test_trial_with_corrupt_last_checkpoint_restarts_with_equal_history(tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 3, "lr": 0.1, "kind": "b"})
    ((directory, _),) = train_trials(path, [{}], epochs=2)
    truncate_file(directory / "last.pt")
    train_trials(path, [{}])
    assert_histories_close(read_json(directory, "history.json"), train_trials(path, [{}], "whole")[0][1].history)


def test_history_is_valid_json_after_every_epoch_with_constant_write_cost(tmp_path, monkeypatch):
    bytes_written, commit, process = [], checkpoints.commit_epoch, psutil.Process()

    def measure_commit(directory, trial, run):
        before = process.io_counters().write_chars
        commit(directory, trial, run)
        bytes_written.append(process.io_counters().write_chars - before)
        assert json.loads(directory.read("history.json")) == trial.history

    monkeypatch.setattr(checkpoints, "commit_epoch", measure_commit)
    train_trials(write_sweep(tmp_path, parameters={"epochs": 300, "lr": 1e-3}), [{}])
    assert len(bytes_written) == 300 and max(bytes_written[250:]) < 1.1 * max(bytes_written[:100])


def test_truncated_list_returns_its_complete_items(tmp_path):
    ((directory, result),) = train_trials(write_sweep(tmp_path, parameters={"epochs": 3}), [{}])
    content = (directory / "history.json").read_bytes()
    for length in range(len(content)):
        (directory / "history.json").write_bytes(content[:length])
        assert read_list(LocalFolder(str(directory)), "history.json") == result.history[: content[:length].count(b"}")]


@pytest.fixture(scope="module")
def completed_sweep_directory(tmp_path_factory):
    parameters = {"epochs": 3, "x": {"min": 0, "max": 1}}
    settings = {"method": "random", "run_cap": 4, "early_terminate": {"eta": 2}}
    run_cli("run", path := write_sweep(tmp_path_factory.mktemp("swept"), parameters=parameters, **settings))
    return path.parent


@pytest.fixture
def completed_sweep_path(completed_sweep_directory, tmp_path):
    shutil.copytree(completed_sweep_directory, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ml*"))
    return tmp_path / "sweep.yaml"


def test_finished_sweep_with_truncated_records_is_not_retrained(completed_sweep_path):
    directories = [Path(row["dir"]) for row in read_results(completed_sweep_path)]
    before = [read_json(directory, "history.json") for directory in directories]
    for directory, name in zip(
        directories, ["history.json", "status.json", "config.json", "history.json"], strict=True
    ):
        truncate_file(directory / name)
    for name in ("sweep.json", "owner.json", "trainer/toy.py"):
        truncate_file(completed_sweep_path.parent / "runs/sweep" / name)
    run_cli("run", completed_sweep_path)
    rows = read_results(completed_sweep_path)
    assert [read_trial_history(row) for row in rows] == before
    assert [read_json(directory, "config.json")["params"] for directory in directories] == [
        row["params"] for row in rows
    ]
    assert_mlflow_matches_results(f"sqlite:///{completed_sweep_path.parent}/runs/mlflow.db", "sweep", rows)


def test_corrupt_manifest_still_rejects_changed_settings(completed_sweep_path):
    truncate_file(completed_sweep_path.parent / "runs/sweep/sweep.json")
    with pytest.raises(headsweep.InputError, match="seed was 0"):
        headsweep.check(completed_sweep_path, {"seed": 1})


def test_winner_with_empty_checkpoint_is_retrained(completed_sweep_path):
    winner, *other_rows = read_results(completed_sweep_path)
    epochs, file = [read_trial_history(row) for row in (winner, *other_rows)], Path(winner["dir"], "best.pt")
    file.write_bytes(b"")
    assert "Retraining the trial" in run_cli("run", completed_sweep_path).stderr
    assert torch.load(file, weights_only=True)["epoch"] == winner["best_epoch"]
    assert_histories_close(read_trial_history(winner), epochs[0])
    assert [read_trial_history(row) for row in other_rows] == epochs[1:]
