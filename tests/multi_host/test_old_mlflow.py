"""Tests of logging to an MLflow 2 tracking server."""

import os
import signal
import subprocess
import sys

import pytest

from commands import assert_mlflow_matches_results, find_free_port, read_results, run_cli, wait_until
from headsweep.tracking.location import MLFLOW_ENVIRONMENT
from headsweep.tracking.ui import is_listening
from samples import write_sweep

COMMAND = os.environ.get("HEADSWEEP_MLFLOW_2")


@pytest.mark.skipif(not COMMAND, reason="HEADSWEEP_MLFLOW_2 is not set to an MLflow 2 executable.")
def test_sweep_and_model_are_logged_to_the_named_experiment(tmp_path):
    port, experiment = find_free_port(), "/Users/me@example.com/heads"
    options = ["--backend-store-uri", f"sqlite:///{tmp_path}/old.db", "--port", str(port), "--workers", "1"]
    environment = os.environ | MLFLOW_ENVIRONMENT | {"PATH": f"{os.path.dirname(COMMAND)}:{os.environ['PATH']}"}
    with subprocess.Popen(
        [COMMAND, "server", *options], cwd=tmp_path, env=environment, start_new_session=True
    ) as server:
        try:
            wait_until(lambda: is_listening(port))
            path = write_sweep(tmp_path, tracking_uri=(uri := f"http://127.0.0.1:{port}"), experiment=experiment)
            assert "MLflow synchronization failed" not in run_cli("run", path).stderr
            parent = assert_mlflow_matches_results(uri, experiment, read_results(path))[1]
            assert parent.info.status == "FINISHED"
            load_script = (
                "import mlflow, sys; mlflow.set_tracking_uri(sys.argv[1]); mlflow.pyfunc.load_model(sys.argv[2])"
            )
            subprocess.run(
                [sys.executable, "-c", load_script, uri, parent.data.tags["model_uri"]], check=True, cwd=tmp_path
            )
        finally:
            os.killpg(server.pid, signal.SIGKILL)
