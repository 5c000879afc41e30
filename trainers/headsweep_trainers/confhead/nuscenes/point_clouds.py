"""Reads lidar and radar files as (N, 3) points in the sensor's coordinate frame."""

from pathlib import Path

import numpy as np

from headsweep import InputError


def read_lidar(path: str) -> np.ndarray:
    content = Path(path).read_bytes()
    if not content or len(content) % 20:
        raise InputError(f"{path} is truncated: it has {len(content)} bytes, expected rows of five float32 values.")
    return np.frombuffer(content, "<f4").reshape(-1, 5)[:, :3].astype(np.float64)


def read_radar(path: str) -> np.ndarray:
    """Return the points that nuScenes marks as valid and unambiguous."""
    text, _, body = Path(path).read_bytes().partition(b"DATA binary")
    try:
        header = {name: values for name, *values in map(str.split, filter(None, text.decode().splitlines()))}
        kinds = zip(header["FIELDS"], header["TYPE"], header["SIZE"], strict=True)
        layout = np.dtype([(name, f"<{kind.lower()}{size}") for name, kind, size in kinds])
        points = np.frombuffer(body.partition(b"\n")[2], layout, int(header["POINTS"][0]))
        xyz = np.stack([points[axis] for axis in "xyz"], 1).astype(np.float64)
        is_valid = (points["invalid_state"] == 0) & (points["ambig_state"] == 3)
        is_valid &= (points["dyn_prop"] >= 0) & (points["dyn_prop"] <= 6)
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"{path} is truncated or is not a binary radar .pcd ({error}).") from None
    return xyz[:0] if np.isnan(xyz[:1]).any() else xyz[is_valid]
