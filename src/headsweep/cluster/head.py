"""Accesses a cluster's head node over SSH."""

import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from headsweep.config.sweep_file import load_sweep_file, read_raw_location
from headsweep.config.yaml_io import read_mapping
from headsweep.core.errors import InputError, SweepError
from headsweep.tracking.ui import is_listening
from headsweep.tracking.views import TRAINING_VIEW_QUERY

DASHBOARD_PORT, MLFLOW_PORT = 8265, 5000


class HeadNode:
    def __init__(self, cluster: Path) -> None:
        cluster = cluster.expanduser()
        if not {"provider", "auth"} <= set(read_mapping(cluster)):
            raise InputError(f"{cluster} is not a Ray cluster file: it needs `provider` and `auth`.")
        config, self._address = _locate_head(cluster, yaml.safe_load(cluster.read_bytes()))
        auth = config["auth"]
        options = ["BatchMode=yes", "StrictHostKeyChecking=accept-new", "ConnectTimeout=20", "LogLevel=ERROR"]
        options += ["ExitOnForwardFailure=yes", "ServerAliveInterval=15"]
        options += [f"ProxyCommand={auth['ssh_proxy_command']}"] if auth.get("ssh_proxy_command") else []
        self._ssh = ["ssh", "-l", auth["ssh_user"], *(argument for option in options for argument in ("-o", option))]
        self._ssh += ["-i", os.path.expanduser(auth["ssh_private_key"])] if auth.get("ssh_private_key") else []

    @contextmanager
    def open_tunnel(self, remote_port: int, port: int | None = None) -> Iterator[str]:
        """Yield a loopback URL that forwards to `remote_port` on the head's loopback interface."""
        if port is None:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
        elif is_listening(port):
            raise InputError(f"Port {port} is in use. Specify a different --port.")
        # `cat` exits when this process does, which closes the tunnel.
        command = [*self._ssh, "-L", f"127.0.0.1:{port}:127.0.0.1:{remote_port}", "--", self._address, "cat"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as self._tunnel:
            try:
                while not is_listening(port):
                    if self._tunnel.poll() is not None:
                        raise SweepError(f"SSH to the head at {self._address} failed. Wait for `ray up` to finish.")
                    time.sleep(0.05)
                yield f"http://127.0.0.1:{port}"
            finally:
                self._tunnel.terminate()

    def forward_ui(self, port: int) -> None:
        with self.open_tunnel(MLFLOW_PORT, port) as url:
            print(f"{url}/#/experiments{TRAINING_VIEW_QUERY}\nPress Ctrl-C to stop.", flush=True)
            self._tunnel.wait()
        raise SweepError(f"The SSH tunnel has closed. The head node is {self._address}.")

    def fetch_results(self, sweep: str, overrides: dict[str, Any], output_format: str) -> bytes:
        return self._run_remote_command("results", sweep, overrides, "--format", output_format)

    def fetch_report(self, sweep: str, overrides: dict[str, Any]) -> Path:
        """Write the report on the cluster, and a copy in the working directory."""
        local_path = Path(f"{load_sweep_file(sweep, overrides).sweep.name}-report.html").absolute()
        local_path.write_bytes(self._run_remote_command("report", sweep, overrides, "--stdout"))
        return local_path

    def _run_remote_command(self, subcommand: str, sweep: str, overrides: dict[str, Any], *options: str) -> bytes:
        file = load_sweep_file(sweep, overrides)
        storage = read_raw_location(Path(sweep).expanduser(), overrides, "storage")
        quoted_storage = shlex.quote(storage) if storage else '"$HEADSWEEP_STORAGE"'
        sweep_directory = quoted_storage + shlex.quote(f"/{file.sweep.name}/")
        remote_command = f". ~/.headsweep/env && headsweep {subcommand} {shlex.join(options)} -- {sweep_directory}"
        command = [*self._ssh, "--", self._address, remote_command]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if result.returncode:
            error_class = InputError if result.returncode == 2 else SweepError
            raise error_class(f"`headsweep {subcommand}` failed on the head node at {self._address}.")
        return result.stdout


def _locate_head(cluster: Path, config: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return `config` with its SSH key filled in, and the head's address."""
    provider = config["provider"]
    if "head_ip" in provider:
        return config, provider.get("external_head_ip", provider["head_ip"])
    from ray.autoscaler import sdk

    try:
        with redirect_stdout(sys.stderr):
            address = sdk.get_head_node_ip(str(cluster))
            return sdk.bootstrap_config(config), address
    except Exception as error:  # Each cloud provider's client has different exception types.
        raise SweepError(f"{cluster}: no running head node was found ({error}). Start it with `ray up`.") from None
