"""The trainer attributes that `best.pt` stores, so that the model can be restored without the training data."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import nn

from headsweep.core.errors import InputError
from headsweep.core.secret_scan import find_secret_key
from headsweep.state.encoding import SerializationError, decode_value, encode_value
from headsweep.state.object_graph import CONTAINERS, is_shared_data
from headsweep.state.snapshot import Changes, StateSnapshot

_KEPT_NAMES_ATTRIBUTE, _RESTORED_VALUES_ATTRIBUTE = "_headsweep_kept", "_headsweep_recalled"
_CPU = torch.device("cpu")


def keep_values(trainer: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        value = vars(trainer).get(_RESTORED_VALUES_ATTRIBUTE, {}).get(name, value)
        try:
            encode_value(value, {})
        except SerializationError as error:
            raise InputError(
                f"trainer: keep({name}=...) got {error}. A checkpoint can store only numbers, strings, tensors, "
                "arrays, and lists and dicts of those."
            ) from None
        if key := find_secret_key({name: value}):
            raise InputError(f"trainer: keep({name}=...) would store the secret `{key}` in each checkpoint. Remove it.")
        setattr(trainer, name, value)
    vars(trainer)[_KEPT_NAMES_ATTRIBUTE] = (*vars(trainer).get(_KEPT_NAMES_ATTRIBUTE, ()), *values)


def encode_kept_values(trainer: Any) -> dict[str, Any]:
    """Encode the values passed to `keep`, and all numeric attributes. Other attributes may hold data or secrets."""
    attributes = vars(trainer)
    kept_names = attributes.get(_KEPT_NAMES_ATTRIBUTE, ())
    numeric_names = [name for name, value in attributes.items() if isinstance(value, Real) and name != "dev_batch_size"]
    stored = {}
    for name in (*kept_names, *numeric_names):
        with suppress(SerializationError):  # For example, a Fraction cannot be encoded.
            stored[name] = encode_value(getattr(trainer, name), {})
    return stored


def restore_kept_values(trainer: Any, checkpoint: Mapping[str, Any]) -> None:
    stored = checkpoint.get("headsweep", {}).get("kept", {})
    values = {name: decode_value(value, {}, _CPU) for name, value in stored.items()}
    vars(trainer)[_RESTORED_VALUES_ATTRIBUTE] = values
    vars(trainer).update(copy.deepcopy(values))


def restore_changes(trainer: Any, model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """Reapply the attribute changes that training made to `trainer` and `model`, such as a weight average."""
    changes: Changes = checkpoint.get("headsweep", {}).get("attributes", [])
    if changes:
        roots = {"model": model, "self": trainer}
        state = StateSnapshot(
            roots, lambda node: isinstance(node.value, CONTAINERS) and is_shared_data(node), contents=False
        )
        for change in changes:
            with suppress(KeyError):  # `optimizer` or `scheduler` created the object, and only training needs it.
                state.restore([change], _CPU)
