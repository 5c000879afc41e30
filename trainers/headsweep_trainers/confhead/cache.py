"""Reads the nuScenes feature cache that `headsweep prepare confhead` writes, in the original project's format."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headsweep import InputError
from headsweep_trainers.arrays import read_arrays, require_finite, require_shape
from headsweep_trainers.confhead import grids
from headsweep_trainers.confhead.settings import Data, Radar

FORMAT_VERSION = 1
ARRAY_NAMES = ("features", "disparity_grid", "temporal_relstd", "lidar", "radar")
REBUILD_HINT = "Run `headsweep prepare confhead` on this cache again."


def is_cache(root: str) -> bool:
    return os.path.isfile(os.path.join(root, "cache.json"))


def get_entry_stem(root: str, scene: str, key: str) -> str:
    return f"{root}/entries/{scene}/{key}"


def read_json(path: str, *keys: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = json.load(file)
    except FileNotFoundError:
        raise InputError(
            f"{path} is missing, so the cache is incomplete or its index is stale. {REBUILD_HINT}"
        ) from None
    except ValueError as error:
        raise InputError(f"{path} is truncated or corrupt ({error}). Delete it. {REBUILD_HINT}") from None
    if missing := [key for key in keys if not isinstance(content, dict) or key not in content]:
        raise InputError(f"{path} has no {missing[0]}.")
    return content


class CachedImages:
    def __init__(self, data: Data) -> None:
        self._data, root = data, data.path
        self.description = read_json(f"{root}/cache.json", "format_version", "fingerprint")
        if self.description["format_version"] != FORMAT_VERSION:
            version = self.description["format_version"]
            raise InputError(f"{root}/cache.json has format version {version}, expected {FORMAT_VERSION}.")
        index = read_json(f"{root}/index.json", "fingerprint", "entries")
        if index["fingerprint"] != self.description["fingerprint"]:
            raise InputError(f"{root}/index.json is stale: its fingerprint differs from cache.json. {REBUILD_HINT}")
        if not index["entries"]:
            raise InputError(f"{root}/index.json lists no entries. {REBUILD_HINT}")
        entries = sorted(index["entries"], key=lambda entry: (entry["scene"], entry["key"]))
        self._stems = [get_entry_stem(root, entry["scene"], entry["key"]) for entry in entries]
        self.groups = [entry["scene"] for entry in entries]
        self.conditions = [(str(entry["condition"]), str(entry["weather"])) for entry in entries]
        self.tags = [tuple(entry["tags"]) for entry in entries]
        self._is_validated = bytearray(len(entries))
        self._read_metadata(0)
        self.shape = tuple(read_arrays(f"{self._stems[0]}.npz", ["features"])["features"].shape)
        self.channels = {
            "features": [f"feature_{index}" for index in range(self.shape[0])],
            "depth": ["disparity"],
            "temporal": ["temporal_relstd"],
            "radar": ["radar_residual", "radar_mask"],
        }

    @property
    def files(self) -> list[str]:
        files = [stem + suffix for stem in self._stems for suffix in (".npz", ".json")]
        if missing := next((file for file in files if not os.path.exists(file)), None):
            raise InputError(f"{self._data.path}/index.json is stale: {missing} is missing. {REBUILD_HINT}")
        return [f"{self._data.path}/index.json", *files]

    def __len__(self) -> int:
        return len(self._stems)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        data, path, metadata = self._data, f"{self._stems[index]}.npz", self._read_metadata(index)
        try:
            arrays = read_arrays(path, ARRAY_NAMES, is_validated=bool(self._is_validated[index]))
        except InputError as read_error:
            raise InputError(f"{read_error} Delete it. {REBUILD_HINT}") from None
        if not self._is_validated[index]:
            require_shape(path, "features", arrays["features"], self.shape, "as in the first entry")
            require_finite(path, "features", arrays["features"])
        extra_channels = np.empty((4, *self.shape[1:]), np.float32)
        extra_channels[0] = grids.normalize_disparity(arrays["disparity_grid"].numpy())
        extra_channels[1] = arrays["temporal_relstd"].numpy()
        extra_channels[2:] = self._compute_radar_channels(arrays["radar"], metadata, data.radar)
        if not self._is_validated[index]:
            require_finite(path, "the depth, temporal and radar channels", torch.from_numpy(extra_channels))
        self._is_validated[index] = True
        error = grids.compute_error_grid(
            arrays["lidar"].numpy(),
            metadata[f"fit_{data.align}"],
            *self._get_image_and_grid_sizes(metadata),
            data,
            data.rules,
        )
        return {
            "features": arrays["features"],
            "extra_channels": torch.from_numpy(extra_channels),
            "error": torch.from_numpy(error),
            "index": torch.tensor(index),
        }

    def read_radar_channels(self, index: int, settings: Sequence[Radar]) -> Tensor:
        """Return the radar channels of entry `index` as (len(settings), 2, h, w)."""
        points = read_arrays(f"{self._stems[index]}.npz", ["radar"], is_validated=True)["radar"]
        metadata = self._read_metadata(index)
        return torch.from_numpy(
            np.stack([self._compute_radar_channels(points, metadata, variant) for variant in settings])
        )

    def _compute_radar_channels(self, points: Tensor, metadata: dict[str, Any], settings: Radar) -> np.ndarray:
        fit = metadata[f"fit_{settings.align}"]
        return grids.compute_radar_channels(
            points.numpy(), fit, *self._get_image_and_grid_sizes(metadata), settings, self._data.rules
        )

    def _get_image_and_grid_sizes(self, metadata: dict[str, Any]) -> tuple[grids.Size, grids.Size]:
        return (metadata["image"]["height"], metadata["image"]["width"]), (self.shape[1], self.shape[2])

    def _read_metadata(self, index: int) -> dict[str, Any]:
        path = f"{self._stems[index]}.json"
        metadata = read_json(path, "fingerprint", "image", "fit_lidar", "fit_radar")
        if metadata["fingerprint"] != self.description["fingerprint"]:
            raise InputError(f"{path} was built with other settings than cache.json. Delete it. {REBUILD_HINT}")
        return metadata
