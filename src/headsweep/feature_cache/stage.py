"""Runs a backbone on examples. An example is an input, or a tuple of an input and other fields such as a label."""

import uuid
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from headsweep.core.errors import InputError
from headsweep.state.placement import get_local_device
from headsweep.state.rng import preserve_global_rng_state
from headsweep.state.tensors import map_tensors, to_device
from headsweep.storage.feature_file import Arrays

type Backbone = nn.Module | Callable[[], nn.Module]
type Collate = Callable[[list[Any]], Any]

FEATURES_KEY = "features"
"""The array name of a single output. Dict outputs are named `features.KEY`, and other fields `1`, `2` and so on."""


class FrozenStage:
    def __init__(self, backbone: Backbone, collate: Collate | None) -> None:
        self._backbone, self._collate = backbone, collate or default_collate
        self.is_lazy = not isinstance(backbone, nn.Module)
        self.key = uuid.uuid4().hex
        self.device = get_local_device()  # The device is fixed now, since a loader thread has a different current GPU.

    @cached_property
    def module(self) -> nn.Module:
        with preserve_global_rng_state():  # A lazy backbone may never be built, so it must not advance the generators.
            module = self._backbone if isinstance(self._backbone, nn.Module) else self._backbone()
        if not isinstance(module, nn.Module):
            raise InputError(
                "trainer: `backbone` must be an nn.Module, or a zero-argument function that returns one, "
                f"but got a {type(module).__name__}."
            )
        return module.eval().requires_grad_(False)

    def __call__(self, inputs: list[Any]) -> Any:
        """Run the backbone on `inputs`, and return the result on the CPU."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            output = self.module.to(self.device)(to_device(self._collate(inputs), self.device))
        outputs = output.values() if isinstance(output, Mapping) else [output]
        if not all(isinstance(value, Tensor) for value in outputs):
            raise InputError(
                "trainer: `backbone` must return a tensor or a dict of tensors, but returned "
                f"{', '.join(type(value).__name__ for value in outputs)}. Wrap it to convert its output."
            )
        output = dict(output) if isinstance(output, Mapping) else output
        return map_tensors(lambda x: x.cpu().float() if x.dtype == torch.bfloat16 else x.cpu(), output)

    def release_device(self) -> None:
        """Free the GPU memory of the backbone and its activations, which the workers need."""
        if self.device.type == "cuda" and "module" in vars(self):
            self.module.cpu()
            torch.cuda.empty_cache()

    def compute_arrays(self, dataset: Any, rows: range) -> Arrays:
        inputs, *other_columns = zip(*(get_example_fields(dataset[row]) for row in rows), strict=True)
        output = self(list(inputs))
        named_tensors = {FEATURES_KEY: output}
        if isinstance(output, dict):
            named_tensors = {f"{FEATURES_KEY}.{key}": tensor for key, tensor in output.items()}
        for index, column in enumerate(other_columns, 1):
            named_tensors[str(index)] = default_collate(list(column))
            if not isinstance(named_tensors[str(index)], Tensor):
                raise InputError(
                    "trainer: the fields after a frozen stage's input must be only numbers and tensors, "
                    f"but field {index} is a {type(column[0]).__name__}."
                )
        return {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in named_tensors.items()}


def get_example_fields(example: Any) -> tuple[Any, ...]:
    return tuple(example) if isinstance(example, tuple | list) else (example,)
