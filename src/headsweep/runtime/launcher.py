"""Runs a worker group through Ray Train's public API. `ray_compat/train_launcher.py` has a faster subclass."""

from typing import Any

import ray

from headsweep.runtime.environment import CONTROLLER_SETTINGS, HEAD_NODE_RESOURCE

CONTROLLER_OPTIONS = {"num_cpus": 0, "resources": HEAD_NODE_RESOURCE, "runtime_env": {"env_vars": CONTROLLER_SETTINGS}}


class _FitActor:
    """Owns the controller that `fit` starts, so killing this actor stops the group."""

    def fit_trainer(self, trainer: Any) -> None:
        self._result = trainer.fit()

    def get_result(self) -> Any:
        return self._result


class Launcher:
    def __init__(self, trainer: Any) -> None:
        self._actor = ray.remote(**CONTROLLER_OPTIONS)(_FitActor).remote()
        self._run_ref = self._actor.fit_trainer.remote(trainer)

    def is_placed(self) -> bool:
        """Return whether the group is known to have its resources. `fit` does not report placement."""
        return False

    def poll_failure(self) -> str | None:
        """Return the group's failure cause, or None while it is running. A group never exits normally."""
        if not ray.wait([self._run_ref], timeout=0)[0]:
            return None
        try:
            ray.get(self._run_ref)
            return str(ray.get(self._actor.get_result.remote()).error)
        except ray.exceptions.RayError as error:
            return str(error)

    def stop_group(self) -> None:
        """Release the group's resources, whether it is running, pending or hung."""
        ray.kill(self._actor)
