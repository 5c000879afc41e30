"""Measure how each command and the Python API scale from a typical input to an input ten times as large.

python benchmarks/scale.py [trials|images|rows|drive|upload ...]
"""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from sample_data import ACTION, STATE, write_confhead_images, write_random_walks
from timed_commands import BENCHMARK_DIRECTORY

from headsweep.config.yaml_io import dump_yaml

HEADSWEEP = Path(sys.executable).with_name("headsweep")
DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def measure_command(*arguments):
    """Return the command's duration and its main process's peak resident memory, as text."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([HEADSWEEP, *arguments], **DISCARD_OUTPUT) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    assert process.returncode == 0, arguments
    return f"{time.perf_counter() - start:.2f} s, {peak / 1e9:.2f} GB"


def time_api_call(function, *arguments):
    """Return the duration of `function` in a new interpreter, including imports, as text."""
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", f"import headsweep; headsweep.{function}(*{arguments})"], check=True, **DISCARD_OUTPUT
    )
    return f"{time.perf_counter() - start:.2f} s"


@contextmanager
def start_server(ready_text, *arguments):
    """Yield the seconds until the program prints `ready_text`."""
    start = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert any(ready_text in line for line in process.stdout), arguments
            yield f"{time.perf_counter() - start:.2f} s"
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()


def write_sweep_file(directory, **keys):
    (directory / "sweep.yaml").write_text(dump_yaml(keys))
    return str(directory / "sweep.yaml")


def measure_trial_scaling(directory, scale_factor):
    """A sweep of 200 TrivialTrainer trials of 2 epochs each, with `method: bayes`."""
    distribution = {"distribution": "log_uniform_values", "min": 1e-4, "max": 0.1}
    keys = {
        "trainer": f"{BENCHMARK_DIRECTORY}/trainers.py:TrivialTrainer",
        "data": "example",
        "method": "bayes",
        "run_cap": 200 * scale_factor,
    }
    path = write_sweep_file(
        directory, storage="runs", parameters={"epochs": 2, "lr": distribution, "weight_decay": distribution}, **keys
    )
    yield "run", measure_command("run", path)
    yield "run, once finished", measure_command("run", path)
    for subcommand in ("check", "results", "report"):
        yield subcommand, measure_command(subcommand, path)
    with start_server("Ctrl-C", HEADSWEEP, "ui", "--storage", directory / "runs") as seconds:
        yield "ui", seconds
    for function in ("run", "results", "report"):
        yield f"headsweep.{function}()", time_api_call(function, path)


def measure_one_epoch_sweep(directory, trainer, data, **parameters):
    path = write_sweep_file(
        directory, storage="runs", trainer=trainer, data=data, parameters={"epochs": 1, **parameters}
    )
    yield "check", measure_command("check", path)
    yield "run", measure_command("run", path)
    yield "report", measure_command("report", path)
    (best,) = map(str, directory.glob("runs/*/trials/*/best.pt"))
    yield "evaluate", measure_command("evaluate", best, "--data", data["path"])
    yield "headsweep.check()", time_api_call("check", path)
    yield "headsweep.evaluate()", time_api_call("evaluate", best, data["path"])


def measure_image_scaling(directory, scale_factor):
    """One confhead trial of one epoch, on 300 images of shape 68x74x132."""
    yield from measure_one_epoch_sweep(
        directory, "confhead", {"path": str(write_confhead_images(directory / "data", 300 * scale_factor))}
    )


def measure_row_scaling(directory, scale_factor):
    """One small regressor for one epoch, on a CSV file of 25,000 rows."""
    data = {
        "path": str(write_random_walks(directory / "data.csv", 25_000 * scale_factor)),
        "observations": STATE,
        "targets": ACTION,
    }
    yield from measure_one_epoch_sweep(
        directory, "regressor", data, num_layers=2, embedding_dim=64, num_attention_heads=4
    )


def measure_prepare_scaling(directory, scale_factor):
    """The tests' synthetic nuScenes dataset, with 42 small key frames and a trivial depth model."""
    sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))
    from synthetic_nuscenes import write_nuscenes_dataset

    options = [
        "--nuscenes",
        write_nuscenes_dataset(directory / "drive", scenes=14 * scale_factor),
        "--version",
        "v1.0-mini",
    ]
    options += [
        "--out",
        directory / "cache",
        "--model",
        f"{BENCHMARK_DIRECTORY.parent}/tests/synthetic_nuscenes.py:ExactDepthModel",
    ]
    yield "prepare", measure_command("prepare", "confhead", *options)
    yield "prepare, once finished", measure_command("prepare", "confhead", *options)


def measure_upload_scaling(directory, scale_factor):
    """A job that uploads 6 images of shape 68x74x132 (8 MB) to a Ray head on this machine."""
    path = write_sweep_file(
        directory, trainer="confhead", data=write_confhead_images(directory / "data", 6 * scale_factor).name
    )
    head = [HEADSWEEP.with_name("ray"), "start", "--head", "--block", "--node-ip-address", "127.0.0.1"]
    with start_server("--block", *head, "--disable-usage-stats", "--temp-dir", tempfile.mkdtemp(dir=directory)):
        yield "submit --detach", measure_command("submit", path, "--address", "http://127.0.0.1:8265", "--detach")


CASES = {
    "trials": measure_trial_scaling,
    "images": measure_image_scaling,
    "rows": measure_row_scaling,
    "drive": measure_prepare_scaling,
    "upload": measure_upload_scaling,
}

if __name__ == "__main__":
    print(f"--help: {measure_command('--help')}\nschema: {measure_command('schema')}")
    for name in sys.argv[1:] or CASES:
        columns = []
        for size_factor in (1, 10):
            with tempfile.TemporaryDirectory() as scratch:
                columns.append(dict(CASES[name](Path(scratch), size_factor)))
        print(f"\n{CASES[name].__doc__}\n\n| Call | Usual | Ten times that |\n|---|---|---|")
        for call in columns[0]:
            print(f"| {call} | {columns[0][call]} | {columns[1][call]} |", flush=True)
