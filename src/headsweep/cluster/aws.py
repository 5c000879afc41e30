"""Creates a cluster's AWS resources: a security group, a bucket, and one role each for the head and the workers."""

import ipaddress
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from headsweep.core.errors import InputError, SweepError

IMAGE_NAME_PATTERN = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)*"
EC2_SERVICE = "ec2.amazonaws.com"
SPOT_ROLE = "AWSServiceRoleForEC2Spot"
OWNER_TAG = {"Key": "made-by", "Value": "headsweep"}
POLICY_NAME = "headsweep"
PLACEHOLDER_GROUP_ID = "sg-00000000000000000"

type Statement = dict[str, Any]


@dataclass(frozen=True)
class AwsResources:
    region: str
    group: str
    image: str
    bucket: str
    head_role: str
    worker_role: str


def prepare_account(
    name: str,
    region: str | None,
    ssh_from: str,
    bucket: str | None,
    image: str | None,
    dry_run: bool,
    log: Callable[[str], None],
) -> AwsResources:
    """Create the AWS resources, reusing existing resources. With `dry_run`, only read the account."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,29}", name):
        raise InputError(f"--name: expected up to 30 lower-case letters, digits and hyphens, got {name!r}.")
    try:
        network = ipaddress.IPv4Network(ssh_from, strict=False)
    except ValueError:
        raise InputError(f"--ssh-from: expected an IPv4 address or network, got {ssh_from!r}.") from None
    try:
        session = boto3.Session(region_name=region)
        if not session.region_name:
            raise InputError("No AWS region is configured. Pass --region, for example --region us-west-2.")
        account = _AwsAccount(session, name, dry_run, log)
        image = image or account.find_newest_image()
        bucket = account.ensure_bucket(bucket or f"{name}-{account.account_id}-{session.region_name}")
        group = account.ensure_security_group(network)
        worker_role = account.ensure_role("worker", account.build_storage_statements(bucket))
        head_statements = account.build_storage_statements(bucket) + account.build_launch_statements(group, worker_role)
        head_role = account.ensure_role("head", head_statements)
        account.ensure_spot_role()
    except (BotoCoreError, ClientError) as error:
        raise SweepError(f"AWS: {str(error).rstrip('.')}. Fix the error and rerun the command to resume.") from None
    return AwsResources(session.region_name, group, image, bucket, head_role, worker_role)


def _build_allow_statement(actions: list[str], resources: list[str], equals: dict[str, str] | None = None) -> Statement:
    condition = {"Condition": {"StringEquals": equals}} if equals else {}
    return {"Effect": "Allow", "Action": actions, "Resource": resources} | condition


class _AwsAccount:
    def __init__(self, session: Any, name: str, dry_run: bool, log: Callable[[str], None]) -> None:
        self._name, self._region, self._dry_run, self._log = name, session.region_name, dry_run, log
        self._ec2, self._iam, self._s3 = (session.client(service) for service in ("ec2", "iam", "s3"))
        caller = session.client("sts").get_caller_identity()
        self.account_id, self._arn = caller["Account"], f"arn:{caller['Arn'].split(':')[1]}"

    def _should_configure(self, description: str) -> bool:
        self._log(f"{'Would configure' if self._dry_run else 'Configuring'} {description}")
        return not self._dry_run

    def find_newest_image(self) -> str:
        filters = [{"Name": "name", "Values": [IMAGE_NAME_PATTERN]}, {"Name": "architecture", "Values": ["x86_64"]}]
        if not (images := self._ec2.describe_images(Owners=["amazon"], Filters=filters)["Images"]):
            raise SweepError(f"{self._region} has no image named {IMAGE_NAME_PATTERN}. Specify one with --image.")
        return max(images, key=lambda image: image["CreationDate"])["ImageId"]

    def ensure_bucket(self, name: str) -> str:
        """Create the bucket `name` if it is missing. New buckets are private and encrypted by default."""
        if not _get_if_exists(self._s3.head_bucket, Bucket=name) and self._should_configure(f"the bucket {name}."):
            location_options = {"CreateBucketConfiguration": {"LocationConstraint": self._region}}
            self._s3.create_bucket(Bucket=name, **(location_options if self._region != "us-east-1" else {}))
        return name

    def ensure_security_group(self, network: ipaddress.IPv4Network) -> str:
        """Create or update the security group in the default VPC. Ray's default would open SSH to the internet."""
        name = f"{self._name}-nodes"
        filters = [{"Name": "group-name", "Values": [name]}]
        existing = self._ec2.describe_security_groups(Filters=filters)["SecurityGroups"]
        if existing and OWNER_TAG not in existing[0].get("Tags", ()):
            raise InputError(f"The security group {name} was not created by headsweep. Use a different --name.")
        rules = existing[0]["IpPermissions"] if existing else []
        if any(ip_range["CidrIp"] == str(network) for rule in rules for ip_range in rule["IpRanges"]):
            return existing[0]["GroupId"]
        if not self._should_configure(f"the security group {name} to allow internal traffic, and SSH from {network}."):
            return existing[0]["GroupId"] if existing else PLACEHOLDER_GROUP_ID
        tags = [{"ResourceType": "security-group", "Tags": [OWNER_TAG]}]
        create_options = {"Description": "headsweep", "TagSpecifications": tags}
        group = (existing or [self._ec2.create_security_group(GroupName=name, **create_options)])[0]["GroupId"]
        ssh_rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": str(network)}]}
        member_rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
        new_rules = [ssh_rule] if rules else [ssh_rule, member_rule]
        self._ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=new_rules)
        return group

    def build_storage_statements(self, bucket: str) -> list[Statement]:
        """Build the S3 statements. Buckets from earlier calls are retained, because a cluster may be using them."""
        role_name = self._get_role_name("worker")
        existing_policy = _get_if_exists(self._iam.get_role_policy, RoleName=role_name, PolicyName=POLICY_NAME)
        buckets = {f"{self._arn}:s3:::{bucket}"}
        for statement in existing_policy["PolicyDocument"]["Statement"] if existing_policy else ():
            buckets.update(statement["Resource"] if statement["Action"] == ["s3:ListBucket"] else ())
        object_arns = [f"{bucket_arn}/*" for bucket_arn in sorted(buckets)]
        return [
            _build_allow_statement(["s3:ListBucket"], sorted(buckets)),
            _build_allow_statement(["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], object_arns),
        ]

    def _get_role_name(self, kind: str) -> str:
        return f"{self._name}-{self._region}-{kind}"

    def build_launch_statements(self, group: str, worker_role: str) -> list[Statement]:
        """Build the statements that allow the calls of Ray's node provider, on this cluster's instances only."""
        arn_prefix = f"{self._arn}:ec2:{self._region}:{self.account_id}"
        instance_arns = [f"{arn_prefix}:instance/*"]
        role_arns = [f"{self._arn}:iam::{self.account_id}:role/{worker_role}"]
        request_tag = {"aws:RequestTag/ray-cluster-name": self._name}
        resource_tag = {"aws:ResourceTag/ray-cluster-name": self._name}
        resource_arns = [f"{arn_prefix}:{kind}/*" for kind in ("subnet", "key-pair", "volume", "network-interface")]
        resource_arns += [f"{arn_prefix}:spot-instances-request/*", f"{arn_prefix}:security-group/{group}"]
        return [
            _build_allow_statement(["ec2:DescribeInstances"], ["*"]),
            _build_allow_statement(["ec2:RunInstances"], instance_arns, request_tag),
            _build_allow_statement(["ec2:RunInstances"], [*resource_arns, f"{self._arn}:ec2:{self._region}::image/*"]),
            _build_allow_statement(["ec2:CreateTags"], instance_arns, {"ec2:CreateAction": "RunInstances"}),
            _build_allow_statement(["ec2:CreateTags", "ec2:TerminateInstances"], instance_arns, resource_tag),
            _build_allow_statement(["iam:PassRole"], role_arns, {"iam:PassedToService": EC2_SERVICE}),
        ]

    def ensure_role(self, kind: str, statements: list[Statement]) -> str:
        """Create or update the role, and an instance profile of the same name."""
        name, policy = self._get_role_name(kind), {"Version": "2012-10-17", "Statement": statements}
        existing = _get_if_exists(self._iam.get_role, RoleName=name)
        if existing and OWNER_TAG not in existing["Role"].get("Tags", ()):
            raise InputError(f"The role {name} was not created by headsweep. Use a different --name.")
        message_suffix = f", with this policy:\n{json.dumps(policy, indent=1)}" if self._dry_run else "."
        if not self._should_configure(f"the role {name}{message_suffix}"):
            return name
        if not existing:
            trust_statement = {"Effect": "Allow", "Principal": {"Service": EC2_SERVICE}, "Action": "sts:AssumeRole"}
            trust_policy = json.dumps({"Version": "2012-10-17", "Statement": [trust_statement]})
            self._iam.create_role(RoleName=name, AssumeRolePolicyDocument=trust_policy, Tags=[OWNER_TAG])
        self._iam.put_role_policy(RoleName=name, PolicyName=POLICY_NAME, PolicyDocument=json.dumps(policy))
        profile = _get_if_exists(self._iam.get_instance_profile, InstanceProfileName=name)
        if not (profile or self._iam.create_instance_profile(InstanceProfileName=name))["InstanceProfile"]["Roles"]:
            self._iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
        return name

    def ensure_spot_role(self) -> None:
        """Create the spot service-linked role, which a new account lacks and the head is not permitted to create."""
        existing = _get_if_exists(self._iam.get_role, RoleName=SPOT_ROLE)
        if not existing and self._should_configure(f"the service-linked role {SPOT_ROLE}."):
            with suppress(self._iam.exceptions.EntityAlreadyExistsException):
                self._iam.create_service_linked_role(AWSServiceName="spot.amazonaws.com")


def _get_if_exists(call: Any, **arguments: str) -> Any:
    try:
        return call(**arguments)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
            raise
        return None
