"""The winner as an MLflow model."""

import tempfile
import warnings
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException

from headsweep.core.secret_scan import find_secret
from headsweep.source.trainer_source import PICKLE, PICKLE_HASH
from headsweep.storage.manifest import WinnerRecord
from headsweep.storage.sweep_store import SweepFolder
from headsweep.tracking.signature import create_signature, list_requirements


def log_winner(uri: str, experiment: str, run_id: str, sweep_directory: SweepFolder, winner: WinnerRecord) -> str:
    """Log `winner` as an MLflow model, and return the model's URI."""
    packages = {"headsweep", *([] if winner.files else [winner.trainer_class.partition(".")[0]])}
    specs = map(find_spec, sorted(packages))
    code_paths = [path for spec in specs for path in getattr(spec, "submodule_search_locations", None) or ()]
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        # The tracking URI is global state, and `headsweep.ui` calls `log_winner` in the user's process.
        stack.callback(mlflow.set_tracking_uri, mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None)
        mlflow.set_tracking_uri(uri)
        data_path = Path(temporary_directory, "winner")
        stored_files = {name: (sweep_directory.files / winner.code).read(name) or b"" for name in winner.files}
        # Sweeps of storage formats 1 and 2 may have stored files that contain secrets.
        files: dict[str, bytes | None] = {
            f"trainer/{name}": content
            for name, content in stored_files.items()
            if name in (PICKLE, PICKLE_HASH) or not find_secret(name, content)
        }
        files["winner.json"] = sweep_directory.files.read("winner.json")
        files["best.pt"] = sweep_directory.get_trial_directory(winner.trial).read("best.pt")
        for name, content in files.items():
            (data_path / name).parent.mkdir(parents=True, exist_ok=True)
            (data_path / name).write_bytes(content or b"")
        model_arguments = {
            "loader_module": "headsweep.tracking.predictor",
            "data_path": str(data_path),
            "code_paths": code_paths,
            "signature": create_signature(winner),
            "pip_requirements": list_requirements(winner),
        }
        # MLflow warns about the missing input example. It is omitted because it would contain the user's data.
        with mlflow.start_run(run_id, experiment), warnings.catch_warnings(action="ignore"):
            try:
                return mlflow.pyfunc.log_model(name="model", tags={"trial": winner.trial}, **model_arguments).model_uri
            except MlflowException as error:
                if error.get_http_status_code() != 404:
                    raise
            # An MLflow 2 server has no logged models, so the model is stored as an artifact of the run.
            mlflow.pyfunc.save_model(f"{temporary_directory}/model", **model_arguments)
            mlflow.log_artifacts(f"{temporary_directory}/model", "model")
            return f"runs:/{run_id}/model"
