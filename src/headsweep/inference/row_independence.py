"""Verifies that `split` encodes new data in the same way as the training data, regardless of example order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from headsweep.core.errors import InputError
from headsweep.data import loading
from headsweep.data.default_loader import read_examples
from headsweep.data.splits import summarize_example
from headsweep.feature_cache.cache_key import is_dataset_nondeterministic
from headsweep.inference.data_copies import create_copy, create_row_writer, link_file_subset, write_reordered_columns
from headsweep.trainer.base import Split, Trainer

type TrainerOpener = Callable[[str], AbstractContextManager[Trainer]]

SAMPLE_SIZE = 64
MAX_COPY_ROW_COUNT = 2000
REPEATED_ROW_COUNT = 4
SIGNATURE_LENGTH = 8


def verify_row_independence(trainer: Trainer, split: Split, open_trainer: TrainerOpener) -> bool:
    """Raise InputError if an example depends on the other rows or files. Return False if that cannot be tested."""
    path = Path(trainer.data.path)
    if not path.exists() or not _is_deterministic(trainer, split):
        return False
    dataset: Any = split.part("all")
    writers: list[Callable[[Path], Any]] = [partial(link_file_subset, path)] * path.is_dir()
    with suppress(InputError):
        write_rows = create_row_writer(path, len(dataset))
        sample = np.random.default_rng(0).permutation(len(dataset))[: -len(dataset) // 3][:MAX_COPY_ROW_COUNT].tolist()
        # A subset of the rows detects statistics that `split` computes from the file.
        # A file of one repeated row detects category codes that `split` computes from the file.
        for rows in (sorted(sample), *([row] * len(sample) for row in sample[:REPEATED_ROW_COUNT])):
            writers.append(partial(lambda rows, target: write_rows(target, rows), rows))
    matches = list(_compare_copies(path, dataset, writers, open_trainer))
    if not all(matches):
        raise InputError(
            f"`split` computes an example of {path} from its other rows or files, so it would be encoded differently "
            "than in training. Store each statistic, vocabulary or label mapping with `self.keep`, and then read it "
            "from `self`."
        )
    return bool(matches) and not path.is_dir()


def verify_column_order(trainer: Trainer, split: Split, training_file: Path, open_trainer: TrainerOpener) -> None:
    path = Path(trainer.data.path)
    if path.suffix.lower() in (".csv", ".tsv") and training_file.is_file() and _is_deterministic(trainer, split):
        writer = partial(write_reordered_columns, path, training_file)
        if not all(_compare_copies(path, split.part("all"), [writer], open_trainer)):
            raise InputError(
                f"`split` reads columns by position, and {path} has them in a different order than {training_file}. "
                "Reorder the columns, or select them by the names in `self.keep(columns=...)`."
            )


def _is_deterministic(trainer: Trainer, split: Split) -> bool:
    is_stream = any(isinstance(part, IterableDataset) for part in (split.train, split.dev, split.test))
    return not (is_stream or is_dataset_nondeterministic(trainer, split.part("all")))


def _compare_copies(path: Path, dataset: Any, writers: list[Any], open_trainer: TrainerOpener) -> Iterator[bool]:
    """Yield, for each copy that `split` can read, whether a sample of its examples is in `dataset`."""
    signatures = None
    for writer in writers:
        with suppress(InputError), create_copy(path, writer) as copy_path:
            if Path(copy_path).is_symlink():
                continue
            with open_trainer(copy_path) as trainer:
                copy: Any = loading.open_split(trainer).part("all")
                sample = _compute_signatures(copy, range(0, len(copy), -(-len(copy) // SAMPLE_SIZE)))
            signatures = _compute_signatures(dataset, range(len(dataset))) if signatures is None else signatures
            yield all(np.isclose(signatures, row, rtol=1e-5, atol=1e-6, equal_nan=True).all(1).any() for row in sample)


def _compute_signatures(dataset: Any, indices: range) -> np.ndarray:
    """Return an array of shape (len(indices), SIGNATURE_LENGTH) with sums of each example's tensor magnitudes."""
    summaries = (summarize_example(read_examples(dataset, [index])[0]) for index in indices)
    return np.array([[sum(x[start::SIGNATURE_LENGTH]) for start in range(SIGNATURE_LENGTH)] for x in summaries])
