"""Learning curves for simulated training: LCBench's surrogate, TaskSet, and tables of the built-in trainers."""

import csv
import json
import os
import runpy
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from pydantic import create_model

from headsweep.config.space import SearchSpace
from headsweep.config.yaml_io import read_mapping

TABLES = Path(__file__).with_name("tables")
REFERENCE_TRIALS = 2000
DIVERGED_LOSS = 1e6


@dataclass(frozen=True)
class Task:
    name: str

    def start_search(self, seed):
        """Forget the previous search, and return the seed of the next one."""
        return seed

    @cached_property
    def space(self):
        def get_field_type(entry):
            return object if "values" in entry else int if entry.get("q") else float

        fields = {name: (get_field_type(entry), ...) for name, entry in self.parameters.items()}
        return SearchSpace(self.parameters, create_model("Params", epochs=(int, self.epochs), **fields))

    @cached_property
    def sample(self):
        """Random configurations, and the cost of each after full training."""
        settings = list(islice(self.space.generate_samples(0), REFERENCE_TRIALS))
        return settings, np.array([self.get_curve(params).min() for params in settings])

    def compute_regret(self, costs):
        """Return `costs` normalized so that the best random configuration is 0 and the median one is 1."""
        best, median = np.quantile(self.sample[1], [0, 0.5], method="lower")
        return (np.asarray(costs) - best) / (median - best)


@cache
def load_lcbench():
    return runpy.run_path(f"{os.environ['HEADSWEEP_REFERENCE_DATA']}/lcbench/curves.py")


@dataclass(frozen=True)
class LcbenchTask(Task):
    code: int
    shift: int = 0
    """The offset by which the parameters' quantiles are rotated. A nonzero offset makes an unrelated task."""
    epochs = 50

    @cached_property
    def parameters(self):
        return {
            name: {
                "min": low,
                "max": high,
                "distribution": "q_" * is_integer + ("log_uniform_values" if log else "uniform"),
            }
            | ({"q": 1} if is_integer else {})
            for name, (low, high, log, is_integer) in load_lcbench()["SPACE"].items()
        }

    def get_curve(self, params):
        if self.shift:
            fractions = [self.space.dimensions[name].cdf(params[name]) for name in self.space.swept]
            params = self.space.sample_at_quantiles(np.roll(fractions, self.shift))
        return -load_lcbench()["curve"](self.code, params).astype(float)

    def compute_epoch_seconds(self, params):
        """Return a synthetic duration: on one core, 10,000 rows take a fixed time per step and their arithmetic."""
        weight_count = np.exp(self.compute_log_size(params))
        return 10_000 * ((5e-4 + 3e-9 * weight_count) / params["batch"] + 6 * weight_count / 5e10)

    @staticmethod
    def compute_log_size(params):
        """Return the log of the hidden weight count of LCBench's funnel-shaped network, with 50 inputs."""
        widths = [50, *np.linspace(params["units"], 0, params["layers"], endpoint=False)]
        return float(np.log(np.dot(widths[:-1], widths[1:])))


@dataclass(frozen=True)
class TaskSetTask(Task):
    """A table of 1,000 curves. A new setting gets the curve of the nearest unused row in the unit cube."""

    path: Path
    index: int
    epochs = 50

    def start_search(self, seed):
        self._rows.clear()
        return seed + 1000 * self.index  # The tasks share their rows, so equal seeds would correlate their results.

    @cached_property
    def _rows(self):
        return {}

    @cached_property
    def _table(self):
        table = dict(np.load(self.path))
        return table | {"valid": np.nan_to_num(table["valid"].astype(float), nan=DIVERGED_LOSS, posinf=DIVERGED_LOSS)}

    @cached_property
    def parameters(self):
        columns = (self._table[key].tolist() for key in ("parameter_names", "lower", "upper"))
        entries = zip(*columns, strict=True)
        return {name: {"min": low, "max": high, "distribution": "log_uniform_values"} for name, low, high in entries}

    def get_curve(self, params):
        if (key := tuple(params[name] for name in self.parameters)) not in self._rows:
            offsets = np.log(self._table["configs"] / key) / np.log(self._table["upper"] / self._table["lower"])
            distances = (offsets**2).sum(1)
            distances[list(self._rows.values())] = np.inf
            self._rows[key] = distances.argmin()
        return self._table["valid"][self._rows[key]]

    def compute_regret(self, costs):
        """Return `costs` normalized so that the best row is 0 and the 10% quantile is 1, and clipped at 1."""
        best, quantile = np.quantile(self._table["valid"].min(1), [0, 0.1])
        return np.minimum((np.asarray(costs) - best) / (quantile - best), 1)


@dataclass(frozen=True)
class TableTask(Task):
    @cached_property
    def parameters(self):
        entries = read_mapping(TABLES / f"{self.name}.yaml")["parameters"]
        return {name: entry for name, entry in entries.items() if isinstance(entry, dict)}

    @cached_property
    def epochs(self):
        return max(map(len, self._curves.values()))

    @cached_property
    def _curves(self):
        curves = defaultdict(list)
        with (TABLES / f"{self.name}.csv").open() as file:
            for *setting, costs in islice(csv.reader(file), 1, None):
                curves[tuple(setting)] = np.array(costs.split(), float)
        return curves

    def make_key(self, params):
        return tuple(json.dumps(float(x) if type(x := params[name]) is int else x) for name in self.parameters)

    def get_curve(self, params):
        return self._curves[self.make_key(params)]


@cache
def load_suite(name):
    """Return the tasks of suite `name`. `bayes` is tuned only on the `tuning` suite."""
    if name == "tables":
        return [TableTask(path.stem) for path in sorted(TABLES.glob("*.csv"))]
    if name == "taskset":
        paths = sorted(Path(os.environ["HEADSWEEP_REFERENCE_DATA"], "taskset").glob("*.npz"))
        return [TaskSetTask(path.stem, path, index) for index, path in enumerate(paths)]
    return [LcbenchTask(f"lcbench-{code}", code) for code in load_lcbench()["TASKS"][name == "held-out" :: 2]]
