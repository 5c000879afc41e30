"""Reads the nuScenes JSON tables, and builds one `Frame` for each camera key frame."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from headsweep import InputError
from headsweep.toolkit import suggest

Record = dict[str, Any]
NEIGHBOURS_PER_SIDE = 2  # The temporal channel uses camera frames from before and after each key frame.


@dataclass(frozen=True)
class SensorReading:
    """One sensor file and the sensor's pose at capture time."""

    path: str
    record: Record
    calibration: Record
    ego_pose: Record
    sweep: int = 0

    @cached_property
    def pose(self) -> np.ndarray:
        """Return the (4, 4) transform from sensor to global coordinates."""
        return _to_pose_matrix(self.ego_pose) @ _to_pose_matrix(self.calibration)

    @property
    def size(self) -> tuple[int, int]:
        return self.record["width"], self.record["height"]

    @property
    def intrinsic(self) -> np.ndarray:
        return np.array(self.calibration["camera_intrinsic"])


@dataclass(frozen=True)
class Frame:
    scene: str
    channel: str
    index: int
    """The index of the sample in its scene."""
    description: str
    camera: SensorReading
    neighbours: list[SensorReading]
    lidar: SensorReading
    radar: list[SensorReading]

    @property
    def key(self) -> str:
        return self.camera.record["token"]

    @property
    def condition(self) -> tuple[str, str]:
        words = re.findall(r"[a-z]+", self.description.lower())
        return "night" if "night" in words else "day", "rain" if {"rain", "rainy"} & set(words) else "clear"


class NuScenesTables:
    def __init__(self, root: Path, version: str) -> None:
        if not (root / version).is_dir():
            versions = sorted(path.name for path in root.glob("v1.0-*") if path.is_dir())
            hint = suggest(version, versions) if versions else "--nuscenes must be the directory that contains v1.0-*."
            raise InputError(f"{root / version} does not exist. {hint}")
        self._root, self._table_directory = root, root / version
        names = ("scene", "sample", "sample_data", "calibrated_sensor", "ego_pose", "sensor")
        self._tables = {name: self._read_table(name) for name in names}

    def iter_frames(self, temporal: bool, radar_sweeps: int) -> Iterator[Frame]:
        key_frames: dict[str, list[Record]] = {}
        for record in self._tables["sample_data"].values():
            if record["is_key_frame"]:
                key_frames.setdefault(record["sample_token"], []).append(record)
        for scene in sorted(self._tables["scene"].values(), key=lambda scene: scene["name"]):
            token, index = scene["first_sample_token"], 0
            while token and index < len(self._tables["sample"]):
                by_kind: dict[str, list[Record]] = {"camera": [], "lidar": [], "radar": []}
                for record in key_frames.get(token, []):
                    by_kind[self._get_sensor(record)["modality"]].append(record)
                if not by_kind["lidar"]:
                    raise InputError(
                        f"{self._table_directory / 'sample_data.json'} has no lidar for the sample {token}."
                    )
                lidar = self._build_sensor_reading(by_kind["lidar"][0])
                radar = [
                    self._build_sensor_reading(record, sweep)
                    for latest in by_kind["radar"]
                    for sweep, record in enumerate(
                        [latest, *self._follow_links(latest, "prev", radar_sweeps)][:radar_sweeps]
                    )
                ]
                for camera in by_kind["camera"]:
                    neighbour_records = [
                        r
                        for direction in ("prev", "next")
                        for r in self._follow_links(camera, direction, NEIGHBOURS_PER_SIDE * temporal)
                    ]
                    frame_fields = (scene["name"], self._get_sensor(camera)["channel"], index, scene["description"])
                    yield Frame(
                        *frame_fields,
                        self._build_sensor_reading(camera),
                        list(map(self._build_sensor_reading, neighbour_records)),
                        lidar,
                        radar,
                    )
                token, index = self._get_record("sample", token)["next"], index + 1

    def _read_table(self, name: str) -> dict[str, Record]:
        path = self._table_directory / f"{name}.json"
        try:
            return {record["token"]: record for record in json.loads(path.read_bytes())}
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is missing or corrupt ({error}).") from None

    def _get_record(self, table: str, token: str) -> Record:
        if token not in self._tables[table]:
            raise InputError(
                f"{self._table_directory / table}.json has no record {token}, which another table references."
            )
        return self._tables[table][token]

    def _get_sensor(self, record: Record) -> Record:
        calibration = self._get_record("calibrated_sensor", record["calibrated_sensor_token"])
        return self._get_record("sensor", calibration["sensor_token"])

    def _follow_links(self, record: Record, direction: str, count: int) -> Iterator[Record]:
        for _ in range(count):
            if not record[direction]:
                return
            yield (record := self._get_record("sample_data", record[direction]))

    def _build_sensor_reading(self, record: Record, sweep: int = 0) -> SensorReading:
        calibration = self._get_record("calibrated_sensor", record["calibrated_sensor_token"])
        ego_pose = self._get_record("ego_pose", record["ego_pose_token"])
        return SensorReading(f"{self._root}/{record['filename']}", record, calibration, ego_pose, sweep)


def _to_pose_matrix(record: Record) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(record["rotation"], scalar_first=True).as_matrix()
    matrix[:3, 3] = record["translation"]
    return matrix
