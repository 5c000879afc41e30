"""Loads batches from a trainer's custom `loader`, with sharding across workers and support for resuming."""

import copy
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from operator import length_hint
from types import SimpleNamespace
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from headsweep.config.space import get_field_keys
from headsweep.core.errors import InputError, TrainerContractError
from headsweep.core.hashing import derive_seed
from headsweep.core.user_code import prefer_fork
from headsweep.data.batches import Batch, BatchLoader, DataState, UncollatedBatch
from headsweep.data.default_loader import DefaultLoader
from headsweep.data.pass_cursor import PassCursor
from headsweep.devices.hardware import Hardware
from headsweep.devices.process_group import ProcessGroup
from headsweep.feature_cache.datasets import is_collation_on_gpu
from headsweep.state.access_tracking import track_parameter_reads
from headsweep.state.clone import CloneFactory, get_methods
from headsweep.state.object_graph import (
    DatasetHolder,
    ObjectNode,
    VariableScope,
    find_objects,
    format_member_path,
    is_shared_data,
)
from headsweep.state.rng import SharedGenerators, seed_global_generators
from headsweep.state.snapshot import StateSnapshot
from headsweep.state.tensors import clone_batch, count_examples, to_device
from headsweep.trainer.base import Trainer, is_overridden

COUNT_TIMEOUT_SECONDS = 60
MAX_CURSOR_COUNT = 4  # Each cached cursor may hold open files and loader processes.
RANDOM_SAMPLERS = (torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler)


def open_loader(trainer: Trainer, dataset: Any, hardware: Hardware, generators: SharedGenerators) -> BatchLoader:
    loader_class = CustomLoader if is_overridden(trainer, "loader") or _find_epoch_listeners(dataset) else DefaultLoader
    return loader_class(trainer, dataset, hardware, generators)


