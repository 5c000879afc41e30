"""The entry point of `mlflow.pyfunc.load_model`. Logged models store this module's name."""

from headsweep.inference.served_model import ServedModel


def _load_pyfunc(data_path: str) -> ServedModel:
    return ServedModel(data_path)
