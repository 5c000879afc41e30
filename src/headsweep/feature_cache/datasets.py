"""The datasets that `Trainer.frozen` returns, whose examples have the backbone's output instead of its input."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count
from operator import itemgetter
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # PyTorch documents this registry.

from headsweep.feature_cache.stage import FEATURES_KEY, FrozenStage, get_example_fields
from headsweep.state.tensors import map_tensors
from headsweep.storage.feature_file import Arrays, FeatureFile

_augmented_stages = WeakValueDictionary[str, FrozenStage]()


class _MappedFile:
    """A lazy memory map that the trials' copies of a dataset share. Unpickling maps the file again."""

    def __init__(self, file: FeatureFile) -> None:
        self.file = file

    @cached_property
    def arrays(self) -> Arrays:
        return self.file.map_arrays()

    def __reduce__(self) -> Any:
        return _MappedFile, (self.file,)


class CachedDataset(Dataset[Any]):
    def __init__(self, file: FeatureFile) -> None:
        self._mapped = _MappedFile(file)

    def __len__(self) -> int:
        return self._mapped.file.count

    def __getitem__(self, index: int) -> Any:
        row = {name: torch.from_numpy(np.array(array[index])) for name, array in self._mapped.arrays.items()}
        other_fields = [row.pop(name) for name in sorted(filter(str.isdigit, row), key=int)]
        features = row[FEATURES_KEY] if FEATURES_KEY in row else {name.partition(".")[2]: x for name, x in row.items()}
        return (features, *other_fields) if other_fields else features

    @property
    def widths(self) -> dict[str, int]:
        """The size of the last axis of each output, for a backbone that returns a dict."""
        named_arrays = self._mapped.arrays.items()
        return {name.partition(".")[2]: array.shape[-1] for name, array in named_arrays if "." in name}

    def read_rows(self, name: str, rows: Tensor) -> Tensor:
        """Return `rows` of the output `name`, without reading the other outputs."""
        return torch.from_numpy(self._mapped.arrays[f"{FEATURES_KEY}.{name}"][rows.cpu().numpy()])


class _DeferredInput:
    """A backbone input that is processed during collation. If `stage` is None, `input` already contains features."""

    def __init__(self, stage: FrozenStage | None, input: Any) -> None:
        self.stage, self.input = stage, input

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        """Refer to the stage by its key, so that a loader process does not send the backbone with each example."""
        return _restore_deferred_input, (self.stage and self.stage.key, self.input)


def _restore_deferred_input(stage_key: str | None, input: Any) -> _DeferredInput:
    return _DeferredInput(_augmented_stages[stage_key] if stage_key else None, input)


def is_collation_on_gpu() -> bool:
    """Return whether collation may run a backbone on a GPU, which a forked loader process cannot do."""
    return any(stage.device.type == "cuda" for stage in _augmented_stages.values())


def _collate_deferred_inputs(batch: Sequence[_DeferredInput], **_: Any) -> Any:
    pending = [item for item in batch if item.stage]
    output: Any = pending and pending[0].stage and pending[0].stage([item.input for item in pending])
    if len(pending) == len(batch):
        return output
    rows = (map_tensors(itemgetter(index), output) for index in count())
    return default_collate([next(rows) if item.stage else item.input for item in batch])


default_collate_fn_map[_DeferredInput] = _collate_deferred_inputs


class AugmentedDataset(Dataset[Any]):
    """A dataset of nondeterministic examples. A pack collates each batch once, so its trials share the features."""

    def __init__(self, dataset: Any, stage: FrozenStage | None) -> None:
        self.dataset, self._stage = dataset, stage
        if stage:
            _augmented_stages[stage.key] = stage

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        model_input, *other_fields = get_example_fields(self.dataset[index])
        deferred_input = _DeferredInput(self._stage, model_input)
        return (deferred_input, *other_fields) if other_fields else deferred_input


def concatenate_datasets(train: Any, dev: Any) -> Any:
    """Concatenate `train` and `dev`. If only `train` is augmented, wrap `dev` so that they can share a batch."""
    if isinstance(train, IterableDataset):
        return train + dev
    is_deferred = [isinstance(get_example_fields(part[0])[0], _DeferredInput) for part in (train, dev)]
    return ConcatDataset([train, AugmentedDataset(dev, None) if is_deferred == [True, False] else dev])
