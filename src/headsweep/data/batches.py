"""The interface between the training loop and a batch loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headsweep.devices.process_group import ProcessGroup
from headsweep.state.rng import RngState
from headsweep.state.snapshot import Changes
from headsweep.state.tensors import clone_batch, count_examples


class Batch(NamedTuple):
    size: int
    """The number of examples across all ranks."""
    shard: Any
    """This rank's shard on its device, or None if the shard is empty."""


@dataclass
class DataState:
    """The loader state that persists between epochs, and is saved with each trial."""

    draws: RngState = field(default_factory=dict)
    loader: Changes = field(default_factory=list)


@dataclass(frozen=True)
class UncollatedBatch:
    """The examples of one batch before collation, from which smaller batches can be collated."""

    items: Any
    collate: Callable[[list[Any]], Any] | None
    """The collate function, or None if the dataset yields pre-collated batches and `items` is one batch."""

    def __len__(self) -> int:
        return len(self.items) if self.collate else count_examples(self.items)

    def create_batch(self, indices: Sequence[int] | None = None) -> Batch:
        """Collate the examples at `indices` on the CPU. A pre-collated batch is always returned in full."""
        if self.collate is None:
            return Batch(len(self), clone_batch(self.items))
        items = [clone_batch(self.items[index]) for index in (range(len(self)) if indices is None else indices)]
        return Batch(len(items), self.collate(items))


class BatchLoader(ABC):
    @abstractmethod
    def get_batch_sizes(self, params: Any, seed: int) -> list[list[int]]:
        """Return the sizes of the training batches of each epoch."""

    @abstractmethod
    def iterate_train_batches(
        self, params: Any, seed: int, epoch: int, ranks: ProcessGroup, state: DataState
    ) -> Iterator[Batch]:
        """Yield the training batches of `epoch`. Every rank gets a shard of every batch."""

    @abstractmethod
    def iterate_dev_batches(self, params: Any, ranks: ProcessGroup) -> Iterator[tuple[int, Batch]]:
        """Yield (index, dev batch). Ranks take whole batches round-robin, so each example counts exactly once."""

    @abstractmethod
    def sample_examples(self, params: Any, training: bool) -> UncollatedBatch:
        """Return the uncollated examples of one full-size training batch, or of a dev batch if `training` is false."""

    @abstractmethod
    def get_dev_source(self, params: Any) -> tuple[Any, Callable[[list[Any]], Any] | None]:
        """Return the dev dataset, including any wrapper that `loader` adds, and its collate function."""

    def preload_examples(self, keep: bool) -> None:  # noqa: B027
        """Prepare for full passes over the dataset. If `keep` is true, the examples may be cached in memory."""
