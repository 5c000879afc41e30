"""The state that all trials on one worker share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch

from headsweep.core.hashing import derive_seed
from headsweep.core.records import Objective
from headsweep.data.batches import Batch, BatchLoader
from headsweep.data.custom_loader import open_loader
from headsweep.devices.hardware import Hardware
from headsweep.devices.process_group import ProcessGroup
from headsweep.state.clone import CloneFactory, find_shared_generators, get_methods
from headsweep.state.object_graph import DatasetHolder
from headsweep.state.rng import SharedGenerators, generator, seed_global_generators
from headsweep.state.tensors import map_tensors, to_device
from headsweep.trainer.base import Split, Trainer, is_overridden


class PreparedInputs(NamedTuple):
    """This rank's shard of a prepared batch, and the result of `Trainer.noise` for each replicate index."""

    batch: Any
    noise: dict[int, Any]
    size: int

    def get_batch(self, replicate: int) -> Any:
        return self.batch | self.noise[replicate] if self.noise[replicate] else self.batch


@dataclass(frozen=True)
class WorkerContext:
    trainer: Trainer
    """The trainer instance that ran `split`, and that runs `loader`, `prepare` and `noise` for all trials."""
    trainers: CloneFactory[Trainer]
    """The factory for copies of `trainer` in its state after `split`."""
    train: BatchLoader
    dev: BatchLoader
    generators: SharedGenerators
    hardware: Hardware
    ranks: ProcessGroup
    seed: int
    objective: Objective
    code: int = 1
    """The version number of the trainer's source code in this sweep."""
    compares_ranks: bool = True
    """Whether a trial fails when its weights or its loss depend on how batches are sharded."""
    has_replicate_orders: bool = True
    debug: bool = False
    """Whether a trial's exception is raised instead of recorded."""
    gradient_paths: dict[tuple[str, ...], set[str]] = field(default_factory=dict)
    """The cache of `TrialState.find_gradient_paths`."""

    @classmethod
    def open(
        cls, trainer: Trainer, split: Split, hardware: Hardware, ranks: ProcessGroup, seed: int, objective: Objective
    ) -> Self:
        # The datasets are stored on `trainer` so that a state snapshot detects a trial's assignments to their
        # attributes.
        vars(trainer)["split()"] = DatasetHolder(train=split.train, dev=split.dev)
        trainers = CloneFactory(CloneFactory(trainer).copy().value)
        generators = find_shared_generators(trainer)
        train, dev = (open_loader(trainer, dataset, hardware, generators) for dataset in (split.train, split.dev))
        return cls(trainer, trainers, train, dev, generators, hardware, ranks, seed, objective)

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    def get_order_seed(self, replicate: int) -> int:
        """Return the seed that `replicate` uses for the batch order and for the dataset's random number generators."""
        return derive_seed(self.seed, "replicate", replicate) if replicate and self.has_replicate_orders else self.seed

    def prepare_inputs(
        self,
        batch: Batch,
        position: int,
        pack: Sequence[Any],
        replicates: Iterable[int],
        precision: str,
        ranks: ProcessGroup,
    ) -> PreparedInputs | None:
        """Prepare the training batch whose index across all epochs is `position`. Return None for an empty shard."""
        if batch.shard is None:
            return None
        trainer, shard = get_methods(self.trainer), ranks.get_shard_slice(batch.size)
        if not (is_overridden(self.trainer, "prepare") or is_overridden(self.trainer, "noise")):
            return PreparedInputs(batch.shard, {index: {} for index in replicates}, shard.stop - shard.start)
        seed_global_generators(derive_seed(self.seed, "prepare", position, ranks.rank))
        noise = {
            replicate: trainer.noise(batch.size, generator(self.seed, replicate, position)) for replicate in replicates
        }
        noise = to_device(map_tensors(lambda tensor: tensor[shard], noise), self.device)
        with torch.autocast(self.device.type, torch.bfloat16, precision == "bf16"):
            return PreparedInputs(trainer.prepare(batch.shard, pack, training=True), noise, shard.stop - shard.start)
