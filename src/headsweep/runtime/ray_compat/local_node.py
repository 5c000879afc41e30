"""The single node of a private Ray instance, which starts only the required processes and kills them on exit."""

import logging
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private.node import Node
from ray._private.services import ConsolePopen

from headsweep.runtime import resource_limits
from headsweep.runtime.environment import override_environment
from headsweep.runtime.ray_compat import fork_client
from headsweep.runtime.ray_compat.fork_server import ForkServer


class _LocalNode(Node):
    forks: ForkServer | None = None

    def start_api_server(self, **_: Any) -> None:
        """Skip the API server, which Ray starts despite `include_dashboard=False` and which queries cloud metadata."""

    def start_monitor(self) -> None:
        """Skip the monitor process, which is the autoscaler."""

    def start_ray_processes(self) -> None:
        if self.forks:
            self._ray_params.setup_worker_path = fork_client.__file__
        # `get_dashboard_dependency_error` is patched to make Ray start its minimal agent, which runs no server and
        # imports fewer modules.
        with patch("ray._private.utils.get_dashboard_dependency_error", ImportError):
            super().start_ray_processes()
        import_module("ray.tune")  # Importing here overlaps with the raylet's startup, which takes about a second.

    def kill_all_processes(self, *_: Any, **__: Any) -> None:
        """Kill all descendant processes, because Ray orphans those that the raylet has not stopped within 1 second.

        No data is lost, because all persistent state is already in the sweep directory.
        """
        descendants = []
        for root_process in filter(None, [self.forks, *(process for _name, process in self.live_processes())]):
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(root_process.pid)
                parent.suspend()  # A suspended `parent` cannot start more processes.
                descendants += parent.children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        super().kill_all_processes(check_alive=False)


def start_local_node(scratch: str, forks: ForkServer | None) -> None:
    with (
        override_environment({fork_client.ADDRESS_VARIABLE: forks.listen(scratch)} if forks else {}),
        patch("ray._private.node.Node", type("Node", (_LocalNode,), {"forks": forks})),
        # A signal to the driver's process group must not kill the raylet first, or Ray would kill the driver at once.
        patch("ray._private.services.ConsolePopen", partial(ConsolePopen, process_group=0)),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            address="local",
            num_cpus=resource_limits.get_cpu_limit(),
            include_dashboard=False,
            object_store_memory=100 << 20,  # No training data passes through the object store.
            logging_level=logging.WARNING,
            _temp_dir=scratch,
            _memory=int(0.8 * resource_limits.get_memory_limit()),
        )
