"""Maps an expensive callable over batches, with one instance of it on each GPU."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from headsweep.core.errors import SweepError
from headsweep.runtime import ray_connection
from headsweep.runtime.environment import HIDDEN_GPUS
from headsweep.runtime.machines import discover_cluster_resources
from headsweep.state.placement import is_gpu_allowed

MAX_CORES_PER_ACTOR = 8


class _MapActor:
    def __init__(self, factory: Callable[[], Callable[[Any], Any]]) -> None:
        self._function = factory()

    def process_batch(self, batch: Any) -> Any:
        return self._function(batch)


def map_batches(factory: Callable[[], Any], batches: Sequence[Any], log: Callable[[str], None]) -> Iterator[Any]:
    """Yield the results in any order. A batch is retried if its worker crashes, so the callable must be idempotent."""
    with ray_connection.connect_to_ray() as cluster:
        nodes = [node for node in discover_cluster_resources(cluster.local, log).nodes if node.cpus]
        if not nodes:
            raise SweepError(
                "The cluster has no worker node, and cannot add one. Check max_workers in the cluster file."
            )
        gpu_count = int(sum(node.count * node.gpus for node in nodes)) if is_gpu_allowed.get() else 0
        core_counts = (max(1, node.cpus // max(node.gpus if gpu_count else 0, 1)) for node in nodes)
        cores_per_actor = int(min(MAX_CORES_PER_ACTOR, *core_counts))
        actor_count = min(gpu_count or sum(n.count * int(n.cpus // cores_per_actor) for n in nodes), len(batches))
        log(f"Starting {actor_count} worker(s) on {'GPUs' if gpu_count else 'CPUs'}.")
        options: dict[str, Any] = {"num_gpus": 1} if gpu_count else {"runtime_env": {"env_vars": HIDDEN_GPUS}}
        actor_class = ray.remote(**options, num_cpus=cores_per_actor, max_restarts=3, max_task_retries=3)(_MapActor)
        actors = [actor_class.remote(factory) for _ in range(actor_count)]
        try:
            yield from _process_batches(actors, batches)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise (cause if isinstance(cause, SweepError) else SweepError(f"A worker failed: {error}")) from None
        finally:
            for actor in actors:
                ray.kill(actor)


def _process_batches(actors: list[Any], batches: Sequence[Any]) -> Iterator[Any]:
    """Assign batches only to the actors that have started, because the autoscaler may never place the others."""
    starting = {actor.__ray_ready__.remote(): actor for actor in actors}
    running, pending = dict[Any, Any](), deque(batches)
    while pending or running:
        (reference,), _ = ray.wait([*starting, *running])
        result, is_batch = ray.get(reference), reference in running
        actor = (running if is_batch else starting).pop(reference)
        if pending:
            running[actor.process_batch.remote(pending.popleft())] = actor
        if is_batch:
            yield result
