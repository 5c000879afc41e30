"""Contract tests for every built-in trainer and for the example trainer in the docs."""

import json

import pytest
import torch

import headsweep
from in_process import DEVICES, assert_histories_close, needs_gpu, train_trials
from samples import DIGITS, make_contract_case, write_sweep

pytestmark = pytest.mark.extended

TRAINERS = ["probe", "confhead", "uncertainty", "regressor", "digits"]


@pytest.fixture(scope="module")
def contract_cases(tmp_path_factory):
    cases_by_trainer = {}
    for name in TRAINERS:
        directory = tmp_path_factory.mktemp(name)
        content, other_params, no_dropout = make_contract_case(name, directory)
        cases_by_trainer[name] = (write_sweep(directory, **content), other_params, no_dropout)
    return cases_by_trainer


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TRAINERS)
def test_single_trial_equals_packed_and_resumed_trials(contract_cases, name, device):
    path, other_params, _ = contract_cases[name]
    ((_, unpacked),) = train_trials(path, [{}], f"alone-{device}", device)
    pack_changes = [other_params, {"replicate": 1}, {}, {"batch_size": 4, "epochs": 1}, {"lr": 1e-4}, {"lr": 2e-4}]
    packed = [outcome for _, outcome in train_trials(path, pack_changes, f"packed-{device}", device)]
    assert [outcome.error for outcome in packed] == [None] * len(pack_changes)
    assert_histories_close(unpacked.history, packed[2].history)
    assert packed[1].history[0]["train_loss"] != packed[2].history[0]["train_loss"]

    ((_, first_epoch_outcome),) = train_trials(path, [{}], f"resumed-{device}", device, epochs=1)
    ((_, resumed),) = train_trials(path, [{}], f"resumed-{device}", device)
    assert resumed.history[0] == first_epoch_outcome.history[0]  # Equal timestamps show that epoch 1 was not retrained.
    assert_histories_close(unpacked.history, resumed.history)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TRAINERS)
def test_single_worker_matches_two_workers(contract_cases, two_ranks, name, device):
    path, other_params, no_dropout = contract_cases[name]
    job = {"path": path, "changes": [no_dropout, other_params | no_dropout], "device": device}
    for (_, one_worker), (_, two_workers) in zip(
        train_trials(**job, name=f"one-{device}"), two_ranks(**job, name=f"two-{device}"), strict=True
    ):
        assert_histories_close(one_worker.history, two_workers.history)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", TRAINERS)
def test_best_checkpoint_reproduces_its_score(contract_cases, name, precision, device):
    path, other_params, _ = contract_cases[name]
    for directory, outcome in train_trials(path, [{}, other_params], f"best-{precision}-{device}", device, precision):
        assert outcome.error is None
        checkpoint = torch.load(directory / "best.pt", weights_only=True)
        header = checkpoint["headsweep"]
        history = json.loads((directory / "history.json").read_text())
        values = [epoch[header["metric"]] for epoch in history]
        assert values[checkpoint["epoch"] - 1] == (max if name == "digits" else min)(values)
        scores = headsweep.evaluate(
            directory / "best.pt", header["data"]["path"], trainer=DIGITS if name == "digits" else None
        )
        for metric, value in zip(scores.metric, scores.value, strict=True):
            assert value == pytest.approx(history[checkpoint["epoch"] - 1][metric], rel=1e-4, abs=1e-6)


@needs_gpu
@pytest.mark.parametrize("name", TRAINERS)
def test_gpu_history_matches_cpu_history(contract_cases, name):
    path, other_params, no_dropout = contract_cases[name]
    cpu, gpu = (
        train_trials(path, [no_dropout, other_params | no_dropout], f"compare-{device}", device)
        for device in ("cpu", "cuda:0")
    )
    for (_, cpu_outcome), (_, gpu_outcome) in zip(cpu, gpu, strict=True):
        assert_histories_close(cpu_outcome.history, gpu_outcome.history, 1e-3)


@needs_gpu
def test_trial_resumes_across_gpu_and_cpu(contract_cases):
    path = contract_cases["confhead"][0]
    ((_, cpu_only),) = train_trials(path, [{"epochs": 3}], "steady")
    for epochs, device in enumerate(["cuda:0", "cpu", "cuda:0"], 1):
        ((_, migrated),) = train_trials(path, [{"epochs": 3}], "moved", device, epochs=epochs)
    assert_histories_close(cpu_only.history, migrated.history, 1e-3)
