"""Compares cost matrices, which have one column per objective. With one column, this is ordinary ranking."""

import numpy as np

MAX_FRONT_SIZE = 64  # The maximum number of rows kept from a Pareto front.
# The weight of a row's mean cost, which breaks ties between rows with an equal gap to the Pareto front.
TIE_BREAK_WEIGHT = 0.2


def compute_pareto_front(costs: np.ndarray) -> np.ndarray:
    """Return the distinct non-dominated rows of `costs`."""
    remaining, front = costs[np.argsort(costs.sum(1), kind="stable")], []
    while len(remaining):
        front.append(remaining[0])
        remaining = remaining[(remaining < remaining[0]).any(1)]
    return np.array(front[:: -(-len(front) // MAX_FRONT_SIZE)]) if front else costs


def compute_front_gaps(costs: np.ndarray, front: np.ndarray) -> np.ndarray:
    """Return the improvement that each row of `costs` needs in every column to reach `front`. Lower is better."""
    if not len(front):
        return costs.mean(1)
    differences = [column[:, None] - front_column for column, front_column in zip(costs.T, front.T, strict=True)]
    return np.minimum.reduce(differences).max(1) + TIE_BREAK_WEIGHT * costs.mean(1)
