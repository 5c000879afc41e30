"""The training loop. One pass over the data trains every trial in a pack, on any number of workers."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from headsweep.core.errors import SweepError, TrainerContractError
from headsweep.core.outcomes import Diverged, Failed, RepackRequest
from headsweep.core.records import Epoch
from headsweep.data.batches import Batch
from headsweep.devices.process_group import ProcessGroup
from headsweep.state.access_tracking import track_parameter_reads
from headsweep.state.modes import use_eval_mode
from headsweep.state.rng import RngState
from headsweep.state.tensors import get_tensor_versions, map_tensors
from headsweep.trainer.base import Rows, is_overridden, mean
from headsweep.training import scoring
from headsweep.training.context import WorkerContext
from headsweep.training.executor import Executor
from headsweep.training.gradients import broadcast_model_state
from headsweep.training.trial import TrialState, get_safe_divisor

# At the end of each interval, the mean train loss is logged and ranks synchronize failures.
LOG_INTERVALS_PER_EPOCH = 5
WEIGHT_MISMATCH_MESSAGE = (
    "The weight {} differs between workers, so it depends on a single worker's shard, for example through a branch on "
    "`loss.item()`, a second backward pass or an Embedding's max_norm. Set `workers: 1` or `skip_checks: [workers]`."
)


class _ParameterMismatchError(Exception):
    """`loader` read a parameter whose value differs between the trials of the pack.

    `args[0]` is the parameter's name, or a traceback if a DataLoader re-raised the exception from a worker process.
    """


class Pack:
    """Trials at the same epoch that get the same batches."""

    def __init__(self, context: WorkerContext, trials: Sequence[TrialState], executor: Executor) -> None:
        self._context, self._trials, self._executor = context, list(trials), executor
        self._params = [trial.params for trial in trials]
        first, *others = (trial.trial.params for trial in trials)
        self._varied_names = tuple(name for name in first if any(values[name] != first[name] for values in others))
        self._replicates = sorted({trial.trial.replicate for trial in trials})
        self._data_wait_seconds = 0.0
        self._loader_params = self._params[0]
        if is_overridden(context.trainer, "loader"):
            self._loader_params = track_parameter_reads(self._params[0], self._require_equal_parameter)

    def _require_equal_parameter(self, name: str) -> None:
        if name in self._varied_names:
            raise _ParameterMismatchError(name)

    def run_epoch(self, progress: Callable[[float], None]) -> None:
        """Train and score one epoch, and append it to the history of each trial that has not failed."""
        start, self._data_wait_seconds = time.perf_counter(), 0.0
        epoch = len(self._trials[0].history) + 1
        for trial in self._trials:
            trial.execution_seconds = 0.0
        losses = self.train_epoch(epoch, progress)
        usage = self._context.hardware.sample_usage()
        scores = self.score_trials()
        seconds = time.perf_counter() - start
        timing = {"seconds": seconds, "data_wait": self._data_wait_seconds / seconds, "time": time.time()}
        timing |= {"code": self._context.code} if self._context.code > 1 else {}
        # The time that no trial accounts for is divided equally. With threads, the trials' times overlap.
        execution_seconds = sum(trial.execution_seconds for trial in self._trials)
        for trial in self._trials:
            own_seconds = trial.execution_seconds + max(seconds - execution_seconds, 0) / len(self._trials)
            record = {"epoch": epoch, "train_loss": losses[trial], "lr": trial.learning_rate}
            record["trial_seconds"] = own_seconds * seconds / max(seconds, execution_seconds)
            trial.history.append(record | scores[trial] | timing | usage)

    def train_epoch(self, epoch: int, progress: Callable[[float], None] = lambda _: None) -> dict[TrialState, float]:
        """Train for one epoch and return each trial's mean loss."""
        context, first = self._context, self._trials[0]
        *earlier_lengths, length = map(len, first.batch_sizes[:epoch])
        start, state = sum(earlier_lengths), copy.deepcopy(first.data_state)
        intervals = range(1, LOG_INTERVALS_PER_EPOCH)
        log_steps = {math.ceil(length * interval / LOG_INTERVALS_PER_EPOCH) for interval in intervals}
        sums = {trial: [0.0, 0.0] for trial in self._trials}
        for trial in self._trials:
            with trial.capture_errors():
                trial.start_training()

        seed = context.get_order_seed(first.trial.replicate)
        batches = context.train.iterate_train_batches(self._loader_params, seed, epoch, context.ranks, state)
        for index in count():
            position, batch, inputs = start + index, Batch(0, None), None
            with self._capture_pack_errors(state.draws):
                if (batch := self._fetch_batch(batches)) is None:
                    break
            with self._capture_pack_errors(state.draws, is_loading=False):
                pack = (self._params, self._replicates, first.precision, context.ranks)
                inputs = context.prepare_inputs(batch, position, *pack)
            # `step` runs even if this rank's trials have just failed, because its all-reduce reports the failures to
            # the other ranks.
            healthy_trials = self._executor.step(self._trials, inputs, position, self._find_skipped_trials(batch.size))
            if len(healthy_trials) < len(self._trials):
                self._synchronize_failures()
            if not self._trials:
                break
            if index + 1 in log_steps:
                self._log_train_loss(epoch, sums)
            progress(0.9 * min((index + 1) / length, 1))  # The last 10% is for scoring and checkpoints.
        self._log_train_loss(epoch, sums)
        self._executor.end_pass()
        for trial in self._trials:
            trial.data_state = state
        return {trial: total / get_safe_divisor(term_count) for trial, (total, term_count) in sums.items()}

    def _find_skipped_trials(self, size: int) -> set[TrialState]:
        if size >= 2 * self._context.ranks.size:
            return set()
        skipped_trials = set()
        for trial in self._trials:
            with trial.capture_errors():
                skipped_trials |= {trial} if not trial.failure and trial.should_skip_batch(size) else set()
        return skipped_trials

    def _log_train_loss(self, epoch: int, sums: dict[TrialState, list[float]]) -> None:
        """Append each trial's mean train loss to its `loss_log`. Reading the losses synchronizes the GPU."""
        self._executor.check_consistency(self._trials)
        self._synchronize_failures()
        if not self._trials:
            return
        totals = torch.stack([total for trial in self._trials for total in trial.loss_totals])
        self._context.ranks.all_reduce(totals)
        for trial, (total, term_count) in zip(self._trials, totals.view(-1, 2).tolist(), strict=True):
            torch._foreach_zero_(trial.loss_totals)
            sums[trial] = [sums[trial][0] + total, sums[trial][1] + term_count]
            if not math.isfinite(total):
                trial.failure = Diverged(f"The train loss was {total} by step {trial.step_count}, in epoch {epoch}.")
            elif not trial.loss_log or trial.loss_log[-1]["step"] < trial.step_count:
                mean_loss = total / get_safe_divisor(term_count)
                trial.loss_log.append({"epoch": epoch, "step": trial.step_count, "train_loss": mean_loss})
        self._trials = [trial for trial in self._trials if not trial.failure]

    def score_trials(self) -> dict[TrialState, Epoch]:
        context, executor, ranks = self._context, self._executor, self._context.ranks
        parts: dict[TrialState, list[Rows]] = {trial: [] for trial in self._trials}
        scores: dict[TrialState, Epoch] = {}
        if not self._trials:
            return scores
        for trial in self._trials if ranks.size > 1 else ():
            if (name := broadcast_model_state(ranks, trial.model)) and context.compares_ranks:
                trial.failure = Failed(WEIGHT_MISMATCH_MESSAGE.format(name))

        def summarise_trial(trial: TrialState) -> None:
            scores[trial] = self._compute_scores(trial, scoring.concatenate_rows(parts.pop(trial)))

        with ExitStack() as modes:
            for trial in self._trials:
                with trial.capture_errors():
                    modes.enter_context(use_eval_mode(trial.model))
            batches, rng_state = context.dev.iterate_dev_batches(self._loader_params, ranks), RngState()
            while not all(trial.failure for trial in self._trials):
                index, batch, prepared = 0, Batch(0, None), None
                with self._capture_pack_errors(rng_state):
                    index, batch = self._fetch_batch(batches) or (index, batch)
                if batch.shard is None:
                    break
                with self._capture_pack_errors(rng_state, is_loading=False):
                    prepared = scoring.prepare_dev_batch(context.trainer, batch, index, self._params, context.device)
                seed = scoring.derive_dev_seed(index)
                for trial, rows in executor.measure_trials(self._trials, prepared, batch.size, seed).items():
                    parts[trial].append(rows)
        if ranks.size > 1:
            for trial in self._trials:
                gathered = ranks.all_gather(map_tensors(Tensor.cpu, parts[trial]))
                parts[trial] = [rows for rank in gathered for rows in rank]
        self._synchronize_failures()
        executor.run_trials(summarise_trial, self._trials, None, lambda _: scoring.derive_dev_seed(-1), training=False)
        self._synchronize_failures()
        return scores

    def _compute_scores(self, trial: TrialState, rows: Rows) -> Epoch:
        """Return the epoch's scores, with None for each non-finite value.

        `trial` is marked as diverged if both the objective metric and `dev_loss` are non-finite.
        """
        objective, weight_versions = self._context.objective, get_tensor_versions(trial.weights)
        metric, values = objective.metric, trial.methods.summarise(rows, trial.params)
        for name in objective.metric_names:
            if name not in values | trial.model_sizes:
                actual = ", ".join(values)
                raise TrainerContractError(f"The trainer declares {name}, but `measure` returns only: {actual}.")
        values = values | trial.model_sizes
        scores = scoring.replace_non_finite_scores(values)
        if scores[metric] is None and (metric == "dev_loss" or not math.isfinite(mean(rows["dev_loss"]))):
            trial.failure = Diverged(f"{metric} was {values[metric]}.")
        has_changed_weights = get_tensor_versions(trial.weights) != weight_versions
        if has_changed_weights and objective.find_best_epoch([*trial.history, scores]) is scores:
            raise TrainerContractError(
                "`summarise` changed the weights of the best epoch so far, so best.pt would not be the model that was "
                "scored. Set a flag in `summarise`, and change the weights in `before_step` or `after_step`."
            )
        trial.end_epoch(scores[metric])
        return scores

    @contextmanager
    def _capture_pack_errors(self, rng_state: RngState, is_loading: bool = True) -> Iterator[None]:
        """Run the block with `rng_state`, and record any exception from it as the failure of every trial."""
        try:
            with self._context.generators.use_state(rng_state):
                yield
        except _ParameterMismatchError as error:
            names = error.args if error.args[0] in self._varied_names else self._varied_names
            for trial in self._trials:
                trial.failure = trial.failure or RepackRequest(parameters=names)
        except (Exception, SystemExit) as error:
            if is_loading and isinstance(error, SweepError):  # Invalid data fails the sweep, not a trial.
                raise
            for trial in self._trials:
                trial.record_failure(error)

    def _fetch_batch(self, batches: Iterator[Any]) -> Any:
        start = time.perf_counter()
        batch = next(batches, None)
        self._data_wait_seconds += time.perf_counter() - start
        return batch

    def _synchronize_failures(self) -> None:
        self._trials = synchronize_failures(self._context.ranks, self._trials)


def synchronize_failures(ranks: ProcessGroup, trials: Sequence[TrialState]) -> list[TrialState]:
    """Propagate each trial's failure to all ranks, and return the trials that are healthy on every rank."""
    for trial, *failures in zip(trials, *ranks.all_gather([trial.failure for trial in trials]), strict=True):
        trial.failure = next(filter(None, failures), None)
    return [trial for trial in trials if not trial.failure]
