"""Submits a sweep as a Slurm job, streams its log and stops it."""

import json
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from headsweep.config.sweep_file import load_sweep_file, parse_overrides
from headsweep.core.errors import InputError, Interrupted, SweepError

SIGNAL_LEAD_SECONDS = 60  # Slurm sends SIGUSR1 this many seconds before the time limit, or up to 60 s earlier.
POLL_INTERVAL_SECONDS = 5
CONTROLLER_TIMEOUT_SECONDS = 300  # The timeout for an unresponsive Slurm controller.
FAILURE_STATES = ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "PREEMPTED")
TERMINAL_STATES = ("COMPLETED", "CANCELLED", *FAILURE_STATES)


def submit_to_slurm(sweep: str, assignments: Sequence[str], options: Sequence[str], detach: bool) -> None:
    """Submit a job that uses this working directory and interpreter. `options` override the default sbatch options."""
    from headsweep.sweep.plan import check_sweep_definition

    file = load_sweep_file(sweep, parse_overrides(assignments))
    check_sweep_definition(file)
    if re.search(r"://[^/:]*:.*@", " ".join(assignments)):
        raise InputError("--set: Slurm would store the URI's password. Set MLFLOW_TRACKING_PASSWORD instead.")
    job_arguments = json.dumps([str(Path(sweep).absolute()), assignments])
    command = shlex.join([sys.executable, "-P", "-m", "headsweep.cluster.slurm_job", job_arguments])
    default_options = [f"--job-name={file.sweep.name}", "--requeue", "--open-mode=append"]
    default_options.append(f"--signal=B:USR1@{SIGNAL_LEAD_SECONDS}")
    output = _run_command("sbatch", "--parsable", *default_options, *options, script=f"#!/bin/sh\nexec {command}\n")
    if not (job := output.strip().partition(";")[0]):  # For example, --test-only prints no job ID.
        return
    stop_command = f"headsweep stop {job} --slurm"
    print(f"Job {job} was submitted. To stop it: {stop_command}", flush=True)
    try:
        job_info = {} if detach else _stream_job_log(job)
    except KeyboardInterrupt:
        raise Interrupted(f"The job is still running. To stop it: {stop_command}") from None
    if job_info and job_info["JobState"] != "COMPLETED":
        error_class = InputError if job_info["ExitCode"].startswith("2:") else SweepError
        raise error_class(f"The job ended in state {job_info['JobState']}. Its log is {job_info['StdOut']}.")


def stop_slurm_job(job: str) -> None:
    if not job.isdigit():
        raise InputError(f"Expected a numeric Slurm job ID, got {job!r}.")
    is_active = _read_job_info(job)["JobState"] not in TERMINAL_STATES
    if is_active:
        _run_command("scancel", job)
    print(f"Job {job} is stopping." if is_active else f"Job {job} had already ended.")


def _stream_job_log(job: str) -> dict[str, str]:
    """Stream the log of `job` to standard error, and return its final scontrol fields."""
    offset, pending_reason, last_response_time = 0, None, time.monotonic()
    while True:
        try:
            job_info, last_response_time = _read_job_info(job), time.monotonic()
        except InputError as error:
            if time.monotonic() > last_response_time + CONTROLLER_TIMEOUT_SECONDS or "Invalid job id" in str(error):
                raise SweepError(f"{error} The job may still be running.") from None
            time.sleep(POLL_INTERVAL_SECONDS)
            continue
        if job_info["JobState"] == "PENDING" and job_info["Reason"] not in (pending_reason, "None"):
            pending_reason = job_info["Reason"]
            print(f"The job is pending in the Slurm queue: {pending_reason}.", file=sys.stderr, flush=True)
        with suppress(OSError), open(job_info["StdOut"], "rb") as log:
            log.seek(offset)
            offset += sys.stderr.buffer.write(log.read())
            sys.stderr.buffer.flush()
        if job_info["JobState"] in TERMINAL_STATES:
            return job_info
        time.sleep(POLL_INTERVAL_SECONDS)


def _read_job_info(job: str) -> dict[str, str]:
    text = _run_command("scontrol", "show", "job", job)
    return dict(re.findall(r"\b(JobState|Reason|ExitCode)=(\S*)", text) + re.findall(r"(?m)^\s*(StdOut)=(.*)$", text))


def _run_command(*command: str, script: str = "") -> str:
    try:
        result = subprocess.run(command, input=script, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError(f"--slurm: {command[0]} is not on PATH. Run this on the cluster's login node.") from None
    if result.returncode:
        raise InputError(f"{command[0]} failed: {result.stderr.strip().rstrip('.')}.")
    print(result.stderr, end="", file=sys.stderr)
    return result.stdout
