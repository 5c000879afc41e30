"""Selects this process's device, and moves a trainer's modules and tensors to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from headsweep.state.object_graph import find_objects, is_shared_data

is_gpu_allowed = ContextVar("is_gpu_allowed", default=True)


@contextmanager
def allow_gpu(is_allowed: bool) -> Iterator[None]:
    token = is_gpu_allowed.set(is_allowed)
    try:
        yield
    finally:
        is_gpu_allowed.reset(token)


def get_local_device() -> torch.device:
    """Return the current GPU if there is one and it is allowed, or else the CPU."""
    if not (is_gpu_allowed.get() and torch.cuda.is_available()):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


@contextmanager
def use_exact_convolutions() -> Iterator[None]:
    """Make cuDNN deterministic, and disable TF32, its default, which has only three significant digits."""
    cudnn: Any = torch.backends.cudnn
    # `cudnn.flags` reads `allow_tf32`, which raises once the user's code has set `fp32_precision`.
    was_deterministic, precisions = cudnn.deterministic, (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    cudnn.deterministic, cudnn.allow_tf32 = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.allow_tf32 = was_deterministic, "tf32" in precisions
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions


def move_modules(trainer: Any, model: nn.Module, device: torch.device) -> nn.Module:
    """Move `model` and the trainer's modules and weights outside its datasets to `device`, and return `model`."""
    for node in find_objects({"self": trainer}, is_shared_data) if device.type != "cpu" else ():
        if isinstance(value := node.value, nn.Module | nn.Parameter) and not node.in_dataset:
            move_tensors([value] if isinstance(value, Tensor) else list(value.buffers(recurse=False)), device)
            if isinstance(value, nn.RNNBase):
                value.to(device)  # cuDNN requires contiguous weights.
    return model.to(device)


def find_host_tensors(device: torch.device, *owners: Any) -> list[Tensor]:
    """Return the CPU tensors that `owners` reference outside datasets, or an empty list if `device` is the CPU."""
    nodes = (
        find_objects({str(i): owner for i, owner in enumerate(owners)}, is_shared_data) if device.type != "cpu" else ()
    )
    return [
        node.value for node in nodes if isinstance(node.value, Tensor) and node.value.is_cpu and not node.in_dataset
    ]


def move_tensors(tensors: list[Tensor], device: torch.device) -> None:
    """Move `tensors` to `device` in place, because a replaced tensor would be detected as a mutation by the trial."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device)
