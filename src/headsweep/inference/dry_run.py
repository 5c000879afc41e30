"""Tests whether the checkpoint of a dry run can be deployed. `headsweep check` reports the result."""

from dataclasses import replace
from typing import Any

from headsweep.core.errors import InputError
from headsweep.core.user_code import trainer_code
from headsweep.inference.call_binding import format_call
from headsweep.inference.model_package import describe_package
from headsweep.inference.predictor import PredictorSpec
from headsweep.source.file_tracking import LocalFileTracker
from headsweep.source.trainer_source import PARENT_PLACEHOLDER, TrainerSource
from headsweep.trainer.base import is_overridden
from headsweep.training.checkpoints import deserialize_checkpoint, serialize_best_checkpoint
from headsweep.training.context import WorkerContext
from headsweep.training.protocol import DryRunInputs
from headsweep.validation.trainer_validation import perform_dry_run

CUSTOM_PREDICTOR = "the trainer's `predictor`"


def describe_deployment(context: WorkerContext, dry_run_inputs: DryRunInputs, source: TrainerSource, dev: Any) -> str:
    is_custom = is_overridden(context.trainer, "predictor")
    if is_custom and not source.files:
        return CUSTOM_PREDICTOR
    tracker = LocalFileTracker(source, context.trainer.data.path, "")
    try:
        with tracker.track_file_access():  # `model` may open files that `split` does not open.
            result = perform_dry_run(context, dry_run_inputs, [])
        if result is None:
            return "unknown, because no configuration trains"
        source = replace(source, extras=source.extras | tracker.collect_new_files())
        with trainer_code("Testing deployment"):
            checkpoint = deserialize_checkpoint(serialize_best_checkpoint(result.trial, {}, None), "best.pt")
            record = describe_package(checkpoint | {"history": [{}]}, source, context.trainers.copy().value, dev)
    except InputError as error:
        return f"not possible. {error}"
    spec = PredictorSpec.from_json(record.predictor)
    inputs = " and ".join(f"{name} {input_spec.describe()}" for name, input_spec in spec.inputs.items())
    secret_files = source.secret_files.items()
    omitted = "".join(f", without {name.replace(PARENT_PLACEHOLDER, '..')} ({reason})" for name, reason in secret_files)
    return f"{CUSTOM_PREDICTOR if is_custom or not spec.call else format_call(spec.call)} on {inputs}{omitted}"
