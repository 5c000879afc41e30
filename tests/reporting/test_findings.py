"""Tests of a sweep's reported findings, on synthetic objectives with known effects."""

import math
import random
import shlex
from pathlib import Path

import pytest

import headsweep.api
from commands import run_cli
from headsweep import InputError
from headsweep.config.sweep_file import load_sweep_file, parse_overrides
from headsweep.reporting.findings import build_findings
from headsweep.reporting.importance import estimate_importance
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.reporting.pages import ReportData, render_report
from headsweep.storage.manifest import Manifest
from headsweep.sweep.plan import create_plan
from headsweep.tracking.mirror import MlflowMirror
from in_process import train_and_store_sweep
from samples import DIGITS, make_contract_case, write_sweep
from simulation import ASHA, simulate_sweep

pytestmark = pytest.mark.extended

SYNTHETIC_SPACE = {
    "epochs": 9,
    "lr": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1},
    "x": {"min": 0, "max": 1},
    "pause": {"min": 0, "max": 1},
    "kind": {"values": ["a", "b"]},
}


def compute_synthetic_loss(trial, epoch):
    """Return a loss that depends strongly on `lr`, weakly on `x`, and not on `pause` or `kind`.

    A higher `lr` converges faster.
    """
    log_lr, noise = math.log10(trial.params["lr"]), random.Random(f"{trial.id} {epoch}").gauss(0, 0.03)
    return (log_lr + 2.5) ** 2 / 2 + 0.2 * trial.params["x"] + (1 - log_lr / 4) / epoch + noise


@pytest.mark.parametrize(("method", "sweeps"), [("random", 10), ("bayes", 10)])
def test_dominant_parameter_ranks_first_and_false_positives_are_rare(tmp_path, method, sweeps):
    false_positives = []
    for seed in range(sweeps):
        settings = {
            "method": method,
            "run_cap": 40,
            "seed": seed,
            "early_terminate": ASHA,
            "parameters": SYNTHETIC_SPACE,
        }
        simulate_sweep(path := write_sweep(tmp_path / str(seed), **settings), compute_synthetic_loss, size=4)
        directory = headsweep.api.locate_sweep(path)
        effects = estimate_importance(directory.read_configurations(), directory.read_objective())
        assert (next(iter(effects)), effects["lr"].is_significant) == ("lr", True)
        false_positives += [effects[name].is_significant for name in ("pause", "kind")]
    assert sum(false_positives) / len(false_positives) < 0.1


def test_report_shows_variance_fraction_of_significant_parameter(tmp_path):
    path = write_sweep(tmp_path, method="random", run_cap=30, parameters=SYNTHETIC_SPACE | {"epochs": 1})
    rows, _ = simulate_sweep(path, compute_synthetic_loss)
    directory = headsweep.api.locate_sweep(path)
    configurations = directory.read_configurations()
    effects = estimate_importance(configurations, directory.read_objective())
    page = render_report(ReportData("sweep", directory.read_manifest(), rows, configurations, [], "best.pt", effects))
    assert f"<td>{effects['lr'].variance_fraction:.0%}" in page and "<td>not significant" in page


def simulate_findings(path, loss):
    simulate_sweep(path, loss)
    plan = create_plan(load_sweep_file(path))
    manifest = Manifest(
        identity=plan.identity, sweep=plan.sweep.model_dump(), ranges=plan.definition.space.get_ranges()
    )
    effects = estimate_importance(plan.sweep_directory.read_configurations(), plan.sweep_directory.read_objective())
    return build_findings(build_leaderboard(plan.sweep_directory), manifest, plan.definition.trainer_class, effects)


def test_noise_or_too_few_trials_yield_no_significant_effect(tmp_path):
    for trial_count, expected_text in (
        (8, "too few trials to estimate"),
        (30, "No parameter has a significant effect"),
    ):
        path = write_sweep(
            tmp_path / str(trial_count),
            method="random",
            run_cap=trial_count,
            parameters=SYNTHETIC_SPACE | {"epochs": 1},
        )
        assert expected_text in " ".join(simulate_findings(path, lambda trial, _: random.Random(trial.id).random()))


@pytest.mark.parametrize(
    ("entry", "wider"),
    [
        ({"distribution": "log_uniform_values", "min": 1e-3, "max": 1e-2}, 0.1),
        ({"min": 0.001, "max": 0.011}, 0.016),
        ({"values": [0.001, 0.003, 0.01]}, 0.02),
    ],
)
def test_suggested_override_widens_range(tmp_path, entry, wider):
    path = write_sweep(tmp_path, method="random", run_cap=90, parameters={"epochs": 1, "lr": entry})
    sentence = simulate_findings(path, lambda trial, _: -trial.params["lr"])[-1]
    assert "The best lr lies at the upper end" in sentence
    widened = create_plan(load_sweep_file(path, parse_overrides(shlex.split(sentence.split("`")[1])[1::2])))
    assert widened.definition.space.get_ranges()["lr"]["high"] == pytest.approx(wider, rel=0.02)


def test_findings_compare_winner_with_each_baseline(tmp_path):
    directory = train_and_store_sweep(
        write_sweep(tmp_path, **make_contract_case("confhead", tmp_path)[0]), [{"lr": 1e-9}]
    )
    headsweep.report(directory.location)
    sentences = directory.files.read_json("findings.json")
    assert sentences[1].startswith("It loses to the best single input channel (")  # Channel 0 predicts the error.
    assert "a random order (" in sentences[2]


def test_compare_requires_same_split_and_metric_definition(tmp_path):
    def train_sweep(name, lr, **content):
        path = write_sweep(tmp_path / name, trainer=DIGITS, name=name, **{"parameters": {"epochs": 1}} | content)
        return train_and_store_sweep(path, [{"lr": lr}], name).location

    slow, fast = train_sweep("slow", 1e-5), train_sweep("fast", 1e-2, seed=1)
    page = Path(run_cli("report", slow, fast).stdout.strip()).read_text()
    assert "fast has the winner" in page and "It beats the best of slow (" in page
    with pytest.raises(InputError, match=r"differ in data\.split_seed"):
        headsweep.compare([slow, train_sweep("other", 1e-2, data={"path": "example", "split_seed": 1})])
    losses = [train_sweep(f"{x}", 1e-2, metric="dev_loss", parameters={"epochs": 1, "smoothing": x}) for x in (0, 0.1)]
    with pytest.raises(InputError, match="smoothing, which changes the metric's meaning"):
        headsweep.compare(losses)


def test_clean_previews_then_deletes_non_winning_checkpoints(tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 2})
    directory = train_and_store_sweep(path, [{"x": 0}, {"x": 1}, {"x": 2}, {"x": 3, "fault": "raise", "fault_step": 1}])
    MlflowMirror(directory, f"sqlite:///{tmp_path}/runs/mlflow.db").sync_inactive_sweep()
    before, files = build_leaderboard(directory), list(tmp_path.rglob("best.pt"))
    # The MLflow artifact store hard-links each trial's best.pt.
    assert (len(files), len({file.stat().st_ino for file in files})) == (8, 4)
    assert "Would remove best.pt of 2 trial(s)" in run_cli("clean", path, input="").stdout
    assert all(file.exists() for file in files)
    run_cli("clean", path, "--yes")
    assert [Path(row["dir"], "best.pt").exists() for row in before] == [True, False, False, True]
    assert (len(list(tmp_path.rglob("best.pt"))), build_leaderboard(directory)) == (4, before)
