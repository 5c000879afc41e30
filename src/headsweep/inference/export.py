"""`headsweep export`: writes a checkpoint's predictor to an ONNX or `torch.export` file with a dynamic batch axis."""

import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headsweep.core.errors import InputError
from headsweep.core.user_code import trainer_code
from headsweep.inference.checkpoint_loader import LoadedCheckpoint
from headsweep.inference.export_verification import verify_export
from headsweep.inference.output_file import create_output_file
from headsweep.inference.predictor import ArraySpec
from headsweep.state.tensors import clone_batch, map_tensors
from headsweep.trainer.scored_call import SINGLE_OUTPUT, flatten_outputs, select_row_outputs


class _ExportedFunction(nn.Module):
    """Wraps `function` to return only its per-example outputs, as one tensor or as a tuple or dict of tensors."""

    def __init__(self, function: Callable[..., Any], example: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.function, self.owner = function, getattr(function, "__self__", None)  # `owner` registers the weights.
        output = function(*clone_batch(example))
        self.output_names = list(select_row_outputs(output, len(example[0]))) or list(flatten_outputs(output))
        self._returns_mapping = not isinstance(output, tuple | list)

    def forward(self, *inputs: Tensor) -> Any:
        outputs = flatten_outputs(self.function(*inputs))
        if len(self.output_names) == 1:
            return outputs[self.output_names[0]]
        selected = {name: outputs[name] for name in self.output_names}
        return selected if self._returns_mapping else tuple(selected.values())


def export_model(loaded: LoadedCheckpoint, format: str, out: Path, data: str | None) -> dict[str, list[int | None]]:
    """Export the predictor to `out`, and return each input's shape, with None for a dynamic axis.

    `out` is written only if the exported model's outputs match the predictor's outputs.
    """
    if format not in ("onnx", "pt2"):
        raise InputError(f"--format: choose onnx or pt2, not {format}.")
    if format == "onnx" and not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise InputError('ONNX needs onnxscript and onnxruntime. In the checkout, run: pip install ".[onnx]"')
    with (
        trainer_code("Exporting"),
        create_output_file(out, f".{format}") as path,
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        function, inputs, specs = _load_function(loaded, data)
        example = tuple(inputs.values())
        module = _ExportedFunction(function, example)
        dynamic_shapes = tuple(dict.fromkeys(spec.free_axes, torch.export.Dim.DYNAMIC) for spec in specs.values())
        program = torch.export.export(module, clone_batch(example), dynamic_shapes=(dynamic_shapes,))
        if format == "pt2":
            # The example inputs are zeroed because they contain the user's data.
            program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)
            torch.export.save(program, path)
        else:
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            names = module.output_names if len(module.output_names) > 1 else [SINGLE_OUTPUT]
            names = [f"{SINGLE_OUTPUT}_{name}" if name in inputs else name for name in names]
            model: Any = torch.onnx.export(program, input_names=list(inputs), output_names=names, verbose=False)
            model.save(path, external_data=False)
        verify_export(path, module, program, inputs, specs)
    return {name: spec.dynamic_shape for name, spec in specs.items()}


def _load_function(
    loaded: LoadedCheckpoint, data: str | None
) -> tuple[Callable[..., Any], dict[str, Tensor], dict[str, ArraySpec]]:
    if exportable := type(loaded.trainer).exportable(loaded.checkpoint):
        loaded.verify_score(data)
        owner = getattr(exportable.function, "__self__", exportable.function)
        if isinstance(owner, nn.Module):
            owner.eval()
        specs = {name: ArraySpec.from_array(value, exportable.free_axes) for name, value in exportable.inputs.items()}
        return exportable.function, exportable.inputs, specs
    predictor, inputs = loaded.create_example(data)
    if not predictor.spec.inputs:
        raise InputError("The predictor's input is not a tensor. Add `exportable` to the trainer.")
    return predictor.function, {name: value.contiguous() for name, value in inputs.items()}, predictor.spec.inputs
