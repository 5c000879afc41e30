"""The state that no `state_dict` contains: counters, flags, generators and tensors kept as plain attributes.

Rebuilding a trial creates the same objects at the same paths, so only later changes are stored.
"""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headsweep.state import object_graph
from headsweep.state.encoding import SerializationError, decode_value, encode_value
from headsweep.state.object_graph import CONTAINERS, HOOK_ATTRIBUTES, ObjectNode, format_member_path, get_members
from headsweep.state.rng import GENERATOR_TYPES, get_generator_state, set_generator_state
from headsweep.state.tensors import ATOMIC_TYPES

Changes = list[tuple[str, str, Any]]
"""A list of (object path, kind of change, new content) tuples."""
_ABSENT = object()


class StateSnapshot:
    def __init__(
        self,
        roots: Mapping[str, Any],
        is_leaf: Callable[[ObjectNode], bool],
        stored: Collection[int] = (),
        contents: bool = True,
    ) -> None:
        """Track the objects that are reachable from `roots`, except the nodes for which `is_leaf` is true.

        `stored` has the ids of the tensors whose values are saved separately.
        If `contents` is false, only assignments are tracked, and no tensor is read.
        """
        nodes = object_graph.find_objects(roots, is_leaf)
        self._names = {id(node.value): node.path for node in nodes}
        self._objects = {node.path: node.value for node in nodes}
        tracked = [node for node in nodes if not is_leaf(node)]
        self._holders = [(node, dict(items)) for node in tracked if (items := get_members(node.value)) is not None]
        self._tensors = [(node, node.value.requires_grad) for node in tracked if isinstance(node.value, Tensor)]
        hook_owners = [node for node in tracked if isinstance(node.value, nn.Module | Tensor)]
        self._hooks = [(node, get_hook_ids(node.value)) for node in hook_owners]
        self._iterators = [node.path for node in tracked if object_graph.is_iterator(node)]
        unsaved = [node for node in tracked if contents and id(node.value) not in stored]
        checksummed = [node for node in unsaved if isinstance(node.value, (Tensor, np.ndarray, *GENERATOR_TYPES))]
        self._contents = [(node, compute_checksum(node.value)) for node in checksummed]

    def iterate_assignments(self) -> Iterator[tuple[ObjectNode, Any, Any]]:
        """Yield (holder, key, new value) for each reassigned attribute or item. No tensor is read."""
        for node, original in self._holders:
            current = get_members(node.value) or {}
            for key in original.keys() - current.keys():
                yield node, key, _ABSENT
            for key, value in current.items():
                old = original.get(key, _ABSENT)
                if value is not old and not (type(value) is type(old) and type(old) in ATOMIC_TYPES and value == old):
                    yield node, key, value
        for node, trainable in self._tensors:
            if node.value.requires_grad != trainable:
                yield node, "requires_grad", not trainable

    def find_replaced_attribute(self, old: Any) -> str | None:
        """Return the path of an attribute that referenced `old` and has been reassigned."""
        for node, original in self._holders:
            for key, value in original.items():
                if value is old and (get_members(node.value) or {}).get(key) is not old:
                    return format_member_path(node, key)
        return None

    def revert_replacements(self) -> bool:
        """Restore each attribute or item whose value was replaced, and return whether there was one."""
        previous = {id(node.value): values for node, values in self._holders}
        replaced = [
            (node.value, key)
            for node, key, value in self.iterate_assignments()
            # Ignore `step`, which PyTorch wraps on an optimizer class when it creates the first instance.
            if key in previous.get(id(node.value), ()) and not (key == "step" and hasattr(value, "hooked"))
        ]
        replaced = [(holder, key) for holder, key in replaced if not isinstance(holder, set)]
        for holder, key in replaced:
            with suppress(IndexError):
                object_graph.assign_member(holder, key, previous[id(holder)][key])
        return bool(replaced)

    def find_first_assignment(self) -> str | None:
        paths = (format_member_path(holder, key) for holder, key, _ in self.iterate_assignments())
        return next(paths, None) or self._find_changed_hooks()

    def _find_changed_hooks(self) -> str | None:
        changed = (f"the hooks of {node.path}" for node, hooks in self._hooks if get_hook_ids(node.value) != hooks)
        return next(changed, None)

    def find_overwritten_nodes(self) -> list[ObjectNode]:
        """Return the tensors, arrays and generators whose content has changed."""
        return [node for node, original in self._contents if compute_checksum(node.value) != original]

    def save(self, strict: bool = True) -> Changes:
        """Return the changes. An unserializable change raises `SerializationError` if `strict`, or is omitted."""
        if strict and (hooks := self._find_changed_hooks()):
            raise SerializationError(f"{hooks} changed")
        if strict and self._iterators:
            raise SerializationError(f"the iterator {self._iterators[0]} advances")
        changes: Changes = []
        for path, value, *_ in self.find_overwritten_nodes():
            content = get_generator_state(value) if isinstance(value, GENERATOR_TYPES) else value
            content = content.detach() if isinstance(content, Tensor) else content
            changes.append((path, "content", encode_value(content, {})))
        saved_container_paths = set()
        for holder, key, value in self.iterate_assignments():
            if holder.in_dataset and type(value) not in ATOMIC_TYPES:
                continue  # A non-atomic value in a dataset is a cache or an open file.
            is_container = isinstance(holder.value, CONTAINERS)
            try:
                if not is_container and value is _ABSENT:
                    changes.append((holder.path, "delete", key))
                elif not is_container:
                    changes.append((holder.path, "set", (key, encode_value(value, self._names))))
                elif holder.path not in saved_container_paths:
                    saved_container_paths.add(holder.path)
                    items = dict(holder.value) if isinstance(holder.value, dict) else list(holder.value)
                    changes.append((holder.path, "items", encode_value(items, self._names)))
            except SerializationError as error:
                if strict:
                    raise SerializationError(f"{format_member_path(holder, key)} became {error}") from None
        return changes

    @torch.no_grad()
    def restore(self, changes: Changes, device: torch.device) -> None:
        """Apply `changes`. Raise KeyError for a path that does not exist."""
        for path, kind, stored in changes:
            target = self._objects[path]
            if kind == "delete" and stored in object_graph.get_slot_names(target):
                object.__delattr__(target, stored)
            elif kind == "set" and stored[0] in object_graph.get_slot_names(target):
                object.__setattr__(target, stored[0], decode_value(stored[1], self._objects, device))
            elif kind == "delete":
                del vars(target)[stored]
            elif kind == "set" and isinstance(target, Tensor):
                target.requires_grad_(stored[1])
            elif kind == "set":
                vars(target)[stored[0]] = decode_value(stored[1], self._objects, device)
            elif kind == "items":
                items = decode_value(stored, self._objects, device)
                target.clear()
                (target.update if isinstance(target, dict | set) else target.extend)(items)
            elif isinstance(target, GENERATOR_TYPES):
                set_generator_state(target, decode_value(stored, {}, device))
            else:
                target[...] = decode_value(stored, {}, device)


def get_hook_ids(value: nn.Module | Tensor) -> list[int]:
    """Return the ids of the hooks registered on `value`. PyTorch has no public way to list them."""
    if isinstance(value, Tensor):
        return [*(value._backward_hooks or ()), *(value._post_accumulate_grad_hooks or ())]
    return [key for name in HOOK_ATTRIBUTES for key in vars(value).get(name, ())]


def compute_checksum(value: Any) -> object:
    if isinstance(value, GENERATOR_TYPES):
        return get_generator_state(value)
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_quantized or torch.nn.parameter.is_lazy(value):
            return None
        value = value.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
    return zlib.crc32(value.tobytes())
