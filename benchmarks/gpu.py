"""Compare pack training with a plain PyTorch loop, on confhead with 68x74x132 inputs, without Ray or MLflow.

python benchmarks/gpu.py            on a GPU
python benchmarks/gpu.py --small    a smoke test on any machine
python benchmarks/gpu.py --size 16 100 3    on a CPU, for the step's fraction of peak FLOP/s
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import plain_loop
import torch
from sample_data import LABELLED_FRACTION, SHAPE, UNLABELLED_ROWS, write_confhead_images

from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.records import Trial
from headsweep.devices.hardware import Hardware, configure_gpu
from headsweep.storage import lock
from headsweep.sweep.plan import create_plan
from headsweep.training.protocol import EpochRequest
from headsweep.worker.session import Worker

LAYER_MACS = [9 * 68 * 64, 9 * 64 * 64, 9 * 64 * 32, 32]  # Each layer's multiply-accumulate count per cell.


def count_flops_per_image(hardware):
    """Return the FLOPs to train on one image, excluding operations that the CPU executor skips."""
    on_cpu = hardware.device.type == "cpu"
    rows = SHAPE[1] - (UNLABELLED_ROWS - 3) * on_cpu  # The receptive field extends three rows past a label.
    last_layers_fraction = LABELLED_FRACTION * SHAPE[1] / rows if on_cpu and hardware.native_bf16 else 1
    # The first layer has a factor of 2 instead of 3, because its input needs no gradient.
    macs_per_cell = 2 * LAYER_MACS[0] + 3 * LAYER_MACS[1] + 3 * last_layers_fraction * sum(LAYER_MACS[2:])
    return 2 * rows * SHAPE[2] * macs_per_cell


def time_pack(plan, settings, hardware):
    """Return the seconds for all epochs and for the last epoch, including loading, scoring and checkpoints."""
    if hardware.device.type == "cuda":
        configure_gpu(Hardware(hardware.device, hardware.threads))
    start = time.perf_counter()
    trials = [Trial(f"{hardware.fraction}-{n}", str(n), 0, n, params, 0) for n, params in enumerate(settings)]
    with lock.own(plan.sweep_directory.files) as owner:
        worker = Worker(plan.create_run_context(owner.token), hardware)
        for _ in range(settings[0]["epochs"]):
            epoch_start = time.perf_counter()
            outcomes = worker.handle_request(EpochRequest(1, "bf16" if hardware.native_bf16 else "fp32", trials))
            for trial in trials:
                assert not outcomes[trial.id].status, outcomes[trial.id].error
                trial.history = list(outcomes[trial.id].history)
    return time.perf_counter() - start, time.perf_counter() - epoch_start


def time_sequential_trials(plan, settings, device, tuned):
    """Return the seconds to train sequentially. `tuned` uses on-device data, bf16 and channels-last."""
    files = [[subset.dataset.files[index] for index in subset.indices] for subset in (plan.split.train, plan.split.dev)]
    datasets = [plain_loop.NpzFiles(names, ["inputs", "error"]) for names in files]
    statistics = plain_loop.Confhead.compute_statistics(datasets[0])
    worker_count = min(8, os.cpu_count()) if device.type == "cuda" else 0
    train, dev = (plain_loop.make_data_loader(data, 8, data is datasets[0], worker_count) for data in datasets)
    if tuned:
        train, dev = (
            [(x.to(device, memory_format=torch.channels_last), e.to(device)) for x, e in subset]
            for subset in (train, dev)
        )
    for params in [settings[0] | {"epochs": 1}, *settings]:
        if params is settings[0]:  # Exclude the warm-up, because the time of a few trials is extrapolated.
            start = time.perf_counter()
        for _, _, model in plain_loop.train_epochs(
            plain_loop.Confhead(params, statistics), params, train, dev, device, tuned
        ):
            torch.save(model.state_dict(), plan.file.path.with_name("plain.pt"))
    return time.perf_counter() - start


def measure_peak_flops(device, dtype):
    size = 8192 if device.type == "cuda" else 2048
    a = torch.randn(size, size, device=device, dtype=dtype)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(4):
            b = a @ a
        b[0, 0].item()
        times.append((time.perf_counter() - start) / 4)
    return 2 * size**3 / min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--size", nargs=3, type=int, default=(32, 4000, 8), metavar=("TRIALS", "IMAGES", "EPOCHS"))
    options, baseline_trial_count = parser.parse_args(), 1
    trials, images, epochs = (2, 20, 2) if options.small else options.size
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as scratch:
        data = write_confhead_images(Path(scratch, "data"), images)
        Path(scratch, "gpu.yaml").write_text(f"{{trainer: confhead, data: {data}, storage: runs}}")
        plan = create_plan(load_sweep_file(Path(scratch, "gpu.yaml")))
        settings = [
            plan.definition.space.build_starting_point(0, {"lr": 1e-4 * (n + 1), "epochs": epochs})
            for n in range(trials)
        ]
        image_count = len(plan.split.train)
        hardware = Hardware(device, threads)
        peak = measure_peak_flops(device, torch.bfloat16 if hardware.native_bf16 else torch.float32)
        print(f"{hardware.name}, torch {torch.__version__}. A large matrix product reaches {peak / 1e12:.3g} TFLOP/s.")
        print(f"{trials} trials ({baseline_trial_count} for a plain loop) of {epochs} epochs on {image_count} images.")
        print("Trial-images a second, loading, scoring and checkpoints included:")
        plain_rate = (
            baseline_trial_count
            * image_count
            * epochs
            / time_sequential_trials(plan, settings[:baseline_trial_count], device, tuned=False)
        )
        print(f"{'plain loop':28} {plain_rate:8,.0f}", flush=True)
        if hardware.native_bf16:
            tuned_rate = (
                baseline_trial_count
                * image_count
                * epochs
                / time_sequential_trials(plan, settings[:baseline_trial_count], device, tuned=True)
            )
            print(f"{'plain loop, bf16, data kept':28} {tuned_rate:8,.0f} {tuned_rate / plain_rate:5.1f}x", flush=True)
        for name, fraction in {"pack, data kept": 1, "pack, data streamed": 0.05}.items():
            seconds = time_pack(plan, settings, Hardware(device, threads, fraction))
            overall_rate = trials * image_count * epochs / seconds[0]
            last_epoch_rate = trials * image_count / seconds[1]
            last_epoch_summary = (
                f"{last_epoch_rate:,.0f} in its last epoch, "
                f"{last_epoch_rate * count_flops_per_image(hardware) / peak:.0%} of peak"
            )
            print(
                f"{name:28} {overall_rate:8,.0f} {overall_rate / plain_rate:5.1f}x  ({last_epoch_summary})", flush=True
            )


if __name__ == "__main__":
    main()
