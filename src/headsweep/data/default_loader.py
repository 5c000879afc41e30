"""Batches for a trainer with no `loader`: cached on the device if they fit, or else streamed with prefetching."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from headsweep.core.errors import InputError, describe_error
from headsweep.core.hashing import derive_seed
from headsweep.core.user_code import trainer_code
from headsweep.data.batches import Batch, BatchLoader, DataState, UncollatedBatch
from headsweep.devices.hardware import Hardware
from headsweep.devices.process_group import ProcessGroup
from headsweep.feature_cache.datasets import CachedDataset
from headsweep.state.rng import SharedGenerators, compute_epoch_order, seed_global_generators
from headsweep.state.tensors import collect_tensors, map_tensors, to_device
from headsweep.trainer.base import Trainer

MAX_CPU_CACHE_BYTES = 1 << 30  # On a CPU, larger datasets use the OS page cache, which keeps memory use constant.
CHUNK_BYTES = 32 << 20
SAMPLE_COUNT = 16  # The number of examples that are read to check `fixed_examples` if the data is too large to cache.


def read_examples(dataset: Any, indices: Sequence[int], seed: int | None = None) -> list[Any]:
    """Return the examples at `indices`. If `seed` is given, each read is seeded from it and the index."""
    examples = []
    with trainer_code("data: reading a batch"):
        for index in indices:
            if seed is not None:
                seed_global_generators(derive_seed(seed, index))
            examples.append(dataset[index])
    return examples


def collate_examples(examples: list[Any]) -> Any:
    try:
        return default_collate(examples)
    except Exception as error:
        raise InputError(
            f"data: the examples cannot be stacked into a batch ({describe_error(error)}). If their lengths or types "
            "differ, define `loader(dataset, params, training)`, and return a DataLoader with a collate_fn."
        ) from error


def read_batch(dataset: Any, indices: Sequence[int], seed: int | None = None) -> Any:
    return collate_examples(read_examples(dataset, indices, seed))


class DefaultLoader(BatchLoader):
    def __init__(self, trainer: Trainer, dataset: Any, hardware: Hardware, generators: SharedGenerators) -> None:
        self._trainer, self._dataset, self._hardware, self._generators = trainer, dataset, hardware, generators
        self._device = hardware.device
        self._has_fixed_examples = trainer.fixed_examples or _is_tensor_dataset(dataset)
        # Readers share the GIL, so on two cores one reader thread is faster than two.
        self._reader_count = min(max(hardware.threads // 2, 1), 4) if self._has_fixed_examples else 1
        self._cached_examples: Any = None
        self._is_random = False
        self._is_prefetch_enabled = False
        """Whether to prefetch, which requires reads that use no generator, as threads would race with the models."""

    def get_batch_sizes(self, params: Any, seed: int) -> list[list[int]]:
        count = min(len(self._dataset), params.samples_per_epoch or len(self._dataset))
        full_batch_count, remainder = divmod(count, params.batch_size)
        return [[params.batch_size] * full_batch_count + [remainder] * (remainder > 0)] * params.epochs

    def iterate_train_batches(
        self, params: Any, seed: int, epoch: int, ranks: ProcessGroup, state: DataState
    ) -> Iterator[Batch]:
        order = compute_epoch_order(len(self._dataset), seed, epoch, params.samples_per_epoch)
        index_batches = order.split(min(params.batch_size, len(order)))
        shard_indices = [indices[ranks.get_shard_slice(len(indices))] for indices in index_batches]
        shards = self.iterate_batches(shard_indices, derive_seed(seed, "examples", epoch))
        return (Batch(len(batch_indices), shard) for batch_indices, shard in zip(index_batches, shards, strict=True))

    def iterate_dev_batches(self, params: Any, ranks: ProcessGroup) -> Iterator[tuple[int, Batch]]:
        all_batches = torch.arange(len(self._dataset)).split(self._trainer.dev_batch_size)
        index_batches = list(enumerate(all_batches))[ranks.rank :: ranks.size]
        batches = self.iterate_batches([batch_indices for _, batch_indices in index_batches], 0)
        for (batch_index, batch_indices), batch in zip(index_batches, batches, strict=True):
            yield batch_index, Batch(len(batch_indices), batch)

    def sample_examples(self, params: Any, training: bool) -> UncollatedBatch:
        count = len(self._dataset)
        if training:
            indices = compute_epoch_order(count, 0, 1, self.get_batch_sizes(params, 0)[0][0]).tolist()
        else:
            indices = list(range(0, count, -(-count // self._trainer.dev_batch_size)))
        return UncollatedBatch(read_examples(self._dataset, indices, seed=0), collate_examples)

    def get_dev_source(self, params: Any) -> tuple[Any, Any]:
        return self._dataset, collate_examples

    def preload_examples(self, keep: bool) -> None:
        if not self._has_fixed_examples:
            return
        previous_state, count = self._generators.get_states(), len(self._dataset)
        first, second = (collect_tensors(read_batch(self._dataset, [0])) for _ in range(2))
        size, memory_budget = count * sum(tensor.nbytes for tensor in first), 0.4 * self._hardware.get_free_memory()
        if self._generators.get_states() == previous_state and all(map(_are_tensors_equal, first, second)):
            max_bytes = memory_budget if self._device.type == "cuda" else min(memory_budget, MAX_CPU_CACHE_BYTES)
            chunk_size = max(1, CHUNK_BYTES * count // max(size, 1))
            cached = self._read_dataset(chunk_size) if keep and size <= max_bytes else None
            if cached is None:
                read_examples(self._dataset, torch.linspace(0, count - 1, SAMPLE_COUNT).long().unique().tolist())
            if self._generators.get_states() == previous_state:
                self._cached_examples, self._is_prefetch_enabled = cached, True
        self._generators.set_states(previous_state)

    def iterate_batches(self, index_batches: Sequence[Tensor], seed: int) -> Iterator[Any]:
        """Yield a batch for each tensor in `index_batches`, and None for an empty one."""
        if self._cached_examples is not None and index_batches:
            # The indices are copied once an epoch, because each copy to a GPU synchronizes its stream.
            all_indices = torch.cat(list(index_batches)).to(self._device)
            for batch_indices in all_indices.split([len(indices) for indices in index_batches]):
                yield self._gather_batch(batch_indices) if len(batch_indices) else None
            return
        yielded_count = 0
        if self._is_prefetch_enabled:
            try:
                for batch in self._prefetch_batches(index_batches):
                    yield to_device(batch, self._device)
                    yielded_count += 1
                return
            except InputError:  # The dataset may not support other threads, so retry synchronously.
                self._reader_count = 0
        for batch_indices in index_batches[yielded_count:]:
            indices = batch_indices.tolist()
            yield to_device(self._read_batch_synchronously(indices, seed), self._device) if indices else None
        self._is_prefetch_enabled = self._reader_count > 0 and not self._is_random

    def _read_batch_synchronously(self, indices: list[int], seed: int) -> Any:
        if not self._is_random:
            previous_state = self._generators.get_states()
            batch = read_batch(self._dataset, indices)
            if self._generators.get_states() == previous_state:
                return batch
            self._generators.set_states(previous_state)
            self._is_random = True
        return read_batch(self._dataset, indices, seed)

    def _gather_batch(self, batch_indices: Tensor) -> Any:
        return map_tensors(lambda tensor: tensor.index_select(0, batch_indices), self._cached_examples)

    def _fetch_batch(self, batch_indices: Tensor) -> Any:
        batch = read_batch(self._dataset, batch_indices.tolist()) if len(batch_indices) else None
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):
            return map_tensors(Tensor.pin_memory, batch)

    def _prefetch_batches(self, index_batches: Sequence[Tensor]) -> Iterator[Any]:
        pool = ThreadPoolExecutor(self._reader_count, initializer=torch.set_num_threads, initargs=(1,))
        pending: deque[Future[Any]] = deque()
        try:
            for batch_indices in index_batches:
                pending.append(pool.submit(self._fetch_batch, batch_indices))
                if len(pending) > 2 * self._reader_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _read_dataset(self, chunk_size: int) -> Any:
        """Return the whole dataset as one batch on the device.

        Return None if an example contains a non-tensor value, or if dtypes or shapes differ between examples.
        """
        count = len(self._dataset)
        index_batches = torch.arange(count).split(chunk_size)
        first = read_batch(self._dataset, [0])
        cached = map_tensors(lambda tensor: tensor.new_empty((count, *tensor.shape[1:]), device=self._device), first)
        if not _has_only_tensors(cached):
            return None
        for batch_indices, batch in zip(index_batches, self._prefetch_batches(index_batches), strict=True):
            for destination, tensor in zip(collect_tensors(cached), collect_tensors(batch), strict=True):
                # For example, a label may be the int 0 in one example and the float 2.5 in another.
                if (tensor.dtype, tensor.shape[1:]) != (destination.dtype, destination.shape[1:]):
                    return None
                destination[int(batch_indices[0]) : int(batch_indices[-1]) + 1].copy_(tensor, non_blocking=True)
        return cached


def _are_tensors_equal(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and bool(((left == right) | (left != left)).all())


def _has_only_tensors(structure: Any) -> bool:
    if isinstance(structure, dict | list | tuple):
        return all(map(_has_only_tensors, structure.values() if isinstance(structure, dict) else structure))
    return isinstance(structure, Tensor)


def _is_tensor_dataset(dataset: Any) -> bool:
    if type(dataset) is ConcatDataset:
        return all(map(_is_tensor_dataset, dataset.datasets))
    if type(dataset) is Subset:
        return _is_tensor_dataset(dataset.dataset)
    return type(dataset) in (TensorDataset, CachedDataset)
