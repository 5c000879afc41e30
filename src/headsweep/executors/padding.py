"""Pads tensors with zeros so that trials of different layer widths can share a stack. The padding always stays 0."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headsweep.executors import operators
from headsweep.executors.operators import aten
from headsweep.executors.trace import Node, Trace

type Shape = tuple[int, ...]


class UnstackableError(Exception):
    """The traces cannot be batched. The message gives the reason."""


def get_padded_shape(shapes: Sequence[Shape]) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


def select_rows(rows: Tensor, shapes: Sequence[Shape]) -> Sequence[Tensor]:
    """Return a view of each row of `rows`, sliced to its unpadded shape in `shapes`."""
    if len(set(shapes)) == 1:
        return rows.unbind()
    return [row[tuple(map(slice, shape))] for row, shape in zip(rows, shapes, strict=True)]


def stack_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Stack `tensors`, each padded with zeros to the largest size of each axis."""
    if len(set(shapes := [tensor.shape for tensor in tensors])) == 1:
        return torch.stack(list(tensors))
    rows = tensors[0].new_zeros(len(tensors), *get_padded_shape(shapes))
    torch._foreach_copy_(list(select_rows(rows, shapes)), list(tensors))
    return rows


def copy_rows(tensors: list[Tensor], rows: Tensor) -> None:
    torch._foreach_copy_(tensors, list(select_rows(rows, [tensor.shape for tensor in tensors])))


def create_mask(shapes: Sequence[Shape], device: torch.device) -> Tensor:
    """Return a mask that is false in each trial's padding. An axis without padding has the size 1."""
    axes = _find_padded_axes(shapes)
    sizes = ([size if axis in axes else 1 for axis, size in enumerate(shape)] for shape in shapes)
    return stack_rows([torch.ones(size, dtype=torch.bool, device=device) for size in sizes])


def needs_mask(node: Node, input_shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> bool:
    """Return whether `node` may write nonzero values to the padding of its result.

    Raise UnstackableError if padded inputs would change an unpadded element of the result.
    """
    is_supported = node.operator in operators.ZERO_PRESERVING_OPERATORS or node.operator in operators.MASKED_OPERATORS
    input_axes, output_axes = _find_padded_axes(input_shapes), _find_padded_axes(output_shapes)
    # A view may reshape only the axes that precede the first padded axis.
    if node.operator in (aten.view.default, aten._unsafe_view.default):
        pairs = zip(input_shapes, output_shapes, strict=True)
        is_supported = bool(input_axes and output_axes) and all(
            x[input_axes[0] :] == y[output_axes[0] :] for x, y in pairs
        )
    elif node.operator is aten.embedding.default:  # A padded row would accept an index that is out of range.
        is_supported = 0 not in input_axes
    elif node.operator in (aten.native_batch_norm.default, aten.native_batch_norm_backward.default):
        is_supported = input_axes == [1]
    if not is_supported:
        raise UnstackableError(f"{node.operator} does not support padding")
    if node.operator is aten.addmm.default:  # The bias is added to each padded row.
        return 0 in output_axes
    is_scalar_division = node.operator in (aten.div.Tensor, aten.div.Scalar) and type(node.args[1]) is float
    return node.operator in operators.MASKED_OPERATORS and not is_scalar_division


def group_traces_by_size(traces: Sequence[Trace], max_padding: float) -> Iterator[list[int]]:
    """Yield the indices of `traces` in groups whose external tensors need at most `max_padding` elements of padding."""
    shapes = [[tensor.shape for tensor in trace.external_tensors.values()] for trace in traces]
    sizes = [sum(shape.numel() for shape in row) for row in shapes]
    group: list[int] = []
    for index in sorted(range(len(traces)), key=sizes.__getitem__):
        members = [*group, index]
        columns = zip(*(shapes[member] for member in members), strict=True)
        padded_size = sum(torch.Size(get_padded_shape(list(set(column)))).numel() for column in columns)
        if padded_size * len(members) - sum(sizes[member] for member in members) > max_padding:
            yield sorted(group)
            members = [index]
        group = members
    yield sorted(group)


def _find_padded_axes(shapes: Sequence[Shape]) -> list[int]:
    return [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
