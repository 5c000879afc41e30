"""Computes the number of worker groups, their resources and the pack size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headsweep.config.schema import Sweep
from headsweep.core.errors import InputError

MAX_CPU_PACK_SIZE = 16
MAX_INPUT_BOUND_PACK_SIZE = 32  # The limit on a GPU, or when the data is read from disk every epoch.
MAX_STACKED_PACK_SIZE = 128
MIN_PACK_SIZE = 4
# With `grows`, the pack size increases by 1 per this many finished configurations per group.
RESULTS_PER_PACK_MEMBER = 16
MAX_GROUPS = 32
MAX_GROUPS_PER_GPU = 4
WORKER_BYTES = 1.5e9  # The memory of a worker and its share of Ray Train's processes.
GROUP_BYTES_ON_HEAD = 0.7e9  # The memory of a group's controller and its Tune actor.


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    memory: float
    """The memory in bytes, which is infinite for a node that has not started."""
    count: int = 1


@dataclass(frozen=True)
class ClusterResources:
    nodes: Sequence[Node]
    """The current nodes, and the nodes that the autoscaler can add."""
    head_memory: float
    local: bool


@dataclass(frozen=True)
class Workload:
    configurations: int
    data_bytes: int
    streamed: bool
    """Whether the data is too large to keep in memory."""
    supports_threads: bool
    """Whether one worker can train several trials concurrently in threads."""


@dataclass(frozen=True)
class WorkerLayout:
    groups: int
    workers: int
    gpus: float
    cpus: float
    """The CPUs reserved per worker. `gpus` is also per worker."""
    pack: int
    """The maximum number of configurations in a pack."""
    stacked_pack: int
    """The maximum pack size after a worker has reported that it stacks the trials."""
    grows: bool
    """Whether the pack size starts at MIN_PACK_SIZE and increases, so that the searcher gets results sooner."""
    is_input_bound: bool = False
    """Whether a pass over the data is expensive relative to a trial's step, as on a GPU or with streamed data."""

    def compute_pack_size(self, finished_count: int, stacked: bool = False) -> int:
        max_size = self.stacked_pack if stacked else self.pack
        grown_size = max(MIN_PACK_SIZE, finished_count // (RESULTS_PER_PACK_MEMBER * self.groups))
        return min(max_size, grown_size) if self.grows else max_size

    def __str__(self) -> str:
        worker_resources = f"{self.gpus:g} GPU" if self.gpus else f"{self.cpus:.3g} CPU"
        return f"{self.groups} group(s) of {self.workers} worker(s), {worker_resources} each"


def plan_layout(sweep: Sweep, machines: ClusterResources, workload: Workload) -> WorkerLayout:
    requested, nodes = sweep.resources, machines.nodes
    gpus = float(any(n.gpus for n in nodes)) if requested.gpus_per_worker == "auto" else requested.gpus_per_worker
    if 0 < gpus < 1 and requested.workers > 1:
        raise InputError(
            "resources.gpus_per_worker: NCCL does not support two workers of a group on one GPU. "
            "Set `gpus_per_worker: 1` or `workers: 1`."
        )
    if gpus:
        worker_slots = sum(n.count * int(n.gpus) * int(1 / gpus) for n in nodes if n.cpus)
        available = f"{sum(n.count * n.gpus for n in nodes if n.cpus):g} GPU(s)"
    else:
        # On a local machine, workers may share a core. On a cluster, each worker reserves one.
        worker_slots = 1024 if machines.local else int(sum(n.count * n.cpus for n in nodes))
        available = f"{worker_slots} CPU(s)"
    if worker_slots < requested.workers:
        location_text = "this machine has" if machines.local else "the cluster has, or can scale to,"
        raise InputError(
            f"resources: a group needs {requested.workers} worker(s) with {f'{gpus:g} GPU' if gpus else 'a CPU'} "
            f"each, but {location_text} {available}. Reduce `workers`, or set `gpus_per_worker: auto`."
        )

    groups = requested.groups
    if groups == "auto":
        if sweep.method == "bayes" and sweep.rungs and sweep.time_budget:
            # A promoted pack often has one member, which could not keep the threads of a multi-core worker busy.
            workload = replace(workload, supports_threads=False)
        cpu_worker_counts = (n.count * _count_cpu_workers(n, workload, requested.workers) for n in nodes)
        worker_capacity = worker_slots if gpus else sum(cpu_worker_counts)
        useful_group_count = math.ceil(workload.configurations * sweep.seeds / (1 if gpus else 2))
        if sweep.is_adaptive:  # An adaptive searcher needs several rounds of results.
            useful_group_count = workload.configurations // (2 * MIN_PACK_SIZE)
        head_group_capacity = int(machines.head_memory / 2 / GROUP_BYTES_ON_HEAD)
        groups = min(worker_capacity // requested.workers, useful_group_count, head_group_capacity, MAX_GROUPS)
    groups = max(1, min(groups, worker_slots // requested.workers, workload.configurations))

    if gpus:
        cpus = min(1, *(n.cpus / (n.gpus / gpus) for n in nodes if n.gpus and n.cpus))
    else:
        # Use the largest CPU count per worker at which all workers fit.
        worker_count, sizes = groups * requested.workers, range(int(max(n.cpus for n in nodes)), 0, -1)
        feasible_sizes = (size for size in sizes if sum(n.count * (n.cpus // size) for n in nodes) >= worker_count)
        cpus = next(feasible_sizes, nodes[0].cpus / worker_count)
    cpus = math.floor(cpus * 1000) / 1000
    is_input_bound = bool(gpus) or workload.streamed
    grows = sweep.is_adaptive and requested.pack == "auto" and not is_input_bound
    # Each replicate makes a separate pass over the data.
    limits = MAX_INPUT_BOUND_PACK_SIZE if is_input_bound else MAX_CPU_PACK_SIZE, MAX_STACKED_PACK_SIZE
    pack, stacked_pack = (_compute_pack_size(sweep, workload.configurations / groups, max_size) for max_size in limits)
    return WorkerLayout(groups, requested.workers, gpus, cpus, pack, stacked_pack, grows, is_input_bound)


def plan_shared_gpu_layout(sweep: Sweep, machines: ClusterResources, workload: Workload) -> WorkerLayout | None:
    """Return a layout with several groups on each GPU, or None if the sweep fixes its resources or has few trials."""
    requested, gpu_nodes = sweep.resources, [node for node in machines.nodes if node.gpus and node.cpus]
    if not gpu_nodes or (requested.gpus_per_worker, requested.groups, requested.workers) != ("auto", "auto", 1):
        return None
    capacities = (min(node.cpus, node.memory / (WORKER_BYTES + workload.data_bytes)) / node.gpus for node in gpu_nodes)
    groups_per_gpu = 2 ** int(math.log2(max(1, min(MAX_GROUPS_PER_GPU, *capacities))))
    resources = requested.model_copy(update={"gpus_per_worker": 1 / groups_per_gpu})
    layout = plan_layout(sweep.model_copy(update={"resources": resources}), machines, workload)
    return layout if layout.groups > plan_layout(sweep, machines, workload).groups and not workload.streamed else None


def _count_cpu_workers(node: Node, workload: Workload, workers: int) -> int:
    """Return the number of CPU workers that fit in the cores and the memory of `node`."""
    if not node.cpus:
        return 0
    by_cores = 1 if workload.streamed else node.cpus // (8 if workload.supports_threads else 1)
    return int(max(1, min(by_cores, node.memory / (WORKER_BYTES + 2 * workload.data_bytes)), min(workers, node.cpus)))


def _compute_pack_size(sweep: Sweep, configurations_per_group: float, max_size: int) -> int:
    if sweep.resources.pack != "auto":
        return max(1, sweep.resources.pack // sweep.seeds)
    if sweep.is_adaptive:
        return min(max_size, max(MIN_PACK_SIZE, int(configurations_per_group / 3)))
    return max(1, math.ceil(configurations_per_group / max(1, math.ceil(configurations_per_group / max_size))))
