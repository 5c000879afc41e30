"""The interface between the sweep engine and the code that trains trials."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from headsweep.core.records import Trial
from headsweep.training.protocol import EpochRequest, EpochResult, WorkerReport

type ProgressCallback = Callable[[float], None]
"""A callback that receives the completed fraction of an epoch."""


class TrialRunner(ABC):
    """The engine's only interface to a trial. Every rank of a group makes the same calls."""

    report: WorkerReport
    """The device, the precision and the executor that this runner supports."""

    @abstractmethod
    def load_trials(self, trials: Sequence[Trial], precision: str) -> dict[str, EpochResult]:
        """Restore `trials` from their checkpoints and release all others. Return the stored histories by ID."""

    @abstractmethod
    def train_trials(
        self, ids: Sequence[str], request: EpochRequest, progress: ProgressCallback
    ) -> dict[str, EpochResult]:
        """Train the loaded trials in `ids` for one epoch, and save their checkpoints."""
