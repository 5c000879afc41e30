"""Validates the trainer, the search space, the metric and the data before Ray starts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from operator import methodcaller
from typing import Any

from headsweep.config.distributions import Choice, Dimension
from headsweep.config.schema import MAX_TRIALS, MetricSettings, Sweep
from headsweep.config.space import SearchSpace, Values, get_field_keys
from headsweep.config.sweep_file import SweepFile
from headsweep.config.validation import validate
from headsweep.config.wandb_differences import describe_wandb_differences
from headsweep.core.errors import InputError, prefix_errors, suggest
from headsweep.core.hashing import digest
from headsweep.core.records import SIZE_METRICS, Configuration, Constraint, Objective
from headsweep.core.secret_scan import find_secret_key
from headsweep.core.serialization import to_builtin
from headsweep.core.user_code import trainer_code
from headsweep.data import loading
from headsweep.data.splits import compute_data_fingerprint, estimate_dataset_bytes, require_distinct_folds, sample_split
from headsweep.devices.hardware import Hardware, detect_local_hardware, resolve_precision
from headsweep.devices.process_group import ProcessGroup
from headsweep.feature_cache.population import use_cache_context
from headsweep.runtime.frozen_stage import build_feature_cache_context
from headsweep.source import trainer_source
from headsweep.source.file_tracking import LocalFileTracker
from headsweep.source.trainer_source import TrainerSource
from headsweep.state.clone import get_methods
from headsweep.state.placement import allow_gpu
from headsweep.state.rng import preserve_global_rng_state
from headsweep.storage.manifest import SweepIdentity
from headsweep.storage.sweep_store import SweepFolder
from headsweep.trainer.base import Metric, Split, Trainer
from headsweep.training.context import WorkerContext
from headsweep.training.protocol import DryRunInputs, RunContext

MAX_SAMPLE_ATTEMPTS = 200  # After this many invalid samples, the space is enumerated in order.
MAX_PROBED_CHOICES = 50  # At most this many listed values per parameter are validated against the data.
PROBE_SAMPLE_COUNT = 5  # The number of random candidate configurations for the dry run.
MAX_PROBE_CONFIGURATIONS = 40  # The maximum number of configurations that the dry run trains.
MAX_COMPARED_VALUES = 4  # The maximum number of values per parameter that the dry run compares.


@dataclass(frozen=True)
class SweepDefinition:
    """A sweep file checked against its trainer, without the data."""

    source: TrainerSource
    trainer_class: type[Trainer]
    space: SearchSpace
    objective: Objective
    initial_configurations: list[Values]
    """The `start_with` entries, then one configuration from the space unless the method is `list`."""
    notes: list[str]
    """Warnings about settings that may not have the intended effect."""


@dataclass(frozen=True)
class Plan:
    file: SweepFile
    definition: SweepDefinition
    trainer: Trainer
    split: Split
    sample: list[Any]
    data_bytes: int
    excluded_files: list[str]
    dry_run_inputs: DryRunInputs
    identity: SweepIdentity

    @property
    def sweep(self) -> Sweep:
        return self.file.sweep

    @property
    def sweep_directory(self) -> SweepFolder:
        return SweepFolder(f"{self.sweep.storage}/{self.sweep.name}")

    def load_configurations(self) -> list[Configuration]:
        return self.sweep_directory.read_configurations(self.definition.space.get_defaults())

    def create_run_context(self, token: str) -> RunContext:
        return RunContext(
            source=self.definition.source,
            data=self.sweep.data,
            fingerprint=self.identity.fingerprint,
            excluded_files=self.excluded_files,
            sample=self.sample,
            objective=self.definition.objective,
            seed=self.sweep.seed,
            precision=self.sweep.precision,
            dry_run_inputs=self.dry_run_inputs,
            location=self.sweep_directory.location,
            token=token,
            stall_timeout=self.sweep.stall_timeout,
        )

    def create_local_context(self, threads: int | None = None) -> WorkerContext:
        """Create a worker context in this process. Its ProcessGroup has the configured size, but no backend."""
        with allow_gpu(self.sweep.resources.gpus_per_worker != 0):
            hardware = detect_local_hardware()
        hardware, ranks = (
            replace(hardware, threads=threads or hardware.threads),
            ProcessGroup(0, self.sweep.resources.workers),
        )
        return WorkerContext.open(self.trainer, self.split, hardware, ranks, self.sweep.seed, self.definition.objective)

    def resolve_precision(self, hardware: Hardware) -> str:
        """Return the precision for `hardware`, unless existing scores have already determined it."""
        requested: str = self.sweep.precision
        manifest = self.sweep_directory.read_manifest() if requested == "auto" else None
        if manifest and any(trial.history for trial in self.sweep_directory.read_trials()):
            requested = manifest.identity.precision
        return resolve_precision(requested, self.trainer.suits_bf16, hardware.native_bf16)


def check_sweep_definition(file: SweepFile) -> SweepDefinition:
    sweep = file.sweep
    with prefix_errors(file.label):
        source = file.source or trainer_source.find_trainer_source(sweep.trainer)
        local_files = _create_file_tracker(sweep, source)
        with local_files.track_file_access():
            trainer_class = loading.load_class(source)
        source = replace(source, extras=local_files.collect_new_files())
        validate(trainer_class.Data, sweep.data, "data")
        if misplaced := sorted(set(sweep.parameters) & set(trainer_class.Data.model_fields)):
            raise InputError(f"parameters.{misplaced[0]}: the key defines the data. Set it under `data`.")
        space = SearchSpace(sweep.parameters, trainer_class.Params, sweep.method == "grid")
        if sweep.method == "grid":
            space.check_grid()
        initial = [space.build_starting_point(index, values) for index, values in enumerate(sweep.start_with)]
        if sweep.method != "list":
            # If no sample is valid, `complete_params` raises the trainer's validation error.
            valid_sample = next(_generate_valid_samples(space, sweep.seed), {})
            initial.append(valid_sample or space.complete_params(space.sample_at_quantiles([])))
        elif space.swept or not initial:
            raise InputError("method: `list` requires `start_with`, and only fixed values in `parameters`.")
        objective, notes = _build_objective(sweep, trainer_class), _collect_warnings(file, space, initial)
        definition = SweepDefinition(source, trainer_class, space, objective, initial, notes)
        check_metric_dependencies(
            definition, find_varied_names(initial) | set(map(space.get_root_parameter, space.swept)), "is swept"
        )
    return definition


def create_plan(file: SweepFile) -> Plan:
    definition = check_sweep_definition(file)
    file = _apply_inherited_settings(file, definition.trainer_class)
    local_files = _create_file_tracker(file.sweep, definition.source)
    with (
        prefix_errors(file.label),
        preserve_global_rng_state(),
        allow_gpu(file.sweep.resources.gpus_per_worker != 0),
        local_files.track_file_access(),
        use_cache_context(build_feature_cache_context(file.sweep, definition.source)),
    ):
        trainer, split = loading.open_data(definition.trainer_class, file.sweep.data)
        sample = sample_split(trainer, split)
        file, definition = _apply_resolved_settings(file, definition, trainer)
        if trainer.data.folds:
            require_distinct_folds(split, sample, *loading.open_data(definition.trainer_class, file.sweep.data, fold=1))
        data_bytes = estimate_dataset_bytes(split.train) + estimate_dataset_bytes(split.dev)
        dry_run_inputs = _build_dry_run_inputs(file.sweep, definition, trainer)
        excluded_files = _list_excluded_files(file, definition.source, trainer.data.path)
        _reject_secrets("data", file.sweep.data, trainer.data.model_dump(mode="json"))
        _reject_secrets("parameters", *dry_run_inputs.configurations)
        identity = SweepIdentity(
            trainer=definition.source.name,
            trainer_version=definition.source.hash if definition.source.files else trainer.version,
            data=trainer.data.model_dump(mode="json", exclude={"path"}),
            fingerprint=compute_data_fingerprint(trainer, split, excluded_files),
            examples=sample[:2],
            metric=definition.objective.metric,
            goal=definition.objective.goal,
            seed=file.sweep.seed,
            seeds=file.sweep.seeds,
            precision=file.sweep.precision,
            folds=trainer.data.folds or 1,
            objectives=[[other.metric, other.goal] for other in definition.objective.others],
        )
    source = replace(definition.source, extras=definition.source.extras | local_files.collect_new_files())
    definition = replace(definition, source=source)
    return Plan(file, definition, trainer, split, sample, data_bytes, excluded_files, dry_run_inputs, identity)


def _reject_secrets(section: str, *settings: Values) -> None:
    for key in filter(None, map(find_secret_key, settings)):
        raise InputError(
            f"{section}.{key}: the value matches the pattern of a credential, and settings are stored in checkpoints "
            "and in MLflow. Read it from an environment variable inside one of the trainer's methods."
        )


def _apply_resolved_settings(
    file: SweepFile, definition: SweepDefinition, trainer: Trainer
) -> tuple[SweepFile, SweepDefinition]:
    """Return `file` and `definition` updated with the data settings and default metric that `split` resolved.

    Workers then use the same values, such as the revision of a pretrained model.
    """
    sweep, trainer_class = file.sweep, definition.trainer_class
    dump_settings = methodcaller("model_dump", mode="json", by_alias=True, exclude={"path"})
    initial, resolved = dump_settings(trainer_class.Data(**sweep.data)), dump_settings(trainer.data)
    data = sweep.data | {key: value for key, value in resolved.items() if value != initial[key]}
    if sweep.metric[0].name is None and trainer.default_metric != trainer_class.default_metric:
        metrics = [sweep.metric[0].model_copy(update={"name": trainer.default_metric}), *sweep.metric[1:]]
        definition = replace(
            definition, objective=_build_objective(sweep.model_copy(update={"metric": metrics}), trainer_class)
        )
    return replace(file, sweep=sweep.model_copy(update={"data": data})), definition


def _create_file_tracker(sweep: Sweep, source: TrainerSource) -> LocalFileTracker:
    return LocalFileTracker(source, str(sweep.data.get("path")), sweep.storage)


def _apply_inherited_settings(file: SweepFile, trainer_class: type[Trainer]) -> SweepFile:
    """Return `file` with the stored data settings applied. See `Data.inherited`."""
    sweep_directory = SweepFolder(f"{file.sweep.storage}/{file.sweep.name}")
    stored = manifest.identity.data if (manifest := sweep_directory.read_manifest()) else {}
    legacy_defaults, fields = trainer_class.Data.inherited, trainer_class.Data.model_fields
    inherited = {key: stored.get(key, default) for key, default in legacy_defaults.items() if stored}
    inherited = {key: value for key, value in inherited.items() if value != fields[key].default}
    if not inherited or not any(trial.history for trial in sweep_directory.read_trials()):
        return file
    return replace(file, sweep=file.sweep.model_copy(update={"data": inherited | file.sweep.data}))


def describe_trial(trainer: Trainer, values: Values) -> dict[str, Any]:
    with trainer_code("parameters: checking them against the data"):
        return to_builtin(get_methods(trainer).describe(trainer.Params(**values)))


def _list_excluded_files(file: SweepFile, source: TrainerSource, data: str) -> list[str]:
    """Return the paths and patterns in the directory `data` that `list_data_files` must exclude.

    They cover the storage directory, the sweep file, the trainer's source files and redirected stdout or stderr.
    """
    paths = [file.sweep.storage + os.sep, *([os.path.abspath(file.path)] if file.path else [])]
    paths += [os.path.join(source.directory, name) for name in source.files if source.directory]
    if file.sweep.storage == data:
        paths += [os.path.join(data, name) for name in (file.sweep.name + os.sep, "mlflow.db", "mlartifacts" + os.sep)]
    prefix = data + os.sep
    relative_paths = [path.removeprefix(prefix) for path in paths if path.startswith(prefix) and path != prefix]
    if not relative_paths:
        return []
    for entry, descriptor in product(list(os.scandir(data)), (1, 2)):
        with suppress(OSError):
            if os.path.samestat(entry.stat(), os.fstat(descriptor)):  # stdout or stderr is redirected to this file.
                relative_paths.append(entry.name)
    return [*relative_paths, "*.py", "*.ipynb", "*.log", "*.out"]


def _build_dry_run_inputs(sweep: Sweep, definition: SweepDefinition, trainer: Trainer) -> DryRunInputs:
    """Build the dry run's inputs. Raise if `trainer` rejects a `start_with` entry, listed value or range bound."""
    space, initial = definition.space, definition.initial_configurations
    candidates = list(initial)
    for values in islice(_generate_valid_samples(space, sweep.seed), 1, PROBE_SAMPLE_COUNT) if space.swept else ():
        with suppress(InputError):
            describe_trial(trainer, values)
            candidates.append(values)
    for values in [*initial, *_generate_boundary_configurations(space, initial[-1])]:
        try:
            definition.trainer_class.Params(**values)
        except ValueError:  # The search skips combinations that `Params` rejects.
            continue
        describe_trial(trainer, values)
        candidates.append(values)
    swept: dict[str, list[Any]] = {}
    for name in space.swept:
        root = space.get_root_parameter(name)
        for value in _get_boundary_values(space.dimensions[name])[:MAX_COMPARED_VALUES]:
            swept.setdefault(root, []).append(space.replace_value(initial[-1], name, value)[root])
    for name in find_varied_names(initial):
        swept.setdefault(name, []).extend(_remove_duplicates(values[name] for values in initial)[:MAX_COMPARED_VALUES])
    swept = {name: values for name, values in swept.items() if len(values) > 1}
    return DryRunInputs(_remove_duplicates(candidates)[:MAX_PROBE_CONFIGURATIONS], swept, tuple(sweep.skip_checks))


