"""Tests of behaviors that test_parity.py cannot cover: random data, per-trial loaders and parameter aliases."""

import json
from dataclasses import replace

import pytest
import torch

from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.records import Trial
from headsweep.devices.hardware import Hardware
from headsweep.storage import lock
from headsweep.sweep.plan import create_plan
from headsweep.training.protocol import EpochRequest
from headsweep.worker.session import Worker
from in_process import assert_histories_close, train_trials
from samples import write_behavior_sweep

pytestmark = pytest.mark.extended


def train_and_get_histories(path, changes, name, **options):
    results = [result for _, result in train_trials(path, changes, name, **options)]
    assert [result.error for result in results] == [None] * len(changes)
    return [result.history for result in results]


@pytest.mark.parametrize("name", ["DatasetSetInLoader", "ParameterReadInCollate"])
def test_trials_with_different_loaders_get_separate_batches(tmp_path, name):
    path, changes = write_behavior_sweep(tmp_path, name), [{"hparam": 0.1}, {"hparam": 3}]
    packed = train_and_get_histories(path, changes, "packed")
    assert packed[0][0]["train_loss"] != packed[1][0]["train_loss"]
    for index, change in enumerate(changes):
        assert_histories_close(packed[index], train_and_get_histories(path, [change], f"alone-{index}")[0], 1e-6)


@pytest.mark.parametrize("name", ["DatasetSetInLoader", "LoaderWorkers"])
def test_augmentation_is_resampled_each_epoch_and_reproduced_on_resume(tmp_path, name):
    path = write_behavior_sweep(tmp_path, name, parameters={"lr": 1e-30})
    (uninterrupted,) = train_and_get_histories(path, [{}], "whole")
    assert len({round(epoch["train_loss"], 5) for epoch in uninterrupted}) == 3
    train_and_get_histories(path, [{}], "resumed", epochs=1)
    assert_histories_close(train_and_get_histories(path, [{}], "resumed")[0], uninterrupted, 1e-6)


@pytest.mark.parametrize("workers", [1, 2])
def test_last_batch_of_one_is_dropped_only_for_batch_norm(tmp_path, two_ranks, workers):
    # The 33 train examples in batches of 8 leave a last batch of 1.
    for name, steps in (("BatchNormTrainer", 4), ("ValidTrainer", 5)):
        job = {"path": write_behavior_sweep(tmp_path / name, name), "changes": [{}]}
        ((directory, result),) = (train_trials if workers == 1 else two_ranks)(**job)
        assert result.error is None
        assert json.loads((directory / "steps.json").read_text())[-1]["step"] == 3 * steps
        assert result.history[-1]["lr"] == 0  # The schedule spans only the executed steps.


def test_parameter_alias_allows_non_identifier_names(tmp_path):
    path = write_behavior_sweep(tmp_path, "AliasedParams", parameters={"lambda": {"values": [0, 5]}, "model.width": 7})
    (directory, unpenalised), (_, penalised) = train_trials(path, [{"lambda": 0}, {"lambda": 5}])
    assert penalised.history[0]["train_loss"] == pytest.approx(unpenalised.history[0]["train_loss"] + 5)
    assert torch.load(directory / "best.pt", weights_only=True)["model"]["0.weight"].shape == (7, 4)


@pytest.mark.parametrize("name", ["DeferredPruning", "DeferredGradientMask", "PerTrialIterator"])
def test_trial_with_unserializable_state_restarts_and_matches_uninterrupted_run(tmp_path, capsys, name):
    path = write_behavior_sweep(tmp_path, name, parameters={"lr": 0.05})
    train_and_get_histories(path, [{}], "resumed", epochs=2)
    assert_histories_close(
        train_and_get_histories(path, [{}], "resumed")[0], train_and_get_histories(path, [{}], "whole")[0], 1e-6
    )
    assert "restarts from its first epoch" in capsys.readouterr().out


def test_late_mutation_of_shared_list_fails_trial(tmp_path):
    ((_, result),) = train_trials(write_behavior_sweep(tmp_path, "LargeSharedList"), [{}])
    assert (len(result.history), result.error.partition(" in place")[0]) == (1, "A trial changed self.losses")


def test_loader_resamples_each_epoch(tmp_path):
    path = write_behavior_sweep(tmp_path, "RandomSubsetLoader", parameters={"lr": 1e-12})
    (uninterrupted,) = train_and_get_histories(path, [{}], "whole")
    assert len({round(epoch["train_loss"], 4) for epoch in uninterrupted}) == 3
    train_and_get_histories(path, [{}], "resumed", epochs=1)
    assert_histories_close(train_and_get_histories(path, [{}], "resumed")[0], uninterrupted)


def test_weight_mismatch_between_workers_fails_only_that_trial(tmp_path, two_ranks):
    path = write_behavior_sweep(tmp_path, "ExtraBackwardPass", parameters={"lr": 0.05})
    (_, mismatched), (_, healthy) = two_ranks(path=path, changes=[{}, {"hparam": 0}])
    assert "differs between workers" in mismatched.error and not mismatched.history
    assert (healthy.status, len(healthy.history)) == (None, 3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("FloodingLoss", "when workers shard it"), ("HistoryWeightedLoss", "workers get different losses")],
)
def test_loss_that_becomes_shard_dependent_fails_trial(tmp_path, two_ranks, name, cause):
    path = write_behavior_sweep(tmp_path, name)
    (_, shard_dependent), (_, healthy) = two_ranks(path=path, changes=[{"hparam": 2}, {"hparam": 0}])
    assert cause in shard_dependent.error and len(shard_dependent.history) == 1
    assert_histories_close(healthy.history, train_and_get_histories(path, [{"hparam": 0}], "one")[0])


