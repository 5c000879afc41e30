"""Builds the JSON data of the report's charts. templates/report.js renders the charts with Plotly."""

import math
from itertools import zip_longest
from statistics import fmean, median
from typing import Any

from headsweep.core.records import Configuration, Epoch, Objective
from headsweep.reporting.importance import is_number
from headsweep.reporting.leaderboard import Row, find_varied_parameters, format_value
from headsweep.trainer.plots import Curves

MAX_CURVE_POINTS = 40  # The maximum number of points per learning curve.


def build_trial_chart_data(
    rows: list[Row], configurations: list[Configuration], objective: Objective, ranges: dict[str, Any]
) -> dict[str, Any]:
    """Return the chart data. `configurations` has each row's configuration, in the order of `rows`."""
    names, scored_rows = find_varied_parameters(rows), [row for row in rows if row["metrics"]]
    axes = [_build_axis(name, [row["params"][name] for row in scored_rows]) for name in names]
    for axis in axes:  # Use the same scale as the search.
        if axis["type"] == "linear" and ranges.get(axis["name"], {}).get("log"):
            axis["type"] = "log"
    others = [_build_axis(x.metric, [row["metrics"].get(x.metric) for row in scored_rows]) for x in objective.others]
    trials = [
        {
            "row": index,
            "lines": [f"{row['trial']} ({row['status']})", *(f"{x}: {format_value(row['params'][x])}" for x in names)],
            "completed": row["status"] == "completed",
            "pareto": row.get("pareto", False),
            "score": row["metrics"][objective.metric],
            "parameters": [_to_axis_value(row["params"][axis["name"]], axis) for axis in axes],
            "others": [row["metrics"].get(other.metric) for other in objective.others],
            "curves": [_sample_learning_curve(trial.history, objective.metric) for trial in configuration.trials],
        }
        for index, (row, configuration) in enumerate(zip(rows, configurations, strict=True))
        if row["metrics"]
    ]
    metric_axis = _build_axis(objective.metric, [row["metrics"][objective.metric] for row in scored_rows])
    return {"metric": metric_axis, "parameters": axes, "others": others, "trials": trials}


def _build_axis(name: str, values: list[Any]) -> dict[str, Any]:
    if not all(map(is_number, numbers := [value for value in values if value is not None])) or not numbers:
        ordered = sorted(values, key=lambda x: (0, x, "") if is_number(x) else (1, 0, format_value(x)))
        return {"name": name, "type": "category", "categories": list(dict.fromkeys(map(format_value, ordered)))}
    return {"name": name, "type": "log" if 0 < 20 * min(numbers) <= max(numbers) > 4 * median(numbers) else "linear"}


def _to_axis_value(value: Any, axis: dict[str, Any]) -> Any:
    return format_value(value) if axis["type"] == "category" else value


def _sample_learning_curve(history: list[Epoch], metric: str) -> list[tuple[int, float]]:
    points = [(epoch["epoch"], float(f"{epoch[metric]:.6g}")) for epoch in history if epoch[metric] is not None]
    return [*points[: -1 : math.ceil(len(points) / MAX_CURVE_POINTS) or 1], *points[-1:]]


def build_best_score_curve(configurations: list[Configuration], objective: Objective) -> Curves:
    """Return the best score over training time, which excludes the pauses between runs."""
    events: list[tuple[Epoch, float]] = []
    objective = objective.keep_size_constraints()  # Metric constraints apply only to the mean over replicates.
    for configuration in configurations:
        best_costs = [math.inf] * len(configuration.trials)
        for epochs in zip_longest(*(trial.history for trial in configuration.trials)):
            costs = (objective.compute_costs(epoch or {})[0] for epoch in epochs)
            best_costs = list(map(min, best_costs, costs))
            events.append((next(filter(None, epochs)), fmean(best_costs)))
    elapsed, previous_time, best, points = 0.0, -math.inf, math.inf, list[tuple[float, float]]()
    for epoch, cost in sorted(events, key=lambda event: event[0]["time"]):
        elapsed, previous_time = elapsed + min(epoch["seconds"], epoch["time"] - previous_time), epoch["time"]
        if cost < best:
            points += [(elapsed, points[-1][1])] if points else []
            points.append((elapsed, objective.to_cost(best := cost)))
    times, values = zip(*points, (elapsed, points[-1][1]), strict=True)
    unit, unit_seconds = ("minutes", 60) if elapsed > 300 else ("seconds", 1)
    series = ("", [time / unit_seconds for time in times], values)
    return Curves("Best so far", f"{unit} of training", objective.metric, [series])


def serialize_curves(picture: Curves) -> dict[str, Any]:
    series = [
        {"label": label, "points": [(float(x), float(y)) for x, y in zip(xs, ys, strict=True) if math.isfinite(x + y)]}
        for label, xs, ys in picture.series
    ]
    return {"title": picture.title, "x": picture.x_label, "y": picture.y_label, "series": series}