def _remove_duplicates(values: Iterable[Any]) -> list[Any]:
    return list({digest(value): value for value in values}.values())


def find_varied_names(settings: Sequence[Values]) -> set[str]:
    return {name for name, value in settings[0].items() if any(other[name] != value for other in settings)}


def _generate_valid_samples(space: SearchSpace, seed: int) -> Iterator[Values]:
    samples = islice(space.generate_samples(seed), MAX_SAMPLE_ATTEMPTS)
    for values in chain(samples, space.iterate_grid(seed) if space.size <= MAX_TRIALS else ()):
        with suppress(InputError):
            yield space.complete_params(values)


def _get_boundary_values(dimension: Dimension) -> Sequence[Any]:
    if isinstance(dimension, Choice):
        return dimension.values[:MAX_PROBED_CHOICES]
    if dimension.prior:
        return dimension.compute_quantile(0.25), dimension.compute_quantile(0.75)
    return dimension.quantize_value(dimension.low), dimension.quantize_value(dimension.high)


def _generate_boundary_configurations(space: SearchSpace, base: Values) -> Iterator[Values]:
    """Yield `base` with one parameter at a time set to each listed value or range bound."""
    for name, dimension in space.dimensions.items():
        yield from (space.replace_value(base, name, value) for value in _get_boundary_values(dimension))


