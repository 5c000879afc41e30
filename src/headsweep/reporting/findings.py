"""Formats a sweep's results as sentences for the report, the model card and the terminal."""

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from headsweep.core.records import OPEN_STATUSES, Objective
from headsweep.reporting import leaderboard
from headsweep.reporting.importance import ParameterImportance
from headsweep.reporting.leaderboard import Row, format_value
from headsweep.reporting.range_extension import find_range_extensions
from headsweep.storage.manifest import Manifest

if TYPE_CHECKING:
    from headsweep.trainer.base import Trainer


def build_findings(
    rows: list[Row], manifest: Manifest, trainer_class: "type[Trainer]", effects: dict[str, ParameterImportance] | None
) -> list[str]:
    winner, identity = rows[0], manifest.identity
    objective, replicate_text = manifest.objective, identity.describe_replicates()
    score = f"{objective.metric} {format_value(winner['metrics'][objective.metric])}"
    qualifier = f"as the mean of {replicate_text}" if replicate_text else f"at epoch {winner['best_epoch']}"
    sentences = [f"The winner, {winner['trial']}, reached {score} {qualifier}."]
    if winner["status"] in OPEN_STATUSES:
        epoch_count = winner["epochs"]
        sentences.append(f"It is unfinished: it has trained {epoch_count} epoch(s), so its score and rank may change.")
    if objective.constraints:
        counts = f"{sum(map(leaderboard.is_eligible_row, rows))} of {len(rows)}"
        sentences.append(
            f"It is the best of the {counts} configurations that satisfy {objective.describe_constraints()}."
        )
    sentences += _describe_baselines(winner, objective, trainer_class)
    sentences += _describe_noise(rows, objective, replicate_text)
    sentences += [_describe_test_scores(winner["test"], trainer_class)] if "test" in winner else []
    if leaderboard.find_varied_parameters(rows):
        sentences.append(_describe_importance(effects, objective.metric))
        sentences += _describe_range_extensions(rows, manifest, trainer_class, effects)
    return sentences


def describe_margin(objective: Objective, value: float, other: float, other_name: str) -> str:
    difference = objective.to_cost(other) - objective.to_cost(value)
    other_text = f"{other_name} ({format_value(other)})"
    if not difference:
        return f"It ties with {other_text}."
    return f"It {'beats' if difference > 0 else 'loses to'} {other_text} by {abs(difference):.2g}."


def _describe_baselines(winner: Row, objective: Objective, trainer_class: "type[Trainer]") -> list[str]:
    declared = trainer_class.metrics[objective.metric].baselines if objective.metric in trainer_class.metrics else {}
    value, sentences = winner["metrics"][objective.metric], []
    for suffix, baseline_name in declared.items():
        if (other := winner["metrics"].get(f"{objective.metric}_{suffix}")) is not None:
            sentences.append(describe_margin(objective, value, other, baseline_name))
    return sentences


def _describe_noise(rows: list[Row], objective: Objective, replicate_text: str) -> list[str]:
    if len(rows) < 2 or not leaderboard.is_eligible_row(rows[1]):
        return []
    difference = abs(rows[1]["metrics"][objective.metric] - rows[0]["metrics"][objective.metric])
    margin = f"Its margin over rank 2 is {difference:.2g}" if difference else "Rank 2 has the same score"
    if not replicate_text:
        return [f"{margin}. With one seed the ranking may be noise; set `seeds: 3` to test its significance."]
    deviation, tied_count = rows[0]["metrics"][f"{objective.metric}_std"], sum(row["tied"] for row in rows) - 1
    conclusion = f"{tied_count} other(s) are statistically tied with it" if tied_count else "the margin is significant"
    return [f"{margin}, and its {replicate_text} have a standard deviation of {deviation:.2g}: {conclusion}."]


def _describe_test_scores(scores: Mapping[str, Any], trainer_class: "type[Trainer]") -> str:
    declared_names = map(leaderboard.to_test_metric_name, trainer_class.metrics)
    reported_scores = {name: scores[name] for name in declared_names if name in scores} or dict(scores)
    return f"On the test split, which was not used for selection: {leaderboard.format_scores(reported_scores)}."


def _describe_importance(effects: dict[str, ParameterImportance] | None, metric: str) -> str:
    if effects is None:
        return "There are too few trials to estimate parameter importance."
    significant = [f"{name} ({x.variance_fraction:.0%})" for name, x in effects.items() if x.is_significant]
    if not significant:
        return f"No parameter has a significant effect on {metric}."
    insignificant = [name for name, effect in effects.items() if not effect.is_significant]
    suffix = f" Not significant: {', '.join(insignificant)}." if insignificant else ""
    return f"Significant parameters, by fraction of the variance in {metric}: {', '.join(significant)}.{suffix}"


def _describe_range_extensions(
    rows: list[Row], manifest: Manifest, trainer_class: "type[Trainer]", effects: dict[str, ParameterImportance] | None
) -> list[str]:
    params = rows[0]["params"]

    def is_valid_value(name: str, value: Any) -> bool:
        try:
            return bool(trainer_class.Params(**params | {name: value}))
        except ValueError:
            return False

    extensions = find_range_extensions(params, manifest, is_valid_value)
    if effects is not None:
        extensions = {name: x for name, x in extensions.items() if name in effects and effects[name].is_significant}
    if not extensions:
        return []
    overrides = [override for _, override in extensions.values()]
    if (run_cap := manifest.sweep.run_cap) and len(rows) * 3 // 2 > run_cap:
        overrides.append(f"run_cap={len(rows) * 3 // 2}")
    boundaries = [f"{name} lies at the {boundary} end of its range" for name, (boundary, _) in extensions.items()]
    options = shlex.join(argument for override in overrides for argument in ("--set", override))
    return [f"The best {' and '.join(boundaries)}. To extend the search, rerun with `{options}`."]
