"""Tests of a two-host Slurm cluster that runs Debian's slurmctld, slurmd, slurm-client and munge.

Run as root: python tests/multi_host/test_slurm.py
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hosts import SUBNET, Host, build_namespace_prefix, create_bridge_network, run_shell_script

CONFIG = """ClusterName=test
SlurmctldHost=login({subnet}.1)
SlurmUser=root
AuthInfo=socket={base}/munge.socket
StateSaveLocation={base}/state
SlurmdSpoolDir={base}/spool-%n
SlurmctldPidFile={base}/slurmctld.pid
SlurmdPidFile={base}/%n.pid
SlurmctldLogFile={base}/slurmctld.log
SlurmdLogFile={base}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=host10 NodeAddr={subnet}.10 CPUs=4 RealMemory=12000
NodeName=host11 NodeAddr={subnet}.11 CPUs=4 RealMemory=12000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("sbatch"), reason="The test requires root and Slurm.")
@pytest.mark.timeout(1500)
def test_sweep_runs_on_slurm():
    subprocess.run([sys.executable, __file__], check=True)


def start_slurm(base):
    create_bridge_network(client := base / "client")
    (base / "slurm.conf").write_text(CONFIG.format(base=base, subnet=SUBNET))
    names = "".join(f"{SUBNET}.{number} {name}\n" for number, name in ((1, "login"), (10, "host10"), (11, "host11")))
    (base / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    os.environ |= {"SLURM_CONF": f"{base}/slurm.conf", "HOME": str(client), "XDG_CACHE_HOME": f"{client}/.cache"}
    files = f"--key-file={base}/munge.key --socket={base}/munge.socket --pid-file={base}/munge.pid"
    run_shell_script(
        f"""hostname login; mount --bind {base}/hosts /etc/hosts; mungekey -c -k {base}/munge.key
        munged -f {files} --log-file={base}/munge.log --seed-file={base}/munge.seed; slurmctld"""
    )
    # Each host has a private /tmp, as real nodes do.
    daemons = "mount -t tmpfs none /tmp; slurmd"
    return [Host(number, base / f"host{number}", client / ".ssh/headsweep.pub", None, daemons) for number in (10, 11)]


def run_scenario(base):
    from commands import read_results, read_trial_history, run_cli, start_cli, wait_until
    from headsweep.storage.sweep_store import SweepFolder
    from in_process import assert_histories_close, train_trials
    from samples import write_sweep

    def log_step(text):
        print(f"[{time.monotonic() - start_time:4.0f} s] {text}", flush=True)

    def capture_stdout(*command):
        return subprocess.run(command, capture_output=True, text=True).stdout

    def read_histories(name):
        return {trial.id: trial.history for trial in SweepFolder(f"{base}/{name}/runs/sweep").read_trials()}

    def count_epochs(name):
        return sum(map(len, read_histories(name).values()))

    start_time, hosts = time.monotonic(), start_slurm(base)
    os.chdir(base)
    wait_until(lambda: capture_stdout("sinfo", "-h", "-o", "%D %t") == "2 idle\n")
    parameters = {"epochs": 130, "batch_size": 24, "pause": 0.25, "x": {"values": [0, 1]}}
    long_sweep = write_sweep(base / "long", parameters=parameters, resources={"workers": 2})
    assert "sbatch failed" in run_cli("submit", long_sweep, "--slurm", "--partition=none", code=2).stderr

    log_step("Checking that a two-node worker group is requeued at the time limit.")
    with start_cli(
        "submit", long_sweep, "--slurm", "--nodes", 2, "--mem=6G", f"--export=SLURM_CONF={base}/slurm.conf", "-t", 3
    ) as submit:
        job = submit.stdout.readline().split()[1]
        wait_until(lambda: count_epochs("long") > 0 or submit.poll() is not None, 200)
        assert all(host.is_process_running("RayTrainWorker") for host in hosts), submit.communicate()[1]
        while submit.poll() is None:
            wait_until(
                lambda: (
                    submit.poll() is not None or capture_stdout("squeue", "-h", "-j", job, "-o", "%T") == "PENDING\n"
                ),
                300,
            )
            if submit.poll() is None:
                log_step(f"The job was requeued after {count_epochs('long')} epochs.")
                before = read_histories("long")
                time.sleep(10)  # Wait until the Slurm credential of the job's previous run expires.
                # Skip Slurm's two-minute requeue delay.
                capture_stdout("scontrol", "update", f"job={job}", "StartTime=now")
                time.sleep(15)
        errors = submit.communicate()[1]
    assert submit.returncode == 0 and "Requeuing the job" in errors, errors
    assert "2 worker(s), 1 CPU each" in errors
    rows = read_results(long_sweep)
    for row, (_, uninterrupted) in zip(
        rows, train_trials(long_sweep, [row["params"] | {"pause": 0} for row in rows], "calm"), strict=True
    ):
        assert 0 < len(before[row["trial"]]) < 130
        assert read_trial_history(row)[: len(before[row["trial"]])] == before[row["trial"]]
        assert_histories_close(read_trial_history(row), uninterrupted.history)

    log_step("Stopping one of three jobs that share the nodes.")
    jobs = {}
    for name, nodes in (("stopped", 2), ("other", 2), ("single", 1)):
        job_parameters = {"epochs": 10**4 if name == "stopped" else 120, "batch_size": 24, "pause": 0.25}
        path = write_sweep(base / name, parameters=job_parameters, resources={"groups": 1})
        output = run_cli("submit", path, "--slurm", "--detach", f"-N{nodes}", "--mem=4000").stdout
        jobs[name] = re.search(r"\d+", output)[0]
    wait_until(lambda: all(map(count_epochs, jobs)), 400)
    assert capture_stdout("squeue", "-h", "-o", "%T").split() == ["RUNNING"] * 3 or count_epochs("single") == 120
    assert "is stopping" in run_cli("stop", jobs["stopped"], "--slurm").stdout
    wait_until(lambda: not capture_stdout("squeue", "-h"), 400)
    for name in ("other", "single"):
        assert [row["status"] for row in read_results(base / name / "sweep.yaml")] == ["completed"]
        assert "The worker group of pack" not in (base / name / "runs/sweep/engine.log").read_text()
        assert "ExitCode=0:0" in capture_stdout("scontrol", "show", "job", jobs[name])
    assert "1 worker(s), 1 CPU each" in (base / f"slurm-{jobs['single']}.out").read_text()
    assert "had already ended" in run_cli("stop", jobs["stopped"], "--slurm").stdout
    wait_until(
        lambda: not any(host.is_process_running("raylet") or host.is_process_running("gcs_server") for host in hosts),
        30,
    )
    leftover_files = [path for host in hosts for path in (host.root / "tmp").glob("hs*/**/*") if path.is_file()]
    assert not leftover_files, leftover_files
    log_step("All checks passed.")


if __name__ == "__main__":
    if sys.argv[1:2] != ["--inside"]:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            namespace_command = [
                *build_namespace_prefix("--net", "--uts"),
                sys.executable,
                __file__,
                "--inside",
                directory,
            ]
            sys.exit(subprocess.run(namespace_command).returncode)
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    try:
        run_scenario(Path(sys.argv[2]))
    except BaseException:
        run_shell_script(f"tail -n 25 {sys.argv[2]}/*.log {sys.argv[2]}/*.out || true")
        raise
