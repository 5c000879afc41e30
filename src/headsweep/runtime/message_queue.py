"""The epoch queue: named message channels between the driver, Tune's actors and the worker groups."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray

from headsweep.runtime.environment import HEAD_NODE_RESOURCE
from headsweep.runtime.watchdog import Stall
from headsweep.training.protocol import EpochResult, WorkerReport

EVENT_CHANNEL = "events"
"""The driver's channel. Its messages are GroupJoined, EpochProgress, Heartbeat and SweepError."""


@dataclass(frozen=True)
class GroupJoined:
    group: int
    report: WorkerReport


@dataclass(frozen=True)
class EpochProgress:
    pack: int
    fraction: float
    """The completed fraction of the pack's current epoch."""


@dataclass(frozen=True)
class WorkerFailure:
    cause: str


type EpochResponse = dict[str, EpochResult] | Stall | WorkerFailure


def get_request_channel(group: int) -> str:
    return f"requests {group}"


def get_response_channel(pack: int) -> str:
    return f"responses {pack}"


class EpochQueue:
    def __init__(self) -> None:
        self._channels: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put_message(self, channel: str, message: Any) -> None:
        self._channels[channel].put_nowait(message)

    async def get_message(self, channel: str) -> Any:
        return await self._channels[channel].get()

    async def drain_messages(self, channel: str) -> list[Any]:
        messages = [await self.get_message(channel)]
        while not self._channels[channel].empty():
            messages.append(self._channels[channel].get_nowait())
        return messages


def start_queue() -> Any:
    return ray.remote(num_cpus=0, resources=HEAD_NODE_RESOURCE, max_concurrency=10_000)(EpochQueue).remote()
