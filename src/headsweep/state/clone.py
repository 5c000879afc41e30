"""Per-trial copies of a trainer, which isolate each trial's mutations from the other trials."""

import copy
import inspect
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headsweep.core.errors import InputError
from headsweep.core.user_code import is_user_module
from headsweep.state import object_graph
from headsweep.state.closures import add_closure_copies, bind_closure_copies, find_closures, substitute_closure_copies
from headsweep.state.object_graph import (
    CONTAINERS,
    DatasetHolder,
    ObjectNode,
    VariableScope,
    find_objects,
    is_shared_data,
)
from headsweep.state.rng import GENERATOR_TYPES, SharedGenerators
from headsweep.state.snapshot import StateSnapshot
from headsweep.state.tensors import get_tensor_versions


class CloneFactory[Value]:
    """Creates deep copies that share large arrays and lists, dataset content and library objects with the original."""

    def __init__(self, original: Value) -> None:
        self._original = original
        nodes = find_objects({"self": original}, is_shared_data)[1:]
        self._closures = find_closures(nodes)
        self._shared = [node for node in nodes if is_shared_data(node) or not _is_copyable_value(node.value)]
        outside_datasets = [node for node in self._shared if not node.in_dataset]
        containers = [node for node in outside_datasets if isinstance(node.value, CONTAINERS)]
        self._containers = [(node, _snapshot_container(node.value)) for node in containers]
        self.iterator_paths = [node.path for node in outside_datasets if object_graph.is_iterator(node)]

    def copy(self) -> "Clone[Value]":
        shared = [node._replace(value=_create_shared_view(node)) for node in self._shared]
        memo = {id(old.value): new.value for old, new in zip(self._shared, shared, strict=True)}
        add_closure_copies(self._closures, memo)
        preexisting_ids = {id(memo), *memo}
        value = copy.deepcopy(self._original, memo)
        if self._closures:
            substitute_closure_copies(
                self._closures, memo, [new for old, new in memo.items() if old not in preexisting_ids]
            )
        bind_closure_copies(self._closures, memo)
        return Clone(value, shared, self._containers)


class Clone[Value]:
    def __init__(self, value: Value, shared: list[ObjectNode], containers: list[tuple[ObjectNode, Any]]) -> None:
        self.value, self._shared, self._containers = value, shared, containers
        self._ids = {id(node.value) for node in shared}
        self._tensors = [node for node in shared if isinstance(node.value, Tensor)]
        self._versions = self._get_shared_tensor_versions()

    def is_shared(self, node: ObjectNode) -> bool:
        return id(node.value) in self._ids

    def unshare_storage(self, model: nn.Module) -> None:
        """Copy the weight storage of `model`, and stop checking the shared tensors that back those weights."""
        self.require_shared_data_unchanged()
        copy_weight_storage(model)
        if self._tensors:  # A weight shares its version counter with the tensor that it was created from.
            torch.autograd.graph.increment_version([*model.parameters(), *model.buffers()])
            pairs = zip(self._tensors, self._versions, self._get_shared_tensor_versions(), strict=True)
            self._tensors = [node for node, previous, current in pairs if previous == current]
            self._versions = self._get_shared_tensor_versions()

    def _get_shared_tensor_versions(self) -> list[int]:
        return get_tensor_versions([node.value for node in self._tensors])

    def require_shared_data_unchanged(self) -> None:
        versions = zip(self._tensors, self._versions, self._get_shared_tensor_versions(), strict=True)
        changed = [node for node, previous, current in versions if previous != current]
        changed += [node for node, previous in self._containers if not _matches_snapshot(node.value, previous)]
        if changed:
            raise InputError(
                f"A trial changed {changed[0].path} in place, but all trials share it, since it is large or is part "
                "of a dataset. Create or copy it in `model`."
            )


def _snapshot_container(container: Any) -> Any:
    """Return a two-level shallow copy of `container`."""
    if isinstance(container, dict):
        return {key: copy.copy(item) if isinstance(item, CONTAINERS) else item for key, item in container.items()}
    if type(container) in (list, tuple):
        return type(container)(copy.copy(item) if isinstance(item, CONTAINERS) else item for item in container)
    return copy.copy(container)


def _matches_snapshot(container: Any, snapshot: Any) -> bool:
    """Return whether `container` equals `snapshot`.

    `==` compares items by identity first, so it raises only if a tensor or an array has been replaced.
    """
    try:
        return bool(container == snapshot)
    except (RuntimeError, ValueError):
        return False


def copy_weight_storage(model: nn.Module) -> nn.Module:
    """Give the CPU parameters and buffers of `model` their own storage, preserving weight tying.

    A weight may be a view of the dataset, for example after `Embedding.from_pretrained`.
    """
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_cpu and not nn.parameter.is_lazy(t)]
    for tensor, copied_data in zip(tensors, copy.deepcopy([tensor.data for tensor in tensors]), strict=True):
        tensor.data = copied_data
    return model


def _is_copyable_value(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_leaf  # `deepcopy` rejects non-leaf tensors.
    return isinstance(value, (np.ndarray, *GENERATOR_TYPES)) or object_graph.get_members(value) is not None


def _create_shared_view(node: ObjectNode) -> Any:
    """Return the shared value of `node` in a form that detects or rejects in-place writes."""
    if isinstance(node.value, Tensor):
        return node.value.data
    if isinstance(node.value, np.ndarray) and not node.in_dataset:
        view = node.value.view()
        view.flags.writeable = False
        return view
    return node.value


class _MethodProxy:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        cls = type(self._trainer)
        method = inspect.getattr_static(cls, name).__get__(self._trainer, cls)
        setattr(self, name, method)
        return method


def get_methods[Value](trainer: Value) -> Value:
    """Return a proxy for the methods of `trainer`, even those shadowed by an assignment like `self.model = net`."""
    return _MethodProxy(trainer)  # type: ignore[return-value]


def find_global_scopes(trainer_class: type) -> dict[str, VariableScope]:
    """Return the user-defined modules and classes that are reachable from `trainer_class`, by name."""
    scopes: dict[str, VariableScope] = {}
    visited_ids: set[int] = set()

    def visit_values(values: Iterable[Any]) -> None:
        for value in values:
            owner: Any
            if isinstance(value, type):
                name, module, owner = value.__qualname__, value.__module__, value
            elif isinstance(value, ModuleType | FunctionType):
                owner = vars(value) if isinstance(value, ModuleType) else value.__globals__
                module = owner.get("__name__", "")
                name = Path(owner.get("__file__") or module).stem
            else:
                continue
            if id(owner) not in visited_ids and is_user_module(module):
                visited_ids.add(id(owner))
                scopes[name if name not in scopes else f"{module}.{name}"] = scope = VariableScope(owner)
                visit_values(scope.get_variables().values())

    visit_values(trainer_class.__mro__)
    return scopes


def snapshot_globals(trainer_class: type) -> StateSnapshot:
    """Return a snapshot of the assignments to the user's global variables and class attributes."""
    scopes = find_global_scopes(trainer_class)
    return StateSnapshot(scopes, lambda node: node.in_dataset or is_shared_data(node), contents=False)


def find_shared_generators(trainer: Any, **datasets: Any) -> SharedGenerators:
    roots = find_global_scopes(type(trainer)) | {"self": trainer, "datasets": [DatasetHolder(**datasets)]}
    nodes = find_objects(roots, is_shared_data)
    return SharedGenerators([node.value for node in nodes if isinstance(node.value, GENERATOR_TYPES)])
