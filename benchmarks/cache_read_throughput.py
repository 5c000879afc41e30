"""Measure the throughput, memory use and index opening time of confhead's cache reader, on 64x74x132 features."""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from headsweep.data.default_loader import DefaultLoader
from headsweep.devices.hardware import Hardware
from headsweep.state.rng import SharedGenerators
from headsweep_trainers.confhead.images import open_images, split_images
from headsweep_trainers.confhead.settings import Data
from headsweep_trainers.confhead.trainer import ConfheadTrainer

DISTINCT_ENTRY_COUNT = 1000  # 1,000 entries take 1.4 GB, more than any CPU cache. Later entries are hard links.


def write_cache(root, count):
    rng, fit = np.random.default_rng(0), {"scale": 0.1, "shift": 0.01}
    meta = json.dumps({"fingerprint": "f", "image": {"width": 1600, "height": 900}, "fit_lidar": fit, "fit_radar": fit})
    arrays = {
        "features": rng.normal(size=(64, 74, 132)).astype(np.float16),
        "disparity_grid": rng.random((74, 132), np.float32),
    }
    arrays |= {"temporal_relstd": np.zeros((74, 132), np.float16), "temporal_count": np.ones((74, 132), np.uint8)}
    for name, point_count in {"lidar": 3500, "radar": 300}.items():
        arrays[name] = rng.uniform([0, 200, 1, 0, 0, 0], [1600, 900, 80, 1, 5, 5], (point_count, 6)).astype(np.float32)
    entries = [
        {"key": str(n), "scene": f"scene-{n // 200}", "condition": "day", "weather": "clear", "tags": ["train"]}
        for n in range(count)
    ]
    stems = [f"{root}/entries/{entry['scene']}/{entry['key']}" for entry in entries]
    for index, stem in enumerate(stems):
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        if index < DISTINCT_ENTRY_COUNT:
            np.savez(f"{stem}.npz", **arrays)
            Path(f"{stem}.json").write_text(meta)
        for suffix in (".npz", ".json") if index >= DISTINCT_ENTRY_COUNT else ():
            os.link(stems[index % DISTINCT_ENTRY_COUNT] + suffix, stem + suffix)
    Path(root, "cache.json").write_text(json.dumps({"format_version": 1, "fingerprint": "f"}))
    Path(root, "index.json").write_text(json.dumps({"fingerprint": "f", "entries": entries}))


with tempfile.TemporaryDirectory() as root:
    write_cache(root, 150_000)
    os.sync()
    start, data = time.perf_counter(), Data(path=root)
    images = open_images(data)
    split_images(images, data)
    print(f"Opening, splitting and finding all {len(images.files) // 2:,} entries: {time.perf_counter() - start:.1f} s")
    loader = DefaultLoader(
        ConfheadTrainer(data), images, Hardware(torch.device("cpu"), os.cpu_count()), SharedGenerators([])
    )
    loader.preload_examples(keep=True)
    sampled_indices = torch.randperm(len(images))[:4000]
    for epoch in (1, 2, 3):
        start = time.perf_counter()
        count = sum(
            len(batch["error"]) for batch in loader.iterate_batches(sampled_indices[torch.randperm(4000)].split(8), 0)
        )
        memory = psutil.Process().memory_info().rss / 1e9
        print(f"Pass {epoch}: {count / (time.perf_counter() - start):,.0f} images a second, {memory:.2f} GB in use")
