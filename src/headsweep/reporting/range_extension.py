"""Finds the parameters whose best value is at a bound of the search range, and builds overrides that extend it."""

import json
import math
from collections.abc import Callable
from typing import Any

from headsweep.reporting.importance import is_number
from headsweep.storage.manifest import Manifest

BOUNDARY_FRACTION = 0.05  # The maximum distance from a bound, as a fraction of the range, of a boundary value.


def find_range_extensions(
    params: dict[str, Any], manifest: Manifest, is_valid: Callable[[str, Any], bool]
) -> dict[str, tuple[str, str]]:
    """Return {name: (boundary, override)} for each value of `params` that is at a boundary of its search range.

    `boundary` is "lower" or "upper", and `override` is the `--set` argument that extends the range.
    `is_valid` tests whether the trainer accepts a value. A boundary with no valid value beyond it is omitted.
    """
    extensions = {}
    for name, bounds in manifest.ranges.items():
        value, low, high = params[name], bounds["low"], bounds["high"]
        entry = manifest.sweep.parameters.get(name)
        if not (is_number(value) and low <= value <= high and low < high and isinstance(entry, dict)):
            continue
        is_log = bounds["log"] or (bounds["listed"] and 0 < 3 * low <= high)
        scale = math.log if is_log else float
        relative_position = (scale(value) - scale(low)) / (scale(high) - scale(low))
        if min(relative_position, 1 - relative_position) > (0 if bounds["listed"] else BOUNDARY_FRACTION) or value == 0:
            continue
        is_upper = relative_position > 0.5
        unrounded = _list_extension_candidates(low, high, is_upper, is_log, bounds["listed"])
        candidates = (round(x) if isinstance(value, int) else float(f"{x:.3g}") for x in unrounded)
        new_value: Any = next((x for x in candidates if not low <= x <= high and is_valid(name, x)), None)
        if new_value is None or "probabilities" in entry:
            continue
        key = "max" if is_upper else "min"
        if bounds["listed"]:
            key, new_value = "values", [*entry["values"], new_value]
        text = json.dumps(new_value, separators=(",", ":"))
        extensions[name] = "upper" if is_upper else "lower", f"parameters.{name}.{key}={text}"
    return extensions


def _list_extension_candidates(low: float, high: float, is_upper: bool, is_log: bool, is_listed: bool) -> list[float]:
    """Return candidate values outside the range, the farthest first."""
    if is_log:
        return [high * factor if is_upper else low / factor for factor in ([2] if is_listed else [10, 2])]
    steps = [(high - low) / divisor for divisor in (2, 5)]
    return [high + step if is_upper else max(low - step, 0) if low >= 0 else low - step for step in steps]
