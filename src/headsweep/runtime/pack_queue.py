"""Groups the search's configurations into packs, and splits packs that run out of memory or crash repeatedly."""

import math
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from headsweep.core.outcomes import Deferred, OutOfMemory
from headsweep.core.records import Configuration, Status, Trial
from headsweep.search.pack_conditions import UNCONSTRAINED, PackConditions
from headsweep.search.study import Search
from headsweep.storage.trial_store import DirectoryTrialStore
from headsweep.training.protocol import EpochResult

# After this many crashes with no completed epoch, a pack is split or its only member fails.
MAX_CONSECUTIVE_CRASHES = 3
MAX_IDENTICAL_FAILURES = 5


class CrashHistory(NamedTuple):
    """The worker failures since a pack last completed an epoch."""

    consecutive_count: int = 0
    is_bisecting: bool = False
    """Whether the pack was split from a pack that also crashed with the reference executor."""

    @property
    def needs_reference_executor(self) -> bool:
        return self.consecutive_count == MAX_CONSECUTIVE_CRASHES - 1 and not self.is_bisecting


@dataclass
class ScheduledPack:
    """Configurations that one worker group trains until each has ended or paused."""

    id: int
    members: list[Configuration]
    crashes: CrashHistory = field(default_factory=CrashHistory)

    @property
    def trials(self) -> list[Trial]:
        return [trial for member in self.members for trial in member.unfinished_trials]


class PackQueue:
    def __init__(self, search: Search, trial_store: DirectoryTrialStore) -> None:
        self.search, self.trial_store = search, trial_store
        self.running: dict[int, ScheduledPack] = {}
        self._waiting: deque[tuple[list[Configuration], CrashHistory]] = deque()
        """The lists of configurations that are waiting for a worker group, each with its crash history."""
        self.fallback_level = 0
        """The number of executors, fastest first, that have failed verification or crashed a worker in this run."""
        self._ids = count(1)
        self._failures: list[str] = []

    @property
    def common_failure(self) -> str | None:
        """The failure cause, if no trial has a score and the first configurations all failed with the same error."""
        normalized_causes = {re.sub(r"\d+", "", cause.partition("\n")[0]) for cause in self._failures}
        min_failure_count = min(MAX_IDENTICAL_FAILURES, self.search.total_count)
        has_common_cause = len(self._failures) >= min_failure_count and len(normalized_causes) == 1
        return self._failures[0] if has_common_cause and self.search.best is None else None

    @property
    def waiting_count(self) -> int:
        """An upper bound on the number of configurations that still need a group."""
        return self.search.waiting_count + sum(len(members) for members, _ in self._waiting)

    def has_pending_work(self) -> bool:
        return bool(self._waiting) or self.search.has_pending_work()

    def pop_pack(self, size: int, conditions: PackConditions = UNCONSTRAINED) -> ScheduledPack | None:
        if not self._waiting:
            self._waiting.append((self.search.take_configurations(size, conditions), CrashHistory()))
        members, crashes = self._waiting.popleft()
        if not members:
            return None
        if members[size:]:
            self._waiting.appendleft((members[size:], crashes))
        pack = ScheduledPack(next(self._ids), members[:size], crashes)
        self.running[pack.id] = pack
        return pack

    def record_results(self, pack: ScheduledPack, results: Mapping[str, EpochResult]) -> None:
        """Record a group's `results`. Afterwards `pack.trials` contains only the trials that continue."""
        evicted, is_single_member = [], len(pack.members) == 1
        for member in pack.members:
            for trial in member.unfinished_trials:
                result = results[trial.id]
                if len(result.history) != len(trial.history):
                    self.fallback_level += pack.crashes.needs_reference_executor
                    self.fallback_level = max(self.fallback_level, result.fallback_level)
                    trial.history, pack.crashes = list(result.history), CrashHistory()
                    self.trial_store.changed_ids.add(trial.id)
                if isinstance(result.outcome, Deferred | OutOfMemory) and not is_single_member:
                    evicted += [] if member in evicted else [member]
                elif result.status:
                    self.trial_store.set_status(trial, result.status, result.error)
        if evicted:
            pack.members = [member for member in pack.members if member not in evicted]
            if any(isinstance(result.outcome, Deferred) for result in results.values()):
                self._waiting.appendleft((evicted, CrashHistory()))
            else:
                self._split_members(evicted, CrashHistory())
        self._update_members(pack)

    def handle_worker_failure(self, pack: ScheduledPack, cause: str) -> None:
        """Requeue `pack`, as most worker failures are transient.

        After repeated failures, `pack` is retried with the reference executor, then bisected to find the faulty trial.
        """
        crashes = pack.crashes._replace(consecutive_count=pack.crashes.consecutive_count + 1)
        has_reached_limit = crashes.consecutive_count >= MAX_CONSECUTIVE_CRASHES
        if len(pack.members) == 1 and has_reached_limit:
            error = f"The trial's worker crashed {MAX_CONSECUTIVE_CRASHES} consecutive times.\n\n{cause}"
            for trial in pack.trials:
                self.trial_store.set_status(trial, Status.FAILED, error)
        else:
            members, pack.members = pack.members, []
            if len(members) > 1 and (has_reached_limit or crashes.is_bisecting):
                self._split_members(members, CrashHistory(1, is_bisecting=True))
            else:
                self._waiting.appendleft((members, crashes))
        self._update_members(pack)

    def requeue_pack(self, pack: ScheduledPack, failures: Mapping[str, str]) -> None:
        """Fail the trials in `failures`, which maps a trial ID to its cause, and requeue the rest of `pack`."""
        for trial in pack.trials:
            if trial.id in failures:
                self.trial_store.set_status(trial, Status.FAILED, failures[trial.id])
        if requeued := [member for member in pack.members if member.unfinished_trials]:
            self._waiting.appendleft((requeued, pack.crashes))
        pack.members = [member for member in pack.members if not member.unfinished_trials]
        self._update_members(pack)

    def _split_members(self, members: list[Configuration], crashes: CrashHistory) -> None:
        midpoint = math.ceil(len(members) / 2)
        self._waiting.extendleft((part, crashes) for part in (members[midpoint:], members[:midpoint]) if part)

    def _update_members(self, pack: ScheduledPack) -> None:
        self.search.record_results(pack.members)
        for member in pack.members:
            if not member.open_trials:
                self._failures += [trial.error or "" for trial in member.trials if trial.status == Status.FAILED][:1]
        pack.members = [member for member in pack.members if member.unfinished_trials]
        if not pack.members:
            del self.running[pack.id]
