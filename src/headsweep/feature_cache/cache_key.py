"""The cache key of a frozen stage, and detection of datasets whose examples are nondeterministic."""

import hashlib
import os
from typing import Any
from weakref import WeakKeyDictionary

import joblib
import torch
from torch import Tensor

from headsweep.core.hashing import digest
from headsweep.feature_cache.stage import FrozenStage, get_example_fields
from headsweep.source.file_tracking import LocalFileTracker
from headsweep.source.trainer_source import TrainerSource, compute_semantic_hash
from headsweep.state.clone import find_shared_generators
from headsweep.state.tensors import map_tensors
from headsweep.storage.fingerprint import hash_file

SAMPLE_COUNT = 16  # The number of examples that are hashed if the user supplies a key.
SPLIT_SETTINGS = {"path", "dev_fraction", "split_seed", "folds"}

loaded_sources: WeakKeyDictionary[type, TrainerSource] = WeakKeyDictionary()
"""The source of each trainer class that was loaded from files, including the local files that its import used."""
file_trackers: WeakKeyDictionary[type, LocalFileTracker] = WeakKeyDictionary()
"""For each trainer class, the tracker of the local files that its latest `split` call has used."""


def is_dataset_nondeterministic(trainer: Any, dataset: Any) -> bool:
    return _hash_dataset(trainer, dataset, hash_all=False) is None


def _hash_dataset(trainer: Any, dataset: Any, hash_all: bool) -> str | None:
    """Hash a sample of `dataset`, or every example if `hash_all` is true.

    Return None if reading an example advances a random generator, or if two reads of one index differ.
    """
    count, generators = len(dataset), find_shared_generators(trainer, dataset=dataset)
    content, stride = hashlib.sha256(), -(-count // SAMPLE_COUNT)
    with generators.preserve_states():
        previous_state = generators.get_states()
        for index in range(0, count, 1 if hash_all else stride):
            content.update((example_hash := _hash_example(dataset[index])).encode())
            if index % stride:
                continue
            if _hash_example(dataset[index]) != example_hash or generators.get_states() != previous_state:
                return None
        return content.hexdigest() if generators.get_states() == previous_state else None


def compute_cache_key(trainer: Any, dataset: Any, stage: FrozenStage, key: str | None) -> str | None:
    """Return the cache key of `stage` on `dataset`, or None if the examples are nondeterministic."""
    if (content := _hash_dataset(trainer, dataset, hash_all=key is None)) is None:
        return None
    if key is not None:
        return digest(key, len(dataset), content)  # `content` distinguishes splits that use the same `key`.
    code = _hash_code(type(trainer)) or [type(trainer).__qualname__, trainer.version]
    settings = trainer.data.model_dump(mode="json", exclude=SPLIT_SETTINGS)
    weights = [_hash_example(tensor) for tensor in stage.module.state_dict().values()]
    return digest(content, code, settings, repr(stage.module), weights)


def _hash_code(cls: type) -> str | list[str] | None:
    """Hash the trainer's code, and every other local file that it has imported or opened so far."""
    if (source := loaded_sources.get(cls)) is None:
        return None
    if tracker := file_trackers.get(cls):
        tracker.collect_new_files()
    files = source.extras | (tracker.collected_files if tracker else {})
    file_hashes = sorted(compute_semantic_hash(name, content) for name, content in files.items())
    return [source.hash, *file_hashes] if file_hashes else source.hash


def _hash_example(example: Any) -> str:
    """Hash `example`. An input that is a file path is hashed by the file's content."""
    model_input, *other_fields = get_example_fields(example)
    if isinstance(model_input, str | os.PathLike) and os.path.isfile(model_input):
        model_input = hash_file(os.fspath(model_input))
    return joblib.hash(map_tensors(_hash_tensor, [model_input, *other_fields]))


def _hash_tensor(tensor: Tensor) -> Any:
    flat = tensor.detach().cpu().to_dense().reshape(-1).clone(memory_format=torch.contiguous_format)
    return str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()
