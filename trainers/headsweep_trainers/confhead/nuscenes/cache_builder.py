"""Builds a confhead cache: writes `cache.json`, the missing entries and `index.json`."""

import math
import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from headsweep import Data, InputError, hold_out
from headsweep.toolkit import (
    LocalFolder,
    SweepFolder,
    Terminal,
    digest,
    fingerprint,
    lock,
    read_mapping,
    spread,
    suggest,
    visible_files,
)
from headsweep_trainers.confhead.cache import FORMAT_VERSION, get_entry_stem, is_cache, read_json
from headsweep_trainers.confhead.nuscenes.entries import EntryWriter, load_depth_model
from headsweep_trainers.confhead.nuscenes.tables import Frame, NuScenesTables

VAL_FRACTION = 0.15
POINT_BYTES_PER_ENTRY = 120_000  # A conservative size estimate for one entry's lidar and radar points.


def build_cache(
    root: Path,
    version: str,
    output_path: Path,
    model: str,
    temporal: bool,
    radar_sweeps: int,
    splits: Path | None,
    batch_size: int,
) -> str:
    """Build or complete the cache in `output_path`, and return a summary."""
    terminal, output_directory = Terminal(), LocalFolder(str(output_path))
    frames = list(NuScenesTables(root, version).iter_frames(temporal, radar_sweeps))
    if not frames:
        raise InputError(f"{root / version} has no camera key frames.")
    if invalid_name := next((n for f in frames for n in (f.scene, f.key) if not re.fullmatch(r"\w[\w .-]*", n)), None):
        raise InputError(f"{root / version}: the scene name or token {invalid_name!r} is not a valid file name.")
    tags = _assign_scene_tags(frames, splits)
    settings = {
        "version": version,
        **_get_model_settings(model),
        "temporal": temporal,
        "radar_sweeps": radar_sweeps,
    }
    settings_fingerprint = _compute_settings_fingerprint(output_path, settings)
    missing = [frame for frame in frames if not _is_entry_complete(output_path, frame)]
    missing_files = _find_missing_files(missing)
    frames = [frame for frame in frames if frame.scene not in missing_files]
    missing = [frame for frame in missing if frame.scene not in missing_files]
    if not frames:
        first_missing_file = min(missing_files.values())
        hint = " With key frames only, pass --no-temporal --radar-sweeps 1." if "/sweeps/" in first_missing_file else ""
        raise InputError(f"No scene has all of its sensor files. For example, {first_missing_file} is missing.{hint}")
    if missing:
        size = _require_disk_space(
            output_path, len(missing), load_depth_model(model).feature_shape(*missing[0].camera.size)
        )
        terminal.say(f"{len(missing):,} of {len(frames):,} images to build, about {size} in {output_path}.")
    with lock.own(output_directory):
        output_directory.write_json(
            "cache.json", {"format_version": FORMAT_VERSION, "fingerprint": settings_fingerprint, "settings": settings}
        )
        if missing:
            create_writer = partial(EntryWriter, model, str(output_path), settings_fingerprint, batch_size)
            _write_entries(missing, create_writer, batch_size, output_path, terminal)
        entries = [_build_index_entry(frame, tags) for frame in frames]
        output_directory.write_json("index.json", {"fingerprint": settings_fingerprint, "entries": entries})
    entry_metadata = [read_json(f"{get_entry_stem(str(output_path), frame.scene, frame.key)}.json") for frame in frames]
    lidar, radar = (sum(metadata[fit] is None for metadata in entry_metadata) for fit in ("fit_lidar", "fit_radar"))
    lines = [f"{output_path} has {len(frames):,} images of {len(tags) - len(missing_files):,} scene(s)."]
    if missing_files:
        example_file = min(missing_files.values())
        lines.append(f"{len(missing_files):,} scene(s) were skipped for missing files, such as {example_file}.")
    lines.append(f"The lidar fit failed for {lidar:,} image(s), which have no labels.")
    lines.append(f"The radar fit failed for {radar:,} image(s), whose radar channels are zero.")
    return "\n".join(lines)


def _write_entries(
    frames: Sequence[Frame], create_writer: Any, batch_size: int, output_path: Path, terminal: Terminal
) -> None:
    batches = [frames[start : start + batch_size] for start in range(0, len(frames), batch_size)]
    with terminal.quiet(SweepFolder(str(output_path))), terminal.bar() as update_progress:
        completed_count = 0
        for count in spread(create_writer, batches, terminal.say):
            completed_count += count
            update_progress(completed_count, len(frames), f"{completed_count:,}/{len(frames):,} images")


def _get_model_settings(model: str) -> dict[str, Any]:
    model_path = model.rpartition(":")[0] if ".py:" in model else model
    content = (
        fingerprint(model_path, visible_files(model_path)) + model.removeprefix(model_path)
        if os.path.exists(model_path)
        else model
    )
    return {"depth_model": model, "depth_model_content": content}


