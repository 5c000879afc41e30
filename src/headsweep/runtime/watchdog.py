"""Detects that a worker group has stopped making progress, and identifies the cause."""

from dataclasses import dataclass

from headsweep.training.protocol import Heartbeat

FIRST_WAIT_MESSAGE_SECONDS = 60
# After the time budget expires, a worker group is stopped if it makes no progress for this many seconds.
BUDGET_GRACE_SECONDS = 30
MIN_STARTUP_TIMEOUT_SECONDS = 90  # The timeout includes the imports that precede the first heartbeat.
MAX_TICK_SECONDS = 2.0  # A longer tick means that this process was suspended, and probably its workers too.
MAX_MISSED_HEARTBEATS = 5


def compute_heartbeat_interval(timeout: float) -> float:
    return min(1.0, timeout / (2 * MAX_MISSED_HEARTBEATS))


@dataclass(frozen=True)
class Stall:
    """The response for a pack whose group was stopped. Only the trials in `hung_trial_ids` are marked as failed."""

    hung_trial_ids: tuple[str, ...]
    cause: str


class Watchdog:
    """Detects stalls of one worker group. Its clock is the sum of the driver's tick durations."""

    def __init__(self, timeout: float, worker_count: int) -> None:
        self._worker_count = worker_count
        self.placement_time: float | None = None
        """The clock time at which Ray allocated the group's resources."""
        self._timeout, self._now, self._last_progress_time = timeout, 0.0, 0.0
        self._heartbeats: dict[int, tuple[float, Heartbeat]] = {}
        self._next_message_delay = self._first_message_delay = min(FIRST_WAIT_MESSAGE_SECONDS, timeout / 2)

    def record_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.rank not in self._heartbeats or heartbeat.calls != self._heartbeats[heartbeat.rank][1].calls:
            self.reset_idle_timer()
        self._heartbeats[heartbeat.rank] = self._now, heartbeat

    def record_placement(self) -> None:
        self.placement_time = self._now

    def reset_idle_timer(self) -> None:
        self._last_progress_time, self._next_message_delay = self._now, self._first_message_delay

    def advance_clock(self, seconds: float) -> None:
        self._now += min(seconds, MAX_TICK_SECONDS)

    @property
    def idle_seconds(self) -> float:
        """The number of seconds with no progress on any rank."""
        return self._now - self._last_progress_time

    def poll_wait_message(self) -> str | None:
        """Return a message that names what the group is waiting for, each time that the idle time has doubled."""
        if self.idle_seconds < self._next_message_delay:
            return None
        self._next_message_delay *= 2
        return f"Waiting for {self._describe_wait_target()}: no progress for {self.idle_seconds:.0f} s."

    def detect_failure(self, has_work: bool, past_budget: bool) -> Stall | str | None:
        """Return a Stall for hung trials or an expired time budget, a message for another timeout, or else None.

        Data loading at startup has no timeout while heartbeats arrive.
        """
        startup_timeout = max(self._timeout, MIN_STARTUP_TIMEOUT_SECONDS)
        is_starting = len(self._heartbeats) < self._worker_count
        if is_starting and self.placement_time is not None and self._now - self.placement_time >= startup_timeout:
            return f"A worker did not start within {startup_timeout:g} s. Increase stall_timeout to wait longer."
        heartbeat_age = max((self._now - received_at for received_at, _ in self._heartbeats.values()), default=0)
        hung_trial_ids = self._find_hung_trials()
        if heartbeat_age >= self._timeout or (self.idle_seconds >= self._timeout and (has_work or hung_trial_ids)):
            cause = f"no progress for {self._timeout:g} s (stall_timeout)."
            if hung_trial_ids:
                return Stall(hung_trial_ids, f"The trial made {cause}")
            return f"Waiting for {self._describe_wait_target()}, the group made {cause}"
        return Stall((), "") if has_work and past_budget and self.idle_seconds >= BUDGET_GRACE_SECONDS else None

    def _find_unresponsive_ranks(self) -> list[int]:
        timeout = MAX_MISSED_HEARTBEATS * compute_heartbeat_interval(self._timeout)
        return [rank for rank, (received_at, _) in self._heartbeats.items() if self._now - received_at > timeout]

    def _find_hung_trials(self) -> tuple[str, ...]:
        """Return the IDs of hung trials, or none if a worker is unresponsive, since its last heartbeat is stale."""
        trial_ids = {trial_id for _, heartbeat in self._heartbeats.values() for trial_id in heartbeat.running}
        return () if self._find_unresponsive_ranks() else tuple(sorted(trial_ids))

    def _describe_wait_target(self) -> str:
        if len(self._heartbeats) < self._worker_count:
            return "Ray to allocate a worker group" if self.placement_time is None else "the workers to start"
        if unresponsive_ranks := self._find_unresponsive_ranks():
            return f"the unresponsive worker on {self._heartbeats[unresponsive_ranks[0]][1].host}"
        hung_trial_ids = self._find_hung_trials()
        return f"the trial {', '.join(hung_trial_ids)}" if hung_trial_ids else "the data, the storage or another worker"
