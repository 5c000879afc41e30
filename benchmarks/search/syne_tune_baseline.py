"""Syne Tune's ASHA-CQR on the same learning curves, one trial at a time and with its defaults."""

from datetime import datetime
from itertools import count


def simulate_epochs(task, seed):
    """Yield (parameters, cost) after each epoch. Every parameter of `task` must be a numeric range."""
    from syne_tune import config_space
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    def build_domain(entry):
        name = "log" * ("log" in entry["distribution"]) + ("randint" if "q" in entry else "uniform")
        return getattr(config_space, name)(entry["min"], entry["max"])

    space = {name: build_domain(entry) for name, entry in task.parameters.items()}
    scheduler = ASHACQR(space, "cost", "epoch", task.epochs, random_seed=seed)
    for trial_id in count():
        trial = Trial(trial_id, scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        for epoch, cost in enumerate(task.get_curve(trial.config), 1):
            yield trial.config, cost
            if scheduler.on_trial_result(trial, {"cost": float(cost), "epoch": epoch}) == "STOP":
                scheduler.on_trial_remove(trial)
                break
