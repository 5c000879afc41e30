"""Runs a few training steps on a few examples, with the same loop that trains the trials."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headsweep.core.outcomes import Outcome
from headsweep.core.records import Trial
from headsweep.data.batches import Batch, BatchLoader, DataState, UncollatedBatch
from headsweep.devices.process_group import ProcessGroup
from headsweep.state.access_tracking import Listener, track_parameter_reads
from headsweep.state.modes import use_eval_mode
from headsweep.state.rng import RngState, seed_global_generators
from headsweep.state.tensors import clone_batch, count_examples, to_device
from headsweep.trainer.base import Rows, Trainer
from headsweep.training import scoring
from headsweep.training.context import WorkerContext
from headsweep.training.executor import Executor
from headsweep.training.loop import Pack
from headsweep.training.trial import TrialState

SMALL_BATCH_SIZE = 4  # The batch size of a dry run, which is small so that large models are validated quickly.
STEPS_PER_EPOCH = 2  # The step count of each of a dry run's two epochs.


class DryRunError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _FixedBatchLoader(BatchLoader):
    """A loader that yields the same fixed batches in every epoch."""

    def __init__(self, original: BatchLoader, batches: list[Batch], device: torch.device) -> None:
        self._original_loader, self._batches, self._device = original, batches, device

    def get_batch_sizes(self, params: Any, seed: int) -> list[list[int]]:
        """Return the original loader's batch sizes, so that the learning rate schedule matches a real trial's.

        The lists are extended if they have too few steps or epochs for a dry run.
        """
        epochs, step_count = self._original_loader.get_batch_sizes(params, seed), 2 * STEPS_PER_EPOCH
        epochs = [sizes if len(sizes) > step_count else sizes[:1] * step_count + sizes for sizes in epochs]
        return epochs if len(epochs) > 1 else epochs * 2

    def iterate_train_batches(
        self, params: Any, seed: int, epoch: int, ranks: ProcessGroup, state: DataState
    ) -> Iterator[Batch]:
        return (Batch(size, to_device(clone_batch(shard), self._device)) for size, shard in self._batches)

    def iterate_dev_batches(self, params: Any, ranks: ProcessGroup) -> Iterator[tuple[int, Batch]]:
        return enumerate(self.iterate_train_batches(params, 0, 0, ranks, DataState()))

    def sample_examples(self, params: Any, training: bool) -> UncollatedBatch:
        return self._original_loader.sample_examples(params, training)

    def get_dev_source(self, params: Any) -> tuple[Any, Any]:
        return self._original_loader.get_dev_source(params)


class DryRun:
    """A dry run in fp32 on one rank. Unless `is_small`, it uses full batches and scores all of the dev data."""

    def __init__(self, original: WorkerContext, values: dict[str, Any], is_small: bool, on_access: Listener) -> None:
        """Sample the batches. `on_access` receives the name of each parameter that the loader reads."""
        self.original_context, self.context = original, replace(original, ranks=ProcessGroup())
        self.trainer, self.device, self.worker_count = original.trainer, original.device, original.ranks.size
        self.values, self.params = values, original.trainer.Params(**values)
        self._rng_state: RngState = {}
        probe = self._create_trial(self.params)
        with probe.capture_errors(), original.generators.use_state({}):
            self.examples, dev = (
                loader.sample_examples(track_parameter_reads(self.params, on_access), loader is original.train)
                for loader in (original.train, original.dev)
            )
            seed_global_generators(0)
            # Collating full-size batches detects examples with incompatible shapes.
            train_batches, dev_batch = [self.examples.create_batch()] * STEPS_PER_EPOCH, dev.create_batch()
            if is_small:
                count = len(self.sample_indices)
                train_batches = [
                    self.examples.create_batch([(start + offset) % len(self.examples) for offset in range(count)])
                    for start in range(0, STEPS_PER_EPOCH * count, count)
                ]
                dev_batch = dev.create_batch(range(0, len(dev), -(-len(dev) // SMALL_BATCH_SIZE)))
            self._dev = _FixedBatchLoader(original.dev, [dev_batch], self.device)
            train = _FixedBatchLoader(original.train, train_batches, self.device)
            self.context = replace(self.context, train=train, dev=self._dev if is_small else original.dev)
        require_healthy_trial(probe)

    @property
    def sample_indices(self) -> list[int]:
        """The indices of the first few train examples."""
        return list(range(min(SMALL_BATCH_SIZE, len(self.examples))))

    def _create_trial(self, params: Any) -> TrialState:
        return TrialState(self.context, Trial("dry-run", "dry-run", 0, 0, self.values, 0), "fp32", params)

    def build_trial(self, params: Any = None, only_model: bool = False) -> TrialState:
        trial = self._create_trial(params or self.params)
        with trial.capture_errors():
            if only_model:
                with self.context.generators.use_state({}):
                    trial.build_model()
            else:
                trial.build_components()
                trial.require_supported_worker_count(self.worker_count)
        return require_healthy_trial(trial)

    def create_pack(self, trials: Sequence[TrialState], executor: Executor | None = None) -> Pack:
        return Pack(self.context, trials, executor or Executor(self.context))

    def train_epoch(self, trial: TrialState, epoch: int, pack: Pack | None = None) -> float:
        """Train for one epoch and return the mean loss of `trial`. If `pack` is None, it trains alone."""
        losses = (pack or self.create_pack([trial])).train_epoch(epoch)
        return losses[require_healthy_trial(trial)]

    def score_trial(self, trial: TrialState) -> None:
        self.create_pack([trial]).score_trials()
        require_healthy_trial(trial)

    def measure_model(self, trainer: Trainer, model: nn.Module, params: Any, preparer: Trainer | None = None) -> Rows:
        """Measure `model` on the sampled dev batch."""
        ((_, batch),) = self._dev.iterate_dev_batches(params, ProcessGroup())
        with self.context.generators.use_state({}), use_eval_mode(model):
            prepared = scoring.prepare_dev_batch(preparer or self.trainer, batch, 0, [params], self.device)
            seed_global_generators(0)
            return scoring.measure_batch(trainer, model, partial(clone_batch, prepared), batch.size, params)

    def prepare_inputs(self, indices: Sequence[int] | None, pack: Sequence[Any], seed: int = 0) -> Any:
        """Return the train examples at `indices`, prepared as `loss` receives them."""
        seed_global_generators(seed)
        size, shard = self.examples.create_batch(indices)
        return self.context.prepare_inputs(
            Batch(size, to_device(shard, self.device)), seed, pack, [0], "fp32", ProcessGroup()
        )

    @torch.no_grad()
    def compute_loss(
        self, trial: TrialState, indices: Sequence[int], training: bool = False, seed: int = 0
    ) -> tuple[float, float, bool]:
        """Return the loss sum and term count on the train examples at `indices`, and whether the loss is stochastic.

        With a nonzero `seed`, every generator yields different numbers than in the previous call.
        """
        total, count, rng_state = 0.0, 0.0, self._rng_state if seed else {}
        with self.context.generators.use_state(rng_state), nullcontext() if training else use_eval_mode(trial.model):
            inputs = self.prepare_inputs(indices, [trial.params], seed)
            initial_state = self.context.generators.get_states()
            for piece in trial.methods.pieces(inputs.get_batch(0)):
                size = count_examples(piece) if trial.uses_pieces else inputs.size
                loss = trial.compute_loss(piece)
                terms: tuple[Tensor, Any] = scoring.to_sum_and_count(loss, size)
                total, count = total + float(terms[0]), count + float(terms[1])
            return total, count, bool(inputs.noise[0]) or self.context.generators.get_states() != initial_state


def require_healthy_trial(trial: TrialState) -> TrialState:
    if trial.failure:
        raise DryRunError(trial.failure)
    return trial


def is_close(left: float, right: float, device: torch.device) -> bool:
    """Return whether the values are equal up to summation order, which varies more on a GPU."""
    return abs(left - right) <= (1e-2 if device.type == "cuda" else 1e-3) * max(abs(left), abs(right)) + 1e-6
