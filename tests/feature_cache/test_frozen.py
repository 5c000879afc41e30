"""Tests that `Trainer.frozen` computes each example's features once and invalidates stale cache entries."""

import os
import shutil
import subprocess
import sys
import uuid

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headsweep
from headsweep.config.sweep_file import load_sweep_file
from headsweep.storage.feature_file import FeatureFile
from headsweep.sweep.plan import create_plan
from in_process import assert_histories_close, train_and_store_sweep, train_trials
from samples import ROOT, write_sweep

pytestmark = pytest.mark.extended

TRIALS = [{"lr": 0.01}, {"lr": 0.02}, {"lr": 0.03}]


@pytest.fixture
def sweep_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PASSES", str(tmp_path / "passes"))
    np.save(tmp_path / "x.npy", np.arange(100, dtype=np.float32).reshape(2, 50).T)
    trainer = shutil.copy(ROOT / "tests/trainers/frozen.py", tmp_path / "own.py")
    return write_sweep(
        tmp_path, trainer=f"{trainer}:FrozenBackbone", data="x.npy", parameters={"epochs": 2, "batch_size": 10}
    )


def drain_forward_log():
    """Return the number of examples and the PIDs that the backbone logged since the last call."""
    with open(os.environ["PASSES"], "a+") as file:
        file.seek(0)
        lines = [line.split() for line in file]
        file.truncate(0)
    return sum(int(count) for count, _ in lines), {int(pid) for _, pid in lines}


def test_each_example_is_computed_once_and_cache_hit_is_verified_on_one_batch(sweep_path):
    create_plan(load_sweep_file(sweep_path))
    assert drain_forward_log()[0] == 50
    first = train_trials(sweep_path, TRIALS)
    drain_forward_log()
    assert_histories_close(first[0][1].history, train_trials(sweep_path, TRIALS, "second")[0][1].history, 0)
    assert 0 < drain_forward_log()[0] <= 2 * 16  # The driver and the worker each verify one batch.
    dev = create_plan(load_sweep_file(sweep_path, {"data.split_seed": 0, "data.dev_fraction": 0.5})).split.dev
    assert (dev[3][0].shape, dev[3][1].item()) == ((6,), pytest.approx(43 / 50))


@pytest.mark.parametrize("change", ["data", "weights", "code"])
def test_change_to_data_weights_or_code_invalidates_cache(sweep_path, monkeypatch, change):
    before = create_plan(load_sweep_file(sweep_path)).split.dev[9][0]
    if change == "data":
        np.save(sweep_path.parent / "x.npy", np.load(sweep_path.parent / "x.npy") * (np.arange(50) < 49)[:, None])
    elif change == "weights":
        monkeypatch.setenv("BIAS", "1")
    else:
        (sweep_path.parent / "own.py").write_text((sweep_path.parent / "own.py").read_text().replace("tanh", "sin"))
    assert not torch.equal(create_plan(load_sweep_file(sweep_path)).split.dev[9][0], before)


def test_edited_local_file_invalidates_features_of_unsampled_rows(sweep_path):
    """Change one row's features, so that invalidation depends on the cache key and not on the verification batch."""
    trainer, setting = sweep_path.parent / "own.py", sweep_path.parent / "row.json"
    source = trainer.read_text().replace("(x / 50).tanh()", "(x / 50).tanh() * (x[:, :1] != self.row)")
    trainer.write_text(
        source.replace(
            "        rows = RowDataset",
            f"        backbone.row = int(open({str(setting)!r}).read())\n        rows = RowDataset",
        )
    )
    for row in range(40, 46):
        setting.write_text(str(row))
        dev = create_plan(load_sweep_file(sweep_path)).split.dev
        assert [index + 40 for index in range(10) if not dev[index][0].any()] == [row]


def test_stale_cache_hit_is_recomputed(sweep_path, monkeypatch):
    trainer = sweep_path.parent / "own.py"
    trainer.write_text(trainer.read_text().replace(".tanh()", ".tanh() * float(os.environ['GAIN'])"))
    features = []
    for gain in ("1", "2", "1"):
        monkeypatch.setenv("GAIN", gain)
        drain_forward_log()
        features.append(create_plan(load_sweep_file(sweep_path)).split.dev[0][0])
    assert (
        torch.equal(features[1], 2 * features[0])
        and torch.equal(features[2], features[0])
        and drain_forward_log()[0] <= 16
    )


