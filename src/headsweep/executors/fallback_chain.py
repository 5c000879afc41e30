"""The order in which executors replace one another after a failure."""

import torch

from headsweep.executors.graph_executor import CudaGraphExecutor
from headsweep.executors.sequential import SequentialExecutor
from headsweep.training.executor import Executor


def get_unstacked_executor_class(device: torch.device) -> type[Executor]:
    """Return the fastest executor on `device` that needs no dry run, because it verifies itself as it trains."""
    return CudaGraphExecutor if device.type == "cuda" else SequentialExecutor


def list_fallback_chain(executor: type[Executor], device: torch.device) -> list[type[Executor]]:
    """Return `executor` followed by its fallback executors. The last item is the reference executor."""
    return (
        [Executor]
        if executor is Executor
        else list(dict.fromkeys([executor, get_unstacked_executor_class(device), Executor]))
    )
