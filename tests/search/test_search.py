"""Tests of search decisions, with an analytic loss function instead of workers."""

import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headsweep
from headsweep import InputError
from headsweep.config.schema import EarlyTerminate, Sweep
from headsweep.core.outcomes import Deferred, Diverged, Failed, OutOfMemory
from headsweep.reporting.leaderboard import to_csv
from headsweep.reporting.ties import count_tied_rows
from headsweep.runtime.layout import ClusterResources, Node, Workload, plan_layout
from headsweep.training.protocol import EpochResult
from samples import ROOT, write_npz_images, write_sweep
from simulation import ASHA, compute_quadratic_loss, open_pack_queue, simulate_sweep, summarize_rows


@pytest.mark.parametrize("metric", ["dev_loss", "dev_score"])
@pytest.mark.parametrize("order", [1, -1])
def test_rung_decision_uses_all_trials_in_pack(tmp_path, order, metric):
    parameters = {"epochs": 9, "x": {"values": [3 + n for n in range(9)][::order]}}
    rows, _ = simulate_sweep(write_sweep(tmp_path, parameters=parameters, early_terminate=ASHA, metric=metric))
    assert [row["epochs"] for row in rows] == [9, 3, 3, 1, 1, 1, 1, 1, 1]
    assert [row["status"] for row in rows] == ["completed"] + ["pruned"] * 8
    assert rows[0]["params"]["x"] == 3


def test_rungs_match_wandb():
    assert EarlyTerminate(min_iter=3).compute_rungs()[:4] == [3, 9, 27, 81]
    assert (
        EarlyTerminate(max_iter=27, s=2).compute_rungs()
        == EarlyTerminate(min_iter=1, max_iter=27, s=2).compute_rungs()
        == [3, 9]
    )


def test_pruning_supports_swept_epochs(tmp_path):
    parameters = {"epochs": {"min": 10, "max": 50}, "x": {"min": 0, "max": 9}}
    rows, trained_epochs = simulate_sweep(
        write_sweep(tmp_path, method="random", run_cap=60, parameters=parameters, early_terminate=ASHA)
    )
    assert len(trained_epochs) < 0.3 * sum(row["params"]["epochs"] for row in rows)


@pytest.mark.parametrize(("strict", "expected_completed"), [(False, 0), (True, 1)])
def test_strict_rung_uses_the_latest_value(tmp_path, strict, expected_completed):
    curves = [[1, 9, 9], [5, 4, 3], [6, 6, 6]]
    keys = {
        "early_terminate": {"min_iter": 2, "strict": strict},
        "parameters": {"epochs": 3, "x": {"values": [0, 1, 2]}},
    }
    rows, _ = simulate_sweep(
        write_sweep(tmp_path, **keys), lambda trial, epoch: curves[int(trial.params["x"])][epoch - 1]
    )
    assert [row["params"]["x"] for row in rows if row["status"] == "completed"] == [expected_completed]


@pytest.mark.parametrize("method", ["grid", "bayes"])
def test_patience_setting_prunes_only_plateaued_trials(tmp_path, method):
    keys = {"early_terminate": {"patience": 2}, "parameters": {"epochs": 8, "x": {"values": [1, 3, 5, 8]}}}
    path = write_sweep(tmp_path, method=method, **keys)
    rows, _ = simulate_sweep(path, lambda trial, epoch: trial.params["x"] + abs(epoch - trial.params["x"]))
    assert [(row["best_epoch"], row["epochs"]) for row in rows] == [(1, 3), (3, 5), (5, 7), (8, 8)]


