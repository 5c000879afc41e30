"""Verifies on dev data that a checkpoint reproduces its score, and that its predictor computes the scored outputs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headsweep.core.errors import InputError
from headsweep.core.user_code import trainer_code
from headsweep.data.batches import Batch, BatchLoader
from headsweep.data.custom_loader import open_loader
from headsweep.devices.hardware import Hardware, detect_local_hardware
from headsweep.devices.process_group import ProcessGroup
from headsweep.inference.call_binding import CallObservation, CallObserver, format_call
from headsweep.inference.comparison import are_outputs_close
from headsweep.inference.predictor import ArraySpec, Predictor, PredictorSpec
from headsweep.inference.raw_data import find_columns, has_transformed_arrays
from headsweep.state.clone import CloneFactory, find_shared_generators, get_methods
from headsweep.state.rng import preserve_global_rng_state, seed_global_generators
from headsweep.state.tensors import clone_batch
from headsweep.trainer import kept
from headsweep.trainer.base import Checkpoint, Trainer, is_overridden
from headsweep.trainer.scored_call import SINGLE_INPUT, index_objects, select_row_outputs
from headsweep.training import scoring

CPU = torch.device("cpu")
SAMPLE_SIZES = (7, 5)  # The sizes are uncommon, so that no other axis is mistaken for the batch axis.
MAX_SHAPE_SAMPLE_COUNT = 32
SCORE_TOLERANCE, CROSS_DEVICE_SCORE_TOLERANCE = 1e-3, 2e-2
HINT = "Move that computation into the model or into `prepare`, or add a `predictor` classmethod to the trainer."


def verify_score(checkpoint: Checkpoint, trainer: Trainer, dev: Any) -> None:
    """Raise InputError unless the restored checkpoint gets its recorded score on `dev`."""
    header = checkpoint["headsweep"]
    if header.get("refit") or (expected := checkpoint["history"][-1].get(metric := header["metric"])) is None:
        return
    with _restore_copy(checkpoint, trainer) as (copy, model, params):
        rows = scoring.score_dataset(copy, model, params, dev, lambda _: None)
        actual = get_methods(copy).summarise(rows, params)[metric]
    is_same_device = header.get("device", "cpu") == detect_local_hardware().device.type == "cpu"
    tolerance = SCORE_TOLERANCE if is_same_device else CROSS_DEVICE_SCORE_TOLERANCE
    if math.isclose(actual, expected, rel_tol=tolerance, abs_tol=1e-6):
        return
    if is_same_device or not _is_score_random(checkpoint, trainer, dev):  # RNG streams differ by device.
        raise InputError(
            f"The restored checkpoint gets {metric} {actual:.6g} on the dev data, where its trial got {expected:.6g}. "
            "Either the trainer's code or files have changed, or it scores state that the checkpoint lacks. "
            "Create all scored state in `model`, or implement `checkpoint` and `restore`."
        )


def restore_tensors(checkpoint: Checkpoint, trainer: Trainer) -> dict[str, Tensor]:
    """Return the tensors of the restored model, by path."""
    with _restore_copy(checkpoint, trainer) as (_, model, _):
        return {path: x.to_dense() for path, x in index_objects(None, model).items() if isinstance(x, Tensor)}


def create_verified_predictor(checkpoint: Checkpoint, trainer: Trainer, dev: Any) -> tuple[Predictor, dict[str, Any]]:
    """Return the predictor and example inputs. Raise InputError, with a hint, if it cannot be deployed."""
    with _restore_copy(checkpoint, trainer) as (copy, model, params):
        batches = _sample_batches(copy, dev, params)
        observations = _observe_calls(CallObserver(copy, model, params, checkpoint), copy, batches, dev, params)
        spec = _create_spec(copy, observations)
        examples = [select_inputs(copy, spec, batch, 0, params) for batch in batches]
        if has_tensor_inputs := all(isinstance(value, Tensor) for value in examples[0].values()):
            spec = _add_input_specs(copy, spec, examples, dev, params)
    with trainer_code("Loading the predictor"), preserve_global_rng_state(), torch.no_grad():
        predictor = Predictor(type(trainer), checkpoint, spec)
        if has_tensor_inputs:
            predictor.spec = replace(spec, output_names=_find_output_names(predictor, batches, examples))
        for index, inputs in enumerate(examples):
            if is_overridden(trainer, "predictor"):
                predictor.predict(clone_batch(inputs))
            else:
                _verify_outputs(predictor, inputs, observations[index], [item.outputs for item in observations])
    predictor.add_self_test()
    return predictor, examples[0]


def _observe_calls(
    observer: CallObserver, trainer: Trainer, batches: list[Batch], dev: Any, params: Any
) -> list[CallObservation]:
    """Return the call that produces each batch's score, or [] if there is none and `predictor` is overridden."""
    is_custom = is_overridden(trainer, "predictor")
    try:
        observations = [observer.observe_call(_prepare_batch(trainer, batch, params), batch.size) for batch in batches]
        if not is_custom and observations[0].follows_host_read:  # A rare batch may take a different branch.
            for batch in _iterate_batches(trainer, dev, params):
                if batch.size > 1:
                    observation = observer.observe_call(_prepare_batch(trainer, batch, params), batch.size)
                    _create_spec(trainer, [observations[0], observation])  # Raises InputError if the two calls differ.
    except InputError as error:
        if not is_custom:
            raise InputError(f"{error} {HINT}") from None
        return []
    return observations


