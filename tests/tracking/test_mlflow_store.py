"""Tests that `SqliteWriter` writes the same rows as `ClientWriter`, and that a moved MLflow store remains valid."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from commands import get_mlflow_runs
from headsweep.storage.sweep_store import SweepFolder
from headsweep.tracking import sqlite_writer
from headsweep.tracking.mirror import MlflowMirror
from in_process import train_and_store_sweep
from samples import write_sweep

CHANGES = [{"x": 1, "lr": 0.5}, {"label": "é"}, {"fault": "raise", "fault_step": 2}]


def read_normalized_rows(database):
    """Return all rows of the trials' runs in `database`, without the store-specific run IDs and directory path."""
    with closing(sqlite3.connect(database)) as connection:
        runs = dict(connection.execute("select run_uuid, name from runs"))
        tables = [name for (name,) in connection.execute("select name from sqlite_master where type = 'table'")]
        rows = [f"{table} {row}" for table in tables for row in connection.execute(f"select * from {table}")]
    rows = [
        row
        for row in rows
        if any(id in row.split("'mlflow.note")[0] or id in row[-40:] for id in runs if "#" in runs[id])
    ]
    for id, name in (runs | {str(database.parent): ""}).items():
        rows = [row.replace(id, name) for row in rows]
    return sorted(rows)


def test_sqlite_writer_rows_and_artifacts_match_mlflow_client(tmp_path, monkeypatch):
    path, stores = write_sweep(tmp_path, parameters={"epochs": 4}), [tmp_path / x / "mlflow.db" for x in "ab"]
    writers, schema = [], sqlite_writer.SCHEMA
    for epochs in (1, 3, 4):
        directory = train_and_store_sweep(path, CHANGES, epochs=epochs)
        for store, supported_schema in zip(stores, (schema, "another"), strict=True):
            monkeypatch.setattr(sqlite_writer, "SCHEMA", supported_schema)
            mirror = MlflowMirror(directory, f"sqlite:///{store}", owner=False)
            mirror.sync_inactive_sweep() if epochs == 4 else mirror.sync_running_sweep(None, lambda: False)
            writers.append(type(mirror._writer).__name__)
        assert read_normalized_rows(stores[0]) == read_normalized_rows(stores[1]) != []
    assert writers[:2] == ["SqliteWriter", "ClientWriter"]
    files = [
        sorted((x.name, x.read_bytes()) for x in store.parent.glob("mlartifacts/*/*/artifacts/*")) for store in stores
    ]
    assert files[0] == files[1] and len(files[0]) > 12


def test_best_metric_is_logged_at_each_epoch(tmp_path):
    directory = train_and_store_sweep(write_sweep(tmp_path, parameters={"epochs": 6, "batch_size": 2}), [{"lr": 3}])
    MlflowMirror(directory, uri := f"sqlite:///{tmp_path}/mlflow.db").sync_inactive_sweep()
    client, _, children = get_mlflow_runs(uri, "sweep")
    (run,), losses = children.values(), [epoch["dev_loss"] for epoch in directory.read_trials()[0].history]
    points = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, "best_dev_loss"))
    assert points == [(n, min(losses[:n])) for n in range(1, 7)] and losses != sorted(losses, reverse=True)
    assert "lr" in run.data.params and "lr" not in run.data.metrics


def test_artifacts_resolve_after_directory_move(tmp_path):
    directory = train_and_store_sweep(write_sweep(tmp_path / "here", parameters={"epochs": 1}), [{}])
    MlflowMirror(directory, f"sqlite:///{tmp_path}/here/runs/mlflow.db").sync_inactive_sweep()
    moved = shutil.move(tmp_path / "here", tmp_path / "over there")
    train_and_store_sweep(moved / "sweep.yaml", [{"x": 1}])
    MlflowMirror(SweepFolder(f"{moved}/runs/sweep"), uri := f"sqlite:///{moved}/runs/mlflow.db").sync_inactive_sweep()
    client, _, children = get_mlflow_runs(uri, "sweep")
    for trial, run in children.items():
        downloaded_path = Path(client.download_artifacts(run.info.run_id, "best.pt", str(tmp_path)))
        assert downloaded_path.read_bytes() == (moved / "runs/sweep/trials" / trial / "best.pt").read_bytes()
    assert len(children) == 2 and not (tmp_path / "here").exists()
