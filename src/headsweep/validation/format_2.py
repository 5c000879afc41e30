"""Detects whether a training bug of storage format 2 affects a trainer, which makes its old scores not comparable."""

from contextlib import suppress

from headsweep.data.custom_loader import CustomLoader
from headsweep.state.modes import find_frozen_submodules
from headsweep.state.rng import preserve_global_rng_state
from headsweep.training.context import WorkerContext
from headsweep.training.protocol import DryRunInputs
from headsweep.validation.dry_run import DryRun

MAX_CONFIGURATION_COUNT = 5  # Several configurations are checked, because a bug may affect only some of them.


def find_format_2_bug(context: WorkerContext, dry_run_inputs: DryRunInputs) -> str | None:
    """Return a description of the format 2 training bug that affected the trainer in `context`, or None."""
    for values in dry_run_inputs.configurations[:MAX_CONFIGURATION_COUNT]:
        with preserve_global_rng_state(), suppress(Exception):  # A configuration that fails has no score.
            trial = DryRun(context, values, True, set[str]().add).build_trial()
            if isinstance(context.train, CustomLoader) and context.train.continues_passes(trial.params, context.seed):
                return "each epoch with samples_per_epoch restarted the loader's iterator"
            parts = [part for _, part, _ in find_frozen_submodules(trial.model)]
            trial.start_training()
            modules = (module for part in parts if part.training for module in part.modules())
            if any(getattr(x, "track_running_stats", False) or "Dropout" in type(x).__name__ for x in modules):
                return "frozen layers that a gradient passes through stayed in eval mode"
    return None
