"""Starts Ray Train's controller directly, which avoids three helper processes and lets the driver stop a hung group."""

from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.util import ObjectRefWrapper

from headsweep.runtime.launcher import CONTROLLER_OPTIONS, Launcher
from headsweep.runtime.ray_compat.train_controller import NoRetryPolicy, PlacedController, PlacementOnlyPolicy

UNUSED_CALLBACKS = (DatasetsCallback, PlacementGroupCleanerCallback)


class DirectLauncher(Launcher):
    def __init__(self, trainer: TorchTrainer) -> None:
        scaling = trainer.scaling_config
        self._placement = ray.util.placement_group([scaling.resources_per_worker] * scaling.num_workers)
        self._actor: Any = ray.remote(**CONTROLLER_OPTIONS)(PlacedController).remote(
            self._placement,
            train_fn_ref=ObjectRefWrapper(trainer._get_train_func()),
            scaling_policy=PlacementOnlyPolicy(scaling),
            failure_policy=NoRetryPolicy(trainer.run_config.failure_config),
            train_run_context=trainer.train_run_context,
            callbacks=[hook for hook in trainer._create_default_callbacks() if not isinstance(hook, UNUSED_CALLBACKS)],
        )
        self._run_ref = self._actor.run.remote()

    def is_placed(self) -> bool:
        return ray.util.placement_group_table(self._placement).get("state") == "CREATED"

    def stop_group(self) -> None:
        super().stop_group()
        ray.util.remove_placement_group(self._placement)