def _collect_warnings(file: SweepFile, space: SearchSpace, initial: list[Values]) -> list[str]:
    sweep, key = file.sweep, space.epochs_key
    epoch_counts = [*(values[key] for values in initial), *_get_boundary_values(space.dimensions.get(key, Choice(())))]
    notes = [*space.notes, *describe_wandb_differences(sweep, bool(file.ignored_keys))]
    if sweep.rungs and sweep.rungs[0] >= (epochs := max(epoch_counts)):
        notes.append(f"Nothing can be pruned: the first rung is at epoch {sweep.rungs[0]}, and `epochs` is {epochs}.")
    return notes


def _build_objective(sweep: Sweep, trainer_class: type[Trainer]) -> Objective:
    metrics, available_names = sweep.metric, [*SIZE_METRICS, *trainer_class.metrics]
    for name in (constraint.name for constraint in sweep.constraints if constraint.name not in available_names):
        raise InputError(f"constraints: the trainer has no metric {name}. {suggest(name, available_names)}")
    first, *others = (_build_single_objective(metric, trainer_class) for metric in metrics)
    if first.metric not in trainer_class.metrics:
        hint = f"List it second, as in [{trainer_class.default_metric}, {first.metric}]."
        raise InputError(f"metric: ranking by {first.metric} alone would select an untrained model. {hint}")
    if len({objective.metric for objective in (first, *others)}) <= len(others):
        names = ", ".join(objective.metric for objective in (first, *others))
        raise InputError(f"metric: the list contains a duplicate metric: {names}.")
    if any(metric.model_fields_set & {"target", "impute"} for metric in metrics[1:]):
        raise InputError("metric: only the first metric accepts `target` and `impute`.")
    constraints = tuple(Constraint(**constraint.model_dump()) for constraint in sweep.constraints)
    return replace(first, others=tuple(others), constraints=constraints)