def test_rung_keeps_a_trial_that_is_best_in_a_second_objective(tmp_path):
    parameters = {"epochs": 3, "depth": {"values": [1, 2, 3]}, "x": {"values": [3, 4, 5]}}
    path = write_sweep(tmp_path, metric=["dev_loss", "weights"], parameters=parameters, early_terminate=ASHA)
    rows, _ = simulate_sweep(
        path, lambda trial, epoch: compute_quadratic_loss(trial, epoch) + 10 / trial.params["depth"]
    )
    expected = [(3, depth) for depth in (3, 2, 1)]
    for selected_rows in (
        [row for row in rows if row["pareto"]],
        [row for row in rows if row["status"] == "completed"],
    ):
        assert [(row["params"]["x"], row["params"]["depth"]) for row in selected_rows] == expected
    assert to_csv(rows).startswith("trial,status,pareto,")


def test_ranking_uses_best_epoch_including_for_diverged_trials(tmp_path):
    curves = {0: [5, 1, 9], 1: [4, 3, 2], 2: [1.5, Diverged("the cause")], 3: [Diverged("the cause")]}
    path = write_sweep(tmp_path, parameters={"epochs": 3, "x": {"values": list(curves)}})
    rows, _ = simulate_sweep(path, lambda trial, epoch: curves[trial.params["x"]][epoch - 1])
    assert [(row["params"]["x"], row["best_epoch"], row["status"]) for row in rows] == [
        (0, 2, "completed"),
        (2, 1, "diverged"),
        (1, 3, "completed"),
        (3, None, "diverged"),
    ]


@settings(max_examples=12)
@given(st.lists(st.integers(1, 7), max_size=4), st.sampled_from(["grid", "random"]), st.integers(1, 2))
def test_interrupted_sweep_gives_equal_results_and_repeats_no_epoch(tmp_path_factory, kills, method, seeds):
    parameters = {"epochs": 4, "x": {"min": 0, "max": 29, "distribution": "int_uniform"}}
    keys = {"parameters": parameters, "early_terminate": ASHA, "method": method, "run_cap": 14, "seeds": seeds}
    path = write_sweep(tmp_path_factory.mktemp("kills"), **keys)
    uninterrupted, expected_epochs = simulate_sweep(path, size=5, name="calm")
    runs = [simulate_sweep(path, size=5, passes=passes) for passes in [*kills, 10**9]]
    assert summarize_rows(runs[-1][0]) == summarize_rows(uninterrupted)
    assert sorted(epoch for _, trained_epochs in runs for epoch in trained_epochs) == sorted(expected_epochs)
    assert len(uninterrupted) == 14
    assert simulate_sweep(path)[1] == []


@pytest.mark.parametrize("method", ["grid", "random", "bayes"])
def test_finite_space_with_inactive_parameter_yields_no_duplicate_trials(tmp_path, method):
    parameters = {"epochs": 1, "depth": {"min": 2, "max": 4, "when": {"kind": "b"}}, "kind": {"values": ["a", "b"]}}
    rows, trained_epochs = simulate_sweep(
        write_sweep(tmp_path, method=method, run_cap=50, parameters=parameters), size=2
    )
    assert sorted((row["params"]["kind"], row["params"]["depth"]) for row in rows) == [
        ("a", 1),
        ("b", 2),
        ("b", 3),
        ("b", 4),
    ]
    assert len(trained_epochs) == 4


def test_starting_points_run_first_and_target_stops_sweep(tmp_path):
    keys = {"method": "random", "run_cap": 50, "start_with": [{"x": 9}, {"x": 3}], "metric": {"target": 0.6}}
    path = write_sweep(tmp_path, parameters={"epochs": 2, "x": {"min": 5, "max": 8}}, **keys)
    assert [row["params"]["x"] for row in simulate_sweep(path, size=1)[0]] == [3, 9]
    assert len(simulate_sweep(path, **{"metric.target": 0.1})[0]) == 50


def test_narrowed_space_does_not_resume_excluded_trials(tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 3, "x": {"values": [1, 2, 3]}})
    simulate_sweep(path, passes=1)
    rows, _ = simulate_sweep(path, **{"parameters.x.values": [3, 4]})
    assert {row["params"]["x"]: row["epochs"] for row in rows} == {1: 1, 2: 1, 3: 3, 4: 3}