def _add_input_specs(
    trainer: Trainer, spec: PredictorSpec, examples: list[dict[str, Any]], dev: Any, params: Any
) -> PredictorSpec:
    """Return a copy of `spec` with the fields `inputs`, `transforms_arrays` and `columns` set."""
    pair_inputs = [select_inputs(trainer, spec, batch, 0, params) for batch in _sample_pairs(trainer, dev, params)]
    specs = {name: _describe_input(type(trainer), name, examples + pair_inputs) for name in examples[0]}
    transforms_arrays = has_transformed_arrays(trainer.data.path, _iterate_inputs(trainer, spec, dev, params))
    columns = find_columns(trainer, _iterate_inputs(trainer, spec, dev, params))
    return replace(spec, inputs=specs, transforms_arrays=transforms_arrays, columns=columns)


def _find_output_names(predictor: Predictor, batches: list[Batch], examples: list[dict[str, Any]]) -> list[str]:
    """Return the outputs that have one row per example in all of `batches`."""
    first, *others = (
        select_row_outputs(predictor.function(*clone_batch(inputs).values()), batch.size)
        for batch, inputs in zip(batches, examples, strict=True)
    )
    return [name for name in first if all(name in outputs for outputs in others)]


def _verify_outputs(
    predictor: Predictor, inputs: dict[str, Any], observation: CallObservation, scored_outputs: list[dict[str, Tensor]]
) -> None:
    def predict_rows(batch: dict[str, Any]) -> dict[int, Tensor]:
        torch.set_rng_state(observation.rng_state)
        return dict(enumerate(predictor.predict(clone_batch(batch)).values()))

    expected = [x for name, x in observation.outputs.items() if all(name in outputs for outputs in scored_outputs)]
    if not are_outputs_close(dict(enumerate(expected)), actual := predict_rows(inputs)):
        raise InputError(
            f"{format_call(observation.call)}, restored from the checkpoint alone, does not give the outputs that "
            f"were scored. Scoring changes its weights, its mode or its inputs. {HINT}"
        )
    if predictor.spec.inputs and (row_count := len(expected[0])) > 2:
        rows = torch.arange(row_count).clamp(max=1)
        repeated = predict_rows({name: value[rows] for name, value in inputs.items()})
        has_same_shapes = all(repeated[key].shape == output.shape for key, output in actual.items())
        if has_same_shapes and not are_outputs_close(
            actual, {key: torch.cat([output[:2], actual[key][2:]]) for key, output in repeated.items()}
        ):
            raise InputError(
                f"The output of {format_call(observation.call)} for one example depends on the others in its batch, "
                "as with track_running_stats=False. Remove that dependence, or add a `predictor` classmethod."
            )


def select_inputs(trainer: Trainer, spec: PredictorSpec, batch: Batch, batch_index: int, params: Any) -> dict[str, Any]:
    """Return the predictor's inputs for a dev batch that has not been passed to `prepare`."""
    if not spec.sources:
        return {SINGLE_INPUT: get_methods(trainer).predictor_input(clone_batch(batch.shard), params)}
    prepared = _prepare_batch(trainer, batch, params, batch_index)
    return {name: source.select_tensor(prepared) for name, source in spec.sources.items()}


