"""Checks that several workers, each with a shard of every batch, train the same model as one worker."""

import math
from collections.abc import Sequence
from contextlib import suppress
from statistics import mean, stdev

import numpy as np
import torch

from headsweep.devices.process_group import ProcessGroup
from headsweep.state.rng import GENERATOR_TYPES
from headsweep.state.snapshot import compute_checksum
from headsweep.state.tensors import collect_tensors
from headsweep.trainer.base import is_overridden
from headsweep.training import checkpoints
from headsweep.training.trial import TrialState
from headsweep.validation.dry_run import SMALL_BATCH_SIZE, DryRun

# The relative tolerance for GPU kernels, and for a trained model, whose small loss amplifies rounding error.
LOOSE_TOLERANCE = 1e-2
SAMPLE_COUNT = 8  # The number of samples of a stochastic loss.
# Two means differ significantly if their distance exceeds this multiple of the sum of their standard deviations.
SIGNIFICANCE_THRESHOLD = 4

type LossPairs = list[tuple[float, float]]


def check_worker_state(dry_run: DryRun) -> str | None:
    """Check that two models have equal state after forward passes on different shards, except norm statistics."""
    if dry_run.worker_count == 1:
        return None
    trials, sample_indices = [dry_run.build_trial(), dry_run.build_trial()], dry_run.sample_indices
    states = []
    for trial, shift in zip(trials, (0, len(sample_indices)), strict=True):
        trial.start_training()
        shard = [(index + shift) % len(dry_run.examples) for index in sample_indices]
        dry_run.compute_loss(trial, shard, training=True)
        norms = [module for module in trial.model.modules() if hasattr(module, "track_running_stats")]
        statistics = {id(buffer) for module in norms for buffer in module.buffers()}
        values = [(node.path, node.value) for node in trial.snapshot.find_overwritten_nodes()]
        values += [(f"model.{name}", value) for name, value in trial.model.state_dict(keep_vars=True).items()]
        arrays = [(path, value) for path, value in values if isinstance(value, torch.Tensor | np.ndarray)]
        states.append({path: compute_checksum(x) for path, x in arrays if x.ndim and id(x) not in statistics})
    name = next((path for path in states[0] | states[1] if states[0].get(path) != states[1].get(path)), None)
    left, right = (dry_run.compute_loss(trial, sample_indices, training=True)[0] for trial in trials)
    if not name and abs(left - right) <= 1e-5 * abs(left):
        return None
    name = name or trials[0].snapshot.find_first_assignment()
    cause = f"the forward pass writes to {name}" if name else "`collate_fn` or the loss keeps state between batches"
    return f"{cause}, and that state would depend on each worker's shard. Set `workers: 1`."


def check_initial_sharding(dry_run: DryRun) -> str | None:
    if dry_run.worker_count == 1:
        return None
    if dry_run.examples.collate is None:
        return "several workers can't shard a pre-collated batch. Give `loader` a batch_size or a batch_sampler."
    tolerance = LOOSE_TOLERANCE if dry_run.device.type == "cuda" else 1e-4
    trial = dry_run.build_trial()
    return _check_loss_pairs(_collect_loss_pairs(dry_run, trial, dry_run.worker_count, with_random=True), tolerance)


def check_current_sharding(trial: TrialState) -> str | None:
    """Check that the loss has not become dependent on the sharding. Every rank runs this check after each epoch.

    `loss` may mutate `trial`, so it runs on a copy. Copying is expensive, so only epochs 2**n and the last are checked.
    """
    context, epoch = trial.context, len(trial.history)
    if (epoch.bit_count() > 1 and epoch < trial.params.epochs) or is_overridden(context.trainer, "noise"):
        return None
    losses = []
    with suppress(Exception):  # The trainer need not support a check's atypical batches.
        dry_run = DryRun(context, trial.trial.params, True, set[str]().add)
        checkpoints.resume_trial(scratch_trial := dry_run.build_trial(), checkpoints.serialize_last_checkpoint(trial))
        losses = _collect_loss_pairs(dry_run, scratch_trial, context.ranks.size, with_random=False)
    first, *others = context.ranks.all_gather(losses)
    for other in others:
        pairs = zip(first, other, strict=True) if len(other) == len(first) else ()
        if not all(_is_close(left, right, LOOSE_TOLERANCE) for (left, _), (right, _) in pairs):
            return (
                "workers get different losses for the same examples and weights, so the loss depends on state "
                "that each has accumulated from its own shards. Set `workers: 1`."
            )
    return _check_loss_pairs(first, LOOSE_TOLERANCE)


