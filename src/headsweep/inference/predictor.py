"""A checkpoint's predictor, with the description of its inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from headsweep.core.errors import InputError
from headsweep.inference.call_binding import InputSource
from headsweep.inference.comparison import are_outputs_close, to_array
from headsweep.state.rng import preserve_global_rng_state, seed_global_generators
from headsweep.trainer.base import Checkpoint, Trainer
from headsweep.trainer.scored_call import SINGLE_OUTPUT, ScoredCall, select_row_outputs

SELF_TEST_ROW_COUNT = 3
SELF_TEST_VALUE_COUNT = 32  # The number of values that are stored for each output.


@dataclass(frozen=True)
class ArraySpec:
    dtype: str
    shape: list[int]
    """The shape of an example batch."""
    free_axes: list[int]
    """The axes that may have any size. The batch axis, 0, is always included."""

    @classmethod
    def from_array(cls, array: Any, free_axes: Any) -> Self:
        dtype = str(array.dtype).removeprefix("torch.") if isinstance(array, Tensor) else str(array.dtype)
        is_text = isinstance(array, np.ndarray) and array.dtype.kind in "OU"
        return cls("str" if is_text else dtype, list(array.shape), sorted({0, *free_axes} & set(range(array.ndim))))

    @property
    def dynamic_shape(self) -> list[int | None]:
        return [None if axis in self.free_axes else size for axis, size in enumerate(self.shape)]

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        pairs = zip(self.dynamic_shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(expected in (None, size) for expected, size in pairs)

    def convert_input(self, value: Any, name: str) -> Any:
        """Cast `value` to `self.dtype`, unless that would change a number by more than rounding."""
        if self.dtype == "str":
            return np.asarray(value, object).reshape(-1)
        tensor, dtype = value if isinstance(value, Tensor) else torch.tensor(value), getattr(torch, self.dtype)
        if not self.accepts_shape(tensor.shape):
            raise InputError(
                f"The model's {name} has the shape {self.describe()}, but got {tuple(tensor.shape)}. "
                "If an axis may have any size, list it in the trainer's `free_axes`."
            )
        converted = tensor.to(dtype)
        if not dtype.is_floating_point and not torch.equal(converted.to(tensor.dtype), tensor):
            raise InputError(f"The model's {name} has dtype {self.dtype}, which cannot represent the given values.")
        return converted

    def describe(self) -> str:
        return f"({', '.join(str(size or 'any') for size in self.dynamic_shape)})"


@dataclass(frozen=True)
class PredictorSpec:
    """The verified properties of a predictor, which include none of the user's data."""

    call: ScoredCall | None = None
    sources: dict[str, InputSource] = field(default_factory=dict)
    """The source of each input. The dict is empty if the trainer's `predictor_input` selects the input."""
    inputs: dict[str, ArraySpec] = field(default_factory=dict)
    """The spec of each input. The dict is empty if the inputs are passed without conversion."""
    self_test: dict[str, list[float]] | None = None
    """The first SELF_TEST_VALUE_COUNT values of each output, for seeded synthetic inputs."""
    output_names: list[str] = field(default_factory=list)
    """The names of the per-example outputs, which are stored because another output's length can equal a batch size."""
    transforms_arrays: bool = False
    """Whether `split` changes the values of a .npy or .npz training file whose shapes match the model's inputs."""
    columns: list[str] = field(default_factory=list)
    """The names of a single input's columns, if the model takes the table's unmodified values."""

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(content)


class Predictor:
    def __init__(self, trainer_class: type[Trainer], checkpoint: Checkpoint, spec: PredictorSpec) -> None:
        """Raise InputError if the model no longer gives the outputs of `spec.self_test`."""
        if spec.call:
            checkpoint = checkpoint | {"headsweep": checkpoint["headsweep"] | {"call": asdict(spec.call)}}
        with preserve_global_rng_state():
            self.spec, self.function = spec, trainer_class.predictor(checkpoint)
        if spec.self_test and not are_outputs_close(spec.self_test, self.run_self_test() or {}):
            raise InputError(
                "The model no longer reproduces its verified outputs. A file or dataset that the model reads has "
                "changed. Restore the original, or store the values with `self.keep`."
            )

    @torch.no_grad()
    def predict(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the outputs by name. A single output is named `output`."""
        values = [spec.convert_input(inputs[name], name) for name, spec in self.spec.inputs.items()] or list(
            inputs.values()
        )
        row_count = _count_rows(values[0])
        if any(_count_rows(value) != row_count for value in values):
            row_counts = list(map(_count_rows, values))
            raise InputError(
                f"The inputs {', '.join(self.spec.inputs or inputs)} have different numbers of rows: {row_counts}."
            )
        if row_count == 1 and self.spec.output_names:  # `squeeze()` would drop the batch axis of a single row.
            doubled = {name: torch.cat([value] * 2) for name, value in zip(self.spec.inputs, values, strict=True)}
            return {name: output[:1] for name, output in self.predict(doubled).items()}
        output = self.function(*values)
        outputs = select_row_outputs(torch.from_numpy(output) if isinstance(output, np.ndarray) else output, row_count)
        outputs = {name: x for name, x in outputs.items() if name in (self.spec.output_names or outputs)}
        if not outputs:
            raise InputError(f"For {row_count} examples, the predictor returned no tensor with {row_count} rows.")
        return outputs if len(outputs) > 1 else {SINGLE_OUTPUT: next(iter(outputs.values()))}

    def run_self_test(self) -> dict[str, list[float]] | None:
        """Return the first output values for synthetic inputs, or None if the model rejects those inputs."""
        with preserve_global_rng_state(), suppress(Exception):
            seed_global_generators(0)
            outputs = self.predict({name: _create_input(spec) for name, spec in self.spec.inputs.items()})
            samples = {name: to_array(x).ravel()[:SELF_TEST_VALUE_COUNT] for name, x in outputs.items()}
            return {name: np.nan_to_num(x.astype(float), posinf=0, neginf=0).tolist() for name, x in samples.items()}
        return None

    def add_self_test(self) -> None:
        first, second = self.run_self_test(), self.run_self_test()
        self.spec = replace(self.spec, self_test=first if first == second else None)


def _count_rows(value: Any) -> int:
    return _count_rows(next(iter(value.values()))) if isinstance(value, Mapping) else len(value)


def _create_input(spec: ArraySpec) -> Tensor:
    shape, dtype = (SELF_TEST_ROW_COUNT, *spec.shape[1:]), getattr(torch, spec.dtype)
    return torch.rand(shape).to(dtype) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)