def _create_spec(trainer: Trainer, observations: list[CallObservation]) -> PredictorSpec:
    if not observations:
        return PredictorSpec()
    first = observations[0]
    if is_overridden(trainer, "predictor") or is_overridden(trainer, "predictor_input"):
        takes_one_input = first.failure or len(first.sources) == 1
        return PredictorSpec(first.call if takes_one_input else type(first.call)(first.call.module))
    if failure := next((item.failure for item in observations if item.failure), None):
        raise InputError(f"{failure} {HINT}")
    if any((item.call, item.sources) != (first.call, first.sources) for item in observations):
        raise InputError(f"The arguments of {format_call(first.call)} depend on the batch in Python code. {HINT}")
    return PredictorSpec(first.call, first.sources)


def _describe_input(cls: type[Trainer], name: str, examples: list[dict[str, Tensor]]) -> ArraySpec:
    """Return the spec of the input `name`. An axis is dynamic if it is in `cls.free_axes` or its size varies."""
    sizes_by_axis = zip(*(inputs[name].shape for inputs in examples), strict=False)
    varying_axes = [axis for axis, sizes in enumerate(sizes_by_axis) if len(set(sizes)) > 1]
    return ArraySpec.from_array(examples[0][name], [*cls.free_axes, *varying_axes])


@contextmanager
def _restore_copy(checkpoint: Checkpoint, trainer: Trainer) -> Iterator[tuple[Trainer, Any, Any]]:
    """Yield a copy of the trainer with the checkpoint restored, the model and the parameters."""
    with trainer_code("Verifying the checkpoint"), preserve_global_rng_state(), torch.no_grad():
        copy, params = CloneFactory(trainer).copy().value, trainer.Params(**checkpoint["headsweep"]["params"])
        kept.restore_kept_values(copy, checkpoint)
        with find_shared_generators(copy).preserve_states():
            yield copy, get_methods(copy).restore(checkpoint, params).eval(), params


def open_cpu_loader(trainer: Trainer, dataset: Any) -> BatchLoader:
    return open_loader(trainer, dataset, Hardware(CPU, 1), find_shared_generators(trainer))


def _prepare_batch(trainer: Trainer, batch: Batch, params: Any, batch_index: int = 0) -> Any:
    return scoring.prepare_dev_batch(trainer, Batch(batch.size, clone_batch(batch.shard)), batch_index, [params], CPU)


def _iterate_batches(trainer: Trainer, dev: Any, params: Any) -> Iterator[Batch]:
    yield from (batch for _, batch in open_cpu_loader(trainer, dev).iterate_dev_batches(params, ProcessGroup()))


def _iterate_inputs(trainer: Trainer, spec: PredictorSpec, dev: Any, params: Any) -> Iterator[dict[str, Any]]:
    return (select_inputs(trainer, spec, batch, 0, params) for batch in _iterate_batches(trainer, dev, params))


def _sample_batches(trainer: Trainer, dev: Any, params: Any) -> list[Batch]:
    loader = open_cpu_loader(trainer, dev)
    if (examples := loader.sample_examples(params, training=False)).collate is None:
        return [
            batch
            for (_, batch), _ in zip(loader.iterate_dev_batches(params, ProcessGroup()), SAMPLE_SIZES, strict=False)
        ]
    first, second = SAMPLE_SIZES
    ranges = range(first), range(first, first + second)
    return [examples.create_batch([index % len(examples) for index in indices]) for indices in ranges]


def _sample_pairs(trainer: Trainer, dev: Any, params: Any) -> Iterator[Batch]:
    """Yield batches that each repeat one example, to detect the axes that a `collate_fn` pads."""
    if is_overridden(trainer, "loader"):
        examples = open_cpu_loader(trainer, dev).sample_examples(params, training=False)
        for index in range(min(len(examples), MAX_SHAPE_SAMPLE_COUNT) if examples.collate else 0):
            yield examples.create_batch([index] * 2)


def _is_score_random(checkpoint: Checkpoint, trainer: Trainer, dev: Any) -> bool:
    with _restore_copy(checkpoint, trainer) as (copy, model, params):
        batch, results = _sample_batches(copy, dev, params)[0], []
        for seed in (0, 1):
            prepared = _prepare_batch(copy, batch, params)
            seed_global_generators(seed)
            results.append(scoring.measure_batch(copy, model, partial(clone_batch, prepared), batch.size, params))
        return not are_outputs_close(*results)
