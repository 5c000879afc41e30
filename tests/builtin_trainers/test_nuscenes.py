"""End-to-end tests from raw nuScenes data to an evaluated confidence head."""

import json
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

import headsweep
from commands import read_results, read_trial_history, run_cli
from headsweep import InputError
from headsweep_trainers.confhead import ConfHead, load_head, p_error_map
from headsweep_trainers.confhead.cache import CachedImages
from headsweep_trainers.confhead.grids import compute_error_grid
from headsweep_trainers.confhead.nuscenes import cache_builder, geometry
from headsweep_trainers.confhead.nuscenes.point_clouds import read_lidar, read_radar
from headsweep_trainers.confhead.nuscenes.tables import NuScenesTables
from headsweep_trainers.confhead.settings import Data
from in_process import assert_histories_close, train_trials
from samples import ROOT, write_sweep
from synthetic_nuscenes import GRID, write_nuscenes_dataset

pytestmark = pytest.mark.extended

EXACT_MODEL, BIASED_MODEL = (
    f"{ROOT}/tests/synthetic_nuscenes.py:{name}" for name in ("ExactDepthModel", "BiasedDepthModel")
)


def build_test_cache(root, out, model=EXACT_MODEL, splits=None, **settings):
    """Build the cache in `out` as `headsweep prepare confhead` does, but without Ray."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_builder, "_write_entries", lambda frames, writer, *_: writer()(frames))
        settings = {"temporal": True, "radar_sweeps": 5} | settings
        return cache_builder.build_cache(root, "v1.0-mini", out, model, splits=splits, batch_size=4, **settings)


@pytest.fixture(scope="module")
def nuscenes_directory(tmp_path_factory):
    return write_nuscenes_dataset(tmp_path_factory.mktemp("drive"))


@pytest.fixture(scope="module")
def biased_cache(nuscenes_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("flawed")
    build_test_cache(nuscenes_directory, out, BIASED_MODEL)
    return out


def test_real_frame_projection_matches_expected_values(reference):
    root = reference / "nuscenes-frame"
    expected = json.loads((root / "expected.json").read_text())
    frames = list(NuScenesTables(root, "v1.0-mini").iter_frames(True, 5))
    assert {frame.channel for frame in frames} == set(expected)
    for frame in frames:
        uvz = geometry.find_visible_points(read_lidar(frame.lidar.path), frame.lidar, frame.camera)
        points = np.pad(uvz, ((0, 0), (0, 3))).astype(np.float32)
        labelled = ~np.isnan(
            compute_error_grid(points, {"scale": 1, "shift": 0}, (900, 1600), (74, 132), Data(path=""))
        )
        actual = dict(zip(("mean_u", "mean_v", "mean_depth_m"), uvz.mean(0), strict=True))
        actual |= {
            "points": len(uvz),
            "labelled_cells_132x74": labelled.sum(),
            "first_labelled_row": labelled.any(1).argmax(),
        }
        assert actual == pytest.approx(expected[frame.channel], abs=2e-3)


def test_depth_anything_yields_64_features_and_p_error_map_matches_head(reference, tmp_path):
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

    # Use the neck and head sizes of Depth Anything Base with a smaller backbone. The output shapes are unchanged.
    backbone = Dinov2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=1,
        image_size=518,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=16,
        neck_hidden_sizes=[96, 192, 384, 768],
        fusion_hidden_size=128,
    )
    DepthAnythingForDepthEstimation(config).save_pretrained(tmp_path / "model")
    root = shutil.copytree(reference / "nuscenes-frame", tmp_path / "frame", copy_function=shutil.copyfile)
    table = root / "v1.0-mini/sample_data.json"
    table.write_text(json.dumps(json.loads(table.read_text())[:2]))
    build_test_cache(root, tmp_path / "cache", str(tmp_path / "model"))
    images = CachedImages(Data(path=str(tmp_path / "cache")))
    example = images[0]
    assert example["features"].shape == (64, 74, 132)

    head = ConfHead(65, [4], 2.0)
    head.std[:64] = example["features"].float().std() + 1e-12
    inputs = {"features": True, "depth": True, "temporal": False, "radar": False}
    fields = {"in_channels": 65, "widths": [4], "pos_weight": 2.0, "cache": images.description}
    torch.save({"head": head.state_dict(), "inputs": inputs, **fields}, tmp_path / "head.pt")
    expected = head.p_error(torch.cat([example["features"].float(), example["extra_channels"][:1]])[None])[0, 0]
    actual = p_error_map(next(root.glob("samples/CAM_FRONT/*.jpg")), tmp_path / "head.pt")
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


def test_exact_model_has_zero_error_and_zero_temporal_spread(nuscenes_directory, tmp_path):
    assert "lidar fit failed for 0" in build_test_cache(nuscenes_directory, tmp_path)
    for align in ("lidar", "radar"):
        images = CachedImages(Data(path=str(tmp_path), align=align))
        example = images[1]  # Frame 1 is in the middle of its scene, so it has all four neighbouring frames.
        _, spread, residual, mask = example["extra_channels"]
        assert (~example["error"].isnan()).sum() > 300
        assert example["error"].nan_to_num().max() < 2e-3
        assert spread.median() < 1e-4 and spread.max() < 0.01  # The depth in one image corner exceeds 80 m.
        assert mask.sum() > 100
        assert residual.max() < 2e-3
    assert np.median(np.load(images.files[3])["temporal_count"]) == 5
    assert sorted(set(images.conditions)) == [("day", "clear"), ("day", "rain"), ("night", "rain")]


def test_prepare_run_and_evaluate_detect_injected_error(nuscenes_directory, biased_cache, tmp_path):
    cache = shutil.copytree(biased_cache, tmp_path / "cache")
    modification_times = {file: file.stat().st_mtime_ns for file in cache.glob("entries/scene-0000/*")}
    # Delete the index and six scenes' metadata to simulate an interrupted build.
    for file in [cache / "index.json", *cache.glob("entries/scene-000[1-6]/*.json")]:
        file.unlink()
    process = run_cli(
        "prepare",
        "confhead",
        "--nuscenes",
        nuscenes_directory,
        "--version",
        "v1.0-mini",
        "--out",
        cache,
        "--model",
        BIASED_MODEL,
    )
    assert "18 of 21 images to build, about" in process.stderr
    assert modification_times == {file: file.stat().st_mtime_ns for file in modification_times}

    inputs = {"values": [["features"], ["radar", "Depth", "temporal", "features"]]}
    parameters = {"epochs": 30, "batch_size": 2, "lr": 0.03, "widths": [8], "tau": 0.15, "inputs": inputs}
    path = write_sweep(tmp_path, trainer="confhead", data="cache", parameters=parameters)
    run_cli("run", path)
    rows = read_results(path)
    assert len({read_trial_history(row)[0]["time"] for row in rows}) == 1  # Trials of one pack share a timestamp.
    table = json.loads(
        run_cli("evaluate", f"{rows[0]['dir']}/best.pt", "--data", cache, "--split", "all", "--format", "json").stdout
    )
    assert {line["subset"] for line in table} == {"all", "day", "rain", "night"}
    assert all(line["low"] - 2e-3 <= line["value"] <= line["high"] + 2e-3 for line in table)

    head, enabled_inputs, _ = load_head(next(row["dir"] for row in rows if row["params"]["inputs"] == ["features"]))
    images = CachedImages(Data(path=str(cache)))
    features = images[images.tags.index(("val",))]["features"]
    p_error = head.p_error(features[None])[0, 0]
    assert (enabled_inputs["features"], enabled_inputs["radar"], p_error.shape) == (True, False, GRID)
    assert p_error[features[2] == 1].mean() > 0.8 > 0.2 > p_error[features[2] == 0].mean()


def test_dev_scenes_cover_each_condition_and_exclude_val(biased_cache, tmp_path):
    from headsweep_trainers.confhead.images import split_images

    images = CachedImages(data := Data(path=str(biased_cache)))
    train_indices, dev, scenes = split_images(images, data)
    assert {images.conditions[index] for index in dev} == set(images.conditions)
    assert {images.tags[index] for index in train_indices + dev} == {("train",)}
    assert set(scenes).isdisjoint(images.groups[index] for index in train_indices)


def test_input_subset_in_pack_reproduces_its_score(biased_cache, tmp_path):
    path = write_sweep(tmp_path, trainer="confhead", data=str(biased_cache), parameters={"epochs": 2, "widths": [4]})
    (directory, packed), _ = train_trials(path, [{"inputs": ["depth", "radar"]}, {}])
    assert load_head(directory)[2]["channels"] == ["disparity", "radar_residual", "radar_mask"]
    scores = headsweep.evaluate(directory, biased_cache).query("subset == 'all' and metric == 'dev_ause'")
    assert scores.value.item() == pytest.approx(min(epoch["dev_ause"] for epoch in packed.history))


def test_original_format_checkpoints_load_and_evaluate(biased_cache, tmp_path):
    depths = {"min_depth": 1.0, "max_depth": 80.0}
    inputs = dict.fromkeys(("features", "depth", "temporal", "radar"), True)
    inputs |= {
        "labels": {"align": "lidar", "tau": 0.1, **depths},
        "radar_cfg": {"align": "radar", "radius": 1, "max_sweeps": 0, **depths},
    }
    fields = {
        "in_channels": 7,
        "widths": (4, 4),
        "channels": [],
        "epoch": 8,
        "history": [],
        "pos_weight": 1.658,
        "cache": "x",
        "git": "y",
    }
    torch.save({"head": ConfHead(7, [4, 4]).state_dict(), "inputs": inputs, **fields}, tmp_path / "head.pt")
    head, loaded_inputs, loaded_fields = load_head(tmp_path / "head.pt")
    assert (loaded_inputs, loaded_fields, head.class_weight, head.training) == (inputs, fields, 1.658, False)
    assert headsweep.evaluate(tmp_path / "head.pt", biased_cache, "val").images.eq(3).all()
    with pytest.raises(InputError, match="also needs temporal and radar"):
        p_error_map("any.jpg", tmp_path / "head.pt")


def test_swept_radar_settings_share_pack_and_match_data_settings(biased_cache, tmp_path):
    parameters, radar = {"epochs": 2, "widths": [4]}, {"radius": 2, "max_sweeps": 1, "align": "lidar", "max_depth": 20}
    path = write_sweep(tmp_path, trainer="confhead", data=str(biased_cache), parameters=parameters)
    (_, default_outcome), (directory, swept_outcome) = train_trials(
        path, [{}, {f"radar_{name}": value for name, value in radar.items()}]
    )
    path = write_sweep(
        tmp_path, trainer="confhead", data={"path": str(biased_cache), "radar": radar}, parameters=parameters
    )
    assert_histories_close(swept_outcome.history, train_trials(path, [{}], "fixed")[0][1].history)
    assert swept_outcome.history[0]["time"] == default_outcome.history[0]["time"]
    assert swept_outcome.history[0]["train_loss"] != default_outcome.history[0]["train_loss"]
    assert load_head(directory)[1]["radar_cfg"] == radar | {"min_depth": 1}
    scores = headsweep.evaluate(directory, biased_cache).query("subset == 'all' and metric == 'dev_ause'")
    assert scores.value.item() == pytest.approx(min(epoch["dev_ause"] for epoch in swept_outcome.history))


@pytest.mark.slow
def test_published_ablations_train_in_two_packs(biased_cache, tmp_path):
    path = shutil.copy(ROOT / "sweeps/confhead-ablations.yaml", tmp_path)
    (tmp_path / "confhead-ablations.yaml").write_text(Path(path).read_text().replace("38000", "5"))
    overrides = ["--set", "parameters={epochs: 1, widths: [4]}", "--set", f"data={biased_cache}"]
    run_cli("run", path, *overrides, cwd=tmp_path)
    epochs = [read_trial_history(row)[0] for row in read_results(tmp_path / "runs/confhead-ablations")]
    assert len({epoch["train_loss"] for epoch in epochs}) == len(epochs) == 17
    assert len({epoch["time"] for epoch in epochs}) == 2


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": [0, 1, 2, 3], "val": [3, 4, 5, 6]}, "scene-0003 is in both train and val"),
        ({"train": [0, 1, 2, 3], "val": [4, 5, 60]}, "lists scene-0060.*omits scene-0006"),
        ({"train": [0, 1, 2, 3], "val": [4, 5, "sceen-0006"]}, "Did you mean scene-0006"),
    ],
)
def test_overlapping_or_misspelled_splits_are_rejected(nuscenes_directory, tmp_path, splits, message):
    names = {tag: [f"scene-{n:04}" if isinstance(n, int) else n for n in scenes] for tag, scenes in splits.items()}
    (tmp_path / "splits.json").write_text(json.dumps(names))
    with pytest.raises(InputError, match=message):
        build_test_cache(nuscenes_directory, tmp_path / "cache", splits=tmp_path / "splits.json")


def test_scenes_that_were_not_downloaded_are_skipped_and_counted(nuscenes_directory, tmp_path):
    partial = shutil.copytree(nuscenes_directory, tmp_path / "drive", ignore=shutil.ignore_patterns("scene-000[15]-*"))
    assert "15 images of 5 scene(s).\n2 scene(s) were skipped" in build_test_cache(partial, tmp_path / "cache")
    assert {"scene-0001", "scene-0005"}.isdisjoint(CachedImages(Data(path=str(tmp_path / "cache"))).groups)
    assert "21 images of 7 scene(s)" in build_test_cache(nuscenes_directory, tmp_path / "cache")


def test_empty_radar_cloud_loads_and_truncated_cloud_is_rejected(nuscenes_directory, tmp_path):
    text, marker, body = next(nuscenes_directory.glob("samples/RADAR_FRONT/*")).read_bytes().partition(b"DATA binary\n")
    (tmp_path / "a.pcd").write_bytes(text + marker + np.float32("nan").tobytes() + body[4:])
    assert read_radar(str(tmp_path / "a.pcd")).shape == (0, 3)
    (tmp_path / "a.pcd").write_bytes(text + marker + body[:50])
    with pytest.raises(InputError, match=r"a\.pcd is truncated"):
        read_radar(str(tmp_path / "a.pcd"))


def edit_index(cache, change):
    index = json.loads((cache / "index.json").read_text())
    (cache / "index.json").write_text(json.dumps(index | change(index)))


def truncate_entries(cache):
    for file in cache.glob("entries/*/*-3.npz"):
        file.write_bytes(file.read_bytes()[:999])


@pytest.mark.parametrize(
    ("corrupt_cache", "message"),
    [
        (truncate_entries, r"CAM_FRONT-3\.npz is truncated"),
        (lambda cache: edit_index(cache, lambda _: {"fingerprint": "old"}), r"index\.json is stale"),
        (lambda cache: next(cache.glob("entries/scene-0006/*-6.npz")).unlink(), r"scene-0006-CAM_FRONT-6\.npz"),
        (lambda cache: edit_index(cache, lambda index: {"entries": index["entries"][-3:]}), "only one scene"),
    ],
)
def test_corrupt_cache_error_includes_cause(biased_cache, tmp_path, corrupt_cache, message):
    corrupt_cache(shutil.copytree(biased_cache, tmp_path / "cache"))
    with pytest.raises(InputError, match=message):
        headsweep.check(write_sweep(tmp_path, trainer="confhead", data="cache"))


def test_cache_without_positive_cell_is_rejected(nuscenes_directory, tmp_path):
    build_test_cache(nuscenes_directory, tmp_path / "cache")
    with pytest.raises(InputError, match="no positive cell"):
        headsweep.check(write_sweep(tmp_path, trainer="confhead", data="cache"))


def test_prepare_validates_settings_files_and_disk_space_before_writing(
    nuscenes_directory, biased_cache, tmp_path, monkeypatch
):
    with pytest.raises(InputError, match="radar_sweeps was 5 and is now 1"):
        build_test_cache(nuscenes_directory, biased_cache, BIASED_MODEL, radar_sweeps=1)
    with pytest.raises(InputError, match="depth_model"):
        build_test_cache(nuscenes_directory, biased_cache, EXACT_MODEL)
    partial = shutil.copytree(nuscenes_directory, tmp_path / "drive", ignore=shutil.ignore_patterns("sweeps"))
    with pytest.raises(InputError, match=r"sweeps/CAM_FRONT/scene-0000-CAM_FRONT-1\.png is missing"):
        build_test_cache(partial, tmp_path / "cache")
    assert "radar fit failed for 21" in build_test_cache(partial, tmp_path / "cache", temporal=False, radar_sweeps=1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match="GB free"):
        build_test_cache(nuscenes_directory, tmp_path / "other")
    assert not (tmp_path / "other").exists()
