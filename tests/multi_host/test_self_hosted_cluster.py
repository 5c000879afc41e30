"""Tests of `ray up`, `submit`, the UI in a browser, node failure and `ray down`, on three unprovisioned hosts.

Run as root: python tests/multi_host/test_self_hosted_cluster.py
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
from hosts import Host, build_namespace_prefix, create_bridge_network, prepare_offline_install

HERE = Path(__file__).resolve().parent
WHEELS = HERE.parent.parent / "build/wheels"


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("chromium"), reason="The test requires root, sshd, rsync and Chromium."
)
@pytest.mark.timeout(1800)
def test_sweep_runs_on_self_hosted_cluster():
    subprocess.run([sys.executable, __file__], check=True)


def run_scenario(base):
    from playwright.sync_api import sync_playwright

    from commands import get_mlflow_runs, read_trial_history, run_cli, start_cli, wait_until
    from headsweep.cluster.head import HeadNode
    from headsweep.storage.sweep_store import SweepFolder
    from headsweep.tracking.views import build_trials_url
    from in_process import assert_histories_close, train_trials
    from samples import ROOT, write_npz_images, write_sweep

    def log_step(text):
        print(f"[{time.monotonic() - start_time:4.0f} s] {text}", flush=True)

    start_time, client, shared = time.monotonic(), base / "client", base / "shared"
    create_bridge_network(client)
    host_environment = prepare_offline_install(base, WHEELS)
    head, *workers = hosts = [
        Host(n, base / f"host{n}", client / ".ssh/headsweep.pub", host_environment) for n in (10, 11, 12)
    ]
    os.environ |= {"HOME": str(client), "XDG_CACHE_HOME": str(client / ".cache")}
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    cluster = client / "cluster.yaml"
    edited = (ROOT / "cluster-own.yaml").read_text().replace("ssh_user: ubuntu", "ssh_user: root")
    cluster.write_text(edited.replace("/mnt/shared/headsweep", str(shared)))
    log_step("Running `ray up`.")
    subprocess.run(["ray", "up", "-y", "--no-config-cache", cluster], cwd=ROOT, check=True, stdin=subprocess.DEVNULL)

    assert (head.home / "headsweep/.venv/bin/python").resolve().is_relative_to(head.home)

    log_step("Training a worker group on two hosts, with data uploaded with the job.")
    write_npz_images(client / "heads/images")
    parameters = {"epochs": 3, "widths": [4], "tau": {"values": [0.08, 0.1, 0.15]}}
    keys = {"storage": None, "precision": "fp32"}
    confhead_sweep = write_sweep(
        client / "heads",
        name="a b",
        trainer="confhead",
        data="images",
        parameters=parameters,
        resources={"workers": 2},
        **keys,
    )
    output = run_cli("submit", confhead_sweep, "--cluster", cluster).stdout
    assert "To stop it: headsweep stop" in output and f"headsweep ui --cluster {cluster}" in output
    log = (shared / "a b/engine.log").read_text()
    assert sum(f"(ip={host.address}, pid=" in log for host in hosts) == 2, log
    rows = json.loads(run_cli("results", confhead_sweep, "--format", "json", "--cluster", cluster).stdout)
    os.chdir(client)
    for row, (_, local) in zip(
        rows, train_trials(confhead_sweep, [row["params"] for row in rows], "local"), strict=True
    ):
        assert_histories_close(read_trial_history(row), local.history)
    assert rows[0]["trial"] in Path(run_cli("report", confhead_sweep, "--cluster", cluster).stdout.strip()).read_text()

    log_step("Opening the MLflow UI in Chromium.")
    with start_cli("ui", "--cluster", cluster, "--port", 5055) as ui:
        ui.stdout.readline()
        url = "http://127.0.0.1:5055"
        parent = get_mlflow_runs(url, "a b")[1].info
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(build_trials_url(url, parent.experiment_id, SweepFolder(str(shared / "a b")).read_manifest()))
            for number in range(1, len(rows) + 1):
                page.get_by_text(f"#{number} ").first.wait_for(timeout=90_000)
        served = urllib.request.urlopen(f"{url}/get-artifact?path=best.pt&run_uuid={rows[0]['run_id']}").read()
        assert served == Path(rows[0]["dir"], "best.pt").read_bytes()
        ui.terminate()

    log_step("Checking that ports 5000 and 8265 refuse connections and that the job API requires a token.")
    for port in (5000, 8265):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((head.address, port))
    with HeadNode(cluster).open_tunnel(8265) as url:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{url}/api/jobs/")
        unauthorized = run_cli(
            "stop", "any", "--address", url, code=2, env=os.environ | {"RAY_AUTH_TOKEN": "not-the-token"}
        )
        assert "token" in unauthorized.stderr and "not-the-token" not in unauthorized.stderr

        log_step("Running `ray job submit` directly, with ephemeral storage.")
        job = [
            "ray",
            "job",
            "submit",
            "--address",
            url,
            "--working-dir",
            client / "heads",
            "--",
            "headsweep",
            "run",
            "sweep.yaml",
        ]
        completed = subprocess.run([*job, "--set", "storage=runs"], capture_output=True, text=True)
        assert "inside the job's working directory" in completed.stdout
        assert "Winner:" in subprocess.run(job, capture_output=True, text=True, check=True).stdout

    log_step("Running a custom trainer, stopping its job, and killing a node during the resumed sweep.")
    shutil.copytree(ROOT / "tests/trainers", client / "toys")
    parameters = {"epochs": 90, "batch_size": 24, "pause": 0.05, "x": {"values": [0, 1]}}
    toy_sweep = write_sweep(
        client / "toys", trainer="toy.py:Toy", parameters=parameters, resources={"workers": 2}, **keys
    )
    store = SweepFolder(str(shared / "sweep"))

    def count_epochs():
        return sum(len(trial.history) for trial in store.read_trials())

    stop_command = run_cli("submit", toy_sweep, "--cluster", cluster, "--detach").stdout.partition(
        "To stop it: headsweep "
    )[2]
    wait_until(lambda: count_epochs() > 10, 200)
    run_cli(*stop_command.split())
    with HeadNode(cluster).open_tunnel(5000) as url:
        wait_until(lambda: {run.info.status for run in get_mlflow_runs(url, "sweep")[2].values()} == {"KILLED"}, 20)
    stopped_at = count_epochs()
    with start_cli("submit", toy_sweep, "--cluster", cluster) as submit:
        wait_until(lambda: count_epochs() > stopped_at + 4, 200)
        next(host for host in workers if host.is_process_running("RayTrainWorker")).kill_host()
        time.sleep(2)
        before = {trial.id: trial.history for trial in store.read_trials()}
        errors = submit.communicate(timeout=400)[1]
    assert submit.returncode == 0, errors
    assert all(len(trial_history) < 90 for trial_history in before.values())
    for trial, (_, uninterrupted) in zip(
        store.read_trials(),
        train_trials(toy_sweep, [t.params | {"pause": 0} for t in store.read_trials()], "calm"),
        strict=True,
    ):
        assert trial.history[: len(before[trial.id])] == before[trial.id]
        assert_histories_close(trial.history, uninterrupted.history)

    log_step("Killing the SSH tunnel during `submit`.")
    with start_cli("submit", toy_sweep, "--cluster", cluster, "--set", "name=dropped") as submit:
        submit.stdout.readline()
        time.sleep(2)
        next(child for child in psutil.Process(submit.pid).children() if child.name() == "ssh").kill()
        errors = submit.communicate(timeout=60)[1]
    assert "The connection was lost, but the job is still running" in errors and "Traceback" not in errors, errors

    log_step("Running `ray down`.")
    subprocess.run(["ray", "down", "-y", cluster], cwd=ROOT, check=True, stdin=subprocess.DEVNULL)
    wait_until(lambda: not head.is_process_running("gcs_server"))
    assert json.loads((shared / "sweep/sweep.json").read_text())["identity"]["trainer"] == "toy.py:Toy"
    log_step("All checks passed.")


if __name__ == "__main__":
    if sys.argv[1:2] != ["--inside"]:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            sys.exit(
                subprocess.run(
                    [*build_namespace_prefix("--net"), sys.executable, __file__, "--inside", directory]
                ).returncode
            )
    sys.path.insert(0, str(HERE.parent))
    run_scenario(Path(sys.argv[2]))
