"""End-to-end tests of sweeps on the local GPU, or on the CPU if no GPU is available."""

import json
import os

import numpy as np
import pytest
import torch

from commands import get_mlflow_runs, read_results, read_trial_history, run_cli, start_cli, wait_until
from headsweep.storage.sweep_store import SweepFolder
from samples import ROOT, write_sweep

HAS_GPU = torch.cuda.is_available()
LEARNING_RATES = {"values": [0.003, 0.01, 0.03]}


def write_device_sweep(directory, trainer, parameters, **content):
    trainer = f"{ROOT}/tests/trainers/device_cases.py:{trainer}"
    content = {"skip_checks": ["unread_parameters"]} | content
    return write_sweep(directory, trainer=trainer, parameters={"epochs": 3, "batch_size": 32} | parameters, **content)


def read_scores(path):
    return {row["trial"]: [epoch["dev_loss"] for epoch in read_trial_history(row)] for row in read_results(path)}


def read_device(row):
    with open(f"{row['dir']}/config.json") as file:
        return json.load(file)["device"]


def test_repeated_and_resumed_sweeps_have_equal_scores(tmp_path):
    first, second = (
        write_device_sweep(tmp_path / x, "SequenceTrainer", {"lr": LEARNING_RATES, "epochs": 40}) for x in "ab"
    )
    output = run_cli("run", first).stderr
    assert not HAS_GPU or ("Executor: one CUDA graph" in output), output
    assert "The executor is now" not in "".join(path.read_text() for path in tmp_path.glob("a/runs/sweep/*.log"))
    with start_cli("run", second) as run:
        directory = SweepFolder(f"{second.parent}/runs/sweep")
        wait_until(lambda: any(len(trial.history) > 1 for trial in directory.read_trials()))
        run.kill()
    assert min(len(trial.history) for trial in directory.read_trials()) < 40
    run_cli("run", second)
    expected = read_scores(first)
    assert read_scores(second) == {trial: pytest.approx(scores, rel=1e-5) for trial, scores in expected.items()}


@pytest.mark.parametrize("fault", ["assert", "memory"])
def test_device_fault_fails_only_the_faulty_trial(tmp_path, fault):
    path = write_device_sweep(tmp_path, "SequenceTrainer", {"lr": {"values": [0.01, 0.03]}}, run_cap=3)
    run_cli("run", path, "--set", f"start_with=[{{lr: 0.02, fault: {fault}}}]")
    statuses = sorted((row["params"]["fault"] == fault, row["status"]) for row in read_results(path))
    assert statuses == [(False, "completed"), (False, "completed"), (True, "failed")]


def test_groups_share_a_gpu_and_its_checkpoint_predicts_on_a_cpu(tmp_path):
    resources = {"gpus_per_worker": 0.5 * HAS_GPU, "groups": 2}
    path = write_device_sweep(tmp_path, "SequenceTrainer", {"lr": LEARNING_RATES}, resources=resources)
    assert "2 group(s)" in run_cli("run", path).stderr
    rows = read_results(path)
    assert [(row["status"], read_device(row) != "cpu") for row in rows] == [("completed", HAS_GPU)] * 3
    metrics = get_mlflow_runs(f"sqlite:///{tmp_path}/runs/mlflow.db", "sweep")[2][rows[0]["trial"]].data.metrics
    assert ("system/gpu_0_memory_usage_megabytes" in metrics) == HAS_GPU
    np.save(tmp_path / "tokens.npy", np.arange(30).reshape(5, 6) % 20)
    for name, environment in {"default": os.environ, "cpu": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}.items():
        run_cli("predict", path, "--data", tmp_path / "tokens.npy", "--out", tmp_path / f"{name}.npy", env=environment)
    assert np.load(tmp_path / "cpu.npy") == pytest.approx(np.load(tmp_path / "default.npy"), abs=1e-4)


@pytest.mark.parametrize("gpus", ["auto", 0])
def test_frozen_stage_runs_with_loader_processes(tmp_path, gpus):
    path = write_device_sweep(
        tmp_path, "AugmentedFeatureTrainer", {"lr": LEARNING_RATES}, resources={"gpus_per_worker": gpus}
    )
    run_cli("run", path)
    expected = [("completed", HAS_GPU and gpus == "auto")] * 3
    assert [(row["status"], read_device(row) != "cpu") for row in read_results(path)] == expected


@pytest.mark.parametrize("name", ["confhead", "uncertainty", "regressor"])
def test_demo_completes_with_default_executor(tmp_path, name):
    overrides = ["--set", f"storage={tmp_path}", *([] if HAS_GPU else ["--set", "run_cap=2"])]
    process = run_cli("run", ROOT / f"sweeps/{name}-demo.yaml", *overrides)
    assert "The winner" in process.stdout + process.stderr and "Failed" not in process.stdout
    assert not HAS_GPU or "Executor: one CUDA graph" in process.stderr, process.stderr
