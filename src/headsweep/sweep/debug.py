"""Runs one trial in the current process, so that `print`, `breakpoint()` and tracebacks work. Nothing is stored."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headsweep.core.errors import InputError, SweepError, TrainerContractError
from headsweep.core.records import Epoch, Trial
from headsweep.devices.process_group import ProcessGroup
from headsweep.reporting.leaderboard import METADATA_KEYS, format_value
from headsweep.state.placement import use_exact_convolutions
from headsweep.state.rng import preserve_global_rng_state
from headsweep.sweep.plan import Plan
from headsweep.training.executor import Executor
from headsweep.training.loop import Pack
from headsweep.training.trial import TrialState


def debug_trial(plan: Plan, log: Callable[[str], None]) -> list[Epoch]:
    """Train the first `start_with` entry, or else one configuration from the search space."""
    context = replace(plan.create_local_context(), ranks=ProcessGroup(), debug=True)
    values = plan.definition.initial_configurations[0]
    trial = TrialState(context, Trial("debug", "debug", 0, 1, values, 0), plan.resolve_precision(context.hardware))
    log(f"One trial in {trial.precision}: {_format_values(values)}")
    try:
        with preserve_global_rng_state(), use_exact_convolutions():
            trial.build_components()
            pack = Pack(context, [trial], Executor(context))
            while len(trial.history) < trial.params.epochs:
                pack.run_epoch(lambda _: None)
                if failure := trial.failure:
                    raise SweepError(f"The trial {failure.status}. {failure.cause}\n{failure.traceback}".strip())
                scores = {name: value for name, value in trial.history[-1].items() if name not in METADATA_KEYS}
                log(f"epoch {len(trial.history)}: {_format_values(scores)}")
    except TrainerContractError as error:
        raise InputError(f"trainer: {error}") from None
    return trial.history


def _format_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {format_value(value)}" for name, value in values.items())
