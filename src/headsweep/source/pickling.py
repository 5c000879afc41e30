"""Pickles a trainer class passed to the Python API, with all user code and values that it references."""

import dis
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from pydantic import BaseModel
from torch import Tensor, strided, uint8

from headsweep.core.errors import InputError, describe_error
from headsweep.core.secret_scan import contains_secret, get_environment_secrets, is_secret_setting
from headsweep.core.user_code import is_user_module
from headsweep.source.trainer_source import PICKLE, PICKLE_HASH, PYTHON_VERSION, TrainerSource

MAX_BYTES = 1 << 30
MAX_SCANNED_TEXT_COUNT = 10_000  # Unnamed strings beyond this count are treated as data, and are not scanned.
_DESCRIPTOR_FIELDS = {staticmethod: "__func__", classmethod: "__func__", property: "fget", cached_property: "func"}


def create_class_source(cls: type) -> TrainerSource:
    if not _is_pickled_by_value(cls.__module__):
        return TrainerSource(f"{cls.__module__}:{cls.__name__}")
    prefix, hint = f"trainer: {cls.__name__} uses", "Create it in a trainer method instead."
    try:
        semantic_hash = _SemanticHash(cls)
        with _pickle_modules_by_value(semantic_hash.modules):
            content = cloudpickle.dumps(cls)
    except Exception as error:
        raise InputError(f"{prefix} a variable that cannot be pickled ({describe_error(error)}). {hint}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{prefix} variables of over {MAX_BYTES >> 30} GiB. Load the data in `split` instead.")
    environment_secrets = get_environment_secrets()
    for name, text in semantic_hash.named_texts:
        if is_secret_setting(name, text) or contains_secret(text, environment_secrets):
            variable = next((f"${key}" for key, value in os.environ.items() if value == text), "a credential")
            raise InputError(
                f"{prefix} {name or 'a string'}, which contains {variable}, and the sweep would store it. "
                "Read it from an environment variable in a trainer method."
            )
    files = {PICKLE: content, PICKLE_HASH: f"{PYTHON_VERSION} {semantic_hash.hash}".encode()}
    return TrainerSource(f"{PICKLE}:{cls.__name__}", None, files)


def hash_class(cls: type) -> str:
    return _SemanticHash(cls).hash


def _is_pickled_by_value(module: str) -> bool:
    return is_user_module(module, installed=False) and module.partition(".")[0] != "headsweep_trainers"


@contextmanager
def _pickle_modules_by_value(modules: set[str]) -> Iterator[None]:
    """Configure cloudpickle to pickle `modules` by value, and to create new class objects on unpickling.

    cloudpickle tracks the classes that it has pickled, so unpickling would rebind the user's class to a copy of its
    globals, which later assignments would not update. The only workaround is to clear cloudpickle's private registries.
    """
    registries = [vars(cloudpickle.cloudpickle)[f"_DYNAMIC_CLASS_TRACKER_BY_{key}"] for key in ("CLASS", "ID")]
    saved_registries = [dict(registry) for registry in registries]
    added = (modules & set(sys.modules)) - cloudpickle.list_registry_pickle_by_value() - {"__main__"}
    for registry in registries:
        registry.clear()
    for name in added:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    try:
        yield
    finally:
        for name in added:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])
        for registry, entries in zip(registries, saved_registries, strict=True):
            registry.clear()
            registry.update(entries)


class _SemanticHash:
    """A hash of bytecode and values that is independent of the process, comments, formatting and notebook cell."""

    def __init__(self, root: Any) -> None:
        self.modules: set[str] = set()
        self.named_texts: list[tuple[str, str]] = []
        """A (name, text) pair for each string found. The name is its variable name or dict key, or else is empty."""
        seen: dict[int, tuple[int, Any]] = {}
        hasher, stack = hashlib.sha256(), [root]
        while stack:
            value = stack.pop()
            if type(value) is tuple and len(value) == 2 and all(isinstance(item, str) for item in value):
                self.named_texts.append(value)
            elif isinstance(value, str) and len(self.named_texts) < MAX_SCANNED_TEXT_COUNT:
                self.named_texts.append(("", value))
            if isinstance(value, bytes | memoryview):
                hasher.update(value)
            elif type(value) in (type(None), bool, int, float, complex, str):
                hasher.update(f"{value!r},".encode(errors="backslashreplace"))
            elif id(value) in seen:
                hasher.update(b"#%d" % seen[id(value)][0])
            else:
                if not isinstance(value, tuple | frozenset):  # Equal tuples and frozensets may or may not be interned.
                    seen[id(value)] = len(seen), value
                parts = self._get_hashed_components(value)
                stack += [*reversed(parts), len(parts), type(value).__name__]
        self.hash = hasher.hexdigest()

    def _get_hashed_components(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(_SemanticHash(item).hash for item in value)
        if isinstance(value, Tensor):
            dense = value.detach().cpu() if value.layout == strided else value.detach().cpu().to_dense()
            return [str(value.dtype), tuple(value.shape), bytes(dense.contiguous().reshape(-1).view(uint8).numpy())]
        if isinstance(value, np.ndarray):
            return [value.dtype.str, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
        if isinstance(value, CodeType):
            return [value.co_varnames[: value.co_argcount + value.co_kwonlyargcount], *_normalize_instructions(value)]
        if isinstance(value, type | FunctionType | ModuleType):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
            if not _is_pickled_by_value(module):
                return [module, value.__name__]
            self.modules.add(module)
            return _get_definition_components(value)
        for descriptor_type, field in _DESCRIPTOR_FIELDS.items():
            if isinstance(value, descriptor_type):
                return [getattr(value, field)]
        try:
            reduced = value.__reduce_ex__(4)
        except TypeError:  # cloudpickle supports a few more types, and reports any that it does not.
            return []
        return [reduced] if isinstance(reduced, str) else [list(x) if isinstance(x, Iterator) else x for x in reduced]


def _get_definition_components(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        namespace = value.__globals__
        used_globals = [(name, namespace[name]) for name in _find_global_names(value.__code__) if name in namespace]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used_globals]
    members = [
        (name, member)
        for name, member in sorted(vars(value).items())
        if not name.startswith(("__", "_abc")) or (isinstance(member, FunctionType) and "__annotate" not in name)
    ]
    if isinstance(value, ModuleType):
        return members
    fields = value.model_fields.items() if issubclass(value, BaseModel) else ()
    specs = [(name, info.alias, info.default, info.default_factory, repr(info.annotation)) for name, info in fields]
    return [value.__bases__, members, specs]


def _find_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _find_global_names(instruction.argval)


def _normalize_instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the instructions of `code` except NOP and EXTENDED_ARG, with jump targets as indices into the result."""
    instructions, index_by_offset = list[dis.Instruction](), dict[int, int]()
    for instruction in dis.get_instructions(code):
        index_by_offset[instruction.offset] = len(instructions)
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            instructions.append(instruction)
    for instruction in instructions:
        if instruction.opcode in dis.hasjrel:
            yield instruction.opname, index_by_offset[instruction.argval]
        elif instruction.opcode in dis.hasconst:
            yield instruction.opname, code.co_consts[instruction.arg or 0]
        else:
            yield instruction.opname, instruction.argrepr or instruction.arg
