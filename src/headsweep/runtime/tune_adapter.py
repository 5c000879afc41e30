"""The adapter to Ray Tune. One Tune trial is one pack, and one of its steps is one epoch of that pack.

An actor costs over a second and 200 MB, so one actor per trial would limit the pack size by the head's memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from headsweep.core.records import Epoch, Objective
from headsweep.runtime.environment import HEAD_NODE_RESOURCE
from headsweep.runtime.message_queue import EpochResponse, WorkerFailure, get_response_channel

PACK_HANDLE_KEY = "headsweep"
"""The key of the pack handle in a config, and of the epoch response in a result."""


@dataclass(frozen=True)
class PackHandle:
    pack: int
    trials: list[str]
    queue: Any
    objective: Objective

    def __deepcopy__(self, memo: Any) -> "PackHandle":
        return self


class DispatcherProtocol(Protocol):
    def run_tick(self) -> None: ...

    def is_finished(self) -> bool: ...

    def start_pack(self) -> dict[str, Any] | None:
        """Return the next pack's config: for `trial` and each swept parameter, a list of the members' values."""

    def handle_response(self, pack: int, response: EpochResponse) -> bool:
        """Process `response` and return whether `pack` continues training."""


class PackTrainable(tune.Trainable):
    """Waits for a worker group's epoch, without reserving a CPU or importing PyTorch."""

    def step(self) -> dict[str, Any]:
        """Return the pack's best score for the epoch and, under `trials`, each metric's list of per-trial values."""
        handle = self.config[PACK_HANDLE_KEY]
        response = ray.get(handle.queue.get_message.remote(get_response_channel(handle.pack)))
        results = response if isinstance(response, dict) else {}
        last_epochs = {trial_id: result.history[-1] for trial_id, result in results.items() if result.history}
        epochs: list[Epoch] = [last_epochs.get(trial_id, {}) for trial_id in handle.trials]
        best, metric = handle.objective.find_best_epoch(list(filter(None, epochs))), handle.objective.metric
        trials = {name: [epoch.get(name) for epoch in epochs] for name in dict.fromkeys(chain(*epochs))}
        # The response is wrapped in a list, because Tune flattens any dict in a result.
        return {metric: best[metric] if best else math.nan, "trials": trials, PACK_HANDLE_KEY: [response]}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class _StatelessMixin:
    """Disables the pickling that Tune does for `Tuner.restore`. A sweep resumes from its directory instead."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def save(self, checkpoint_path: str) -> None:
        pass


class _PackSearcher(_StatelessMixin, Searcher):
    """Suggests one Tune trial for each pack that the dispatcher starts."""

    def __init__(self, dispatcher: DispatcherProtocol) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def set_search_properties(self, metric: Any, mode: Any, config: Any, **spec: Any) -> bool:
        self._metric, self._mode = metric, mode
        return True

    def suggest(self, trial_id: str) -> Any:
        return self._dispatcher.start_pack() or (Searcher.FINISHED if self._dispatcher.is_finished() else None)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass


class _PackScheduler(_StatelessMixin, FIFOScheduler):
    def __init__(self, dispatcher: DispatcherProtocol) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        pack, response = trial.config[PACK_HANDLE_KEY].pack, result.pop(PACK_HANDLE_KEY).pop()
        return self.CONTINUE if self._dispatcher.handle_response(pack, response) else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._dispatcher.handle_response(trial.config[PACK_HANDLE_KEY].pack, WorkerFailure("The Tune actor crashed."))


class _TickCallback(_StatelessMixin, tune.Callback):
    def __init__(self, dispatcher: DispatcherProtocol) -> None:
        self._dispatcher = dispatcher

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        self._dispatcher.run_tick()


def run_tuner(
    dispatcher: DispatcherProtocol, space: dict[str, Any], objective: Objective, callbacks: Sequence[Any], scratch: str
) -> None:
    tuner = tune.Tuner(
        tune.with_resources(PackTrainable, tune.PlacementGroupFactory([HEAD_NODE_RESOURCE])),
        param_space=space,
        tune_config=tune.TuneConfig(
            metric=objective.metric,
            mode=objective.goal[:3],
            search_alg=_PackSearcher(dispatcher),
            scheduler=_PackScheduler(dispatcher),
            num_samples=-1,
            reuse_actors=True,
            # Only user callbacks write to the trial directory.
            trial_dirname_creator=lambda trial: trial.trial_id if callbacks else "pack",
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=scratch,
            verbose=0,
            callbacks=[_TickCallback(dispatcher), *callbacks],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    # `tag_callbacks` would import MLflow, for Ray's usage statistics.
    with patch("ray.air._internal.usage.tag_callbacks", create=True):
        tuner.fit()
