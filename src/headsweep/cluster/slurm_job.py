"""The entry point of a Slurm job: runs the sweep on a private Ray cluster and requeues before the time limit.

This module uses neither fixed ports nor `ray stop`, so jobs on one node do not conflict.
"""

import json
import math
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from headsweep.config.sweep_file import load_sweep_file, parse_overrides
from headsweep.core.errors import SweepError
from headsweep.runtime import resource_limits
from headsweep.storage.sweep_store import SweepFolder

ELAPSED_TIME_FILE = "slurm.json"
"""The file in the sweep directory that records how much of `time_budget` this job used before it was requeued."""
JOIN_TIMEOUT_SECONDS = 600
SAVE_INTERVAL_SECONDS = 30
# The shutdown timeouts total less than 30 seconds, after which Slurm kills a cancelled job by default.
SWEEP_SHUTDOWN_SECONDS, RAY_SHUTDOWN_SECONDS = 20, 4
# If these variables were set, srun would request the whole job's GPUs again, on fewer nodes.
JOB_LEVEL_VARIABLES = ("SLURM_GPUS", "SLURM_NTASKS_PER_GPU")
PYTHON_MODULE_COMMAND = (sys.executable, "-P", "-m")

type Process = subprocess.Popen[bytes]

time_limit_reached, cancelled = threading.Event(), threading.Event()


def run_job(path: str, assignments: list[str]) -> int:
    job, node_count = os.environ["SLURM_JOB_ID"], int(os.environ["SLURM_JOB_NUM_NODES"])
    sweep = load_sweep_file(path, parse_overrides(assignments)).sweep
    sweep_store = SweepFolder(f"{sweep.storage}/{sweep.name}")
    elapsed_seconds = (sweep_store.files.read_json(ELAPSED_TIME_FILE) or {}).get(job, 0)
    initial_state = sweep_store.compute_state_hash(sweep_store.read_trials())
    if sweep.time_budget:
        assignments = [*assignments, f"time_budget={max(sweep.time_budget - elapsed_seconds, 1):.0f}"]
    command = [*PYTHON_MODULE_COMMAND, "headsweep", "run", path, *(f"--set={assignment}" for assignment in assignments)]
    os.environ |= {"RAY_ADDRESS": "local", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    _hide_unallocated_gpus()
    start_time = time.monotonic()

    def save_elapsed_time() -> None:
        """Write ELAPSED_TIME_FILE. It is written periodically, because a node can fail without a signal."""
        with suppress(SweepError):
            if sweep.time_budget and sweep_store.read_manifest():
                sweep_store.files.write_json(ELAPSED_TIME_FILE, {job: elapsed_seconds + time.monotonic() - start_time})

    ray_cluster = _start_ray_cluster(node_count) if node_count > 1 else nullcontext()
    with ray_cluster, _start_process(command, SWEEP_SHUTDOWN_SECONDS) as sweep_process:
        while not _wait_for_exit(sweep_process, SAVE_INTERVAL_SECONDS):
            save_elapsed_time()
    save_elapsed_time()
    if sweep_process.returncode == 0 or not time_limit_reached.is_set() or cancelled.is_set():
        return sweep_process.returncode
    if sweep_store.compute_state_hash(sweep_store.read_trials()) == initial_state:
        raise SweepError("No epoch finished within the job's time limit. Increase --time, or set samples_per_epoch.")
    print("Requeuing the job before its time limit.", flush=True)
    if subprocess.run(["scontrol", "requeue", job]).returncode and not cancelled.is_set():
        raise SweepError(f"Slurm did not requeue the job {job}. Resubmit it to resume from the last completed epoch.")
    cancelled.wait(SWEEP_SHUTDOWN_SECONDS)
    return 0


def _hide_unallocated_gpus() -> None:
    """Clear CUDA_VISIBLE_DEVICES if Slurm manages GPUs but allocated none. Some clusters lack GPU isolation."""
    if not os.environ.get("SLURM_JOB_GPUS"):
        sinfo_command = ["sinfo", "--noheader", f"--nodes={os.environ['SLURMD_NODENAME']}", "--format=%G"]
        if "gpu" in subprocess.run(sinfo_command, capture_output=True, text=True).stdout:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""


def run_node(address: str, scratch: str) -> int:
    """Run a Ray node until standard input closes. A signal to srun would kill the node before its cleanup."""
    threading.Thread(target=_wait_for_stdin_eof, daemon=True).start()
    try:
        with _start_process(_build_ray_start_command(f"--address={address}")) as node:
            _wait_for_exit(node, math.inf)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # Ray creates the head's temporary directory on every node.
    return 0


def _wait_for_stdin_eof() -> None:
    os.read(0, 1)
    cancelled.set()


@contextmanager
def _start_ray_cluster(node_count: int) -> Iterator[None]:
    """Start a Ray cluster on `node_count` nodes, with this node as the head."""
    for name in JOB_LEVEL_VARIABLES:
        os.environ.pop(name, None)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # A node would otherwise wait for a head that has exited.
    import ray

    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(None, "hs", "/tmp", True))
        host, port, client_port = ray.util.get_node_ip_address(), _find_free_port(), _find_free_port()
        options = ["--head", f"--port={port}", f"--ray-client-server-port={client_port}", f"--temp-dir={scratch}"]
        head_command = _build_ray_start_command(*options, "--include-dashboard=false")
        head = stack.enter_context(_start_process(head_command, quiet=True))
        address = os.environ["RAY_ADDRESS"] = f"{host}:{port}"
        _wait_until(lambda: _is_listening(host, port), head)
        srun_options = [f"--nodes={node_count - 1}", f"--ntasks={node_count - 1}", "--ntasks-per-node=1", "--whole"]
        srun_options += [f"--exclude={os.environ['SLURMD_NODENAME']}", "--quiet", "--export=ALL"]
        node = [*PYTHON_MODULE_COMMAND, "headsweep.cluster.slurm_job", "--node", address, scratch]
        srun_process = stack.enter_context(_start_process(["srun", *srun_options, *node], quiet=True))
        stack.callback(_stop_job_steps, srun_process)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        with ray.init(address, logging_level="ERROR", log_to_driver=False):
            _wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == node_count, head, srun_process)
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray replaces the handler on connecting and disconnecting.
        yield


