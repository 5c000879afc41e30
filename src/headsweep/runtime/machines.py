"""Discovers the current nodes of a Ray cluster, and the nodes that its autoscaler can add."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import ray

from headsweep.runtime.environment import HEAD_NODE_RESOURCE
from headsweep.runtime.layout import ClusterResources, Node
from headsweep.runtime.ray_compat.autoscaler import read_worker_node_types

JOIN_TIMEOUT_SECONDS = 1800  # A new node installs PyTorch before it joins.


def discover_cluster_resources(local: bool, log: Callable[[str], None]) -> ClusterResources:
    node_types = [] if local else read_worker_node_types()
    # Ray's `local` provider, like KubeRay, reports no resources for a node until it has joined.
    unknown_node_count = sum(count for resources, count in node_types if "CPU" not in resources)
    head, workers = _list_live_nodes()
    if not workers and (unknown_node_count or not (head.cpus or node_types)):
        log("Waiting for the first worker node to join the cluster.")
        # A pending placement group makes the autoscaler add a node, even if this process cannot detect the autoscaler.
        placeholder_group = ray.util.placement_group([{"CPU": 1}])
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        while not workers and time.monotonic() < deadline:
            time.sleep(1)
            head, workers = _list_live_nodes()
        ray.util.remove_placement_group(placeholder_group)
    if workers and len(workers) < unknown_node_count:  # Assume that the remaining nodes have the same resources.
        workers.append(replace(workers[0], count=unknown_node_count - len(workers)))
    scalable = [Node(r["CPU"], r.get("GPU", 0), math.inf, count) for r, count in node_types if "CPU" in r and count]
    fixed = [node for node in workers if all((node.cpus, node.gpus) != (other.cpus, other.gpus) for other in scalable)]
    return ClusterResources([head, *fixed, *scalable], head.memory, local)


def _list_live_nodes() -> tuple[Node, list[Node]]:
    """Return the head node and the worker nodes."""
    node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    node_resources.sort(key=HEAD_NODE_RESOURCE.keys().isdisjoint)
    head, *workers = (Node(r.get("CPU", 0), r.get("GPU", 0), r.get("memory", 0)) for r in node_resources)
    return head, workers
