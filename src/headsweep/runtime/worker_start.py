"""The parts of a worker group that Ray Train's controller loads, which must not import PyTorch."""

import gc
from importlib import import_module
from typing import Any

from ray.train.backend import Backend, BackendConfig


def start_worker(config: dict[str, Any], **arguments: Any) -> None:
    """Run the worker loop. Garbage collection is disabled during the imports, where it would waste about a second."""
    gc.disable()
    import_module("torch._dynamo")  # Every optimizer imports `torch._dynamo`.
    worker_loop = import_module("headsweep.runtime.worker_loop")
    gc.freeze()
    gc.enable()
    worker_loop.serve_requests(**arguments)


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True  # NCCL requires this flag, which Ray's torch backend also sets.


class NoRendezvousConfig(BackendConfig):
    """Delegates the rendezvous to `worker_loop.py`, because Ray's torch backend listens on every interface."""

    backend = "none"

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvous
