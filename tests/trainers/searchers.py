"""Custom Ray Tune searchers."""

import random

from ray.tune.search import Searcher


class HillClimbingSearcher(Searcher):
    """A searcher that samples near the best observed point and accepts results only for its own suggestions."""

    def __init__(self, step=1.0, seed=None, limit=None):
        super().__init__()
        self.step, self.random, self.limit = step, random.Random(seed), limit
        self.suggestions, self.best = {}, (float("inf"), 9.0)

    def set_search_properties(self, metric, mode, config, **spec):
        self._metric, self.domain = metric, config["x"]
        return True

    def suggest(self, trial_id):
        if len(self.suggestions) == self.limit:
            return Searcher.FINISHED
        self.suggestions[trial_id] = min(
            max(self.random.gauss(self.best[1], self.step), self.domain.lower), self.domain.upper
        )
        return {"x": self.suggestions[trial_id]}

    def on_trial_complete(self, trial_id, result=None, error=False):
        if result:
            self.best = min(self.best, (result[self.metric], self.suggestions[trial_id]))


class SpaceRejectingSearcher(HillClimbingSearcher):
    def set_search_properties(self, metric, mode, config, **spec):
        return False
