"""Copies a sweep directory into MLflow. MLflow tags record the progress, so synchronization can always resume."""

import json
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import batched, chain
from typing import Any

from filelock import FileLock
from mlflow.entities import Metric, ViewType

from headsweep.core.files import cache_folder
from headsweep.core.hashing import digest
from headsweep.core.records import OPEN_STATUSES, Configuration, Status, Trial, group_by_configuration
from headsweep.core.redaction import sanitize_text
from headsweep.reporting.leaderboard import METADATA_KEYS, Row, build_leaderboard, find_winner
from headsweep.storage.code_versions import format_code_versions
from headsweep.storage.manifest import Manifest
from headsweep.storage.sweep_store import FINDINGS, SweepFolder
from headsweep.tracking.experiments import open_client, open_experiment
from headsweep.tracking.location import parse_sqlite_path, to_mlflow_key
from headsweep.tracking.model import log_winner
from headsweep.tracking.sqlite_writer import SqliteWriter
from headsweep.tracking.views import build_saved_view, build_trials_url, format_run_name, get_mean_metric_key
from headsweep.tracking.writers import ClientWriter, MlflowRunState, RunChange

RUN_STATUS = {
    Status.COMPLETED: "FINISHED",
    Status.PRUNED: "FINISHED",
    Status.DIVERGED: "FAILED",
    Status.FAILED: "FAILED",
}
TRIAL_FILES = ("config.json", "history.json", "steps.json", "best.pt")
SWEEP_FILES = ("sweep.json", "report.html", "README.md", "winner.yaml")
RENAMED_METRICS = {
    "lr": "scheduled_lr",  # A metric named `lr` would be confused with the parameter `lr`.
    "gpu_memory": "system/gpu_0_memory_usage_megabytes",  # The GPU metrics use MLflow's system metric names.
    "gpu_utilization": "system/gpu_0_utilization_percentage",
}
UNLOGGED_KEYS = ("epoch", "time", "code")
STATE_TAG = "headsweep.state"
"""The tag that records synchronization progress, which is written last.

Its value is '<epochs> <status>' on a trial's run, and a digest of all trials on the sweep's run.
"""


def create_mirror_lock(sweep_directory: SweepFolder, uri: str, timeout: float = -1) -> AbstractContextManager[Any]:
    """Return the lock that allows one mirror process for each pair of `sweep_directory` and `uri`.

    A mirror process can outlive a killed driver, and two concurrent mirror processes would create duplicate runs.
    """
    return FileLock(cache_folder("locks") / digest(sweep_directory.location, uri), timeout=timeout)