class CustomLoader(BatchLoader):
    """Calls `loader` on a copy of the dataset for each pass, and restores the previous pass's sampler state."""

    def __init__(self, trainer: Trainer, dataset: Any, hardware: Hardware, generators: SharedGenerators) -> None:
        self._trainer, self._device, self._generators = trainer, hardware.device, generators
        self._datasets = CloneFactory([DatasetHolder(dataset=dataset)])
        self._batch_sizes: dict[int, list[tuple[dict[str, Any], list[list[int]]]]] = defaultdict(list)
        """For each seed, pairs of the parameter values that `loader` read and the resulting batch sizes."""
        self._shuffled_ids: set[int] = set()
        """The ids of the lists in `_batch_sizes` whose loader reshuffles on each pass."""
        self._cursors: dict[tuple[int, int], PassCursor] = {}
        """The cached cursors, keyed by the id of a list in `_batch_sizes` and the number of epochs consumed."""

    def get_batch_sizes(self, params: Any, seed: int) -> list[list[int]]:
        sizes = self._resolve_batch_sizes(params, seed)
        return sizes if len(sizes) == params.epochs else sizes * params.epochs

    def _resolve_batch_sizes(self, params: Any, seed: int) -> list[list[int]]:
        """Return the batch sizes of each epoch.

        The same list object is returned for all `params` that agree on the parameters that `loader` reads.
        """
        for read_values, sizes in self._batch_sizes[seed]:
            if all(getattr(params, field) == value for field, value in read_values.items()):
                return sizes
        names = set[str]()
        previous_state = self._generators.get_states()
        self._require_stateless_loader(params)
        with self._generators.use_state({}):
            loader = self._create_loader(track_parameter_reads(params, names.add), True, seed, 1)
            if loader.persistent_workers and self._has_stateful_workers(loader):
                raise TrainerContractError(
                    "Loader workers are recreated in each epoch, so that a trial can be resumed, and would lose their "
                    "state. Set persistent_workers=False, and augment with the global generators."
                )
            sizes = _compute_epoch_batch_sizes(loader, track_parameter_reads(params, names.add), seed)
        self._generators.set_states(previous_state)
        if not all(sizes):
            raise TrainerContractError("`loader` yielded no batch. With drop_last, batch_size must be <= len(dataset).")
        fields = [field for field, key in get_field_keys(type(params)).items() if key in names]
        if _is_indexed_loader(loader) and type(getattr(loader.batch_sampler, "sampler", None)) in RANDOM_SAMPLERS:
            self._shuffled_ids.add(id(sizes))
        self._batch_sizes[seed].append(({field: getattr(params, field) for field in fields}, sizes))
        return sizes

    def iterate_train_batches(
        self, params: Any, seed: int, epoch: int, ranks: ProcessGroup, state: DataState
    ) -> Iterator[Batch]:
        loader = self._create_loader(params, True, seed, epoch)
        attributes = self._snapshot_loader(loader)
        attributes.restore(state.loader, self._device)
        for component in _find_epoch_listeners(loader.dataset, loader.sampler, loader.batch_sampler):
            component.set_epoch(epoch - 1)
        if loader.batch_sampler is None and ranks.size > 1:
            raise TrainerContractError(
                "A pre-collated batch cannot be sharded across workers. Set batch_size or batch_sampler in `loader`."
            )
        sizes: list[int] = []
        continued = self._continue_pass(params, seed, epoch, ranks) if self.continues_passes(params, seed) else None

        def iterate_shards() -> Iterator[Any]:
            # The indices are materialized first, so that later generator use cannot change the order on one rank.
            for indices in list(continued or _limit_samples(loader.batch_sampler, params.samples_per_epoch, len)):
                sizes.append(len(indices))
                yield list(indices)[ranks.get_shard_slice(len(indices))]

        if _is_indexed_loader(loader):
            collate = partial(_collate_shard, loader.collate_fn, ProcessGroup())
            shards = _iterate_rebuilt_loader(loader, iterate_shards(), collate)
            batches: Iterable[Batch] = (Batch(sizes[index], batch.shard) for index, batch in enumerate(shards))
        else:  # Every rank reads all examples, and collates only its shard.
            batches = _iterate_stream_batches(loader, ranks)
            batches = continued or _limit_samples(batches, params.samples_per_epoch, lambda batch: batch.size)
        rank = ranks.rank if _is_indexed_loader(loader) else 0
        yield from self._seed_batches(batches, lambda index: derive_seed(seed, "batch", epoch, index and (index, rank)))
        state.loader = attributes.save()

    def continues_passes(self, params: Any, seed: int) -> bool:
        """Return whether restarting the loader in each epoch could repeat examples under `samples_per_epoch`."""
        if not (max_samples := params.samples_per_epoch):
            return False
        sizes = self._resolve_batch_sizes(params, seed)
        return id(sizes) not in self._shuffled_ids and any(sum(epoch) >= max_samples for epoch in sizes)

    def _continue_pass(self, params: Any, seed: int, epoch: int, ranks: ProcessGroup) -> Iterator[Any]:
        """Yield the index lists of `epoch`, or its batches if the loader is not indexed."""
        sizes = self._resolve_batch_sizes(params, seed)
        if (cursor := self._cursors.pop((id(sizes), epoch - 1), None)) is None:
            with self._generators.preserve_states(), self._generators.use_state({}):
                loader = self._create_loader(params, True, seed, 1)
            start_pass: Callable[[], Iterable[Any]] = partial(_iterate_stream_batches, loader, ranks)
            if _is_indexed_loader(loader):
                start_pass = partial(iter, loader.batch_sampler)
            listeners = _find_epoch_listeners(loader.dataset, loader.sampler, loader.batch_sampler)
            cursor = PassCursor(start_pass, listeners, self._generators, seed)
        while cursor.epoch_count < epoch - 1:
            deque(cursor.iterate_epoch(len(sizes[cursor.epoch_count % len(sizes)])), maxlen=0)
        yield from cursor.iterate_epoch(len(sizes[cursor.epoch_count % len(sizes)]))
        self._cursors = dict([*self._cursors.items(), ((id(sizes), epoch), cursor)][-MAX_CURSOR_COUNT:])

    def iterate_dev_batches(self, params: Any, ranks: ProcessGroup) -> Iterator[tuple[int, Batch]]:
        loader = self._create_loader(params, False)
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            stream = _iterate_stream_batches(loader, ProcessGroup(), keep_last=True)
            batches = self._seed_batches(stream, partial(derive_seed, "dev batch"))
            yield from islice(enumerate(batches), ranks.rank, None, ranks.size)
            return
        batch_indices = range(ranks.rank, len(order := _compute_dev_order(loader)), ranks.size)
        collate = partial(_collate_shard, loader.collate_fn, ProcessGroup())
        batches = _iterate_rebuilt_loader(loader, [order[batch_index] for batch_index in batch_indices], collate)
        batches = self._seed_batches(batches, lambda index: derive_seed("dev batch", ranks.rank + index * ranks.size))
        yield from zip(batch_indices, batches, strict=True)

    def sample_examples(self, params: Any, training: bool) -> UncollatedBatch:
        loader = self._create_loader(params, training)
        if loader.batch_sampler is None:
            return UncollatedBatch(next(iter(_iterate_stream_batches(loader, ProcessGroup()))).shard, None)
        order = None
        if _is_indexed_loader(loader):
            order = loader.batch_sampler if training else _compute_dev_order(loader)
        items = next(iter(_iterate_rebuilt_loader(loader, order, list, keep_last=not training, num_workers=0)), None)
        if items is None:
            raise TrainerContractError(f"`loader` yielded no {'train' if training else 'dev'} batch.")
        return UncollatedBatch(items, loader.collate_fn)

    def get_dev_source(self, params: Any) -> tuple[Any, Any]:
        loader = self._create_loader(params, False)
        return loader.dataset, loader.collate_fn if _is_indexed_loader(loader) else None

    def _snapshot_loader(self, loader: Any) -> StateSnapshot:
        names = ("dataset", "sampler", "batch_sampler", "generator", "collate_fn")
        is_shared = self._dataset_clone.is_shared
        roots = {"loader": SimpleNamespace(**{name: getattr(loader, name) for name in names})}
        return StateSnapshot(roots, lambda node: is_shared(node) or (node.in_dataset and is_shared_data(node)))

    def _has_stateful_workers(self, loader: Any) -> bool:
        if loader.worker_init_fn or not _is_indexed_loader(loader):
            return True
        attributes, previous_state = self._snapshot_loader(loader), self._generators.get_states()
        loader.dataset[0]
        used_generator = self._generators.get_states()[1] != previous_state[1]
        self._generators.set_states(previous_state)
        return used_generator or any(type(value) in (int, float) for _, _, value in attributes.iterate_assignments())

    def _require_stateless_loader(self, params: Any) -> None:
        """Reject a `loader` that updates a counter on the trainer, because it is called more than once an epoch."""
        with self._generators.use_state({}):
            self._create_loader(params, True)
        scope = VariableScope(vars(self._trainer))
        snapshot = StateSnapshot({"self": scope}, lambda node: node.in_dataset or is_shared_data(node), contents=False)
        with self._generators.use_state({}):
            self._create_loader(params, True)
        for holder, key, value in snapshot.iterate_assignments():
            if isinstance(value, int | float):
                raise TrainerContractError(
                    f"`loader` changes {format_member_path(holder, key)} at each call, but it is called for all trials "
                    "and for validation. To track the epoch, define `set_epoch` on the dataset or the sampler."
                )

    def _create_loader(self, params: Any, training: bool, *seed_and_epoch: int) -> Any:
        """Call the trainer's `loader`. `seed_and_epoch` is given only for a training pass."""
        seed_global_generators(derive_seed("loader", training, *seed_and_epoch))
        self._dataset_clone = self._datasets.copy()
        loader = get_methods(self._trainer).loader(vars(self._dataset_clone.value[0])["dataset"], params, training)
        if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
            raise TrainerContractError(f"`loader` must return a torch DataLoader, not a {type(loader).__name__}.")
        if isinstance(loader.sampler, DistributedSampler) and loader.sampler.num_replicas > 1:
            raise TrainerContractError("headsweep shards each batch itself, so `loader` needs no DistributedSampler.")
        return loader

    def _seed_batches(self, batches: Iterable[Batch], get_seed: Callable[[int], int]) -> Iterator[Batch]:
        """Yield `batches` on the device, reseeding the global generators before each read.

        Reseeding is necessary because the models advance those generators between batches.
        """
        seed_global_generators(get_seed(0))
        for batch_index, batch in enumerate(batches, 1):
            yield Batch(batch.size, to_device(batch.shard, self._device))
            seed_global_generators(get_seed(batch_index))