def test_interrupted_stage_resumes(sweep_path, monkeypatch):
    monkeypatch.setenv("BREAK_AT", "32")
    with pytest.raises(KeyboardInterrupt):
        create_plan(load_sweep_file(sweep_path))
    monkeypatch.delenv("BREAK_AT")
    drain_forward_log()
    create_plan(load_sweep_file(sweep_path))
    assert drain_forward_log()[0] == 50 - 32 + 16  # The resumed stage recomputes one cached batch of 16 to verify it.


def test_augmented_stage_runs_once_per_pack(sweep_path):
    sweep_path.write_text(sweep_path.read_text().replace("data: x.npy", "data: {path: x.npy, jitter: true}"))
    ((_, alone),) = train_trials(sweep_path, TRIALS[:1], "alone")
    example_count = drain_forward_log()[0]
    assert_histories_close(alone.history, train_trials(sweep_path, TRIALS, "three")[0][1].history)
    assert drain_forward_log()[0] == example_count >= 2 * 50
    assert not (sweep_path.parent / "cache/headsweep/features").exists()


def test_splits_with_same_key_stay_separate_and_refit_joins_augmented_and_cached_splits(sweep_path):
    sweep_path.write_text(sweep_path.read_text().replace(":FrozenBackbone", ":PerSplitFeatures"))
    split = create_plan(load_sweep_file(sweep_path)).split
    assert [split.dev[0][1].item(), split.test[0][1].item()] == pytest.approx([30 / 50, 40 / 50])
    train_and_store_sweep(sweep_path, TRIALS[:1])
    drain_forward_log()
    result = headsweep.refit(sweep_path)
    assert (
        drain_forward_log()[0] in range(30 * result["epochs"], 30 * result["epochs"] + 30)
        and result["test"]["test_loss"] > 0
    )


CLUSTER_SCRIPT = """
import os, sys, headsweep
from headsweep.runtime import ray_connection
with ray_connection.connect_to_ray():
    print(os.getpid(), len(headsweep.run(sys.argv[1])))
"""


def test_cluster_workers_compute_features_and_other_nodes_fetch_them(sweep_path, monkeypatch):
    from headsweep.data.loading import load_class, open_data
    from headsweep.feature_cache.population import FeatureCacheContext, use_cache_context

    driver_pid, trial_count = map(
        int, subprocess.check_output([sys.executable, "-c", CLUSTER_SCRIPT, sweep_path]).split()[-2:]
    )
    example_count, pids = drain_forward_log()
    # The training worker recomputes one batch of 16 to verify the cache.
    assert 50 < example_count <= 50 + 16 and trial_count == 1 and driver_pid not in pids
    plan = create_plan(load_sweep_file(sweep_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(sweep_path.parent / "another node"))
    drain_forward_log()
    with use_cache_context(FeatureCacheContext(plan.sweep.storage)):
        _, split = open_data(load_class(plan.definition.source), plan.sweep.data)
    assert torch.equal(split.dev[9][0], plan.split.dev[9][0]) and drain_forward_log()[0] <= 16


@given(st.integers(1, 30), st.integers(1, 9), st.randoms(use_true_random=False))
def test_chunks_can_be_added_in_any_order(count, size, random):
    arrays = {"a": np.arange(3.0 * count).reshape(count, 3), "b": np.arange(count, dtype=np.int8)}
    file = FeatureFile(uuid.uuid4().hex, count, size)
    pending_chunks = random.sample(missing := file.find_missing_chunks(), len(missing))
    while pending_chunks:
        chunk = pending_chunks.pop()
        file.write_chunk(chunk, {name: array[file.get_row_range(chunk)] for name, array in arrays.items()})
        file = FeatureFile(file.key, count, size)
        assert file.find_missing_chunks() == sorted(pending_chunks)
    np.testing.assert_equal(file.map_arrays(), arrays)
