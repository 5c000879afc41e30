"""Creates the Search for a Plan, with its searcher, its `learn_from` sweeps and its trial store."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from headsweep.config.space import SearchSpace, Values
from headsweep.core.errors import InputError, prefix_errors
from headsweep.core.records import Configuration
from headsweep.core.user_code import trainer_code
from headsweep.search.samplers import SearcherAdapter
from headsweep.search.study import Search
from headsweep.source import trainer_source
from headsweep.source.importer import import_source
from headsweep.storage.sweep_store import SweepFolder
from headsweep.storage.trial_store import DirectoryTrialStore
from headsweep.sweep.plan import Plan

TRANSFER_EPOCHS = (1, 3, 9, 27, 81, 243)  # `learn_from` reads the scores at these epochs and at the last epoch.


def open_search(
    plan: Plan,
    configurations: Sequence[Configuration],
    describe_params: Callable[[Values], dict[str, Any]],
    retry_failed: bool = False,
) -> tuple[Search, DirectoryTrialStore]:
    """Rebuild the search from the sweep's stored `configurations`."""
    space, objective = plan.definition.space, plan.definition.objective
    store = DirectoryTrialStore(plan.sweep_directory, plan.identity.replicate_count, configurations, describe_params)
    exempt_ids = plan.sweep_directory.require_manifest().protected_ids
    retried = list(filter(store.retry_configuration, configurations)) if retry_failed else []
    create_adapter = partial(create_searcher_adapter, plan)
    return Search(plan.sweep, space, objective, store, configurations, create_adapter, exempt_ids, retried), store


def check_search_method(plan: Plan) -> None:
    """Raise if the searcher or a `learn_from` sweep cannot be used."""
    if ":" in plan.sweep.method and plan.definition.space.swept:
        create_searcher_adapter(plan, [])
    with prefix_errors(plan.file.label):
        for location in plan.sweep.learn_from:
            next(_load_learning_curves(location, plan.definition.space))


def create_searcher_adapter(plan: Plan, existing_configurations: Sequence[Values]) -> SearcherAdapter:
    from headsweep.search.searcher_adapters import BayesSearchAdapter, ExternalSearcherAdapter  # Import Ray lazily.

    sweep, space, objective = plan.sweep, plan.definition.space, plan.definition.objective
    with prefix_errors(plan.file.label):
        if sweep.method == "bayes":
            learning_curves = [_load_learning_curves(location, space) for location in sweep.learn_from]
            return BayesSearchAdapter(sweep, space, objective, learning_curves)
        searcher = plan.file.searcher or _load_searcher(sweep.method)
        return ExternalSearcherAdapter(searcher, sweep, space, objective, existing_configurations)


def _load_searcher(reference: str) -> type:
    source = trainer_source.find_trainer_source(reference, "method")
    module_name, _, name = source.name.rpartition(":")
    with trainer_code("method: the import"):
        module = import_source(source, module_name) if source.files else pkgutil.resolve_name(f"{module_name}:")
    if not isinstance(searcher_class := getattr(module, name, None), type):
        raise InputError(f"method: {module_name} has no class named {name}.")
    return searcher_class


def _load_learning_curves(location: str, space: SearchSpace) -> Iterator[tuple[Values, dict[int, float]]]:
    """Yield the parameters and learning curves of the sweep at `location`, measured by that sweep's metric."""
    sweep_directory = SweepFolder(location)
    if sweep_directory.read_manifest() is None:
        raise InputError(f"learn_from: there is no sweep at {location}. Specify a sweep directory, such as runs/NAME.")
    objective, configurations = sweep_directory.read_objective(), sweep_directory.read_configurations()
    configurations = [candidate for candidate in configurations if candidate.compute_score(objective) is not None]
    if not configurations:
        raise InputError(f"learn_from: no trial in {location} has a score.")
    flat_params = [space.flatten_params(configuration.params) for configuration in configurations]
    if not any(params.get(name) != flat_params[0].get(name) for name in space.swept for params in flat_params):
        raise InputError(f"learn_from: {location} varied none of this sweep's parameters.")
    for configuration in configurations:
        epochs = [epoch for epoch in TRANSFER_EPOCHS if epoch < configuration.epoch_count] + [configuration.epoch_count]
        curve = {epoch: objective.compute_costs(configuration.compute_scores(objective, epoch))[0] for epoch in epochs}
        yield configuration.params, curve
