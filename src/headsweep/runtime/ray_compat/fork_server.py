"""A process that imports Ray and PyTorch once, and forks each worker of a local Ray.

A sweep has four Ray actors for each worker group. Without forking, each would spend seconds on the same imports.
"""

import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import NoReturn

from headsweep.runtime import environment

# The preloaded modules must not initialize CUDA, which is not fork-safe.
PRELOADED_MODULES = (
    "ray._private.workers.default_worker",
    "ray._private.workers.setup_worker",
    "headsweep.runtime.tune_adapter",
    "headsweep.runtime.worker_group",
    "headsweep.runtime.worker_loop",
    "torch._dynamo",  # Every optimizer imports `torch._dynamo`.
)


class ForkServer:
    """The driver's handle to the fork server process."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        settings = environment.DRIVER_SETTINGS | environment.LOCAL_SETTINGS | environment.WORKER_SETTINGS
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._socket.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
            pass_fds=[self._socket.fileno()],
            process_group=0,  # Only the driver handles signals from the terminal.
        )
        self.pid = self._process.pid

    def listen(self, scratch: str) -> str:
        """Listen and return the socket address. If the driver is killed, the server removes `scratch`."""
        assert self._process.stdin is not None
        with self._socket:
            self._socket.bind(address := os.path.join(scratch, "fork"))
            self._socket.listen()
        self._process.stdin.write(json.dumps(os.path.realpath(scratch)).encode() + b"\n")
        self._process.stdin.flush()
        return address

    def close(self) -> None:
        with self._socket, self._process:
            self._process.kill()


@contextmanager
def start_fork_server() -> Iterator[ForkServer | None]:
    """Yield a server, or None on a cluster (which starts its own workers) and on macOS (which is not fork-safe)."""
    server = ForkServer() if sys.platform == "linux" and not environment.is_cluster_mode() else None
    try:
        yield server
    finally:
        if server:
            server.close()


def _serve_fork_requests(listener: socket.socket) -> None:
    gc.disable()  # Imports allocate many objects and little garbage.
    for name in PRELOADED_MODULES:
        import_module(name)
    gc.freeze()
    scratch, worker_pids = json.loads(sys.stdin.readline()), set[int]()
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        worker_pids = {pid for pid in worker_pids if not os.waitpid(pid, os.WNOHANG)[0]}
        with listener.accept()[0] as client:
            if not (pid := os.fork()):
                listener.close()
                _run_worker(client)
            worker_pids.add(pid)
    for pid in worker_pids:  # The driver has been killed.
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)


def _run_worker(client: socket.socket) -> NoReturn:
    """Run the equivalent of Ray's setup_worker.py, without replacing this process."""
    from ray._private.utils import update_envs
    from ray._private.workers import setup_worker

    try:
        os.setpgid(0, 0)
        for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *socket.recv_fds(client, 1, 2)[1]]):
            os.dup2(descriptor, number)
            os.close(descriptor)
        arguments, variables, working_directory = json.loads(client.makefile().readline())
        os.environ.clear()
        os.environ.update(variables)
        os.chdir(working_directory)
        options, sys.argv = setup_worker.parser.parse_known_args(arguments)
        context = setup_worker.RuntimeEnvContext.deserialize(options.serialized_runtime_env_context or "{}")
        if context.command_prefix or context.py_executable != sys.executable or "PYTHONPATH" in context.env_vars:
            client.set_inheritable(True)
            # The worker needs a different interpreter or different packages.
            context.exec_worker(sys.argv, setup_worker.Language.PYTHON)
        update_envs(context.env_vars)
        threading.Thread(target=_exit_on_disconnect, args=[client], daemon=True).start()
        gc.enable()
        runpy.run_path(next(argument for argument in sys.argv if argument.endswith(".py")), run_name="__main__")
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _exit_on_disconnect(client: socket.socket) -> None:
    """Kill this worker when `client` disconnects, because the raylet tracks a starting worker by the client's PID."""
    with suppress(OSError):
        client.recv(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve_fork_requests(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
