"""Finds the call that produces a checkpoint's score, and binds its arguments to the tensors of a batch."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, permutations
from typing import Any

import torch
from torch import Tensor, nn

from headsweep.core.errors import InputError
from headsweep.inference.call_recorder import LayoutTracker, RecordedCall, record_calls
from headsweep.inference.comparison import are_outputs_close, are_values_equal
from headsweep.state.clone import get_methods
from headsweep.state.object_graph import get_root_attribute
from headsweep.state.rng import seed_global_generators
from headsweep.state.tensors import clone_batch, collect_tensors, map_tensors
from headsweep.trainer.base import Checkpoint, Trainer
from headsweep.trainer.scored_call import CALL, SINGLE_INPUT, ScoredCall, index_objects, select_row_outputs

MAX_PERMUTATION_COUNT = 24


class UnboundArgumentError(Exception):
    """An argument is neither a tensor of the batch nor a constant."""


@dataclass(frozen=True)
class InputSource:
    leaf_index: int
    """The index of the tensor in a prepared batch."""
    dtype: str
    row_shape: list[int] | None
    """The shape of one row if the trainer reshapes the tensor before the call, or else None."""
    axis_order: list[int] | None = None
    """The axis permutation that the trainer applies before the call, or None if there is none."""

    def select_tensor(self, batch: Any) -> Tensor:
        leaf = collect_tensors(batch)[self.leaf_index].to(getattr(torch, self.dtype))
        leaf = leaf if self.axis_order is None else leaf.permute(self.axis_order)
        return leaf if self.row_shape is None else leaf.reshape(len(leaf), *self.row_shape)


@dataclass(frozen=True)
class CallObservation:
    call: ScoredCall
    sources: dict[str, InputSource]
    outputs: dict[str, Tensor]
    rng_state: Tensor
    follows_host_read: bool
    failure: str | None = None
    """The error message if the arguments could not be bound, in which case `call` is assumed to take one input."""


class CallObserver:
    def __init__(self, trainer: Trainer, model: nn.Module, params: Any, checkpoint: Checkpoint) -> None:
        self._trainer, self._model, self._params, header = trainer, model, params, checkpoint["headsweep"]
        self._metric = header["metric"]
        objects = index_objects(trainer, model)
        self._paths = {id(value): path for path, value in objects.items()}
        modules = [value for value in objects.values() if isinstance(value, nn.Module)]
        self._modules = {module for module in modules if next(module.parameters(), None) is not None} | {model}
        self._changed_attributes = {get_root_attribute(path) for path, *_ in header.get("attributes", [])}

    def observe_call(self, batch: Any, row_count: int) -> CallObservation:
        """Return the call that produces the score of `batch`. Raise InputError if no single module produces it."""
        calls, method = self._record_scoring(batch)
        calls = [call for call in calls if self._is_trained(call.module)] or calls
        if len({call.module for call in calls}) > 1:
            calls = [call for call in calls if self._affects_score(call.module, batch, method)] or calls
        if not calls:
            raise InputError(f"`{method}` calls no module of the trainer or the model.")
        first, *others = observations = [self._bind_arguments(call, batch, row_count) for call in calls]
        if others and not all(_is_repetition(first, observation) for observation in others):
            if first.failure or not all(other.failure and other.call.module.startswith("model") for other in others):
                names = ", ".join(dict.fromkeys(format_call(observation.call) for observation in observations))
                raise InputError(f"`{method}` combines several calls ({names}), so no single call gives the score.")
            # For chained calls such as head(encoder(x)), `model(x)` must return the output of the last call.
            first = replace(first, call=replace(first.call, module="model", method=CALL), outputs=others[-1].outputs)
        if not first.outputs:
            type_name = type(calls[-1].output).__name__
            raise InputError(
                f"{format_call(first.call)} returns a {type_name}, with no tensor whose first axis has the batch "
                f"size, {row_count}."
            )
        return first if first.failure else self._drop_unused_inputs(first, batch, row_count)

    def _record_scoring(self, batch: Any) -> tuple[list[RecordedCall], str]:
        for method in ("measure", "loss"):
            copy = clone_batch(batch)
            tracker = LayoutTracker(collect_tensors(copy))
            result, calls = record_calls(partial(self._run_method, method, copy), self._modules, tracker)
            if calls and (method == "loss" or self._metric != "dev_loss" or "dev_loss" in result):
                break
        # A TorchFunctionMode disables some fused kernels, so the outputs are recorded again without `tracker`.
        _, untracked = record_calls(partial(self._run_method, method, clone_batch(batch)), self._modules)
        return [replace(call, output=x.output) for call, x in zip(calls, untracked, strict=True)], method

    def _run_method(self, method: str, batch: Any) -> Any:
        seed_global_generators(0)
        return getattr(get_methods(self._trainer), method)(self._model, batch, self._params)

    def _is_trained(self, module: nn.Module) -> bool:
        path = self._paths[id(module)]
        return path.startswith("model") or get_root_attribute(path) in self._changed_attributes

    def _affects_score(self, module: nn.Module, batch: Any, method: str) -> bool:
        def compute_score() -> dict[str, Tensor]:
            result = self._run_method(method, clone_batch(batch))
            score = result.get(self._metric, result) if isinstance(result, Mapping) else result
            return dict(enumerate(map(Tensor.double, collect_tensors(score))))  # type: ignore[arg-type]

        with suppress(Exception):
            if not (expected := compute_score()):
                return True
            for factor in (-1e3, 1e3, torch.nan):
                with module.register_forward_hook(partial(_scale_output, factor)):
                    if not are_outputs_close(expected, compute_score()):
                        return True
            # A direct method call does not trigger forward hooks.
            return any(x.method != CALL for x in record_calls(compute_score, {module})[1])
        return True

    def _bind_arguments(self, recorded: RecordedCall, batch: Any, row_count: int) -> CallObservation:
        call = ScoredCall(self._paths[id(recorded.module)], recorded.method)
        outputs = select_row_outputs(recorded.output, row_count)
        observation = CallObservation(call, {}, outputs, recorded.rng_state, recorded.follows_host_read)
        function = getattr(recorded.module, "forward" if recorded.method == CALL else recorded.method)
        parameter_names = [x.name for x in inspect.signature(function).parameters.values() if x.kind < x.VAR_POSITIONAL]
        sources: dict[str, InputSource] = {}

        def encode_argument(value: Any, name: str) -> dict[str, Any]:
            if isinstance(value, Tensor):
                if id(value) in self._paths:
                    return {"attribute": self._paths[id(value)]}
                if (leaf_index := recorded.leaf_indices[id(value)]) is None:
                    raise UnboundArgumentError(f"its argument `{name}` is computed outside the model")
                if (source := _find_source(recorded.values[id(value)], batch, leaf_index, row_count)) is None:
                    raise UnboundArgumentError(f"the first axis of its argument `{name}` is not the batch axis")
                name = name if name not in sources else f"{name}_{len(sources)}"
                sources[name] = source
                return {"input": name}
            if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
                return {"dict": {key: encode_argument(item, key) for key, item in value.items()}}
            if type(value) in (list, tuple):
                items = [encode_argument(item, f"{name}_{index}") for index, item in enumerate(value)]
                return {type(value).__name__: items}
            if recorded.follows_host_read and type(value) in (bool, int, float):
                raise UnboundArgumentError(f"its argument `{name}` may be computed from a tensor's value in Python")
            if value is None or type(value) in (bool, int, float, str):
                return {"value": value}
            raise UnboundArgumentError(f"its argument `{name}` is a {type(value).__name__}")

        def get_argument_name(key: str) -> str:
            if not key.isdigit():
                return key
            return parameter_names[int(key)] if int(key) < len(parameter_names) else f"input_{key}"

        try:
            arguments = {
                key: encode_argument(value, get_argument_name(key)) for key, value in recorded.arguments.items()
            }
        except UnboundArgumentError as error:
            return replace(observation, failure=f"{format_call(call)} cannot be repeated, because {error}.")
        return replace(observation, call=replace(call, arguments=arguments), sources=sources)

    def _drop_unused_inputs(self, observation: CallObservation, batch: Any, row_count: int) -> CallObservation:
        """Drop the optional inputs of the call, such as `labels`, that do not affect its per-example outputs."""

        def reproduces_outputs(call: ScoredCall, inputs: dict[str, Tensor]) -> bool:
            with suppress(Exception):
                torch.set_rng_state(observation.rng_state)
                output = call.bind(self._trainer, self._model)(*(inputs[name].clone() for name in call.input_names))
                actual = select_row_outputs(output, row_count)
                expected = list(observation.outputs.values())
                return len(actual) == len(expected) and all(map(torch.equal, expected, actual.values()))
            return False

        call = observation.call
        inputs = {name: source.select_tensor(batch) for name, source in observation.sources.items()}
        for name, tensor in inputs.items():
            reduced = replace(call, arguments=_replace_input({"dict": call.arguments}, name, None)["dict"])
            # Constant inputs are tried because an all-ones mask has no effect on a batch without padding.
            last_zeroed = tensor.index_fill(-1, torch.tensor(tensor.shape[-1] - 1), 0)
            variants = (tensor.roll(1, 0), torch.zeros_like(tensor), torch.ones_like(tensor), last_zeroed)
            is_unused = reduced.input_names and all(reproduces_outputs(call, inputs | {name: x}) for x in variants)
            call = reduced if is_unused and reproduces_outputs(reduced, inputs) else call
        sources = {name: observation.sources[name] for name in call.input_names}
        if len(sources) == 1:
            ((name, source),) = sources.items()
            call = replace(call, arguments=_replace_input({"dict": call.arguments}, name, SINGLE_INPUT)["dict"])
            sources = {SINGLE_INPUT: source}
        return replace(observation, call=call, sources=sources)


def _is_repetition(first: CallObservation, other: CallObservation) -> bool:
    is_same_call = (other.call, other.sources, other.failure) == (first.call, first.sources, None)
    return is_same_call and are_values_equal(first.outputs, other.outputs)


def format_call(call: ScoredCall) -> str:
    path = call.module.replace("._modules['", ".").replace("']", "")
    return f"{path}{'' if call.method == CALL else f'.{call.method}'}(...)"


def _scale_output(factor: float, module: nn.Module, inputs: Any, output: Any) -> Any:
    return map_tensors(lambda tensor: tensor * factor if tensor.is_floating_point() else tensor, output)


def _find_source(value: Tensor, batch: Any, leaf_index: int, row_count: int) -> InputSource | None:
    """Find the cast, permutation and reshape that convert the tensor at `leaf_index` of `batch` into `value`."""
    leaf, dtype = collect_tensors(batch)[leaf_index], str(value.dtype).removeprefix("torch.")
    if not (value.shape[:1] == leaf.shape[:1] == (row_count,) and value.numel() == leaf.numel()):
        return None
    for order in islice(permutations(range(1, leaf.ndim)), MAX_PERMUTATION_COUNT):
        row_shape = list(value.shape[1:]) if value.shape != leaf.permute(0, *order).shape else None
        source = InputSource(leaf_index, dtype, row_shape, None if list(order) == sorted(order) else [0, *order])
        if torch.allclose(source.select_tensor(batch), value, rtol=0, atol=0, equal_nan=True):
            return source
    return None


def _replace_input(argument: dict[str, Any], name: str, new_name: str | None) -> dict[str, Any]:
    """Rename the input `name` in `argument` to `new_name`.

    If `new_name` is None, a keyword argument or dict entry is removed, and a positional argument becomes None.
    """
    ((kind, content),) = argument.items()
    if argument == {"input": name}:
        return {"input": new_name} if new_name else {"value": None}
    if kind == "dict":
        retained = {key: x for key, x in content.items() if new_name or key.isdigit() or x != {"input": name}}
        return {kind: {key: _replace_input(item, name, new_name) for key, item in retained.items()}}
    return {kind: [_replace_input(item, name, new_name) for item in content]} if kind in ("list", "tuple") else argument
