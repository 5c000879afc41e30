"""Tests of conditional parameters, rungs, W&B configuration keys, and reports of unfinished or corrupt trials."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import headsweep
from commands import read_results, run_cli
from headsweep import InputError, SweepError
from headsweep.config.schema import EarlyTerminate, Settings
from headsweep.config.space import SearchSpace
from headsweep.config.sweep_file import load_sweep_file
from headsweep.reporting.findings import build_findings
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.runtime import ray_connection
from headsweep.sweep.plan import check_sweep_definition
from in_process import train_and_store_sweep
from samples import write_behavior_sweep, write_sweep

pytestmark = pytest.mark.extended


class OptimizerParams(Settings):
    name: str = "adam"
    has_momentum: bool = True
    momentum: float = 0.0


def test_condition_on_an_inactive_parameter_is_inactive():
    parameters = {
        "name": {"values": ["adam", "sgd"]},
        "has_momentum": {"values": [True, False], "when": {"name": "sgd"}},
        "momentum": {"values": [0.5, 0.9], "when": {"has_momentum": True}},
    }
    space = SearchSpace(parameters, OptimizerParams)
    configurations = {tuple(space.complete_params(values).values()) for values in space.iterate_grid(0)}
    assert configurations == {("adam", True, 0), ("sgd", False, 0), ("sgd", True, 0.5), ("sgd", True, 0.9)}


@given(st.integers(1, 30), st.integers(1, 200), st.integers(1, 6), st.sampled_from([2, 3, 4]))
def test_no_rung_precedes_min_iter(min_iter, max_iter, s, eta):
    expected = sorted({int(max_iter / eta**power) for power in range(1, s + 1)} - set(range(min_iter)))
    settings = {"min_iter": min_iter, "max_iter": max_iter, "s": s, "eta": eta}
    if expected:
        assert EarlyTerminate(**settings).compute_rungs() == expected
    else:
        with pytest.raises(ValidationError, match="below min_iter"):
            EarlyTerminate(**settings)


def test_patience_setting_is_inactive_before_min_iter(tmp_path):
    pruning = {"patience": 1, "min_iter": 4}
    path = write_behavior_sweep(
        tmp_path, "ValidTrainer", parameters={"epochs": 6, "lr": 1e-30}, early_terminate=pruning
    )
    run_cli("run", path)
    assert [(row["status"], row["epochs"]) for row in read_results(path)] == [("pruned", 4)]


def test_wandb_keys_match_wandb_or_report_the_difference(tmp_path):
    assert EarlyTerminate(max_iter=8, s=3).compute_rungs() == [2]
    content = {"metrics": [{"name": "dev_loss"}, {"name": "weights"}], "early_terminate": {"type": "hyperband"}}
    parameters = {"batch_size": {"distribution": "q_uniform", "min": 1, "max": 9, "q": 3}}
    definition = check_sweep_definition(
        load_sweep_file(path := write_behavior_sweep(tmp_path, "ValidTrainer", parameters=parameters, **content))
    )
    assert sorted(values["batch_size"] for values in definition.space.iterate_grid(0)) == [1, 4, 7]
    assert [objective.metric for objective in definition.objective.all] == ["dev_loss", "weights"]
    assert ["strict is false" in note for note in definition.notes] == [True]
    assert (
        "includes its max, 10"
        in check_sweep_definition(load_sweep_file(path, {"parameters.batch_size.max": 10})).notes[-1]
    )
    assert not check_sweep_definition(load_sweep_file(path, {"method": "bayes"})).notes


def test_name_that_is_a_parent_directory_after_stripping_is_rejected(tmp_path):
    with pytest.raises(InputError, match="leading dot"):
        load_sweep_file(write_sweep(tmp_path, name=" .."))


def test_unfinished_winner_is_reported_as_unfinished(tmp_path):
    sweep = train_and_store_sweep(write_behavior_sweep(tmp_path, "ValidTrainer"), [{}], epochs=2)
    sentences = build_findings(build_leaderboard(sweep), sweep.read_manifest(), headsweep.Trainer, None)
    assert "It is unfinished: it has trained 2 epoch(s)" in sentences[1]


def test_suggested_override_never_lowers_run_cap(tmp_path):
    sweep = train_and_store_sweep(write_behavior_sweep(tmp_path, "ValidTrainer"), [{"lr": 0.001}, {"lr": 0.05}])
    manifest = sweep.read_manifest()
    manifest.ranges = {"lr": {"low": 0.001, "high": 0.05, "log": True, "listed": False}}
    trainer_class = check_sweep_definition(load_sweep_file(tmp_path / "sweep.yaml")).trainer_class
    for run_cap, suggests_run_cap in ((50, False), (2, True)):
        entry = {"lr": {"distribution": "log_uniform_values", "min": 0.001, "max": 0.05}}
        manifest.sweep.run_cap, manifest.sweep.parameters = run_cap, entry
        advice = build_findings(build_leaderboard(sweep), manifest, trainer_class, None)[-1]
        assert ("To extend the search" in advice, "run_cap=" in advice) == (True, suggests_run_cap)


def test_replicate_with_a_truncated_config_leaves_its_row_unfinished(tmp_path):
    path = write_behavior_sweep(tmp_path, "ValidTrainer", parameters={"lr": {"values": [0.001, 0.05]}}, seeds=2)
    run_cli("run", path)
    before = read_results(path)
    directory = Path(before[0]["replicates"][1]["dir"])
    (directory / "status.json").unlink()
    (directory / "config.json").write_text('{"format"')
    after = read_results(path)
    assert [(row["trial"], row["status"]) for row in after] == [
        (before[1]["trial"], "completed"),
        (before[0]["trial"], "unfinished"),
    ]


def test_ray_start_timeout_raises_sweep_error(monkeypatch):
    def raise_timeout(*_):
        raise Exception("The current node timed out during startup.\nDetails")

    monkeypatch.setattr("headsweep.runtime.ray_compat.local_node.start_local_node", raise_timeout)
    with (
        pytest.raises(SweepError, match=r"Ray did not start: .*timed out during startup"),
        ray_connection.connect_to_ray(),
    ):
        pass
