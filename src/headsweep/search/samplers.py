"""Samplers of new configurations: the starting points, then a grid, random samples or a Ray Tune searcher."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, Protocol

from headsweep.config.schema import MAX_TRIALS, Sweep
from headsweep.config.space import SearchSpace, Values
from headsweep.core.errors import InputError
from headsweep.core.hashing import derive_seed, digest
from headsweep.core.records import OPEN_STATUSES, Configuration, Objective, Status

MAX_REPEATS = 3  # After this many repeats of a suggestion in a small space, an unused grid point is taken instead.
# After this many sampling attempts, the space is considered nearly exhausted and its remaining points are enumerated.
MAX_ATTEMPTS = 200
DURATION_KEY = "trial_seconds"  # The key of an epoch's duration in the results that a searcher receives.


class SearcherAdapter(Protocol):
    """Adapts a Ray Tune searcher to this package's interface."""

    searcher: Any

    def suggest(self, name: str) -> Values | None:
        """Return a suggestion, or None if the searcher is waiting for results or has finished."""

    def register_trial(self, name: str, params: Values) -> None:
        """Register a configuration that the searcher did not suggest."""

    def report_result(self, name: str, result: Values) -> None: ...

    def complete_trial(self, name: str, result: Values | None) -> None: ...


class StaticSampler:
    """The sampler for methods that ignore scores."""

    def __init__(
        self, sweep: Sweep, space: SearchSpace, starting_points: Sequence[Values], is_new: Callable[[Values], bool]
    ) -> None:
        self._space, self._is_new, self._starting_points = space, is_new, deque(starting_points)
        self._is_enumerable = space.size <= MAX_TRIALS and sweep.method != "list"
        self._grid = space.iterate_grid(sweep.seed) if self._is_enumerable else iter(())
        seed = derive_seed(sweep.seed, "random")
        self._random_samples = space.generate_samples(seed) if sweep.method == "random" else iter(())
        self._next: Values | None = None
        self.exhausted = False

    def has_remaining(self, existing_count: int) -> bool:
        if not self.exhausted and (self._next is None or not self._is_new(self._next)):
            # After a restart, the same samples are generated and skipped, so the sequence continues.
            candidates = chain(islice(self._random_samples, MAX_ATTEMPTS + existing_count), self._grid)
            self._next = next(filter(self._is_new, filter(None, map(self._complete_params, candidates))), None)
            self.exhausted = self._next is None and not any(map(self._is_new, self._starting_points))
        return not self.exhausted

    def propose_params(self, existing_count: int) -> Values | None:
        return self._pop_starting_point() or (self._next if self.has_remaining(existing_count) else None)

    def report_configuration(self, configuration: Configuration) -> None:
        """Report `configuration` after each of its epochs, and once it has ended."""

    def _pop_starting_point(self) -> Values | None:
        while self._starting_points and not self._is_new(self._starting_points[0]):
            self._starting_points.popleft()
        return self._starting_points.popleft() if self._starting_points else None

    def _complete_params(self, values: Values) -> Values | None:
        try:
            return self._space.complete_params(values)
        except InputError:  # Each value is valid alone, but the trainer rejects the combination.
            return None


