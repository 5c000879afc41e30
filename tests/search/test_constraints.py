"""Tests that configurations that violate `constraints` are ranked last and are rarely sampled."""

import pytest

import headsweep
from commands import get_mlflow_runs, read_results, run_cli
from samples import write_behavior_sweep, write_sweep
from simulation import ASHA, simulate_sweep


def compute_loss(trial, epoch):
    """Return a loss that decreases with `depth`, which `simulate_sweep` reports as the `weights` metric."""
    return (trial.params["x"] - 3) ** 2 / 50 + 1 / epoch - trial.params["depth"] / 100


def test_oversized_configuration_is_pruned_after_one_epoch_and_ranked_last(tmp_path):
    parameters = {"epochs": 3, "depth": {"values": [1, 2, 3, 4]}}
    path = write_sweep(tmp_path, parameters=parameters, constraints={"name": "weights", "max": "2e0"}, seeds=2)
    rows, _ = simulate_sweep(path, compute_loss)
    summary = [(row["params"]["depth"], row["feasible"], row["epochs"]) for row in rows]
    assert summary == [(2, True, 3), (1, True, 3), (4, False, 1), (3, False, 1)]
    assert [row["tied"] for row in rows[2:]] == [False, False]


def test_metric_constraint_does_not_prune_before_training_can_satisfy_it(tmp_path):
    parameters = {"epochs": 9, "x": {"values": list(range(9))}}
    path = write_sweep(tmp_path, parameters=parameters, early_terminate=ASHA)
    rows, _ = simulate_sweep(path, compute_loss, constraints=[{"name": "dev_score", "min": -0.2}])
    assert [(row["params"]["x"], row["epochs"]) for row in rows if row["feasible"]] == [(3, 9)]
    assert sum(row["epochs"] == 1 for row in rows) >= 5


@pytest.mark.parametrize("seed", range(3))
def test_bayes_proposes_few_oversized_configurations_and_approaches_the_bound(tmp_path, seed):
    parameters = {"epochs": 9, "x": {"min": 0.0, "max": 9.0}, "depth": {"min": 1, "max": 100}}
    content = {"method": "bayes", "run_cap": 60, "early_terminate": ASHA, "seed": seed}
    path = write_sweep(tmp_path, parameters=parameters, constraints=[{"name": "weights", "max": 30}], **content)
    rows, _ = simulate_sweep(path, compute_loss, size=4)
    assert sum(row["feasible"] for row in rows) > 30  # Random sampling would give about 18 feasible trials.
    assert 20 <= rows[0]["params"]["depth"] <= 30 and rows[0]["status"] == "completed"


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"name": "weight", "max": 1}, "no metric weight.*weights"),
        ({"name": "weights"}, "needs `min` or `max`"),
        ({"name": "weights", "min": 2, "max": 1}, "above its `max`"),
    ],
)
def test_invalid_constraint_is_rejected(tmp_path, constraint, message):
    with pytest.raises(headsweep.InputError, match=message):
        headsweep.check(write_sweep(tmp_path, constraints=[constraint]))


@pytest.mark.extended
def test_changed_constraints_change_the_winner_without_training(tmp_path):
    parameters = {"hparam": {"values": [2, 50]}, "lr": 0.01, "epochs": 1}
    path = write_behavior_sweep(tmp_path, "ConfigurableWidth", parameters=parameters)
    uri, winners = f"sqlite:///{tmp_path}/runs/mlflow.db", []
    for bound in ("max", "min"):
        output = run_cli("run", path, "--set", f"constraints=[{{name: weights, {bound}: 100}}]").stdout
        winner = read_results(path)[0]
        assert "the best of the 1 of 2 configurations" in output and "2!" in output
        assert get_mlflow_runs(uri, "sweep")[1].data.tags["winner"] == winner["trial"]
        winners.append(winner["params"]["hparam"])
    assert winners == [2, 50]
    errors = run_cli("run", path, "--set", "constraints=[{name: weights, max: 1}]", code=1).stderr
    assert "No trial satisfies weights <= 1" in errors
    with pytest.raises(headsweep.InputError, match="satisfies weights <= 1"):
        headsweep.predict(path, "example", tmp_path / "out.npy")
