"""Runs the trials of a `Trainer`, and keeps the datasets and the current pack's models in memory between requests."""

import gc
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch

from headsweep.config.space import get_field_keys
from headsweep.core.errors import prefix_errors
from headsweep.core.outcomes import Deferred, Failed, FallbackRequest, Outcome, RepackRequest
from headsweep.core.records import Trial
from headsweep.core.user_code import prefer_fork
from headsweep.data import loading
from headsweep.data.splits import require_same_split
from headsweep.devices.hardware import Hardware, resolve_precision
from headsweep.devices.process_group import ProcessGroup
from headsweep.executors.fallback_chain import list_fallback_chain
from headsweep.feature_cache.population import FeatureCacheContext, use_cache_context
from headsweep.source.file_tracking import LocalFileTracker
from headsweep.state.clone import snapshot_globals
from headsweep.storage.lock import require_owner
from headsweep.storage.sweep_store import SweepFolder
from headsweep.trainer.base import Split, Trainer
from headsweep.training import checkpoints
from headsweep.training.context import WorkerContext
from headsweep.training.executor import Executor
from headsweep.training.loop import Pack, synchronize_failures
from headsweep.training.protocol import EpochRequest, EpochResult, RunContext, WorkerReport
from headsweep.training.trial import TrialState
from headsweep.validation.checks.state import SharedAttributeChecker
from headsweep.validation.checks.workers import check_current_sharding
from headsweep.validation.trainer_validation import validate_trainer
from headsweep.worker.provenance import ProvenanceVerifier
from headsweep.worker.runner import ProgressCallback, TrialRunner

# The fraction of free memory that models may use. The rest is for activations and checkpoint writes.
MODEL_MEMORY_FRACTION = 0.5


