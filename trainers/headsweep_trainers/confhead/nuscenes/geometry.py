"""Projection into a camera, the fit of disparity to depth, and the variation of depth across frames."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import map_coordinates

from headsweep_trainers.confhead.grids import (
    MAX_DEPTH,
    MIN_DEPTH,
    Fit,
    convert_disparity_to_depth,
    convert_to_grid_coordinates,
)
from headsweep_trainers.confhead.nuscenes.tables import SensorReading

MIN_FIT_POINTS = 20
MIN_OVERLAP_FRACTION = 0.3
TRIM_FRACTION = 0.1


def transform_points(points: np.ndarray, source: SensorReading, target: SensorReading) -> np.ndarray:
    """Transform `points` from `source` to `target` through global coordinates, which compensates for ego motion."""
    matrix = np.linalg.solve(target.pose, source.pose)
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def project_points(points: np.ndarray, camera: SensorReading) -> tuple[np.ndarray, np.ndarray]:
    """Project `points` from `camera` coordinates. Return (N, 3) pixel u, v and depth z, and a visibility mask."""
    z = points[:, 2]
    pixels = (points @ camera.intrinsic.T)[:, :2] / np.maximum(z, 1e-6)[:, None]
    inside = ((np.rint(pixels) >= 0) & (np.rint(pixels) < camera.size)).all(1)
    return np.column_stack([pixels, z]), inside & (z > 0)


def find_visible_points(points: np.ndarray, sensor: SensorReading, camera: SensorReading) -> np.ndarray:
    uvz, is_visible = project_points(transform_points(points, sensor, camera), camera)
    return uvz[is_visible & (uvz[:, 2] > MIN_DEPTH) & (uvz[:, 2] < MAX_DEPTH)]


def sample_disparity(disparity: np.ndarray, uvz: np.ndarray, camera: SensorReading) -> np.ndarray:
    """Interpolate `disparity` bilinearly at `uvz`. Its resolution may differ from `camera.size`."""
    (width, height), (rows, columns) = camera.size, disparity.shape
    coordinates = [
        convert_to_grid_coordinates(uvz[:, 1], height, rows),
        convert_to_grid_coordinates(uvz[:, 0], width, columns),
    ]
    return map_coordinates(disparity, coordinates, np.float64, order=1, mode="nearest")


def fit_depth(disparity: np.ndarray, z: np.ndarray) -> Fit | None:
    """Fit 1 / z = scale * disparity + shift by least squares."""
    if len(z) < MIN_FIT_POINTS or not np.ptp(disparity) > 0:
        return None
    centred = disparity - disparity.mean()
    scale = centred @ (1 / z) / (centred @ centred)
    shift = np.mean(1 / z) - scale * disparity.mean()
    rmse = np.sqrt(np.mean((scale * disparity + shift - 1 / z) ** 2))
    return {"scale": float(scale), "shift": float(shift), "n": len(z), "rmse": float(rmse)} if scale > 0 else None


def compute_temporal_relative_std(
    grid: np.ndarray, fit: Fit | None, camera: SensorReading, neighbours: Sequence[tuple[SensorReading, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return std / mean of each cell's inverse depth across frames, and the number of frames that observe it."""
    if fit is None:
        return np.zeros(grid.shape), np.ones(grid.shape)
    rows, columns = np.indices(grid.shape).reshape(2, -1)
    u, v = (
        convert_to_grid_coordinates(columns, grid.shape[1], camera.size[0]),
        convert_to_grid_coordinates(rows, grid.shape[0], camera.size[1]),
    )
    depth = convert_disparity_to_depth(grid.ravel().astype(np.float64), fit)
    points = np.column_stack([u, v, np.ones(len(u))]) @ np.linalg.inv(camera.intrinsic).T * depth[:, None]
    views = np.stack([1 / depth, *(_reproject_inverse_depth(points, camera, *neighbour) for neighbour in neighbours)])
    relative_std = np.nanstd(views, 0) / np.nanmean(views, 0)
    return relative_std.reshape(grid.shape), np.isfinite(views).sum(0).reshape(grid.shape)


def _reproject_inverse_depth(
    points: np.ndarray, camera: SensorReading, neighbour_camera: SensorReading, disparity: np.ndarray
) -> np.ndarray:
    """Return each point's inverse depth in `camera` as estimated from `neighbour_camera`, or NaN."""
    inverse_depth = np.full(len(points), np.nan)
    neighbour_points = transform_points(points, camera, neighbour_camera)
    uvz, is_visible = project_points(neighbour_points, neighbour_camera)
    values, z = sample_disparity(disparity, uvz[is_visible], neighbour_camera), uvz[is_visible, 2]
    if is_visible.mean() < MIN_OVERLAP_FRACTION or (initial_fit := fit_depth(values, z)) is None:
        return inverse_depth
    residual = np.abs(initial_fit["scale"] * values + initial_fit["shift"] - 1 / z)
    inliers = residual <= np.quantile(residual, 1 - TRIM_FRACTION)
    if fit := fit_depth(values[inliers], z[inliers]):
        rescaled_points = neighbour_points[is_visible] * (convert_disparity_to_depth(values, fit) / z)[:, None]
        reprojected_depth = transform_points(rescaled_points, neighbour_camera, camera)[:, 2]
        inverse_depth[is_visible] = 1 / reprojected_depth.clip(MIN_DEPTH, MAX_DEPTH)
    return inverse_depth
