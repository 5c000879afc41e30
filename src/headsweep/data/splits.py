"""Selects the dev split by group, and verifies that it is the same in every process."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from headsweep.config.sweep_file import EXAMPLE
from headsweep.core.errors import InputError
from headsweep.core.hashing import digest
from headsweep.data.default_loader import read_examples
from headsweep.state.clone import find_shared_generators
from headsweep.storage.fingerprint import fingerprint, visible_files
from headsweep.trainer.base import Data, Split, Trainer


def hold_out[Group: (str, int)](groups: Iterable[Group], data: Data, kind: str = "group") -> list[Group]:
    """Return the dev groups: one fold if `data.folds` is set, or else `data.dev_fraction` of `groups`.

    The train and dev splits each get at least one group.
    """
    distinct = {group.item() if hasattr(group, "item") else group for group in groups}  # Array scalars are unwrapped.
    shuffled = sorted(distinct, key=lambda group: digest(data.split_seed, str(group)))
    if len(shuffled) < 2:
        description = f"only one {kind} ({shuffled[0]})" if shuffled else f"no {kind}"
        raise InputError(f"{data.path} has {description}. Dev data is held out by {kind}, so at least two are needed.")
    if data.folds:
        if len(shuffled) < data.folds:
            raise InputError(f"data.folds: {data.path} has {len(shuffled)} {kind}s, too few for {data.folds} folds.")
        return sorted(shuffled[data.dev_fold :: data.folds])
    count = min(max(round(len(shuffled) * data.dev_fraction), 1), len(shuffled) - 1)
    return sorted(shuffled[:count])


def list_data_files(trainer: Trainer, split: Split, excluded_files: Sequence[str]) -> list[str]:
    """List the data files, except those that match `excluded_files`.

    Each item of `excluded_files` is a file path relative to `data.path`, a `directory/` or a `*.suffix` pattern.
    """
    path = trainer.data.path
    if path == EXAMPLE:
        return []
    if split.files is not None:
        return [os.fspath(file) for file in split.files]
    excluded_paths = {os.path.join(path, name) for name in excluded_files}
    directories = tuple(name for name in excluded_paths if name.endswith(os.sep))
    suffixes = tuple(name[1:] for name in excluded_files if name.startswith("*"))
    files = [file for file in visible_files(path) if file not in excluded_paths]
    return [file for file in files if not (file.startswith(directories) or file.endswith(suffixes))]


def compute_data_fingerprint(trainer: Trainer, split: Split, excluded_files: Sequence[str]) -> str:
    if trainer.data.path == EXAMPLE:
        return EXAMPLE  # The example data is part of the trainer, so the trainer's version or hash identifies it.
    return fingerprint(trainer.data.path, list_data_files(trainer, split, excluded_files))


def sample_split(trainer: Trainer, split: Split) -> list[Any]:
    """Return the train and dev sizes, followed by the `_compute_magnitude` values of a few examples.

    Comparing the result between processes detects a different example order or label mapping.
    """
    generators = find_shared_generators(trainer, train=split.train, dev=split.dev)
    previous_state = generators.get_states()
    sample = list[Any]([get_dataset_size(split.train), get_dataset_size(split.dev)])
    for dataset, fractions in ((split.train, [0.3, 0.6, 1.0]), (split.dev, [0.0])):
        if not isinstance(dataset, IterableDataset):
            indices = sorted({round(fraction * (len(dataset) - 1)) for fraction in fractions})  # type: ignore[arg-type]
            sample += summarize_example(read_examples(dataset, indices, seed=0))[:1000]
    generators.set_states(previous_state)
    return sample


def summarize_example(example: Any) -> list[float]:
    return [_compute_magnitude(leaf) for leaf in _iterate_leaves(example)]


def is_same_sample(left: list[Any], right: list[Any]) -> bool:
    if len(left) != len(right) or left[:2] != right[:2]:
        return False
    return np.allclose(left[2:], right[2:], rtol=1e-4, atol=1e-4, equal_nan=True)


def require_same_split(trainer: Trainer, split: Split, expected: list[Any]) -> None:
    actual = sample_split(trainer, split)
    if actual[:2] != expected[:2]:
        raise InputError(f"{trainer.data.path} contains different data on this node than on the head node.")
    # A dataset with nondeterministic examples cannot be compared.
    if not is_same_sample(actual, expected) and is_same_sample(actual, sample_split(trainer, split)):
        raise InputError(
            "`split` returns different examples or labels in each process, so scores would not be comparable. Sort "
            "values from a set, as in sorted(set(labels)), and seed each generator that `split` creates."
        )


def require_distinct_folds(first_split: Split, sample: list[Any], trainer: Trainer, second_split: Split) -> None:
    """Raise InputError if two folds have the same dev data. `sample` is the sample of `first_split`."""
    has_same_groups = first_split.dev_groups == second_split.dev_groups
    if has_same_groups and is_same_sample(sample, sample_split(trainer, second_split)):
        raise InputError(
            "data.folds: `split` returns the same dev data for each fold. Select it with headsweep.hold_out or "
            "self.data.dev_fold."
        )


def get_dataset_size(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def estimate_dataset_bytes(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        return 0
    leaves = _iterate_leaves(read_examples(dataset, [0], seed=0))
    return len(dataset) * sum(getattr(leaf, "nbytes", 8) for leaf in leaves)


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_leaves(item)
    elif isinstance(value, Real | np.ndarray) or (isinstance(value, Tensor) and not value.is_sparse):
        yield value


def _compute_magnitude(value: Any) -> float:
    """Return a sum of absolute values weighted by index, so that one-hot labels give different results."""
    flat = value.reshape(-1) if isinstance(value, Tensor) else np.ravel(value)
    sample = np.array(flat[:: 1 + len(flat) // 10_000].tolist())
    if sample.dtype.kind not in "biufc":
        return 0.0
    return float(np.nansum(np.abs(sample * 1.0) * np.arange(1, len(sample) + 1)))
