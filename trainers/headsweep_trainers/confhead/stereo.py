"""The built-in example: a block matcher on a real Middlebury pair, evaluated against the measured disparity."""

from itertools import product
from pathlib import Path

import numpy as np

from headsweep_trainers.arrays import import_scikit_image

TERMS = (
    "The example data is the Motorcycle pair of the Middlebury 2014 stereo benchmark (Scharstein et al.), "
    "as shipped with scikit-image."
)
DISPARITY_COUNT = 64
WINDOW_SIZE = 7
# `DISPARITY_OFFSET` is the distance between the two cameras' principal points, in pixels.
# Depth is proportional to 1 / (disparity + DISPARITY_OFFSET).
DISPARITY_OFFSET = 31.086
TILE_SIZE = 32
TILES_PER_REGION_SIDE = 4  # Each square region of tiles is one dataset group.


def build_example(directory: Path) -> None:
    """Write tiles to `directory` in the `PlainImages` format. Input channel 0 is the block-matching cost."""
    color, data = import_scikit_image("color"), import_scikit_image("data")
    left, right, true_disparity = data.stereo_motorcycle()
    inputs, disparity = _match_blocks(*(color.rgb2gray(image).astype(np.float32) for image in (left, right)))
    true_disparity = np.where(np.isfinite(true_disparity), true_disparity, np.nan)
    error = np.abs((true_disparity + DISPARITY_OFFSET) / (disparity + DISPARITY_OFFSET) - 1).astype(np.float32)
    for row, column in product(range(error.shape[0] // TILE_SIZE), range(error.shape[1] // TILE_SIZE)):
        window = np.s_[..., row * TILE_SIZE : (row + 1) * TILE_SIZE, column * TILE_SIZE : (column + 1) * TILE_SIZE]
        group_directory = directory / f"region-{row // TILES_PER_REGION_SIDE}-{column // TILES_PER_REGION_SIDE}"
        group_directory.mkdir(parents=True, exist_ok=True)
        np.savez(group_directory / f"tile-{row:02}-{column:02}.npz", inputs=inputs[window], error=error[window])


def _match_blocks(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy import ndimage

    columns = np.arange(left.shape[1])
    levels = np.arange(DISPARITY_COUNT)[:, None, None]
    # cost[d, y, x] compares the left image at x with the right image at x - d.
    differences = np.stack([np.abs(left - right[:, (columns - d).clip(0)]) for d in range(DISPARITY_COUNT)])
    cost = ndimage.uniform_filter(differences, (1, WINDOW_SIZE, WINDOW_SIZE))
    disparity = cost.argmin(0)

    def get_shifted_cost(shift: int) -> np.ndarray:
        return np.take_along_axis(cost, (disparity + shift).clip(0, DISPARITY_COUNT - 1)[None], 0)[0]

    best_cost = get_shifted_cost(0)
    second_best_cost = np.where(np.abs(levels - disparity) > 1, cost, np.inf).min(0)
    from_right = np.stack([cost[d][:, (columns + d).clip(max=columns[-1])] for d in range(DISPARITY_COUNT)]).argmin(0)
    disagreement = np.abs(disparity - np.take_along_axis(from_right, (columns - disparity).clip(0), 1))
    level = disparity.astype(np.float32)
    variance = ndimage.uniform_filter(level**2, WINDOW_SIZE) - ndimage.uniform_filter(level, WINDOW_SIZE) ** 2
    channels = [
        best_cost,
        second_best_cost,
        best_cost / (second_best_cost + 1e-4),
        second_best_cost - best_cost,
        get_shifted_cost(-1) + get_shifted_cost(1) - 2 * best_cost,
        np.log(np.exp((best_cost - cost) / 0.01).sum(0)),
        cost.mean(0),
        level,
        np.log1p(disagreement),
        np.log1p(variance.clip(0)),
        np.log1p(np.abs(level - ndimage.median_filter(level, 5))),
        left,
        np.abs(ndimage.sobel(left, axis=1)),
    ]
    return np.stack(channels).astype(np.float32), level
