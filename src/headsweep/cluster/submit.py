"""Submits and stops sweeps as Ray jobs."""

import asyncio
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from headsweep.cluster.head import DASHBOARD_PORT, HeadNode
from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.errors import InputError, Interrupted, SweepError
from headsweep.core.redaction import sanitize_text


def submit_sweep(
    sweep: str, overrides: dict[str, Any], cluster: Path | None, address: str | None, detach: bool
) -> None:
    from headsweep.cluster.bundle import write_bundle

    file = load_sweep_file(sweep, overrides)
    with tempfile.TemporaryDirectory() as bundle:
        write_bundle(file, overrides, Path(bundle))
        with _open_job_client(cluster, address) as client:
            job_options = {"runtime_env": {"working_dir": bundle}, "metadata": {"sweep": file.sweep.name}}
            job = client.submit_job(entrypoint="exec headsweep run sweep.yaml", **job_options)
            flags = ["--cluster", str(cluster)] if cluster else ["--address", str(address)]
            stop_command = shlex.join(["headsweep", "stop", job, *flags])
            print(f"Job {job} was submitted. To stop it: {stop_command}", flush=True)
            if detach:
                return
            try:
                asyncio.run(_stream_job_log(client, job))
                info = client.get_job_info(job)
            except KeyboardInterrupt:
                raise Interrupted(f"The job is still running. To stop it: {stop_command}") from None
            except (OSError, RuntimeError, aiohttp.ClientError):
                info = None
    if not (info and info.status.is_terminal()):
        raise SweepError(f"The connection was lost, but the job is still running. To stop it: {stop_command}")
    if info.status != JobStatus.SUCCEEDED:
        detail = "" if info.driver_exit_code else f" {info.message}"
        error_class = InputError if info.driver_exit_code == 2 else SweepError
        raise error_class(f"The job {info.status.value.lower()}.{detail}")
    if cluster:
        print(f"URLs in the log refer to the head. To open MLflow locally: {shlex.join(['headsweep', 'ui', *flags])}")


def stop_job(job: str, cluster: Path | None, address: str | None) -> None:
    with _open_job_client(cluster, address) as client:
        if job not in {details.submission_id for details in client.list_jobs()}:
            raise InputError(f"The cluster has no job {job}.")
        print(f"Job {job} is stopping." if client.stop_job(job) else f"Job {job} had already ended.")


async def _stream_job_log(client: Any, job: str) -> None:
    async for text in client.tail_job_logs(job):
        print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def _open_job_client(cluster: Path | None, address: str | None) -> Iterator[Any]:
    logging.disable(logging.INFO)
    if address and not address.startswith(("http://", "https://")):
        raise InputError(f"--address {address}: expected the dashboard URL, such as http://127.0.0.1:8265.")
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray's client would prefer these variables to `address`.
        os.environ.pop(name, None)
    with HeadNode(cluster).open_tunnel(DASHBOARD_PORT) if cluster else nullcontext(address) as url:
        try:
            yield JobSubmissionClient(url)
        except AuthenticationError:
            hint = "Copy ~/.ray/auth_token from the machine that ran `ray up`."
            raise InputError(f"This machine's Ray token is missing or invalid. {hint}") from None
        except RuntimeError as error:  # The dashboard returned an error status.
            raise SweepError(f"The Ray dashboard returned an error: {sanitize_text(str(error)[:500])}") from None
        except OSError:
            location = f"on the head of {cluster}" if cluster else f"at {url}"
            raise SweepError(f"Could not connect to the Ray dashboard {location}.") from None
