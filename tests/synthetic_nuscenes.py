"""A synthetic nuScenes dataset whose only surface is a known plane, with an exact and a biased depth model.

Each image encodes the true inverse depth in its red and green channels. The blue channel marks a region
where `BiasedDepthModel` adds a depth error.
"""

import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT, GRID = 160, 96, (24, 40)
INTRINSIC = np.array([[120.0, 0, 79.5], [0, 120, 47.5], [0, 0, 1]])
NORMAL, OFFSET = np.array([1.0, 0.9, -0.5]), 24.0  # The plane is NORMAL @ p = OFFSET, in global coordinates.
CAMERA = Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
SENSORS = {
    "CAM_FRONT": ("camera", CAMERA, [1.5, 0, 1.5]),
    "LIDAR_TOP": ("lidar", Rotation.from_euler("z", -90, degrees=True), [0.9, 0, 1.8]),
    "RADAR_FRONT": ("radar", Rotation.from_euler("z", 10, degrees=True), [3.4, 0, 0.5]),
}
RADAR_FIELDS = (
    "x y z dyn_prop id rcs vx vy vx_comp vy_comp is_quality_valid "
    "ambig_state x_rms y_rms invalid_state pdh0 vx_rms vy_rms"
)
RADAR_TYPES = "f4 f4 f4 i1 i2 f4 f4 f4 f4 f4 i1 i1 i1 i1 i1 i1 i1 i1"
DESCRIPTIONS = ["Parked truck, train tracks"] * 3 + ["Rain, wet road"] * 2 + ["Night, after rain"] * 2


class ExactDepthModel:
    relative_error = 0.0

    def feature_shape(self, width, height):
        return 3, *GRID

    def __call__(self, images):
        pixels = torch.tensor(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2).float()
        inverse = (pixels[:, 0] * 256 + pixels[:, 1]) / 200_000 * (1 + self.relative_error * pixels[:, 2] / 255)
        return 7 * inverse + 0.3, F.adaptive_avg_pool2d(pixels / 255, GRID)


class BiasedDepthModel(ExactDepthModel):
    relative_error = 0.5


def compute_ego_pose(seconds):
    return Rotation.from_euler("z", 2 * seconds, degrees=True), np.array([3 * seconds, 0.2 * seconds, 0])


def compute_sensor_pose(channel, seconds):
    (ego_rotation, ego_translation), (_, sensor_rotation, sensor_translation) = (
        compute_ego_pose(seconds),
        SENSORS[channel],
    )
    return ego_rotation * sensor_rotation, ego_rotation.apply(sensor_translation) + ego_translation


def compute_plane_points(pixels, seconds):
    """Return the global points where the rays through `pixels` intersect the plane, and their depths."""
    rotation, translation = compute_sensor_pose("CAM_FRONT", seconds)
    rays = rotation.apply(np.column_stack([pixels, np.ones(len(pixels))]) @ np.linalg.inv(INTRINSIC).T)
    depth = (OFFSET - NORMAL @ translation) / (rays @ NORMAL)
    return translation + rays * depth[:, None], depth


def write_sensor_file(path, channel, seconds, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    if channel == "CAM_FRONT":
        encoded_depth = np.rint(
            200_000 / compute_plane_points(np.indices((HEIGHT, WIDTH))[::-1].reshape(2, -1).T, seconds)[1]
        )
        image = (
            np.stack([encoded_depth // 256, encoded_depth % 256, 0 * encoded_depth], 1)
            .reshape(HEIGHT, WIDTH, 3)
            .astype(np.uint8)
        )
        top, left = rng.integers(30, 60), rng.integers(10, 110)
        image[top : top + 24, left : left + 32, 2] = 255
        return Image.fromarray(image).save(path)
    point_count = 900 if channel == "LIDAR_TOP" else 12
    rotation, translation = compute_sensor_pose(channel, seconds)
    points = rotation.inv().apply(
        compute_plane_points(rng.uniform([8, 24], [152, 90], (point_count, 2)), seconds)[0] - translation
    )
    if channel == "LIDAR_TOP":
        return np.pad(points, ((0, 0), (0, 2))).astype("<f4").tofile(path)
    records = np.zeros(point_count, list(zip(RADAR_FIELDS.split(), RADAR_TYPES.split(), strict=True)))
    points[:3] *= 0.5  # The first 3 points are false returns, which `read_radar` must discard by state flag.
    records["x"], records["y"], records["z"] = points.T
    records["ambig_state"] = 3
    records["invalid_state"][0], records["dyn_prop"][1], records["ambig_state"][2] = 1, 7, 1
    sizes, type_codes = (" ".join(dtype[i].upper() for dtype in RADAR_TYPES.split()) for i in (1, 0))
    header = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS {RADAR_FIELDS}\nSIZE {sizes}\nTYPE {type_codes}\n"
        f"POINTS {point_count}\nDATA binary\n"
    )
    return path.write_bytes(header.encode() + records.tobytes() + b"\n")


def write_nuscenes_dataset(root, scenes=7, samples=3):
    rng = np.random.default_rng(0)
    tables = {name: [] for name in ("scene", "sample", "sample_data", "calibrated_sensor", "ego_pose", "sensor")}

    def serialize_pose(rotation, translation):
        return {"rotation": rotation.as_quat(scalar_first=True).tolist(), "translation": list(translation)}

    for channel, (modality, rotation, translation) in SENSORS.items():
        tables["sensor"].append({"token": channel, "channel": channel, "modality": modality})
        intrinsics = {"camera_intrinsic": INTRINSIC.tolist() if modality == "camera" else []}
        tables["calibrated_sensor"].append(
            {"token": channel, "sensor_token": channel, **intrinsics, **serialize_pose(rotation, translation)}
        )
    for scene in range(scenes):
        name = f"scene-{scene:04}"
        tables["scene"].append(
            {"token": name, "name": name, "description": DESCRIPTIONS[scene % 7], "first_sample_token": f"{name}-0"}
        )
        tables["sample"] += [
            {"token": f"{name}-{n}", "next": f"{name}-{n + 1}" * (n + 1 < samples)} for n in range(samples)
        ]
        for lag, (channel, (modality, _, _)) in enumerate(SENSORS.items()):
            ticks = range(3 * samples - 2)
            for tick in ticks:
                token, seconds = f"{name}-{channel}-{tick}", tick / 6 + lag / 25  # No two sensors share a timestamp.
                suffix = {"camera": "png", "lidar": "pcd.bin", "radar": "pcd"}[modality]
                filename = f"{'sweeps' if tick % 3 else 'samples'}/{channel}/{token}.{suffix}"
                write_sensor_file(root / filename, channel, seconds, rng)
                tables["ego_pose"].append({"token": token, **serialize_pose(*compute_ego_pose(seconds))})
                links = {
                    direction: f"{name}-{channel}-{tick + step}" * (tick + step in ticks)
                    for direction, step in (("prev", -1), ("next", 1))
                }
                tables["sample_data"].append(
                    {"token": token, "sample_token": f"{name}-{tick // 3}", "is_key_frame": tick % 3 == 0, **links}
                    | {"ego_pose_token": token, "calibrated_sensor_token": channel, "timestamp": int(seconds * 1e6)}
                    | {"filename": filename, "width": WIDTH, "height": HEIGHT}
                )
    (root / "v1.0-mini").mkdir()
    for table, records in tables.items():
        (root / "v1.0-mini" / f"{table}.json").write_text(json.dumps(records))
    return root