def _compute_settings_fingerprint(output_path: Path, settings: dict[str, Any]) -> str:
    """Return the fingerprint of `settings`, which must match that of any existing cache in `output_path`."""
    # `depth_model` is not hashed, because the model directory may move.
    hashed_settings = {key: value for key, value in settings.items() if key != "depth_model"}
    if is_cache(str(output_path)):
        stored_description = read_json(f"{output_path}/cache.json", "fingerprint", "settings")
        if stored_description["fingerprint"] != digest(hashed_settings):
            old_settings = stored_description["settings"]
            changes = [
                f"{key} was {old_settings.get(key)} and is now {new}"
                for key, new in settings.items()
                if old_settings.get(key) != new
            ]
            raise InputError(
                f"{output_path} was built with other settings: {'; '.join(changes)}. Choose another --out."
            )
    elif output_path.exists() and (
        existing_names := {"entries", "index.json", "engine.log"} & set(os.listdir(output_path))
    ):
        raise InputError(
            f"{output_path} has {min(existing_names)} but no cache.json, so it is not a cache. Choose another --out."
        )
    return digest(hashed_settings)


def _is_entry_complete(output_path: Path, frame: Frame) -> bool:
    stem = get_entry_stem(str(output_path), frame.scene, frame.key)
    return os.path.exists(f"{stem}.json") and os.path.exists(f"{stem}.npz")


def _find_missing_files(frames: Sequence[Frame]) -> dict[str, str]:
    """Return one missing sensor file per incomplete scene. Partial downloads of nuScenes are common."""
    missing_files: dict[str, str] = {}
    for frame in frames:
        for reading in (frame.camera, frame.lidar, *frame.neighbours, *frame.radar):
            if frame.scene not in missing_files and not os.path.exists(reading.path):
                missing_files[frame.scene] = reading.path
    return missing_files


def _require_disk_space(output_path: Path, entry_count: int, feature_shape: tuple[int, int, int]) -> str:
    _, height, width = feature_shape
    required_bytes = entry_count * (2 * math.prod(feature_shape) + 7 * height * width + POINT_BYTES_PER_ENTRY)
    existing_directory = next(directory for directory in (output_path, *output_path.parents) if directory.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{output_path} needs about {required_bytes / 1e9:.3g} GB more, "
            f"but its disk has {free_bytes / 1e9:.3g} GB free."
        )
    return f"{required_bytes / 1e9:.3g} GB"


def _assign_scene_tags(frames: Sequence[Frame], splits: Path | None) -> dict[str, list[str]]:
    conditions = {frame.scene: frame.condition for frame in frames}
    if splits:
        return _read_scene_tags(splits, list(conditions))
    val: set[str] = set()
    for condition in set(conditions.values()):
        scenes = [scene for scene, scene_condition in conditions.items() if scene_condition == condition]
        if len(scenes) > 2:  # At least two scenes must remain for the train and dev splits.
            val.update(hold_out(scenes, Data(path="", dev_fraction=VAL_FRACTION)))
    return {scene: ["val" if scene in val else "train"] for scene in conditions}


def _read_scene_tags(splits: Path, scenes: list[str]) -> dict[str, list[str]]:
    """Return the tags of each of `scenes` from the `splits` file, which may list other nuScenes versions' scenes."""
    tags: dict[str, list[str]] = {}
    for tag, names in read_mapping(splits).items():
        if not isinstance(names, list):
            raise InputError(f"{splits}: expected a list of scene names under {tag}, but got {type(names).__name__}.")
        for name in names:
            if (name := str(name).strip()) not in scenes and not re.fullmatch(r"scene-\d{4}", name):
                raise InputError(f"{splits}: {tag} lists {name}, which is not a scene. {suggest(name, scenes)}"[:500])
            tags.setdefault(name, []).append(str(tag).strip().lower())
    for name, scene_tags in tags.items():
        if "train" in scene_tags and (held_out_tags := {"val", "dev", "test"}.intersection(scene_tags)):
            raise InputError(
                f"{splits}: {name} is in both train and {min(held_out_tags)}, which leaks train data into that split."
            )
    unknown, unlisted = sorted(set(tags) - set(scenes)), sorted(set(scenes) - set(tags))
    if unknown and unlisted:
        raise InputError(
            f"{splits} lists {unknown[0]}, which is not in the dataset, and omits {unlisted[0]}. Check the spelling."
        )
    if not tags:
        raise InputError(f"{splits} lists no scene.")
    return {scene: list(dict.fromkeys(tags.get(scene, []))) for scene in scenes}


def _build_index_entry(frame: Frame, tags: dict[str, list[str]]) -> dict[str, Any]:
    identity = {"key": frame.key, "scene": frame.scene, "channel": frame.channel, "index": frame.index}
    path = f"{get_entry_stem('', frame.scene, frame.key).lstrip('/')}.npz"
    condition, weather = frame.condition
    return identity | {"condition": condition, "weather": weather, "tags": tags[frame.scene], "path": path}
