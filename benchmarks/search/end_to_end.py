"""Check that `headsweep run` trains exactly the same epochs as the simulated search, and time it.

python benchmarks/search/end_to_end.py [RUN_CAP]
"""

import json
import sys
import tempfile
import time

import simulated_search
import torch
from tasks import load_suite

import headsweep


class CurveReplayTrainer(headsweep.Trainer):
    """A trainer with one step per epoch, whose scores are read from a learning curve."""

    class Params(headsweep.Params):
        batch: int
        rate: float
        momentum: float
        decay: float
        layers: int
        units: int
        dropout: float

    metrics = {"cost": headsweep.Metric()}
    default_metric = "cost"

    def split(self):
        return headsweep.Split(*(torch.utils.data.TensorDataset(torch.full((4, 1), x)) for x in (1.0, 2.0)))

    def model(self, params):
        model = torch.nn.Linear(1, 1)
        model.register_buffer("curve", torch.tensor(load_suite("held-out")[0].get_curve(params.model_dump())))
        model.register_buffer("epoch", torch.tensor(-1))
        return model

    def loss(self, model, batch, params):
        return model(batch[0]).square().mean()

    def after_step(self, model, params, step):
        model.epoch += 1

    def measure(self, model, batch, params):
        return {"cost": model.curve[model.epoch].expand(len(batch[0]))}


if __name__ == "__main__":
    task, run_cap = load_suite("held-out")[0], int(sys.argv[1]) if sys.argv[1:] else 100
    trials = {trial.id: trial for _, trial in simulated_search.simulate_epochs(task, 0, run_cap=run_cap)}.values()
    expected = {json.dumps([trial.params[name] for name in task.parameters]): len(trial.history) for trial in trials}
    with tempfile.TemporaryDirectory() as storage:
        sweep = {
            "trainer": f"{__file__}:CurveReplayTrainer",
            "method": "bayes",
            "run_cap": run_cap,
            "early_terminate": simulated_search.ASHA,
        }
        sweep |= {"parameters": task.parameters | {"epochs": task.epochs}, "storage": storage}
        start = time.perf_counter()
        leaderboard = headsweep.run(sweep | {"resources": {"groups": 1}})
        seconds, actual = time.perf_counter() - start, {}
        for row in leaderboard.to_dict("records"):
            with open(f"{row['dir']}/history.json") as file:
                actual[json.dumps([row[name] for name in task.parameters])] = len(json.load(file))
    regret = task.compute_regret(leaderboard.cost[0])
    print(f"{run_cap} trials and {sum(actual.values())} epochs in {seconds:.0f} s, to a regret of {regret:.3f}.")
    sys.exit(0 if actual == expected else "The simulated search trained different trials or epochs.")
