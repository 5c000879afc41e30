"""Tests of cluster.yaml against Ray's schema and against a mock AWS server on 127.0.0.1."""

import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import product
from pathlib import Path

import boto3
import pytest
import requests
import yaml
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer
from ray.autoscaler import sdk
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.aws.utils import resource_cache
from ray.autoscaler._private.util import prepare_config, validate_config

from commands import find_free_port, run_cli
from headsweep import SweepError
from headsweep.storage import lock, s3
from headsweep.storage.locations import open_directory
from headsweep.storage.staging import stage_data
from samples import ROOT, write_sweep

pytestmark = pytest.mark.extended

AWS, ON_PREMISES = (yaml.safe_load((ROOT / name).read_text()) for name in ("cluster.yaml", "cluster-own.yaml"))


@pytest.mark.parametrize("config", [AWS, ON_PREMISES], ids=["aws", "own"])
def test_config_passes_ray_schema_and_installs_no_nightly(config):
    prepared = prepare_config(config)
    validate_config(prepared)
    assert prepared["head_setup_commands"] == prepared["worker_setup_commands"] == AWS["setup_commands"]


def test_cluster_files_share_setup_and_start_commands():
    shared_keys = list(AWS)[list(AWS).index("auth_mode") :]
    assert [AWS[key] for key in shared_keys] == [ON_PREMISES[key] for key in shared_keys]


