"""Handles Ray Tune's callbacks: assigns packs to worker groups and passes their results to the search."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray

from headsweep.config.space import SearchSpace
from headsweep.config.tune_space import to_tune_space
from headsweep.core import signals
from headsweep.core.errors import SweepError
from headsweep.core.outcomes import OutOfMemory
from headsweep.runtime import message_queue
from headsweep.runtime.layout import WorkerLayout
from headsweep.runtime.message_queue import EVENT_CHANNEL, EpochProgress, EpochResponse, GroupJoined, WorkerFailure
from headsweep.runtime.pack_queue import PackQueue, ScheduledPack
from headsweep.runtime.tune_adapter import PACK_HANDLE_KEY, PackHandle, run_tuner
from headsweep.runtime.watchdog import Stall
from headsweep.runtime.worker_group import WorkerGroup
from headsweep.runtime.worker_pool import WorkerPool
from headsweep.search.pack_conditions import UNCONSTRAINED, PackConditions
from headsweep.training.protocol import EpochRequest, EpochResult, Heartbeat, WorkerReport

TICK_INTERVAL_SECONDS = 0.05
WARM_UP_PACK_ID = 0
"""The ID of an empty pack, which makes Tune start its first actor concurrently with the worker groups."""


class Dispatcher:
    def __init__(
        self,
        packs: PackQueue,
        pool: WorkerPool,
        space: SearchSpace,
        deadline: float,
        on_joined: Callable[[WorkerReport], str],
        on_progress: Callable[[dict[int, float]], None],
        shared_gpu_layout: WorkerLayout | None,
    ) -> None:
        """`on_joined` maps a group's report to the sweep's precision. `on_progress` is called on each tick."""
        self._packs, self._pool, self._space, self._deadline = packs, pool, space, deadline
        self._on_joined, self._on_progress = on_joined, on_progress
        self._epoch_fractions: dict[int, float] = {}
        """For each pack that Tune is waiting on, the completed fraction of its epoch."""
        self._initial_layout, self._shared_gpu_layout = pool.layout, shared_gpu_layout
        """`_shared_gpu_layout` replaces `_initial_layout` if the first group to join reports `is_launch_bound`."""
        self._is_warmed_up, self._conditions = False, UNCONSTRAINED
        self._last_tick, self._precision = 0.0, pool.run.precision
        self._error: SweepError | None = None
        self._queue = message_queue.start_queue()
        self._events = self._queue.drain_messages.remote(EVENT_CHANNEL)

    def run_sweep(self, callbacks: Sequence[Any]) -> None:
        self._is_warmed_up = bool(callbacks)  # User callbacks must not receive the warm-up pack.
        try:
            self._scale_pool()  # Worker groups start more slowly than Tune, so they are started first.
            run_tuner(self, to_tune_space(self._space), self._pool.run.objective, callbacks, self._pool.cluster.scratch)
        finally:
            if not signals.signal_received.is_set():  # After a signal, Ray may already have shut down.
                for group in self._pool.groups.values():
                    group.launcher.stop_group()
                ray.kill(self._queue)
        self._on_progress({})
        if self._error:
            raise self._error

    def is_finished(self) -> bool:
        return not self._epoch_fractions and (self._is_stopping or not self._packs.has_pending_work())

    def start_pack(self) -> dict[str, Any] | None:
        if not self._is_warmed_up:
            self._is_warmed_up, self._epoch_fractions[WARM_UP_PACK_ID] = True, 0.0
            self._send_response(WARM_UP_PACK_ID, {})
            return self._build_tune_config(ScheduledPack(WARM_UP_PACK_ID, []))
        # With no running trial, Tune would poll only once per second and never call `run_tick`, so block here.
        while (pack := self._assign_pack()) is None and not self._epoch_fractions and not self.is_finished():
            time.sleep(TICK_INTERVAL_SECONDS)
            self.run_tick()
        return self._build_tune_config(pack) if pack else None

    def _build_tune_config(self, pack: ScheduledPack) -> dict[str, Any]:
        members = [self._space.flatten_params(trial.params) for trial in pack.trials]
        config = {name: [values[name] for values in members] for name in self._space.swept}
        handle = PackHandle(pack.id, [trial.id for trial in pack.trials], self._queue, self._pool.run.objective)
        return {"trial": handle.trials} | config | {PACK_HANDLE_KEY: handle}

    def _assign_pack(self) -> ScheduledPack | None:
        group = self._pool.find_group(None)
        conditions = replace(self._conditions, remaining_seconds=self._deadline - time.monotonic())
        try:
            if group and not self._is_stopping and (pack := self._packs.pop_pack(self._pack_size, conditions)):
                group.pack = pack.id
                self._request_epoch(group, pack)
                return pack
        except SweepError as error:
            self._abort_sweep(error)
        return None

    def handle_response(self, pack_id: int, response: EpochResponse) -> bool:
        self._epoch_fractions.pop(pack_id, None)
        pack = self._packs.running.get(pack_id)
        group = self._pool.find_group(pack_id)
        if self._error or pack is None:
            return False
        try:
            if isinstance(response, WorkerFailure):
                print(f"The worker group of pack {pack_id} failed: {response.cause}")
                self._packs.handle_worker_failure(pack, response.cause)
                if group:
                    self._pool.remove_group(group)
            elif isinstance(response, Stall):
                self._packs.requeue_pack(pack, dict.fromkeys(response.hung_trial_ids, response.cause))
            elif group and group.layout is not self._initial_layout and _has_out_of_memory_trial(response):
                self._pool.replace_layout(self._initial_layout, "a trial needs more of the GPU's memory")
                self._packs.requeue_pack(pack, {})
            else:
                self._packs.record_results(pack, response)
            if cause := self._packs.common_failure:
                raise SweepError(f"The first trials all failed with the same error:\n{cause}")
        except SweepError as error:
            self._abort_sweep(error)
        if pack.trials and not self._is_stopping:
            self._request_epoch(group, pack)
            return True
        if group:
            group.pack = None
        return False

    def run_tick(self) -> None:
        if signals.signal_received.is_set():
            raise KeyboardInterrupt
        if time.monotonic() < self._last_tick + TICK_INTERVAL_SECONDS:
            return
        seconds, self._last_tick = time.monotonic() - self._last_tick, time.monotonic()
        exit_causes = {group: group.launcher.poll_failure() for group in self._pool.groups.values()}
        try:
            self._read_events()  # A group that aborts sends its error before it exits.
            for pack, cause in self._pool.remove_failed_groups(exit_causes, seconds, time.monotonic() > self._deadline):
                self._send_response(pack, WorkerFailure(cause) if isinstance(cause, str) else cause)
        except SweepError as error:
            self._abort_sweep(error)
        self._scale_pool()
        self._pool.report_launch_failures()
        self._on_progress(self._epoch_fractions)

    @property
    def _is_stopping(self) -> bool:
        return self._error is not None or time.monotonic() > self._deadline

    @property
    def _pack_size(self) -> int:
        search = self._packs.search
        return self._pool.layout.compute_pack_size(
            search.finished_count + search.paused_count, self._conditions.uses_stacks
        )

    def _request_epoch(self, group: WorkerGroup | None, pack: ScheduledPack) -> None:
        """Request an epoch of `pack`. If `group` is None, it has failed, and its failure response requeues `pack`."""
        self._epoch_fractions[pack.id] = 0.0
        if group:
            group.watchdog.reset_idle_timer()
            level, uses_reference = self._packs.fallback_level, pack.crashes.needs_reference_executor
            request = EpochRequest(pack.id, self._precision, pack.trials, level, uses_reference)
            self._queue.put_message.remote(message_queue.get_request_channel(group.number), request)

    def _send_response(self, pack_id: int, response: EpochResponse) -> None:
        self._queue.put_message.remote(message_queue.get_response_channel(pack_id), response)

    def _read_events(self) -> None:
        if not ray.wait([self._events], timeout=0)[0]:
            return
        events, self._events = ray.get(self._events), self._queue.drain_messages.remote(EVENT_CHANNEL)
        for event in events:
            match event:
                case SweepError():
                    raise event
                case EpochProgress(pack, fraction) if pack in self._epoch_fractions:
                    self._epoch_fractions[pack] = fraction
                case Heartbeat(group) if group in self._pool.groups:
                    self._pool.groups[group].watchdog.record_heartbeat(event)
                case GroupJoined(group, report) if group in self._pool.groups:
                    self._precision = self._on_joined(report)
                    is_input_bound = self._pool.layout.is_input_bound
                    shared_parameters = frozenset(report.pack_key if report.uses_stacks or is_input_bound else ())
                    self._conditions = PackConditions(math.inf, shared_parameters, report.uses_stacks, is_input_bound)
                    self._pool.mark_group_joined(group)
                    if self._shared_gpu_layout and report.is_launch_bound:
                        self._pool.replace_layout(self._shared_gpu_layout, "its small steps can't be captured")
                    self._shared_gpu_layout = None

    def _scale_pool(self) -> None:
        pack_count = 0 if self._is_stopping else math.ceil(self._packs.waiting_count / self._pack_size)
        self._pool.scale_groups(pack_count, self._queue)

    def _abort_sweep(self, error: SweepError) -> None:
        self._error = self._error or error
        for pack in self._epoch_fractions:
            self._send_response(pack, WorkerFailure("The sweep was aborted."))


def _has_out_of_memory_trial(results: Mapping[str, EpochResult]) -> bool:
    return any(isinstance(result.outcome, OutOfMemory) for result in results.values())
