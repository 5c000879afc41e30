"""Loads an exported file and compares it with the predictor, at several sizes of each dynamic axis."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headsweep.core.errors import InputError, describe_error
from headsweep.inference.comparison import are_outputs_close
from headsweep.inference.predictor import ArraySpec
from headsweep.state.tensors import clone_batch, collect_tensors
from headsweep.trainer.scored_call import flatten_outputs

REQUIRED_BATCH_SIZES = (1, 2, 5)
MAX_ELEMENT_COUNT = 1 << 21  # A test size that is not required is skipped if its inputs have more elements.
MAX_GUARD_SIZE_COUNT = 24


def verify_export(
    path: Path, module: nn.Module, program: Any, inputs: dict[str, Tensor], specs: dict[str, ArraySpec]
) -> None:
    """Raise InputError if the export at `path` and `module` give different outputs, or if a required size fails."""
    run_export = _load_export(path, list(inputs))
    for description, variant, is_required in _create_variants(inputs, specs, _find_guard_sizes(program)):
        try:
            expected = flatten_outputs(module(*clone_batch(variant)))
        except Exception:  # The model itself does not accept this size.
            continue
        try:
            actual = run_export(variant)
        except Exception as error:
            if is_required:
                summary = describe_error(error).splitlines()[0]
                raise InputError(f"The exported model fails {description}: {summary}") from None
            continue
        if len(variant[0]) == 1:  # `squeeze()` drops the batch axis of one row, and an export retains it.
            expected, actual = {name: x.squeeze() for name, x in expected.items()}, [x.squeeze() for x in actual]
        if not are_outputs_close(dict(enumerate(expected.values())), dict(enumerate(actual))):
            raise InputError(
                f"The exported model differs from `predict` {description}, so it was not written. The model branches "
                "on a size or a value in Python, or draws random numbers. Use tensor operations, or use a fixed size."
            )


def _load_export(path: Path, names: list[str]) -> Callable[[list[Tensor]], list[Any]]:
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda inputs: collect_tensors(module(*clone_batch(inputs)))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors at sizes that the model does not accept are expected.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    used = {model_input.name for model_input in session.get_inputs()}
    return lambda inputs: session.run(None, {k: x.numpy() for k, x in zip(names, inputs, strict=True) if k in used})


def _find_guard_sizes(program: Any) -> list[int]:
    """Return n - 1, n and n + 1 for each constant n in the shape guards of `program`. ONNX does not store guards."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    sizes = [size for node in placeholders for size in getattr(node.meta.get("val"), "shape", ())]
    environments: set[Any] = {size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)}
    expressions = [*program.range_constraints.values(), *(guard.expr for x in environments for guard in x.guards)]
    constants = {int(digits) for digits in re.findall(r"(?<![\w.])\d+", " ".join(map(str, expressions)))}
    return sorted({size for constant in constants for size in (constant - 1, constant, constant + 1) if size > 0})


def _create_variants(
    inputs: dict[str, Tensor], specs: dict[str, ArraySpec], guard_sizes: list[int]
) -> Iterator[tuple[str, list[Tensor], bool]]:
    """Yield (description, resized copies of `inputs`, whether the exported model must accept those sizes)."""
    generator = torch.Generator().manual_seed(0)

    def resize_axis(tensor: Tensor, axis: int, size: int) -> Tensor:
        resized = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        if not resized.is_floating_point():
            return resized
        # Noise is added because a mean of repeated values is the same even if a branch uses only some of them.
        noise = torch.randn(resized.shape, generator=generator).to(resized.dtype)
        return resized * (1 + 0.2 * noise) if tensor.any() and tensor.std() else resized + noise

    yield "on the example inputs", list(inputs.values()), True
    for axis in sorted({axis for spec in specs.values() for axis in spec.free_axes}):
        names = [name for name, spec in specs.items() if axis in spec.free_axes]
        length = inputs[names[0]].shape[axis]
        default_sizes = REQUIRED_BATCH_SIZES if axis == 0 else (1, 2, length + 1, 2 * length, 4 * length + 1)
        for size in dict.fromkeys([*default_sizes, *guard_sizes[:MAX_GUARD_SIZE_COUNT]]):
            is_required = axis == 0 and size in REQUIRED_BATCH_SIZES
            if is_required or sum(inputs[name].numel() for name in names) * size / length <= MAX_ELEMENT_COUNT:
                variant = [resize_axis(x, axis, size) if name in names else x for name, x in inputs.items()]
                yield f"where axis {axis} has the size {size}", variant, is_required
