"""Describes the settings of a sweep file whose meaning differs from W&B's."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from headsweep.config.schema import Sweep


def describe_wandb_differences(sweep: Sweep, has_wandb_keys: bool) -> Iterator[str]:
    pruning = sweep.early_terminate
    set_fields = pruning.model_fields_set if pruning and pruning.type == "hyperband" else set()
    if "type" in set_fields and "strict" not in set_fields and sweep.rungs and sweep.method != "bayes":
        yield "early_terminate.strict is false by default, so rungs compare best values. W&B's default is true."
    if has_wandb_keys and sweep.method == "bayes" and "impute" not in sweep.metric[0].model_fields_set:
        yield "metric.impute is `best` by default. W&B's default is `worst`."
    if sweep.method == "grid":
        yield from _describe_grid_limits(sweep.parameters, "parameters")


def _describe_grid_limits(parameters: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, entry in parameters.items():
        if isinstance(entry, dict) and isinstance(entry.get("parameters"), dict):
            yield from _describe_grid_limits(entry["parameters"], f"{prefix}.{name}")
        elif isinstance(entry, dict) and str(entry.get("distribution")).lower() == "q_uniform":
            step_count = (float(entry["max"]) - float(entry["min"])) / float(entry.get("q") or 1)
            if math.isclose(step_count, round(step_count)):
                yield f"{prefix}.{name} includes its max, {entry['max']}. A grid in W&B excludes it."
