"""A node provider that raises AWS's capacity error until a file named `free` exists in the home directory."""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class CapacityLimitedProvider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        if not Path.home().joinpath("free").exists():
            raise NodeLaunchException("InsufficientInstanceCapacity", "There is no Spot capacity available.", None)
        return super().create_node_with_resources_and_labels(*arguments)
