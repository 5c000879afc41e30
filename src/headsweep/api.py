"""The Python API. Each CLI command calls a function in this module, which imports its dependencies lazily."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headsweep.config import sweep_file
from headsweep.config.schema import MAX_TRIALS
from headsweep.config.sweep_file import SweepFile
from headsweep.core.console import Terminal
from headsweep.core.errors import prefix_errors, translate_disk_errors
from headsweep.reporting.leaderboard import build_leaderboard, require_winner, to_frame
from headsweep.storage.sweep_store import SweepFolder

if TYPE_CHECKING:
    import pandas as pd

    from headsweep.inference.checkpoint_loader import LoadedCheckpoint

Location = str | os.PathLike[str]
Sweep = Location | Mapping[str, Any]
Overrides = Mapping[str, Any] | None

STARTUP_PROCESS_COUNT = 3  # The driver, the fork server and the mirror process each import libraries for seconds.


def run(
    path: Sweep,
    overrides: Overrides = None,
    retry_failed: bool = False,
    accept_changes: bool = False,
    debug: bool = False,
    callbacks: Sequence[Any] = (),
) -> "pd.DataFrame":
    """Run, resume or extend a sweep, and return its leaderboard. `overrides` has dotted keys.

    `path` may be a dict with the keys of a sweep file, whose `trainer` may be a class, whose `method` may be a Ray Tune
    searcher, and whose `parameters` may be a Tune search space. `callbacks` get one Tune trial for each pack.
    With `debug`, one trial runs in this process, nothing is stored, and the result is its history.
    """
    file = sweep_file.load_sweep_file(path, overrides)
    if debug:
        import pandas as pd

        return pd.DataFrame(run_debug_trial(file))
    return to_frame(build_leaderboard(execute_sweep(file, retry_failed, accept_changes, callbacks)))


def check(path: Sweep, overrides: Overrides = None) -> dict[str, Any]:
    """Check the file, the data, the trainer and local resources without starting Ray. Return a summary."""
    file, terminal = sweep_file.load_sweep_file(path, overrides), Terminal()
    _print_notices(file, terminal)
    from headsweep.inference.dry_run import describe_deployment
    from headsweep.state.placement import use_exact_convolutions
    from headsweep.state.rng import preserve_global_rng_state
    from headsweep.sweep.controller import compute_sweep_layout, get_local_resources
    from headsweep.sweep.plan import create_plan
    from headsweep.sweep.resume import check_continuation, check_earlier_format, filter_scored_configurations
    from headsweep.sweep.search_setup import check_search_method
    from headsweep.validation.trainer_validation import validate_trainer

    plan = create_plan(file)
    plan.sweep_directory.require_no_unrelated_files()
    check_search_method(plan)
    existing_configurations = plan.load_configurations()
    check_continuation(plan, existing_configurations)
    if filter_scored_configurations(existing_configurations):
        check_earlier_format(plan)
    sweep, definition = file.sweep, plan.definition
    space_size = 0 if sweep.method == "list" else definition.space.size
    configuration_count = int(min(sweep.run_cap or MAX_TRIALS, space_size + len(sweep.start_with)))
    layout = compute_sweep_layout(plan, get_local_resources(), configuration_count)
    context = plan.create_local_context(max(1, int(layout.cpus)))
    with prefix_errors(file.label), preserve_global_rng_state(), use_exact_convolutions():
        validation_result = validate_trainer(context, plan.dry_run_inputs)
        deployment = describe_deployment(context, plan.dry_run_inputs, definition.source, plan.split.dev)
    for note in (*definition.notes, *plan.split.notes, *validation_result.notes):
        terminal.say(note)
    varied_names = definition.space.swept or sorted(plan.dry_run_inputs.swept)
    pack_size = layout.stacked_pack if validation_result.uses_stacks else layout.pack
    return {
        "sweep": sweep.name,
        "trainer": definition.source.name,
        "data": plan.identity.describe_examples(),
        "search": f"{sweep.method.rpartition(':')[2]} over {', '.join(varied_names) or 'one configuration'}",
        "configurations": f"up to {configuration_count:,}, of which {len(existing_configurations):,} have started",
        "metric": ", ".join(f"{objective.goal} {objective.metric}" for objective in definition.objective.all),
        "precision": plan.resolve_precision(context.hardware),
        "executor": validation_result.describe_executor(),
        "deployment": deployment,
        "resources": f"{layout}, packs of up to {pack_size}",
        "folder": plan.sweep_directory.location,
    }


def results(path: Sweep, overrides: Overrides = None) -> "pd.DataFrame":
    """Return the leaderboard of a sweep file or a sweep directory, best first."""
    return to_frame(build_leaderboard(locate_sweep(path, overrides)))


def report(path: Sweep, overrides: Overrides = None) -> str:
    """Write the report and the model card into the sweep directory, and return the report's path."""
    sweep_directory = locate_sweep(path, overrides)
    sweep_directory.require_manifest()
    from headsweep.reporting.summary import write_summary

    write_summary(sweep_directory, Terminal().say)
    return f"{sweep_directory.location}/report.html"


def compare(paths: Sequence[Sweep], overrides: Overrides = None) -> str:
    """Write one report on several sweeps whose scores are comparable, and return its path."""
    from headsweep.reporting.comparison import write_comparison

    return write_comparison([locate_sweep(path, overrides) for path in paths])


def clean(path: Sweep, overrides: Overrides = None, keep: int = 1) -> list[str]:
    """Remove the checkpoints of trials ranked below the top `keep`, without confirmation. Return their trial IDs."""
    from headsweep.sweep import cleanup

    removal = cleanup.remove_checkpoints(locate_sweep(path, overrides), max(keep, 1), lambda _: True)
    return removal.trials if removal else []