class MlflowMirror:
    def __init__(self, sweep_directory: SweepFolder, uri: str, owner: bool = True) -> None:
        """Open the sweep's run. The run IDs are recorded in `sweep_directory` only if `owner` is true."""
        self._directory, self._uri, self._is_owner = sweep_directory, uri, owner
        self._objective = sweep_directory.read_objective()
        self._client = open_client(uri)
        self._experiment = open_experiment(self._client, uri, sweep_directory.read_experiment_name())
        sqlite_writer = (database := parse_sqlite_path(uri)) and SqliteWriter.open(database, self._experiment)
        self._writer = sqlite_writer or ClientWriter(self._client, self._experiment)
        self._runs: dict[str, MlflowRunState] | None = None
        self._manifest = manifest = sweep_directory.require_manifest()
        sweep_id, self._has_multiple_versions = manifest.sweep_id, len(manifest.code) > 1
        parent_run = next(self._search_runs(f"tags.`headsweep.sweep` = '{sweep_id}'", ViewType.ACTIVE_ONLY), None)
        parent_run = parent_run or self._client.create_run(
            self._experiment, tags={"headsweep.sweep": sweep_id}, run_name=sweep_directory.name
        )
        self._parent_run = MlflowRunState(
            parent_run.info.run_id, parent_run.info.status, parent_run.data.tags.get(STATE_TAG, "")
        )
        self._model_digest = parent_run.data.tags.get("headsweep.model")
        key, view = build_saved_view(manifest, self._parent_run.id)
        if self._client.get_experiment(self._experiment).tags.get(key) != view:
            self._client.set_experiment_tag(self._experiment, key, view)

    def sync_running_sweep(self, trial_ids: Iterable[str] | None, should_stop: Callable[[], bool]) -> None:
        """Synchronize `trial_ids`, or all trials if it is None, while the sweep runs."""
        if self._parent_run.status != "RUNNING" or self._parent_run.state:
            self._client.set_tag(self._parent_run.id, STATE_TAG, "")
            self._client.update_run(self._parent_run.id, "RUNNING")
            self._parent_run.status, self._parent_run.state = "RUNNING", ""
        self._sync_trials(self._directory.read_trials(trial_ids), "RUNNING", should_stop)

    def sync_inactive_sweep(self) -> None:
        """Synchronize an inactive sweep. A sweep that `time_budget` ended stays FINISHED despite unfinished trials."""
        unfinished = any(trial.status in OPEN_STATUSES for trial in self._directory.read_trials())
        self.finalize_sweep(stopped=unfinished and self._parent_run.status != "FINISHED")

    def finalize_sweep(self, stopped: bool) -> None:
        trials = self._directory.read_trials()
        manifest = self._directory.require_manifest()
        state = digest(self._directory.compute_state_hash(trials), manifest.model_dump(), stopped)
        has_recorded_ids = not self._is_owner or self._directory.read_run_ids().get("sweep") == self._parent_run.id
        if state == self._parent_run.state and self._parent_run.status != "RUNNING" and has_recorded_ids:
            return
        if stopped:  # Write the statuses first, in case this process is killed next.
            runs = [*self._get_trial_runs().values(), self._parent_run]
            active_runs = [run for run in runs if run.status == "RUNNING" and not run.deleted]
            self._writer.write([_set_final_status(RunChange(run), "KILLED") for run in active_runs])
        self._sync_trials(trials, "KILLED", lambda: False)
        if manifest.identity.replicate_count > 1:
            mean_changes = map(self._build_mean_changes, group_by_configuration(trials))
            self._writer.write(list(chain.from_iterable(mean_changes)))
        if self._is_owner:
            ids = {trial: run.id for trial, run in self._get_trial_runs().items()} | {"sweep": self._parent_run.id}
            self._directory.files.write_json("mlflow.json", {"experiment": self._experiment, "runs": ids})
        self._update_sweep_run(manifest, trials)
        self._writer.write([_set_final_status(RunChange(self._parent_run), "KILLED" if stopped else "FINISHED")])
        self._client.set_tag(self._parent_run.id, STATE_TAG, state)

    def _get_trial_runs(self) -> dict[str, MlflowRunState]:
        if self._runs is None:
            runs = {}
            for run in self._search_runs(f"tags.`mlflow.parentRunId` = '{self._parent_run.id}'", ViewType.ALL):
                tags, info, deleted = run.data.tags, run.info, run.info.lifecycle_stage != "active"
                runs[tags.get("trial", "")] = MlflowRunState(
                    info.run_id, info.status, tags.get(STATE_TAG, "0 new"), deleted
                )
            self._runs = runs
        return self._runs

    def _search_runs(self, filter_string: str, view_type: int) -> Iterator[Any]:
        page = self._client.search_runs([self._experiment], filter_string, view_type)
        yield from page
        while page.token:
            page = self._client.search_runs([self._experiment], filter_string, view_type, page_token=page.token)
            yield from page

    def _sync_trials(self, trials: list[Trial], unfinished_status: str, should_stop: Callable[[], bool]) -> None:
        for batch in batched(trials, self._writer.BATCH_SIZE):
            if should_stop():
                return
            self._writer.write([change for trial in batch if (change := self._build_change(trial, unfinished_status))])

    def _build_change(self, trial: Trial, unfinished_status: str) -> RunChange | None:
        run = self._get_trial_runs().setdefault(trial.id, MlflowRunState(""))
        status = RUN_STATUS.get(trial.status, unfinished_status)
        running, logged_epochs = status == "RUNNING" and trial.status == Status.UNFINISHED, int(run.state.split()[0])
        state = f"{len(trial.history)} {'running' if running else trial.status}"
        is_retraining = status == "RUNNING" and len(trial.history) < logged_epochs  # The trial was restarted.
        if run.deleted or is_retraining or (run.state, run.status) == (state, status):
            return None
        tags = {"status": trial.status.value, STATE_TAG: state}
        tags |= {"error": trial.error[-5000:]} if trial.error else {}
        tags |= {"code": format_code_versions([trial])} if self._has_multiple_versions and trial.history else {}
        params = {"replicate": trial.replicate} | trial.params if run.state == "0 new" else {}
        change = RunChange(run, self._build_metrics(trial, logged_epochs), _stringify_params(params), tags)
        if not run.id:
            parent_id = self._parent_run.id
            initial_tags = {"mlflow.parentRunId": parent_id, "trial": trial.id, "configuration": trial.configuration}
            initial_tags["replicate"] = str(trial.replicate)  # The trainer may have a parameter of that name.
            initial_tags["mlflow.note.content"] = f"[Its sweep](#/experiments/{self._experiment}/runs/{parent_id})"
            change.creation = format_run_name(trial, self._manifest), int(trial.created * 1000), initial_tags
        if status != "RUNNING":
            change.files = self._directory.get_trial_directory(trial.id), TRIAL_FILES
        run.state = state
        end_time = trial.history[-1].get("time") if trial.history else None
        return change if status == run.status else _set_final_status(change, status, end_time)

    def _build_metrics(self, trial: Trial, logged_epochs: int) -> list[Metric]:
        """Return the metrics after `logged_epochs`. Each has its epoch's timestamp, so MLflow discards duplicates.

        MLflow's table shows a metric's last step, so each step also has the values of the best epoch so far.
        """
        metrics, best = [], self._objective.find_best_epoch(trial.history[:logged_epochs])
        for epoch in trial.history[logged_epochs:]:
            best = self._objective.find_best_epoch([*filter(None, [best]), epoch])
            values = {RENAMED_METRICS.get(name, name): x for name, x in epoch.items() if name not in UNLOGGED_KEYS}
            values |= {f"best_{name}": x for name, x in (best or {}).items() if name not in METADATA_KEYS[1:]}
            metrics += _to_metrics(values, epoch["time"], epoch["epoch"])
        return metrics

    def _build_mean_changes(self, configuration: Configuration) -> list[RunChange]:
        if (score := configuration.compute_score(self._objective)) is None:
            return []
        timestamp = max(trial.history[-1]["time"] for trial in configuration.trials)
        metric = Metric(get_mean_metric_key(self._objective), score, int(timestamp * 1000), 0)
        runs = (self._get_trial_runs()[trial.id] for trial in configuration.trials)
        return [RunChange(run, [metric]) for run in runs if not run.deleted]

    def _update_sweep_run(self, manifest: Manifest, trials: list[Trial]) -> None:
        sweep, identity, files = manifest.sweep, manifest.identity, self._directory.files
        params = {key: getattr(identity, key) for key in ("trainer", "metric", "goal", "seed", "seeds")}
        tags = {"method": sweep.method.rpartition("/")[2], "precision": identity.precision}
        best = find_winner(build_leaderboard(self._directory, group_by_configuration(trials)))
        metrics = []
        if best:
            tags["winner"] = best["trial"]
            scores = {f"best_{self._objective.metric}": best["metrics"][self._objective.metric]} | best.get("test", {})
            metrics = _to_metrics(scores, time.time(), 0)
        tags["mlflow.note.content"] = self._build_description(sweep.description, best)
        params = _stringify_params({f"sweep.{key}": value for key, value in params.items()})
        self._writer.write([RunChange(self._parent_run, metrics, params, tags, (files, SWEEP_FILES))])
        winner = self._directory.read_winner_record()
        if manifest.reported_state != self._directory.compute_state_hash(trials):
            return
        if not winner and self._model_digest:  # An earlier winner's model must not be attributed to the new winner.
            for key in ("model_uri", "headsweep.model"):
                self._client.delete_tag(self._parent_run.id, key)
            self._model_digest = None
        elif winner and (model_digest := digest(files.read_json("winner.json"))) != self._model_digest:
            uri = log_winner(self._uri, self._experiment, self._parent_run.id, self._directory, winner)
            self._writer.write([RunChange(self._parent_run, tags={"headsweep.model": model_digest, "model_uri": uri})])

    def _build_description(self, description: str | None, best: Row | None) -> str:
        """Return the Markdown description of the sweep's run, with user text escaped."""
        lines = [description or "", *(self._directory.files.read_json(FINDINGS) or ())]
        text = "\n\n".join(re.sub(r"([\\`*_\[\]<>#!|~&])", r"\\\1", line) for line in lines if line)[:7000]
        runs = f"#/experiments/{self._experiment}/runs"
        links = [f"[The trials]({build_trials_url('', self._experiment, self._manifest).lstrip('/')})"]
        if best:
            winner = self._get_trial_runs()[best["dir"].rpartition("/")[2]].id
            links.append(f"[The winner]({runs}/{winner})")
            links.append(f"[The report]({runs}/{self._parent_run.id}/artifacts/report.html)")
        return f"{' · '.join(links)}\n\n{text}"


