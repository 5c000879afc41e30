"""Converts frames to cache entries. One `EntryWriter` runs on each GPU."""

import io
import json
import os
import runpy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from headsweep import InputError
from headsweep.toolkit import LocalFolder, trainer_code
from headsweep_trainers.confhead.cache import get_entry_stem
from headsweep_trainers.confhead.depth_model import DepthAnything, DepthModel, pool_disparity
from headsweep_trainers.confhead.grids import DISPARITY, Z
from headsweep_trainers.confhead.nuscenes import geometry
from headsweep_trainers.confhead.nuscenes.point_clouds import read_lidar, read_radar
from headsweep_trainers.confhead.nuscenes.tables import Frame, SensorReading


def load_depth_model(name: str) -> DepthModel:
    if ".py:" not in name:
        return DepthAnything(name)
    file, _, factory = name.rpartition(":")
    with trainer_code("--model: loading it"):
        return runpy.run_path(file)[factory]()


class EntryWriter:
    def __init__(self, model: str, output_directory: str, fingerprint: str, batch_size: int) -> None:
        self._model_name, self._output_directory = model, output_directory
        self._fingerprint, self._batch_size = fingerprint, batch_size
        self._model: DepthModel | None = None

    def __call__(self, frames: Sequence[Frame]) -> int:
        if not os.path.exists(f"{self._output_directory}/cache.json"):
            raise InputError(
                f"A worker can't access {self._output_directory}. On a cluster, --out must be a shared directory."
            )
        self._model = self._model or load_depth_model(self._model_name)
        cameras = {c.path: c for frame in frames for c in (frame.camera, *frame.neighbours)}
        outputs: dict[str, tuple[Tensor, Tensor]] = {}
        with ThreadPoolExecutor(4) as pool:
            images = dict(zip(cameras, pool.map(_read_image, cameras.values()), strict=True))
            paths = list(cameras)
            for start in range(0, len(paths), self._batch_size):
                batch = paths[start : start + self._batch_size]
                results = zip(*self._model([images[path] for path in batch]), strict=True)
                outputs.update(zip(batch, results, strict=True))
            return len(list(pool.map(lambda frame: self._write_entry(frame, outputs), frames)))

    def _write_entry(self, frame: Frame, outputs: dict[str, tuple[Tensor, Tensor]]) -> None:
        camera, (disparity, features) = frame.camera, outputs[frame.camera.path]
        grid = pool_disparity(disparity, features.shape[1:])
        clouds = {
            "lidar": _collect_visible_points([frame.lidar], read_lidar, camera, disparity.numpy()),
            "radar": _collect_visible_points(frame.radar, read_radar, camera, disparity.numpy()),
        }
        fits = {f"fit_{name}": geometry.fit_depth(p[:, DISPARITY], p[:, Z]) for name, p in clouds.items()}
        neighbours = [(neighbour, outputs[neighbour.path][0].numpy()) for neighbour in frame.neighbours]
        relative_std, count = geometry.compute_temporal_relative_std(
            grid, fits["fit_lidar"] or fits["fit_radar"], camera, neighbours
        )
        arrays: dict[str, Any] = {name: points.astype(np.float32) for name, points in clouds.items()} | {
            "features": features.clamp(-65504, 65504).half().contiguous().numpy(),
            "disparity_grid": grid,
            "temporal_relstd": relative_std.astype(np.float16),
            "temporal_count": count.astype(np.uint8),
        }
        np.savez(content := io.BytesIO(), **arrays)
        metadata = {
            "key": frame.key,
            "fingerprint": self._fingerprint,
            "grid_size": [grid.shape[1], grid.shape[0]],
            "image": {"width": camera.size[0], "height": camera.size[1], "path": camera.record["filename"]},
        }
        scene_directory = LocalFolder(str(Path(get_entry_stem(self._output_directory, frame.scene, frame.key)).parent))
        scene_directory.write(f"{frame.key}.npz", content.getvalue())
        # The JSON file is written last, because it marks the entry as complete.
        scene_directory.write(f"{frame.key}.json", json.dumps(metadata | fits).encode())


def _read_image(camera: SensorReading) -> Image.Image:
    try:
        image = Image.open(camera.path)
        image.load()
    except OSError as error:
        raise InputError(f"{camera.path} is truncated or corrupt ({error}).") from None
    if image.size != camera.size:
        raise InputError(f"{camera.path} has size {image.size}, but its calibration is for {camera.size}.")
    return image


def _collect_visible_points(
    sensors: Sequence[SensorReading],
    read_points: Callable[[str], np.ndarray],
    camera: SensorReading,
    disparity: np.ndarray,
) -> np.ndarray:
    """Return (N, 6) points: pixel u and v, depth z, seconds before the image, sweep index and predicted disparity."""
    rows = [np.empty((0, 6))]
    for sensor in sensors:
        uvz = geometry.find_visible_points(read_points(sensor.path), sensor, camera)
        lag = (camera.record["timestamp"] - sensor.record["timestamp"]) / 1e6
        time_columns = np.tile([lag, sensor.sweep], (len(uvz), 1))
        rows.append(np.column_stack([uvz, time_columns, geometry.sample_disparity(disparity, uvz, camera)]))
    return np.concatenate(rows)
