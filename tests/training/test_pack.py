"""Tests of the training loop against a reference PyTorch loop, and of failure isolation between trials."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from headsweep import SweepError
from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.outcomes import Deferred, Diverged, Failed, OutOfMemory
from headsweep.core.records import Trial
from headsweep.data.default_loader import DefaultLoader
from headsweep.devices.hardware import Hardware
from headsweep.state.rng import SharedGenerators, compute_epoch_order, derive_weights_seed
from headsweep.sweep.plan import create_plan
from headsweep.training.protocol import EpochRequest
from headsweep.worker.session import Worker
from in_process import DEVICES, assert_histories_close, start_ranks, train_trials
from samples import write_npz_images, write_sweep

PARAMS = {"epochs": 3, "batch_size": 4, "lr": 0.01, "widths": [6, 4], "tau": 0.12}


@pytest.fixture(scope="module")
def confhead_sweep_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pack")
    # Each split has 13 images, so the last batch has size 1 and some ranks get an empty shard.
    data = {"path": write_npz_images(directory / "data", (13, 13), (3, 90, 200)), "dev_fraction": 0.5}
    return write_sweep(directory, trainer="confhead", data=data, parameters=PARAMS)


@pytest.fixture(scope="module")
def reference_losses(confhead_sweep_path):
    """Return the train and dev loss of each epoch, from a reference loop that is independent of `Pack`."""
    (dev_group,) = create_plan(load_sweep_file(confhead_sweep_path)).split.dev_groups

    def read_split(dev):
        files = [
            np.load(f)
            for f in sorted(confhead_sweep_path.parent.glob("data/*/*.npz"))
            if (f.parent.name == dev_group) == dev
        ]
        return [torch.tensor(np.stack([file[name] for file in files])) for name in ("inputs", "error")]

    (x, error), dev = read_split(False), read_split(True)
    mean, std = x.mean((0, 2, 3), keepdim=True), x.std((0, 2, 3), keepdim=True, correction=0)
    weight = (error <= 0.12).sum() / (error > 0.12).sum()
    torch.manual_seed(derive_weights_seed(0, 0))
    net = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1)
    )
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * 4)

    def compute_losses(x, error):
        labelled = ~error.isnan()
        logits = net((x - mean) / std)[:, 0][labelled]
        return F.binary_cross_entropy_with_logits(
            logits, (error[labelled] > 0.12).float(), pos_weight=weight, reduction="none"
        )

    history = []
    for epoch in (1, 2, 3):
        batch_losses = []
        for batch in compute_epoch_order(len(x), 0, epoch, None).split(4):
            batch_losses.append(compute_losses(x[batch], error[batch]))
            optimizer.zero_grad()
            (batch_losses[-1].sum() / max(len(batch_losses[-1]), 1)).backward()
            optimizer.step()
            schedule.step()
        history += [torch.cat(batch_losses).mean().item(), compute_losses(*dev).mean().item()]
    return history


def get_losses(outcome):
    return [epoch[name] for epoch in outcome.history for name in ("train_loss", "dev_loss")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("other_trial_changes", [[], [{"widths": [2, 2, 2]}, {"class_weight": 4}]])
def test_losses_match_reference_loop(confhead_sweep_path, reference_losses, other_trial_changes, device):
    outcome = train_trials(
        confhead_sweep_path, [{}, *other_trial_changes], f"{device}-{len(other_trial_changes)}", device
    )[0][1]
    assert get_losses(outcome) == pytest.approx(reference_losses, rel=1e-4)


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.extended
def test_workers_match_reference_loop_and_isolate_failure_on_one_rank(
    confhead_sweep_path, reference_losses, workers, tmp_path
):
    fault_changes = [{}, {"fault": "raise on rank 1", "fault_step": 4}, {"fault": "nan"}]
    toy_path = write_sweep(tmp_path, parameters={"epochs": 3, "batch_size": 8})
    with start_ranks(workers) as train_on_ranks:
        head_results = train_on_ranks(path=confhead_sweep_path, changes=[{}, {"tau": 0.2}], name=f"w{workers}")
        toy_results = train_on_ranks(path=toy_path, changes=fault_changes)
    assert get_losses(head_results[0][1]) == pytest.approx(reference_losses, rel=1e-4)
    assert_histories_close(head_results[0][1].history, train_trials(confhead_sweep_path, [{}], "single")[0][1].history)
    assert [(o.status, len(o.history)) for _, o in toy_results] == [(None, 3), ("failed", 1), ("diverged", 0)]
    assert "an injected fault" in toy_results[1][1].error


@pytest.mark.parametrize("device", DEVICES)
def test_trial_failure_does_not_affect_other_trials(tmp_path, device):
    path = write_sweep(tmp_path, parameters={"epochs": 3, "batch_size": 8, "kind": "b"})
    faults = [{"fault": fault, "fault_step": 4} for fault in ("raise", "nan", "memory", "build")]
    *failed_results, (_, healthy) = train_trials(path, [*faults, {}], device=device)
    assert [(type(x.outcome), len(x.history)) for _, x in failed_results] == [
        (Failed, 1),
        (Diverged, 1),
        (OutOfMemory, 1),
        (Failed, 0),
    ]
    assert torch.load(failed_results[1][0] / "best.pt", weights_only=True)["epoch"] == 1
    assert_histories_close(healthy.history, train_trials(path, [{}], "alone", device)[0][1].history)


@pytest.mark.parametrize("device", DEVICES)
def test_diverging_head_does_not_affect_its_pack(confhead_sweep_path, reference_losses, device):
    (_, diverged), (_, healthy) = train_trials(confhead_sweep_path, [{"lr": 1e15}, {}], f"wild-{device}", device)
    assert diverged.status == "diverged"
    assert get_losses(healthy) == pytest.approx(reference_losses, rel=1e-4)


def test_learning_rates_match_the_published_run(tmp_path):
    path = write_sweep(
        tmp_path,
        trainer="confhead",
        data=write_npz_images(tmp_path / "data"),
        parameters={"widths": [2], "batch_size": 3},
    )
    ((directory, outcome),) = train_trials(path, [{}])
    published = [9.62e-4, 8.54e-4, 6.91e-4, 5.00e-4, 3.09e-4, 1.46e-4, 3.81e-5, 0]
    assert [epoch["lr"] for epoch in outcome.history] == pytest.approx(published, rel=4e-3)
    assert len(json.loads((directory / "steps.json").read_text())) == 8 * 5
    assert all(0 <= epoch["data_wait"] <= 1 for epoch in outcome.history)


def test_pack_size_is_limited_by_memory(tmp_path):
    outcomes = train_trials(
        write_sweep(tmp_path, parameters={"epochs": 1}), [{"x": x} for x in range(3)], fraction=1e-12
    )
    assert [result.outcome for _, result in outcomes] == [None, Deferred(), Deferred()]


@pytest.mark.parametrize("device", DEVICES)
def test_streamed_data_matches_preloaded_data(confhead_sweep_path, reference_losses, device):
    ((_, outcome),) = train_trials(confhead_sweep_path, [{}], f"streamed-{device}", device, fraction=1e-12)
    assert get_losses(outcome) == pytest.approx(reference_losses, rel=1e-4)


def test_full_disk_stops_sweep_and_preserves_last_epoch(tmp_path, monkeypatch):
    path = write_sweep(tmp_path, parameters={"epochs": 2})
    ((directory, _),) = train_trials(path, [{}], epochs=1)
    before = {file.name: file.read_bytes() for file in directory.iterdir()}

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    plan, synced = create_plan(load_sweep_file(path)), []
    monkeypatch.setattr("os.fsync", lambda fd: raise_disk_full(fd) if synced else synced.append(fd))
    with pytest.raises(SweepError, match="No space left"):
        train_trials(path, [{}])
    assert {file.name: file.read_bytes() for file in directory.iterdir()} == before
    assert plan.sweep_directory.files.list_names() == ["owner.json", "trials"]


def test_worker_with_stale_owner_token_writes_no_files(tmp_path):
    plan = create_plan(load_sweep_file(write_sweep(tmp_path)))
    plan.sweep_directory.files.write_json("owner.json", {"token": "old"})
    worker = Worker(plan.create_run_context("old"), Hardware(torch.device("cpu"), 1))
    plan.sweep_directory.files.write_json("owner.json", {"token": "new"})
    with pytest.raises(SweepError, match="taken over"):
        worker.handle_request(
            EpochRequest(1, "fp32", [Trial("a", "a", 0, 1, plan.definition.initial_configurations[0], 0)])
        )
    assert plan.sweep_directory.get_trial_directory("a").list_names() == []


class AugmentedDataset:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + torch.rand(()) / 3 + np.random.random() / 3


def make_default_loader(dataset, fixed_examples):
    trainer = SimpleNamespace(fixed_examples=fixed_examples)
    loader = DefaultLoader(trainer, dataset, Hardware(torch.device("cpu"), 2), SharedGenerators([]))
    loader.preload_examples(keep=True)
    return loader


@pytest.mark.parametrize("fixed_examples", [False, True])
def test_random_augmentation_is_resampled_each_epoch_and_seeded(fixed_examples):
    loader = make_default_loader(AugmentedDataset(), fixed_examples)

    def load_epoch(seed, size):
        return torch.cat(list(loader.iterate_batches(torch.arange(6).split(size), seed))).tolist()

    assert load_epoch(1, 2) == load_epoch(1, 3) != load_epoch(2, 2)
    assert list(map(math.floor, load_epoch(1, 2))) == list(range(6))


def test_rng_in_prepare_is_independent_of_pack(tmp_path):
    path = write_sweep(tmp_path, data={"path": "example", "jitter": True}, parameters={"epochs": 2, "batch_size": 4})
    assert_histories_close(
        train_trials(path, [{}], "alone")[0][1].history, train_trials(path, [{}, {"kind": "b"}])[0][1].history, 1e-7
    )


def test_trial_is_retried_after_out_of_memory(tmp_path, monkeypatch):
    plan = create_plan(load_sweep_file(write_sweep(tmp_path)))
    plan.sweep_directory.files.write_json("owner.json", {"token": "t"})
    worker = Worker(plan.create_run_context("t"), Hardware(torch.device("cpu"), 1))
    request = EpochRequest(1, "fp32", [Trial("a", "a", 0, 1, plan.definition.initial_configurations[0], 0)])
    with monkeypatch.context() as patch:
        patch.setattr("torch.Tensor.backward", lambda _: torch.empty(1 << 50))
        assert isinstance(worker.handle_request(request)["a"].outcome, OutOfMemory)
    assert len(worker.handle_request(request)["a"].history) == 1


def test_preloaded_data_equals_source_examples(monkeypatch):
    monkeypatch.setattr("headsweep.data.default_loader.CHUNK_BYTES", 1)
    for examples in ([{"x": 0, "name": "a"}, {"x": 1, "name": "b"}], [{"x": 0}, {"x": 2.5}]):
        (batch,) = make_default_loader(examples, True).iterate_batches([torch.tensor([1])], 0)
        assert {key: values[0] for key, values in batch.items()} == examples[1]


def test_worker_reports_inaccessible_paths_before_training(tmp_path):
    plan = create_plan(
        load_sweep_file(write_sweep(tmp_path, trainer="confhead", data=write_npz_images(tmp_path / "data")))
    )
    hardware = Hardware(torch.device("cpu"), 1)
    with pytest.raises(SweepError, match=r"cannot access .*runs/sweep"):
        Worker(plan.create_run_context("t"), hardware)
    plan.sweep_directory.files.write_json("owner.json", {"token": "t"})
    (tmp_path / "data").rename(tmp_path / "elsewhere")
    with pytest.raises(SweepError, match=r"On the worker .* does not exist"):
        Worker(plan.create_run_context("t"), hardware)