def _to_metrics(values: dict[str, Any], timestamp: float, step: int) -> list[Metric]:
    milliseconds = int(timestamp * 1000)
    return [Metric(to_mlflow_key(name), x, milliseconds, step) for name, x in values.items() if x is not None]


def _stringify_params(params: dict[str, Any]) -> dict[str, str]:
    return {to_mlflow_key(key): (x if isinstance(x, str) else json.dumps(x))[:6000] for key, x in params.items()}


def _set_final_status(change: RunChange, status: str, timestamp: float | None = None) -> RunChange:
    change.run.status, change.status = status, (status, int((timestamp or time.time()) * 1000))
    return change


def describe_mlflow_error(error: Exception, uri: str) -> str:
    """Return a message with the cause of `error` and a hint."""
    text, hint = str(error), "Rerun the command to synchronize it."
    if "Invalid Host header" in text:
        text, hint = "the server does not accept this host name", "Add it to `mlflow server --allowed-hosts`."
    elif "Connection refused" in text or "timed out" in text or "timeout" in text:
        text = "the server is not responding"
    elif "disk is full" in text or "No space left" in text:
        text, hint = "the disk is full", "Free disk space and rerun the command."
    elif "out-of-date database schema" in text:
        text, hint = "the schema is from another MLflow version", f"Run: mlflow db upgrade {shlex.quote(uri)}"
    elif (database := parse_sqlite_path(uri)) and re.search("malformed|not a database|no such table", text):
        text = "the database is corrupt"
        hint = f"Move {database} to a backup path. `headsweep ui` then rebuilds it from the sweep directories."
    return sanitize_text(f"{uri}: {text.strip().splitlines()[0][:300].rstrip('.') if text else repr(error)}. {hint}")
