"""Changes to MLflow runs, and a writer that applies them through MLflow's client."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from headsweep.storage.backend import Directory

MAX_METRICS_PER_CALL = 500  # MLflow accepts 1,000 entries per call.


@dataclass
class MlflowRunState:
    id: str  # `id` is empty until the run has been created.
    status: str = "RUNNING"
    state: str = "0 new"
    deleted: bool = False


@dataclass
class RunChange:
    run: MlflowRunState
    metrics: list[Metric] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    """The tags record the mirror's progress, so they are stored after the metrics and the files."""
    files: tuple[Directory, Sequence[str]] | None = None
    status: tuple[str, int] | None = None
    """The run's status and its timestamp in milliseconds."""
    creation: tuple[str, int, dict[str, str]] | None = None
    """A new run's name, start time and initial tags."""


class ClientWriter:
    BATCH_SIZE = 1  # The preferred number of changes per `write` call.

    def __init__(self, client: MlflowClient, experiment: str) -> None:
        self._client, self._experiment = client, experiment

    def write(self, changes: Sequence[RunChange]) -> None:
        for change in changes:
            run, metrics = change.run, change.metrics
            if change.creation:
                name, start_time, initial_tags = change.creation
                run.id = self._client.create_run(self._experiment, start_time, initial_tags, name).info.run_id
            if change.files:
                self._upload_artifacts(run, *change.files)
            for start in range(MAX_METRICS_PER_CALL, len(metrics), MAX_METRICS_PER_CALL):
                self._client.log_batch(run.id, metrics[start : start + MAX_METRICS_PER_CALL])
            params, tags = [Param(*x) for x in change.params.items()], [RunTag(*x) for x in change.tags.items()]
            self._client.log_batch(run.id, metrics[:MAX_METRICS_PER_CALL], params, tags)
            if change.status:
                self._client.set_terminated(run.id, *change.status)

    def _upload_artifacts(self, run: MlflowRunState, directory: Directory, names: Sequence[str]) -> None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for name in names:
                if (content := directory.read(name)) is not None:
                    Path(temporary_directory, name).write_bytes(content)
            self._client.log_artifacts(run.id, temporary_directory)
