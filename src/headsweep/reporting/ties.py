"""A significance test for configurations that are statistically tied with the winner."""

import math
from collections.abc import Sequence

SIGNIFICANCE_LEVEL = 0.05


def count_tied_rows(costs: Sequence[Sequence[float]]) -> int:
    """Count the rows of `costs` that precede the first row that is significantly worse than row 0.

    `costs` has the shape (configurations, seeds), and is sorted by ascending mean cost.
    Rows are paired by seed, and the error variance comes from a two-way ANOVA of all rows up to the tested row.
    The significance level is Bonferroni-corrected over all ordered pairs, since any row could rank first or be tested.
    """
    from scipy.special import stdtr

    seed_count, pair_count = len(costs[0]), len(costs) * (len(costs) - 1)
    means = [sum(row) / seed_count for row in costs]
    residual_sums, sum_of_squares = [0.0] * seed_count, 0.0
    for rank, row in enumerate(costs):
        # Subtracting the winner's residual avoids a loss of precision from a seed effect that all rows share.
        residuals = [cost - means[rank] - (best - means[0]) for cost, best in zip(row, costs[0], strict=True)]
        residual_sums = [total + residual for total, residual in zip(residual_sums, residuals, strict=True)]
        sum_of_squares += sum(residual**2 for residual in residuals)
        if (difference := means[rank] - means[0]) > 0:
            degrees_of_freedom = rank * (seed_count - 1)
            variance = (sum_of_squares - sum(total**2 for total in residual_sums) / (rank + 1)) / degrees_of_freedom
            if variance <= 0:
                return rank
            t_statistic = -difference / math.sqrt(2 * variance / seed_count)
            if stdtr(degrees_of_freedom, t_statistic) < SIGNIFICANCE_LEVEL / pair_count:
                return rank
    return len(costs)
