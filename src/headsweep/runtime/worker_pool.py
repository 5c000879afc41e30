"""Starts and stops the worker groups of a run, and detects those that fail or stall."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from operator import attrgetter
from typing import Any

from headsweep.core.errors import SweepError
from headsweep.runtime.layout import WorkerLayout
from headsweep.runtime.ray_compat.autoscaler import read_launch_failures
from headsweep.runtime.ray_connection import RayConnection
from headsweep.runtime.watchdog import Stall
from headsweep.runtime.worker_group import WorkerGroup
from headsweep.training.protocol import RunContext

MAX_STARTUP_FAILURES = 3  # The sweep aborts after this many consecutive startup failures per worker group.
LAUNCH_REPORT_INTERVAL_SECONDS = 5


class WorkerPool:
    def __init__(
        self,
        layout: WorkerLayout,
        run: RunContext,
        cluster: RayConnection,
        fence: Callable[[int], None],
        log: Callable[[str], None],
    ) -> None:
        """`fence` revokes the write access of a group, by its number."""
        self.layout, self.run, self.cluster, self._fence, self._log = layout, run, cluster, fence, log
        self.groups: dict[int, WorkerGroup] = {}
        self._group_numbers = count(1)
        self._startup_failure_count, self._last_launch_poll = 0, 0.0
        self._launch_failures: set[str] = set()

    def find_group(self, pack: int | None) -> WorkerGroup | None:
        """Return the group that trains `pack`, or an idle group if `pack` is None."""
        groups = (group for group in self.groups.values() if pack is not None or group.layout is self.layout)
        return next((group for group in groups if group.joined and group.pack == pack), None)

    def replace_layout(self, layout: WorkerLayout, reason: str) -> None:
        """Start new groups with `layout`. A group of the previous layout is stopped once it is idle."""
        if layout is not self.layout:
            self.layout = layout
            self._log(f"Changing to {layout}, because {reason}.")

    def mark_group_joined(self, number: int) -> None:
        self.groups[number].joined, self._startup_failure_count = True, 0

    def scale_groups(self, pack_count: int, queue: Any) -> None:
        """Request groups for `pack_count` more packs at once, and stop the groups that have no remaining work."""
        for group in list(self.groups.values()):
            if group.pack is None and group.layout is not self.layout:
                self.remove_group(group)
        idle_groups = sorted((group for group in self.groups.values() if group.pack is None), key=attrgetter("joined"))
        required_count = min(self.layout.groups - (len(self.groups) - len(idle_groups)), pack_count)
        for group in idle_groups[: max(0, len(idle_groups) - required_count)]:
            self.remove_group(group)
        # A configuration that crashes the dry run must not block the others. After one round of startup failures the
        # `configurations` are reversed, and after two rounds the dry run is skipped.
        configurations = self.run.dry_run_inputs.configurations
        failed_rounds = self._startup_failure_count // self.layout.groups
        configurations_by_round = [configurations, configurations[::-1], []]
        dry_run_inputs = replace(self.run.dry_run_inputs, configurations=configurations_by_round[min(failed_rounds, 2)])
        for _ in range(required_count - len(idle_groups)):
            run = replace(self.run, group=next(self._group_numbers), dry_run_inputs=dry_run_inputs)
            self.groups[run.group] = WorkerGroup(self.layout, run, self.cluster, queue)

    def remove_group(self, group: WorkerGroup) -> None:
        self.groups.pop(group.number).launcher.stop_group()
        if group.pack is not None:
            self._fence(group.number)

    def remove_failed_groups(
        self, exit_causes: dict[WorkerGroup, str | None], seconds: float, is_past_budget: bool
    ) -> Iterator[tuple[int, Stall | str]]:
        """Remove the groups that have exited, or stalled in the last `seconds`. Yield their packs and causes."""
        for group in list(self.groups.values()):
            if not (cause := exit_causes.get(group) or self._poll_watchdog(group, seconds, is_past_budget)):
                continue
            self.remove_group(group)
            if isinstance(cause, Stall) and group.joined:
                for trial in cause.hung_trial_ids:
                    self._log(f"The trial {trial} has failed. {cause.cause}")
            if group.pack is not None:
                yield group.pack, cause
            self._startup_failure_count += not group.joined
            if self._startup_failure_count >= MAX_STARTUP_FAILURES * self.layout.groups:
                raise SweepError(f"{self._startup_failure_count} consecutive worker groups failed to start:\n{cause}")

    def report_launch_failures(self) -> None:
        """Log each new reason why the cluster cannot add the nodes that a group is waiting for."""
        is_due = not self.cluster.local and time.monotonic() > self._last_launch_poll + LAUNCH_REPORT_INTERVAL_SECONDS
        if is_due and any(group.watchdog.placement_time is None for group in self.groups.values()):
            self._last_launch_poll = time.monotonic()
            for failure in set(read_launch_failures()) - self._launch_failures:
                self._launch_failures.add(failure)
                self._log(failure)

    def _poll_watchdog(self, group: WorkerGroup, seconds: float, is_past_budget: bool) -> Stall | str | None:
        group.watchdog.advance_clock(seconds)
        if group.watchdog.placement_time is None and group.launcher.is_placed():
            group.watchdog.record_placement()
        has_work, is_pool_idle = group.pack is not None, all(other.pack is None for other in self.groups.values())
        # A group that waits for a node while others train is not reported as idle.
        if (has_work or (is_pool_idle and not group.joined)) and (message := group.watchdog.poll_wait_message()):
            self._log(message)
        return group.watchdog.detect_failure(has_work, is_past_budget)