def _stop_job_steps(srun_process: Process) -> None:
    with suppress(subprocess.TimeoutExpired):
        srun_process.communicate(timeout=RAY_SHUTDOWN_SECONDS + 1)


def _build_ray_start_command(*options: str) -> list[str]:
    cpu_count, memory_bytes = resource_limits.get_cpu_limit(), int(0.8 * resource_limits.get_memory_limit())
    resources = [f"--num-cpus={cpu_count}", f"--memory={memory_bytes}", f"--object-store-memory={100 << 20}"]
    flags = ["--disable-usage-stats", "--block"]
    ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    return [*PYTHON_MODULE_COMMAND, "ray.scripts.scripts", "start", *resources, *flags, *ports, *options]


@contextmanager
def _start_process(command: list[str], timeout: float = RAY_SHUTDOWN_SECONDS, quiet: bool = False) -> Iterator[Process]:
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL if quiet else None)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _wait_for_exit(process: Process, timeout: float) -> bool:
    """Wait up to `timeout` seconds, and return whether `process` has exited or must be stopped."""
    deadline = time.monotonic() + timeout
    while process.poll() is None and not (time_limit_reached.is_set() or cancelled.is_set()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _wait_until(condition: Callable[[], bool], *required_processes: Process) -> None:
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    while not condition():
        exit_codes = (process.poll() for process in required_processes)
        if cancelled.wait(0.2) or time.monotonic() > deadline or any(code is not None for code in exit_codes):
            raise SweepError(
                "Ray did not start on all of the job's nodes: a process exited, the job was cancelled, or the "
                f"{JOIN_TIMEOUT_SECONDS} s timeout expired. All ports must be open between the nodes."
            )


def _find_free_port() -> int:
    with socket.create_server(("", 0)) as server:
        return server.getsockname()[1]


def _is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def main() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: time_limit_reached.set())
    signal.signal(signal.SIGTERM, lambda *_: cancelled.set())
    try:
        sys.exit(run_node(*sys.argv[2:]) if sys.argv[1] == "--node" else run_job(*json.loads(sys.argv[1])))
    except SweepError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
