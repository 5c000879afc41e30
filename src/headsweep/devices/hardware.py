"""The device, threads and memory that are available to a worker."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn

from headsweep.core.errors import SweepError, describe_error
from headsweep.state.placement import get_local_device

OUT_OF_MEMORY_TEXTS = ("DefaultCPUAllocator", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
"""The substrings that identify out-of-memory errors from the CPU allocator, CUDA runtime, cuBLAS and cuDNN."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    threads: int
    fraction: float = 1.0
    """This worker's fraction of the device's memory."""
    host_memory: float = float("inf")
    """The container's memory limit in bytes, which `psutil.virtual_memory` does not account for."""

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    @property
    def native_bf16(self) -> bool:
        """Whether the device supports bf16 natively. Emulated bf16 is slower than fp32."""
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.cpu._is_avx512_bf16_supported()  # Every CPU with AMX also has AVX-512 BF16.

    def sample_usage(self) -> dict[str, float]:
        """Return the GPU's recent utilization in percent, and the memory in MB that this process holds on it."""
        if self.device.type != "cuda":
            return {}
        usage = {"gpu_memory": torch.cuda.memory_reserved(self.device) / 1e6}
        with suppress(Exception):  # NVML has no utilization for a MIG instance.
            usage["gpu_utilization"] = torch.cuda.utilization(self.device)
        return usage

    def get_free_memory(self) -> float:
        """Return this worker's fraction of the free memory, in bytes."""
        if self.device.type == "cuda":
            free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
            return min(free_bytes, self.fraction * total_bytes)
        return self.fraction * min(psutil.virtual_memory().available, self.host_memory)


@contextmanager
def limit_weight_memory() -> Iterator[None]:
    """Raise MemoryError when registered parameters exceed the free memory, before initialization allocates it."""
    sizes: dict[tuple[int, str], int] = {}
    total_bytes, free_bytes = 0, psutil.virtual_memory().available

    def count_weight_bytes(module: nn.Module, name: str, weight: Tensor | None) -> None:
        nonlocal total_bytes
        size = 0 if weight is None or nn.parameter.is_lazy(weight) else weight.numel() * weight.element_size()
        total_bytes += size - sizes.get((id(module), name), 0)
        sizes[id(module), name] = size
        if 2 * total_bytes > free_bytes:  # The weights are copied once, and their gradients have the same size.
            total_gb, free_gb = total_bytes / 1e9, free_bytes / 1e9
            raise MemoryError(f"The weights take {total_gb:.3g} GB or more, and {free_gb:.3g} GB are free.")

    with nn.modules.module.register_module_parameter_registration_hook(count_weight_bytes):
        yield


def is_out_of_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or (isinstance(error, RuntimeError) and any(text in str(error) for text in OUT_OF_MEMORY_TEXTS))


def require_usable_gpu(device: torch.device) -> None:
    """Raise SweepError unless PyTorch can run a kernel on `device`."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        raise SweepError(
            f"PyTorch can't use the GPU on {socket.gethostname()} ({describe_error(error).splitlines()[0]}). It "
            f"{build}, and `nvidia-smi` shows the latest CUDA version that the driver supports. Update the driver, or "
            "run `uv pip install --reinstall torch --torch-backend auto` on that node. To train on CPUs, set "
            "`resources: {gpus_per_worker: 0}`."
        ) from None


def configure_gpu(hardware: Hardware) -> None:
    """Enable deterministic algorithms and disable TF32, before the trainer's code runs and may override either."""
    torch.cuda.set_device(hardware.device)
    torch.cuda.set_per_process_memory_fraction(float(hardware.fraction), hardware.device)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def detect_local_hardware() -> Hardware:
    """Return the device and thread count of this process, for execution without Ray."""
    return Hardware(get_local_device(), torch.get_num_threads())


def resolve_precision(requested: str, suits_bf16: bool, native_bf16: bool) -> str:
    if requested != "auto":
        return requested
    return "bf16" if suits_bf16 and native_bf16 else "fp32"
