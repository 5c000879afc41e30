"""Detects changes to the Python state that a recorded trace or a captured graph depends on.

If the state of any reachable object cannot be inspected, traces and graphs are disabled.
"""

import gc
import logging
import re
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from numbers import Number
from operator import is_
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from headsweep.state.clone import snapshot_globals
from headsweep.state.object_graph import ObjectNode
from headsweep.state.rng import GENERATOR_TYPES
from headsweep.state.snapshot import StateSnapshot, compute_checksum
from headsweep.state.tensors import ATOMIC_TYPES
from headsweep.training.trial import TrialState

MAX_OBJECT_COUNT = 20_000
_HEAP_TYPE_FLAG = 1 << 9
_LEAF_TYPES = (
    *(type, ModuleType, BuiltinFunctionType, Enum, Number, PurePath, range, slice, re.Pattern, weakref.ref),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic, np.dtype, logging.Logger),
)
_INSPECTABLE_BUILTINS = {object, Generic, dict, list, tuple, set, frozenset, deque, OrderedDict, defaultdict}
_INSPECTABLE_BUILTINS |= {partial, MethodType, CellType, SimpleNamespace, torch.Size}

_global_variables = weakref.WeakKeyDictionary[type, StateSnapshot]()


def get_global_variables(trainer_class: type) -> StateSnapshot:
    """Return a snapshot of the user's global variables, which is cached until one of them is assigned."""
    variables = _global_variables.get(trainer_class)
    if variables is None or variables.find_first_assignment():
        variables = _global_variables[trainer_class] = snapshot_globals(trainer_class)
    return variables


class StateGuard:
    """A snapshot of the objects reachable from `roots`. It omits tensor values, which a trace reads at each replay."""

    def __init__(self, roots: Iterable[Any], is_shared: Callable[[Any], bool]) -> None:
        self.tensors: list[Tensor] = []
        self.failure: str | None = None
        """The reason why a change could go undetected, or None."""
        self._containers: list[Any] = []
        self._checksummed_values: list[Any] = []
        pending, visited = list(roots), set[int]()
        while pending and not self.failure:
            value = pending.pop()
            if type(value) not in ATOMIC_TYPES and id(value) not in visited:
                visited.add(id(value))
                pending += self._visit_object(value, is_shared)
            if len(visited) > MAX_OBJECT_COUNT:
                self.failure = f"it references over {MAX_OBJECT_COUNT:,} Python objects"
        self._visited = visited
        # Retaining the storages prevents the reuse of their addresses.
        self._storages = [tensor.detach() for tensor in self.tensors]
        self._referents, self._contents = gc.get_referents(*self._containers), self._read_contents()

    def has_changed(self) -> bool:
        referents = gc.get_referents(*self._containers)
        is_identical = len(referents) == len(self._referents) and all(map(is_, referents, self._referents))
        return not is_identical or self._read_contents() != self._contents

    def _visit_object(self, value: Any, is_shared: Callable[[Any], bool]) -> list[Any]:
        """Register `value` and return the objects that it refers to."""
        if isinstance(value, Tensor):
            if value.layout == torch.strided:
                self.tensors.append(value)
            return [vars(value), value._backward_hooks, value._post_accumulate_grad_hooks]
        if isinstance(value, _LEAF_TYPES) or is_shared(value):
            return []
        if isinstance(value, (np.ndarray, *GENERATOR_TYPES)):
            self._checksummed_values.append(value)
            return []
        if isinstance(value, FunctionType):
            self._containers.append(value)
            return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if not _is_inspectable_type(type(value)):
            self.failure = f"it references an object of type {type(value).__name__}, whose state is not observable"
            return []
        getattr(value, "__dict__", None)  # Creating the dict later would change the referents.
        self._containers.append(value)
        return gc.get_referents(value)

    def _read_contents(self) -> list[Any]:
        metadata = [
            (x.data_ptr(), x.requires_grad, len(x._backward_hooks or ()), len(x._post_accumulate_grad_hooks or ()))
            for x in self.tensors
        ]
        return metadata + [compute_checksum(value) for value in self._checksummed_values]


class TrialGuard(StateGuard):
    """A snapshot of the state that the forward and backward pass of `trial` can read, except for global variables."""

    def __init__(self, trial: TrialState) -> None:
        super().__init__([trial.model, trial.trainer, trial.params], lambda x: trial.copy.is_shared(ObjectNode("", x)))
        # A CUDA graph records a host tensor's value as a constant.
        self._checksummed_values += [tensor for tensor in self.tensors if tensor.device != trial.context.device]
        self._contents = self._read_contents()
        optimizer_objects = [trial.optimizer, *trial.optimizer.param_groups, trial.scheduler]
        self.reads_optimizer = not self._visited.isdisjoint(map(id, optimizer_objects))
        """Whether the step could read state that the optimizer or the scheduler changes."""


def _is_inspectable_type(cls: type) -> bool:
    """Return whether `gc.get_referents` exposes all state of a `cls` instance. It does not expose C struct fields."""
    return all(
        base in _INSPECTABLE_BUILTINS
        or (base.__flags__ & _HEAP_TYPE_FLAG and not isinstance(vars(base).get("__new__"), BuiltinFunctionType))
        for base in cls.__mro__
    )
