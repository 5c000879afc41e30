"""A sweep's winner: its checkpoint, the code and data that trained it, its test score and its signature."""

from functools import cached_property
from typing import Any

import torch

from headsweep.config.yaml_io import dump_yaml
from headsweep.core.errors import InputError, SweepError
from headsweep.data import loading
from headsweep.data.custom_loader import open_loader
from headsweep.data.splits import compute_data_fingerprint
from headsweep.devices.hardware import Hardware
from headsweep.inference.model_package import describe_package
from headsweep.reporting.leaderboard import Row, require_winner, to_test_metric_name
from headsweep.state.clone import find_shared_generators, get_methods
from headsweep.storage import code_versions
from headsweep.storage.locations import open_directory
from headsweep.storage.sweep_store import SweepFolder
from headsweep.trainer.base import Checkpoint, Split, Trainer, is_overridden
from headsweep.trainer.plots import Picture
from headsweep.training import scoring
from headsweep.training.checkpoints import read_checkpoint


class Winner:
    def __init__(self, sweep_directory: SweepFolder, rows: list[Row]) -> None:
        self._sweep_directory, self.manifest = sweep_directory, sweep_directory.require_manifest()
        self.row = require_winner(sweep_directory, rows)
        (self._trial,) = sweep_directory.read_trials([self.row["dir"].rpartition("/")[2]])
        self.code_version = version = code_versions.get_code_version(self._trial.history[self.row["best_epoch"] - 1])
        self._source = code_versions.load_stored_source(sweep_directory, self.manifest, version)
        self.secret_files = self._source.secret_files
        self._code_directory_name = code_versions.get_directory_name(version)
        self._fold_count = self.manifest.identity.folds
        self.has_latest_split = version == len(self.manifest.code) and not self._trial.replicate % self._fold_count
        """Whether the winner was trained by the latest code version and on fold 0, which `create_plan` loads."""

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return read_checkpoint(f"{self.row['dir']}/best.pt")

    def load_trainer_class(self) -> type[Trainer]:
        """Return the winner's trainer class, or the base class if it cannot be loaded."""
        try:
            return loading.load_class(self._source)
        except SweepError:
            return Trainer

    def open_data(self, fold: int | None = None) -> tuple[Trainer, Split]:
        """Load the trainer and the split for `fold`, which defaults to the winner's fold."""
        trainer_class = loading.load_class(self._source)
        fold = self._trial.replicate % self._fold_count if fold is None else fold
        stored = self.manifest.identity.data
        inherited = {key: value for key, value in trainer_class.Data.inherited.items() if key not in stored}
        return loading.open_data(trainer_class, inherited | self.manifest.sweep.data, fold=fold)

    def require_same_data(self, trainer: Trainer, split: Split) -> None:
        header = self.checkpoint["headsweep"]
        if compute_data_fingerprint(trainer, split, header.get("own_files", [])) != header["fingerprint"]:
            raise InputError(f"{trainer.data.path} has changed since the sweep. Restore it or start a new sweep.")

    def evaluate_test_split(self, trainer: Trainer, split: Split) -> None:
        """Compute the test scores once. The leaderboard later reads them from the trial directory."""
        if "test" not in self.row and (scores := compute_test_scores(self.checkpoint, trainer, split)):
            self.row["test"] = scores
            record = {"epoch": self.row["best_epoch"], "metrics": scores}
            open_directory(self.row["dir"]).write_json("test.json", record)

    def create_pictures(self, trainer: Trainer, split: Split) -> list[Picture]:
        if not is_overridden(trainer, "pictures"):
            return []
        model, params = _restore_model(self.checkpoint, trainer)
        device = torch.device("cpu")
        loader = open_loader(trainer, split.dev, Hardware(device, 1), find_shared_generators(trainer))
        raw_batch = loader.sample_examples(params, training=False).create_batch()
        batch = scoring.prepare_dev_batch(trainer, raw_batch, 0, [params], device)
        return get_methods(trainer).pictures(model, batch, params)

    def write_model_metadata(self, trainer: Trainer, split: Split) -> None:
        """Write winner.json, which MlflowMirror reads to log the winner as an MLflow model."""
        try:
            record = describe_package(self.checkpoint, self._source, trainer, split.dev)
        except Exception:
            self._sweep_directory.files.remove("winner.json")  # An existing file describes an earlier winner.
            raise
        record.trial, record.epoch, record.code = self._trial.id, self.row["best_epoch"], self._code_directory_name
        self._sweep_directory.files.write_json("winner.json", record.model_dump())

    def render_sweep_file(self) -> str:
        sweep, identity, source = self.manifest.sweep, self.manifest.identity, self._source
        content = {
            "name": f"{self._sweep_directory.name[:40]}-{self.row['trial']}",
            "trainer": f"{self._code_directory_name}/{source.name}" if source.files else source.name,
            "data": sweep.data or None,
            "metric": {"name": identity.metric},
            "parameters": {name: {"value": v} if isinstance(v, dict) else v for name, v in self._get_params().items()},
            **identity.model_dump(include={"seed", "seeds", "precision"}),
            "resources": {"workers": sweep.resources["workers"]},
            **sweep.model_dump(include={"skip_checks"}, exclude_defaults=True),
        }
        return "# The winner's settings. `headsweep run` on this file trains it again.\n" + dump_yaml(content)

    def _get_params(self) -> dict[str, Any]:
        """Return the parameters as defined by the code version that trained the winner."""
        try:
            return self.checkpoint["headsweep"]["params"]
        except InputError:
            return self.row["params"]


def compute_test_scores(checkpoint: Checkpoint, trainer: Trainer, split: Split) -> dict[str, float | None]:
    if split.test is None:
        return {}
    model, params = _restore_model(checkpoint, trainer)
    rows = scoring.score_dataset(trainer, model, params, split.test, lambda _: None)
    scores = scoring.replace_non_finite_scores(get_methods(trainer).summarise(rows, params))
    return {to_test_metric_name(name): value for name, value in scores.items()}


def _restore_model(checkpoint: Checkpoint, trainer: Trainer) -> tuple[torch.nn.Module, Any]:
    params = trainer.Params(**checkpoint["headsweep"]["params"])
    return get_methods(trainer).restore(checkpoint, params).eval(), params
