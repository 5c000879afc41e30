"""Tests of frozen modules, `samples_per_epoch`, `scheduler_interval`, and derived or aliased parameters."""

import subprocess
import sys

import pytest

import headsweep
from commands import read_results, run_cli
from headsweep import InputError
from in_process import assert_histories_close, train_trials
from samples import ROOT, write_sweep

pytestmark = pytest.mark.extended


def write_loop_sweep(directory, name, **parameters):
    return write_sweep(directory, trainer=f"{ROOT}/tests/trainers/loop_cases.py:{name}", parameters=parameters)


def train_and_get_histories(path, changes=({},), name="sweep", **options):
    outcomes = [outcome for _, outcome in train_trials(path, changes, name, **options)]
    assert [outcome.error for outcome in outcomes] == [None] * len(changes)
    return [outcome.history for outcome in outcomes]


def test_frozen_module_is_in_train_mode_unless_set_to_eval_or_without_gradient(tmp_path):
    (history,) = train_and_get_histories(write_loop_sweep(tmp_path, "FrozenBlockTrainer"))
    modes = {"first": 0, "after_adapter": 1, "singled_out": 0, "loaded": 1}
    assert [{name: epoch[name] for name in modes} for epoch in history] == [modes] * 4


@pytest.mark.parametrize("kind", ["stream", "unshuffled"])
def test_capped_epochs_continue_the_pass_across_a_resume_and_on_two_workers(tmp_path, two_ranks, kind):
    path = write_loop_sweep(tmp_path, "CappedEpochTrainer", kind=kind, samples_per_epoch=8)
    (history,) = train_and_get_histories(path)
    assert [epoch["first_row"] for epoch in history] == [0, 8, 16, 4]
    train_and_get_histories(path, name="resumed", epochs=2)
    assert_histories_close(train_and_get_histories(path, name="resumed")[0], history, 0)
    assert_histories_close(two_ranks(path=path, changes=[{}], name="two")[0][1].history, history)


@pytest.mark.parametrize("kind", ["step decay", "slow step decay", "milestones", "cosine over epochs"])
def test_scheduler_written_for_epochs_is_rejected(tmp_path, kind):
    with pytest.raises(InputError, match='Set `scheduler_interval = "epoch"`'):
        headsweep.check(write_loop_sweep(tmp_path, "CustomScheduler", kind=kind, batch_size=2))


@pytest.mark.parametrize("kind", ["cosine over steps", "warm-up", "gentle decay"])
def test_scheduler_written_for_steps_is_accepted(tmp_path, kind):
    assert (
        headsweep.check(write_loop_sweep(tmp_path, "CustomScheduler", kind=kind, batch_size=2))["precision"] == "fp32"
    )


@pytest.mark.parametrize(
    ("name", "factors"),
    [("PerEpochScheduler", [0.7, 0.49, 0.343, 0.2401]), ("DefaultSchedulePerEpoch", [0.853553, 0.5, 0.146447, 0])],
)
def test_scheduler_interval_epoch_steps_once_per_epoch_across_a_resume(tmp_path, name, factors):
    path, changes = write_loop_sweep(tmp_path, name, kind="step decay"), [{"lr": 0.1}, {"lr": 0.01}]
    train_and_get_histories(path, changes, epochs=2)
    assert [epoch["lr"] / 0.1 for epoch in train_and_get_histories(path, changes)[0]] == pytest.approx(
        factors, abs=1e-5
    )


@pytest.mark.parametrize(
    ("name", "key", "values"), [("DerivedBatchSize", "scale", [1, 3]), ("AliasedParams", "data.batch_size", [2, 6])]
)
def test_indirect_batch_size_is_read_and_separates_packs(tmp_path, name, key, values):
    path = write_loop_sweep(tmp_path, name, **{key: {"values": values}})
    packed = train_and_get_histories(path, [{key: value} for value in values])
    assert_histories_close(packed[1], train_and_get_histories(path, [{key: values[1]}], "alone")[0], 0)
    assert packed[0][0]["dev_loss"] != packed[1][0]["dev_loss"]


def test_aliased_epochs_and_dotted_nested_fields_sweep(tmp_path):
    path = write_loop_sweep(
        tmp_path, "AliasedParams", **{"trainer.max_epochs": 3, "sgd.momentum": {"min": 0.1, "max": 0.9}}
    )
    options = ["method=bayes", "run_cap=4", "early_terminate={min_iter: 1, eta: 2}", "resources.groups=1"]
    run_cli("run", path, *(word for option in options for word in ("--set", option)))
    rows = read_results(path)
    assert (rows[0]["status"], rows[0]["epochs"]) == ("completed", 3)
    assert len({row["params"]["sgd"]["momentum"] for row in rows}) == 4


def test_list_of_sum_and_count_is_parsed_on_last_batch_of_two(tmp_path):
    (history,) = train_and_get_histories(write_loop_sweep(tmp_path, "SumAndCountListMetrics"))
    assert (history[0]["dev_row"], history[0]["dev_count"]) == (30.5, 1)


def test_check_does_not_set_multiprocessing_start_method(tmp_path):
    program = "import headsweep, multiprocessing, sys; headsweep.check(sys.argv[1]);"
    program += "print(multiprocessing.get_start_method(allow_none=True))"
    path = write_loop_sweep(tmp_path, "CappedEpochTrainer", kind="stream")
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True).split()[-1] == "None"
