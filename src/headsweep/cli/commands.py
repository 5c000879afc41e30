"""The command line. Each command imports its dependencies lazily, which keeps `--help` fast."""

import gc
import json
import os
import re
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from headsweep.cli import cluster_setup
from headsweep.core import signals
from headsweep.core.errors import InputError, Interrupted, SweepError, suggest, translate_disk_errors
from headsweep.core.redaction import sanitize_text

app = typer.Typer(
    help="Fast hyperparameter sweeps of small PyTorch models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

OVERRIDE_HELP = "Override a dotted key with a YAML value."
ACCEPT_CHANGES_HELP = "Resume after a change to the trainer, and record each trial's code version."
SweepPath = Annotated[str, typer.Argument(metavar="SWEEP.yaml", show_default=False)]
SweepOrDirectory = Annotated[str, typer.Argument(metavar="SWEEP.yaml", help="Or the sweep directory.")]
OverrideOptions = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=OVERRIDE_HELP)]
CheckpointPath = Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A best.pt, or a sweep file for its winner.")]
DataPath = Annotated[str, typer.Option(help="`example`, a path or an s3:// URI.")]
CustomTrainer = Annotated[
    str | None, typer.Option(help="Required for a best.pt of a custom trainer: file.py:ClassName.")
]
ClusterPath = Annotated[Path | None, typer.Option("--cluster", help="The cluster file passed to `ray up`.")]
Address = Annotated[str | None, typer.Option(help="The Ray dashboard's URL, instead of --cluster.")]
app.add_typer(cluster_setup.app, name="cluster")


class OutputFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


class ModelFormat(StrEnum):
    onnx = "onnx"
    pt2 = "pt2"


def _parse_overrides(sets: list[str] | None) -> dict[str, Any]:
    from headsweep.config.sweep_file import parse_overrides

    return parse_overrides(sets or [])


@app.command()
def new(name: Annotated[Path, typer.Argument(metavar="NAME", show_default=False)]) -> None:
    """Create a directory with a runnable trainer and sweep file."""
    from headsweep.cli import scaffold

    scaffold.create_project(name)
    print("Wrote trainer.py, sweep.yaml and data.csv. To run them:")
    print(f"  cd {shlex.quote(str(name))}\n  headsweep run sweep.yaml")


@app.command()
def run(
    sweep: SweepPath,
    sets: OverrideOptions = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Retry failed trials.")] = False,
    accept_changes: Annotated[bool, typer.Option("--accept-changes", help=ACCEPT_CHANGES_HELP)] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Train one trial in this process, and store nothing.")] = False,
) -> None:
    """Run, resume or extend a sweep."""
    gc.set_threshold(100_000)  # Imports allocate many objects and little garbage.
    from headsweep import api
    from headsweep.config.sweep_file import get_default_storage, load_sweep_file
    from headsweep.reporting.leaderboard import build_leaderboard, find_winner, to_table
    from headsweep.storage.sweep_store import FINDINGS
    from headsweep.tracking.location import get_local_store_uri, resolve_tracking_uri, split_credentials

    file = load_sweep_file(sweep, _parse_overrides(sets))
    if debug:
        try:
            api.run_debug_trial(file)
        except InputError as error:
            raise (error.__cause__ or error) from None  # Show the trainer's exception with its traceback.
        return
    try:
        sweep_directory = api.execute_sweep(file, retry_failed, accept_changes)
    except BaseException:
        if not signals.signal_received.is_set():
            raise
        arguments = (re.sub(r"(?s)(?<=://)[^/:]*:.*@", "", argument) for argument in sys.argv[1:])  # Omit credentials.
        resume_command = shlex.join(["headsweep", *arguments])
        raise Interrupted(f"Stopped. Completed epochs are saved. To continue:\n  {resume_command}") from None
    rows = build_leaderboard(sweep_directory)
    print(to_table(rows, sweep_directory.read_objective(), limit=10), end="\n\n")
    if failed := [row for row in rows if row["status"] == "failed"]:
        error_line = failed[0]["error"].splitlines()[0]
        print(sanitize_text(f"Failed: {len(failed)}, such as {failed[0]['trial']}: {error_line}"))
    if winner := find_winner(rows):
        print(sanitize_text("\n".join(sweep_directory.files.read_json(FINDINGS) or ())), end="\n\n")
        print(f"Winner: {winner['dir']}/best.pt\nReport: {sweep_directory.location}/report.html")
    storage = file.sweep.storage
    uri = resolve_tracking_uri(storage, file.sweep.tracking_uri)
    if uri == get_local_store_uri(storage):
        storage_option = "" if storage == get_default_storage() else f" --storage {shlex.quote(storage)}"
        print(f"MLflow: headsweep ui{storage_option}")
    else:
        print(f"MLflow: {sanitize_text(split_credentials(uri)[0])}")


