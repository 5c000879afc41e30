"""End-to-end tests of sweeps that use the installed `headsweep` command. Ray and MLflow are not mocked."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from commands import (
    HEADSWEEP,
    assert_mlflow_matches_results,
    find_free_port,
    read_results,
    read_trial_history,
    run_cli,
    start_cli,
)
from headsweep_trainers import sparsification
from in_process import assert_histories_close, train_trials
from multi_host.hosts import build_namespace_prefix
from samples import ROOT, make_contract_case, write_sweep


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    """Run the demo on a pseudo-terminal, in a directory whose name has special characters."""
    directory = tmp_path_factory.mktemp("démo 100%")
    reader, terminal = pty.openpty()
    command = [HEADSWEEP, "run", ROOT / "sweeps/confhead-demo.yaml"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        terminal_output = b""
        with pytest.raises(OSError):
            while chunk := os.read(reader, 4096):
                terminal_output += chunk
        output = process.stdout.read().decode()
    assert process.returncode == 0, terminal_output
    results = run_cli("results", directory / "runs/confhead-demo", "--format", "json")
    return directory, output, terminal_output.decode(), json.loads(results.stdout)


@pytest.mark.extended
def test_demo_best_trial_halves_matching_cost_ause(demo_run):
    rows = demo_run[3]
    config = json.loads(Path(rows[0]["dir"], "config.json").read_text())
    tiles = Path(os.environ["XDG_CACHE_HOME"], "headsweep/examples/stereo-1")
    files = [np.load(file) for group in config["dev_groups"] for file in (tiles / group).iterdir()]
    cost, error = (
        torch.tensor(np.stack(column)).flatten(1)
        for column in zip(*((f["inputs"][0], f["error"]) for f in files), strict=True)
    )
    baseline = (sparsification.compute_curve(cost, error) - sparsification.compute_oracle_curve(error)).nanmean()
    assert rows[0]["metrics"]["dev_ause"] < baseline / 2
    # The matching cost is input channel 0, so the best channel's AUSE cannot exceed `baseline`.
    assert rows[0]["metrics"]["dev_ause_channel"] <= baseline * 1.001
    assert "It beats the best single input channel" in demo_run[1] and "It beats a random order" in demo_run[1]
    assert len(rows) == 24
    assert {row["status"] for row in rows} == {"completed", "pruned"}
    assert isinstance(config["class_weight"], float)


@pytest.mark.extended
def test_terminal_shows_progress_and_no_library_logs(demo_run):
    _, output, terminal_output, rows = demo_run
    assert output.splitlines()[1].split()[:2] == ["1", rows[0]["trial"]]
    assert f"Winner: {rows[0]['dir']}/best.pt" in output
    assert output.endswith("MLflow: headsweep ui\n")
    assert len(set(re.findall(r"\d+%", terminal_output))) > 20
    assert "best dev_ause" in terminal_output
    assert not re.search("INFO|WARNING|pid=", terminal_output + output)


@pytest.mark.extended
def test_row_checkpoint_and_mlflow_run_refer_to_the_same_epoch(demo_run, tmp_path):
    directory, _, _, rows = demo_run
    client, parent, children = assert_mlflow_matches_results(
        f"sqlite:///{str(directory).replace('%', '%25')}/runs/mlflow.db", "confhead-demo", rows, "dev_ause"
    )
    assert parent.data.tags["winner"] == rows[0]["trial"]
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]
    for row in rows:
        run = children[row["trial"]]
        assert (row["run_id"], json.loads(run.data.params["widths"])) == (run.info.run_id, row["params"]["widths"])
        files = Path(client.download_artifacts(row["run_id"], "", str(tmp_path)))
        checkpoint = torch.load(files / "best.pt", weights_only=True)
        assert checkpoint["epoch"] == row["best_epoch"] == run.data.metrics["best_epoch"]
        assert (
            checkpoint["history"][-1]["dev_ause"]
            == row["metrics"]["dev_ause"]
            == min(e["dev_ause"] for e in read_trial_history(row))
        )
        assert sorted(os.listdir(row["dir"])) == ["best.pt", "config.json", "history.json", "status.json", "steps.json"]
        assert sorted(os.listdir(files)) == ["best.pt", "config.json", "history.json", "steps.json"]


@pytest.mark.extended
def test_completed_sweep_skips_training_and_ray_startup(demo_run):
    directory, _, _, rows = demo_run
    program = "import sys, headsweep; print(len(headsweep.run(sys.argv[1])), 'ray._private.node' in sys.modules)"
    completed = subprocess.run(
        [sys.executable, "-c", program, ROOT / "sweeps/confhead-demo.yaml"],
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert (completed.stdout, completed.stderr) == ("24 False\n", "")
    assert read_results(directory / "runs/confhead-demo") == rows


@pytest.mark.extended
def test_winner_yaml_reproduces_the_trial(demo_run):
    directory, _, _, rows = demo_run
    winner = shutil.copy(directory / "runs/confhead-demo/winner.yaml", directory / "again.yaml")
    with open(winner, "a") as file:
        file.write("storage: again\n")
    precision = json.loads(Path(rows[0]["dir"], "config.json").read_text())["identity"]["precision"]
    # A different thread count changes the summation order, which a high learning rate amplifies over the epochs.
    assert_histories_close(
        train_trials(winner, [{}], precision=precision, epochs=1)[0][1].history, read_trial_history(rows[0])[:1], 0.05
    )


@pytest.mark.extended
def test_ui_serves_checkpoint_from_rebuilt_store(demo_run, tmp_path):
    directory, _, _, rows = demo_run
    shutil.copytree(directory / "runs/confhead-demo", tmp_path / "runs/confhead-demo")
    port = find_free_port()
    with start_cli("ui", "--port", port, cwd=tmp_path) as ui:
        try:
            assert f"http://127.0.0.1:{port}/#/experiments/1/runs" in ui.stdout.readline()
            children = assert_mlflow_matches_results(f"http://127.0.0.1:{port}", "confhead-demo", rows, "dev_ause")[2]
            url = f"http://127.0.0.1:{port}/get-artifact?path=best.pt&run_uuid={children[rows[0]['trial']].info.run_id}"
            assert urllib.request.urlopen(url).read() == Path(rows[0]["dir"], "best.pt").read_bytes()
        finally:
            servers = psutil.Process(ui.pid).children(recursive=True)
            ui.terminate()
    assert psutil.wait_procs(servers, 20)[1] == []


PREDICT_SCRIPT = """
import sys, mlflow, numpy, torch
mlflow.set_tracking_uri(sys.argv[1])
model, checkpoint, name = mlflow.pyfunc.load_model(sys.argv[2]), sys.argv[3], sys.argv[4]
shape = [3 if size < 0 else size for size in model.metadata.signature.inputs.inputs[0].shape]
x, w = torch.rand(shape), torch.load(checkpoint).get("model")
from headsweep_trainers import confhead, regressor, uncertainty
expected = {
    "confhead": lambda: confhead.load_head(checkpoint)[0].p_error(x),
    "uncertainty": lambda: uncertainty.load_head(checkpoint)(x),
    "regressor": lambda: torch.stack([
        regressor.load_policy(checkpoint).sample(each, 8, torch.Generator().manual_seed(0)) for each in x
    ]),
    "digits": lambda: (x @ w["0.weight"].T + w["0.bias"]).relu() @ w["3.weight"].T + w["3.bias"],
}[name]()
numpy.testing.assert_allclose(model.predict(x.numpy()), expected.detach(), rtol=1e-5, atol=1e-6)
"""


@pytest.mark.parametrize(
    "name",
    [
        "digits",
        pytest.param("confhead", marks=pytest.mark.extended),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("uncertainty", "regressor")),
    ],
)
def test_each_trainer_sweeps_with_seeds_and_logs_a_loadable_model(tmp_path, name):
    content = make_contract_case(name, tmp_path)[0]
    content["parameters"]["lr"] = {"values": [1e-3, 3e-3]}
    markup = "<img src=x onerror=alert(1)> *é*"
    path = write_sweep(tmp_path, seeds=2, name=markup, description="<script>alert(1)</script>", **content)
    completed = run_cli("run", path)
    assert "\x1b" not in completed.stderr + completed.stdout
    rows, uri = read_results(path), f"sqlite:///{tmp_path}/runs/mlflow.db"
    assert [len(row["replicates"]) for row in rows] == [2, 2]
    _, parent, children = assert_mlflow_matches_results(uri, markup, rows)
    model, metric = parent.data.tags["model_uri"], parent.data.params["sweep.metric"]
    assert children[rows[1]["trial"]].data.metrics[f"mean_best_{metric}"] == rows[1]["metrics"][metric]
    subprocess.run(
        [sys.executable, "-c", PREDICT_SCRIPT, uri, model, f"{rows[0]['dir']}/best.pt", name], check=True, cwd=tmp_path
    )

    page = Path(run_cli("report", path).stdout.strip())
    html, card = page.read_text(), page.with_name("README.md").read_text()
    assert "&lt;img src=x" in html and "<img src=x" not in html and "<script>alert" not in html
    assert "\\<script\\>" in card and "| Epoch | Train loss | Dev loss | Learning rate | Minutes |" in card
    assert {"confhead": "Reliability", "uncertainty": "true variance", "regressor": "true trajectories"}.get(
        name, "Learning curves"
    ) in html


@pytest.mark.extended
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("strace"), reason="The test requires root and strace.")
def test_local_two_worker_sweep_binds_to_loopback_and_leaks_no_process(tmp_path):
    """Run with no existing Ray token, in a private network namespace whose default route is unreachable."""
    path = write_sweep(tmp_path, resources={"workers": 2}, parameters={"epochs": 2, "x": {"values": [0, 1]}})
    network = "ip link set lo up; ip link add v0 type veth peer name v1; ip addr add 192.0.2.2/24 dev v0"
    network += "; ip link set v0 up; ip link set v1 up; ip route add default via 192.0.2.1"
    # With `strace -D`, the shell waits only for the sweep, and not for any processes that outlive it.
    trace = "strace -D -f --seccomp-bpf -qq -e trace=connect,listen -yy -o trace"
    script = f'{network}; {trace} "$@"; sleep 3; cat /proc/[0-9]*/comm >left || true'
    environment = {
        k: v for k, v in os.environ.items() if k not in ("RAY_USAGE_STATS_ENABLED", "MLFLOW_DISABLE_TELEMETRY")
    }
    subprocess.run(
        [*build_namespace_prefix("--net"), "exec", "sh", "-ec", script, "-", HEADSWEEP, "run", path],
        check=True,
        cwd=tmp_path,
        timeout=180,
        env=environment | {"HOME": str(tmp_path)},
    )
    assert set((tmp_path / "left").read_text().split()) - {"strace"} == {"sh"}
    assert (tmp_path / ".ray/auth_token").exists()
    calls = [
        line
        for line in (tmp_path / "trace").read_text().splitlines()
        if re.search(r"listen\(\d+<TCP|sa_family=AF_INET", line)
    ]
    assert len(calls) > 20
    assert [
        line for line in calls if not re.search(r'127\.0\.0\.1("|\]?:\d+\]>,)|"::1"', line.split("sa_family")[-1])
    ] == []
    rows = read_results(path)
    assert_histories_close(
        read_trial_history(rows[0]),
        train_trials(
            path,
            [{"x": 0}],
            "one",
            precision=json.loads(Path(rows[0]["dir"], "config.json").read_text())["identity"]["precision"],
        )[0][1].history,
        1e-2,
    )
