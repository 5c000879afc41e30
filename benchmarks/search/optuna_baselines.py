"""Optuna on the same learning curves, one trial at a time and with each sampler's defaults."""

import warnings
from itertools import count

import optuna
from optuna import pruners, samplers

SAMPLERS = {
    "random": samplers.RandomSampler,
    "TPE": samplers.TPESampler,
    "GP": samplers.GPSampler,
    "NSGA-II": samplers.NSGAIISampler,
}
PRUNERS = {
    "no pruner": lambda task: pruners.NopPruner(),
    "median": lambda task: pruners.MedianPruner(),
    "halving": lambda task: pruners.SuccessiveHalvingPruner(1, 3),
    "Hyperband": lambda task: pruners.HyperbandPruner(1, task.epochs, 3),
}
MAX_REPEATS = 300  # A sampler is considered converged after this many consecutive duplicate trials.


def suggest_value(trial, name, entry):
    if "values" not in entry:
        suggest = trial.suggest_int if "q" in entry else trial.suggest_float
        return suggest(name, entry["min"], entry["max"], log="log" in entry["distribution"])
    indices = range(len(values := entry["values"]))
    if all(type(value) in (int, float) for value in values):
        return sorted(values)[trial.suggest_int(name, 0, indices[-1])]
    return values[trial.suggest_categorical(name, indices)]


def simulate_epochs(task, seed, sampler, pruner, minimize_size=False):
    """Yield (parameters, cost) after each epoch. Epochs that were already trained are skipped, as in headsweep."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    study = optuna.create_study(
        study_name=f"study-{seed}",  # Hyperband's brackets depend on the study name.
        sampler=SAMPLERS[sampler](seed=seed),
        pruner=PRUNERS[pruner](task),
        directions=["minimize"] * (1 + minimize_size),
    )
    trained_epochs, last_new_trial = {}, 0
    for trial_number in count():
        trial = study.ask()
        params = {name: suggest_value(trial, name, entry) for name, entry in task.parameters.items()}
        curve, state = task.get_curve(params), optuna.trial.TrialState.COMPLETE
        for epoch, cost in enumerate(curve, 1):
            if epoch > trained_epochs.get(repr(params), 0):
                trained_epochs[repr(params)], last_new_trial = epoch, trial_number
                yield params, cost
            if not minimize_size and pruner != "no pruner":
                trial.report(cost, epoch)
                if epoch < len(curve) and trial.should_prune():
                    state = optuna.trial.TrialState.PRUNED
                    break
        values = [curve.min(), *([task.compute_log_size(params)] if minimize_size else [])]
        study.tell(trial, values if state == optuna.trial.TrialState.COMPLETE else None, state)
        if trial_number > last_new_trial + MAX_REPEATS:
            return
