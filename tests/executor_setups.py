"""Functions that train with a specific executor class. On a CPU, `SimulatedGraph` replaces CUDA graphs."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from headsweep.executors.captured_step import CapturedStep
from headsweep.executors.channels_last import ChannelsLastExecutor
from headsweep.executors.graph_executor import CudaGraphExecutor
from headsweep.executors.sequential import SequentialExecutor
from headsweep.executors.stack_executor import StackExecutor
from headsweep.executors.stack_update import StackUpdate
from headsweep.executors.threaded import ThreadedExecutor
from headsweep.training.executor import Executor
from headsweep.validation.trainer_validation import ValidationResult
from in_process import train_trials
from simulated_graphs import SimulatedGraph

EXECUTORS = {
    "plain": Executor,
    "sequential": SequentialExecutor,
    "threads": ThreadedExecutor,
    "channels last": ChannelsLastExecutor,
    "stacks": StackExecutor,
    "graph": CudaGraphExecutor,
    "stacks and graph": StackExecutor,
}


@contextmanager
def use_executor(name, device="cpu"):
    """Make new workers use `EXECUTORS[name]` and skip the dry run. Yield a counter of stacked and replayed steps."""
    counts = Counter()

    def count_calls(owner, method_name, key):
        method = getattr(owner, method_name)
        return patch.object(owner, method_name, lambda *args: counts.update([key]) or method(*args))

    with ExitStack() as patches:
        result = ValidationResult(EXECUTORS[name])
        patches.enter_context(patch("headsweep.worker.trainer_runner.validate_trainer", return_value=result))
        patches.enter_context(count_calls(StackUpdate, "apply_result", "stacked"))
        patches.enter_context(count_calls(CapturedStep, "replay_step", "replayed"))
        if "graph" in name and device == "cpu":
            patches.enter_context(patch("headsweep.executors.captured_step.BranchGraph", SimulatedGraph))
            launcher_path = "headsweep.executors.stack_executor.get_unstacked_executor_class"
            patches.enter_context(patch(launcher_path, return_value=CudaGraphExecutor))
        yield counts


def train_trials_with_executor(executor, path, changes, device="cpu", **options):
    """Train with `executor`, resuming after epoch 1. Return the trials' results and `use_executor`'s step counts."""
    with use_executor(executor, device) as counts:
        train_trials(path, changes, executor.replace(" ", "-"), device, epochs=1, **options)
        results = train_trials(path, changes, executor.replace(" ", "-"), device, **options)
    return [result for _, result in results], counts
