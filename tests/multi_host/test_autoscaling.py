"""Tests of scaling from and to zero nodes, on Ray's fake autoscaling cluster with logical GPUs."""

import os
import secrets
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
from hosts import build_namespace_prefix
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray.cluster_utils import AutoscalingCluster

import probe_data
from commands import read_results, run_cli, start_cli, wait_until
from headsweep.runtime.machines import discover_cluster_resources
from headsweep.runtime.ray_compat.autoscaler import read_launch_failures
from samples import ROOT, write_sweep


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "scenario",
    [
        "run_scaling_scenario",
        "run_no_capacity_scenario",
        "run_undetected_autoscaler_scenario",
        "run_delayed_worker_scenario",
        "run_probe_from_zero_nodes_scenario",
        "run_shared_gpu_scenario",
    ],
)
def test_autoscaling_scenario_succeeds(tmp_path, scenario):
    """Run `scenario` in a private PID namespace, because the fake cluster runs `ray stop`."""
    environment = os.environ | {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/multi_host:{os.environ.get('PYTHONPATH', '')}",
    }
    subprocess.run(
        [*build_namespace_prefix("--map-root-user"), sys.executable, __file__, scenario],
        cwd=tmp_path,
        env=environment | {"HOME": str(tmp_path), "HEADSWEEP_LOGICAL_GPUS": "1"},
        check=True,
    )


def start_cluster(module=f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider", v2=False):
    worker = {
        "resources": {"CPU": 16, "GPU": 2, "object_store_memory": 100 << 20},
        "node_config": {},
        "min_workers": 0,
        "max_workers": 2,
    }

    class InlineConfigCluster(AutoscalingCluster):
        # Ray's wheel omits the YAML template that the base method reads.
        def _generate_config(self, head_resources, worker_node_types, **_):
            head = {"resources": head_resources, "node_config": {}, "max_workers": 0}
            provider = {
                "type": "external",
                "module": module,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
            }
            provider |= {
                "disable_launch_config_check": True,
                "head_node_id": FAKE_HEAD_NODE_ID,
            }
            commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
            return {f"{name}_commands": [] for name in commands} | {
                "cluster_name": "fake",
                "provider": provider,
                "auth": {},
                "file_mounts": {},
                "cluster_synced_files": [],
                "available_node_types": worker_node_types | {"ray.head.default": head},
                "head_node_type": "ray.head.default",
                "max_workers": 2,
                "idle_timeout_minutes": 0.05,
            }

    cluster = InlineConfigCluster({"CPU": 0}, {"gpu": worker}, autoscaler_v2=v2)
    cluster.start()
    ray.init("auto")
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address


def run_no_capacity_scenario():
    start_cluster("capacity_limited_provider.CapacityLimitedProvider")
    with start_cli("run", write_sweep(Path("one"))) as run:
        message = next(line for line in run.stderr if "could not start a gpu node" in line)
        assert "no Spot capacity" in message and "Ray retries" in message
        Path.home().joinpath("free").touch()
        assert "could not start" not in run.stderr.read() and run.wait() == 0


def run_probe_from_zero_nodes_scenario():
    start_cluster()
    data = {"path": probe_data.write_images(Path("images")), "backbone": probe_data.save_image_backbone(Path("vit"))}
    data = {key: os.path.abspath(path) for key, path in data.items()}
    path = write_sweep(Path("one"), trainer="probe", data=data, parameters={"epochs": 2, "lr": {"values": [0.1, 0.01]}})
    assert sum(node["Alive"] for node in ray.nodes()) == 1
    assert "worker(s) on GPUs" in run_cli("run", path).stderr
    assert [row["status"] for row in read_results(path)] == ["completed"] * 2


def run_shared_gpu_scenario():
    """Check that worker groups share a GPU when the trainer supports neither stacking nor CUDA graph capture."""
    ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    parameters = {"epochs": 2, "x": {"values": [0, 1, 2, 3]}, "fault_step": 14, "batch_size": 2}
    path = write_sweep(Path("one"), parameters=parameters, start_with=[{"fault": "memory"}])
    errors = run_cli("run", path).stderr
    assert "Changing to 2 group(s) of 1 worker(s), 0.5 GPU each" in errors, errors
    assert "Changing to 1 group(s) of 1 worker(s), 1 GPU each, because a trial needs more" in errors, errors
    assert sorted(row["status"] for row in read_results(path)) == ["completed"] * 4 + ["failed"]


def run_undetected_autoscaler_scenario():
    """Simulate KubeRay, which runs autoscaler v2 in a process that is not visible from the head node."""
    start_cluster(v2=True)
    os.environ["HEADSWEEP_MAX_WORKERS"] = "2"
    with patch("psutil.process_iter", return_value=[]):
        machines = discover_cluster_resources(False, print)
    assert sum(node.count * node.gpus for node in machines.nodes) == 4, machines
    assert read_launch_failures() == []


def run_delayed_worker_scenario():
    """Check that a sweep waits for a worker node when the head node has no CPUs and no autoscaler."""
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    subprocess.run(["ray", "start", "--head", "--num-cpus=0", "--include-dashboard=false"], check=True)
    os.environ["RAY_ADDRESS"] = address = f"{ray.util.get_node_ip_address()}:6379"
    with start_cli("run", write_sweep(Path("one"))) as run:
        assert "Waiting for the first worker" in run.stderr.readline()
        subprocess.run(["ray", "start", f"--address={address}", "--num-cpus=1"], check=True)
        errors = run.stderr.read()
        assert run.wait() == 0, errors


def run_scaling_scenario():
    start_cluster()
    head = ray.get_runtime_context().get_node_id()

    def count_alive_nodes():
        return sum(node["Alive"] for node in ray.nodes())

    def list_placement_groups(state):
        return [group for group in ray.util.placement_group_table().values() if group["state"] == state]

    assert count_alive_nodes() == 1
    parameters = {"epochs": 20, "pause": 0.02, "x": {"values": [0, 1, 2, 3]}}
    paths = [write_sweep(Path(name), resources={"workers": 2}, parameters=parameters) for name in ("one", "two")]
    assert "needs 5 worker(s)" in run_cli("run", paths[0], "--set", "resources.workers=5", code=2).stderr

    # Each sweep requests the whole cluster, so some placement groups are still pending when their sweep ends.
    runs, peak, pending = [start_cli("run", path) for path in paths], 1, 0
    while any(run.poll() is None for run in runs):
        peak, pending = max(peak, count_alive_nodes()), max(pending, len(list_placement_groups("PENDING")))
        subprocess.run(["sleep", "1"])
    for run, path in zip(runs, paths, strict=True):
        errors = run.communicate()[1]
        assert run.returncode == 0, errors
        assert "2 group(s) of 2 worker(s), 1 GPU each" in errors
        assert [row["status"] for row in read_results(path)] == ["completed"] * 4
    assert (peak, pending > 0) == (3, True)
    actors = [(actor["ActorClassName"], actor["Address"]["NodeID"]) for actor in ray._private.state.actors().values()]
    control_actor_nodes = [
        node for name, node in actors if name in ("PackTrainable", "EpochQueue", "PlacedController") and node
    ]
    assert len(control_actor_nodes) >= 6
    # An actor that never started has the nil node ID, which consists of "f" digits.
    assert set(control_actor_nodes) - {"f" * len(head)} == {head}
    wait_until(
        lambda: (
            not list_placement_groups("PENDING") and not list_placement_groups("CREATED") and count_alive_nodes() == 1
        )
    )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    os._exit(0)
