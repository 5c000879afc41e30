"""Scores models on dev data in fp32, with fixed batches and fixed noise, so that scores are comparable."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headsweep.core.errors import TrainerContractError
from headsweep.core.hashing import derive_seed
from headsweep.core.user_code import format_user_error
from headsweep.data.batches import Batch
from headsweep.data.custom_loader import open_loader
from headsweep.devices.hardware import detect_local_hardware
from headsweep.devices.process_group import ProcessGroup
from headsweep.state.clone import find_shared_generators, get_methods
from headsweep.state.placement import find_host_tensors, move_modules, move_tensors, use_exact_convolutions
from headsweep.state.rng import generator, seed_global_generators
from headsweep.state.tensors import clone_batch, map_tensors, to_device
from headsweep.trainer.base import Rows, Trainer


def to_sum_and_count(loss: Any, example_count: int) -> tuple[Tensor, Any]:
    """Convert `loss` to a (sum, count) pair, which is additive over batches and ranks."""
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()) * example_count, example_count
    if isinstance(loss, tuple | list) and len(loss) == 2:
        total, count = loss
        if isinstance(total, Tensor) and total.numel() == 1:
            if isinstance(count, Real):
                return total.reshape(()), count
            if isinstance(count, Tensor) and count.numel() == 1:
                return total.reshape(()), count.detach().reshape(())
    actual = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"this {type(loss).__name__}"
    raise TrainerContractError(f"`loss` must return one scalar tensor (the mean) or a (sum, count) pair, not {actual}.")


def prepare_dev_batch(
    trainer: Trainer, batch: Batch, batch_index: int, pack: Sequence[Any], device: torch.device
) -> Any:
    seed_global_generators(derive_seed("prepare dev", batch_index))
    noise = to_device(get_methods(trainer).noise(batch.size, generator("dev", batch_index)), device)
    prepared = get_methods(trainer).prepare(batch.shard, pack, training=False)
    return prepared | noise if noise else prepared


def derive_dev_seed(batch_index: int) -> int:
    return derive_seed("dev", batch_index)


@torch.no_grad()
def measure_batch(trainer: Trainer, model: torch.nn.Module, batch: Callable[[], Any], size: int, params: Any) -> Rows:
    """Measure `model` on one batch. `batch` returns a new copy for each use, since the trainer may mutate it."""
    try:
        return _compute_rows(trainer, model, batch, size, params)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        hint = "Dev data is scored without gradients. Decorate a method that needs them with @torch.enable_grad()."
        raise TrainerContractError(f"{format_user_error(error)}. {hint}") from error


def _compute_rows(trainer: Trainer, model: torch.nn.Module, batch: Callable[[], Any], size: int, params: Any) -> Rows:
    measures = get_methods(trainer).measure(model, batch(), params)
    if not isinstance(measures, Mapping):
        raise TrainerContractError(f"`measure` must return a dict of metrics by name, not a {type(measures).__name__}.")
    measures = dict(measures)
    if "dev_loss" not in measures:
        measures["dev_loss"] = to_sum_and_count(get_methods(trainer).loss(model, batch(), params), size)
    rows = {}
    for name, value in measures.items():
        if isinstance(value, tuple) or _is_sum_count_pair(value, size):
            total = torch.as_tensor(value[0]).double().reshape(-1)
            rows[name] = torch.stack([total, torch.zeros_like(total) + value[1]], 1)
            continue
        rows[name] = values = value if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value))
        if values.ndim == 0 or (values.ndim > 1 and name in ("dev_loss", *type(trainer).metrics)):
            raise TrainerContractError(
                f"`measure` returned {name} with shape {tuple(values.shape)}, not one value per example. "
                "Remove the reduction over the batch, or return a (sum, count) pair."
            )
    return rows


def _is_sum_count_pair(value: Any, size: int) -> bool:
    """Return whether `value` is a [sum, count] pair, as opposed to per-example values for a batch of `size`.

    If `size` is 2, the list may be ambiguous. `_concatenate_columns` then decides from the other batches.
    """
    if not isinstance(value, list) or len(value) != 2:
        return False
    return size != 2 or (isinstance(value[0], Tensor) and (value[0].numel() > 1 or not isinstance(value[1], Tensor)))


def replace_non_finite_scores(scores: Mapping[str, Any]) -> dict[str, float | None]:
    """Return `scores` with None in place of each non-finite value."""
    return {name: None if value is None or not isfinite(value) else float(value) for name, value in scores.items()}


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    parts = [part for part in parts if part]
    return {name: _concatenate_columns([part[name] for part in parts]) for name in parts[0]} if parts else {}


def _concatenate_columns(columns: list[Tensor]) -> Tensor:
    # If any column is a (sum, count) pair, a column of length 2 is also a pair.
    if any(column.shape == (1, 2) for column in columns):
        columns = [column.double().view(1, 2) if column.shape == (2,) else column for column in columns]
    return torch.cat(columns)


def score_dataset(
    trainer: Trainer, model: torch.nn.Module, params: Any, dataset: Any, progress: Callable[[int], None]
) -> Rows:
    """Score `model` in this process, on its first GPU if any. `progress` receives the count of scored examples."""
    device = (hardware := detect_local_hardware()).device
    loader = open_loader(trainer, dataset, hardware, find_shared_generators(trainer, dataset=dataset))
    loader.preload_examples(keep=False)
    model, parts, scored_count = move_modules(trainer, model, device).eval(), [], 0

    def score_batch(batch_index: int, batch: Batch) -> Rows:
        with use_exact_convolutions():
            prepared = prepare_dev_batch(trainer, batch, batch_index, [params], device)
            seed_global_generators(derive_dev_seed(batch_index))
            return measure_batch(trainer, model, partial(clone_batch, prepared), batch.size, params)

    for batch_index, batch in loader.iterate_dev_batches(params, ProcessGroup()):
        try:
            rows = score_batch(batch_index, batch)
        except RuntimeError:  # Retry with the trainer's CPU tensor attributes, such as class weights, on `device`.
            if not (host_tensors := find_host_tensors(device, trainer, model)):
                raise
            move_tensors(host_tensors, device)
            rows = score_batch(batch_index, batch)
        parts.append(map_tensors(Tensor.cpu, rows))
        progress(scored_count := scored_count + batch.size)
    return concatenate_rows(parts)
