"""`headsweep clean`: removes the checkpoints of lower-ranked trials. Their scores and histories are kept."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from headsweep.core.records import OPEN_STATUSES, Status
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.storage import lock
from headsweep.storage.sweep_store import SweepFolder
from headsweep.tracking.location import get_artifact_root, get_local_database_path


@dataclass(frozen=True)
class CheckpointRemoval:
    trials: list[str]
    byte_count: int
    kept_count: int  # The number of trials that keep their checkpoints.


def remove_checkpoints(
    sweep_directory: SweepFolder, keep: int, confirm: Callable[[CheckpointRemoval], bool]
) -> CheckpointRemoval | None:
    """Remove checkpoints, except for the best `keep` rows, ties, the Pareto front and resumable trials."""
    sweep_directory.require_manifest()
    with lock.own(sweep_directory.files):
        rows = build_leaderboard(sweep_directory)
        excess_rows = [row for row in rows[keep:] if not (row.get("tied") or row.get("pareto"))]
        finished_rows = [row for row in excess_rows if row["status"] not in (*OPEN_STATUSES, Status.FAILED)]
        sizes = {
            replicate["trial"]: sweep_directory.get_trial_directory(replicate["trial"]).get_file_size("best.pt")
            for row in finished_rows
            for replicate in row.get("replicates", [row])
        }
        trials = [trial for trial, size in sizes.items() if size]
        kept_count = sum(len(row.get("replicates", [row])) for row in rows) - len(sizes)
        if not confirm(removal := CheckpointRemoval(trials, sum(sizes.values()), kept_count)):
            return None
        runs, root = sweep_directory.read_run_ids(), get_artifact_root(get_local_database_path(sweep_directory.storage))
        for trial in trials:
            for experiment in os.listdir(root) if root.is_dir() and trial in runs else ():
                Path(root, experiment, runs[trial], "artifacts", "best.pt").unlink(missing_ok=True)
            sweep_directory.get_trial_directory(trial).remove("best.pt")
    return removal
