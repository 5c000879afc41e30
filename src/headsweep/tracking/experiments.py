"""Opens an MLflow store and a sweep's experiment in that store."""

import os
import sqlite3
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient

from headsweep.core.files import cache_folder, write_whole
from headsweep.core.hashing import digest
from headsweep.tracking.location import get_artifact_root, parse_sqlite_path, to_sqlite_uri

# Without `mlflow.experimentKind`, the UI opens an experiment in its view for generative AI.
EXPERIMENT_KIND_TAGS = {"mlflow.experimentKind": "custom_model_development"}
LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def open_client(uri: str) -> MlflowClient:
    if database := parse_sqlite_path(uri):
        # MLflow creates its default experiment's directory under this root, instead of in the working directory.
        os.environ.setdefault("_MLFLOW_SERVER_ARTIFACT_ROOT", get_artifact_root(database).as_uri())
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(database.with_name(f".{database.name}.lock")):
            if not database.exists():
                _create_database(database)
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            connection.execute("select count(*) from sqlite_master")  # MLflow would retry a corrupt file for minutes.
            _relocate_artifact_paths(connection, get_artifact_root(database))
    return MlflowClient(uri)


def open_experiment(client: MlflowClient, uri: str, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage == "active":
        return experiment.experiment_id
    if experiment:  # The experiment was deleted in the UI, but its name is still reserved.
        client.restore_experiment(experiment.experiment_id)
        client.rename_experiment(experiment.experiment_id, f"{name} (deleted {experiment.experiment_id})")
        client.delete_experiment(experiment.experiment_id)
    # A server assigns the artifact location, so that artifacts are accessible from any machine.
    database = parse_sqlite_path(uri)
    artifacts = (get_artifact_root(database) / digest(name)).as_uri() if database else None
    return client.create_experiment(name, artifacts, EXPERIMENT_KIND_TAGS)


def _create_database(database: Path) -> None:
    """Create `database` from a cached template. MLflow's migrations take a second, and corrupt it if interrupted."""
    template_path = cache_folder("mlflow") / f"empty-{version('mlflow')}.db"
    if not template_path.exists():
        with tempfile.TemporaryDirectory() as temporary_directory:
            new_database = Path(temporary_directory, "new.db")
            MlflowClient(to_sqlite_uri(new_database)).search_experiments(max_results=1)
            with closing(sqlite3.connect(new_database)) as connection, connection:
                connection.execute("delete from experiments")  # MLflow recreates the default experiment on open.
            write_whole(template_path, new_database.read_bytes())
    write_whole(database, template_path.read_bytes())


def _relocate_artifact_paths(connection: sqlite3.Connection, root: Path) -> None:
    """Update the absolute paths that MLflow stores, which are stale after the storage is moved or copied."""
    tables = {name for (name,) in connection.execute("select name from sqlite_master")}
    locations = connection.execute("select artifact_location from experiments").fetchall() if "runs" in tables else []
    columns = LOCATION_COLUMNS if tables.issuperset(table for table, _ in LOCATION_COLUMNS) else ()
    for (old_location,) in locations:
        prefix, separator, name = old_location.rpartition(f"/{root.name}/")
        new_location = f"{root.as_uri()}/{name}"
        if separator and prefix.startswith("file:") and old_location != new_location and (root / name).is_dir():
            with connection:
                for table, column in columns:
                    assignment = f"{column} = :new || substr({column}, length(:old) + 1)"
                    query = f"update {table} set {assignment} where instr({column} || '/', :old || '/') = 1"
                    connection.execute(query, {"old": old_location, "new": new_location})
