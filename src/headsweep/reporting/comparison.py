"""A single report on several sweeps whose scores are comparable."""

from typing import Any

from headsweep.core.errors import InputError, prefix_errors
from headsweep.core.records import Configuration
from headsweep.reporting.dev_rows import have_same_rows, sample_dev_rows
from headsweep.reporting.findings import describe_margin
from headsweep.reporting.leaderboard import Row, build_leaderboard, format_value, is_eligible_row
from headsweep.reporting.pages import ReportData, render_report
from headsweep.reporting.winner import Winner
from headsweep.storage.manifest import Manifest
from headsweep.storage.sweep_store import SweepFolder

SWEEP_COLUMN = "sweep"  # The name of the column that identifies each row's sweep.


def write_comparison(directories: list[SweepFolder]) -> str:
    """Write the comparison into the first of the sweep `directories`, and return its path."""
    locations = [directory.location for directory in directories]
    if len(set(locations)) < len(locations):
        raise InputError(f"The sweeps to compare contain a duplicate: {', '.join(locations)}.")
    names = [directory.name for directory in directories]
    names = names if len(set(names)) == len(names) else locations
    configurations = [directory.read_configurations() for directory in directories]
    leaderboards = list(map(build_leaderboard, directories, configurations))
    winners = list(map(Winner, directories, leaderboards))
    # This objective has no constraints, because each row's `feasible` flag comes from its own sweep.
    objective = directories[0].require_manifest().identity.objective
    definitions = list(map(_get_score_definition, directories, winners))
    reference = definitions[0]
    for name, other in zip(names, definitions, strict=True):
        if key := next((key for key in reference | other if reference.get(key) != other.get(key)), None):
            values = f"{format_value(reference.get(key))[:80]} and {format_value(other.get(key))[:80]}"
            raise InputError(f"{names[0]} and {name} are not comparable: they differ in {key} ({values}).")
    for name, winner in zip(names[1:], winners[1:], strict=True):
        _require_same_dev_rows(f"{names[0]} and {name}", winners[0], winner, bool(reference["the dev groups"]))

    keys = dict.fromkeys(key for rows in leaderboards for key in rows[0]["params"])
    pairs: list[tuple[Row, Configuration]] = []
    for name, rows, sweep_configurations in zip(names, leaderboards, configurations, strict=True):
        by_id = {configuration.id: configuration for configuration in sweep_configurations}
        pairs += [(_label_row(row, name, keys), by_id[row["trial"]]) for row in rows]
    pairs.sort(key=lambda pair: (not is_eligible_row(pair[0]), objective.compute_costs(pair[0]["metrics"])))
    best_rows = [next(row for row, _ in pairs if row["params"][SWEEP_COLUMN] == name) for name in names]
    first, *others = sorted(best_rows, key=lambda row: objective.compute_costs(row["metrics"]))
    best = first["metrics"][objective.metric]
    score = f"{objective.metric} {format_value(best)}"
    sentences = [f"{first['params'][SWEEP_COLUMN]} has the winner, {first['trial']}, with {score}."]
    for row in others:
        other_name = f"the best of {row['params'][SWEEP_COLUMN]}"
        sentences.append(describe_margin(objective, best, row["metrics"][objective.metric], other_name))
    if len({winner.manifest.identity.trainer_version for winner in winners}) > 1:
        sentences.append("The trainer versions differ. The comparison assumes that the metric's code is unchanged.")
    identity = winners[0].manifest.identity.model_copy(update={"objectives": []})
    report_data = ReportData(
        " and ".join(names),
        Manifest(identity=identity),
        [row for row, _ in pairs],
        [configuration for _, configuration in pairs],
        sentences,
        f"{first['dir']}/best.pt",
    )
    name = f"report-with-{'-'.join(directory.name for directory in directories[1:])[:100]}.html"
    directories[0].files.write(name, render_report(report_data).encode())
    return f"{locations[0]}/{name}"


def _require_same_dev_rows(names: str, first: Winner, second: Winner, has_dev_groups: bool) -> None:
    """Raise InputError if the dev rows of `first` and `second` differ.

    The rows are loaded and compared unless both sweeps have the same trainer version and also the same dev groups
    or data settings. `has_dev_groups` is true if the sweeps have equal, non-empty dev groups.
    """
    first_identity, second_identity = first.manifest.identity, second.manifest.identity
    has_same_code = first_identity.trainer_version == second_identity.trainer_version
    if has_same_code and (has_dev_groups or first_identity.data == second_identity.data):
        return
    with prefix_errors(f"Cannot load the dev rows of {names} for comparison"):
        samples = [sample_dev_rows(winner.open_data(fold=0)[1].dev) for winner in (first, second)]
    if not have_same_rows(*samples):
        raise InputError(f"{names} are not comparable: they differ in the dev rows.")


def _get_score_definition(sweep_directory: SweepFolder, winner: Winner) -> dict[str, Any]:
    """Return all settings that define a score."""
    identity, trainer_class = winner.manifest.identity, winner.load_trainer_class()
    defaults = {name: field.default for name, field in trainer_class.Data.model_fields.items() if field.default is None}
    data = {name: x for name, x in (defaults | identity.data).items() if name not in trainer_class.Data.inputs_only}
    depends_on = trainer_class.metrics[identity.metric].depends_on if identity.metric in trainer_class.metrics else ()
    config = sweep_directory.get_trial_directory(winner.row["trial"]).read_json("config.json") or {}
    return {
        "the trainer": identity.trainer,
        "the metric": identity.metric,
        "the data's content": identity.fingerprint,
        **{f"data.{name}": value for name, value in data.items()},
        "the number of train and dev examples": identity.examples,
        "the dev groups": config.get("dev_groups"),
        **{f"{name}, which changes the metric's meaning": winner.row["params"].get(name) for name in depends_on},
    }


def _label_row(row: Row, name: str, keys: dict[str, None]) -> Row:
    """Add the sweep's `name` to `row`, and drop the tie and Pareto flags, which apply within one sweep."""
    fields = {key: value for key, value in row.items() if key not in ("tied", "pareto", "code", "test")}
    params = {key: row["params"].get(key) for key in keys if key != SWEEP_COLUMN}
    return fields | {"params": {SWEEP_COLUMN: name} | params}
