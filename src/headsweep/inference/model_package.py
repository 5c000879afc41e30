"""Builds the WinnerRecord of the MLflow model, and verifies that the packaged model matches the predictor."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from headsweep.core.errors import InputError
from headsweep.core.files import write_whole
from headsweep.inference import verification
from headsweep.inference.comparison import are_outputs_close, to_array
from headsweep.inference.predictor import ArraySpec, Predictor, PredictorSpec
from headsweep.inference.served_model import ServedModel
from headsweep.source.file_tracking import LocalFileTracker
from headsweep.source.trainer_source import COPY_MARKER, PICKLE, PICKLE_HASH, TrainerSource, find_imported_packages
from headsweep.state.rng import preserve_global_rng_state, seed_global_generators
from headsweep.storage.manifest import WinnerRecord
from headsweep.trainer.base import Checkpoint, Trainer, is_overridden
from headsweep.trainer.scored_call import SINGLE_INPUT, SINGLE_OUTPUT
from headsweep.training.checkpoints import serialize_checkpoint

type NamedValues = dict[str, Any]


def describe_package(checkpoint: Checkpoint, source: TrainerSource, trainer: Trainer, dev: Any) -> WinnerRecord:
    """Return the WinnerRecord for `checkpoint`. Raise InputError with the cause if the model cannot be deployed."""
    cls, signature = type(trainer), type(trainer).signature(checkpoint)
    if needs_verification := bool(source.files) or not is_overridden(trainer, "predictor"):
        verification.verify_score(checkpoint, trainer, dev)
    spec = PredictorSpec()
    if needs_verification or not signature:
        predictor, inputs = verification.create_verified_predictor(checkpoint, trainer, dev)
        spec = predictor.spec
    if signature:
        spec = PredictorSpec(spec.call, inputs={SINGLE_INPUT: ArraySpec.from_array(signature.input, cls.free_axes)})
    elif not spec.inputs:
        raise InputError("The predictor's input is not a tensor. Add `signature` to the trainer.")
    outputs = {SINGLE_OUTPUT: signature.output} if signature else _predict_with_seed(predictor, inputs)
    free_axes = [axis for input_spec in spec.inputs.values() for axis in input_spec.free_axes]
    record = WinnerRecord(
        trainer_class=source.name if source.files else f"{cls.__module__}:{cls.__name__}",
        files=[name for name in source.all_files if name not in source.secret_files],
        requirements=list(signature.requirements) if signature else [],
        imports=sorted(find_imported_packages(source)),
        predictor=asdict(spec),
        outputs={name: asdict(ArraySpec.from_array(to_array(x), free_axes)) for name, x in outputs.items()},
        columns=list(signature.columns) if signature else spec.columns,
    )
    if source.files and not signature:
        record.files = _verify_package(record, checkpoint, source, inputs, outputs)
    return record


def _verify_package(
    record: WinnerRecord, checkpoint: Checkpoint, source: TrainerSource, inputs: NamedValues, expected: NamedValues
) -> list[str]:
    """Return the files that the model needs. Files that only `split` opens are not published."""
    with tempfile.TemporaryDirectory() as directory, _isolate_imports(source):
        files = {f"trainer/{name}": source.all_files[name] for name in record.files}
        files |= {"winner.json": json.dumps(record.model_dump()).encode(), "best.pt": serialize_checkpoint(checkpoint)}
        for name, content in files.items():
            write_whole(Path(directory, name), content)
        tracker = LocalFileTracker(TrainerSource(source.name, f"{directory}/trainer", source.files), "", "")
        try:
            with tracker.track_file_access():
                actual = _predict_with_seed(ServedModel(directory).predictor, inputs)
        except Exception as error:
            if not any(Path(name).stem in str(error) for name in source.secret_files):
                raise
            raise InputError(_describe_secret_files(source)) from error
        if any(_get_module_name(name) in sys.modules for name in source.secret_files if name.endswith(".py")):
            raise InputError(_describe_secret_files(source))
        used = {COPY_MARKER, PICKLE, PICKLE_HASH, *tracker.collect_new_files()}
    if not are_outputs_close(expected, actual):
        raise InputError("The outputs of the packaged model differ from the predictor's.")
    return [name for name in record.files if name.endswith(".py") or name in used]


def _predict_with_seed(predictor: Predictor, inputs: NamedValues) -> NamedValues:
    with preserve_global_rng_state():
        seed_global_generators(0)
        return predictor.predict({name: value.clone() for name, value in inputs.items()})


def _describe_secret_files(source: TrainerSource) -> str:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in source.secret_files.items())
    return f"A required file may contain a secret ({reasons}). Read the secret from an environment variable."


def _get_module_name(file_name: str) -> str:
    return file_name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@contextmanager
def _isolate_imports(source: TrainerSource) -> Iterator[None]:
    """Remove the trainer's modules from `sys.modules`, and restore them and `sys.path` on exit."""
    paths = {name for name in source.all_files if name.endswith(".py")}
    names = {*map(_get_module_name, paths), *(Path(name).stem for name in paths if name in source.extras)}
    search_path, modules = list(sys.path), {name: sys.modules.pop(name) for name in names if name in sys.modules}
    try:
        yield
    finally:
        sys.path[:] = search_path
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(modules)
