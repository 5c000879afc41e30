"""Batched writes to a SQLite store, in one transaction. MLflow's client takes 25 ms per trial.

A test verifies that SqliteWriter and ClientWriter write the same rows. ClientWriter is used if the database's
revision is not `SCHEMA`.
"""

import os
import sqlite3
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Self

from mlflow.utils.file_utils import local_file_uri_to_path

from headsweep.core.files import write_whole
from headsweep.storage.backend import Directory
from headsweep.tracking.writers import RunChange

SCHEMA = "a8f7c2d654e9"  # The Alembic revision of MLflow 3.19's tables.

INSERT_RUN_SQL = """insert into runs (run_uuid, name, start_time, artifact_uri, experiment_id, status,
    lifecycle_stage, user_id, source_type, source_name, entry_point_name, source_version)
    values (?, ?, ?, ?, ?, 'RUNNING', 'active', 'unknown', 'UNKNOWN', '', '', '')"""
METRIC_VALUES_SQL = "(run_uuid, key, value, timestamp, step, is_nan) values (?, ?, ?, ?, ?, 0)"
UPSERT_LATEST_METRIC_SQL = f"""insert into latest_metrics {METRIC_VALUES_SQL} on conflict do update
    set value = excluded.value, timestamp = excluded.timestamp, step = excluded.step
    where (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"""


class SqliteWriter:
    BATCH_SIZE = 200

    def __init__(self, database: Path, experiment: str, artifacts: str) -> None:
        self._database, self._experiment, self._artifacts = database, int(experiment), artifacts

    @classmethod
    def open(cls, database: Path, experiment: str) -> Self | None:
        """Return a writer, or None if the schema is not `SCHEMA` or the experiment's artifacts are not local."""
        query = "select artifact_location, version_num from experiments, alembic_version where experiment_id = ?"
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            artifacts, schema = connection.execute(query, [experiment]).fetchone()
        return cls(database, experiment, artifacts) if schema == SCHEMA and artifacts.startswith("file:") else None

    def write(self, changes: Sequence[RunChange]) -> None:
        for change in changes:
            change.run.id = change.run.id or uuid.uuid4().hex
            if change.files:
                _link_artifacts(*change.files, Path(local_file_uri_to_path(self._get_artifact_uri(change))))
        with closing(sqlite3.connect(self._database, timeout=60)) as connection, connection:
            for change in changes:
                self._write_change(connection, change)

    def _get_artifact_uri(self, change: RunChange) -> str:
        return f"{self._artifacts}/{change.run.id}/artifacts"

    def _write_change(self, connection: sqlite3.Connection, change: RunChange) -> None:
        run_id, tags = change.run.id, change.tags
        if change.creation:
            name, start, initial_tags = change.creation
            connection.execute(INSERT_RUN_SQL, [run_id, name, start, self._get_artifact_uri(change), self._experiment])
            tags = initial_tags | {"mlflow.runName": name} | tags
        metrics = [(run_id, x.key, x.value, x.timestamp, x.step) for x in change.metrics]
        connection.executemany(f"insert or ignore into metrics {METRIC_VALUES_SQL}", metrics)
        connection.executemany(UPSERT_LATEST_METRIC_SQL, metrics)
        for clause, pairs in (("ignore into params", change.params), ("replace into tags", tags)):
            rows = [(run_id, *pair) for pair in pairs.items()]
            connection.executemany(f"insert or {clause} (run_uuid, key, value) values (?, ?, ?)", rows)
        if change.status:
            connection.execute("update runs set status = ?, end_time = ? where run_uuid = ?", [*change.status, run_id])


def _link_artifacts(directory: Directory, names: Sequence[str], artifacts: Path) -> None:
    """Hard-link `names` into `artifacts`, so that the store does not duplicate checkpoints."""
    artifacts.mkdir(parents=True, exist_ok=True)
    for name in names:
        (artifacts / name).unlink(missing_ok=True)
        try:
            os.link(f"{directory.location}/{name}", artifacts / name)
        except OSError:  # The file is in S3, on another file system, or missing.
            if (content := directory.read(name)) is not None:
                write_whole(artifacts / name, content, durable=False)
