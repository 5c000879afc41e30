"""Executors that run trials concurrently. All trials share one batch, and no host generator is seeded.

If a trial mutates the batch or uses a host generator, its epoch is retried from its last checkpoint with the
reference executor.
"""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from headsweep.core.outcomes import FallbackRequest
from headsweep.state.tensors import collect_tensors, get_tensor_versions, map_tensors
from headsweep.training.context import WorkerContext
from headsweep.training.executor import Executor, SeedFunction, TrialFunction, Trials, request_retry_on_failure
from headsweep.training.trial import TrialState


class ConcurrentExecutor(Executor):
    def run_trials(
        self, work: TrialFunction, trials: Trials, batch: Any, seed: SeedFunction, training: bool = True
    ) -> None:
        trials, tensors = [trial for trial in trials if not trial.failure], collect_tensors(batch)
        rng_state, batch_versions = self._context.generators.get_states(), get_tensor_versions(tensors)

        def run_trial(trial: TrialState) -> None:
            with trial.capture_errors():
                work(trial)

        self._dispatch_trials(run_trial, trials, seed)
        reason = "it changes its batch in place" if get_tensor_versions(tensors) != batch_versions else None
        reason = "it draws random numbers" if self._context.generators.get_states() != rng_state else reason
        for trial in trials:
            if reason:
                trial.failure = FallbackRequest(reason)
            request_retry_on_failure(trial)

    def copy_batch(self, batch: Any) -> Any:
        return map_tensors(lambda tensor: tensor.detach() if tensor.requires_grad else tensor, batch, copy.deepcopy)

    def _dispatch_trials(self, work: TrialFunction, trials: Trials, seed: SeedFunction) -> None:
        raise NotImplementedError


class ThreadedExecutor(ConcurrentExecutor):
    """Runs trials in threads, which is faster than intra-op parallelism. Operators release the GIL."""

    name = "trials side by side on cores"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._get_memory_bytes = cache(lambda trial: trial.memory_bytes)

    def _dispatch_trials(self, work: TrialFunction, trials: Trials, seed: SeedFunction) -> None:
        core_count = self._context.hardware.threads
        if min(len(trials), core_count) < 2:
            for trial in trials:
                work(trial)
        else:
            thread_count = max(1, core_count // len(trials))
            pool = _get_thread_pool(core_count // thread_count, thread_count)
            # The largest trials start first, so that all threads finish at about the same time.
            list(pool.map(work, sorted(trials, key=self._get_memory_bytes, reverse=True)))


@cache
def _get_thread_pool(size: int, thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, initializer=_set_thread_count, initargs=(thread_count,))


def _set_thread_count(count: int) -> None:
    torch.get_num_threads()  # The first call in a thread resets its thread count to that of the process.
    torch.set_num_threads(count)
