"""The search's record of its trials, stored in the sweep directory."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from headsweep.core.errors import InputError
from headsweep.core.hashing import digest
from headsweep.core.records import Configuration, Status, Trial
from headsweep.storage.sweep_store import SweepFolder

type Values = dict[str, Any]


class DirectoryTrialStore:
    def __init__(
        self,
        sweep_directory: SweepFolder,
        seeds: int,
        existing_configurations: Sequence[Configuration],
        details: Callable[[Values], Values],
    ) -> None:
        """The callback `details` returns the remaining fields of a new trial's `config.json`."""
        self._sweep_directory = sweep_directory
        self._seeds = seeds
        self._get_details = details
        self._salt = sweep_directory.require_manifest().salt
        self._existing_ids = {digest(existing.params): existing.id for existing in existing_configurations}
        """The id of each existing configuration by parameter hash. Ids persist when a code edit adds a parameter."""
        self.changed_ids: set[str] = set()
        """The ids of the trials whose changes have not been sent to the MLflow mirror."""

    def get_trial_id(self, params: Values, replicate: int = 0) -> str:
        return (None if replicate else self._existing_ids.get(digest(params))) or digest(self._salt, params, replicate)

    def is_valid_params(self, params: Values) -> bool:
        try:
            self._get_details(params)
        except InputError:
            return False
        return True

    def create_replicates(self, configuration: Configuration, params: Values, number: int) -> None:
        for replicate in sorted(set(range(self._seeds)) - {trial.replicate for trial in configuration.trials}):
            trial_id = self.get_trial_id(params, replicate)
            trial = Trial(trial_id, self.get_trial_id(params), replicate, number, params, time.time())
            self._sweep_directory.create_trial(trial, self._get_details(params))
            configuration.trials.append(trial)
            self.changed_ids.add(trial.id)

    def set_status(self, trial: Trial, status: Status, error: str | None = None, resumable: bool = False) -> None:
        trial.status, trial.error = status, error
        if status == Status.UNFINISHED:
            self._sweep_directory.reopen_trial(trial)
        else:
            self._sweep_directory.set_status(trial, resumable)
        self.changed_ids.add(trial.id)

    def retry_configuration(self, configuration: Configuration) -> bool:
        """Reopen the failed and pruned trials of `configuration`. If no trial has failed, return False instead."""
        if all(trial.status != Status.FAILED for trial in configuration.trials):
            return False
        for trial in configuration.trials:
            if trial.status in (Status.FAILED, Status.PRUNED):
                self.set_status(trial, Status.UNFINISHED)
        return True
