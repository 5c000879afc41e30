"""Evaluates the head's last layers only at labelled cells, where the result equals `head.net(x)`.

About 25% of the cells have a lidar label. The loss ignores the last 3x3 convolution's output at all other cells.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LABELLED_FRACTION = 0.35
PATCH_COUNT_MULTIPLE = 128  # Patch counts are padded, because oneDNN compiles one kernel per shape.


class SparseBinaryMatrix(NamedTuple):
    """A matrix of zeros and ones: row i has its ones at `column_indices[row_offsets[i] : row_offsets[i + 1]]`."""

    column_indices: Tensor
    row_offsets: Tensor

    def multiply_rows(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(self.column_indices, rows, self.row_offsets, mode="sum")


class PatchIndices(NamedTuple):
    """Index maps between grid cells and the nine kernel positions (taps) of the 3x3 patch of each labelled cell."""

    labelled_mask: Tensor
    cells_to_taps: SparseBinaryMatrix
    taps_to_cells: SparseBinaryMatrix


def is_sparse_faster(x: Tensor, error: Tensor) -> bool:
    """Return whether `x` is bf16 on a CPU and at most `MAX_LABELLED_FRACTION` of `error` is labelled.

    GPUs never use sparse evaluation, because they need fixed tensor shapes.
    """
    return x.is_cpu and x.dtype == torch.bfloat16 and bool((~error.isnan()).float().mean() <= MAX_LABELLED_FRACTION)


def find_patches(labelled: Tensor) -> PatchIndices:
    """Return the patch indices for the (B, h, w) mask `labelled`. Kernel taps outside the grid read zero."""
    cells = F.pad(torch.arange(labelled.numel()).view_as(labelled), (1, 1, 1, 1), value=-1)
    neighbourhoods = cells.unfold(1, 3, 1).unfold(2, 3, 1)[labelled]
    padding_patch_count = PATCH_COUNT_MULTIPLE - len(neighbourhoods) % PATCH_COUNT_MULTIPLE
    taps = F.pad(neighbourhoods.flatten(), (0, 9 * padding_patch_count), value=-1)
    inside = taps >= 0
    cell_indices = taps[inside]
    tap_indices = inside.nonzero()[:, 0][cell_indices.argsort(stable=True)]
    sizes = inside.long(), cell_indices.bincount(minlength=labelled.numel())
    starts = [size.cumsum(0) - size for size in sizes]
    return PatchIndices(
        labelled, SparseBinaryMatrix(cell_indices, starts[0]), SparseBinaryMatrix(tap_indices, starts[1])
    )


class _PatchGather(torch.autograd.Function):
    """Gathers patches with `F.embedding_bag` in both passes, which avoids the slow scatter of indexing backward."""

    @staticmethod
    def forward(context: Any, rows: Tensor, patches: PatchIndices) -> Tensor:
        context.taps_to_cells = patches.taps_to_cells
        return patches.cells_to_taps.multiply_rows(rows.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.taps_to_cells.multiply_rows(gradient), None


def run_layers(net: Any, x: Tensor, patches: PatchIndices) -> Tensor:
    """Return the logits of the labelled cells, in the order of `patches.labelled_mask`."""
    if len(net) == 1:
        return net(x)[:, 0][patches.labelled_mask]
    *dense_layers, convolution, activation, output_layer = net
    for layer in dense_layers:
        x = layer(x)
    taps = _PatchGather.apply(x.permute(0, 2, 3, 1).flatten(0, 2), patches)
    # Reshape each patch into the channels of one pixel, because a 1x1 convolution is faster than a matrix product.
    image = taps.view(1, -1, PATCH_COUNT_MULTIPLE, 9 * x.shape[1]).permute(0, 3, 1, 2)
    weight = convolution.weight.permute(0, 2, 3, 1).flatten(1)[:, :, None, None]
    logits = output_layer(activation(F.conv2d(image, weight, convolution.bias))).flatten()
    return logits[: patches.labelled_mask.count_nonzero()]