class AdaptiveSampler(StaticSampler):
    """Samples from a Ray Tune searcher. Each suggestion gets a unique trial name, even if its parameters repeat."""

    def __init__(
        self,
        sweep: Sweep,
        space: SearchSpace,
        starting_points: Sequence[Values],
        is_new: Callable[[Values], bool],
        objective: Objective,
        existing_configurations: Sequence[Configuration],
        create_adapter: Callable[[list[Values]], SearcherAdapter],
    ) -> None:
        super().__init__(sweep, space, starting_points, is_new)
        self._objective, self._impute, self._rungs = objective, sweep.metric[0].impute, sweep.rungs
        self._strict = bool(sweep.early_terminate and sweep.early_terminate.strict)
        self._create_adapter = create_adapter
        self._configurations = {digest(item.params): item for item in existing_configurations}
        self._names: dict[str, list[str]] = defaultdict(list)
        """The searcher's trial names for each configuration, keyed by the digest of its parameters."""
        self._reported_epochs: dict[str, int] = {}
        """Maps each incomplete trial name to the last epoch that was reported to the searcher."""
        self._numbers = count(1)

    @cached_property
    def adapter(self) -> SearcherAdapter:
        """The searcher adapter, initialized with the stored results. It is created lazily, because it imports Ray."""
        existing_params = [configuration.params for configuration in self._configurations.values()]
        adapter = vars(self)["adapter"] = self._create_adapter([*existing_params, *self._starting_points])
        for configuration in self._configurations.values():
            self._register_trial(configuration.params)
            self.report_configuration(configuration)
        return adapter

    def get_trial_name(self, configuration: Configuration) -> str:
        return self._names[digest(configuration.params)][0]

    def has_remaining(self, existing_count: int) -> bool:
        return not self.exhausted and (not self._is_enumerable or super().has_remaining(existing_count))

    def propose_params(self, existing_count: int) -> Values | None:
        adapter = self.adapter
        if params := self._pop_starting_point():
            return self._register_trial(params)
        for _ in range(MAX_ATTEMPTS + existing_count):
            if (values := adapter.suggest(name := str(next(self._numbers)))) is None:
                return None
            params = self._complete_params(values)
            self._names[key := digest(params)].append(name)
            self._reported_epochs[name] = 0
            if params and self._is_new(params):
                return params
            if key in self._configurations:
                self.report_configuration(self._configurations[key])
            else:
                self._complete_trial(name, None)
            if self._is_enumerable and len(self._names[key]) > MAX_REPEATS:
                break
        if self._is_enumerable and self.has_remaining(existing_count) and self._next:
            return self._register_trial(self._next)
        self.exhausted = True
        return None

    def report_configuration(self, configuration: Configuration) -> None:
        self._configurations[key := digest(configuration.params)] = configuration
        if "adapter" not in vars(self):
            return
        epoch_count = configuration.epoch_count
        for name in [name for name in self._names[key] if name in self._reported_epochs]:
            for epoch in sorted({*self._rungs, epoch_count}):
                if self._reported_epochs[name] < epoch <= epoch_count:
                    self.adapter.report_result(name, self._build_result(configuration, epoch, self._strict))
            self._reported_epochs[name] = max(self._reported_epochs[name], epoch_count)
            if configuration.status not in OPEN_STATUSES:
                has_failed = configuration.status in (Status.FAILED, Status.DIVERGED)
                result = self._build_result(configuration, epoch_count, has_failed and self._impute == "latest")
                unusable = (has_failed and self._impute == "worst") or any(map(math.isnan, result.values()))
                self._complete_trial(name, None if unusable else result)

    def _build_result(self, configuration: Configuration, epoch: int, latest: bool) -> Values:
        nan_scores = {objective.metric: math.nan for objective in self._objective.all}
        scores = configuration.compute_scores(self._objective, epoch, latest)
        is_final = configuration.status == Status.COMPLETED and epoch == configuration.epoch_count
        is_feasible = (self._objective if is_final else self._objective.keep_size_constraints()).is_feasible(scores)
        progress = {"training_iteration": epoch, DURATION_KEY: configuration.compute_epoch_seconds(DURATION_KEY)}
        return nan_scores | (scores if is_feasible else {}) | progress

    def _register_trial(self, params: Values) -> Values:
        self._names[digest(params)].append(name := str(next(self._numbers)))
        self._reported_epochs[name] = 0
        self.adapter.register_trial(name, params)
        return params

    def _complete_trial(self, name: str, result: Values | None) -> None:
        del self._reported_epochs[name]
        self.adapter.complete_trial(name, result)
