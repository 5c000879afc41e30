"""Measures whether the surrogate model or the observed score has better predicted the scores at the next rung."""

from collections import defaultdict, deque

PRIOR_ACCURACY, PRIOR_PAIR_COUNT = 0.8, 20  # The model starts as if it had been right in this share of these pairs.
MAX_COMPARED_TRIALS = 12  # A new result is compared with this many of the latest results from the same rung.
MIN_TRUST = 0.15  # The model always selects some trials, so that it can find those that start slowly.


class PromotionTrust:
    def __init__(self) -> None:
        self._predictions: dict[int, tuple[int, float, float]] = {}
        """For each paused trial's number: its rung, its predicted final cost and its observed cost."""
        self._results: dict[int, deque[tuple[float, float, float]]] = defaultdict(deque)
        """For each rung, the predicted, observed and later cost of the latest promoted trials."""
        self._correct_count, self._pair_count = PRIOR_ACCURACY * PRIOR_PAIR_COUNT, PRIOR_PAIR_COUNT

    @property
    def value(self) -> float:
        """The fraction of promotions that the model selects. It is 1/2 if both are right equally often."""
        accuracy = self._correct_count / self._pair_count
        return max(MIN_TRUST, accuracy**2 / (accuracy**2 + (1 - accuracy) ** 2))

    def record_prediction(self, number: int, rung: int, predicted_cost: float, observed_cost: float) -> None:
        self._predictions[number] = rung, predicted_cost, observed_cost

    def record_result(self, number: int, cost: float) -> None:
        """Score the pairs with trial `number` that the model and the observed costs put in opposite orders."""
        if number not in self._predictions:
            return
        rung, predicted, observed = self._predictions.pop(number)
        for other_predicted, other_observed, other_cost in (results := self._results[rung]):
            is_disputed = observed != other_observed and (predicted < other_predicted) != (observed < other_observed)
            if is_disputed and cost != other_cost:
                self._pair_count += 1
                self._correct_count += (predicted < other_predicted) == (cost < other_cost)
        results.append((predicted, observed, cost))
        if len(results) > MAX_COMPARED_TRIALS:
            results.popleft()
