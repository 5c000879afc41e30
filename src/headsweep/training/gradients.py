"""Averages the gradients of a pack's trials across ranks, and checks that all ranks have equal weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from headsweep.devices.process_group import ProcessGroup
from headsweep.training.trial import TrialState, get_safe_divisor


@torch.no_grad()
def average_gradients(ranks: ProcessGroup, trials: Sequence[TrialState]) -> list[TrialState]:
    """Average gradients, weighted by each rank's `term_count`. Return the trials that failed on no rank.

    `grad` stays None for a weight that has no gradient on any rank. The flags that mark which gradients exist are
    reduced on the CPU to avoid a GPU synchronization.
    """
    flags = [[bool(trial.failure), *_iterate_gradient_flags(trial.weights)] for trial in trials]
    shared = torch.tensor([flag for row in flags for flag in row], dtype=torch.int32)
    ranks.all_reduce(shared)
    healthy_trials, sparse = list[TrialState](), list[tuple[TrialState, Tensor]]()
    dense: dict[torch.dtype, list[tuple[TrialState, Tensor]]] = defaultdict(list)
    for trial, part in zip(trials, shared.split([len(row) for row in flags]), strict=True):
        failed, *used = part.tolist()
        if not failed:
            healthy_trials.append(trial)
            for weight, is_dense, is_sparse in zip(trial.weights, used[::2], used[1::2], strict=True):
                if is_dense or is_sparse:
                    (dense[weight.dtype] if is_dense else sparse).append((trial, weight))
    if not healthy_trials:
        return healthy_trials

    totals: dict[TrialState, Tensor] = {}
    for dtype in [torch.float32, *(dtype for dtype in dense if dtype != torch.float32)]:
        parts = [_ensure_dense_gradient(weight).reshape(-1) * trial.term_count for trial, weight in dense[dtype]]
        counts = [] if totals else [trial.term_count.reshape(1) for trial in healthy_trials]
        flat = torch.cat([*parts, *counts])
        ranks.all_reduce(flat)
        sums = flat.split([len(part) for part in (*parts, *counts)])
        if not totals:
            totals = {trial: get_safe_divisor(sums[index][0]) for index, trial in enumerate(healthy_trials, len(parts))}
        for (trial, weight), total in zip(dense[dtype], sums, strict=False):
            torch.div(total.view(weight.shape), totals[trial], out=weight.grad)
    if sparse:  # NCCL cannot reduce sparse tensors.
        local_values = [
            None if weight.grad is None else (weight.grad * trial.term_count).cpu() for trial, weight in sparse
        ]
        for (trial, weight), *gradients in zip(sparse, *ranks.all_gather(local_values), strict=True):
            first, *others = (gradient for gradient in gradients if gradient is not None)
            weight.grad = sum(others, first).to(weight.device) / totals[trial]
    return healthy_trials


def average_stacked_gradients(
    ranks: ProcessGroup, gradients: Sequence[Tensor | None], counts: Tensor
) -> list[Tensor | None]:
    """Average `gradients` across ranks with one all-reduce, weighted by each rank's loss term `counts`.

    Each gradient has the shape (trial_count, ...), and `counts` has the shape (trial_count,).
    """
    parts = [rows.reshape(len(rows), -1) * counts[:, None] for rows in gradients if rows is not None]
    matrix = torch.cat([*parts, counts[:, None]], 1)
    ranks.all_reduce(matrix)
    means = iter((matrix[:, :-1] / get_safe_divisor(matrix[:, -1:])).split([part.shape[1] for part in parts], 1))
    return [None if rows is None else next(means).reshape(rows.shape).to(rows.dtype) for rows in gradients]


@torch.no_grad()
def broadcast_model_state(ranks: ProcessGroup, model: nn.Module) -> str | None:
    """Broadcast rank 0's parameters and buffers, because batch norm statistics differ between ranks.

    Return the name of the first trainable weight of `model` that differed from its value on rank 0, or None.
    """
    mismatched_name = None
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_compared = ranks.rank and tensor.requires_grad and tensor.numel() and not tensor.is_sparse
        local_tensor = tensor.clone() if is_compared else None
        ranks.broadcast(tensor)
        if local_tensor is not None:
            tolerance = max(1e-4, 8 * torch.finfo(local_tensor.dtype).eps)  # Rounding depends on a node's hardware.
            if (local_tensor - tensor).abs().max() > tolerance * local_tensor.abs().max():
                mismatched_name = mismatched_name or name
    return mismatched_name


def _iterate_gradient_flags(weights: Sequence[Tensor]) -> Iterator[bool]:
    for weight in weights:
        yield from (False, False) if weight.grad is None else (not weight.grad.is_sparse, weight.grad.is_sparse)


def _ensure_dense_gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    elif weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
    return weight.grad
