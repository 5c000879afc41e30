"""The cores and memory that this process may use, which `taskset`, Slurm or a container may limit."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def get_cpu_limit() -> int:
    import joblib  # joblib accounts for CPU affinity and a container's CPU quota.

    # Slurm does not always bind a job to its cores.
    return min(joblib.cpu_count(), int(os.environ.get("SLURM_CPUS_ON_NODE") or 1 << 20))


def get_memory_limit() -> int:
    """Return the memory limit in bytes."""
    per_node, per_core = (int(os.environ.get(f"SLURM_MEM_PER_{unit}") or 0) << 20 for unit in ("NODE", "CPU"))
    limits = [psutil.virtual_memory().total, per_node or per_core * get_cpu_limit(), *_read_cgroup_limits()]
    return min(filter(None, limits))


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, which all apply."""
    files, limits = [CGROUPS / "memory/memory.limit_in_bytes"], []
    with suppress(OSError):
        process_cgroup = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        files += [CGROUPS / group / "memory.max" for group in (process_cgroup, *process_cgroup.parents)]
    for file in files:
        with suppress(OSError, ValueError):  # The file contains "max" if there is no limit.
            limits.append(int(file.read_text()))
    return limits
