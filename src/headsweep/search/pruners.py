"""Successive halving schedulers, which either prune at a rung or pause there and rank with the surrogate model."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from headsweep.config.schema import EarlyTerminate
from headsweep.core.records import Configuration, Objective, Status, is_pareto_dominant
from headsweep.search.pack_conditions import PackConditions
from headsweep.search.samplers import AdaptiveSampler

MIN_RETAINED = 12  # Each rung retains max(MIN_RETAINED, 2 * pack size) paused configurations.
MAX_COMPARED_PROMOTIONS = 200
MIN_PROMOTION_FRACTION = 0.25  # A rung promotes only when its remaining quota is at least this fraction of a pack.
# From this configuration count on, the best regions are known, and more trials are trained to their last epoch.
MATURE_CONFIGURATION_COUNT = 100
# Finalists are trained once the remaining time is below this multiple of the duration of the best one's whole training.
FINAL_PHASE_FACTOR = 1.7
DURATION_MARGIN, EPOCH_OVERHEAD_SECONDS = 1.1, 0.02  # These allow for noise, and for checkpoints and messages.


class Scheduler:
    """The default scheduler, which trains every configuration to its last epoch."""

    def record_epoch(self, configuration: Configuration) -> None:
        """Record `configuration` after each of its epochs. Stored histories are also replayed through this method."""

    def decide_status(self, configuration: Configuration) -> Status:
        return Status.UNFINISHED


class PruningScheduler(Scheduler):
    """Asynchronous successive halving (ASHA)."""

    def __init__(self, settings: EarlyTerminate, objective: Objective, epochs_key: str) -> None:
        self._epochs_key = epochs_key
        self._settings, self._rungs, self._objective = settings, settings.compute_rungs(), objective
        self._costs: dict[tuple[int, int], list[tuple[float, ...]]] = defaultdict(list)
        self._recorded_costs: dict[tuple[str, int], tuple[float, ...]] = {}

    def record_epoch(self, configuration: Configuration) -> None:
        epoch_count = configuration.epoch_count
        for rung in self._rungs:
            if rung <= epoch_count and (configuration.id, rung) not in self._recorded_costs:
                scores = configuration.compute_scores(self._objective, rung, self._settings.strict)
                costs = self._recorded_costs[configuration.id, rung] = self._objective.compute_costs(scores)
                insort(self._get_peer_costs(configuration, rung), costs)

    def decide_status(self, configuration: Configuration) -> Status:
        """Return PRUNED if too many configurations at the same rung dominate `configuration`, or else UNFINISHED.

        The limit is the fraction 1 / eta**objective_count. A configuration with equal costs does not dominate.
        """
        if (costs := self._recorded_costs.get((configuration.id, configuration.epoch_count))) is None:
            return Status.UNFINISHED
        peers = self._get_peer_costs(configuration, configuration.epoch_count)
        better_count = bisect_left(peers, costs)
        if len(costs) > 1:
            better_count = sum(is_pareto_dominant(other, costs) for other in peers[:better_count])
        return Status.UNFINISHED if better_count < len(peers) / self._settings.eta ** len(costs) else Status.PRUNED

    def _get_peer_costs(self, configuration: Configuration, rung: int) -> list[tuple[float, ...]]:
        """Return the sorted costs at `rung` of the configurations whose `epochs` has the same bit length.

        Only similar epoch counts are compared, because a short trial decays its learning rate sooner and so has better
        early scores.
        """
        return self._costs[rung, configuration.params[self._epochs_key].bit_length()]


class PausingScheduler(Scheduler):
    """Pauses every configuration at each rung, and promotes the best 1/eta of those that have reached it."""

    def __init__(
        self, settings: EarlyTerminate, sampler: AdaptiveSampler, objective: Objective, epochs_key: str
    ) -> None:
        self._objective, self._epochs_key = objective, epochs_key
        self._best: dict[int, tuple[float, Configuration]] = {}
        """For each rung, the lowest cost and its configuration."""
        self._eta, self._rungs, self._sampler = settings.eta, settings.compute_rungs(), sampler
        self._reached: dict[int, set[Configuration]] = defaultdict(set)
        self._promoted: dict[int, dict[Configuration, None]] = defaultdict(dict)
        self._paused: dict[int, dict[Configuration, None]] = defaultdict(dict)

    @property
    def paused_count(self) -> int:
        return sum(map(len, self._paused.values()))

    def record_epoch(self, configuration: Configuration) -> None:
        epoch_count = configuration.epoch_count
        for rung in self._rungs:
            if rung <= epoch_count and rung < configuration.params[self._epochs_key]:
                if configuration not in self._reached[rung]:
                    cost = self._objective.compute_costs(configuration.compute_scores(self._objective, rung))[0]
                    if rung not in self._best or cost < self._best[rung][0]:
                        self._best[rung] = cost, configuration
                self._reached[rung].add(configuration)
                if rung < epoch_count:
                    self._promoted[rung][configuration] = None

    def decide_status(self, configuration: Configuration) -> Status:
        rung = configuration.epoch_count
        if rung not in self._rungs or configuration in self._promoted[rung]:
            return Status.UNFINISHED
        self._paused[rung][configuration] = None
        return Status.PAUSED

    def select_promotions(self, size: int) -> list[Configuration]:
        """Promote up to `size` configurations from the highest rung with a quota of `size` * MIN_PROMOTION_FRACTION."""
        is_mature = bool(self._rungs) and len(self._reached[self._rungs[0]]) >= MATURE_CONFIGURATION_COUNT
        for rung in sorted((rung for rung, paused in self._paused.items() if paused), reverse=True):
            best, reduction = self._best[rung][1], self._eta
            if is_mature and best in self._paused[rung]:
                return self._promote_configurations(rung, [best])
            if is_mature:  # A last rung close to the last epoch saves little time, so it promotes more.
                reduction = min(reduction, best.params[self._epochs_key] / rung)
            quota = int(len(self._reached[rung]) / reduction) - len(self._promoted[rung])
            if quota >= max(1, int(size * MIN_PROMOTION_FRACTION)):
                return self._promote_configurations(rung, self._select_paused_configurations(rung, min(quota, size)))
        return []

    def promote_finalists(self, size: int, conditions: PackConditions) -> list[Configuration]:
        """Near the end of the time budget, promote the best configuration of any rung that can still finish.

        If more trials do not slow a pass, up to `size` - 1 others from its rung join it.
        """

        def estimate_seconds(configuration: Configuration, first_epoch: int) -> float:
            seconds = configuration.compute_epoch_seconds("seconds" if conditions.is_input_bound else "trial_seconds")
            epoch_count = configuration.params[self._epochs_key] - first_epoch
            return epoch_count * (DURATION_MARGIN * seconds + EPOCH_OVERHEAD_SECONDS)

        if not (conditions.has_deadline and (paused := list(chain(*self._paused.values())))):
            return []
        feasible = [item for item in paused if estimate_seconds(item, item.epoch_count) < conditions.remaining_seconds]
        finalist = self._select_finalist(feasible or paused)
        if conditions.remaining_seconds >= FINAL_PHASE_FACTOR * estimate_seconds(finalist, 0):
            return []
        finalists = self._promote_configurations(rung := finalist.epoch_count, [finalist])
        others = self._select_paused_configurations(rung, size - 1) if conditions.is_input_bound else []
        others = [item for item in others if _shares_pass(item, finalist, conditions)]
        return finalists + self._promote_configurations(rung, others)

    def close_lowest_rung(
        self, size: int, running: Iterable[Configuration], incumbent: Configuration | None
    ) -> tuple[list[Configuration], list[Configuration]]:
        """Promote up to `size` configurations from the lowest rung, or prune the rung if none qualifies.

        Call this method when no new configuration remains. Return (promoted, pruned), of which at least one is empty.
        """
        rung = min((rung for rung, paused in self._paused.items() if paused), default=None)
        if rung is None or any(configuration.epoch_count < rung for configuration in running):
            return [], []
        quota = math.ceil(len(self._reached[rung]) / self._eta) - len(self._promoted[rung])
        candidates = [*self._paused[rung], *list(self._promoted[rung])[-MAX_COMPARED_PROMOTIONS:]]
        preferred = [incumbent, self._select_finalist(candidates)]
        preferred_paused = [item for item in preferred if item and item in self._paused[rung]]
        if selected := list(dict.fromkeys([*preferred_paused, *self._select_paused_configurations(rung, quota)])):
            return self._promote_configurations(rung, selected[:size]), []
        return [], list(self._paused.pop(rung))

    def evict_excess_configurations(self, size: int, incumbent: Configuration | None) -> list[Configuration]:
        """Remove and return paused configurations that rank too low to be promoted. Pruning them bounds disk usage."""
        pruned, capacity = [], max(MIN_RETAINED, 2 * size)
        for rung, paused in self._paused.items():
            if len(paused) > capacity:
                retained = {incumbent, *self._select_paused_configurations(rung, capacity)}
                pruned += [configuration for configuration in paused if configuration not in retained]
                self._paused[rung] = {configuration: None for configuration in paused if configuration in retained}
        return pruned

    def _select_finalist(self, candidates: list[Configuration]) -> Configuration:
        by_name = {self._sampler.get_trial_name(configuration): configuration for configuration in candidates}
        return by_name[self._sampler.adapter.searcher.select_finalist(list(by_name))]

    def _select_paused_configurations(self, rung: int, count: int) -> list[Configuration]:
        candidates, promoted = self._paused[rung], list(self._promoted[rung])[-MAX_COMPARED_PROMOTIONS:]
        searcher, get_name = self._sampler.adapter.searcher, self._sampler.get_trial_name
        by_name = {get_name(configuration): configuration for configuration in candidates}
        best_names = searcher.select_best_trials(list(by_name), count, list(map(get_name, promoted)))
        return [by_name[name] for name in best_names]

    def _promote_configurations(self, rung: int, selected: list[Configuration]) -> list[Configuration]:
        for configuration in selected:
            self._promoted[rung][configuration] = self._paused[rung].pop(configuration)
        return selected


def _shares_pass(left: Configuration, right: Configuration, conditions: PackConditions) -> bool:
    return all(left.params.get(name) == right.params.get(name) for name in conditions.shared_parameters)
