"""Type-preserving encoding of user values in a form that `torch.load(weights_only=True)` accepts."""

import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headsweep.state.tensors import ATOMIC_TYPES

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_TRANSIENT_TYPES = (weakref.ref, torch.distributions.Distribution)  # Forward passes recreate such objects.


class SerializationError(Exception):
    """A value cannot be encoded, because decoding it would require executing code from the checkpoint."""


def encode_value(value: Any, names: Mapping[int, str]) -> Any:
    """Encode `value`. An object whose id is in `names` is stored as a reference to that name."""
    kind = type(value)
    if kind in ATOMIC_TYPES:
        return value
    if id(value) in names:
        return "named", names[id(value)]
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return "tensor", value.detach(), not value.is_cpu
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        items = encode_value(array.ravel().tolist(), names) if array.dtype.hasobject else array.tobytes() + b"."
        return "array" if isinstance(value, np.ndarray) else "scalar", items, array.dtype.str, array.shape
    if kind in _MAPPINGS.values():
        return kind.__name__, [(encode_value(key, names), encode_value(item, names)) for key, item in value.items()]
    if kind is deque:
        return "deque", [encode_value(item, names) for item in value], value.maxlen
    if kind in _COLLECTIONS.values():
        return kind.__name__, [encode_value(item, names) for item in value]
    if isinstance(value, _TRANSIENT_TYPES):
        return None
    raise SerializationError(f"a {kind.__name__}")


def decode_value(stored: Any, objects: Mapping[str, Any], device: torch.device) -> Any:
    """Decode `stored`. Tensors that were on an accelerator are moved to `device`."""
    if type(stored) in ATOMIC_TYPES:
        return stored
    kind, content, *details = stored
    if kind == "named":
        return objects[content]
    if kind == "tensor":
        return content.to(device if details[0] else "cpu", copy=True)
    decode = partial(decode_value, objects=objects, device=device)
    if kind in ("array", "scalar"):
        dtype, shape = details
        # The last byte is padding, since PyTorch's safe loader rejects empty bytes.
        items = np.frombuffer(content[:-1], dtype) if isinstance(content, bytes) else decode(content)
        array = np.array(items, dtype).reshape(shape)
        return array if kind == "array" else array[()]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key): decode(item) for key, item in content})
    items = [decode(item) for item in content]
    return deque(items, details[0]) if kind == "deque" else _COLLECTIONS[kind](items)
