"""Tests of confhead's labels and radar channels against a per-cell reference implementation."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from headsweep_trainers.confhead.grids import compute_error_grid, compute_radar_channels
from headsweep_trainers.confhead.settings import Data, Radar

IMAGE, GRID = (45, 80), (7, 13)


def compute_brute_force_errors(points, fit, radius, max_sweeps, min_depth, max_depth):
    errors = np.full(GRID, np.nan)
    for row, column in np.ndindex(GRID):
        nearest = np.inf
        for u, v, z, _, sweep, disparity in points.tolist():
            point_row = min(max(round((v + 0.5) * GRID[0] / IMAGE[0] - 0.5), 0), GRID[0] - 1)
            point_column = min(max(round((u + 0.5) * GRID[1] / IMAGE[1] - 0.5), 0), GRID[1] - 1)
            is_within_radius = max(abs(point_row - row), abs(point_column - column)) <= radius
            if is_within_radius and (max_sweeps == 0 or sweep < max_sweeps) and z < nearest:
                depth = 1 / min(max(fit["scale"] * disparity + fit["shift"], 1 / max_depth), 1 / min_depth)
                nearest, errors[row, column] = z, abs(depth - z) / z
    return errors


@settings(max_examples=150)
@given(
    st.integers(0, 2**32 - 1),
    st.integers(0, 40),
    st.integers(0, 4),
    st.integers(0, 6),
    st.sampled_from([(1, 80), (5, 50), (0.5, 200)]),
)
def test_labels_and_channels_match_brute_force(seed, count, radius, max_sweeps, depths):
    rng, depths = np.random.default_rng(seed), dict(zip(("min_depth", "max_depth"), depths, strict=True))
    points = rng.uniform([-2, -2, 1, 0, 0, -0.1], [82, 47, 80, 1, 7, 1.2], (count, 6)).astype(np.float32)
    points[:, 4] //= 1
    points[:, 5] **= 3  # Widen the disparity range, so that depths are clipped at `min_depth` and at `max_depth`.
    fit = {"scale": rng.uniform(0.5, 1.5), "shift": rng.uniform(-0.01, 0.01)}
    labels = compute_error_grid(points, fit, IMAGE, GRID, Data(path="", **depths))
    np.testing.assert_allclose(labels, compute_brute_force_errors(points, fit, 0, 0, **depths), 1e-4, 1e-5)
    expected = compute_brute_force_errors(points, fit, radius, max_sweeps, **depths)
    channels = compute_radar_channels(points, fit, IMAGE, GRID, Radar(radius=radius, max_sweeps=max_sweeps, **depths))
    np.testing.assert_allclose(channels, [np.nan_to_num(expected), ~np.isnan(expected)], 1e-4, 1e-5)


def test_missing_fit_returns_nan_labels_and_zero_channels():
    points = np.float32([[5, 5, 10, 0, 0, 0.1]])
    assert np.isnan(compute_error_grid(points, None, IMAGE, GRID, Data(path=""))).all()
    assert not compute_radar_channels(points, None, IMAGE, GRID, Radar()).any()