def evaluate(
    checkpoint: Location,
    data: Location,
    split: str | None = None,
    trainer: str | type | None = None,
    overrides: Overrides = None,
) -> "pd.DataFrame":
    """Evaluate `checkpoint`. A custom `trainer` must be passed, since a checkpoint must not select code to run.

    `overrides` changes the checkpoint's data settings, as in {"data.encoding": "cp1252"}.
    """
    import pandas as pd

    from headsweep.inference.evaluate import evaluate_checkpoint

    loaded = _load_checkpoint(checkpoint, trainer)
    return pd.DataFrame(evaluate_checkpoint(loaded, os.fspath(data), split, overrides or {}, Terminal()))


@translate_disk_errors()
def predict(
    checkpoint: Location, data: Location, out: Location, trainer: str | type | None = None, overrides: Overrides = None
) -> int:
    """Write predictions for the raw inputs in `data` to a new .csv, .npy or .npz file, and return their count."""
    from headsweep.inference.predict import write_predictions

    loaded = _load_checkpoint(checkpoint, trainer)
    return write_predictions(loaded, os.fspath(data), Path(out).expanduser(), overrides or {}, Terminal())


@translate_disk_errors()
def export(
    checkpoint: Location,
    out: Location,
    format: str = "onnx",
    trainer: str | type | None = None,
    data: Location | None = None,
) -> dict[str, list[int | None]]:
    """Export the predictor of `checkpoint` to the new file `out`, as `onnx` or `pt2`. Return its input shapes."""
    from headsweep.inference.export import export_model

    loaded = _load_checkpoint(checkpoint, trainer)
    return export_model(loaded, format, Path(out).expanduser(), os.fspath(data) if data else None)


@translate_disk_errors()
def refit(path: Sweep, overrides: Overrides = None) -> dict[str, Any]:
    """Retrain the winner's settings on train and dev together. Return `checkpoint`, `epochs` and `test` scores."""
    from headsweep.sweep import refitting

    return refitting.refit_winner(locate_sweep(path, overrides), Terminal())


def _load_checkpoint(checkpoint: Location, trainer: str | type | None) -> "LoadedCheckpoint":
    """Load `checkpoint`, or its winner if it is a sweep file. A sweep file is trusted to name the trainer."""
    from headsweep.inference.checkpoint_loader import LoadedCheckpoint

    if not os.fspath(checkpoint).lower().endswith((".yaml", ".yml", ".json")):
        return LoadedCheckpoint(checkpoint, trainer)
    sweep_directory = locate_sweep(checkpoint)
    winner = require_winner(sweep_directory, build_leaderboard(sweep_directory))
    trainer = trainer or sweep_file.load_sweep_file(checkpoint).sweep.trainer
    return LoadedCheckpoint(f"{winner['dir']}/best.pt", trainer, sweep_directory)


def ui(storage: Location | None = None, port: int = 5000) -> None:
    """Serve the MLflow UI for the sweeps in `storage` until interrupted."""
    from headsweep.tracking.ui import serve_ui

    storage_location = sweep_file.resolve_location(storage, Path.cwd()) if storage else sweep_file.get_default_storage()
    serve_ui(storage_location, port, lambda line: print(line, flush=True))


def locate_sweep(path: Sweep, overrides: Overrides = None) -> SweepFolder:
    if not isinstance(path, Mapping):
        location = sweep_file.resolve_location(path, Path.cwd())
        if sweep_file.is_uri(location) or os.path.isdir(location) or os.fspath(path).endswith("/"):
            return SweepFolder(location)
    sweep = sweep_file.load_sweep_file(path, overrides).sweep
    return SweepFolder(f"{sweep.storage}/{sweep.name}")


def run_debug_trial(file: SweepFile) -> list[dict[str, Any]]:
    from headsweep.sweep.debug import debug_trial
    from headsweep.sweep.plan import create_plan

    return debug_trial(create_plan(file), Terminal().say)


@translate_disk_errors()
def execute_sweep(
    file: SweepFile, retry_failed: bool, accept_changes: bool, callbacks: Sequence[Any] = ()
) -> SweepFolder:
    from headsweep.runtime.ray_compat.fork_server import start_fork_server
    from headsweep.runtime.resource_limits import get_cpu_limit
    from headsweep.tracking.mirror_client import MirrorClient

    start_time, terminal = time.monotonic(), Terminal()
    _print_notices(file, terminal)
    # The fork server and the mirror process import their libraries concurrently with this process.
    is_mirror_deferred = bool(file.sweep.time_budget) and get_cpu_limit() < STARTUP_PROCESS_COUNT
    with start_fork_server() as fork_server, MirrorClient(is_mirror_deferred) as mirror:
        from headsweep.sweep.controller import SweepController
        from headsweep.sweep.plan import create_plan

        plan = create_plan(file)
        SweepController(plan, terminal, mirror, fork_server, start_time).run(retry_failed, accept_changes, callbacks)
    return plan.sweep_directory


def _print_notices(file: SweepFile, terminal: Terminal) -> None:
    sweep = file.sweep
    if file.ignored_keys:
        terminal.say(f"Ignoring keys that only W&B uses: {', '.join(file.ignored_keys)}.")
    has_stop_condition = sweep.run_cap or sweep.time_budget or sweep.metric[0].target is not None
    if sweep.method not in ("grid", "list") and not has_stop_condition:
        terminal.say("With no run_cap or time_budget, this sweep runs until interrupted or its space is exhausted.")
