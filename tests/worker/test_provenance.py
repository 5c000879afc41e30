"""Tests that each score is computed from the code and data that the sweep directory records."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import headsweep
from commands import read_results, read_trial_history, run_cli
from headsweep import InputError, SweepError
from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.records import Trial
from headsweep.devices.hardware import Hardware
from headsweep.storage.fingerprint import visible_files
from headsweep.sweep.plan import create_plan
from headsweep.training.protocol import EpochRequest
from headsweep.worker.session import Worker
from samples import write_npz_images, write_sweep

pytestmark = pytest.mark.extended

TRAINER_SOURCE = """
import json, os, sys
from pathlib import Path
import torch, headsweep

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "../lib"))
import slopes

class Line(headsweep.Trainer):
    def split(self):
        json.loads((HERE / "login.json").read_text())
        x = torch.linspace(-1, 1, 16)[:, None]
        return headsweep.Split(*(torch.utils.data.TensorDataset(x[n::2]) for n in (0, 1)))

    def model(self, params):
        self.shift = json.loads((HERE / "cfg.json").read_text())["shift"]
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, params):
        return (model(batch[0]) - slopes.SLOPE * batch[0] - self.shift).square().mean()
"""
FILES = {
    "project/line.py": TRAINER_SOURCE,
    "project/cfg.json": '{"shift": 1}',
    "project/login.json": '{"api_key": "not-a-real-key"}',
    "lib/slopes.py": "SLOPE = 2\n",
}


def write_project(directory):
    for name, text in FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    return write_sweep(directory / "project", trainer="line.py:Line", storage="../runs", parameters={"epochs": 2})


def make_epoch_runner(plan):
    plan.sweep_directory.files.write_json("owner.json", {"token": "t"})
    worker = Worker(plan.create_run_context("t"), Hardware(torch.device("cpu"), 1))
    trial = plan.definition.initial_configurations[0]
    return lambda epoch_history=(): worker.handle_request(
        EpochRequest(1, "fp32", [Trial("a", "a", 0, 1, trial, 0, list(epoch_history))])
    )["a"]


def count_stored_epochs(plan):
    return len(plan.sweep_directory.get_trial_directory("a").read_json("history.json"))


def test_imported_and_opened_files_are_hashed_and_stored(tmp_path):
    path = write_project(tmp_path)
    run_cli("run", path)
    for name, edited in {"lib/slopes.py": "SLOPE = 3", "project/cfg.json": '{"shift": 0}'}.items():
        (tmp_path / name).write_text(edited)
        assert f"{Path(name).name}, which changed" in run_cli("run", path, code=2).stderr
        (tmp_path / name).write_text(FILES[name])
    (tmp_path / "lib/slopes.py").write_text("SLOPE = 2  # a comment changes nothing\n")
    run_cli("run", path)

    directory, (row,) = tmp_path / "runs/sweep", read_results(path)
    assert not [file for file in directory.rglob("*") if file.is_file() and b"not-a-real-key" in file.read_bytes()]
    shutil.move(tmp_path / "project/login.json", directory / "trainer")
    shutil.rmtree(tmp_path / "project")
    shutil.rmtree(tmp_path / "lib")
    rerun = run_cli("run", directory / "winner.yaml", "--debug", cwd=tmp_path)
    assert f"dev_loss {read_trial_history(row)[-1]['dev_loss']:.4g}" in rerun.stderr


def test_editing_file_during_run_raises_sweep_error(tmp_path):
    plan = create_plan(load_sweep_file(write_project(tmp_path)))
    first = make_epoch_runner(plan)()
    (tmp_path / "project/cfg.json").write_text('{"shift": 0}')
    with pytest.raises(SweepError, match=r"cfg\.json, which the trainer reads, has changed"):
        make_epoch_runner(plan)(first.history)
    assert count_stored_epochs(plan) == 1


@pytest.fixture
def image_sweep(tmp_path):
    data = write_npz_images(tmp_path / "data")
    return write_sweep(tmp_path, trainer="confhead", data=data, parameters={"widths": [2]}), Path(data)


def negate_inputs(file):
    arrays = dict(np.load(file))
    np.savez(file, **arrays | {"inputs": -arrays["inputs"]})


def test_data_change_before_worker_start_raises_sweep_error(image_sweep):
    plan = create_plan(load_sweep_file(image_sweep[0]))
    negate_inputs(image_sweep[1] / "g1/2.npz")
    with pytest.raises(SweepError, match="has changed since the sweep started"):
        make_epoch_runner(plan)


def test_data_change_between_epochs_raises_sweep_error(image_sweep):
    plan, file = create_plan(load_sweep_file(image_sweep[0])), image_sweep[1] / "g1/2.npz"
    run_epoch = make_epoch_runner(plan)
    file.touch()
    first_history = list(run_epoch().history)
    negate_inputs(file)
    with pytest.raises(SweepError, match=r"g1/2\.npz has changed"):
        run_epoch(first_history)
    assert count_stored_epochs(plan) == 1


def test_symlinks_do_not_duplicate_files(image_sweep):
    path, data = image_sweep
    files, summary = visible_files(str(data)), headsweep.check(path)
    for link, target in {"a-latest": "g3", "loop": ".", "g0/up": "..", "above": "..", "gone": "nowhere"}.items():
        (data / link).symlink_to(target)
    (data / "g1/twin.npz").symlink_to("../g2/0.npz")
    (data / "g1/self.npz").symlink_to("self.npz")
    assert (visible_files(str(data)), headsweep.check(path)) == (files, summary)


def test_symlinked_and_underscore_prefixed_groups_are_included(image_sweep, tmp_path):
    data = image_sweep[1]
    (data / "g0").rename(data / "__g0")
    (data / "g1").rename(tmp_path / "elsewhere")
    (data / "g1").symlink_to(tmp_path / "elsewhere")
    assert sum(create_plan(load_sweep_file(image_sweep[0])).identity.examples) == 23


@pytest.mark.parametrize("filename", ["README.md", "sweep.json", "owner.json", "trials/1/config.json"])
def test_existing_non_sweep_directory_is_not_modified(tmp_path, filename):
    (file := tmp_path / "runs/sweep" / filename).parent.mkdir(parents=True)
    file.write_text(json.dumps({"mine": True}))
    before = sorted(tmp_path.glob("runs/**/*"))
    with pytest.raises(InputError, match="not a sweep directory"):
        headsweep.run(write_sweep(tmp_path))
    assert (sorted(tmp_path.glob("runs/**/*")), json.loads(file.read_text())) == (before, {"mine": True})
