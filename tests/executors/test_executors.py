"""Tests that each optimized executor matches the reference executor's results or falls back to that executor."""

import itertools
from functools import partial

import pytest
import torch

import headsweep
from executor_setups import train_trials_with_executor
from headsweep.executors.threaded import ThreadedExecutor
from in_process import DEVICES, assert_histories_close, needs_gpu
from samples import ROOT, write_behavior_sweep, write_sweep
from simulated_graphs import SimulatedGraph

CHANGES = [{"lr": 0.03, "hparam": 0.1}, {"lr": 0.01, "hparam": 0.2}, {"lr": 0.02, "hparam": 0.3}]


def assert_matches_reference_executor(
    executor, path, changes=CHANGES, train=train_trials_with_executor, tolerance=1e-4, **options
):
    """Assert that `executor` reproduces the reference histories. Return its counts of stacked and replayed steps."""
    (expected_results, _), (results, counts) = (
        train(executor=name, path=path, changes=changes, **options) for name in ("plain", executor)
    )
    for expected, actual in zip(expected_results, results, strict=True):
        assert (expected.error, actual.error) == (None, None)
        assert_histories_close(actual.history, expected.history, tolerance)
    return counts


def write_stack_sweep(directory, trainer, behavior):
    trainer = f"{ROOT}/tests/trainers/stacked.py:{trainer}"
    return write_sweep(directory, trainer=trainer, parameters={"behavior": behavior}, skip_checks=["workers"])


@pytest.mark.parametrize(
    ("behavior", "reason"),
    [("none", None), ("in place", "changes its batch in place"), ("draws", "draws random numbers")],
)
def test_threaded_executor_matches_reference_or_falls_back(tmp_path, capsys, behavior, reason):
    path = write_behavior_sweep(tmp_path, "ConcurrentTrainer", parameters={"behavior": behavior, "hparam": 11})
    assert_matches_reference_executor("threads", path, [{"lr": 0.03}, {"lr": 0.01}])
    expected_output = f"The executor is now `one trial after another`, because it {reason}.\n" if reason else ""
    assert capsys.readouterr().out == expected_output


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("trainer", "behavior", "is_replayed"),
    [
        *(("StackTrainer", x, True) for x in ("none", "swept dropout", "batch norm", "sgd", "one cycle")),
        *(("StackTrainer", x, True) for x in ("random schedule", "restarts Adam", "schedule reads a weight")),
        *(("StepHookTrainer", x, True) for x in ("dropout", "for one step", "new memory")),
        *(("StackTrainer", x, False) for x in ("host", "assigns buffer", "numpy noise", "iterator", "counts")),
        *(("StackTrainer", x, False) for x in ("shared generator", "counts in a closure", "attribute on a weight")),
    ],
)
def test_graph_executor_matches_reference_or_falls_back(tmp_path, capsys, device, trainer, behavior, is_replayed):
    counts = assert_matches_reference_executor("graph", write_stack_sweep(tmp_path, trainer, behavior), device=device)
    assert counts["replayed"] > 12 if is_replayed else not counts["replayed"]
    assert not is_replayed or not capsys.readouterr().out


@pytest.mark.parametrize("correct_replay_count", [0, 10])
def test_incorrect_graph_is_rejected(tmp_path, monkeypatch, correct_replay_count):
    replay, replay_numbers = SimulatedGraph.replay_branches, itertools.count()

    def replay_with_wrong_seeds(self, seeds):
        replay(self, [seed + (next(replay_numbers) >= len(seeds) * correct_replay_count) for seed in seeds])

    monkeypatch.setattr(SimulatedGraph, "replay_branches", replay_with_wrong_seeds)
    counts = assert_matches_reference_executor("graph", write_stack_sweep(tmp_path, "StackTrainer", "dropout"))
    assert bool(counts["replayed"]) == bool(correct_replay_count)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("executor", ["stacks", "graph"])
@pytest.mark.parametrize("behavior", ["none", "swept dropout"])
def test_bf16_step_matches_reference(tmp_path, device, executor, behavior):
    path = write_stack_sweep(tmp_path, "MixedWidthTrainer", behavior)
    counts = assert_matches_reference_executor(executor, path, tolerance=2e-2, device=device, precision="bf16")
    assert 12 < counts["stacked" if executor == "stacks" else "replayed"] < 24


@pytest.mark.extended
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("executor", "trainer", "behavior", "keys"),
    [
        ("stacks", "MixedWidthTrainer", "swept dropout", ["stacked"]),
        ("stacks", "StepHookTrainer", "dropout", ["stacked"]),
        ("stacks", "StackTrainer", "rare branch", []),
        ("graph", "StepHookTrainer", "dropout", ["replayed"]),
        ("stacks and graph", "StackTrainer", "swept slope", ["stacked", "replayed"]),
    ],
)
def test_two_workers_match_reference(tmp_path, two_ranks, device, executor, trainer, behavior, keys):
    path, train = write_stack_sweep(tmp_path, trainer, behavior), partial(two_ranks, train_trials_with_executor)
    counts = assert_matches_reference_executor(executor, path, [*CHANGES, {"hparam": 0.1}], train, device=device)
    assert all(counts[key] > 8 for key in keys)


def test_channels_last_is_kept_if_only_rounding_differs(tmp_path, monkeypatch, capsys):
    dtypes, forward = set(), torch.nn.Conv2d.forward
    monkeypatch.setattr("torch.nn.Conv2d.forward", lambda module, x: dtypes.add(x.dtype) or forward(module, x))
    path = write_stack_sweep(tmp_path, "ImageTrainer", "amplifies rounding")
    assert_matches_reference_executor("channels last", path, tolerance=5e-2)
    assert dtypes == {torch.float32, torch.float64} and not capsys.readouterr().out


def test_infinite_input_does_not_make_padded_trials_diverge(tmp_path):
    counts = assert_matches_reference_executor("stacks", write_stack_sweep(tmp_path, "InfiniteInputTrainer", "none"))
    assert counts["stacked"]


@needs_gpu
def test_graph_has_a_generator_for_each_of_many_trials_on_gpu(tmp_path):
    path, changes = write_stack_sweep(tmp_path, "StackTrainer", "dropout"), [{"lr": 1e-3 * x} for x in range(1, 21)]
    counts = assert_matches_reference_executor("graph", path, changes, device="cuda:0")
    assert counts["replayed"] > 12


def test_check_reports_executor_and_fallback_reason(tmp_path):
    cpu_overrides = {"resources.gpus_per_worker": 0}
    assert headsweep.check(ROOT / "sweeps/confhead-demo.yaml", cpu_overrides)["executor"] == ThreadedExecutor.name
    assert (
        headsweep.check(write_behavior_sweep(tmp_path, "ValidTrainer"), cpu_overrides)["executor"]
        == "trials stacked with torch.vmap"
    )
    path = write_sweep(
        tmp_path, trainer=f"{ROOT}/tests/trainers/stacked.py:StackTrainer", parameters={"behavior": "host"}
    )
    assert "because it reads a tensor's value in Python" in headsweep.check(path, cpu_overrides)["executor"]
