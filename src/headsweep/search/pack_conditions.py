"""What the search knows about the time and the worker group for which it selects a pack."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class PackConditions:
    remaining_seconds: float = math.inf
    """The time until `time_budget` ends."""
    shared_parameters: frozenset[str] = frozenset()
    """The parameters that must be equal for trials to share a pass over the data. Empty if sharing saves no time."""
    uses_stacks: bool = False
    """Whether trials of equal structure take one batched step."""
    is_input_bound: bool = False
    """Whether a pass over the data takes about as long for one trial as for a full pack."""

    @property
    def has_deadline(self) -> bool:
        return self.remaining_seconds < math.inf


UNCONSTRAINED = PackConditions()