def _find_epoch_listeners(*components: Any) -> list[Any]:
    """Return the objects that have a `set_epoch` method, including those inside a wrapper such as a Subset."""

    def has_set_epoch(node: ObjectNode) -> bool:
        return hasattr(type(node.value), "set_epoch")

    roots = {"dataset": DatasetHolder(parts=components)}
    nodes = find_objects(roots, lambda node: has_set_epoch(node) or is_shared_data(node))
    return [node.value for node in nodes if has_set_epoch(node)]


def _is_indexed_loader(loader: Any) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _iterate_rebuilt_loader(
    loader: Any, order: Any, collate: Any, keep_last: bool = False, **option_overrides: Any
) -> Iterator[Any]:
    """Iterate over a copy of `loader` that uses `collate`, and `order` as its batch sampler unless that is None."""
    options = {name: getattr(loader, name) for name in ("num_workers", "pin_memory", "worker_init_fn", "generator")}
    options |= option_overrides
    if options["num_workers"]:
        options |= {name: getattr(loader, name) for name in ("timeout", "prefetch_factor", "multiprocessing_context")}
    if order is not None:
        options["batch_sampler"] = order
    elif isinstance(loader.dataset, IterableDataset):
        options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last and not keep_last}
    else:
        options |= {"batch_size": None, "sampler": loader.sampler}
    collates_in_parent = options["num_workers"] and is_collation_on_gpu()
    with prefer_fork():
        batches = iter(DataLoader(loader.dataset, collate_fn=copy.copy if collates_in_parent else collate, **options))
    yield from map(collate, batches) if collates_in_parent else batches