@app.command()
def check(sweep: SweepPath, sets: OverrideOptions = None) -> None:
    """Check a sweep's file, data, trainer and resources, without starting Ray."""
    from headsweep import api
    from headsweep.reporting.leaderboard import align_columns

    print(align_columns([[f"{key}:", value] for key, value in api.check(sweep, _parse_overrides(sets)).items()]))


@app.command()
def results(
    sweep: SweepOrDirectory,
    sets: OverrideOptions = None,
    format: OutputFormat = OutputFormat.table,
    cluster: ClusterPath = None,
) -> None:
    """Print the leaderboard, best first."""
    if cluster:
        from headsweep.cluster.head import HeadNode

        sys.stdout.buffer.write(HeadNode(cluster).fetch_results(sweep, _parse_overrides(sets), format))
        return
    from headsweep import api
    from headsweep.reporting.leaderboard import build_leaderboard, format_scores, to_csv, to_table

    sweep_directory = api.locate_sweep(sweep, _parse_overrides(sets))
    rows = build_leaderboard(sweep_directory)
    if format == OutputFormat.csv:
        print(to_csv(rows), end="")
    else:
        print(
            json.dumps(rows, indent=1)
            if format == OutputFormat.json
            else to_table(rows, sweep_directory.read_objective())
        )
    if format == OutputFormat.table and rows and "test" in rows[0]:
        print(f"The winner on the test split: {format_scores(rows[0]['test'])}")


@app.command()
def report(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP.yaml...", help="Or sweep directories.")],
    sets: OverrideOptions = None,
    cluster: ClusterPath = None,
    stdout: Annotated[bool, typer.Option("--stdout", help="Print the HTML instead of its path.")] = False,
) -> None:
    """Write one HTML page and a Markdown model card, or a page that compares sweeps."""
    if cluster:
        from headsweep.cluster.head import HeadNode

        if sweeps[1:]:
            raise InputError("--cluster accepts one sweep. To compare several, pass their directories or s3:// URIs.")
        print(HeadNode(cluster).fetch_report(sweeps[0], _parse_overrides(sets)))
        return
    from headsweep import api

    overrides = _parse_overrides(sets)
    path = api.compare(sweeps, overrides) if sweeps[1:] else api.report(sweeps[0], overrides)
    page = api.locate_sweep(sweeps[0], overrides).files.read(path.rpartition("/")[2]) if stdout else None
    sys.stdout.buffer.write(page or os.fsencode(f"{path}\n"))


@app.command()
def clean(
    sweep: SweepOrDirectory,
    sets: OverrideOptions = None,
    keep: Annotated[int, typer.Option(min=1, help="The number of top configurations whose checkpoints are kept.")] = 1,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")] = False,
) -> None:
    """Remove the checkpoints of lower-ranked trials. Their scores are kept."""
    from rich.filesize import decimal

    from headsweep import api
    from headsweep.sweep import cleanup

    def confirm_removal(removal: cleanup.CheckpointRemoval) -> bool:
        if not removal.trials:
            print("There is nothing to remove.")
            return False
        print(f"Would remove best.pt of {len(removal.trials):,} trial(s), {decimal(removal.byte_count)} in total:")
        print(" ", *removal.trials[:20], *["..."] * (len(removal.trials) > 20))
        print(f"Would keep {removal.kept_count:,}: the best trials, ties, the Pareto front and resumable trials.")
        if not (yes or sys.stdin.isatty()):
            print("Nothing was removed. Add --yes to remove them.")
        return yes or (sys.stdin.isatty() and typer.confirm("Remove them?"))

    if removal := cleanup.remove_checkpoints(api.locate_sweep(sweep, _parse_overrides(sets)), keep, confirm_removal):
        print(f"Removed {decimal(removal.byte_count)}.")


@app.command()
def ui(
    storage: Annotated[str | None, typer.Option(help="A directory or an s3:// URI.  [default: ./runs]")] = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    cluster: ClusterPath = None,
) -> None:
    """Serve the MLflow UI."""
    if cluster:
        from headsweep.cluster.head import HeadNode

        return HeadNode(cluster).forward_ui(port)
    from headsweep import api

    api.ui(storage, port)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def prepare(context: typer.Context, trainer: Annotated[str, typer.Argument()] = "--help") -> None:
    """Build a trainer's data from raw inputs."""
    from importlib.metadata import entry_points

    preparers = entry_points(group="headsweep.preparers")
    if trainer == "--help":
        return print(f"Usage: headsweep prepare {{{'|'.join(sorted(preparers.names))}}} [--help | OPTIONS]")
    if trainer not in preparers.names:
        raise InputError(f"The trainer {trainer} has nothing to prepare. {suggest(trainer, preparers.names)}")
    command = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    command.command()(preparers[trainer].load())
    command(context.args, prog_name=f"headsweep prepare {trainer}")