def test_set_epoch_is_called_without_a_loader_and_inside_a_subset(tmp_path):
    (history,) = train_and_get_histories(write_behavior_sweep(tmp_path, "EpochDependentSubset"), [{}], "sweep")
    assert [epoch["train_loss"] ** 0.5 for epoch in history] == pytest.approx([0, 10, 20], abs=1)


def test_overridden_train_method_reverts_eval_mode_changes(tmp_path):
    (history,) = train_and_get_histories(write_behavior_sweep(tmp_path, "ModeDependentWeights"), [{}], "sweep")
    assert all(epoch["train_loss"] < 10 and 90**2 < epoch["dev_loss"] < 110**2 for epoch in history)


@pytest.mark.parametrize(
    ("name", "reference_trainer"),
    [(f"DistillationWith{kind}", "DistillationTrainer") for kind in ("Hook", "DefaultArgument", "Tuple", "Partial")]
    + [(name, "DataclassCounter") for name in ("SlotsCounter", "PydanticCounter")],
)
def test_state_is_isolated_per_trial_for_each_container_type(tmp_path, name, reference_trainer):
    path, changes = write_behavior_sweep(tmp_path / name, name), [{"lr": 0.05}, {"lr": 0.01}]
    train_and_get_histories(path, changes, "resumed", epochs=2)
    expected = train_and_get_histories(
        write_behavior_sweep(tmp_path / reference_trainer, reference_trainer), changes, "twin"
    )
    for actual, history in zip(train_and_get_histories(path, changes, "resumed"), expected, strict=True):
        assert_histories_close(actual, history, 1e-6)


def test_schedule_spans_variable_length_epochs(tmp_path):
    (history,) = train_and_get_histories(
        write_behavior_sweep(tmp_path, "VariableEpochLength", parameters={"lr": 1}), [{}], "sweep"
    )
    # The three epochs end at steps 1, 3 and 6 of a 6-step cosine schedule.
    assert [epoch["lr"] for epoch in history] == pytest.approx([0.933, 0.5, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "trigger_step", "cause"),
    [
        ("HardExampleMining", 5, "changes its own self.hardness"),
        ("OptimizerReplacement", 7, "replaced self.current"),
        ("WeightRollback", 2, "best.pt would not be the model that was scored"),
    ],
)
def test_trial_fails_on_late_unsupported_state_change(tmp_path, name, trigger_step, cause):
    (_, failed), (_, healthy) = train_trials(
        write_behavior_sweep(tmp_path, name, parameters={"hparam": 99}), [{"hparam": trigger_step}, {}]
    )
    assert cause in failed.error and len(failed.history) == 1
    assert (healthy.status, len(healthy.history)) == (None, 3)


def test_retained_state_dict_is_restored_on_resume(tmp_path):
    path = write_behavior_sweep(tmp_path, "WeightRollback", parameters={"hparam": 99})
    (first,) = train_and_get_histories(path, [{}], "sweep", epochs=1)
    # Equal timestamps show that epoch 1 was not retrained.
    assert train_and_get_histories(path, [{}], "sweep")[0][:1] == first


def test_replicates_of_zero_initialized_model_differ(tmp_path):
    replicate_histories = train_and_get_histories(
        write_behavior_sweep(tmp_path, "ZeroInitialization"), [{"replicate": n} for n in range(3)], "sweep"
    )
    assert len({history[-1]["dev_loss"] for history in replicate_histories}) == 3


def test_trial_is_reloaded_after_another_worker_group_trains_it(tmp_path):
    path = write_behavior_sweep(tmp_path, "ValidTrainer")
    (uninterrupted,) = train_and_get_histories(path, [{}], "whole")
    plan = create_plan(load_sweep_file(path))
    plan.sweep_directory.files.write_json("owner.json", {"token": "token"})
    groups = [Worker(plan.create_run_context("token"), Hardware(torch.device("cpu"), 1)) for _ in range(2)]
    trial = Trial("t", "t", 0, 1, plan.definition.initial_configurations[0], 0)
    for worker in (groups[0], groups[1], groups[0]):
        trial.history = list(worker.handle_request(EpochRequest(1, "fp32", [trial]))["t"].history)
    assert_histories_close(trial.history, uninterrupted, 1e-6)


def test_fenced_worker_group_writes_no_files(tmp_path):
    plan = create_plan(load_sweep_file(write_behavior_sweep(tmp_path, "ValidTrainer")))
    with lock.own(plan.sweep_directory.files) as owner:
        worker = Worker(replace(plan.create_run_context(owner.token), group=7), Hardware(torch.device("cpu"), 1))
        owner.fence_group(7)
        with pytest.raises(lock.WorkerFencedError):
            worker.handle_request(
                EpochRequest(1, "fp32", [Trial("t", "t", 0, 1, plan.definition.initial_configurations[0], 0)])
            )
    assert plan.sweep_directory.get_trial_directory("t").list_names() == []
