"""Reads prediction inputs through a trainer's `split`, and verifies that they are in the file's row order."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from headsweep.config.sweep_file import EXAMPLE
from headsweep.core.errors import InputError
from headsweep.data import loading
from headsweep.data.batches import Batch
from headsweep.data.default_loader import read_examples
from headsweep.devices.process_group import ProcessGroup
from headsweep.feature_cache.cache_key import is_dataset_nondeterministic
from headsweep.inference.comparison import are_values_equal
from headsweep.inference.data_copies import create_copy, create_row_writer
from headsweep.inference.predictor import PredictorSpec
from headsweep.inference.row_independence import TrainerOpener, verify_row_independence
from headsweep.inference.verification import open_cpu_loader, select_inputs
from headsweep.storage.fingerprint import visible_files
from headsweep.trainer import kept
from headsweep.trainer.base import Checkpoint, Split, Trainer, is_overridden

HINT = "Add `raw_inputs` to the trainer, or give the model's inputs, already preprocessed, as an .npy or .npz file."
SAMPLE_ROW_COUNT = 10_000  # The number of rows in each of the two reordered copies.
REPEATED_ROW_COUNT = 6

type Columns = dict[str, Sequence[Any]]


class SplitReader:
    def __init__(self, trainer: Trainer, checkpoint: Checkpoint, spec: PredictorSpec, params: Any) -> None:
        self._trainer, self._spec, self._params, self._checkpoint = trainer, spec, params, checkpoint
        try:
            self.split = split = loading.open_split(trainer)
        except InputError as error:
            raise InputError(f"{error}\n{HINT}") from error
        kept.restore_kept_values(trainer, checkpoint)
        parts, self.columns = _list_parts(split)
        loaders = [open_cpu_loader(trainer, part) for part in parts]
        datasets, collate_functions = zip(*(loader.get_dev_source(params) for loader in loaders), strict=True)
        if None in collate_functions or list(map(len, datasets)) != list(map(len, parts)):
            raise InputError(
                f"`loader` does not read one example for each row of {trainer.data.path}, "
                f"so the row order is unknown. {HINT}"
            )
        self.dataset: ConcatDataset[Any] = ConcatDataset(datasets)
        if is_dataset_nondeterministic(trainer, self.dataset):
            raise InputError(f"`split` augments these examples at random, which would alter the predictions. {HINT}")
        dev_loader = open_cpu_loader(trainer, split.dev)
        self._collate = dev_loader.get_dev_source(params)[1] or collate_functions[0]
        self._batch_size = next(dev_loader.iterate_dev_batches(params, ProcessGroup()))[1].size

    def read_batches(self) -> Iterator[dict[str, Any]]:
        """Yield the predictor's inputs in the dataset's order, whichever sampler the trainer's `loader` has."""
        for batch_index, indices in enumerate(batched(range(len(self.dataset)), self._batch_size)):
            inputs = self.read_inputs(indices, batch_index)
            if is_overridden(self._trainer, "loader") or is_overridden(self._trainer, "prepare"):
                reversed_inputs = {name: x.flip(0) for name, x in self.read_inputs(indices[::-1], batch_index).items()}
                if not is_overridden(self._trainer, "noise") and not are_values_equal(inputs, reversed_inputs):
                    raise InputError(f"`collate_fn` or `prepare` reorders or mixes the rows of a batch. {HINT}")
            yield inputs

    def read_inputs(self, indices: Sequence[int], batch_index: int = 0) -> dict[str, Any]:
        batch = Batch(len(indices), self._collate(read_examples(self.dataset, indices)))
        return select_inputs(self._trainer, self._spec, batch, batch_index, self._params)

    def verify_order(self, open_trainer: TrainerOpener) -> None:
        """Run `split` on a reordered copy of the file. Each example must move with its row, and must not change."""
        path = Path(self._trainer.data.path)
        if self._trainer.data.path == EXAMPLE:
            return
        if path.is_dir():
            if self.columns or len(visible_files(str(path))) < len(self.dataset):
                raise InputError(f"The order in which `split` reads {path} cannot be verified. {HINT}")
            verify_row_independence(self._trainer, self.split, open_trainer)
            return
        try:
            write_rows, row_count = create_row_writer(path, len(self.dataset)), len(self.dataset)
        except InputError as error:
            raise InputError(f"{error} {HINT}") from None
        sample = torch.randperm(row_count, generator=torch.Generator().manual_seed(0)).tolist()
        subset_size = min(SAMPLE_ROW_COUNT, -(-2 * row_count // 3))

        def compare_copy(rows: list[int], compared_count: int) -> bool | None:
            """Return whether a copy of the file with `rows` gives matching examples, or None if it is incomparable."""
            with create_copy(path, lambda target: write_rows(target, rows)) as copy_path:
                return self._matches_copy(open_trainer(copy_path), rows[:compared_count])

        # A subset of the rows detects statistics that `split` computes from the file.
        # If `split` rejects the subset, its rows are repeated up to `row_count`.
        for order in (sample, sample[::-1]):
            copies = order[:subset_size], (order[:subset_size] * row_count)[:row_count], order
            results = ((rows, compare_copy(rows, subset_size)) for rows in copies)
            rows, is_match = next((result for result in results if result[1] is not None), ([], False))
            if not is_match:
                break
        # A file of one repeated row detects a vocabulary or category codes computed from the new file.
        if is_match and all(compare_copy([row] * len(rows), 1) is not False for row in sample[:REPEATED_ROW_COUNT]):
            return
        raise InputError(
            f"`split` shuffles the rows of {path}, or computes them from other rows without `self.keep`, so "
            f"predictions would not match the input. {HINT}"
        )

    def _matches_copy(self, trainer_context: AbstractContextManager[Trainer], rows: list[int]) -> bool | None:
        try:
            with trainer_context as trainer:
                reader = SplitReader(trainer, self._checkpoint, self._spec, self._params)
                for indices in batched(range(len(rows)), self._batch_size):
                    if indices[-1] >= len(reader.dataset):
                        return False
                    expected, actual = self.read_inputs([rows[x] for x in indices]), reader.read_inputs(indices)
                    if any(expected[name].shape != actual[name].shape for name in expected):
                        return (
                            None
                            if all(x.accepts_shape(actual[k].shape) for k, x in self._spec.inputs.items())
                            else False
                        )
                    if not are_values_equal(expected, actual):
                        return False
        except InputError:
            return None
        return True


def _list_parts(split: Split) -> tuple[list[Any], Columns]:
    """Return the datasets that contain all examples of `split`, and the columns that identify each example.

    If train, dev and test are Subsets of one dataset, the result is a single Subset of all its rows, with no columns.
    """
    parts: dict[str, Any] = {x: getattr(split, x) for x in ("train", "dev", "test") if getattr(split, x) is not None}
    if any(isinstance(part, IterableDataset) for part in parts.values()):
        raise InputError(f"`split` returns a stream (IterableDataset), so the order of its rows is unknown. {HINT}")
    if all(isinstance(part, Subset) for part in parts.values()) and len({id(x.dataset) for x in parts.values()}) == 1:
        full_subset = copy(parts["dev"])  # Copying preserves a Subset subclass that transforms its examples.
        full_subset.indices = range(len(full_subset.dataset))
        return [full_subset], {}
    names = [name for name, part in parts.items() for _ in range(len(part))]
    return list(parts.values()), {"split": names, "index": [n for part in parts.values() for n in range(len(part))]}
