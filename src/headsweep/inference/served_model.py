"""Implements the winner's MLflow model, and converts its arguments into the predictor's inputs."""

import json
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headsweep.core.errors import InputError
from headsweep.data.loading import load_class
from headsweep.inference.comparison import to_array
from headsweep.inference.predictor import Predictor, PredictorSpec
from headsweep.source.trainer_source import find_trainer_source
from headsweep.storage.migrations import load_winner_record
from headsweep.trainer.scored_call import SINGLE_INPUT, SINGLE_OUTPUT
from headsweep.training.checkpoints import read_checkpoint


class ServedModel:
    def __init__(self, directory: str) -> None:
        record = load_winner_record(json.loads(Path(directory, "winner.json").read_bytes()))
        if record.files:
            trainer_class = load_class(find_trainer_source(str(Path(directory, "trainer", record.trainer_class))))
        else:
            trainer_class = pkgutil.resolve_name(record.trainer_class)
        spec = PredictorSpec.from_json(record.predictor)
        self.predictor = Predictor(trainer_class, read_checkpoint(Path(directory, "best.pt")), spec)
        self._columns = record.columns

    def predict(self, model_input: Any, params: Any = None) -> np.ndarray | dict[str, np.ndarray]:
        outputs = self.predictor.predict(self._to_named_inputs(model_input))
        arrays = {name: to_array(output) for name, output in outputs.items()}
        return arrays if len(arrays) > 1 else arrays[SINGLE_OUTPUT]

    def _to_named_inputs(self, value: Any) -> dict[str, np.ndarray]:
        specs = self.predictor.spec.inputs
        if isinstance(value, list) and value and isinstance(value[0], Mapping):  # `value` is a list of JSON records.
            value = {key: [record[key] for record in value] for key in value[0]}
        is_frame = hasattr(value, "columns")
        keys = list(value) if is_frame or isinstance(value, Mapping) else []
        is_text = all(spec.dtype == "str" for spec in specs.values())
        if len(specs) > 1 or keys == list(specs):
            return {name: _read_column(value, name, keys) for name in specs}
        if self._columns and any(isinstance(key, str) for key in keys):
            value = np.column_stack([_read_column(value, name, keys) for name in self._columns])
        elif len(keys) == 1 and (is_text or np.ndim(_read_column(value, keys[0], keys)) > 1):
            value = _read_column(value, keys[0], keys)
        elif len(keys) > 1 and (is_text or any(isinstance(key, str) for key in keys)):
            raise InputError(
                "The model has no stored names for its input columns, so it cannot check their order. Pass an "
                "array of its preprocessed inputs. Or call `self.keep(columns=[...])` in the trainer's `split`, and "
                "move all preprocessing into the model."
            )
        return {SINGLE_INPUT: np.asarray([value] if isinstance(value, str) else value, object if is_text else None)}


def _read_column(table: Any, name: Any, keys: list[Any]) -> np.ndarray:
    if name not in keys:
        actual = ", ".join(map(str, keys)) or "an array"
        raise InputError(f"The model needs the input or column {name}, but got: {actual}.")
    column = np.asarray(table[name])
    return np.asarray(column.tolist()) if column.dtype == object else column
