"""The outcome types of an epoch that ends without a score."""

from dataclasses import dataclass

from headsweep.core.records import Status


@dataclass(frozen=True)
class Outcome:
    cause: str = ""
    traceback: str = ""
    status = Status.UNFINISHED
    """The trial's status if this outcome is final."""

    @property
    def summary(self) -> str:
        return self.cause.partition("\n")[0]


class Failed(Outcome):
    status = Status.FAILED


class Diverged(Outcome):
    status = Status.DIVERGED


class OutOfMemory(Outcome):
    """The trial is retried in a smaller pack, and fails only if its pack size was already 1."""

    status = Status.FAILED


class Deferred(Outcome):
    """The worker excluded the trial from this pack, so the trial is scheduled in a later pack."""


class FallbackRequest(Outcome):
    """A fast executor could not verify its result, so the epoch is retried with the reference executor."""


@dataclass(frozen=True, kw_only=True)
class RepackRequest(Outcome):
    """The pack's trials differ in the `parameters` that `loader` reads, so they are retried in separate packs."""

    parameters: tuple[str, ...]
