"""Reads the autoscaler's node types and launch failures. Ray has no public API for either."""

import json
import os
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from headsweep.core.errors import InputError
from headsweep.core.redaction import sanitize_text

MAX_WORKERS_VARIABLE = "HEADSWEEP_MAX_WORKERS"
LAUNCH_FAILURE_HINTS = {
    "capacity": "The instance type is unavailable. Ray retries; another type, zone or on-demand may start sooner.",
    "exceeded": "An account quota was exceeded. Request a quota increase, or select a smaller instance type.",
    "unauthorized": "The head's role lacks a permission. `headsweep cluster init aws` creates a role that has it.",
    "servicelinkedrole": "The account lacks the spot service-linked role. `headsweep cluster init aws` creates it.",
}


def read_worker_node_types() -> list[tuple[dict[str, Any], int]]:
    """Return the resources (if known) and the maximum node count of each node type."""
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        options = dict(argument.partition("=")[::2] for argument in process.info["cmdline"] or ())
        if "--autoscaling-config" in options and options.get("--gcs-address", "").endswith(f":{port}"):
            config = yaml.safe_load(Path(os.path.expanduser(options["--autoscaling-config"])).read_bytes())
            max_workers = config.get("max_workers", 2)
            return [
                (node_type.get("resources", {}), min(node_type.get("max_workers", max_workers), max_workers))
                for node_type in config["available_node_types"].values()
            ]
    # KubeRay's autoscaler runs in a separate container, and reports nothing to the head.
    if not (max_workers := os.environ.get(MAX_WORKERS_VARIABLE, "0")).isdigit():
        raise InputError(f"{MAX_WORKERS_VARIABLE}: expected the maximum number of worker nodes, got {max_workers!r}.")
    return [({}, int(max_workers))] * (int(max_workers) > 0)


def read_launch_failures() -> list[str]:
    """Return a message for each node type whose latest launch failed."""
    try:
        from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
        from ray.autoscaler.v2.sdk import get_cluster_status
        from ray.autoscaler.v2.utils import is_autoscaler_v2
        from ray.experimental.internal_kv import _internal_kv_get
    # This version of Ray has moved these private modules, so no launch failure can be reported.
    except ImportError:
        return []
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        causes = {launch.ray_node_type_name: launch.details for launch in status.failed_launches}
    else:
        report = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or b"{}").get("autoscaler_report") or {}
        causes = {
            node_type: "{category}: {description}".format(**record["unavailable_node_information"])
            for node_type, record in report.get("node_availability_summary", {}).get("node_availabilities", {}).items()
            if not record["is_available"]
        }
    return [_format_launch_failure(node_type, cause or "") for node_type, cause in causes.items()]


def _format_launch_failure(node_type: str, cause: str) -> str:
    # AWS appends a long token that differs on each attempt.
    cause = cause.partition(" Encoded authorization failure")[0].strip().rstrip(".")
    category = cause.partition(":")[0].lower()
    hint = next((hint for keyword, hint in LAUNCH_FAILURE_HINTS.items() if keyword in category), "")
    return sanitize_text(f"The cluster could not start a {node_type} node. {cause[:400]}. {hint}".strip())