def test_out_of_memory_pack_is_split_until_the_failing_trial_is_isolated(tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 2, "x": {"values": [1, 2, 3, 4]}})
    rows, _ = simulate_sweep(path, lambda trial, epoch: OutOfMemory("the cause") if trial.params["x"] > 3 else 1)
    assert [row["status"] for row in rows] == ["completed"] * 3 + ["failed"]


def test_one_deferred_trial_does_not_limit_later_packs(tmp_path):
    packs, _ = open_pack_queue(write_sweep(tmp_path, parameters={"epochs": 1, "x": {"values": list(range(16))}}))
    pack, completed = packs.pop_pack(8), EpochResult([{"epoch": 1, "dev_loss": 1}])
    packs.record_results(
        pack, {x.id: completed if x is pack.trials[0] else EpochResult([], Deferred()) for x in pack.trials}
    )
    assert [len(packs.pop_pack(8).trials) for _ in range(2)] == [7, 8]


def test_bisection_finds_the_trial_that_crashes_its_worker(tmp_path):
    packs, sweep_store = open_pack_queue(
        write_sweep(tmp_path, parameters={"epochs": 1, "x": {"values": list(range(16))}})
    )
    failure_count = 0
    while pack := packs.pop_pack(16):
        if any(trial.params["x"] == 5 for trial in pack.trials):
            failure_count += 1
            packs.handle_worker_failure(pack, "killed")
        else:
            packs.record_results(pack, {trial.id: EpochResult([{"epoch": 1, "dev_loss": 1}]) for trial in pack.trials})
    assert [trial.params["x"] for trial in sweep_store.read_trials() if trial.status == "failed"] == [5]
    assert (packs.search.finished_count, failure_count) == (16, 8)
    assert packs.fallback_level == 0


def test_executor_that_crashes_its_worker_is_not_tried_again(tmp_path):
    packs, _ = open_pack_queue(write_sweep(tmp_path, parameters={"epochs": 1, "x": {"values": list(range(16))}}))
    attempts = []
    while pack := packs.pop_pack(4):
        attempts.append((len(pack.trials), packs.fallback_level, pack.crashes.needs_reference_executor))
        if packs.fallback_level or pack.crashes.needs_reference_executor:
            packs.record_results(pack, {trial.id: EpochResult([{"epoch": 1, "dev_loss": 1}]) for trial in pack.trials})
        else:
            packs.handle_worker_failure(pack, "killed")
    assert attempts == [(4, 0, False), (4, 0, False), (4, 0, True), *[(4, 1, False)] * 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"seeds": 2}, "seeds was 1"),
        ({"metric": "dev_score"}, "metric was dev_loss and is now dev_score"),
        ({"data.dev_fraction": 0.5}, r"data\.dev_fraction was 0\.1"),
        ({"precision": "bf16"}, "precision was fp32"),
        ({"trainer": "confhead"}, "trainer was toy.py:Toy"),
    ],
)
def test_change_that_makes_scores_incomparable_is_rejected(tmp_path, change, message):
    simulate_sweep(path := write_sweep(tmp_path))
    with pytest.raises(InputError, match=f"{message}.*--set name=sweep-2"):
        headsweep.check(path, change)


def test_changed_data_is_rejected_and_moved_data_is_accepted(tmp_path):
    path = write_sweep(tmp_path, trainer="confhead", data=write_npz_images(tmp_path / "a"), metric="dev_loss")
    simulate_sweep(path, lambda *_: 1)
    (tmp_path / "a").rename(tmp_path / "b")
    assert simulate_sweep(path, data=str(tmp_path / "b"))[1] == []
    with pytest.raises(InputError, match="tau, which has another value in this sweep's earlier trials"):
        headsweep.check(path, {"data": tmp_path / "b", "parameters.tau": 0.2})
    (tmp_path / "b/g1/1.npz").write_bytes((tmp_path / "b/g1/2.npz").read_bytes())
    with pytest.raises(InputError, match="the data's content"):
        headsweep.check(path, {"data": tmp_path / "b"})


