"""Verifies that each score comes from the data and the local files that the sweep directory records."""

from headsweep.core.errors import InputError, SweepError
from headsweep.data.splits import list_data_files
from headsweep.source.file_tracking import LocalFileTracker
from headsweep.storage import code_versions
from headsweep.storage.fingerprint import fingerprint, stat_files
from headsweep.storage.sweep_store import SweepFolder
from headsweep.trainer.base import Split, Trainer
from headsweep.training.protocol import RunContext


class ProvenanceVerifier:
    def __init__(self, run: RunContext, trainer: Trainer, split: Split, tracker: LocalFileTracker) -> None:
        self._run, self._tracker, self._path = run, tracker, trainer.data.path
        self._files = list_data_files(trainer, split, run.excluded_files)
        self._stamps: list[object] = []
        self.require_same_data()

    def require_same_data(self) -> None:
        if (current_stamps := stat_files(self._files)) == self._stamps:
            return
        try:
            is_unchanged = fingerprint(self._path, self._files) == self._run.fingerprint
        except InputError:  # A file is missing or truncated.
            is_unchanged = False
        if not is_unchanged:
            stamps = zip(self._files, self._stamps, current_stamps, strict=False)
            path = next((file for file, old, new in stamps if old != new), self._path)
            raise SweepError(
                f"{path} has changed since the sweep started, so no score from it was saved. Restore the file to "
                "resume, or start a new sweep with a different `name`. If it is not data, move it out of `data.path`."
            )
        self._stamps = list(current_stamps)

    def verify_data_and_record_files(self) -> None:
        """Verify the data and record the newly read local files, as required before each commit."""
        self.require_same_data()
        for name, content in self._tracker.collect_new_files().items():
            code_versions.record_extra_file(
                SweepFolder(self._run.location), self._run.code, self._run.source, name, content
            )
