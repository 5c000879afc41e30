"""Tests of Ray Tune's searchers, spaces and callbacks in a sweep, and of `BayesSearch` in a standalone `Tuner`."""

import json
import subprocess
import sys

import pytest
from ray import tune
from ray.tune.search.optuna import OptunaSearch

import headsweep
from headsweep.config.sweep_file import load_sweep_file
from headsweep.sweep.plan import check_sweep_definition
from samples import ROOT, TOY, write_sweep
from simulation import ASHA, open_pack_queue, simulate_sweep

pytestmark = pytest.mark.extended

OPTUNA, HYPEROPT = "ray.tune.search.optuna:OptunaSearch", "ray.tune.search.hyperopt:HyperOptSearch"
CUSTOM_SEARCHER = f"{ROOT}/tests/trainers/searchers.py:HillClimbingSearcher"


@pytest.mark.parametrize("method", [OPTUNA, HYPEROPT])
def test_library_searcher_is_restored_from_storage_after_a_kill(tmp_path, method):
    parameters = {
        "epochs": 3,
        "x": {"min": -40, "max": 40},
        "widths": {"values": [[1], [2, 2]]},
        "depth": {"min": 2, "max": 4, "when": {"widths": [2, 2]}},
    }
    path = write_sweep(tmp_path, method=method, run_cap=40, seeds=2, parameters=parameters, early_terminate=ASHA)
    before = simulate_sweep(path, size=4, passes=7)[1] + simulate_sweep(path, size=4)[1]
    rows, after = simulate_sweep(path, size=4, run_cap=44)
    assert len(set(before + after)) == len(before + after) and len(rows) == 44
    assert {row["status"] for row in rows} == {"completed", "pruned"}
    search = open_pack_queue(path, run_cap=45)[0].search
    assert len(search.take_configurations(4)) == 1
    searcher = search._sampler.adapter.searcher
    reported_results = (
        [x.value for x in searcher._ot_study.trials] if method == OPTUNA else searcher._hpopt_trials.losses()
    )
    assert {row["metrics"]["dev_loss"] for row in rows} <= set(reported_results)


def test_custom_searcher_accepts_options_resumes_and_may_finish(tmp_path):
    keys = {"method": CUSTOM_SEARCHER, "method_options": {"step": 2, "limit": 30}}
    path = write_sweep(tmp_path, parameters={"epochs": 2, "x": {"min": 0, "max": 20}}, **keys)
    before = simulate_sweep(path, size=1, passes=21)[1]
    rows, after = simulate_sweep(path, size=1)
    assert len(set(before + after)) == len(before + after) == 2 * len(rows)
    assert [row["params"] for row in rows] == [row["params"] for row in simulate_sweep(path, size=1, name="calm")[0]]
    assert len(rows) <= 30 and rows[0]["params"]["x"] == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"method": CUSTOM_SEARCHER.replace("HillClimbingSearcher", "SpaceRejectingSearcher")},
            "rejected the sweep's `parameters`",
        ),
        ({"method": CUSTOM_SEARCHER.replace("HillClimbingSearcher", "Diver")}, "no class named Diver"),
        ({"method": CUSTOM_SEARCHER, "method_options": {"stride": 1}}, "unexpected keyword argument 'stride'"),
        ({"method": "collections:Counter"}, "not a subclass of ray.tune.search.Searcher"),
        ({"method": "missing.py:HillClimbingSearcher"}, r"method: .*missing\.py: No such file"),
    ],
)
def test_check_reports_invalid_searcher(tmp_path, keys, message):
    with pytest.raises(headsweep.InputError, match=message):
        headsweep.check(write_sweep(tmp_path, parameters={"x": {"min": 0, "max": 1}}, **keys))


def test_tune_space_matches_the_values_that_tune_samples():
    domains = {
        "depth": tune.randint(1, 4),
        "batch_size": tune.qrandint(8, 32, 8),
        "fault_step": tune.lograndint(1, 5),
        "pause": tune.quniform(0, 1, 0.25),
        "widths": tune.choice([[1], [2, 2]]),
    }
    parameters = domains | {"kind": tune.grid_search(["a", "b"])}
    space = check_sweep_definition(load_sweep_file({"trainer": TOY, "parameters": parameters})).space
    for name, domain in domains.items():
        assert {json.dumps(x) for x in space.dimensions[name].list_values()} == {
            json.dumps(domain.sample()) for _ in range(300)
        }
    assert space.dimensions["kind"].values == ("a", "b")


def test_searcher_instance_is_not_mutated(tmp_path):
    sweep = {"trainer": TOY, "method": OptunaSearch(seed=0), "parameters": {"lr": tune.loguniform(1e-3, 1)}}
    for name in "ab":
        assert len(simulate_sweep(sweep, run_cap=3, name=name, storage=tmp_path)[0]) == 3


SCRIPT = """
import json, sys, torch, headsweep
from ray import tune
from headsweep.runtime import ray_connection
from headsweep.search.bayes import BayesSearch

class Line(headsweep.Trainer):
    class Params(headsweep.Params):
        width: int = 1

    def split(self):
        return headsweep.Split(*(torch.utils.data.TensorDataset(torch.rand(n, 3)) for n in (16, 8)))

    def model(self, params):
        return torch.nn.Sequential(torch.nn.Linear(3, params.width), torch.nn.Linear(params.width, 1))

    def loss(self, model, batch, params):
        return (model(batch[0]) - batch[0].sum(1, keepdim=True)).square().mean()

class Listener(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        reported_results.extend(zip(trial.config["trial"], trial.config["lr"], result["trials"]["dev_loss"]))

reported_results, space = [], {"epochs": 4, "lr": tune.loguniform(1e-3, 0.3), "width": tune.randint(1, 9)}
sweep = {"trainer": Line, "method": "bayes", "run_cap": 12, "parameters": space, "early_terminate": {"eta": 2}}
with ray_connection.connect_to_ray() as cluster:
    board = headsweep.run(sweep | {"metric": ["dev_loss", "weights", "flops"]}, callbacks=[Listener()])
    plain = tune.Tuner(
        lambda config: {"loss": (config["net"]["x"] - 3) ** 2 + len(config["kind"])},
        param_space={"net": {"x": tune.uniform(-10, 10), "fixed": 1}, "kind": tune.grid_search(["a", "bb"])},
        tune_config=tune.TuneConfig("min", "loss", BayesSearch(), None, 25, max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=cluster.scratch, verbose=0),
    ).fit()
json.dump([board.to_dict("records"), reported_results, plain.get_best_result().config], open("found.json", "w"))
"""


def test_tune_callback_receives_each_trial_and_tuner_accepts_bayes_search(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    rows, reported_results, best = json.loads((tmp_path / "found.json").read_text())
    assert all([row["trial"], row["lr"], row["dev_loss"]] in reported_results for row in rows)
    assert [(row["weights"], row["flops"]) for row in rows] == [
        (5 * row["width"] + 1, 8 * row["width"]) for row in rows
    ]
    assert rows[0]["pareto"] and not all(row["pareto"] for row in rows)
    assert "Pareto front" in (tmp_path / "runs/Line/report.html").read_text()
    assert best == {"net": {"x": pytest.approx(3, abs=0.3), "fixed": 1}, "kind": "a"}
