"""The messages between the driver and a worker group, which contain plain values and need no PyTorch import."""

from dataclasses import dataclass, field
from typing import Any

from headsweep.core.outcomes import Outcome
from headsweep.core.records import Epoch, Objective, Status, Trial
from headsweep.source.trainer_source import TrainerSource


@dataclass(frozen=True)
class DryRunInputs:
    """The inputs of the dry run that precedes the first trial."""

    configurations: list[dict[str, Any]] = field(default_factory=list)
    """The configurations to try, in order. If empty, validation is skipped and the reference executor is used."""
    swept: dict[str, list[Any]] = field(default_factory=dict)
    """Sample values of each swept parameter, by name."""
    skipped: tuple[str, ...] = ()
    """The sweep file's `skip_checks`."""


@dataclass(frozen=True)
class RunContext:
    """The settings that are constant throughout a run."""

    source: TrainerSource
    data: dict[str, Any]
    fingerprint: str
    excluded_files: list[str]
    """The paths, relative to the data directory, of the sweep's code and output files. `fingerprint` omits them."""
    sample: list[Any]
    """The driver's result of `sample_split`, which each worker compares with its local split."""
    objective: Objective
    seed: int
    precision: str
    """The numeric precision, which is `auto` until a worker has resolved it."""
    dry_run_inputs: DryRunInputs
    location: str
    token: str
    stall_timeout: float
    git: str | None = None
    code: int = 1
    """The version number of the trainer's source code in this sweep."""
    group: int = 0
    """The index of the worker group that receives this context."""
    has_replicate_orders: bool = True
    """Whether each replicate has its own batch order."""


@dataclass(frozen=True)
class WorkerReport:
    """The message that a worker group sends when it is ready."""

    device: str
    precision: str
    executor: str
    notes: list[str]
    uses_stacks: bool
    """Whether the group trains its trials as stacks, which it does for small models."""
    is_launch_bound: bool
    """Whether kernel launch overhead dominates a step, and neither a stack nor a CUDA graph reduces it."""
    pack_key: frozenset[str] = frozenset()
    """The parameters whose values must be equal for trials to share a pass over the data."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's periodic liveness message. `calls` and `running` are copied from its `call_tracker`."""

    group: int
    rank: int
    host: str
    calls: int
    running: tuple[str, ...]


@dataclass(frozen=True)
class EpochRequest:
    """Requests one epoch for those `trials` with the fewest completed epochs. The worker unloads all other trials."""

    pack: int
    precision: str
    trials: list[Trial]
    fallback_level: int = 0
    """The index in the fallback chain of the first executor that has not failed on any worker of this run."""
    uses_reference: bool = False
    """Whether to use the reference executor for this request only."""


@dataclass(frozen=True)
class EpochResult:
    history: list[Epoch] = field(default_factory=list)
    """The history as currently stored in the sweep directory."""
    outcome: Outcome | None = None
    """The trial's failure or deferral, or None for a healthy trial."""
    fallback_level: int = 0
    """The index of the worker's current executor in the fallback chain."""

    @property
    def status(self) -> Status | None:
        return self.outcome.status if self.outcome else None

    @property
    def error(self) -> str | None:
        return f"{self.outcome.cause}\n\n{self.outcome.traceback}".strip() if self.outcome else None