def test_changed_sibling_module_of_the_trainer_is_rejected(tmp_path):
    shutil.copytree(ROOT / "tests/trainers", tmp_path / "code")
    simulate_sweep(path := write_sweep(tmp_path, trainer="code/toy.py:Toy"))
    (tmp_path / "code/toy_data.py").write_text((tmp_path / "code/toy_data.py").read_text().replace("2 * x", "3 * x"))
    with pytest.raises(InputError, match="the trainer's code"):
        headsweep.check(path)


def test_three_seeds_select_optimum_more_often_than_one(tmp_path):
    path = write_sweep(
        tmp_path, parameters={"epochs": 2, "x": {"values": [3, 4, 4.1, 4.2, 4.3, 4.4]}}, early_terminate={"eta": 2}
    )

    def is_optimum_selected(seeds, seed):
        def compute_noisy_loss(trial, epoch):
            noise = random.Random(f"{seed} {trial.params['x']} {trial.replicate}").gauss(0, 1)
            return compute_quadratic_loss(trial, epoch) + noise

        rows, _ = simulate_sweep(path, compute_noisy_loss, seeds=seeds, seed=seed, name=f"{seeds}-{seed}")
        return rows[0]["params"]["x"] == 3

    single_count, triple_count = (sum(is_optimum_selected(seeds, seed) for seed in range(20)) for seeds in (1, 3))
    assert triple_count > single_count


def test_replicates_report_mean_standard_deviation_and_ties(tmp_path):
    values = {0: [1.0, 2, 3], 1: [1.5, 1.9, 3.2], 2: [2.5, 1.5, 3.5], 3: [20, 21, 22]}
    path = write_sweep(tmp_path, seeds=3, parameters={"epochs": 1, "x": {"values": list(values)}})
    rows, _ = simulate_sweep(path, lambda trial, _: values[trial.params["x"]][trial.replicate])
    assert [(row["params"]["x"], row["tied"]) for row in rows] == [(0, True), (1, True), (2, True), (3, False)]
    assert (rows[0]["metrics"]["dev_loss"], rows[0]["metrics"]["dev_loss_std"]) == (2, 1)


@pytest.mark.parametrize(("rows", "seeds"), [(32, 3), (2, 3), (8, 5)])
def test_tie_detection_has_a_five_percent_false_positive_rate(rows, seeds):
    def has_significant_difference(generator, gap):
        seed_effects = [generator.gauss(0, 10) for _ in range(seeds)]  # A seed has the same effect on all rows.
        costs = [
            [seed_effect + generator.gauss(0, 1) + gap * (row > 0) for seed_effect in seed_effects]
            for row in range(rows)
        ]
        return count_tied_rows(sorted(costs, key=sum)) < rows

    assert 0.02 < sum(has_significant_difference(random.Random(n), 0) for n in range(1500)) / 1500 < 0.065
    assert sum(has_significant_difference(random.Random(n), 7) for n in range(100)) > 90


def test_formula_is_escaped_in_the_csv(tmp_path):
    rows, _ = simulate_sweep(write_sweep(tmp_path, parameters={"epochs": 1, "label": "=1+1", "x": -2}))
    assert ",'=1+1," in to_csv(rows)
    assert ",-2.0," in to_csv(rows)