def _build_single_objective(metric: MetricSettings, trainer_class: type[Trainer]) -> Objective:
    name = metric.name or trainer_class.default_metric
    available_metrics = dict.fromkeys(SIZE_METRICS, Metric()) | trainer_class.metrics
    if name not in available_metrics:
        if metric.name is None:
            raise InputError(f"metric: the trainer has no default. Choose from: {', '.join(trainer_class.metrics)}.")
        raise InputError(f"metric.name: the trainer has no metric {name}. {suggest(name, available_metrics)}")
    goal = available_metrics[name].goal
    if metric.goal not in (None, goal):
        raise InputError(f"metric.goal: {metric.goal} would select the worst trial for {name}. Set it to {goal}.")
    return Objective(name, goal)


def check_metric_dependencies(definition: SweepDefinition, varied_names: Iterable[str], reason: str) -> None:
    metrics, varied_names = definition.trainer_class.metrics, set(varied_names)
    varied_names |= {
        field for field, key in get_field_keys(definition.trainer_class.Params).items() if key in varied_names
    }
    for name in filter(metrics.__contains__, definition.objective.metric_names):
        if dependencies := [parameter for parameter in metrics[name].depends_on if parameter in varied_names]:
            comparable = [other for other, metric in metrics.items() if varied_names.isdisjoint(metric.depends_on)]
            hint = f"Rank by one of: {', '.join(comparable)}." if comparable else "Set the parameter to a fixed value."
            cause = f"its definition changes with {' and '.join(dependencies)}, which {reason}"
            raise InputError(f"metric: {name} can't rank this sweep, because {cause}. {hint}")