def _iterate_stream_batches(loader: Any, ranks: ProcessGroup, keep_last: bool = False) -> Iterator[Batch]:
    """Return an iterator over the batches of an iterable dataset, or of a dataset of pre-collated batches."""
    if loader.batch_sampler is not None:
        return _iterate_rebuilt_loader(loader, None, partial(_collate_shard, loader.collate_fn, ranks), keep_last)
    batches = _iterate_rebuilt_loader(loader, None, loader.collate_fn)  # Batches may be views of the dataset.
    return (Batch(count_examples(batch), clone_batch(batch)) for batch in batches)


def _collate_shard(collate: Any, ranks: ProcessGroup, examples: Any) -> Batch:
    shard = examples if ranks.size == 1 else examples[ranks.get_shard_slice(len(examples))]
    return Batch(len(examples), collate(shard) if len(shard) else None)


def _limit_samples[Item](batches: Iterable[Item], limit: int | None, get_size: Callable[[Item], int]) -> Iterator[Item]:
    sample_count = 0
    for batch in batches:
        yield batch
        sample_count += get_size(batch)
        if limit and sample_count >= limit:
            return


def _compute_epoch_batch_sizes(loader: Any, params: Any, seed: int) -> list[list[int]]:
    """Return each epoch's batch sizes. They are recomputed only if `set_epoch` changes a dataset or sampler length."""
    components = _find_epoch_listeners(loader.dataset, loader.sampler, loader.batch_sampler)
    epochs: list[list[int]] = []
    lengths = None
    for epoch in range(params.epochs if components else 1):
        seed_global_generators(derive_seed(seed, "batch", epoch + 1, 0))
        for component in components:
            component.set_epoch(epoch)
        previous_lengths, lengths = lengths, [length_hint(x) for x in (loader.dataset, loader.batch_sampler)]
        is_unchanged = lengths == previous_lengths
        epochs.append(epochs[-1] if is_unchanged else _compute_batch_sizes(loader, params.samples_per_epoch))
    return epochs


def _compute_batch_sizes(loader: Any, max_samples: int | None) -> list[int]:
    if _is_indexed_loader(loader):
        sizes: Iterable[int] = map(len, loader.batch_sampler)
    elif loader.batch_size and hasattr(loader.dataset, "__len__"):
        full_batch_count, remainder = divmod(len(loader.dataset), loader.batch_size)
        sizes = [loader.batch_size] * full_batch_count + [remainder] * (remainder > 0 and not loader.drop_last)
    else:
        sizes = (batch.size for batch in _iterate_stream_batches(loader, ProcessGroup()))
    batch_sizes, deadline = [], time.monotonic() + COUNT_TIMEOUT_SECONDS
    for size in _limit_samples(sizes, max_samples, int):
        batch_sizes.append(size)
        if not max_samples and time.monotonic() > deadline:
            raise InputError(
                "data: the schedule needs the number of batches in an epoch, but counting those of `loader` timed out "
                f"after {COUNT_TIMEOUT_SECONDS} s. Define __len__ on the dataset, or set parameters.samples_per_epoch."
            )
    return batch_sizes


def _compute_dev_order(loader: Any) -> list[list[Any]]:
    """Return the example indices of each dev batch, ignoring `drop_last`.

    Raise TrainerContractError if an example is repeated or omitted, because scores would not be comparable.
    """
    sampler = BatchSampler(loader.sampler, loader.batch_size, False) if loader.batch_size else loader.batch_sampler
    total = len(loader.dataset)
    order = [list(indices) for indices in islice(sampler, total + 1)]
    indices = [index for batch in order for index in batch]
    if all(hasattr(index, "__index__") for index in indices):
        indices = [int(index) for index in indices]
    if not len(indices) == len(set(indices)) == total:
        raise TrainerContractError(
            f"With training=False, `loader` must yield each of the {total:,} dev examples once, but it yields "
            f"{len(indices):,} ({len(set(indices)):,} distinct). Use your sampler only when `training` is true."
        )
    return order
