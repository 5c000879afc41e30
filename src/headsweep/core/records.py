"""The records of trials and configurations, and the objective that scores them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import fmean, median
from typing import Any

Epoch = dict[str, Any]


class Status(StrEnum):
    """A trial's status.

    The members are in priority order: a configuration has the highest-priority status among its trials.
    """

    UNFINISHED = "unfinished"
    PAUSED = "paused"
    """The trial is paused at a rung and keeps its `last.pt` checkpoint, so the search may still promote it."""
    FAILED = "failed"
    DIVERGED = "diverged"
    PRUNED = "pruned"
    COMPLETED = "completed"


OPEN_STATUSES = (Status.UNFINISHED, Status.PAUSED)
SIZE_METRICS = ("weights", "flops")
"""The model size metrics, which are available for every trainer."""


@dataclass(frozen=True)
class Constraint:
    """Inclusive bounds on the metric `name`."""

    name: str
    min: float | None = None
    max: float | None = None

    def is_satisfied(self, values: Mapping[str, float | None]) -> bool:
        if (value := values.get(self.name)) is None:
            return False
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)

    def __str__(self) -> str:
        bounds = (f"{self.name} {sign} {x:g}" for sign, x in ((">=", self.min), ("<=", self.max)) if x is not None)
        return " and ".join(bounds)


@dataclass(frozen=True)
class Objective:
    """The metric and goal that rank trials, shared by the searcher, the leaderboard and `best.pt`."""

    metric: str
    goal: str
    others: tuple["Objective", ...] = ()
    """The secondary objectives, whose metrics are read at the best epoch of the primary objective."""
    constraints: tuple[Constraint, ...] = ()
    """The constraints that the winning configuration must satisfy at the primary objective's best epoch."""

    @property
    def all(self) -> tuple["Objective", ...]:
        return self, *self.others

    @property
    def metric_names(self) -> list[str]:
        """The metric names of all objectives, followed by the metric names of the constraints."""
        return list(dict.fromkeys([*(item.metric for item in self.all), *(item.name for item in self.constraints)]))

    def is_feasible(self, values: Mapping[str, float | None]) -> bool:
        return all(constraint.is_satisfied(values) for constraint in self.constraints)

    def keep_size_constraints(self) -> "Objective":
        """Return a copy that has only the constraints on `SIZE_METRICS`, whose values training cannot change."""
        return replace(self, constraints=tuple(item for item in self.constraints if item.name in SIZE_METRICS))

    def describe_constraints(self) -> str:
        return " and ".join(map(str, self.constraints))

    def compute_costs(self, values: Mapping[str, float | None]) -> tuple[float, ...]:
        """Return each objective's cost: infinity if its metric is not in `values` or any constraint is violated."""
        values = values if self.is_feasible(values) else {}
        pairs = ((objective, values.get(objective.metric)) for objective in self.all)
        return tuple(math.inf if value is None else objective.to_cost(value) for objective, value in pairs)

    def to_cost(self, value: float) -> float:
        """Convert the metric `value` to a cost, where lower is better, by negating it if the goal is to maximize."""
        return value if self.goal == "minimize" else -value

    def find_best_epoch(self, history: list[Epoch]) -> Epoch | None:
        """Return the best epoch of `history`, ignoring epochs at which the metric is undefined."""
        scored = (epoch for epoch in history if epoch[self.metric] is not None)
        return min(scored, key=lambda epoch: self.to_cost(epoch[self.metric]), default=None)

    def find_best_configuration(self, candidates: Iterable["Configuration"]) -> "Configuration | None":
        costs = {candidate: self.compute_costs(candidate.compute_scores(self))[0] for candidate in candidates}
        return min(
            (candidate for candidate in costs if costs[candidate] < math.inf), key=costs.__getitem__, default=None
        )


@dataclass
class Trial:
    id: str
    configuration: str
    """The configuration id, which is the trial id of the configuration's first replicate."""
    replicate: int
    number: int
    """The configuration's 1-based index in the search order."""
    params: dict[str, Any]
    created: float
    history: list[Epoch] = field(default_factory=list)
    status: Status = Status.UNFINISHED
    error: str | None = None
    is_corrupt: bool = False
    """Whether the trial's config.json or history.json is corrupt, and was read from the copy in status.json."""


@dataclass(eq=False)
class Configuration:
    """One assignment of parameter values, with a trial for each seed."""

    trials: list[Trial]

    @property
    def id(self) -> str:
        return self.trials[0].configuration

    @property
    def number(self) -> int:
        return self.trials[0].number

    @property
    def params(self) -> dict[str, Any]:
        return self.trials[0].params

    @property
    def unfinished_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == Status.UNFINISHED]

    @property
    def open_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status in OPEN_STATUSES]

    @property
    def status(self) -> Status:
        statuses = {trial.status for trial in self.trials}
        return next(status for status in Status if status in statuses)

    @property
    def epoch_count(self) -> int:
        """The minimum epoch count of `open_trials`, or the maximum epoch count of `trials` if none is open."""
        lengths = [len(trial.history) for trial in self.open_trials or self.trials]
        return min(lengths) if self.open_trials else max(lengths)

    def compute_epoch_seconds(self, key: str) -> float:
        """Return the sum over the replicates of the median duration `key` of their latest epochs, or 0 without one."""
        durations = ([epoch[key] for epoch in trial.history[-5:] if key in epoch] for trial in self.trials)
        return sum(map(median, filter(None, durations)))

    def compute_score(self, objective: Objective, epochs: int | None = None) -> float | None:
        return self.compute_scores(objective, epochs).get(objective.metric)

    def compute_scores(self, objective: Objective, epochs: int | None = None, latest: bool = False) -> dict[str, float]:
        """Return the mean over the replicates of each metric in `objective.metric_names`.

        Each replicate contributes the best of its first `epochs` epochs, or the last of them if `latest` is true.
        A metric is omitted until all replicates have a value for it.
        """
        histories = (trial.history[:epochs] for trial in self.trials)
        selected = [objective.find_best_epoch(history[-1:] if latest else history) or {} for history in histories]
        metrics = objective.metric_names
        columns: dict[str, list[Any]] = {metric: [epoch.get(metric) for epoch in selected] for metric in metrics}
        return {name: fmean(values) for name, values in columns.items() if None not in values}


def is_pareto_dominant(costs: Sequence[float], other_costs: Sequence[float]) -> bool:
    return costs != other_costs and all(cost <= other_cost for cost, other_cost in zip(costs, other_costs, strict=True))


def group_by_configuration(trials: Iterable[Trial]) -> list[Configuration]:
    grouped: dict[str, list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: (trial.number, trial.replicate)):
        grouped.setdefault(trial.configuration, []).append(trial)
    return [Configuration(replicates) for replicates in grouped.values()]
