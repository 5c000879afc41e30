"""Converts sparse points and a model's disparity to labels and input channels on the grid."""

from typing import Any

import numpy as np

from headsweep_trainers.confhead.settings import DepthRange, Radar

MIN_DEPTH, MAX_DEPTH = 1.0, 80.0  # A cache stores only the points between these depths, in metres.
Z, SWEEP, DISPARITY = 2, 4, 5  # Indices into the point columns: u, v, z, time offset, sweep, disparity.

Fit = dict[str, float]
Size = tuple[int, int]
"""A size is (height, width)."""


def convert_disparity_to_depth(
    disparity: Any, fit: Fit, min_depth: float = MIN_DEPTH, max_depth: float = MAX_DEPTH
) -> Any:
    return 1 / np.clip(fit["scale"] * disparity + fit["shift"], 1 / max_depth, 1 / min_depth)


def convert_to_grid_coordinates(position: Any, image_size: int, grid_size: int) -> Any:
    """Convert `position` from pixel-centre to cell-centre coordinates along one axis."""
    return (position + 0.5) * grid_size / image_size - 0.5


def compute_error_grid(
    points: np.ndarray, fit: Fit | None, image_size: Size, grid_size: Size, depth_range: DepthRange, rules: int = 2
) -> np.ndarray:
    """Return the AbsRel of the nearest point in each cell, or NaN for a cell with no point."""
    return _find_nearest_points(points, fit, image_size, grid_size, depth_range, rules)[0]


def compute_radar_channels(
    points: np.ndarray, fit: Fit | None, image_size: Size, grid_size: Size, settings: Radar, rules: int = 2
) -> np.ndarray:
    """Return the radar AbsRel and its validity mask as (2, h, w). Where dilated points overlap, the nearest is used."""
    if settings.max_sweeps:
        points = points[points[:, SWEEP] < settings.max_sweeps]
    errors, ranks = _find_nearest_points(points, fit, image_size, grid_size, settings, rules)
    if rules == 1:  # With `rules` 1, the overlapping point with the largest AbsRel is used.
        ranks = np.nan_to_num(-errors, nan=np.inf)
    for error, rank in ((errors, ranks), (errors.T, ranks.T)):
        for _ in range(settings.radius):
            old_error, old_rank = error.copy(), rank.copy()
            for target_slice, source_slice in ((slice(1, None), slice(-1)), (slice(-1), slice(1, None))):
                is_nearer = old_rank[source_slice] < rank[target_slice]
                np.copyto(error[target_slice], old_error[source_slice], where=is_nearer)
                np.copyto(rank[target_slice], old_rank[source_slice], where=is_nearer)
    mask = ~np.isnan(errors)
    return np.stack([np.where(mask, errors, 0), mask], dtype=np.float32)


def _find_nearest_points(
    points: np.ndarray, fit: Fit | None, image_size: Size, grid_size: Size, depth_range: DepthRange, rules: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the AbsRel and the depth of each cell's nearest point, or NaN and infinity for a cell with no point."""
    errors, nearest = np.full(grid_size, np.nan, np.float32), np.full(grid_size, np.inf)
    if fit is None:
        return errors, nearest
    clip = depth_range.min_depth, depth_range.max_depth
    if rules == 1:  # With `rules` 1, `depth_range` filters the points and does not change the clipping range.
        points, clip = points[(points[:, Z] > clip[0]) & (points[:, Z] < clip[1])], (MIN_DEPTH, MAX_DEPTH)
    u, v, z = np.ascontiguousarray(points[:, :3].T, np.float64)
    rows = np.rint(convert_to_grid_coordinates(v, image_size[0], grid_size[0])).clip(0, grid_size[0] - 1)
    columns = np.rint(convert_to_grid_coordinates(u, image_size[1], grid_size[1])).clip(0, grid_size[1] - 1)
    cells = (rows * grid_size[1] + columns).astype(np.intp)
    np.minimum.at(nearest.reshape(-1), cells, z)
    is_nearest = z == nearest.reshape(-1)[cells]
    point_errors = np.abs(convert_disparity_to_depth(points[:, DISPARITY], fit, *clip) - z) / z
    errors.reshape(-1)[cells[is_nearest]] = point_errors[is_nearest]
    return errors, nearest


def normalize_disparity(disparity: np.ndarray) -> np.ndarray:
    return disparity / mean if (mean := float(disparity.mean())) > 0 else disparity
