"""The environment variables that Ray's processes run with. This module does not import Ray."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

HEAD_NODE_RESOURCE = {"node:__internal_head__": 0.001}
"""The resource that pins an actor to the head node, because worker nodes may be preempted."""
DRIVER_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1024",  # Only the number of idle worker groups limits pending trials.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # The sweep directory is the only persistent state.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
}
LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform, "0" restricts Ray to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # Prestarted workers would lack Train's and Tune's environments.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",  # Without a dashboard, nothing reads metrics or task events.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_ROTATION_MAX_BYTES": str(20 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "86400",  # A new node may take a long time to start.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}
WORKER_SETTINGS = {
    # By default glibc returns a step's activation memory to the OS, which causes page faults in the next step.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # By default, idle OpenMP threads spin for milliseconds after `prepare`, on cores that the trial threads need.
    "GOMP_SPINCOUNT": "10000",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # PyTorch's deterministic mode requires this variable.
}
HIDDEN_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


def is_cluster_mode() -> bool:
    """Return whether Ray is already initialized or RAY_ADDRESS names a cluster, as it does in a Ray job."""
    connected = (ray := sys.modules.get("ray")) is not None and ray.is_initialized()
    return connected or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


@contextmanager
def override_environment(settings: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
