"""The layout of `<storage>/<name>`. docs/sweep-folder.md lists each file and its single writer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headsweep.core.errors import InputError
from headsweep.core.files import cache_folder
from headsweep.core.hashing import digest
from headsweep.core.records import Configuration, Objective, Status, Trial, group_by_configuration
from headsweep.storage.backend import Directory, LocalFolder
from headsweep.storage.json_lists import read_list, write_list
from headsweep.storage.locations import open_directory
from headsweep.storage.manifest import FORMAT_VERSION, REPLICATED_KEYS, Manifest, WinnerRecord
from headsweep.storage.migrations import load_manifest, load_winner_record

FINDINGS = "findings.json"
HISTORY_COPY = "history-copy.json"
TRIAL_RECORD_FIELDS = ("id", "configuration", "replicate", "number", "params", "created")
"""The fields of a Trial that are stored in its config.json."""


class SweepFolder:
    def __init__(self, location: str) -> None:
        self.files = open_directory(location)
        self.location = self.files.location
        self.storage, _, self.name = self.location.rpartition("/")

    def get_trial_directory(self, trial_id: str) -> Directory:
        return self.files / "trials" / trial_id

    def get_log_path(self) -> Path:
        if isinstance(self.files, LocalFolder):
            return Path(self.location, "engine.log")
        return cache_folder("logs") / f"{self.name}-{digest(self.location)}.log"

    def read_manifest(self) -> Manifest | None:
        content = self.files.read_json("sweep.json")
        if not _has_sweep_identity(content):
            # Each config.json repeats the identity, so a data mismatch is detected even if the manifest is corrupt.
            names = (self.files / "trials").list_names()
            configs = (self.get_trial_directory(name).read_json("config.json") for name in names)
            valid_configs = filter(_has_sweep_identity, configs)
            config: dict[str, Any] = max(valid_configs, key=lambda config: config["number"], default={})
            content = {key: config[key] for key in REPLICATED_KEYS if key in config}
        if content and content["format"] > FORMAT_VERSION:
            raise InputError(f"{self.location} was written by a newer headsweep. Upgrade to open it.")
        return load_manifest(content) if content else None

    def require_manifest(self) -> Manifest:
        manifest = self.read_manifest()
        if manifest is None:
            raise InputError(f"There is no sweep at {self.location} yet. Start it with `headsweep run`.")
        return manifest

    def require_no_unrelated_files(self) -> None:
        """Raise InputError if the directory has files but no manifest or owner.json. Call before the first write."""
        existing_names = [name for name in self.files.list_names() if not name.startswith(".")]
        if existing_names and self.read_manifest() is None and "token" not in str(self.files.read_json("owner.json")):
            raise InputError(
                f"{self.location} is not a sweep directory, and contains files such as {existing_names[0]}. "
                "Set a different `name` or `storage`."
            )

    def write_manifest(self, manifest: Manifest) -> None:
        self.files.write_json("sweep.json", manifest.model_dump())

    def read_winner_record(self) -> WinnerRecord | None:
        return load_winner_record(content) if (content := self.files.read_json("winner.json")) else None

    def read_experiment_name(self) -> str:
        return self.require_manifest().sweep.experiment or self.name

    def read_objective(self) -> Objective:
        return self.require_manifest().objective

    def read_trials(self, ids: Iterable[str] | None = None, defaults: dict[str, Any] | None = None) -> list[Trial]:
        """Read the trials with the given `ids`, or all trials if `ids` is None.

        A code edit may add or remove parameters, so each trial's `params` get the keys of `defaults`, which falls back
        to the defaults stored in sweep.json.
        """
        ids = (self.files / "trials").list_names() if ids is None else ids
        trials = [trial for trial in self.files.map_items(self._read_trial, ids) if trial]
        if defaults := defaults or (self.files.read_json("sweep.json") or {}).get("defaults"):
            for trial in trials:
                trial.params = {name: trial.params.get(name, value) for name, value in defaults.items()}
        return trials

    def read_configurations(self, defaults: dict[str, Any] | None = None) -> list[Configuration]:
        return group_by_configuration(self.read_trials(defaults=defaults))

    @staticmethod
    def compute_state_hash(trials: Iterable[Trial]) -> str:
        """Return a hash that changes whenever the epoch count or the status of one of `trials` changes."""
        return digest(sorted((trial.id, len(trial.history), trial.status) for trial in trials))

    def create_trial(self, trial: Trial, details: dict[str, Any]) -> None:
        record = _to_record(trial)
        config = {"format": FORMAT_VERSION, **record} | details | record
        self.get_trial_directory(trial.id).write_json("config.json", config)

    def set_status(self, trial: Trial, resumable: bool = False) -> None:
        """Write the status of `trial`. Remove `last.pt` and the history copy unless the trial can be resumed."""
        directory = self.get_trial_directory(trial.id)
        status = {"status": trial.status, "epochs": len(trial.history), "error": trial.error}
        directory.write_json("status.json", status | {"copy": _to_record(trial) | {"history": trial.history}})
        resumable |= trial.status in (Status.FAILED, Status.PAUSED)
        for name in directory.list_names():
            if name.endswith(".partial") or (name in ("last.pt", HISTORY_COPY) and not resumable):
                directory.remove(name)

    def repair_trial(self, trial: Trial, details: dict[str, Any]) -> None:
        """Rewrite the corrupt files of `trial`."""
        if self.get_trial_directory(trial.id).read_json("config.json") is None:
            self.create_trial(trial, details)
        write_list(self.get_trial_directory(trial.id), "history.json", trial.history)
        trial.is_corrupt = False

    def reopen_trial(self, trial: Trial) -> None:
        self.get_trial_directory(trial.id).remove("status.json")
        trial.status, trial.error = Status.UNFINISHED, None

    def restart_trial(self, trial: Trial) -> None:
        """Delete the epochs of `trial`, so that it is trained again."""
        for name in ("last.pt", "status.json", "history.json", "steps.json"):
            self.get_trial_directory(trial.id).remove(name)
        trial.status, trial.error, trial.history = Status.UNFINISHED, None, []

    def discard_trial(self, trial: Trial) -> None:
        """Delete the record of `trial`, which never finished an epoch."""
        for name in ("status.json", "config.json"):
            self.get_trial_directory(trial.id).remove(name)

    def read_run_ids(self) -> dict[str, str]:
        """Return the MLflow run id for each trial id, and for the sweep itself under "sweep"."""
        return (self.files.read_json("mlflow.json") or {}).get("runs", {})

    def _read_trial(self, trial_id: str) -> Trial | None:
        directory = self.get_trial_directory(trial_id)
        # status.json is written after history.json, so reading it first ensures that the history is at least as new.
        status, config = directory.read_json("status.json"), directory.read_json("config.json")
        copy = (status or {}).get("copy", {})
        if not (record := config or copy):
            return None
        history = read_list(directory, "history.json")
        trial = Trial(*(record[key] for key in TRIAL_RECORD_FIELDS))
        trial.history = max(history, copy.get("history", []), key=len)
        trial.is_corrupt = config is None or trial.history is not history
        if status and len(trial.history) >= status["epochs"]:
            trial.status, trial.error = Status(status["status"]), status["error"]
        return trial


def _to_record(trial: Trial) -> dict[str, Any]:
    return {key: getattr(trial, key) for key in TRIAL_RECORD_FIELDS}


def _has_sweep_identity(content: Any) -> bool:
    return isinstance(content, dict) and {"format", "identity"} <= set(content)
