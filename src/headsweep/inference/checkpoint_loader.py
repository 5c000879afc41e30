"""Loads a checkpoint with the code that trained it, and verifies it before it is used."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from torch import Tensor

from headsweep.config.sweep_file import EXAMPLE, resolve_location
from headsweep.core.errors import InputError
from headsweep.data import loading
from headsweep.data.default_loader import read_batch
from headsweep.data.splits import compute_data_fingerprint
from headsweep.inference import verification
from headsweep.inference.code_selection import SelectedCode, select_code
from headsweep.inference.comparison import are_values_equal
from headsweep.inference.predictor import Predictor, PredictorSpec
from headsweep.source import trainer_source
from headsweep.state.tensors import collect_tensors
from headsweep.storage.sweep_store import SweepFolder
from headsweep.trainer import kept
from headsweep.trainer.base import Checkpoint, Split, Trainer, is_overridden
from headsweep.training.checkpoints import read_checkpoint


class LoadedCheckpoint:
    def __init__(
        self, path: str | os.PathLike[str], reference: str | type | None, sweep: SweepFolder | None = None
    ) -> None:
        """Load `path`. `reference` must name a user's trainer, because a checkpoint must not select code to run.

        `sweep` is given if the user named the checkpoint through its sweep file.
        """
        self.checkpoint, self._path = read_checkpoint(path), path
        self._header = self.checkpoint.get("headsweep", {})
        self._sweep = sweep or _find_sweep(path)
        self._code, self.trainer, self.params = self._load_trainer(reference, is_trusted=sweep is not None)
        has_installed_predictor = self._code.is_installed and is_overridden(self.trainer, "predictor")
        self.needs_verification = bool(self._header) and not has_installed_predictor
        self._opened_data: dict[str | None, tuple[Trainer, Split] | None] = {}
        self._training_settings = self.trainer.data.model_dump(by_alias=True)

    @contextmanager
    def open_trainer(self, data: str | None, changes: Mapping[str, Any]) -> Iterator[Trainer]:
        """Yield a trainer with the checkpoint's data settings, updated with `changes`, and its `self.keep` values.

        `data` is the data path, and defaults to the path of the training data.
        """
        settings = dict(self._training_settings)
        if data:
            settings["path"] = data if data == EXAMPLE else resolve_location(data, Path.cwd())
        settings |= {key.removeprefix("data."): value for key, value in changes.items()}
        if changes and self._header:  # A predictor may read the data settings from the header.
            self._header["data"] = settings
        with loading.open_trainer(type(self.trainer), settings, fold=self._header.get("fold", 0)) as trainer:
            kept.restore_kept_values(trainer, self.checkpoint)
            yield trainer

    def is_training_data(self, trainer: Trainer, split: Split) -> bool:
        fingerprint = compute_data_fingerprint(trainer, split, self._header.get("own_files", []))
        return self._header.get("fingerprint") == fingerprint

    def verify_score(self, data: str | None = None) -> None:
        """Raise InputError unless the loaded code reproduces the score. `data` may be the training data's new path."""
        if not self.needs_verification or self._verified_spec:
            return
        if opened := self._open_training_data(data):
            manifest = self._sweep.read_manifest() if self._sweep else None
            if not (manifest and "checkpoint" in manifest.sweep.skip_checks and self._code.is_original):
                verification.verify_score(self.checkpoint, opened[0], opened[1].dev)
        elif "code_hash" in self._header and not (self._code.is_original or self._code.is_installed):
            raise InputError(
                f"{self._path} was trained by different code, and its training data is not at "
                f"{self._training_settings['path']}, so the score cannot be verified. Restore the data, or name the "
                f"stored code: --trainer SWEEP_DIRECTORY/trainer/{self._header['trainer']}"
            )

    def require_same_model(self, trainer: Trainer, split: Split) -> None:
        """Raise InputError if the model or the input shapes of `trainer` differ from those in training."""
        if not (opened := self._open_training_data(None)):
            return
        if not are_values_equal(*(verification.restore_tensors(self.checkpoint, x) for x in (opened[0], trainer))):
            raise InputError("`model` uses a value that `split` computes from the data. Store it with `self.keep`.")
        if not (is_overridden(trainer, "loader") or trainer.free_axes):
            expected, actual = ([x.shape for x in collect_tensors(read_batch(y.dev, [0]))] for y in (opened[1], split))
            if expected != actual:
                raise InputError(
                    f"A batch has the shapes {actual}, but the training data has the shapes {expected}. "
                    "If an axis may have any size, list it in the trainer's `free_axes`."
                )

    def create_predictor(self, data: str | None = None) -> Predictor:
        """Return a predictor. If the training data is missing, it is verified on the labelled dataset at `data`."""
        cls = type(self.trainer)
        if not self.needs_verification or self._verified_spec:
            return Predictor(cls, self.checkpoint, self._verified_spec or PredictorSpec())
        self.verify_score(data)
        if opened := self._open_training_data(data) or self._open_labelled_data(data):
            return verification.create_verified_predictor(self.checkpoint, opened[0], opened[1].dev)[0]
        if not is_overridden(self.trainer, "predictor") and _may_contain_averaged_weights(self.checkpoint):
            raise InputError(
                f"{self._path} contains several sets of weights, and its training data is not at "
                f"{self._training_settings['path']} to identify the scored one. Restore the data, or add `predictor`."
            )
        return Predictor(cls, self.checkpoint, PredictorSpec())

    def create_example(self, data: str | None) -> tuple[Predictor, dict[str, Tensor]]:
        """Return the predictor and its inputs for a dev batch."""
        self.verify_score(data)
        with self.open_trainer(data, {}) as trainer:
            dev = loading.open_split(trainer).dev
        return verification.create_verified_predictor(self.checkpoint, trainer, dev)

    @cached_property
    def _verified_spec(self) -> PredictorSpec | None:
        """The PredictorSpec in winner.json if it is verified and describes this checkpoint, or else None."""
        record = self._sweep.read_winner_record() if self._sweep else None
        if not (record and record.is_verified and self._code.is_original) or self._header.get("refit"):
            return None
        if (record.trial, record.epoch) != (self._header.get("trial"), self.checkpoint.get("epoch")):
            return None
        spec = PredictorSpec.from_json(record.predictor)
        if spec.self_test:
            Predictor(type(self.trainer), self.checkpoint, spec)
        return spec if spec.self_test or not self._open_training_data(None) else None

    def _open_training_data(self, data: str | None) -> tuple[Trainer, Split] | None:
        candidates = (self._open_labelled_data(path) for path in dict.fromkeys([self._training_settings["path"], data]))
        return next((opened for opened in candidates if opened and self.is_training_data(*opened)), None)

    def _open_labelled_data(self, data: str | None) -> tuple[Trainer, Split] | None:
        if data and data not in self._opened_data:
            self._opened_data[data] = None
            with suppress(InputError), self.open_trainer(data, {}) as trainer:
                self._opened_data[data] = trainer, loading.open_split(trainer)
        return self._opened_data.get(data)

    def _load_trainer(self, reference: str | type | None, is_trusted: bool) -> tuple[SelectedCode, Trainer, Any]:
        name = self._header.get("trainer")
        if reference is None and ":" in (name or ""):
            directory = "path/to/" if ".py:" in name else ""
            prefix = "SWEEP_DIRECTORY/trainer/" if name.startswith(trainer_source.PICKLE) else directory
            raise InputError(f"{self._path} comes from a custom trainer. Specify it: --trainer {prefix}{name}")
        # A checkpoint from another program has no header, so each installed trainer is tried.
        requested = reference or name
        candidates = [requested] if requested else sorted(entry_points(group=trainer_source.ENTRY_POINT_GROUP).names)
        for candidate in candidates:
            code = select_code(candidate, self.checkpoint, self._sweep if self._header else None, is_trusted)
            with suppress(KeyError, TypeError, ValueError):
                return code, *code.trainer_class.from_checkpoint(self.checkpoint)
        raise InputError(f"{self._path} is not a checkpoint of {requested or 'any installed trainer'}.")


def _find_sweep(path: str | os.PathLike[str]) -> SweepFolder | None:
    """Return the sweep that has this checkpoint under `trials/<id>` or `refit/<id>`."""
    parts = resolve_location(path, Path.cwd()).rstrip("/").removesuffix("/best.pt").split("/")
    return SweepFolder("/".join(parts[:-2])) if len(parts) > 3 and parts[-2] in ("trials", "refit") else None


def _may_contain_averaged_weights(checkpoint: Checkpoint) -> bool:
    """Return whether training changed tensors outside the model, or the model has two copies of one network."""
    changes = checkpoint["headsweep"].get("attributes", [])
    if any(path.startswith("self") and collect_tensors(content) for path, _, content in changes):
        return True
    shapes: dict[str, list[Any]] = {}
    for name, tensor in checkpoint.get("model", {}).items():
        if getattr(tensor, "ndim", 0) and not (child := name.partition(".")[0]).isdigit():
            shapes.setdefault(child, []).append(tuple(tensor.shape))
    return len(shapes) == 2 and len(set(map(tuple, shapes.values()))) == 1
