"""Operations on batches and checkpoints: tensors nested in mappings, lists, tuples and dataclasses."""

import copy
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

ATOMIC_TYPES = frozenset([type(None), bool, int, float, complex, str, bytes])


def map_tensors(
    function: Callable[[Tensor], Any], structure: Any, map_other: Callable[[Any], Any] | None = None
) -> Any:
    """Return `structure` with `function` applied to each tensor, and `map_other` to other non-atomic leaves."""
    if isinstance(structure, Tensor):
        return function(structure)
    if type(structure) in ATOMIC_TYPES:
        return structure
    if type(structure) is dict:
        return {key: map_tensors(function, value, map_other) for key, value in structure.items()}
    if isinstance(structure, list | tuple) and not isinstance(structure, PackedSequence):
        items = [map_tensors(function, item, map_other) for item in structure]
        return type(structure)(*items) if hasattr(structure, "_fields") else type(structure)(items)
    if isinstance(structure, MutableMapping) or (is_dataclass(structure) and hasattr(structure, "__dict__")):
        result = copy.copy(structure)
        members = result if isinstance(result, MutableMapping) else vars(result)
        for key, value in list(members.items()):
            members[key] = map_tensors(function, value, map_other)
        return result
    return map_other(structure) if map_other else structure


def collect_tensors(structure: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, structure)
    return tensors


def clone_batch(batch: Any) -> Any:
    """Return a copy of `batch` that shares neither memory nor an autograd graph with it."""

    def clone_tensor(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.is_leaf) if tensor.requires_grad else tensor.clone()

    return map_tensors(clone_tensor, batch, copy.deepcopy)


def get_batch_signature(batch: Any) -> Hashable:
    """Return a key for the structure and tensor metadata of `batch`, which ignores tensor values.

    If `batch` contains an unsupported object type, the key equals no other key.
    """
    opaque_objects: list[object] = []
    metadata = map_tensors(lambda x: (x.shape, x.stride(), x.dtype, x.requires_grad), batch, opaque_objects.append)
    return object() if opaque_objects else repr(metadata)


def to_device(batch: Any, device: torch.device) -> Any:
    def move_object(value: Any) -> Any:
        return value.to(device) if hasattr(value, "to") else value

    if device.type == "cpu":
        return batch
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch, move_object)


def get_tensor_versions(tensors: list[Tensor]) -> list[int]:
    """Return the private autograd version counters of `tensors`, which in-place operations increment."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def count_examples(batch: Any) -> int:
    """Return the length of the first tensor, for a `batch` that was not collated from a list of examples."""
    return next((len(tensor) for tensor in collect_tensors(batch) if tensor.ndim), 1)
