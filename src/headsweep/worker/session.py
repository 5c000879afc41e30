"""One rank of a worker group, which handles each request through a `TrialRunner`."""

from headsweep.devices.hardware import Hardware
from headsweep.devices.process_group import ProcessGroup
from headsweep.storage.locations import open_directory
from headsweep.storage.lock import require_owner
from headsweep.training.protocol import EpochRequest, EpochResult, RunContext
from headsweep.worker.runner import ProgressCallback, TrialRunner
from headsweep.worker.trainer_runner import TrainerRunner


class Worker:
    def __init__(self, run: RunContext, hardware: Hardware) -> None:
        require_owner(open_directory(run.location), run.token)
        self.ranks = ProcessGroup.get_default()
        self._runner: TrialRunner = TrainerRunner(run, hardware, self.ranks)
        self.report = self._runner.report

    def handle_request(
        self, request: EpochRequest, progress: ProgressCallback = lambda _: None
    ) -> dict[str, EpochResult]:
        """Run `request` and return the results by trial id."""
        results = self._runner.load_trials(request.trials, request.precision)
        epoch_counts = {trial.id: len(trial.history) for trial in request.trials if not results[trial.id].outcome}
        # If a stored history differs in length from the driver's, it is reported to the driver before any training.
        if epoch_counts and all(len(results[id].history) == count for id, count in epoch_counts.items()):
            min_count = min(epoch_counts.values())
            ids = [id for id in epoch_counts if epoch_counts[id] == min_count]
            results |= self._runner.train_trials(ids, request, progress)
        return results
