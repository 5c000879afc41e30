"""Trains on images in the channels-last layout, in which a CPU's convolutions, pooling and batch norm are faster."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from headsweep.core.errors import describe_error
from headsweep.core.outcomes import FallbackRequest
from headsweep.executors.comparison import are_close
from headsweep.executors.function_mode import StepMode
from headsweep.executors.sequential import SequentialExecutor
from headsweep.state.tensors import clone_batch, get_tensor_versions, map_tensors
from headsweep.training.context import WorkerContext
from headsweep.training.executor import SeedFunction, TrialFunction, Trials, request_retry_on_failure
from headsweep.training.trial import TrialState

# Rounding can change a ReLU's mask or an argmax, so a failed comparison is repeated on another batch.
MAX_ATTEMPT_COUNT = 2
LAYOUT_INDEPENDENT_FUNCTIONS = frozenset(
    """
    conv2d conv_transpose2d batch_norm group_norm max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d
    relu relu_ relu6 leaky_relu gelu silu elu mish hardswish hardsigmoid hardtanh sigmoid tanh
    add add_ sub mul mul_ div neg cat mean sum amax
    size dim numel __len__ __hash__ shape ndim dtype device requires_grad
    """.split()  # noqa: SIM905
)
"""Functions that ignore strides and return no view of an argument. Other functions receive contiguous copies."""
IDENTITY_FUNCTIONS = {"__set__", "grad", "grad_fn", "is_leaf", "requires_grad_", "detach_"}
"""Functions and attributes whose result differs between a tensor and its copy."""

_fallback_reasons: WeakKeyDictionary[TrialState, str | None] = WeakKeyDictionary()
"""Maps each verified trial to the reason why it cannot use channels-last, or to None if it can."""


class ChannelsLastExecutor(SequentialExecutor):
    name = "one trial after another, with channels last"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._converted_trials: dict[TrialState, None] = {}
        self._recent_batches: list[tuple[Any, int]] = []

    def run_trials(
        self, work: TrialFunction, trials: Trials, batch: Any, seed: SeedFunction, training: bool = True
    ) -> None:
        healthy = [trial for trial in trials if not trial.failure]
        super().run_trials(work, healthy, batch, seed, training)
        for trial in healthy if training else ():
            request_retry_on_failure(trial)

    def end_pass(self) -> None:
        """Compare both memory layouts for one trial, and request a fallback for all trials if the results differ."""
        if trials := [trial for trial in self._converted_trials if not trial.failure]:
            sample = trials[len(trials[0].history) % len(trials)]
            if all(failure := self._compare_layouts(sample, *batch) for batch in self._recent_batches):
                for trial in trials:
                    trial.failure = FallbackRequest(str(failure))
        self._converted_trials, self._recent_batches = {}, []

    def _run_backward(self, trial: TrialState, batch: Any, size: int) -> None:
        if batch is not None and trial not in _fallback_reasons:
            _fallback_reasons[trial] = self._compare_layouts(trial, batch, size)
        self.fallback_reason = self.fallback_reason or _fallback_reasons.get(trial)
        if batch is None or _fallback_reasons[trial]:
            return super()._run_backward(trial, batch, size)
        if trial is next(iter(self._converted_trials), trial):
            self._recent_batches = [*self._recent_batches, (clone_batch(batch), size)][-MAX_ATTEMPT_COUNT:]
        self._converted_trials[trial] = None
        with _guard_memory_layout():
            super()._run_backward(trial, map_tensors(_convert_image, batch), size)

    def _compare_layouts(self, trial: TrialState, batch: Any, size: int) -> str | None:
        """Compare the loss and the gradients on a scratch copy of `trial`, and return the reason if they differ."""
        try:
            with trial.track_execution(), self._context.generators.preserve_states():
                scratch = TrialState(trial.context, trial.trial, trial.precision)
                rng_state = self._context.generators.get_states()
                scratch.build_components()
                scratch.start_training()
                results = _run_both_layouts(scratch, batch, size, rng_state)
                # In fp32, rounding often changes a ReLU mask or an argmax, and with it a gradient by up to about 1%. A
                # small mismatch is therefore checked again in fp64.
                if not _are_results_close(results, trial.precision) and _are_results_close(results, "bf16"):
                    scratch.model.double()
                    double_batch = map_tensors(lambda x: x.double() if x.is_floating_point() else x, batch)
                    results = _run_both_layouts(scratch, double_batch, size, rng_state)
        except Exception as error:
            return f"with channels last it raised {describe_error(error).splitlines()[0]}"
        return None if _are_results_close(results, trial.precision) else "its gradients differ with channels last"


def _run_both_layouts(trial: TrialState, batch: Any, size: int, rng_state: Any) -> list[list[Tensor | None]]:
    """Return the loss and the gradients in the default layout, and then in channels last."""
    results, converted = [], map_tensors(_convert_image, clone_batch(batch))
    for images, mode in ((clone_batch(batch), nullcontext()), (converted, _guard_memory_layout())):
        trial.context.generators.set_states(rng_state)
        with mode:
            loss = trial.compute_gradients(images, size)
        results.append([loss, *(weight.grad for weight in trial.weights)])
    return results


def _are_results_close(results: list[list[Tensor | None]], precision: str) -> bool:
    expected, actual = results
    return are_close(expected[:1], actual[:1], precision) and are_close(expected[1:], actual[1:], precision)


class _LayoutGuard(StepMode):
    """Passes contiguous copies to functions that depend on the memory layout, such as `view` and random fills."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[tuple[Tensor, Tensor, list[int]]] = []
        """Tuples of a channels-last tensor, its contiguous copy, and their version counters at the time of the copy."""
        self._has_identity_use = False

    def handle_call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if name in LAYOUT_INDEPENDENT_FUNCTIONS:
            return function(*args, **kwargs)
        if function is torch.nn.functional.dropout and args and _is_channels_last(args[0]):
            result = function(copy := args[0].contiguous(), *args[1:], **kwargs)
            if kwargs.get("inplace"):
                return args[0].copy_(result)
            return args[0] if result is copy else _convert_image(result, force=True)
        copy_count = len(self._copies)
        args, kwargs = map_tensors(self._make_tensor_contiguous, (args, kwargs))
        self._has_identity_use |= name in IDENTITY_FUNCTIONS and len(self._copies) > copy_count
        return function(*args, **kwargs)

    def _make_tensor_contiguous(self, tensor: Tensor) -> Tensor:
        if not _is_channels_last(tensor) or isinstance(tensor, torch.nn.Parameter):
            return tensor
        self._copies.append((tensor, copy := tensor.contiguous(), get_tensor_versions([tensor, copy])))
        return copy

    def require_no_aliasing(self) -> None:
        """Raise RuntimeError if the step mutated an image tensor or its copy, or used their autograd attributes.

        Values are also compared, because writes through `.data` or NumPy do not increment the version counter.
        """
        for image, copy, initial_versions in self._copies:
            is_hooked = copy._backward_hooks or copy.retains_grad
            if is_hooked or get_tensor_versions([image, copy]) != initial_versions or not torch.equal(image, copy):
                raise RuntimeError("an image or a view of it is mutated in place, or has a hook")
        if self._has_identity_use:
            raise RuntimeError("the autograd attributes of an image are used")


@contextmanager
def _guard_memory_layout() -> Iterator[None]:
    with _LayoutGuard() as guard:
        yield
    guard.require_no_aliasing()


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _convert_image(tensor: Tensor, force: bool = False) -> Tensor:
    """Convert an image `tensor` to channels-last. Unlike `contiguous`, `to` also sets a single channel's strides."""
    is_image = tensor.ndim == 4 and tensor.layout == torch.strided and tensor.is_contiguous()
    return tensor.to(memory_format=torch.channels_last) if is_image and (force or not tensor.requires_grad) else tensor
