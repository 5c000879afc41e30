"""Fast hyperparameter sweeps of small PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headsweep.core.errors import InputError, SweepError
from headsweep.core.version import __version__ as __version__

if TYPE_CHECKING:
    from headsweep.api import check, clean, compare, evaluate, export, predict, refit, report, results, run, ui
    from headsweep.data.splits import hold_out
    from headsweep.trainer.base import Data, Metric, Params, Split, Trainer

__all__ = [
    "Data",
    "InputError",
    "Metric",
    "Params",
    "Split",
    "SweepError",
    "Trainer",
    "check",
    "clean",
    "compare",
    "evaluate",
    "export",
    "hold_out",
    "predict",
    "refit",
    "report",
    "results",
    "run",
    "ui",
]

# These names are imported lazily, so that `--help` and Ray's lightweight actors do not import PyTorch.
_API_NAMES = ["check", "clean", "compare", "evaluate", "export", "predict", "refit", "report", "results", "run", "ui"]
_TRAINER_NAMES = ["Data", "Metric", "Params", "Split", "Trainer"]
_MODULE_BY_NAME = dict.fromkeys(_API_NAMES, "api") | dict.fromkeys(_TRAINER_NAMES, "trainer.base")
_MODULE_BY_NAME["hold_out"] = "data.splits"


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'headsweep' has no attribute {name!r}")
    return getattr(import_module(f"headsweep.{_MODULE_BY_NAME[name]}"), name)
