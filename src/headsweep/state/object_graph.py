"""Traversal of the objects that a trainer or a model references through attributes and containers."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from io import IOBase
from types import MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from headsweep.core.user_code import is_user_module
from headsweep.state.rng import GENERATOR_TYPES
from headsweep.state.tensors import ATOMIC_TYPES

CONTAINERS = (dict, list, tuple, set, deque)
HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MAX_COPIED_BYTES = 1 << 20
MIN_TENSOR_BYTES = 8 << 10  # Copying a tensor has a fixed overhead, equivalent to this many bytes.
MAX_COPIED_LENGTH = 1000
MAX_DATASET_CONTAINER_LENGTH = 16  # A longer list in a dataset is assumed to contain examples, not transforms.
_MODULE_INTERNAL_ATTRIBUTES = set(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


class DatasetHolder(Dataset[Any]):
    """A wrapper whose attributes `find_objects` treats as dataset content, even if they are plain lists."""

    def __init__(self, **datasets: Any) -> None:
        vars(self).update(datasets)


class VariableScope:
    """The variables of a module or a class."""

    def __init__(self, owner: dict[str, Any] | type) -> None:
        self.owner = owner

    def get_variables(self) -> dict[str, Any]:
        items = (self.owner if isinstance(self.owner, dict) else vars(self.owner)).items()
        return {key: value for key, value in items if not key.startswith(("__", "_abc"))}

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[key] = value
        else:
            setattr(self.owner, key, value)


class ObjectNode(NamedTuple):
    path: str
    """The access path from a root, such as `self.ema.shadow['0.weight']`."""
    value: Any
    in_module: bool = False
    in_dataset: bool = False


def get_members(value: Any) -> Mapping[Any, Any] | None:
    """Return the items or attributes of `value`, or None for a tensor, a generator or an opaque library object."""
    if isinstance(value, CONTAINERS):
        return value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, nn.Module):
        return {key: member for key, member in vars(value).items() if key not in _MODULE_INTERNAL_ATTRIBUTES}
    if isinstance(value, VariableScope):
        return value.get_variables()
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    cls = type(value)
    if isinstance(value, (Tensor, type, ModuleType, Enum, *GENERATOR_TYPES)):
        return None
    if isinstance(value, BaseModel):
        return None if value.model_config.get("frozen") or not is_user_module(cls.__module__) else vars(value)
    slots = get_slot_names(value)
    if not (slots or hasattr(value, "__dict__")):
        return None
    has_state_method = hasattr(cls, "load_state_dict") or hasattr(cls, "partial_fit")
    is_stateful = has_state_method or isinstance(value, Dataset | Sampler | SimpleNamespace | Namespace)
    # A copy of an object with a `__del__` finalizer would close the original's files.
    if not (is_stateful or is_user_module(cls.__module__)) or hasattr(cls, "__del__"):
        return None
    slot_values = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slot_values if slots else vars(value)


def assign_member(holder: Any, key: Any, value: Any) -> None:
    """Set the member `key` of `holder`, as `get_members` lists it."""
    if key in get_slot_names(holder):
        return object.__setattr__(holder, key, value)
    target: Any = holder if isinstance(holder, (VariableScope, *CONTAINERS)) else vars(holder)
    target[key] = value


def get_slot_names(value: Any) -> list[str]:
    """Return the names of the slots that user-defined classes declare for `value`."""
    if not hasattr(type(value), "__slots__"):
        return []
    bases = [base for base in type(value).__mro__ if "__slots__" in vars(base) and is_user_module(base.__module__)]
    return [name for base in bases for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)]


def is_shared_data(node: ObjectNode) -> bool:
    """Return whether `node` is too large to copy for each trial, or is a dataset's content, cache or generator."""
    value = node.value
    if node.in_module or isinstance(value, nn.Parameter):
        return False
    if isinstance(value, nn.Module):
        return node.in_dataset and next(value.parameters(), None) is not None
    if isinstance(value, CONTAINERS):
        if node.in_dataset:
            return not 0 < len(value) <= MAX_DATASET_CONTAINER_LENGTH
        return len(value) > MAX_COPIED_LENGTH or _estimate_bytes(value) > MAX_COPIED_BYTES
    is_array_or_generator = isinstance(value, (Tensor, np.ndarray, *GENERATOR_TYPES))
    return is_array_or_generator and (node.in_dataset or _estimate_bytes(value) > MAX_COPIED_BYTES)


