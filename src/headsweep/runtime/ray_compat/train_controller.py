"""Subclasses of Ray Train's controller and policies. The controller loads them, so they must not import PyTorch."""

from typing import Any

from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import DefaultPlacementGroupHandle


class PlacedController(TrainController):
    """Uses the driver's placement group, because one that the controller created would leak if it were killed."""

    def __init__(self, placement: Any, **settings: Any) -> None:
        class PlacedGroup(WorkerGroup):
            def _create_placement_group(self, *_: Any) -> Any:
                return DefaultPlacementGroupHandle(placement)

        self.worker_group_cls = PlacedGroup
        super().__init__(**settings)


class NoRetryPolicy(FailurePolicy):
    """Disables Ray's retries, which would reuse a removed placement group. The driver replaces a failed group."""

    def make_decision(self, training_failed_error: Any) -> Any:
        return FailureDecision.RAISE


class PlacementOnlyPolicy(FixedScalingPolicy):
    """Makes the placement group the worker group's only resource request.

    Ray's policy also registers a request with a detached actor, where it persists after a sweep is killed.
    """

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass
