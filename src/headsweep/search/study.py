"""Selects the next configurations and their epoch counts, independently of workers and files.

The search state is rebuilt from the existing trials, so starting, resuming and extending share one code path.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from headsweep.config.schema import MAX_TRIALS, Sweep
from headsweep.config.space import SearchSpace, Values
from headsweep.core.records import Configuration, Objective, Status, Trial
from headsweep.search.pack_conditions import UNCONSTRAINED, PackConditions
from headsweep.search.pruners import PausingScheduler, PruningScheduler, Scheduler
from headsweep.search.samplers import AdaptiveSampler, SearcherAdapter, StaticSampler


class TrialStore(Protocol):
    """The interface of the storage that records trials."""

    def get_trial_id(self, params: Values) -> str: ...

    def is_valid_params(self, params: Values) -> bool:
        """Return whether the trainer accepts `params` for its data."""

    def create_replicates(self, configuration: Configuration, params: Values, number: int) -> None:
        """Add the missing replicates to `configuration`."""

    def set_status(self, trial: Trial, status: Status, error: str | None = None, resumable: bool = False) -> None:
        """Set the status of `trial`. `resumable` retains the state that further training would need."""


class Search:
    """A sweep's search. Callers repeat `take_configurations`, training and `record_results` until all trials end."""

    def __init__(
        self,
        sweep: Sweep,
        space: SearchSpace,
        objective: Objective,
        trial_store: TrialStore,
        existing_configurations: Sequence[Configuration],
        create_adapter: Callable[[list[Values]], SearcherAdapter],
        protected_ids: Collection[str] = (),
        retried: Collection[Configuration] = (),
    ) -> None:
        """Rebuild the search state from `existing_configurations`.

        Configurations in `protected_ids` are never pruned. Those in `retried` are not pruned at their current epoch.
        """
        self._sweep = sweep
        self.objective = objective
        self._trial_store = trial_store
        self._protected_ids = protected_ids
        self.epochs_key = space.epochs_key
        starting_points = [space.build_starting_point(index, values) for index, values in enumerate(sweep.start_with)]
        self._sampler = StaticSampler(sweep, space, starting_points, self._is_new_configuration)
        self._scheduler = Scheduler()
        if sweep.early_terminate:
            self._scheduler = PruningScheduler(
                sweep.early_terminate, objective.keep_size_constraints(), space.epochs_key
            )
        if sweep.is_adaptive and space.swept:
            self._sampler = AdaptiveSampler(
                sweep,
                space,
                starting_points,
                self._is_new_configuration,
                objective,
                existing_configurations,
                create_adapter,
            )
            if sweep.method == "bayes" and sweep.early_terminate:
                self._scheduler = PausingScheduler(
                    sweep.early_terminate, self._sampler, objective.keep_size_constraints(), space.epochs_key
                )
        self._existing_ids = {configuration.id for configuration in existing_configurations}
        self._last_number = max((configuration.number for configuration in existing_configurations), default=0)
        self._passed_epochs = {configuration: configuration.epoch_count for configuration in retried}
        self._running: dict[Configuration, None] = {}
        self.best: Configuration | None = None
        self._best_cost = math.inf
        for configuration in existing_configurations:
            trial_store.create_replicates(configuration, configuration.params, configuration.number)
            self._record_scores(configuration)

        # An unfinished or paused configuration outside `space` is excluded until the sampler proposes it again.
        in_space = {x for x in existing_configurations if x.params in space or x.params in starting_points}
        counted = [x for x in existing_configurations if x in in_space or not x.open_trials]
        self._excluded = {x.id: x for x in set(existing_configurations).difference(counted)}
        self._resumed = [configuration for configuration in counted if configuration.open_trials]
        self._configuration_count = len(counted)
        self.finished_count = len(counted) - len(self._resumed)
        self.out_of_space_count = len(counted) - len(in_space)
        self._run_cap = sweep.run_cap or MAX_TRIALS
        in_space_point_count = sum(params in space for params in starting_points)
        space_size = in_space_point_count if sweep.method == "list" else space.size
        extra_count = self.out_of_space_count + len(starting_points) - in_space_point_count
        self._max_configurations = min(self._run_cap, space_size + extra_count)

    @property
    def total_count(self) -> int:
        """The maximum number of configurations that the sweep will have."""
        if self._sampler.exhausted or self.reached_target:
            return self._configuration_count
        return int(max(self._max_configurations, self._configuration_count))

    @property
    def reached_target(self) -> bool:
        target = self._sweep.metric[0].target
        return target is not None and self._best_cost <= self.objective.to_cost(target)

    @property
    def excluded_count(self) -> int:
        """The number of unfinished or paused configurations that are outside the search space."""
        return len(self._excluded)

    @property
    def paused_count(self) -> int:
        return self._scheduler.paused_count if isinstance(self._scheduler, PausingScheduler) else 0

    @property
    def waiting_count(self) -> int:
        """An upper bound on the number of configurations that `take_configurations` has yet to return."""
        return self.total_count - self._configuration_count + len(self._resumed) + self.paused_count

    def has_pending_work(self) -> bool:
        return bool(self._resumed or self.paused_count) or self._can_propose_configuration()

    def take_configurations(self, size: int, conditions: PackConditions = UNCONSTRAINED) -> list[Configuration]:
        """Return all resumed configurations if any remain, or else up to `size` configurations at the same epoch."""
        if self._resumed:
            resumed, self._resumed = self._resumed, []
            self.record_results(self._start_configurations(resumed, reopen=False))
            if unfinished := [configuration for configuration in resumed if configuration.unfinished_trials]:
                return unfinished
        if self._sweep.method == "bayes" and isinstance(self._sampler, AdaptiveSampler):
            self._sampler.adapter.searcher.start_pack(conditions)
        if not isinstance(pausing := self._scheduler, PausingScheduler):
            return self._start_configurations(self._propose_configurations(size))
        self._prune_configurations(pausing.evict_excess_configurations(size, self.best))
        selected = pausing.promote_finalists(size, conditions)
        if not selected and self._can_propose_configuration():
            selected = pausing.select_promotions(size) or self._propose_configurations(size)
        while not selected:
            selected, pruned = pausing.close_lowest_rung(size, self._running, self.best)
            if not pruned:
                break
            self._prune_configurations(pruned)
        return self._start_configurations(selected)

    def record_results(self, configurations: Sequence[Configuration]) -> None:
        """Record the new epochs and failures of `configurations`. Trials that continue remain unfinished."""
        for configuration in configurations:
            self._record_scores(configuration)
            for trial in configuration.open_trials:
                if len(trial.history) >= trial.params[self.epochs_key]:
                    self._trial_store.set_status(trial, Status.COMPLETED)
        min_epoch = math.inf
        for configuration in sorted(configurations, key=lambda configuration: configuration.epoch_count):
            # After a crash, epoch counts may differ. Early stopping is deferred for a configuration until the other
            # unfinished `configurations` reach its epoch.
            has_passed = self._passed_epochs.get(configuration) == configuration.epoch_count
            if has_passed or configuration.id in self._protected_ids:
                self._set_status(configuration, Status.UNFINISHED)
            elif configuration.epoch_count <= min_epoch or not configuration.unfinished_trials:
                self._apply_early_stopping(configuration)
            if configuration.unfinished_trials:
                min_epoch = min(min_epoch, configuration.epoch_count)
            else:
                del self._running[configuration]
                self.finished_count += not configuration.open_trials
            self._sampler.report_configuration(configuration)

    def _apply_early_stopping(self, configuration: Configuration) -> None:
        scores = configuration.compute_scores(self.objective) if self.objective.constraints else {}
        size_constraints = (x for x in self.objective.keep_size_constraints().constraints if x.name in scores)
        if not all(constraint.is_satisfied(scores) for constraint in size_constraints):
            self._set_status(configuration, Status.PRUNED)
        if (settings := self._sweep.early_terminate) and settings.patience:
            for trial in configuration.open_trials:
                epoch_count, best = len(trial.history), self.objective.find_best_epoch(trial.history) or {"epoch": 0}
                if epoch_count >= (settings.min_iter or 1) and epoch_count - best["epoch"] >= settings.patience:
                    self._trial_store.set_status(trial, Status.PRUNED)
        if configuration.open_trials:
            self._set_status(configuration, self._scheduler.decide_status(configuration))

    def _start_configurations(self, configurations: list[Configuration], reopen: bool = True) -> list[Configuration]:
        for configuration in configurations:
            self._running[configuration] = None
            if reopen:
                self._set_status(configuration, Status.UNFINISHED)
        return configurations

    def _prune_configurations(self, configurations: Iterable[Configuration]) -> None:
        for configuration in configurations:
            self._set_status(configuration, Status.PRUNED)
            self._sampler.report_configuration(configuration)
            self.finished_count += 1

    def _set_status(self, configuration: Configuration, status: Status) -> None:
        may_be_retried = any(trial.status == Status.FAILED for trial in configuration.trials)
        for trial in configuration.open_trials:
            if trial.status != status:
                self._trial_store.set_status(trial, status, resumable=may_be_retried)

    def _record_scores(self, configuration: Configuration) -> None:
        self._scheduler.record_epoch(configuration)
        if (cost := self.objective.compute_costs(configuration.compute_scores(self.objective))[0]) < self._best_cost:
            self.best, self._best_cost = configuration, cost

    def _is_new_configuration(self, params: Values) -> bool:
        trial_id = self._trial_store.get_trial_id(params)
        return (
            trial_id in self._excluded if trial_id in self._existing_ids else self._trial_store.is_valid_params(params)
        )

    def _can_propose_configuration(self) -> bool:
        has_budget = self._configuration_count < self._run_cap and not self.reached_target
        return has_budget and self._sampler.has_remaining(len(self._existing_ids))

    def _propose_configurations(self, size: int) -> list[Configuration]:
        members: list[Configuration] = []
        while len(members) < size and self._can_propose_configuration():
            if not (params := self._sampler.propose_params(len(self._existing_ids))):
                break
            self._last_number, self._configuration_count = self._last_number + 1, self._configuration_count + 1
            self._existing_ids.add(trial_id := self._trial_store.get_trial_id(params))
            members.append(self._excluded.pop(trial_id, Configuration([])))
            self._trial_store.create_replicates(members[-1], params, self._last_number)
            self._sampler.report_configuration(members[-1])
        # The searcher suggested nothing although no trial is running, so it has finished.
        if not (members or self._running) and self._can_propose_configuration():
            self._sampler.exhausted = True
        return members