@app.command()
def evaluate(
    checkpoint: CheckpointPath,
    data: DataPath,
    split: Annotated[str | None, typer.Option(help="Defaults to dev for the training data, otherwise all.")] = None,
    trainer: CustomTrainer = None,
    sets: OverrideOptions = None,
    format: OutputFormat = OutputFormat.table,
) -> None:
    """Score a checkpoint on other data."""
    from headsweep import api
    from headsweep.reporting.leaderboard import align_columns, format_value

    frame = api.evaluate(checkpoint, data, split, trainer, _parse_overrides(sets))
    if format == OutputFormat.table:
        rows = [[format_value(cell) for cell in row] for row in frame.itertuples(False)]
        print(align_columns([list(frame.columns), *rows]))
    elif format == OutputFormat.csv:
        print(frame.to_csv(index=False).rstrip())
    else:
        print(frame.to_json(orient="records", double_precision=15))


@app.command()
def predict(
    checkpoint: CheckpointPath,
    data: DataPath,
    out: Annotated[Path, typer.Option(help="A new .csv, .npy or .npz file.")],
    trainer: CustomTrainer = None,
    sets: OverrideOptions = None,
) -> None:
    """Predict for raw inputs, which need no labels."""
    from headsweep import api

    prediction_count = api.predict(checkpoint, data, out, trainer, _parse_overrides(sets))
    print(sanitize_text(f"Wrote {prediction_count:,} predictions to {out}."))


@app.command()
def export(
    checkpoint: CheckpointPath,
    format: ModelFormat = ModelFormat.onnx,
    out: Annotated[Path | None, typer.Option(help="A new file.  [default: model.onnx or model.pt2]")] = None,
    trainer: CustomTrainer = None,
    data: Annotated[str | None, typer.Option(help="The new path of a custom trainer's data, if it has moved.")] = None,
) -> None:
    """Write the model for deployment, for any batch size."""
    from headsweep import api

    shapes = api.export(checkpoint, out := out or Path(f"model.{format}"), format, trainer, data)
    inputs = (f"{name} ({', '.join(str(size or 'any') for size in shape)})" for name, shape in shapes.items())
    print(sanitize_text(f"Wrote {out}. It takes {' and '.join(inputs)}."))


@app.command()
def refit(sweep: SweepOrDirectory, sets: OverrideOptions = None) -> None:
    """Train the winner's settings on train and dev together."""
    from headsweep import api
    from headsweep.reporting.leaderboard import format_scores

    result = api.refit(sweep, _parse_overrides(sets))
    summary = f"Trained the settings of {result['trial']} for {result['epochs']} epoch(s): {result['checkpoint']}"
    print(sanitize_text(summary))
    if result["test"]:
        print(f"On the test split: {format_scores(result['test'])}")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def submit(
    context: typer.Context,
    sweep: SweepPath,
    sets: OverrideOptions = None,
    cluster: ClusterPath = None,
    address: Address = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Use Slurm. Extra options are passed to sbatch.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return without following the log.")] = False,
) -> None:
    """Run a sweep as a job on a Ray cluster or on Slurm."""
    _require_single_target(cluster, address, slurm)
    if sweep.startswith("-") or (context.args and not slurm):
        raise InputError(f"{(context.args or [sweep])[0]}: only --slurm takes other options, after the sweep file.")
    if slurm:
        from headsweep.cluster.slurm import submit_to_slurm

        return submit_to_slurm(sweep, sets or [], context.args, detach)
    from headsweep.cluster.submit import submit_sweep

    submit_sweep(sweep, _parse_overrides(sets), cluster, address, detach)


@app.command()
def stop(
    job: str,
    cluster: ClusterPath = None,
    address: Address = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="JOB is a Slurm job ID.")] = False,
) -> None:
    """Stop a submitted sweep. Submitting it again resumes it."""
    _require_single_target(cluster, address, slurm)
    if slurm:
        from headsweep.cluster.slurm import stop_slurm_job

        return stop_slurm_job(job)
    from headsweep.cluster.submit import stop_job

    stop_job(job, cluster, address)


def _require_single_target(*targets: object) -> None:
    if sum(map(bool, targets)) != 1:
        raise InputError("Specify exactly one of --cluster cluster.yaml, --address URL and --slurm.")


@app.command()
def schema(trainer: Annotated[str | None, typer.Argument(help="Also list this trainer's keys.")] = None) -> None:
    """Print a JSON Schema of sweep files, for editors."""
    from headsweep.cli.json_schema import build_sweep_schema

    print(json.dumps(build_sweep_schema(trainer), indent=1))


def main() -> None:
    signals.install_signal_handlers()
    try:
        with translate_disk_errors():
            app()
    except SweepError as error:
        print(error if isinstance(error, Interrupted) else f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    finally:
        if "triton" not in sys.modules:  # Triton would report frozen objects as leaks.
            gc.freeze()  # Freezing skips almost a second of garbage collection of PyTorch and Ray objects at exit.