def _collect_loss_pairs(dry_run: DryRun, trial: TrialState, rank_count: int, with_random: bool) -> LossPairs:
    """Return (unsharded, sharded) loss pairs. A stochastic loss is included only if its two means differ."""
    count = len(dry_run.examples)
    indices, all_indices = [index % count for index in range(3 * SMALL_BATCH_SIZE - 1)], range(count)
    uneven_shards = [indices[start : start + SMALL_BATCH_SIZE] for start in range(0, len(indices), SMALL_BATCH_SIZE)]
    ranks = range(min(rank_count, count))
    even_shards = [all_indices[ProcessGroup(rank, rank_count).get_shard_slice(count)] for rank in ranks]
    shardings: list[Sequence[Sequence[int]]] = [uneven_shards, even_shards, *_find_extreme_length_shards(dry_run)]
    losses = []
    trial.model.eval()
    # The loss may branch on `model.training`, so both values are checked. Submodules stay in eval mode, because batch
    # norm statistics differ between shards.
    for training in (False, not hasattr(trial.model, "track_running_stats")):
        trial.model.training = training
        for shards in shardings:
            with suppress(Exception):  # For example, a full batch may be too large for one worker.
                unsharded_loss, sharded_loss, is_stochastic = _compute_loss_pair(dry_run, trial, shards, 0)
                if not is_stochastic and math.isfinite(unsharded_loss):
                    losses.append((unsharded_loss, sharded_loss))
                    continue
                if with_random and shards is uneven_shards and not is_overridden(trial.trainer, "noise"):
                    samples = (_compute_loss_pair(dry_run, trial, shards, n + 1)[:2] for n in range(SAMPLE_COUNT))
                    left, right = zip(*samples, strict=True)
                    if abs(mean(left) - mean(right)) > SIGNIFICANCE_THRESHOLD * (stdev(left) + stdev(right)):
                        losses.append((mean(left), mean(right)))
                break  # Sampling a full batch repeatedly is too expensive.
    return losses


def _find_extreme_length_shards(dry_run: DryRun) -> list[list[list[int]]]:
    """Return one shard of the shortest example and one of the longest, or no sharding if all lengths are equal.

    Only the unsharded batch needs padding, so comparing the losses detects unmasked padding.
    """
    examples, lengths = dry_run.examples, {}
    with suppress(Exception), dry_run.original_context.generators.use_state({}):
        for index in range(len(examples)):
            lengths[sum(tensor.numel() for tensor in collect_tensors(examples.create_batch([index]).shard))] = index
    return [[[lengths[min(lengths)]] * 2, [lengths[max(lengths)]] * 2]] if len(lengths) > 1 else []


def _compute_loss_pair(
    dry_run: DryRun, trial: TrialState, shards: Sequence[Sequence[int]], sample_index: int
) -> tuple[float, float, bool]:
    """Return the loss of `shards` as one batch, their loss as separate batches, and whether it is stochastic."""
    batches = [[index for shard in shards for index in shard], *shards]
    (total, count, is_stochastic), *parts = (
        dry_run.compute_loss(trial, indices, training=True, seed=seed if sample_index else 0)
        for seed, indices in enumerate(batches, sample_index * len(batches))
    )
    is_stochastic |= any(isinstance(node.value, GENERATOR_TYPES) for node in trial.snapshot.find_overwritten_nodes())
    return total / count, sum(part[0] for part in parts) / sum(part[1] for part in parts), is_stochastic


def _check_loss_pairs(losses: LossPairs, tolerance: float) -> str | None:
    for unsharded_loss, sharded_loss in losses:
        if not _is_close(unsharded_loss, sharded_loss, tolerance):
            return (
                f"the loss of a batch is {unsharded_loss:.6g}, but {sharded_loss:.6g} when workers shard it. "
                "If the loss uses class weights, a mask or ignore_index, return a (sum, denominator) pair. "
                "Padding must be masked. A loss that compares examples, or is a function of their mean, needs "
                "`workers: 1`."
            )
    return None


def _is_close(left: float, right: float, tolerance: float) -> bool:
    return math.isclose(left, right, rel_tol=tolerance, abs_tol=1e-6)
