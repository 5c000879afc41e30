"""Simulate sweeps with the real search, dispatch and storage code, and an analytic loss function instead of workers."""

from headsweep import InputError
from headsweep.config.sweep_file import load_sweep_file
from headsweep.core.outcomes import Outcome
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.runtime.pack_queue import PackQueue
from headsweep.storage.manifest import Manifest
from headsweep.sweep.plan import create_plan
from headsweep.sweep.resume import check_continuation
from headsweep.sweep.search_setup import open_search
from headsweep.training.protocol import EpochResult

ASHA = {"min_iter": 1, "eta": 3}


def describe_params(params):
    if params.get("label") == "refused" and params["x"] == 2:
        raise InputError("The label 'refused' with x=2 is incompatible with the data.")
    return {}


def open_pack_queue(path, retry=False, **overrides):
    plan = create_plan(load_sweep_file(path, overrides))
    existing_configurations = plan.load_configurations()
    check_continuation(plan, existing_configurations)
    identity = plan.identity.model_copy(update={"precision": "fp32"})
    manifest = plan.sweep_directory.read_manifest() or Manifest(identity=identity)
    manifest.sweep.constraints = list(plan.definition.objective.constraints)
    plan.sweep_directory.write_manifest(manifest)
    return PackQueue(*open_search(plan, existing_configurations, describe_params, retry)), plan.sweep_directory


def compute_quadratic_loss(trial, epoch):
    return (trial.params["x"] - 3) ** 2 + 1 / epoch


def simulate_sweep(path, loss=compute_quadratic_loss, size=9, passes=10**9, **overrides):
    """Return the leaderboard and the list of trained (trial ID, epoch) pairs.

    `size` is the pack size. The sweep stops as if its process were killed after `passes` epoch requests.
    """
    (packs, directory), trained_epochs = open_pack_queue(path, **overrides), []
    while passes and (pack := packs.pop_pack(size)):
        while pack.trials and passes:
            passes, min_epoch_count = passes - 1, min(len(trial.history) for trial in pack.trials)
            results = {trial.id: EpochResult(trial.history) for trial in pack.trials}
            for trial in [trial for trial in pack.trials if len(trial.history) == min_epoch_count]:
                value = loss(trial, min_epoch_count + 1)
                if isinstance(value, Outcome):
                    results[trial.id] = EpochResult(trial.history, value)
                    continue
                epoch = {
                    "epoch": min_epoch_count + 1,
                    "dev_loss": value,
                    "dev_score": -value,
                    "time": len(trained_epochs),
                    "seconds": 1,
                    "weights": trial.params.get("depth", 1),
                }
                results[trial.id] = EpochResult([*trial.history, epoch])
                directory.get_trial_directory(trial.id).write_json("history.json", results[trial.id].history)
                trained_epochs.append((trial.id, min_epoch_count + 1))
            if passes:
                packs.record_results(pack, results)
    return build_leaderboard(directory), trained_epochs


def summarize_rows(rows):
    return [(row["trial"], row["status"], row["epochs"], row["metrics"]) for row in rows]
