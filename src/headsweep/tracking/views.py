"""Builds a sweep's run names and the saved view of its trials for the MLflow UI."""

import json

from headsweep.core.records import Objective, Trial
from headsweep.reporting.leaderboard import format_value
from headsweep.storage.manifest import Manifest
from headsweep.tracking.location import to_mlflow_key

TRAINING_VIEW_QUERY = "?workflowType=machine_learning"
SAVED_VIEW_TAG_PREFIX = "mlflow.sharedViewState."  # The UI reads columns from an experiment tag, not from the URL.
MAX_COLUMNS = 16


def list_swept_parameters(manifest: Manifest) -> list[str]:
    sweep = manifest.sweep
    entries = sweep.parameters.items()
    names = [name for name, entry in entries if isinstance(entry, dict) and "value" not in entry]
    return list(dict.fromkeys([*names, *(name for values in sweep.start_with for name in values)]))


def get_mean_metric_key(objective: Objective) -> str:
    """Return the MLflow key of the mean score over replicates. Sorting by it avoids the bias of a single seed."""
    return to_mlflow_key(f"mean_best_{objective.metric}")


def format_run_name(trial: Trial, manifest: Manifest) -> str:
    """Return the trial's number and swept parameters, as in `#7 lr=0.003 widths=[32,32]`."""
    replicate = f".{trial.replicate + 1}" if manifest.identity.replicate_count > 1 else ""
    names = [name for name in list_swept_parameters(manifest) if name in trial.params]
    settings = [f"{name}={format_value(trial.params[name])}" for name in names]
    return " ".join([f"#{trial.number}{replicate}", *settings])[:200]


def build_saved_view(manifest: Manifest, parent_run_id: str) -> tuple[str, str]:
    """Return the key and value of the saved view's tag. `searchFilter` stops the UI from nesting the trial runs."""
    objective = manifest.identity.objective
    columns = [f"metrics.`{to_mlflow_key(f'best_{item.metric}')}`" for item in objective.all]
    if manifest.identity.replicate_count > 1:
        columns.insert(0, f"metrics.`{get_mean_metric_key(objective)}`")
    columns.append("tags.`status`")
    columns += [f"params.`{to_mlflow_key(name)}`" for name in list_swept_parameters(manifest)[:MAX_COLUMNS]]
    view = {
        "selectedColumns": columns,
        "searchFilter": f"tags.`mlflow.parentRunId` = '{parent_run_id}'",
        "orderByKey": columns[0],
        "orderByAsc": objective.goal == "minimize",
    }
    return SAVED_VIEW_TAG_PREFIX + manifest.sweep_id, json.dumps(view)


def build_trials_url(server: str, experiment: str, manifest: Manifest) -> str:
    return f"{server}/#/experiments/{experiment}/runs{TRAINING_VIEW_QUERY}&viewStateShareKey={manifest.sweep_id}"
