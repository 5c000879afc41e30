"""Connects to Ray: either a private local instance or the requested cluster."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import ray

from headsweep.core.errors import InputError, SweepError, describe_error
from headsweep.runtime.environment import DRIVER_SETTINGS, LOCAL_SETTINGS, is_cluster_mode, override_environment
from headsweep.runtime.ray_compat.fork_server import ForkServer

MAX_SCRATCH_BYTES = 36


@dataclass(frozen=True)
class RayConnection:
    local: bool
    scratch: str
    """The temporary directory for Ray's files in this run, which is removed afterwards."""


@contextmanager
def connect_to_ray(forks: ForkServer | None = None) -> Iterator[RayConnection]:
    # `local_node` is imported lazily, because every actor imports this module.
    from headsweep.runtime.ray_compat.local_node import start_local_node

    local = not is_cluster_mode()
    with ExitStack() as stack:
        scratch = stack.enter_context(_create_scratch_directory())
        local_settings = LOCAL_SETTINGS | _generate_token_settings() if local else {}
        stack.enter_context(override_environment(DRIVER_SETTINGS | local_settings))
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            sigterm_handler = signal.getsignal(signal.SIGTERM)
            try:
                start_local_node(scratch, forks) if local else _connect_to_cluster()
            except SweepError:
                raise
            except Exception as error:  # Ray raises a plain Exception for a start-up timeout.
                cause = describe_error(error).splitlines()[0]
                raise SweepError(f"Ray did not start: {cause} Check CPU load and free memory, then retry.") from error
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)  # Ray has replaced the handler.
        yield RayConnection(local, scratch)


@contextmanager
def _create_scratch_directory() -> Iterator[str]:
    """Yield a temporary directory for Ray, or a symlink to it if its path is longer than MAX_SCRATCH_BYTES.

    Ray creates Unix sockets in the directory, and their paths are limited to about 100 bytes.
    """
    parent = os.path.abspath(os.environ.get("RAY_TMPDIR") or "/tmp")
    os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(None, "hs", parent, True) as scratch:
        if len(os.fsencode(scratch)) <= MAX_SCRATCH_BYTES:
            yield scratch
            return
        with tempfile.TemporaryDirectory(None, "hs", "/tmp", True) as link_directory:
            os.symlink(scratch, f"{link_directory}/ray")
            yield f"{link_directory}/ray"


def _generate_token_settings() -> dict[str, str]:
    """Return a generated auth token if the home directory, where Ray would store a new one, is not writable."""
    if os.access(os.path.expanduser("~"), os.W_OK) or "RAY_AUTH_TOKEN" in os.environ:
        return {}
    return {"RAY_AUTH_TOKEN": secrets.token_hex()}


def _connect_to_cluster() -> None:
    if (address := os.environ["RAY_ADDRESS"]).startswith(("http://", "https://", "ray://")):
        raise InputError(
            f"RAY_ADDRESS={address} is a remote client address. Use `headsweep submit --address` with "
            "the dashboard URL, or unset RAY_ADDRESS to run locally."
        )
    try:
        ray.init(logging_level=logging.WARNING)
    except ray.exceptions.AuthenticationError:
        raise InputError("Ray authentication failed. Copy the cluster's ~/.ray/auth_token to this host.") from None
    except ConnectionError as error:
        raise SweepError(f"Could not connect to a Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}.") from error
