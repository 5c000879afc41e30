"""The series for `data: example`."""

from pathlib import Path
from typing import Any

import numpy as np

from headsweep_trainers.arrays import get_cached_example

TERMS = {
    "seattle": "The example is Seattle's hourly temperature in 2010, from NOAA (public domain), through vega-datasets.",
    "bounces": "The example is simulated: a ball that bounces around a box.",
}
EPISODE_COUNT, STEPS_PER_EPISODE = 200, 60
MAX_SPEED = 20.0  # The maximum displacement per step along each axis. The box is 100 by 100 units.
POSITION_NOISE_STD = 0.2


def get_example_table(series: str) -> tuple[str, dict[str, Any]]:
    """Return the file of the example `series` and its default data settings."""
    if series == "bounces":
        directory = get_cached_example("bounces-1", _simulate_bounces)
        return f"{directory}/ball.csv", {"observations": ["x", "y"], "targets": ["x", "y"]}
    from vega_datasets import local_data

    return local_data.seattle_temps.filepath, {"observations": ["temp"], "targets": ["temp"], "time": "date"}


def _simulate_bounces(directory: Path) -> None:
    """Write the bouncing ball series to `directory`. A linear model cannot predict its wall collisions."""
    rng = np.random.default_rng(0)
    start = rng.uniform(0, 100, (EPISODE_COUNT, 1, 2))
    velocity = rng.uniform(-MAX_SPEED, MAX_SPEED, (EPISODE_COUNT, 1, 2))
    positions = np.abs((start + velocity * np.arange(STEPS_PER_EPISODE)[:, None]) % 200 - 100).reshape(-1, 2)
    rows = np.column_stack([np.arange(len(positions)) // STEPS_PER_EPISODE, rng.normal(positions, POSITION_NOISE_STD)])
    directory.mkdir(parents=True)
    np.savetxt(directory / "ball.csv", rows, "%.6g", ",", header="episode,x,y", comments="")
