"""Populates a frozen stage's cache: from the sweep's storage, on Ray's workers, or in this process."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from headsweep.core.console import Terminal
from headsweep.core.errors import InputError, translate_disk_errors
from headsweep.core.hashing import derive_seed, digest
from headsweep.feature_cache.cache_key import compute_cache_key
from headsweep.feature_cache.datasets import AugmentedDataset, CachedDataset
from headsweep.feature_cache.stage import FrozenStage
from headsweep.state.placement import use_exact_convolutions
from headsweep.state.rng import preserve_global_rng_state, seed_global_generators
from headsweep.storage.backend import Directory
from headsweep.storage.feature_file import Arrays, FeatureFile
from headsweep.storage.locations import open_directory

MAX_GENERATION_COUNT = 16  # The maximum number of cache entries for one key.
RELATIVE_TOLERANCE = 5e-3  # The tolerance for cached features, as rounding differs between devices and with TF32.

type ChunkFunction = Callable[[int], tuple[int, Arrays]]


@dataclass(frozen=True)
class FeatureCacheContext:
    storage: str | None = None
    """The sweep's storage, from which the nodes of a cluster download the chunks."""
    publishes: bool = False
    """Whether this process uploads the chunks to `storage`."""
    map_chunks: Callable[[str, list[int]], Iterable[tuple[int, Arrays]]] | None = None
    """A function that computes the given chunks of the stage with the given key on remote workers."""
    requested_key: str | None = None
    """The key of the frozen stage at which a `map_chunks` worker interrupts `split` by raising `StageReached`."""


class StageReached(BaseException):
    """Interrupts `split` and carries the requested stage's `ChunkFunction`.

    It derives from BaseException, so that an `except Exception` clause in the trainer does not catch it.
    """


_cache_context = ContextVar("feature_cache_context", default=FeatureCacheContext())  # noqa: B039 (it is frozen)


@contextmanager
def use_cache_context(context: FeatureCacheContext) -> Iterator[None]:
    token = _cache_context.set(context)
    try:
        yield
    finally:
        _cache_context.reset(token)


def create_frozen_dataset(
    trainer: Any, dataset: Any, stage: FrozenStage, key: str | None, batch_size: int
) -> CachedDataset | AugmentedDataset:
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError("trainer: a frozen stage needs a non-empty `dataset` that has `__len__`.")
    if (identity := compute_cache_key(trainer, dataset, stage, key)) is None:
        return AugmentedDataset(dataset, stage)
    # An entry that fails verification stays on disk, because another sweep may be reading it.
    keys = [digest(identity, batch_size, *[index] * (index > 0)) for index in range(MAX_GENERATION_COUNT)]
    for file_key in [requested] if (requested := _cache_context.get().requested_key) in keys else keys:
        file = FeatureFile(file_key, len(dataset), batch_size)
        if _populate_feature_file(file, dataset, stage, is_verified=key is None or not stage.is_lazy):
            stage.release_device()
            return CachedDataset(file)
    raise InputError(
        "trainer: the frozen stage's backbone does not reproduce its cached features. Make it deterministic, or remove "
        f"the outdated entries in {os.path.dirname(file.directory.location)}."
    )


def _populate_feature_file(file: FeatureFile, dataset: Any, stage: FrozenStage, is_verified: bool) -> bool:
    """Compute the missing chunks of `file`. Return False if the backbone does not reproduce a stored chunk."""
    context = _cache_context.get()

    def compute_chunk(chunk: int) -> tuple[int, Arrays]:
        with preserve_global_rng_state(), use_exact_convolutions():
            seed_global_generators(derive_seed("frozen", chunk))  # Seeding makes a stochastic backbone repeatable.
            return chunk, stage.compute_arrays(dataset, file.get_row_range(chunk))

    if context.requested_key == file.key:
        raise StageReached(compute_chunk)
    shared_directory = open_directory(f"{context.storage}/.features/{file.key}") if context.storage else None
    with translate_disk_errors(), file.create_lock():
        missing = _download_chunks(file, shared_directory)
        present = sorted(set(range(file.chunks)).difference(missing))
        # The verified chunk is chosen at random, so that repeated cache hits verify different rows.
        if is_verified and present and not _matches_cached_chunk(file, *compute_chunk(secrets.choice(present))):
            return False
        if missing:
            results = context.map_chunks(file.key, missing) if context.map_chunks else map(compute_chunk, missing)
            _store_chunks(file, results, len(missing))
        if shared_directory and context.publishes:
            _upload_chunks(file, shared_directory)
    return True


def _matches_cached_chunk(file: FeatureFile, chunk: int, arrays: Arrays) -> bool:
    rows, stored = file.get_row_range(chunk), file.map_arrays()
    if {name: x.shape[1:] for name, x in stored.items()} != {name: x.shape[1:] for name, x in arrays.items()}:
        return False
    row_slice = slice(rows.start, rows.stop)
    pairs = ((np.nan_to_num(x.astype(float)), np.nan_to_num(stored[name][row_slice])) for name, x in arrays.items())
    return all(
        np.linalg.norm(actual - cached) <= RELATIVE_TOLERANCE * np.linalg.norm(actual) for actual, cached in pairs
    )


def _download_chunks(file: FeatureFile, shared_directory: Directory | None) -> list[int]:
    """Download the missing chunks from `shared_directory`, and return those that are still missing."""
    if (missing := file.find_missing_chunks()) and shared_directory:
        for chunk in set(missing).intersection(_list_uploaded_chunks(shared_directory)):
            file.write_chunk(chunk, safetensors.numpy.load(shared_directory.read(str(chunk)) or b""))
        return file.find_missing_chunks()
    return missing


def _store_chunks(file: FeatureFile, results: Iterable[tuple[int, Arrays]], missing_count: int) -> None:
    with Terminal().bar() as update_progress:
        for completed_count, (chunk, arrays) in enumerate(results, file.chunks - missing_count + 1):
            file.write_chunk(chunk, arrays)
            update_progress(completed_count, file.chunks, f"the frozen stage, on {file.count:,} examples")


def _upload_chunks(file: FeatureFile, shared_directory: Directory) -> None:
    def write_chunk(chunk: int) -> None:
        rows = file.get_row_range(chunk)
        chunk_arrays = {name: array[rows.start : rows.stop] for name, array in arrays.items()}
        shared_directory.write(str(chunk), safetensors.numpy.save(chunk_arrays))

    arrays = file.map_arrays()
    missing = sorted(set(range(file.chunks)).difference(_list_uploaded_chunks(shared_directory)))
    shared_directory.write_items(write_chunk, missing)


def _list_uploaded_chunks(shared_directory: Directory) -> list[int]:
    return [int(name) for name in shared_directory.list_names() if name.isdigit()]
