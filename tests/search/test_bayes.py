"""Tests of `method: bayes`: the surrogate model, pausing, multiple objectives and `learn_from`."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headsweep
from headsweep.core.outcomes import Diverged
from headsweep.search.gaussian_process import (
    LOG_PRIOR_STD,
    MAX_OBSERVATIONS,
    KernelInputs,
    Surrogate,
    select_representative_rows,
)
from headsweep.search.pareto import compute_pareto_front
from samples import write_sweep
from simulation import ASHA, compute_quadratic_loss, open_pack_queue, simulate_sweep

ONE_DIMENSIONAL_SPACE = {"epochs": 9, "x": {"min": 0, "max": 10}}


def write_bayes_sweep(directory, **overrides):
    return write_sweep(
        directory,
        **{"method": "bayes", "run_cap": 32, "early_terminate": ASHA, "parameters": ONE_DIMENSIONAL_SPACE} | overrides,
    )


def test_gradient_matches_finite_differences_of_log_posterior():
    generator = np.random.default_rng(0)
    points = KernelInputs(
        generator.random((12, 3)), generator.random(12), np.arange(12) // 2, generator.random((12, 1))
    )
    values, model = generator.normal(size=12), Surrogate(np.array([0, 1, 1]))
    model.fit_hyperparameters(points, values, use_transfer=False, steps=3)
    log_hyperparameters, gradient = model._log_hyperparameters, model._compute_gradient(values)

    def compute_log_posterior(log_hyperparameters):
        model._log_hyperparameters = log_hyperparameters
        covariance = model.compute_covariance(points, points) + model.noise * np.eye(12)
        prior = ((log_hyperparameters - model._log_prior_mean) ** 2).sum() / LOG_PRIOR_STD**2
        return -(values @ np.linalg.solve(covariance, values) + np.linalg.slogdet(covariance)[1] + prior) / 2

    numeric_gradient = [
        (compute_log_posterior(log_hyperparameters + step) - compute_log_posterior(log_hyperparameters - step)) / 2e-5
        for step in 1e-5 * np.eye(len(log_hyperparameters))
    ]
    assert gradient == pytest.approx(numeric_gradient, abs=1e-4)


def test_subsample_is_bounded_and_keeps_extreme_costs():
    costs = np.random.default_rng(0).random(20_000)
    rows = select_representative_rows(costs, np.zeros(20_000))
    assert len(rows) <= MAX_OBSERVATIONS and costs.argmin() in rows and costs.argmax() in rows


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_pareto_front_equals_non_dominated_points(rows):
    expected = {x for x in rows if not any(y != x and y[0] <= x[0] and y[1] <= x[1] for y in rows)}
    assert sorted(map(tuple, compute_pareto_front(np.array(rows)).tolist())) == sorted(expected)


@pytest.mark.parametrize("metric", ["dev_loss", "dev_score"])
def test_search_finds_optimum_and_completes_best_trial(tmp_path, metric):
    rows, trained_epochs = simulate_sweep(write_bayes_sweep(tmp_path, metric=metric), size=4)
    assert (rows[0]["params"]["x"], rows[0]["status"]) == (pytest.approx(3, abs=0.1), "completed")
    assert Counter(row["status"] for row in rows).keys() == {"completed", "pruned"}
    assert len(trained_epochs) < 32 * 9 / 2.5


def compute_crossing_curve_loss(trial, epoch):
    return 20 + trial.params["x"] if epoch == 1 else (trial.params["x"] - 8) ** 2 / 4 + 1 / epoch


def test_search_finds_optimum_despite_misleading_first_epoch(tmp_path):
    winners = [
        simulate_sweep(write_bayes_sweep(tmp_path, seed=n, name=f"s{n}"), compute_crossing_curve_loss, size=4)[0][0]
        for n in range(7)
    ]
    distances = sorted(abs(row["params"]["x"] - 8) for row in winners)  # The loss of epoch 1 is lowest at x = 0.
    assert distances[3] < 0.3 and distances[-1] < 1


def test_paused_trial_resumes_after_later_observations(tmp_path):
    delays = []
    for seed in range(3):
        _, trained_epochs = simulate_sweep(
            write_bayes_sweep(tmp_path, seed=seed, name=f"s{seed}"), compute_crossing_curve_loss, size=4
        )
        started_ids = []
        for id, epoch in trained_epochs:
            if epoch == 1:
                started_ids.append(id)
            elif epoch == 2:
                delays.append(len(started_ids) - 1 - started_ids.index(id))
    # At least 3 trials stayed paused while a full pack of 4 new trials started.
    assert sum(delay >= 4 for delay in delays) >= 3


def test_paused_trial_checkpoint_count_is_bounded(tmp_path):
    path = write_bayes_sweep(tmp_path, run_cap=200)
    rows, _ = simulate_sweep(path, size=4, passes=110)
    assert len(rows) > 80 and 12 < sum(row["status"] == "paused" for row in rows) <= 2 * (12 + 4)
    for row in rows:
        Path(row["dir"], "last.pt").touch()
    paused = [row for row in rows if row["status"] == "paused"]
    directory = open_pack_queue(path)[1]
    directory.set_status(directory.read_trials([paused[0]["trial"]])[0])
    assert Path(paused[0]["dir"], "last.pt").exists()
    rows, _ = simulate_sweep(path, size=4, run_cap=len(rows))
    assert not any(Path(row["dir"], "last.pt").exists() for row in paused)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 7), max_size=4), st.integers(1, 2))
@pytest.mark.extended
def test_killed_sweep_resumes_without_repeated_epochs_or_paused_trials(tmp_path_factory, kills, seeds):
    path = write_bayes_sweep(tmp_path_factory.mktemp("kills"), run_cap=14, seeds=seeds)
    runs = [simulate_sweep(path, size=4, passes=passes) for passes in [*kills, 10**9]]
    rows, trained_epochs = runs[-1][0], [epoch for _, epochs in runs for epoch in epochs]
    assert len(set(trained_epochs)) == len(trained_epochs) == seeds * sum(row["epochs"] for row in rows)
    assert len(rows) == 14 and {row["epochs"] for row in rows} == {1, 3, 9}
    assert rows[0]["status"] == "completed" and simulate_sweep(path)[1] == []


@pytest.mark.parametrize("change", [{"method": "random"}, {"early_terminate": None}, {"early_terminate.min_iter": 2}])
def test_paused_trials_reach_terminal_status_after_search_settings_change(tmp_path, change):
    path = write_bayes_sweep(tmp_path, run_cap=12)
    assert "paused" in {row["status"] for row in simulate_sweep(path, size=4, passes=4)[0]}
    assert {row["status"] for row in simulate_sweep(path, size=4, **change)[0]} <= {"completed", "pruned"}


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 7))
def test_initial_design_is_stratified_across_restart(tmp_path_factory, seed, before_restart):
    parameters = {
        "epochs": 1,
        "x": {"min": 0, "max": 8},
        "lr": {"distribution": "log_uniform_values", "min": 1e-8, "max": 1},
        "kind": {"values": ["a", "b"]},
    }
    path = write_sweep(tmp_path_factory.mktemp("spread"), method="bayes", seed=seed, parameters=parameters)
    simulate_sweep(path, size=4, run_cap=before_restart)
    samples = [row["params"] for row in simulate_sweep(path, size=4, run_cap=8)[0]]
    assert sorted(int(params["x"]) for params in samples) == list(range(8))
    assert sorted(int(-math.log10(params["lr"])) for params in samples) == list(range(8))
    assert sum(params["kind"] == "a" for params in samples) == 4


def test_observations_persist_across_restarts_and_space_changes(tmp_path):
    parameters = {"epochs": 1, "x": {"min": -20, "max": 20}, "widths": {"values": [[1], [2, 2]]}}
    path = write_sweep(tmp_path, method="bayes", run_cap=40, parameters=parameters)
    initial_rows, _ = simulate_sweep(
        path,
        lambda trial, n: Diverged("the cause") if trial.params["x"] < -10 else compute_quadratic_loss(trial, n),
        size=4,
    )
    # Random sampling would produce about 10 diverged trials.
    assert sum(row["status"] == "diverged" for row in initial_rows) < 6
    widened_space = {"run_cap": 60, "parameters.x.max": 40, "parameters.widths.values": [[3], [2, 2], [1]]}
    rows, trained_epochs = simulate_sweep(path, size=4, **widened_space)
    new_distances = sorted(abs(row["params"]["x"] - 3) for row in rows if (row["trial"], 1) in trained_epochs)
    # Random sampling would give a median distance of about 15.
    assert len(new_distances) == 20 and new_distances[10] < 5


def test_search_supports_list_and_conditional_parameters(tmp_path):
    def compute_loss(trial, epoch):
        params = trial.params
        return (abs(params["x"] - 7) if params["kind"] == "b" else 2) + len(params["widths"]) + params["lr"]

    parameters = {
        "epochs": 1,
        "x": {"min": 0, "max": 10, "when": {"kind": "b"}},
        "kind": {"values": ["a", "b"]},
        "widths": {"values": [[1, 1], [1], [1, 1, 1]]},
        "lr": {"min": 0.001, "max": 0.1},
    }
    best = simulate_sweep(write_bayes_sweep(tmp_path, run_cap=48, parameters=parameters), compute_loss, size=4)[0][0][
        "params"
    ]
    assert (best["kind"], best["widths"], best["x"]) == ("b", [1], pytest.approx(7, abs=0.2))


@pytest.mark.parametrize(("impute", "avoids_divergence"), [("worst", True), ("best", False)])
def test_impute_sets_observed_value_of_diverged_trials(tmp_path, impute, avoids_divergence):
    def compute_loss(trial, epoch):
        return Diverged("the cause") if epoch == 2 and trial.params["x"] > 5 else -trial.params["x"]

    rows, _ = simulate_sweep(
        write_bayes_sweep(tmp_path, early_terminate=None, metric={"impute": impute}), compute_loss, size=4
    )
    assert (sum(row["status"] == "diverged" for row in rows) < 16) == avoids_divergence


def test_multi_objective_search_populates_pareto_front(tmp_path):
    parameters = ONE_DIMENSIONAL_SPACE | {"depth": {"min": 1, "max": 6}}
    path = write_bayes_sweep(tmp_path, run_cap=60, metric=["dev_loss", "weights"], parameters=parameters)
    rows, _ = simulate_sweep(
        path, lambda trial, epoch: compute_quadratic_loss(trial, epoch) + 12 / trial.params["depth"], size=4
    )
    front = [row["params"] for row in rows if row["pareto"]]
    assert len(front) >= 5 and all(abs(params["x"] - 3) < 1 for params in front)


def test_learn_from_guides_search_without_ranking_source_trials(tmp_path):
    def compute_loss(trial, epoch):
        return compute_quadratic_loss(trial, epoch) + sum(
            (10 * trial.params[name] - 7) ** 2 for name in ("lr", "pause")
        )

    parameters = ONE_DIMENSIONAL_SPACE | {"lr": {"min": 0.01, "max": 1}, "pause": {"min": 0, "max": 1}}
    path = write_bayes_sweep(tmp_path, parameters=parameters, run_cap=8)
    simulate_sweep(path, lambda *trial: compute_loss(*trial) - 100, size=4, name="earlier", run_cap=60, seed=1)
    (baseline, _) = simulate_sweep(path, compute_loss)
    (guided, _) = simulate_sweep(path, compute_loss, name="b", learn_from=tmp_path / "runs/earlier")
    assert len(guided) == 8 and 0 < guided[0]["metrics"]["dev_loss"] < baseline[0]["metrics"]["dev_loss"] / 4
    with pytest.raises(headsweep.InputError, match="learn_from: there is no sweep at"):
        headsweep.check(path, {"learn_from": ["nowhere"]})


def test_search_terminates_when_conditional_space_is_exhausted(tmp_path):
    parameters = {
        "epochs": 3,
        "kind": "a",
        "depth": {"values": [1, 2, 3]},
        "x": ONE_DIMENSIONAL_SPACE["x"] | {"when": {"kind": "b"}},
    }
    rows, _ = simulate_sweep(write_bayes_sweep(tmp_path, parameters=parameters))
    assert len(rows) == 3 and rows[0]["status"] == "completed"
