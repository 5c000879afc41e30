"""Tests that a trial matches a reference PyTorch loop when it is unpacked, packed, distributed or resumed."""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import in_process
from headsweep.core.hashing import derive_seed
from headsweep.state.rng import compute_epoch_order, derive_weights_seed
from headsweep.validation.trainer_validation import validate_trainer
from reference_loop import load_components, run_reference_loop
from samples import ROOT, write_sweep

pytestmark = pytest.mark.extended

PARTS = load_components()
OPTIONS = {
    "model": PARTS.MODELS,
    "optimizer": PARTS.OPTIMIZERS,
    "scheduler": PARTS.SCHEDULERS,
    "loss": PARTS.LOSSES,
    "loader": PARTS.LOADERS,
    "clip": [False, True],
    "batch_size": [8, 7, 41],  # With 41 examples, the last batch has size 1, 6 or 41.
}
DEFAULT_PARAMS = {"epochs": 3, "lr": 0.05, "weight_decay": 0.1, "loss": "sum"} | {
    k: v[0] for k, v in OPTIONS.items() if k != "loss"
}
OTHER_TRIAL_PARAMS = [{"model": "on self", "lr": 0.02}, {"model": "in place"}, {"model": "data as weights", "lr": 0.1}]
FIXED_GROUP_SCHEDULERS = ("cosine", "numpy", "one cycle", "warm-up", "stepped by hand", "plateau")


def is_combination_supported(values):
    """Return whether PyTorch itself supports the combination in `values`."""
    if values["model"] == "new group" and values["scheduler"] in FIXED_GROUP_SCHEDULERS:
        return False
    return not (values["scheduler"] == "one cycle" and values["batch_size"] == 41)


def assert_parity(values, two_ranks, supports_threads=False, device="cpu"):
    expected = run_reference_loop(
        values,
        derive_weights_seed(0, 0),
        lambda step: derive_seed(0, 0, step, 0),
        partial(compute_epoch_order, 41, 0, max_count=None),
    )
    train, two_ranks = partial(in_process.train_trials, device=device), partial(two_ranks, device=device)
    name = (
        "CustomLoaderTrainer"
        if values["loader"] != "default"
        else "ConcurrentTrainer"
        if supports_threads
        else "ParityTrainer"
    )
    validation_results = []

    def validate_trainer_once(*arguments):
        validation_results[:] = validation_results or [validate_trainer(*arguments)]
        return validation_results[0]

    with (
        tempfile.TemporaryDirectory() as directory,
        patch("headsweep.worker.trainer_runner.validate_trainer", validate_trainer_once),
    ):
        path = write_sweep(
            Path(directory), trainer=f"{ROOT}/tests/trainers/parity_trainers.py:{name}", parameters=values
        )
        other_trials = [trial_params | {"optimizer": "momentum"} for trial_params in OTHER_TRIAL_PARAMS]
        results = {
            "alone": train(path, [{}], "alone")[0],
            "in a pack": train(path, [*other_trials[:2], {}, other_trials[2]], "pack")[2],
            "in a stack": train(path, [{"lr": 0.01}, {}, {"lr": 0.03, "weight_decay": 0}], "stack")[1],
        }
        for epochs in (1, 2, 3):
            previous_result = results.get("resumed", (None, None))[1]
            results["resumed"] = train(path, [{}], "resumed", epochs=epochs)[0]
            # Equal timestamps show that no epoch was retrained.
            assert not previous_result or results["resumed"][1].history[:-1] == previous_result.history
        if values["model"] not in PARTS.SHARD_DEPENDENT_MODELS and values["optimizer"] != "lbfgs":
            two_ranks(path=path, changes=[{}, other_trials[0]], name="two", epochs=2)
            results["resumed on two workers"] = two_ranks(path=path, changes=[other_trials[1], {}], name="two")[1]
    for mode, (_, result) in results.items():
        assert result.error is None, mode
        actual = [epoch[name] for epoch in result.history for name in ("train_loss", "dev_loss", "lr")]
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-8), mode


BEHAVIORS = [
    (key, value)
    for key, values in OPTIONS.items()
    for value in values
    if key == "model" or value != DEFAULT_PARAMS[key]
]


def make_behavior_params(key, value):
    return DEFAULT_PARAMS | {key: value} | ({"scheduler": "none"} if value == "new group" else {})


@pytest.mark.parametrize(("key", "value"), BEHAVIORS)
def test_behavior_matches_reference_loop(key, value, two_ranks):
    assert_parity(make_behavior_params(key, value), two_ranks)


@in_process.needs_gpu
@pytest.mark.parametrize(
    ("key", "value"), [behavior for behavior in BEHAVIORS if behavior[1] not in ("dropout", "fine-tuned")]
)
def test_behavior_matches_reference_loop_on_gpu(key, value, two_ranks):
    """Compare GPU training with the CPU reference loop. Dropout is excluded, because its masks differ by device."""
    assert_parity(make_behavior_params(key, value), two_ranks, supports_threads=True, device="cuda:0")


@settings(max_examples=8)
@given(st.fixed_dictionaries({key: st.sampled_from(values) for key, values in OPTIONS.items()}), st.booleans())
def test_behavior_combinations_match_reference_loop(two_ranks, values, supports_threads):
    assume(is_combination_supported(values))
    assert_parity(DEFAULT_PARAMS | values, two_ranks, supports_threads)
