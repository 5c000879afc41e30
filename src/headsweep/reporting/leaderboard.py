"""The leaderboard, with one row per configuration, best first."""

import math
import re
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from headsweep.core.csv_export import format_frame_as_csv
from headsweep.core.errors import InputError
from headsweep.core.records import Configuration, Objective, Status, Trial, is_pareto_dominant
from headsweep.reporting.ties import count_tied_rows
from headsweep.storage.code_versions import format_code_versions
from headsweep.storage.locations import open_directory
from headsweep.storage.sweep_store import SweepFolder

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
METADATA_KEYS = (
    "epoch",
    "time",
    "seconds",
    "trial_seconds",
    "data_wait",
    "lr",
    "code",
    "gpu_memory",
    "gpu_utilization",
)


def build_leaderboard(sweep_directory: SweepFolder, configurations: list[Configuration] | None = None) -> list[Row]:
    manifest, run_ids = sweep_directory.require_manifest(), sweep_directory.read_run_ids()
    objective, replicate_count = manifest.objective, manifest.identity.replicate_count

    def compute_costs(configuration: Configuration) -> tuple[float, ...]:
        has_all_replicates = len(configuration.trials) >= replicate_count
        scores = configuration.compute_scores(objective) if has_all_replicates else {}
        return *objective.compute_costs(scores), *manifest.identity.objective.compute_costs(scores)

    def build_replicate_row(trial: Trial) -> Row:
        best = objective.find_best_epoch(trial.history) or {}
        return {
            "trial": trial.id,
            "status": trial.status.value,
            "best_epoch": best.get("epoch"),
            "epochs": len(trial.history),
            "metrics": {name: value for name, value in best.items() if name not in METADATA_KEYS},
            "dir": sweep_directory.get_trial_directory(trial.id).location,
            "run_id": run_ids.get(trial.id),
            "error": trial.error,
        }

    rows: list[Row] = []
    configurations = sweep_directory.read_configurations() if configurations is None else configurations
    for configuration in sorted(configurations, key=compute_costs):
        replicates = [build_replicate_row(trial) for trial in configuration.trials]
        row = replicates[0] if replicate_count == 1 else _aggregate_replicates(replicates, replicate_count, objective)
        # A replicate whose config.json is corrupt is missing until the next run recreates it.
        status = configuration.status if len(replicates) >= replicate_count else Status.UNFINISHED
        rows.append(row | {"trial": configuration.id, "status": status.value, "params": configuration.params})
        if objective.constraints:
            rows[-1]["feasible"] = objective.is_feasible(row["metrics"])
        if len(manifest.code) > 1:
            rows[-1]["code"] = format_code_versions(configuration.trials) or None
    test = open_directory(rows[0]["dir"]).read_json("test.json") if rows else None
    if test and test["epoch"] == rows[0]["best_epoch"]:
        rows[0]["test"] = test["metrics"]
    if rows and "replicates" in rows[0]:
        _mark_ties(rows, objective)
    if objective.others:
        _mark_pareto_front(rows, objective)
    return rows


def _aggregate_replicates(replicates: list[Row], replicate_count: int, objective: Objective) -> Row:
    """Average the metrics over `replicates`. `dir`, `run_id` and `best_epoch` come from the best replicate."""
    scored = [row for row in replicates if row["metrics"]]
    best = min(scored, key=lambda row: objective.to_cost(row["metrics"][objective.metric]), default=replicates[0])
    metrics = {}
    for name in best["metrics"] if len(scored) == replicate_count else ():
        values = [row["metrics"].get(name) for row in replicates]
        metrics[name] = None if None in values else fmean(values)
        metrics[f"{name}_std"] = None if None in values else stdev(values)
    error = next((row["error"] for row in replicates if row["error"]), None)
    return best | {"metrics": metrics, "error": error, "replicates": replicates}


def _mark_ties(rows: list[Row], objective: Objective) -> None:
    scored_rows = list(filter(is_eligible_row, rows))
    costs = [[objective.compute_costs(item["metrics"])[0] for item in row["replicates"]] for row in scored_rows]
    tied_count = count_tied_rows(costs) if costs else 0
    for rank, row in enumerate(rows):
        row["tied"] = rank < tied_count


def _mark_pareto_front(rows: list[Row], objective: Objective) -> None:
    front: list[tuple[float, ...]] = []
    for row in sorted(rows, key=lambda row: objective.compute_costs(row["metrics"])):
        costs = objective.compute_costs(row["metrics"])
        row["pareto"] = math.inf not in costs and not any(is_pareto_dominant(other, costs) for other in front)
        front += [costs] * row["pareto"]


