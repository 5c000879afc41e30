"""Loads a trainer class from its source, instantiates it and opens its data.

The global generators are seeded throughout, so that calls such as `random_split` are identical in every process.
"""

import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset

from headsweep.config.sweep_file import EXAMPLE
from headsweep.config.validation import validate
from headsweep.core.errors import InputError, suggest
from headsweep.core.hashing import derive_seed
from headsweep.core.serialization import to_builtin
from headsweep.core.user_code import find_error_location, prefer_fork, trainer_code, trainer_packages
from headsweep.data.splits import get_dataset_size
from headsweep.feature_cache.cache_key import file_trackers, loaded_sources
from headsweep.source.file_tracking import LocalFileTracker
from headsweep.source.importer import import_source, resolve_source_directory
from headsweep.source.trainer_source import ENTRY_POINT_GROUP, PICKLE, PICKLE_HASH, PYTHON_VERSION, TrainerSource
from headsweep.state import rng
from headsweep.state.clone import get_methods
from headsweep.storage.migrations import load_pickle
from headsweep.storage.staging import stage_data
from headsweep.trainer.base import Split, Trainer, is_overridden

_rng_states_after_import: WeakKeyDictionary[type, Any] = WeakKeyDictionary()
"""The generator states after an import that seeds or uses the generators. `split` starts from these states."""


def load_class(source: TrainerSource) -> type[Trainer]:
    if missing := [name for name in source.withheld if name.endswith(".py") and name not in source.all_files]:
        raise InputError(f"trainer: {missing[0]} may contain a secret, so it was not stored, and has changed or moved.")
    tracker = LocalFileTracker(source, "", "")
    with trainer_code("trainer: import"), rng.preserve_global_rng_state(), _mask_argv(), tracker.track_file_access():
        tracker.root_directory = resolve_source_directory(source)
        rng.seed_global_generators(0)
        previous_state, trainer_class = rng.get_global_rng_state(), _resolve_trainer_class(source)
        if source.files and rng.get_global_rng_state() != previous_state:
            _rng_states_after_import[trainer_class] = rng.get_global_rng_state()
    if source.files:
        extras = tracker.collect_new_files()
        loaded_sources[trainer_class] = replace(source, directory=str(tracker.root_directory), extras=extras)
    else:
        trainer_packages.add(trainer_class.__module__.partition(".")[0])
    return trainer_class


@contextmanager
def open_trainer(
    trainer_class: type[Trainer], data: dict[str, Any], salt: str = "split", fold: int = 0
) -> Iterator[Trainer]:
    """Yield a new trainer to a block that reads its data. Remote data is first copied to this node."""
    settings = validate(trainer_class.Data, data, "data")
    if settings.path != EXAMPLE:
        settings = settings.model_copy(update={"path": stage_data(settings.path)})
        if not Path(settings.path).exists():
            raise InputError(f"data.path: {settings.path} does not exist.")
    settings._fold = fold
    tracker = LocalFileTracker(loaded_sources.get(trainer_class, TrainerSource("")), settings.path, "")
    with rng.preserve_global_rng_state(), prefer_fork(), tracker.track_file_access():
        file_trackers[trainer_class] = tracker
        rng.seed_global_generators(derive_seed(salt, getattr(settings, "split_seed", 0)))
        if trainer_class in _rng_states_after_import:
            rng.set_global_rng_state(_rng_states_after_import[trainer_class])
        with trainer_code("trainer: `__init__`"):
            trainer = trainer_class(settings)
        yield trainer


def open_data(
    trainer_class: type[Trainer], data: dict[str, Any], salt: str = "split", fold: int = 0
) -> tuple[Trainer, Split]:
    with open_trainer(trainer_class, data, salt, fold) as trainer:
        return trainer, open_split(trainer)


def open_split(trainer: Trainer) -> Split:
    with trainer_code("data: `split`"):
        split = get_methods(trainer).split()
        if not isinstance(getattr(trainer, "data", None), trainer.Data):
            raise InputError(
                "trainer: self.data must remain the data settings. Rename the attribute that overwrites it."
            )
        if not isinstance(split, Split):
            raise InputError(f"trainer: `split` must return headsweep.Split(train, dev), not a {type(split).__name__}.")
        for name in ("train", "dev", "test")[: 2 if split.test is None else 3]:
            _require_dataset(trainer, name, getattr(split, name))
    return replace(split, dev_groups=to_builtin(list(split.dev_groups)))


def _require_dataset(trainer: Trainer, name: str, dataset: Any) -> None:
    method = "`loader(dataset, params, training)`"
    if isinstance(dataset, DataLoader):
        raise InputError(f"trainer: the {name} split is a DataLoader. Pass its dataset; build loaders in {method}.")
    if isinstance(dataset, IterableDataset):
        if not is_overridden(trainer, "loader"):
            raise InputError(f"trainer: the {name} split is an IterableDataset, which needs {method}.")
    elif not hasattr(dataset, "__getitem__") or get_dataset_size(dataset) is None:
        raise InputError(f"trainer: the {name} split is a {type(dataset).__name__}, not a dataset with a length.")
    if get_dataset_size(dataset) == 0:
        raise InputError(f"data: the {name} split of {trainer.data.path} is empty.")


@contextmanager
def _mask_argv() -> Iterator[None]:
    """Replace `sys.argv`, so that an argument parser in the trainer's file fails identically in every process."""
    arguments, sys.argv = sys.argv, ["trainer", "--imported-by-headsweep"]
    try:
        yield
    except SystemExit as error:
        if not any(Path(frame.filename).name == "argparse.py" for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise InputError(
            f"trainer: {find_error_location(error)} parses the command line as it is imported, but sys.argv has "
            'headsweep options. Move the parser under `if __name__ == "__main__":`, and declare the settings in Params.'
        ) from None
    finally:
        sys.argv = arguments


def _resolve_trainer_class(source: TrainerSource) -> type[Trainer]:
    location, _, name = source.name.rpartition(":")
    if not location:
        return entry_points(group=ENTRY_POINT_GROUP)[name].load()
    if location == PICKLE:
        if (python := source.files[PICKLE_HASH].decode(errors="replace").partition(" ")[0]) != PYTHON_VERSION:
            raise InputError(
                f"trainer: {name} was stored by Python {python}, not {PYTHON_VERSION}. "
                "Pass the class itself as `trainer`."
            )
        if not issubclass(cls := load_pickle(source.files[PICKLE]), Trainer):
            raise InputError(f"trainer: {name} is not a subclass of headsweep.Trainer.")
        return cls
    module = import_source(source, location) if source.files else pkgutil.resolve_name(f"{location}:")
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    trainers = {key: value for key, value in classes.items() if issubclass(value, Trainer) and value is not Trainer}
    if name not in trainers:
        hint = suggest(name, trainers) if trainers else "Define a subclass of headsweep.Trainer there."
        raise InputError(f"trainer: {location} has no trainer named {name}. {hint}")
    return trainers[name]
