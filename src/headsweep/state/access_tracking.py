"""Tracking of the attributes that code reads on a trainer or on its parameters."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from headsweep.config.space import get_field_keys

Listener = Callable[[str], object]
_listeners: dict[int, Listener] = {}


def track_parameter_reads(params: Any, listener: Listener) -> Any:
    """Return a copy of `params` that calls `listener` with each key that is read. `model_dump` reads all keys."""
    keys, previous_listener = get_field_keys(type(params)), _listeners.pop(id(params), None)
    stored = object.__getattribute__(params, "__dict__")
    derived_names = {*(params.__pydantic_private__ or ()), *stored} - set(keys)
    source_fields = find_source_fields(params) if derived_names else set()

    def record_read(name: str) -> None:
        fields = source_fields if name in derived_names else [name]
        for field in keys if name == "__dict__" else fields:
            if field in keys:
                listener(keys[field])
        if previous_listener:
            previous_listener(name)

    result = params.model_copy()
    if previous_listener:
        _listeners[id(params)] = previous_listener
    else:
        object.__setattr__(result, "__class__", _create_tracking_class(params.__class__))
    _listeners[id(result)] = record_read
    weakref.finalize(result, _listeners.pop, id(result))
    return result


def find_source_fields(params: Any) -> set[str]:
    """Return the fields that are read while `params` is validated, on which derived attributes may depend."""
    names: set[str] = set()
    cls = next(base for base in type(params).__mro__ if base.__module__ != __name__)
    instance = _create_tracking_class(cls).__new__(_create_tracking_class(cls))
    keys, stored = get_field_keys(cls), object.__getattribute__(params, "__dict__")
    _listeners[id(instance)] = names.add
    try:
        instance.__init__(**{keys[name]: stored[name] for name in keys})
    except ValueError:  # A validator rejected its own output, so any field may be a source.
        return set(keys)
    finally:
        del _listeners[id(instance)]
    return names & set(keys) if set(stored) <= set(keys) and "__dict__" not in names else set(keys)


@contextmanager
def track_attribute_reads(target: Any, listener: Listener) -> Iterator[None]:
    """Call `listener` with the name of each attribute of `target` that is read, through any reference to it."""
    cls = target.__class__
    object.__setattr__(target, "__class__", _create_tracking_class(cls))
    _listeners[id(target)] = listener
    try:
        yield
    finally:
        object.__setattr__(target, "__class__", cls)
        del _listeners[id(target)]


@cache
def _create_tracking_class(cls: Any) -> Any:
    def __getattribute__(self: Any, name: str) -> Any:
        if listener := _listeners.get(id(self)):
            listener(name)
        return cls.__getattribute__(self, name)

    def __repr_args__(self: Any) -> Any:
        """Bypass the listener, so that `repr` does not count as a read of the parameters."""
        return object.__getattribute__(self, "__dict__").items()

    namespace = {"__getattribute__": __getattribute__, "__repr_args__": __repr_args__, "__module__": __name__}
    return type(cls.__name__, (cls,), namespace)