@given(
    st.lists(
        st.builds(Node, st.integers(1, 96), st.sampled_from([0, 1, 8]), st.just(64e9), st.integers(1, 4)),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 4),
    st.builds(Workload, st.integers(1, 500), st.booleans(), st.booleans()),
)
def test_layout_never_exceeds_cluster_resources(nodes, workers, load):
    sweep = Sweep(name="s", trainer="t", data={}, storage="s", resources={"workers": workers})
    try:
        layout = plan_layout(sweep, ClusterResources([Node(0, 0, 16e9), *nodes], 16e9, False), load)
    except InputError:
        assert sum(node.count * node.gpus for node in nodes) < workers
        return
    worker_capacity = sum(
        node.count * min(node.cpus // layout.cpus, node.gpus if layout.gpus else 999) for node in nodes
    )
    assert 1 <= layout.groups * workers <= worker_capacity
    assert layout.pack >= 1
    assert layout.gpus == any(node.gpus for node in nodes)


@pytest.mark.parametrize(
    ("keys", "streamed", "sizes"),
    [
        ({"method": "bayes"}, False, [4, 4, 6, 16]),
        ({"method": "bayes"}, True, [32] * 4),
        ({"method": "random"}, False, [16] * 4),
        ({"method": "bayes", "resources": {"pack": 12}}, False, [12] * 4),
    ],
)
def test_bayes_starts_with_small_packs_unless_data_is_streamed(keys, streamed, sizes):
    sweep = Sweep(name="s", trainer="t", data={}, storage="s", **keys)
    layout = plan_layout(sweep, ClusterResources([Node(2, 0, 16e9)], 16e9, True), Workload(160, 0, streamed, True))
    assert [layout.compute_pack_size(finished) for finished in (0, 40, 100, 300)] == sizes


def test_configuration_incompatible_with_the_data_is_skipped(tmp_path):
    parameters = {"epochs": 1, "x": {"values": [1, 2]}, "label": {"values": ["fine", "refused"]}}
    assert len(simulate_sweep(write_sweep(tmp_path, parameters=parameters))[0]) == 3


def test_trials_resume_when_a_validator_rewrites_their_values(tmp_path):
    code = shutil.copytree(ROOT / "tests/trainers", tmp_path / "code") / "toy.py"
    validator = '__import__("pydantic").field_validator("label")(lambda label: label.upper())'
    code.write_text(code.read_text().replace("        pause:", f"        shout = {validator}\n        pause:"))
    path = write_sweep(tmp_path, trainer="code/toy.py:Toy", parameters={"epochs": 3, "label": {"values": ["a", "b"]}})
    simulate_sweep(path, passes=1)
    rows, trained_epochs = simulate_sweep(path)
    assert ([row["status"] for row in rows], len(trained_epochs)) == (["completed"] * 2, 4)


def test_sweep_files_are_excluded_from_the_data_fingerprint(tmp_path):
    simulate_sweep(write_sweep(tmp_path, data=".", method="random", run_cap=1, parameters={"x": {"min": 0, "max": 1}}))
    path = write_sweep(tmp_path, data=".", method="random", run_cap=2, parameters={"x": {"min": 0, "max": 1}})
    assert len(simulate_sweep(path)[0]) == 2


@pytest.mark.parametrize("method", ["grid", "bayes"])
def test_retrying_failed_replicate_resumes_pruned_replicate(tmp_path, method):
    parameters = {"epochs": 9, "x": {"values": [3, 3.4, 5, 6, 7, 8]}}
    path = write_sweep(tmp_path, method=method, seeds=2, parameters=parameters, early_terminate=ASHA)
    simulate_sweep(
        path,
        lambda trial, n: (
            Failed("the cause") if (trial.params["x"], trial.replicate) == (3, 1) else compute_quadratic_loss(trial, n)
        ),
    )
    winner = simulate_sweep(path, retry=True)[0][0]
    assert (winner["params"]["x"], [replicate["epochs"] for replicate in winner["replicates"]]) == (3, [9, 9])


def test_retried_trial_is_not_reevaluated_at_a_passed_rung(tmp_path):
    keys = {"method": "list", "start_with": [{"x": x} for x in (9, 3, 4, 5)], "parameters": {"epochs": 3}}
    path = write_sweep(tmp_path, early_terminate=ASHA, **keys)
    simulate_sweep(
        path,
        lambda trial, n: Failed("the cause") if (trial.params["x"], n) == (9, 2) else compute_quadratic_loss(trial, n),
        size=1,
    )
    assert [epoch for _, epoch in simulate_sweep(path, retry=True)[1]] == [2, 3]
