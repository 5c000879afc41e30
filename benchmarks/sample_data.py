"""Synthetic data with realistic shapes. The values do not affect the timings."""

import numpy as np

SHAPE = (68, 74, 132)
LABELLED_FRACTION = 0.25  # The fraction of all cells that have a label.
UNLABELLED_ROWS = 12  # Real lidar data has no labels in the top 9 to 17 rows.
STATE, ACTION = ["x", "y", "block_x", "block_y", "angle"], ["to_x", "to_y"]  # The columns match Push-T.


def write_confhead_images(directory, image_count, shape=SHAPE):
    """Write `image_count` images in the plain format, in ten groups, with 25% of the cells labelled."""
    rng = np.random.default_rng(0)
    pool = [rng.standard_normal(shape, np.float32).astype(np.float16) for _ in range(16)]
    for index in range(image_count):
        inputs = np.roll(pool[index % len(pool)], index // len(pool), 2)
        error = 0.08 * np.exp(inputs[0].astype(np.float32) + rng.standard_normal(SHAPE[1:], np.float32) / 2)
        error[rng.random(SHAPE[1:]) > LABELLED_FRACTION * SHAPE[1] / (SHAPE[1] - UNLABELLED_ROWS)] = np.nan
        error[:UNLABELLED_ROWS] = np.nan
        (directory / f"scene-{index % 10}").mkdir(parents=True, exist_ok=True)
        np.savez(directory / f"scene-{index % 10}" / f"{index:06}.npz", inputs=inputs, error=error)
    return directory


def write_latent_clips(directory, clip_count, shape=(16, 21, 44, 80)):
    """Write `clip_count` clips with the shape of Wan 2.1's latents, in ten groups."""
    rng = np.random.default_rng(0)
    for index in range(clip_count):
        x0_pred, noise = rng.standard_normal((2, *shape), np.float32)
        (directory / f"video-{index % 10}").mkdir(parents=True, exist_ok=True)
        x0_target = x0_pred + noise * np.exp(x0_pred[0] / 2 - 1)
        np.savez(directory / f"video-{index % 10}" / f"{index:06}.npz", x0_pred=x0_pred, x0_target=x0_target)
    return directory


def write_random_walks(path, row_count):
    """Write random walks of 125 steps to the CSV file `path`."""
    steps = np.random.default_rng(0).standard_normal((row_count // 125, 125, 7)).cumsum(1).reshape(-1, 7)
    header, episodes = ",".join(["episode", *STATE, *ACTION]), np.arange(len(steps)) // 125
    np.savetxt(path, np.column_stack([episodes, steps]), "%.6g", ",", header=header, comments="")
    return path