@pytest.fixture
def mock_aws_endpoint(tmp_path, monkeypatch):
    """Yield the URL of a mock AWS endpoint with an empty account."""
    server = ThreadedMotoServer("127.0.0.1", port := find_free_port(), verbose=False)
    settings = {"AWS_ENDPOINT_URL": (url := f"http://127.0.0.1:{port}"), "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-2"}
    for name, value in (settings | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    monkeypatch.chdir(tmp_path)
    server.start()
    yield url
    set_iam_enforcement(url, False)
    requests.post(f"{url}/moto-api/reset")
    server.stop()


def set_iam_enforcement(url, enabled):
    requests.post(f"{url}/moto-api/reset-auth", data=b"0" if enabled else b"1e9")


def run_cluster_init(*options, **kwargs):
    image = boto3.client("ec2").describe_images()["Images"][0]["ImageId"]
    return run_cli("cluster", "init", "aws", "--ssh-from", "203.0.113.1", "--image", image, *options, **kwargs)


def assume_role(role, monkeypatch):
    arn = boto3.client("iam").get_role(RoleName=role)["Role"]["Arn"]
    credentials = boto3.client("sts").assume_role(RoleArn=arn, RoleSessionName="node")["Credentials"]
    for name, key in {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey"}.items():
        monkeypatch.setenv(f"AWS_{name}", credentials[key])
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    resource_cache.cache_clear()


def test_dry_run_creates_no_resources_and_init_is_idempotent(mock_aws_endpoint, tmp_path):
    def count_resources():
        groups, buckets = boto3.client("ec2").describe_security_groups(), boto3.client("s3").list_buckets()
        return len(groups["SecurityGroups"]), len(buckets["Buckets"]), len(boto3.client("iam").list_roles()["Roles"])

    initial_counts, stdout = count_resources(), run_cluster_init("--dry-run").stdout
    assert stdout.count("Would configure") == 5 and "iam:PassRole" in stdout
    assert count_resources() == initial_counts and not list(tmp_path.glob("*.yaml"))
    run_cluster_init()
    assert count_resources() == (initial_counts[0] + 1, 1, 3)
    assert "my-cluster.yaml exists" in run_cluster_init(code=2).stderr
    run_cluster_init("--out", "again.yaml")
    assert count_resources() == (initial_counts[0] + 1, 1, 3)
    run_cluster_init("--out", "elsewhere.yaml", "--ssh-from", "203.0.113.2", "--bucket", "second")
    assert count_resources() == (initial_counts[0] + 1, 2, 3)
    # The cluster in my-cluster.yaml must keep its permissions after the second bucket is added.
    role_policy = boto3.client("iam").get_role_policy(RoleName="headsweep-us-east-2-head", PolicyName="headsweep")
    assert all(
        is_action_allowed(role_policy["PolicyDocument"], "s3:PutObject", f"arn:aws:s3:::{bucket}/a")
        for bucket in ("second", "headsweep-123456789012-us-east-2")
    )
    boto3.client("iam").create_role(RoleName="theirs-us-east-2-worker", AssumeRolePolicyDocument="{}")
    assert "not created by headsweep" in run_cluster_init("--name", "theirs", "--out", "theirs.yaml", code=2).stderr
    assert "ray up" in run_cli("submit", write_sweep(tmp_path, storage=None), "--cluster", "again.yaml", code=1).stderr


def is_action_allowed(policy, action, resource, **context):
    return any(
        action in statement["Action"]
        and any(fnmatchcase(resource, pattern) for pattern in statement["Resource"])
        and statement.get("Condition", {}).get("StringEquals", {}).items() <= context.items()
        for statement in policy["Statement"]
    )


def test_head_role_launches_and_terminates_worker_through_ray_provider(mock_aws_endpoint, tmp_path, monkeypatch):
    run_cluster_init("--name", "lab")
    text, iam = (tmp_path / "my-cluster.yaml").read_text(), boto3.client("iam")
    assert "EDIT" not in text and "YOUR" not in text
    config = sdk.bootstrap_config(yaml.safe_load(text), no_config_cache=True)
    worker, head = (config["available_node_types"][name] for name in ("gpu_worker", "head"))
    assert (worker["resources"]["GPU"], worker["min_workers"], head["resources"]["CPU"]) == (4, 0, 0)
    group = boto3.resource("ec2").SecurityGroup(head["node_config"]["SecurityGroupIds"][0])
    rules = [
        (rule.get("FromPort"), ip_range["CidrIp"]) for rule in group.ip_permissions for ip_range in rule["IpRanges"]
    ]
    assert rules == [(22, "203.0.113.1/32")]

    role = {"RoleName": head["node_config"]["IamInstanceProfile"]["Name"], "PolicyName": "headsweep"}
    policy = iam.get_role_policy(**role)["PolicyDocument"]
    # For EC2, moto enforces only a policy's actions. `is_action_allowed` checks its resources and conditions below.
    actions = [{"Effect": "Allow", "Action": statement["Action"], "Resource": "*"} for statement in policy["Statement"]]
    iam.put_role_policy(**role, PolicyDocument=json.dumps(policy | {"Statement": actions}))
    assume_role(role["RoleName"], monkeypatch)
    set_iam_enforcement(mock_aws_endpoint, True)
    provider, calls = AWSNodeProvider(config["provider"], config["cluster_name"]), {}
    for resource in (provider.ec2, provider.ec2_fail_fast):
        resource.meta.client.meta.events.register(
            "provide-client-params", lambda params, model, **_: calls.update({model.name: params})
        )
    provider.create_node(worker["node_config"], {"ray-node-type": "worker"}, 1)
    (node,) = provider.non_terminated_nodes({})
    provider.set_node_tags(node, {"ray-node-status": "up-to-date"})
    assert provider.internal_ip(node)
    provider.terminate_nodes([node])
    assert provider.non_terminated_nodes({}) == []
    with pytest.raises(ClientError):
        provider.ec2.meta.client.delete_security_group(GroupId=group.id)
    del calls["DeleteSecurityGroup"]

    assert set(calls) == {"RunInstances", "DescribeInstances", "CreateTags", "TerminateInstances"}
    launch, arn_prefix = calls["RunInstances"], "arn:aws:ec2:us-east-2:123456789012"
    (tag_specification,) = launch["TagSpecifications"]
    tags = {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in tag_specification["Tags"]}
    resource_suffixes = [
        f"subnet/{launch['SubnetId']}",
        f"key-pair/{launch['KeyName']}",
        "volume/*",
        "network-interface/*",
    ]
    resource_suffixes += ["spot-instances-request/*", *(f"security-group/{id}" for id in launch["SecurityGroupIds"])]
    assert all(is_action_allowed(policy, "ec2:RunInstances", f"{arn_prefix}:{suffix}") for suffix in resource_suffixes)
    assert is_action_allowed(policy, "ec2:RunInstances", f"arn:aws:ec2:us-east-2::image/{launch['ImageId']}")
    assert is_action_allowed(policy, "ec2:RunInstances", f"{arn_prefix}:instance/*", **tags)
    assert is_action_allowed(
        policy,
        "ec2:CreateTags",
        f"{arn_prefix}:{tag_specification['ResourceType']}/*",
        **{"ec2:CreateAction": "RunInstances"},
    )
    for name, allowed in ((launch["IamInstanceProfile"]["Name"], True), (role["RoleName"], False)):
        arn, service = f"arn:aws:iam::123456789012:role/{name}", {"iam:PassedToService": "ec2.amazonaws.com"}
        assert is_action_allowed(policy, "iam:PassRole", arn, **service) == allowed
    for action, cluster in product(("ec2:CreateTags", "ec2:TerminateInstances"), ("lab", "other")):
        tag = {"aws:ResourceTag/ray-cluster-name": cluster}
        assert is_action_allowed(policy, action, f"{arn_prefix}:instance/{node}", **tag) == (cluster == "lab")


def test_worker_role_can_access_only_its_bucket(mock_aws_endpoint, monkeypatch):
    run_cluster_init("--bucket", "ours")
    boto3.client("s3").create_bucket(Bucket="theirs", CreateBucketConfiguration={"LocationConstraint": "us-east-2"})
    assume_role("headsweep-us-east-2-worker", monkeypatch)
    s3._get_client.cache_clear()
    set_iam_enforcement(mock_aws_endpoint, True)
    with lock.own(allowed_directory := open_directory("s3://ours/runs/a b")) as owner:
        (allowed_directory / "trials").write("best.pt", b"weights")
        assert (allowed_directory.list_names(), (allowed_directory / "trials").read("best.pt")) == (
            ["owner.json", "trials"],
            b"weights",
        )
        (allowed_directory / "trials").remove("best.pt")
        assert (allowed_directory / "trials").read("best.pt") is None
        owner.fence_group(1)
        lock.require_owner(allowed_directory, owner.token, 2)
        with pytest.raises(lock.WorkerFencedError):
            lock.require_owner(allowed_directory, owner.token, 1)
    forbidden_directory = open_directory("s3://theirs/runs")
    for operation in (
        forbidden_directory.list_names,
        partial(forbidden_directory.read, "a"),
        partial(forbidden_directory.write, "a", b""),
    ):
        with pytest.raises(SweepError, match=r"AccessDenied|Forbidden"):
            operation()
    with pytest.raises(ClientError):
        boto3.client("ec2").describe_instances()
    s3._get_client.cache_clear()


def test_public_data_needs_no_credentials(mock_aws_endpoint, monkeypatch):
    client = boto3.client("s3")
    client.create_bucket(Bucket="open", CreateBucketConfiguration={"LocationConstraint": "us-east-2"})
    for key in ("data/g/a.npz", "data-raw/b.npz"):
        client.put_object(Bucket="open", Key=key, Body=key.encode(), ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3._get_client.cache_clear()
    assert Path(stage_data("s3://open/data-raw/b.npz")).read_text() == "data-raw/b.npz"
    assert [path.name for path in Path(stage_data("s3://open/data")).parent.rglob("*.npz")] == ["a.npz"]
    s3._get_client.cache_clear()


def test_installed_package_writes_buildable_source_tree(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    run_cli("cluster", "init", "own", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    (source,) = yaml.safe_load((tmp_path / "my-cluster.yaml").read_text())["file_mounts"].values()
    assert source == str(tmp_path / "my-cluster-source")
    subprocess.run([*build[:-1], tmp_path / "again"], cwd=source, check=True, capture_output=True)
    original_wheel, rebuilt_wheel = (
        zipfile.ZipFile(next(directory.glob("*.whl"))) for directory in (tmp_path, tmp_path / "again")
    )
    assert {name for name in original_wheel.namelist() if "LICENSE" not in name} == set(rebuilt_wheel.namelist())


def test_submit_rejects_ephemeral_storage_and_oversized_files(tmp_path):
    unreachable_address = ["--address", "http://127.0.0.1:1"]
    assert "which Ray deletes" in run_cli("submit", write_sweep(tmp_path), *unreachable_address, code=2).stderr
    with open(tmp_path / "big.npz", "wb") as file:
        file.truncate(101 << 20)
    assert (
        "big.npz exceeds"
        in run_cli("submit", write_sweep(tmp_path, storage=None, data="big.npz"), *unreachable_address, code=2).stderr
    )


def test_address_flag_overrides_ray_address_variable(tmp_path):
    requested_ports = []

    class FailingDashboardHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_ports.append(self.server.server_port)
            self.send_error(500)

    with ExitStack() as stack:
        servers = [stack.enter_context(HTTPServer(("127.0.0.1", 0), FailingDashboardHandler)) for _ in range(2)]
        for server in servers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
        flag_address, environment_address = (f"http://127.0.0.1:{server.server_port}" for server in servers)
        environment = os.environ | {"RAY_ADDRESS": environment_address, "RAY_AUTH_TOKEN": "any", "HOME": str(tmp_path)}
        assert "Traceback" not in run_cli("stop", "job", "--address", flag_address, code=1, env=environment).stderr
        assert "headsweep submit --address" in run_cli("run", write_sweep(tmp_path), code=2, env=environment).stderr
    assert set(requested_ports) == {servers[0].server_port}
