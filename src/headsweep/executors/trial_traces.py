"""One trial's recorded traces, which stay valid while its Python state is unchanged."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headsweep.core.errors import describe_error
from headsweep.executors.comparison import are_close
from headsweep.executors.stack import StackResult
from headsweep.executors.state_guard import TrialGuard
from headsweep.executors.trace import Trace, record_trace
from headsweep.state.rng import get_torch_rng_state, seed_global_generators
from headsweep.state.snapshot import StateSnapshot
from headsweep.state.tensors import clone_batch
from headsweep.training.trial import TrialState


class StepInput(NamedTuple):
    batch: Any
    size: int
    seed: int


class TrialTraces:
    def __init__(self, trial: TrialState, global_variables: StateSnapshot) -> None:
        self.guard = TrialGuard(trial)
        self.global_variables = global_variables
        """The snapshot of the user's global variables under which the traces are valid."""
        self.by_signature: dict[Hashable, Trace] = {}
        self.seen_signatures: set[Hashable] = set()
        """The signatures of the batches on which the reference step has left the Python state unchanged."""


def record_step(trial: TrialState, guard: TrialGuard, step: StepInput) -> Trace:
    """Record the reference step without changing any tensor of `trial` except its gradients."""
    generators, writable = (
        trial.context.generators,
        [*guard.tensors, *trial.weights, trial.term_count, *trial.loss_totals],
    )
    with _use_step_seed(trial, step):
        (_, *python_states), shared_states = generators.get_states()
        try:
            trace = record_trace(partial(_run_backward, trial, size=step.size), clone_batch(step.batch), writable)
        except Exception as error:
            return Trace(failure=f"under tracing it raised {describe_error(error).splitlines()[0]}")
        (_, *final_python_states), final_shared_states = generators.get_states()
    if (final_python_states, final_shared_states) != (python_states, shared_states):
        return Trace(failure="it draws random numbers outside PyTorch's global generator")
    return trace


def matches_reference_step(trial: TrialState, trace: Trace, step: StepInput, result: StackResult, row: int) -> bool:
    """Return whether the loss, gradients, buffers and RNG state in `row` of `result` match the reference step."""

    def select_row(rows: Tensor | None, slot: int | None) -> Tensor | None:
        return None if rows is None or slot is None else rows[row][tuple(map(slice, trace.layouts[slot].shape))]

    written = [trace.external_tensors[slot] for slot in trace.writes]
    previous = [tensor.clone() for tensor in written]
    try:
        with _use_step_seed(trial, step):
            loss, count, *gradients = _run_backward(trial, clone_batch(step.batch), step.size)
            is_same_state = get_torch_rng_state() == result.rng_states[row]
        actual_loss, actual_count, *actual_gradients = map(select_row, result.outputs, trace.outputs)
        actual_writes = map(select_row, result.writes.values(), trace.writes)
        pairs = zip([loss, count, *written], [actual_loss, actual_count, *actual_writes], strict=True)
        is_equal = is_same_state and are_close(gradients, actual_gradients, trial.precision)
        return is_equal and all(are_close([left], [right], trial.precision) for left, right in pairs)
    except Exception:  # The trial's training step raises the same exception again.
        return False
    finally:
        torch._foreach_copy_(written, previous)


@contextmanager
def _use_step_seed(trial: TrialState, step: StepInput) -> Iterator[None]:
    with trial.track_execution(), trial.context.generators.use_state(dict(trial.rng_state)):
        seed_global_generators(step.seed)
        yield


def _run_backward(trial: TrialState, batch: Any, size: int) -> Sequence[Tensor | None]:
    trial.accumulate_loss(total := trial.compute_gradients(batch, size))
    return [total, trial.term_count, *(weight.grad for weight in trial.weights)]
