"""Saves and loads optimizer state across processes and device types."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

DEVICE_OPTIONS = ("capturable", "fused", "foreach")


def save_optimizer(optimizer: Optimizer, weights: Sequence[Tensor]) -> dict[str, Any]:
    """Return the optimizer's state dict, with a `members` entry for restoring groups added during training.

    For each parameter group, `members` lists the indices of its tensors in `weights`.
    """
    indices = {weight: index for index, weight in enumerate(weights)}
    members = [[indices[weight] for weight in group["params"]] for group in optimizer.param_groups]
    return optimizer.state_dict() | {"members": members}


def load_optimizer(optimizer: Optimizer, weights: Sequence[Tensor], saved: dict[str, Any]) -> None:
    saved = dict(saved)
    if (members := saved.pop("members", None)) is None:
        saved = _add_frozen_weights(saved, optimizer)
    for indices in (members or [])[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [weights[index] for index in indices]})
    groups = []
    for current_group, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group = current_group | group | {key: current_group[key] for key in DEVICE_OPTIONS if key in current_group}
        if isinstance(group.get("lr"), Tensor) and not isinstance(current_group["lr"], Tensor):
            group["lr"] = float(group["lr"])
        groups.append(group)
    _load_state_in_place(optimizer, saved | {"param_groups": groups})


def _load_state_in_place(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load `saved` without replacing `param_groups` and `state`, which a wrapped optimizer or a trainer may share."""
    groups, state = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(saved)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    state.update(optimizer.state)
    vars(optimizer).update(param_groups=groups, state=state)


def _add_frozen_weights(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Add the frozen weights to `saved`, because optimizer checkpoints of storage format 1 omit them."""
    weights, (group, *_) = optimizer.param_groups[0]["params"], saved["param_groups"]
    if len(group["params"]) == len(weights):
        return saved
    trainable_indices = [index for index, weight in enumerate(weights) if weight.requires_grad]
    state = {trainable_indices[index]: value for index, value in saved["state"].items()}
    return {"state": state, "param_groups": [group | {"params": list(range(len(weights)))}]}
