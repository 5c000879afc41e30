"""Tests of storage and data on a real S3-compatible server, with no shared directory."""

import os
import random
import shutil
import subprocess
import threading
import time
import urllib.request
from collections import Counter
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest

from commands import assert_mlflow_matches_results, find_free_port, read_results, run_cli, start_cli, wait_until
from headsweep import InputError
from headsweep.storage import lock
from headsweep.storage.locations import open_directory
from headsweep.storage.s3 import _get_client
from in_process import train_trials
from samples import write_npz_images, write_sweep


@pytest.fixture
def s3(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    (tmp_path / "weed").mkdir()
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (
        keys | {"AWS_ENDPOINT_URL": "http://127.0.0.1:8333", "AWS_EC2_METADATA_DISABLED": "true"}
    ).items():
        monkeypatch.setenv(name, value)
    _get_client.cache_clear()
    command = "weed server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumeSizeLimitMB=64 -volume.max=40"
    with subprocess.Popen(command.split(), cwd=tmp_path / "weed", stderr=subprocess.DEVNULL) as server:
        client = boto3.client("s3")

        def is_server_ready():
            try:
                return client.list_buckets()["Buckets"] or client.create_bucket(Bucket="bucket")
            except Exception:
                return False

        try:
            wait_until(is_server_ready)
            yield client
        finally:
            server.kill()


@pytest.fixture
def flaky_s3_proxy(s3, monkeypatch):
    """Route S3 through a proxy that delays every request and fails 1 request in 30, before or after forwarding it."""
    rng, fault_counts = random.Random(0), Counter()

    class FaultInjectingProxy(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = rng.choice(["refused", "unanswered", "cut", *[None] * 87])
            fault_counts[fault] += 1
            time.sleep(rng.uniform(0, 0.01))
            if fault == "refused":
                return self.send_error(503)
            with closing(HTTPConnection("127.0.0.1", 8333)) as server:
                server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
                content = (response := server.getresponse()).read()
            self.close_connection = bool(fault)
            if fault != "unanswered":
                self.send_response_only(response.status)
                headers = dict(response.getheaders())
                headers |= {} if self.command == "HEAD" else {"Content-Length": len(content)}
                headers.pop("Transfer-Encoding", None)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if fault else content)

        do_GET = do_PUT = do_HEAD = do_DELETE = forward_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingProxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        _get_client.cache_clear()
        yield
        proxy.shutdown()
    assert min(fault_counts.values()) > 0 and len(fault_counts) == 4


@pytest.mark.timeout(900)
def test_owner_check_passes_during_lease_renewal(flaky_s3_proxy, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    with lock.own(directory := open_directory("s3://bucket/checks")) as owner:
        first = directory.read_json("owner.json")["beat"]
        directory.map_items(lambda _: lock.require_owner(directory, owner.token), range(20_000))
        assert directory.read_json("owner.json")["beat"] > first
        assert set(directory.map_items(directory.read, ["missing"] * 1000)) == {None}


def test_exactly_one_concurrent_run_acquires_the_lock(flaky_s3_proxy):
    def try_acquire_lock(directory, start, end):
        start.wait()
        try:
            with lock.own(directory):
                end.wait()
                return 1
        except InputError:
            end.wait()
            return 0

    for round_index in range(20):  # Even rounds lock a new directory, and odd rounds lock it again after its release.
        directory = open_directory(f"s3://bucket/race-{round_index // 2}")
        start = threading.Barrier(4)
        end = threading.Barrier(4)
        assert sum(directory.map_items(partial(try_acquire_lock, start=start, end=end), [directory] * 4)) == 1


@pytest.mark.timeout(2400)
def test_one_of_two_commands_trains_2000_epochs_without_losing_the_lease(flaky_s3_proxy, tmp_path):
    path = write_sweep(tmp_path, storage="s3://bucket/runs", parameters={"epochs": 2000})
    runs = [start_cli("run", path) for _ in range(2)]
    errors = [run.communicate()[1] for run in runs]
    assert sorted(run.returncode for run in runs) == [0, 2], errors
    assert [(row["status"], row["epochs"]) for row in read_results(path)] == [("completed", 2000)]


def test_sweep_on_s3_is_restored_after_head_node_loss(s3, tmp_path):
    write_npz_images(tmp_path / "images")
    for file in (tmp_path / "images").glob("*/*"):
        s3.upload_file(str(file), "bucket", f"data/{file.parent.name}/{file.name}")
    parameters = {"epochs": 30, "widths": [4], "tau": {"values": [0.08, 0.1]}}
    locations = {"data": "s3://bucket/data", "storage": "s3://bucket/runs"}
    path = write_sweep(tmp_path, trainer="confhead", parameters=parameters, precision="fp32", **locations)
    head = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "head")}
    with start_cli("run", path, env=head) as run:
        run.stderr.readline()
        assert "already being run" in run_cli("run", path, code=2, env=head).stderr
        copies = {file: file.stat().st_mtime_ns for file in tmp_path.glob("head/headsweep/data/*/data/*/*")}
        run.kill()
    assert "--storage s3://bucket/runs" in run_cli("run", path, env=head).stdout
    assert len(copies) == 23
    assert copies == {file: file.stat().st_mtime_ns for file in tmp_path.glob("head/headsweep/data/*/data/*/*")}
    assert (
        "No object exists at s3://bucket/absent"
        in run_cli("run", path, "--set", "data=s3://bucket/absent", code=2).stderr
    )

    shutil.rmtree(tmp_path / "head")
    rows, port = read_results(path), find_free_port()
    local = write_sweep(tmp_path / "local", trainer="confhead", data="../images", parameters=parameters)
    scores = [epoch["dev_ause"] for epoch in train_trials(local, [rows[0]["params"]])[0][1].history]
    assert rows[0]["metrics"]["dev_ause"] == pytest.approx(min(scores), rel=1e-3)
    with start_cli("ui", "--storage", "s3://bucket/runs", "--port", port) as ui:
        try:
            ui.stdout.readline()
            children = assert_mlflow_matches_results(f"http://127.0.0.1:{port}", "sweep", rows)[2]
            url = f"http://127.0.0.1:{port}/get-artifact?path=best.pt&run_uuid={children[rows[0]['trial']].info.run_id}"
            stored = s3.get_object(Bucket="bucket", Key=f"runs/sweep/trials/{rows[0]['trial']}/best.pt")
            assert urllib.request.urlopen(url).read() == stored["Body"].read()
        finally:
            ui.terminate()
