"""The loop of each Ray Train worker: receive a request, train an epoch and send the response."""

import os
import socket
import threading
import time
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from headsweep.core.call_tracker import call_tracker
from headsweep.core.errors import SweepError, translate_disk_errors
from headsweep.devices.hardware import Hardware, configure_gpu, require_usable_gpu
from headsweep.runtime import message_queue
from headsweep.runtime.layout import WorkerLayout
from headsweep.runtime.message_queue import EVENT_CHANNEL, EpochProgress, GroupJoined
from headsweep.runtime.watchdog import compute_heartbeat_interval
from headsweep.training.protocol import Heartbeat, RunContext
from headsweep.worker.session import Worker

LOGICAL_GPUS_VARIABLE = "HEADSWEEP_LOGICAL_GPUS"  # This variable marks a test cluster whose declared GPUs do not exist.
PROGRESS_INTERVAL_SECONDS = 1
COLLECTIVE_TIMEOUT = timedelta(days=30)  # A rank may still be copying data. The watchdog detects a rank that hangs.


def serve_requests(run_context: RunContext, layout: WorkerLayout, queue: Any, rendezvous: str | None) -> None:
    number, interval = run_context.group, compute_heartbeat_interval(run_context.stall_timeout)
    rank = ray.train.get_context().get_world_rank()
    threading.Thread(target=_send_heartbeats, args=(queue, number, rank, interval), daemon=True).start()
    try:
        hardware = _detect_hardware(layout)
        if layout.workers > 1:
            _init_process_group(rendezvous, layout.workers, hardware)
        with translate_disk_errors():
            worker = Worker(run_context, hardware)
        is_rank_zero, request_channel = worker.ranks.rank == 0, message_queue.get_request_channel(number)
        if is_rank_zero:
            queue.put_message.remote(EVENT_CHANNEL, GroupJoined(number, worker.report))
        while True:
            message = ray.get(queue.get_message.remote(request_channel)) if is_rank_zero else None
            request: Any = worker.ranks.broadcast_object(message)
            if is_rank_zero:
                results = worker.handle_request(request, _ProgressReporter(queue, request.pack))
                queue.put_message.remote(message_queue.get_response_channel(request.pack), results)
            else:
                worker.handle_request(request)
    except SweepError as error:  # Neither another trial nor a restart can resolve a data or storage error.
        ray.get(queue.put_message.remote(EVENT_CHANNEL, error))
        raise


def _send_heartbeats(queue: Any, group: int, rank: int, interval_seconds: float) -> None:
    while True:
        heartbeat = Heartbeat(group, rank, socket.gethostname(), call_tracker.calls, tuple(call_tracker.running))
        queue.put_message.remote(EVENT_CHANNEL, heartbeat)
        time.sleep(interval_seconds)


def _init_process_group(file: str | None, world_size: int, hardware: Hardware) -> None:
    """Initialize the process group. On one machine it uses a file store, so that sockets listen on loopback only."""
    rank, address = ray.train.get_context().get_world_rank(), ray.util.get_node_ip_address()
    # By default Gloo uses the hostname, which Debian and Ubuntu resolve to loopback.
    for name, interface_addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in interface_addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if file:
        store: dist.Store = dist.FileStore(file, world_size)
    elif rank == 0:
        store = server = dist.TCPStore(address, 0, world_size, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((address, server.port))
    else:
        store = dist.TCPStore(*broadcast_from_rank_zero(None))
    store.set_timeout(COLLECTIVE_TIMEOUT)
    backend = "cpu:gloo,cuda:nccl" if hardware.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT)


def _detect_hardware(layout: WorkerLayout) -> Hardware:
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    if not layout.gpus or os.environ.get(LOGICAL_GPUS_VARIABLE):
        fraction = layout.cpus / node["CPU"]
        return Hardware(torch.device("cpu"), max(1, int(layout.cpus)), fraction, node["memory"])
    from ray.train.torch import get_device

    require_usable_gpu(device := get_device() if torch.cuda.is_available() else torch.device("cuda"))
    configure_gpu(hardware := Hardware(device, max(1, int(node["CPU"] * layout.gpus / node["GPU"])), layout.gpus))
    return hardware


class _ProgressReporter:
    def __init__(self, queue: Any, pack: int) -> None:
        self._queue, self._pack, self._last_report_time = queue, pack, time.monotonic()

    def __call__(self, fraction: float) -> None:
        if time.monotonic() > self._last_report_time + PROGRESS_INTERVAL_SECONDS:
            self._last_report_time = time.monotonic()
            self._queue.put_message.remote(EVENT_CHANNEL, EpochProgress(self._pack, fraction))