def is_iterator(node: ObjectNode) -> bool:
    """Return whether `node` is an iterator with an opaque position, such as `cycle(loader)`. Files are excluded."""
    is_non_file_iterator = isinstance(node.value, Iterator) and not isinstance(node.value, IOBase)
    return is_non_file_iterator and not node.in_dataset and get_members(node.value) is None


def find_objects(roots: Mapping[str, Any], is_leaf: Callable[[ObjectNode], bool]) -> list[ObjectNode]:
    """Return each object reachable from `roots` once, by its shortest path. `is_leaf` nodes are not expanded."""
    root_nodes = [ObjectNode(*root) for root in roots.items()]
    nodes = list(_walk_graph(root_nodes, is_leaf, set(), set()))
    datasets = [node._replace(in_dataset=True) for node in nodes[len(root_nodes) :] if _is_dataset(node.value)]
    if not datasets:
        return nodes
    # An object that a dataset references counts as dataset content, even if a shorter path leads to it.
    root_ids = {id(root.value) for root in root_nodes}
    dataset_ids = {id(node.value) for node in _walk_graph(datasets, is_leaf, set(), root_ids)}
    return list(_walk_graph(root_nodes, is_leaf, dataset_ids, set()))


def _walk_graph(
    root_nodes: list[ObjectNode], is_leaf: Callable[[ObjectNode], bool], dataset_ids: set[int], visited_ids: set[int]
) -> Iterator[ObjectNode]:
    queue = deque(root_nodes)
    while queue:
        node = queue.popleft()
        if id(node.value) in visited_ids:
            continue
        visited_ids.add(id(node.value))
        yield node
        if (children := get_members(node.value)) and not is_leaf(node):
            in_module = node.in_module or isinstance(node.value, nn.Module)
            for index, (key, member) in enumerate(children.items()):
                if type(member) not in ATOMIC_TYPES:
                    path = format_member_path(node, key if type(key) in ATOMIC_TYPES else index)
                    queue.append(ObjectNode(path, member, in_module, node.in_dataset or id(member) in dataset_ids))


def format_member_path(holder: ObjectNode, key: Any) -> str:
    return f"{holder.path}[{key!r}]" if isinstance(holder.value, CONTAINERS) else f"{holder.path}.{key}"


def get_root_attribute(path: str) -> str:
    """Return the top-level attribute of `path`, such as `ema` for `self.ema['0.weight']`."""
    return path.removeprefix("self.").replace("[", ".").partition(".")[0]


def _is_dataset(value: Any) -> bool:
    is_indexable = hasattr(type(value), "__getitem__") and not isinstance(value, (nn.Module, *CONTAINERS))
    return isinstance(value, Dataset) or (is_indexable and get_members(value) is not None)


def _estimate_bytes(value: Any, depth: int = 3) -> int:
    if isinstance(value, Tensor):
        # A deep copy of a view copies its entire storage.
        copies_storage = value.layout == torch.strided and not isinstance(value, nn.Parameter)
        return max(value.untyped_storage().nbytes() if copies_storage else 0, MIN_TENSOR_BYTES)
    if isinstance(value, CONTAINERS) and depth:
        items = value.values() if isinstance(value, dict) else value
        item_bytes = sum(_estimate_bytes(item, depth - 1) for item in items) if len(value) <= MAX_COPIED_LENGTH else 0
        return 8 * len(value) + item_bytes
    return max(value.nbytes, MIN_TENSOR_BYTES) if isinstance(value, np.ndarray) else 0