class TrainerRunner(TrialRunner):
    def __init__(self, run: RunContext, hardware: Hardware, ranks: ProcessGroup) -> None:
        self._run, self._ranks, self._sweep_directory = run, ranks, SweepFolder(run.location)
        torch.set_num_threads(hardware.threads)
        self._file_tracker = LocalFileTracker(run.source, run.data["path"], self._sweep_directory.storage)
        self._file_tracker.root_directory = loading.resolve_source_directory(run.source)
        cache_context = FeatureCacheContext(self._sweep_directory.storage)
        with self._file_tracker.track_file_access(), use_cache_context(cache_context):
            with prefix_errors(f"On the worker {socket.gethostname()}"):
                trainer, split = loading.open_data(trainer_class := loading.load_class(run.source), run.data)
                self._provenance = ProvenanceVerifier(run, trainer, split, self._file_tracker)
                require_same_split(trainer, split, run.sample)
                self._contexts = [self._open_fold(trainer, split, hardware)]
                """One context per fold. Replicates are assigned to them round-robin."""
                for fold in range(1, trainer.data.folds or 1):
                    opened_data = loading.open_data(trainer_class, run.data, fold=fold)
                    self._contexts.append(self._open_fold(*opened_data, hardware))
            has_native_bf16 = all(ranks.all_gather(hardware.native_bf16))
            precision = resolve_precision(run.precision, trainer.suits_bf16, has_native_bf16)
            result = ranks.broadcast_object(
                None if ranks.rank else validate_trainer(self._contexts[0], run.dry_run_inputs)
            )
        assert result is not None
        keys = get_field_keys(trainer.Params)
        self._pack_key = {keys["batch_size"], keys["samples_per_epoch"], *result.pack_key}
        """The parameters whose values must be equal for trials to share a pack."""
        self.report = WorkerReport(
            hardware.name,
            precision,
            result.describe_executor(),
            result.notes,
            result.uses_stacks,
            result.is_launch_bound,
            frozenset(self._pack_key),
        )
        self._executors, self._fallback_level = list_fallback_chain(result.executor, hardware.device), 0
        self._checks: dict[str, Callable[[TrialState], str | None]] = {}
        """The checks that run after each epoch."""
        if "shared_state" not in run.dry_run_inputs.skipped:
            reads = [SharedAttributeChecker(context, result.shared_reads) for context in self._contexts]
            self._checks["shared_state"] = lambda x: reads[x.trial.replicate % len(reads)].check_trial(x)
        if ranks.size > 1 and self._contexts[0].compares_ranks:
            self._checks["workers"] = check_current_sharding
        self._memory_budget = MODEL_MEMORY_FRACTION * min(ranks.all_gather(hardware.get_free_memory()))
        self._trials: dict[str, TrialState] = {}
        self._packs: dict[tuple[TrialState, ...], Pack] = {}

    def _open_fold(self, trainer: Trainer, split: Split, hardware: Hardware) -> WorkerContext:
        run = self._run
        context = WorkerContext.open(trainer, split, hardware, self._ranks, run.seed, run.objective)
        for loader in (context.train, context.dev):
            loader.preload_examples(keep=True)
        context = replace(context, code=run.code, has_replicate_orders=run.has_replicate_orders)
        return replace(context, compares_ranks="workers" not in run.dry_run_inputs.skipped)

    def load_trials(self, trials: Sequence[Trial], precision: str) -> dict[str, EpochResult]:
        # A trial is reloaded if it failed on this worker, for example by running out of memory, or if another worker
        # group has trained it since it was loaded.
        epoch_counts = {trial.id: len(trial.history) for trial in trials}
        current = (state for id, state in self._trials.items() if len(state.history) == epoch_counts.get(id))
        self._trials = {state.trial.id: state for state in current if not state.failure}
        self._drop_stale_packs()
        new_trials = [trial for trial in trials if trial.id not in self._trials]
        if new_trials and torch.cuda.is_initialized():
            gc.collect()  # A released trial is part of a reference cycle.
            torch.cuda.empty_cache()
        with self._file_tracker.track_file_access(), prefer_fork():
            failures = self._load_new_trials(new_trials, precision) if new_trials else {}
        results = {trial.id: EpochResult(trial.history, failures.get(trial.id, Deferred())) for trial in new_trials}
        return results | {id: EpochResult(state.history) for id, state in self._trials.items()}

    def train_trials(
        self, ids: Sequence[str], request: EpochRequest, progress: ProgressCallback
    ) -> dict[str, EpochResult]:
        if request.fallback_level > self._fallback_level or request.uses_reference:
            self._fallback_level, self._packs = max(request.fallback_level, self._fallback_level), {}
        with self._file_tracker.track_file_access(), prefer_fork():
            self._train_epoch([self._trials[id] for id in ids], progress, request.uses_reference)
        trials = {id: self._trials[id] for id in ids}
        return {id: EpochResult(trial.history, trial.failure, self._fallback_level) for id, trial in trials.items()}

    def _get_executor_class(self) -> type[Executor]:
        return self._executors[min(self._fallback_level, len(self._executors) - 1)]

    def _load_new_trials(self, trials: list[Trial], precision: str) -> dict[str, Outcome]:
        """Build the configurations in `trials` that fit in memory. Return the outcomes of the trials that fail."""
        used_bytes, max_trial_bytes = sum(state.memory_bytes for state in self._trials.values()), 0
        failures: dict[str, Outcome] = {}
        for configuration, members in groupby(trials, attrgetter("configuration")):  # Replicates stay in one pack.
            replicates, variables = list(members), None
            if used_bytes and used_bytes + len(replicates) * max_trial_bytes > self._memory_budget:
                continue
            if self._run.source.files and any(x.trial.configuration != configuration for x in self._trials.values()):
                variables = snapshot_globals(type(self._contexts[0].trainer))
            for trial in replicates:
                state = self._load_trial(trial, precision)
                if variables and any(self._ranks.all_gather(variables.revert_replacements())):
                    return failures  # Building `trial` replaced a global variable that the other trials may read.
                variables = None
                if state.failure:
                    failures[trial.id] = state.failure
                else:
                    self._trials[trial.id], trial_bytes = state, state.memory_bytes
                    used_bytes, max_trial_bytes = used_bytes + trial_bytes, max(max_trial_bytes, trial_bytes)
        return failures

    def _load_trial(self, trial: Trial, precision: str) -> TrialState:
        get_directory = self._sweep_directory.get_trial_directory
        saved = None if self._ranks.rank else checkpoints.read_saved_state(get_directory(trial.id))
        saved = self._ranks.broadcast_object(saved)
        state = checkpoints.load_trial(self._contexts[trial.replicate % len(self._contexts)], trial, precision, saved)
        if synchronize_failures(self._ranks, [state]) and state.history:
            self._write_trials(checkpoints.publish_epoch, [state])
        return state

    def _train_epoch(self, trials: list[TrialState], progress: ProgressCallback, use_reference: bool) -> None:
        packs: dict[str, list[TrialState]] = {}
        for trial in trials:
            seed = trial.context.get_order_seed(trial.trial.replicate)
            packs.setdefault(repr([seed, *map(trial.trial.params.get, sorted(self._pack_key))]), []).append(trial)
        for index, members in enumerate(packs.values()):
            if tuple(members) not in self._packs:
                self._packs = {old: pack for old, pack in self._packs.items() if set(old).isdisjoint(members)}
                executor, context = Executor if use_reference else self._get_executor_class(), members[0].context
                self._packs[tuple(members)] = Pack(context, members, executor(context))
            pack_progress = partial(_report_overall_progress, progress, index, len(packs))
            self._packs[tuple(members)].run_epoch(pack_progress)
            self._run_epoch_checks(members)
            self._write_trials(checkpoints.commit_epoch, [trial for trial in members if not trial.failure])
            self._retry_epoch(members, pack_progress, use_reference)
            if use_reference:
                self._packs.pop(tuple(members), None)

    def _run_epoch_checks(self, trials: list[TrialState]) -> None:
        for name, check in self._checks.items():
            healthy_trials = [trial for trial in trials if not trial.failure]
            for trial in healthy_trials:
                if cause := check(trial):
                    hint = f"To disable this check, add `skip_checks: [{name}]` to the sweep file."
                    trial.failure = Failed(f"After epoch {len(trial.history)}, {cause} {hint}")
            for trial in set(healthy_trials).difference(synchronize_failures(self._ranks, healthy_trials)):
                trial.history.pop()

    def _retry_epoch(self, trials: list[TrialState], progress: ProgressCallback, use_reference: bool) -> None:
        """Retry the epoch for the `trials` that need the reference executor or a separate pack."""
        if not (retried := [trial for trial in trials if isinstance(trial.failure, FallbackRequest | RepackRequest)]):
            return
        self._pack_key.update(
            *(trial.failure.parameters for trial in retried if isinstance(trial.failure, RepackRequest))
        )
        fallback = next((trial.failure for trial in retried if isinstance(trial.failure, FallbackRequest)), None)
        reloaded = {self._load_trial(trial.trial, trial.precision): len(trial.history) for trial in retried}
        self._trials |= {state.trial.id: state for state in reloaded}
        self._drop_stale_packs()
        # A trial that restarted has a shorter history, which is reported to the driver before it trains.
        ready = [state for state, count in reloaded.items() if not state.failure and len(state.history) == count]
        self._train_epoch(ready, progress, use_reference or fallback is not None)
        # A trial that also fails with the reference executor does not disable the fast executor.
        is_executor_at_fault = fallback and not all(self._trials[x.trial.id].failure for x in reloaded)
        if fallback and is_executor_at_fault and self._get_executor_class() is not Executor:
            self._fallback_level, self._packs = self._fallback_level + 1, {}
            print(f"The executor is now `{self._get_executor_class().name}`, because {fallback.cause}.")

    def _drop_stale_packs(self) -> None:
        current = set(self._trials.values())
        self._packs = {members: pack for members, pack in self._packs.items() if current.issuperset(members)}

    def _write_trials(self, write: Callable[..., Any], trials: list[TrialState]) -> None:
        if self._ranks.rank == 0:
            require_owner(self._sweep_directory.files, self._run.token, self._run.group)
            self._provenance.verify_data_and_record_files()
            get_directory = self._sweep_directory.get_trial_directory
            self._sweep_directory.files.write_items(lambda x: write(get_directory(x.trial.id), x, self._run), trials)
        synchronize_failures(self._ranks, trials)


def _report_overall_progress(progress: ProgressCallback, index: int, count: int, fraction: float) -> None:
    progress((index + fraction) / count)
