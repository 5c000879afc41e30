"""Run headsweep's search, with its default pack sizes, on learning curves."""

from headsweep.config.schema import Sweep
from headsweep.core.hashing import digest
from headsweep.core.records import Objective, Trial
from headsweep.runtime.layout import ClusterResources, Node, Workload, plan_layout
from headsweep.search.pack_conditions import PackConditions
from headsweep.search.searcher_adapters import BayesSearchAdapter
from headsweep.search.study import Search

DISPATCH_SECONDS = 0.05
ASHA = {"min_iter": 1, "eta": 3}


class InMemoryTrialStore:
    def get_trial_id(self, params):
        return digest(params)

    def is_valid_params(self, params):
        return True

    def create_replicates(self, configuration, params, number):
        if not configuration.trials:
            configuration.trials.append(Trial(digest(params), digest(params), 0, number, params, 0))

    def set_status(self, trial, status, error=None, resumable=False):
        trial.status = status


def open_search(task, seed, minimize_size=False, source_sweeps=(), existing_configurations=(), **keys):
    keys = {"method": "bayes", "early_terminate": ASHA} | keys
    sweep = Sweep(name="s", trainer="t", data={}, storage="s", seed=seed, resources={"groups": 1}, **keys)
    objective = Objective("cost", "minimize", (Objective("size", "minimize"),) * minimize_size)
    search = Search(
        sweep,
        task.space,
        objective,
        InMemoryTrialStore(),
        existing_configurations,
        lambda _: BayesSearchAdapter(sweep, task.space, objective, source_sweeps),
    )
    return search, plan_layout(
        sweep, ClusterResources([Node(2, 0, 16e9)], 16e9, True), Workload(search.total_count, 0, False, False)
    )


def simulate_pack(task, search, pack, minimize_size=False):
    """Yield (data pass number, trial) after each epoch of each trial, until `pack` has finished."""
    curves, pass_count = {member.id: task.get_curve(member.params) for member in pack}, 0
    while pack:
        pass_count += 1
        for (trial,) in (member.trials for member in pack):
            epoch_count, size = (
                len(trial.history),
                {"size": task.compute_log_size(trial.params)} if minimize_size else {},
            )
            trial.history.append({"epoch": epoch_count + 1, "cost": float(curves[trial.id][epoch_count])} | size)
            yield pass_count, trial
        search.record_results(pack)
        pack = [member for member in pack if member.unfinished_trials]


def simulate_epochs(task, seed, minimize_size=False, **keys):
    """Yield (data pass number, trial) after each epoch of each trial in a whole sweep."""
    (search, layout), previous_passes = open_search(task, seed, minimize_size, **keys), 0
    while pack := search.take_configurations(layout.compute_pack_size(search.finished_count + search.paused_count)):
        for pass_count, trial in simulate_pack(task, search, pack, minimize_size):
            yield previous_passes + pass_count, trial
        previous_passes += pass_count


def simulate_time_budget(task, seed, budget_seconds, is_budget_known=True, group_count=2):
    """Yield (seconds, cost) after each epoch of a sweep on `group_count` groups, whose epochs have durations."""
    (search, layout), clocks, packs = open_search(task, seed), [0.0] * group_count, [[] for _ in range(group_count)]
    curves = {}
    while (now := min(clocks)) < budget_seconds:
        group = clocks.index(now)
        for (trial,) in (member.trials for member in packs[group]):
            if trial.id not in curves:
                curves[trial.id] = task.get_curve(trial.params)
            cost, seconds = float(curves[trial.id][len(trial.history)]), task.compute_epoch_seconds(trial.params)
            trial.history.append({"epoch": len(trial.history) + 1, "cost": cost, "trial_seconds": seconds})
            yield now, cost
        search.record_results(packs[group])
        conditions = PackConditions(budget_seconds - now) if is_budget_known else PackConditions()
        size = layout.compute_pack_size(search.finished_count + search.paused_count)
        continuing = [member for member in packs[group] if member.unfinished_trials]
        packs[group] = continuing or search.take_configurations(size, conditions)
        clocks[group] += sum(task.compute_epoch_seconds(member.params) for member in packs[group]) + DISPATCH_SECONDS
