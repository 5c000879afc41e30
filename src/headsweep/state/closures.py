"""Copies of the user's lambdas and nested functions. `deepcopy` would leave them bound to the original objects."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

from torch import nn

from headsweep.core.user_code import is_user_module
from headsweep.state.object_graph import HOOK_ATTRIBUTES, ObjectNode, get_slot_names


def find_closures(nodes: Iterable[ObjectNode]) -> list[FunctionType]:
    """Return the user's closures that are attributes or hooks outside datasets, and the closures they capture."""
    values = [node.value for node in nodes if not node.in_dataset]
    modules = [value for value in values if isinstance(value, nn.Module)]
    values += [hook for module in modules for name in HOOK_ATTRIBUTES for hook in vars(module).get(name, {}).values()]
    closures: list[FunctionType] = []
    for value in values:
        function: Any = value.func if isinstance(value, partial) else value
        is_nested = isinstance(function, FunctionType) and "<" in function.__code__.co_qualname
        if is_nested and is_user_module(function.__module__) and function not in closures:
            closures.append(function)
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    values.append(cell.cell_contents)
    return closures


def add_closure_copies(closures: list[FunctionType], memo: dict[int, Any]) -> None:
    """Add a copy of each of `closures` to `memo`, with empty cells that `bind_closure_copies` fills."""
    for old in closures:
        cells = tuple(memo.setdefault(id(cell), CellType()) for cell in old.__closure__ or ())
        new = memo[id(old)] = FunctionType(old.__code__, old.__globals__, old.__name__, closure=cells)
        vars(new).update(vars(old))


def substitute_closure_copies(closures: list[FunctionType], memo: dict[int, Any], copies: Iterable[Any]) -> None:
    """Replace each reference to `closures` inside `copies` with the closure's copy in `memo`.

    `deepcopy` treats functions as atomic, so it keeps references to the original closures.
    """
    copies_by_id = {id(old): memo[id(old)] for old in closures}

    def resolve_copy(value: Any) -> Any:
        if isinstance(value, tuple) and any(resolve_copy(item) is not item for item in value):
            return getattr(value, "_make", type(value))(map(resolve_copy, value))
        return copies_by_id.get(id(value), value)

    for holder in copies:
        if isinstance(holder, partial):
            state = resolve_copy(holder.func), resolve_copy(holder.args), holder.keywords, vars(holder)
            holder.__setstate__(state)  # type: ignore[attr-defined]
            containers: list[Any] = [holder.keywords]
        else:
            containers = [holder, getattr(holder, "__dict__", None)]
        for container in filter(lambda container: isinstance(container, dict | list | deque), containers):
            for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if resolve_copy(value) is not value:
                    container[key] = resolve_copy(value)
        for name in get_slot_names(holder):
            if resolve_copy(value := getattr(holder, name, None)) is not value:
                object.__setattr__(holder, name, resolve_copy(value))


def bind_closure_copies(closures: list[FunctionType], memo: dict[int, Any]) -> None:
    """Rebind the cells and defaults of each copy of `closures` to the copies in `memo`, after `deepcopy` has run."""

    def resolve_copy(value: Any) -> Any:
        return memo.get(id(value), value)

    for old in closures:
        new = memo[id(old)]
        new.__defaults__ = old.__defaults__ and tuple(map(resolve_copy, old.__defaults__))
        new.__kwdefaults__ = {name: resolve_copy(value) for name, value in (old.__kwdefaults__ or {}).items()}
        for cell in old.__closure__ or ():
            with suppress(ValueError):
                memo[id(cell)].cell_contents = resolve_copy(cell.cell_contents)
