"""Tests of how `bayes` plans: for a time budget, for shared passes, and by its record of predictions."""

import math
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headsweep.search.duration_model import DurationModel
from headsweep.search.pack_conditions import UNCONSTRAINED, PackConditions
from headsweep.search.promotion_trust import MIN_TRUST, PromotionTrust
from headsweep.training.protocol import EpochResult
from samples import write_sweep
from simulation import ASHA, compute_quadratic_loss, open_pack_queue, simulate_sweep

SPACE = {"epochs": 27, "x": {"min": 0, "max": 10}, "depth": {"values": [1, 2, 3, 4, 5, 6]}}


def simulate_budget(directory, budget, get_seconds, has_deadline=True, parameters=SPACE, **overrides):
    """Train packs of 4 until the epochs have taken `budget` seconds, and return the trials."""
    path = write_sweep(directory, method="bayes", early_terminate=ASHA, parameters=parameters)
    packs, elapsed, trials = open_pack_queue(path, **overrides)[0], 0, {}
    while elapsed < budget:
        pack = packs.pop_pack(4, PackConditions(budget - elapsed) if has_deadline else UNCONSTRAINED)
        while pack.trials and elapsed < budget:
            results = {}
            for trial in pack.trials:
                epoch, seconds, trials[trial.id] = len(trial.history) + 1, get_seconds(trial.params), trial
                record = {"epoch": epoch, "dev_loss": compute_quadratic_loss(trial, epoch), "trial_seconds": seconds}
                results[trial.id], elapsed = EpochResult([*trial.history, record]), elapsed + seconds
            packs.record_results(pack, results)
    return list(trials.values())


@pytest.mark.parametrize("budget", [45, 60, 75])
def test_best_trial_finishes_within_budget(tmp_path, budget):
    def get_best_length(**options):
        trials = simulate_budget(tmp_path, budget, lambda _: 1, **options)
        return len(min(trials, key=lambda trial: trial.history[-1]["dev_loss"]).history)

    assert get_best_length(name="planned") == 27 > get_best_length(name="unplanned", has_deadline=False)


def test_time_budget_avoids_slow_settings_that_score_no_better(tmp_path):
    def compute_mean_depth(has_deadline):
        options = {"has_deadline": has_deadline, "name": str(has_deadline)}
        trials = simulate_budget(tmp_path, 200, lambda params: 2 ** params["depth"] / 16, **options)
        return fmean(trial.params["depth"] for trial in trials if trial.number > 8)

    assert compute_mean_depth(True) < 2 < compute_mean_depth(False)


def test_durations_do_not_affect_search_without_time_budget(tmp_path):
    # Each search stops after a different number of epochs, so only their first trials are compared.
    searches = [
        [trial.params for trial in simulate_budget(tmp_path, 150, get_seconds, False, name=name)][:20]
        for name, get_seconds in {"equal": lambda _: 1, "unequal": lambda params: params["depth"] / 6}.items()
    ]
    assert len(searches[0]) == 20 and searches[0] == searches[1]


def test_pack_members_share_parameters_when_sharing_saves_time(tmp_path):
    parameters = SPACE | {"epochs": 1, "batch_size": {"min": 1, "max": 500}}
    path = write_sweep(tmp_path, method="bayes", parameters=parameters)

    def count_passes(name, conditions):
        simulate_sweep(path, size=4, name=name, run_cap=16)
        trials = open_pack_queue(path, name=name)[0].pop_pack(8, conditions).trials
        assert len({trial.params["x"] for trial in trials}) > 4
        return len({trial.params["batch_size"] for trial in trials})

    shared = PackConditions(shared_parameters=frozenset(["batch_size"]))
    assert count_passes("shared", shared) <= 3 < count_passes("separate", UNCONSTRAINED)


def test_long_search_completes_every_trial_that_leads_its_rungs(tmp_path):
    path = write_sweep(tmp_path, method="bayes", early_terminate=ASHA, parameters=SPACE | {"epochs": 10}, run_cap=10**4)
    rows, _ = simulate_sweep(path, size=4, passes=330)
    # With eta 3, only a third of those at the last rung would be trained for its one further epoch.
    lengths = [row["epochs"] for row in rows]
    assert lengths.count(10) > 2 * lengths.count(9) and rows[0]["epochs"] >= 9


@pytest.mark.parametrize("is_model_right", [True, False])
def test_trust_follows_the_better_predictor(is_model_right):
    trust, generator = PromotionTrust(), np.random.default_rng(0)
    assert 0.9 < trust.value < 0.95
    for number, (predicted, observed) in enumerate(generator.random((40, 2))):
        trust.record_prediction(number, 1, predicted, observed)
        trust.record_result(number, predicted if is_model_right else observed)
    assert trust.value > 0.99 if is_model_right else trust.value == MIN_TRUST


@settings(max_examples=20)
@given(st.lists(st.floats(-3, 3), min_size=1, max_size=6), st.floats(-6, 6))
def test_duration_model_recovers_log_linear_durations(weights, intercept):
    model, features = DurationModel(len(weights)), np.random.default_rng(0).random((110, len(weights)))
    durations = np.exp(intercept + features @ weights)
    for row, seconds in zip(features[:100], durations, strict=False):
        model.record_duration(row, seconds)
    assert model.predict_seconds(features[100:]) == pytest.approx(durations[100:], rel=0.05)
    assert math.isfinite(DurationModel(len(weights)).predict_seconds(features)[0])


def test_finalists_share_passes_when_input_bound(tmp_path):
    path = write_sweep(tmp_path, method="bayes", early_terminate=ASHA, parameters=SPACE)
    packs = open_pack_queue(path)[0]
    pack, timing = packs.pop_pack(8), {"epoch": 1, "seconds": 1, "trial_seconds": 1 / 8}
    results = {x.id: EpochResult([timing | {"dev_loss": compute_quadratic_loss(x, 1)}]) for x in pack.trials}
    packs.record_results(pack, results)
    # The 26 remaining passes take 26 s, however few trials share them.
    finalists = packs.pop_pack(8, PackConditions(35, is_input_bound=True)).trials
    assert [len(trial.history) for trial in finalists] == [1] * 8


def test_ample_time_budget_does_not_bias_search(tmp_path):
    def list_trials(name, conditions):
        path = write_sweep(tmp_path, method="bayes", parameters=SPACE | {"epochs": 1}, name=name)
        packs, trials = open_pack_queue(path)[0], []
        for _ in range(5):
            trials += (pack := packs.pop_pack(4, conditions)).trials
            epochs = {x.id: {"dev_loss": x.params["x"], "trial_seconds": 2 ** x.params["depth"]} for x in pack.trials}
            packs.record_results(pack, {id: EpochResult([epoch | {"epoch": 1}]) for id, epoch in epochs.items()})
        return [trial.params for trial in trials]

    assert list_trials("ample", PackConditions(1e5)) == list_trials("none", UNCONSTRAINED)