def to_test_metric_name(metric: str) -> str:
    return f"test_{metric.removeprefix('dev_')}"


def find_varied_parameters(rows: list[Row]) -> list[str]:
    """Return the names of the parameters that differ between `rows`."""
    first_params = rows[0]["params"] if rows else {}
    return [name for name, value in first_params.items() if any(row["params"][name] != value for row in rows)]


def to_frame(rows: list[Row]) -> "pd.DataFrame":
    """Return a DataFrame with a column for each metric and each parameter."""
    import pandas as pd

    def flatten_row(row: Row) -> Row:
        leading = {key: row[key] for key in ("trial", "status", "tied", "pareto", "feasible", "code") if key in row}
        leading |= row["metrics"] | row.get("test", {})
        trailing = {key: row[key] for key in ("best_epoch", "dir", "run_id", "error")}
        params = {f"params.{key}" if key in leading or key in trailing else key: x for key, x in row["params"].items()}
        return leading | params | trailing

    frame = pd.DataFrame(map(flatten_row, rows))
    return frame.astype({"best_epoch": "Int64"}) if rows else frame


def to_csv(rows: list[Row]) -> str:
    return format_frame_as_csv(to_frame(rows))


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{format_value(key)}:{format_value(item)}' for key, item in value.items())}}}"
    return "-" if value is None else "".join(c if c.isprintable() else " " for c in str(value))


def is_eligible_row(row: Row) -> bool:
    return bool(row["metrics"]) and row.get("feasible", True)


def find_winner(rows: list[Row]) -> Row | None:
    """Return the first of `rows`, or None if no feasible trial has a score yet."""
    return rows[0] if rows and is_eligible_row(rows[0]) else None


def require_winner(sweep_directory: SweepFolder, rows: list[Row]) -> Row:
    if (winner := find_winner(rows)) is None:
        if any(row["metrics"] for row in rows):
            constraints = sweep_directory.read_objective().describe_constraints()
            raise InputError(f"No trial in {sweep_directory.location} satisfies {constraints}.")
        raise InputError(f"No trial in {sweep_directory.location} has a score yet.")
    return winner


def format_row_cells(rows: list[Row], objective: Objective, limit: int | None = None) -> list[list[str]]:
    """Return the formatted table cells, header first. Rows on the Pareto front are included beyond `limit`."""
    names, metric = find_varied_parameters(rows), objective.metric
    # The metric is followed by its standard deviation over seeds and its baselines, such as dev_nll_constant.
    first_metrics = rows[0]["metrics"] if rows else {}
    metrics = [metric, *(name for name in first_metrics if re.fullmatch(f"{re.escape(metric)}_[a-z]+", name))]
    metrics += [name for name in objective.metric_names if name not in metrics]
    status_columns = ["status", "code"] if rows and "code" in rows[0] else ["status"]
    return [["rank", "trial", *metrics, "best_epoch", *status_columns, *names]] + [
        [
            f"{rank}{_format_markers(row)}",
            row["trial"],
            *(format_value(row["metrics"].get(name)) for name in metrics),
            format_value(row["best_epoch"]),
            *(format_value(row[column]) for column in status_columns),
            *(format_value(row["params"][name]) for name in names),
        ]
        for rank, row in enumerate(rows, 1)
        if rank <= (limit or rank) or row.get("pareto")
    ]


def _format_markers(row: Row) -> str:
    is_infeasible = bool(row["metrics"]) and not is_eligible_row(row)
    return "=" * row.get("tied", False) + "*" * row.get("pareto", False) + "!" * is_infeasible


def align_columns(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def build_legend(rows: list[Row]) -> list[str]:
    """Return an explanation of each marker in the table."""
    descriptions = {
        "pareto": "* marks the Pareto front: rows that no other row dominates across all objectives.",
        "tied": "= marks rows that are statistically tied with the winner.",
        "feasible": "! marks rows that violate a constraint, or lack its metric, and so cannot win.",
        "code": "`code` gives the versions of the trainer that trained each row. Scores may not be comparable.",
    }
    return [text for key, text in descriptions.items() if rows and key in rows[0]]


def to_table(rows: list[Row], objective: Objective, limit: int | None = None) -> str:
    lines = [align_columns(cells := format_row_cells(rows, objective, limit))]
    if hidden_count := len(rows) + 1 - len(cells):
        lines.append(f"... and {hidden_count} more")
    return "\n".join([*lines, *build_legend(rows)])


def format_scores(scores: dict[str, Any]) -> str:
    return ", ".join(f"{format_value(name)} {format_value(value)}" for name, value in scores.items())
