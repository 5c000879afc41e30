"""Executes one `headsweep run`, from a validated plan to the report."""

import os
import platform
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from headsweep.config.schema import Sweep
from headsweep.config.space import Values
from headsweep.core.console import Terminal
from headsweep.core.errors import InputError, SweepError, prefix_errors
from headsweep.core.records import Configuration, Trial
from headsweep.core.version import __version__
from headsweep.data.default_loader import MAX_CPU_CACHE_BYTES
from headsweep.reporting.summary import write_summary
from headsweep.runtime import resource_limits
from headsweep.runtime.environment import is_cluster_mode
from headsweep.runtime.layout import ClusterResources, Node, WorkerLayout, Workload, plan_layout, plan_shared_gpu_layout
from headsweep.runtime.pack_queue import PackQueue
from headsweep.runtime.ray_compat.fork_server import ForkServer
from headsweep.search.study import Search
from headsweep.state.placement import allow_gpu
from headsweep.storage import code_versions, lock
from headsweep.storage.manifest import FORMAT_VERSION, Manifest, StoredSettings
from headsweep.storage.sweep_store import FINDINGS
from headsweep.sweep.plan import Plan, describe_trial
from headsweep.sweep.progress import show_progress
from headsweep.sweep.resume import check_continuation, check_earlier_format, filter_scored_configurations
from headsweep.sweep.search_setup import check_search_method, open_search
from headsweep.tracking.mirror_client import MirrorClient
from headsweep.training.checkpoints import is_valid_archive
from headsweep.training.protocol import WorkerReport


def get_local_resources() -> ClusterResources:
    memory = resource_limits.get_memory_limit()
    return ClusterResources(
        [Node(resource_limits.get_cpu_limit(), torch.cuda.device_count(), memory)], memory, local=True
    )


def compute_sweep_layout(plan: Plan, machines: ClusterResources, configuration_count: int) -> WorkerLayout:
    with prefix_errors(plan.file.label):
        return plan_layout(*_get_layout_inputs(plan, machines, configuration_count))


def _get_layout_inputs(
    plan: Plan, machines: ClusterResources, configuration_count: int
) -> tuple[Sweep, ClusterResources, Workload]:
    exceeds_cache = plan.data_bytes > MAX_CPU_CACHE_BYTES
    workload = Workload(configuration_count, plan.data_bytes, exceeds_cache, not plan.trainer.draws_random)
    return plan.sweep.model_copy(update={"seeds": plan.identity.replicate_count}), machines, workload


class SweepController:
    def __init__(
        self, plan: Plan, terminal: Terminal, mirror: MirrorClient, fork_server: ForkServer | None, start_time: float
    ) -> None:
        self._plan, self._terminal, self._mirror, self._fork_server = plan, terminal, mirror, fork_server
        self._directory = plan.sweep_directory
        self._deadline = start_time + (plan.sweep.time_budget or float("inf"))
        self._git_commit = _get_git_commit(plan)
        self._device: str | None = None
        self._has_code_change = False  # Whether this run accepts a change to the trainer's code.

    def run(self, retry_failed: bool, accept_changes: bool, callbacks: Sequence[Any] = ()) -> None:
        plan, sweep_directory = self._plan, self._directory
        if "/runtime_resources/working_dir_files/" in os.path.realpath(sweep_directory.location):
            raise InputError(
                f"storage: {sweep_directory.storage} is inside the job's working directory, which Ray deletes. "
                "Set `storage` to a shared directory or an s3:// URI, or set HEADSWEEP_STORAGE on the head node."
            )
        sweep_directory.require_no_unrelated_files()
        check_search_method(plan)
        with lock.own(sweep_directory.files) as owner:
            configurations = self._initialize_sweep(accept_changes)
            search, trial_store = open_search(plan, configurations, self._build_trial_metadata, retry_failed)
            if search.has_pending_work():
                self._upgrade_format(accept_changes)
                self._train_packs(PackQueue(search, trial_store), owner, callbacks)
            else:
                self._mirror.start(sweep_directory, plan.sweep, running=False)
                self._finalize_sweep(search)
            if failure := self._mirror.wait():
                self._terminal.say(f"MLflow synchronization failed: {failure}")
        if search.best is None and not search.has_pending_work():
            if any(item.compute_score(search.objective) is not None for item in sweep_directory.read_configurations()):
                raise SweepError(f"No trial satisfies {search.objective.describe_constraints()}. Relax `constraints`.")
            if cause := next((trial.error for trial in sweep_directory.read_trials() if trial.error), ""):
                raise SweepError(f"No trial has a score. The first error was:\n{cause}")
            raise SweepError(f"No trial has a score. {search.objective.metric} was never defined.")

    def _initialize_sweep(self, accept_changes: bool) -> list[Configuration]:
        plan, sweep_directory = self._plan, self._directory
        configurations, old_manifest = plan.load_configurations(), sweep_directory.read_manifest()
        self._has_code_change = check_continuation(plan, configurations, accept_changes)
        trials = [trial for configuration in configurations for trial in configuration.trials]
        self._manifest = manifest = Manifest(identity=plan.identity.model_copy())
        if old_manifest:
            identity = plan.identity.model_copy(update={"precision": old_manifest.identity.precision})
        if old_manifest and filter_scored_configurations(configurations):
            self._manifest = manifest = old_manifest.model_copy(update={"identity": identity})
        elif old_manifest and old_manifest.identity == identity:
            # No trial has a score, so the machine may have caused the failures. Retry all trials.
            manifest.sweep_id = old_manifest.sweep_id
            for trial in trials:
                sweep_directory.reopen_trial(trial)
        else:
            for trial in trials:
                sweep_directory.discard_trial(trial)
            configurations, trials = [], []
        settings = plan.sweep.model_dump(mode="json", exclude={"tracking_uri", "method_options"})
        previous_constraints, manifest.sweep = manifest.sweep.constraints, StoredSettings(**settings)
        if manifest.sweep.constraints != previous_constraints:
            manifest.reported_state = None
            for name in ("winner.json", "winner.yaml", "report.html", "README.md", FINDINGS):
                sweep_directory.files.remove(name)
        manifest.ranges, manifest.defaults = plan.definition.space.get_ranges(), plan.definition.space.get_defaults()
        if not filter_scored_configurations(configurations):
            code_versions.remove_extra_records(sweep_directory, 1)
        code_versions.store_source(sweep_directory, self._manifest, plan.definition.source, new=self._has_code_change)
        for trial in (trial for trial in trials if trial.is_corrupt):
            sweep_directory.repair_trial(trial, self._build_trial_metadata(trial.params))
        corrupt_trials = self._find_corrupt_best_trials(configurations)
        manifest.protected_ids = sorted({*manifest.protected_ids, *(trial.configuration for trial in corrupt_trials)})
        sweep_directory.write_manifest(self._manifest)
        for trial in corrupt_trials:
            self._terminal.say(f"best.pt of the best trial {trial.id} is corrupt or missing. Retraining the trial.")
            sweep_directory.restart_trial(trial)
        return configurations

    def _find_corrupt_best_trials(self, configurations: list[Configuration]) -> list[Trial]:
        """Return the best configuration's trials whose checkpoint is corrupt or missing."""
        best_configuration = self._plan.definition.objective.find_best_configuration(configurations)
        trials = best_configuration.trials if best_configuration else []
        get_directory = self._directory.get_trial_directory
        return [trial for trial in trials if not is_valid_archive(get_directory(trial.id).read("best.pt"))]

    def _upgrade_format(self, accept_changes: bool) -> None:
        """Upgrade a sweep of an earlier storage format to FORMAT_VERSION before training resumes."""
        if self._manifest.format < FORMAT_VERSION:
            if check_earlier_format(self._plan, accept_changes) and not self._has_code_change:
                code_versions.store_source(self._directory, self._manifest, self._plan.definition.source, new=True)
                self._terminal.say("The existing trials are from an earlier headsweep version. See the `code` column.")
            self._manifest.format = FORMAT_VERSION
            self._directory.write_manifest(self._manifest)

    def _train_packs(self, packs: PackQueue, owner: lock.LockOwner, callbacks: Sequence[Any]) -> None:
        from headsweep.runtime import ray_connection  # A finished sweep never imports Ray.
        from headsweep.runtime.machines import discover_cluster_resources

        plan, search = self._plan, packs.search
        for note in (*plan.definition.notes, *plan.split.notes):
            self._terminal.say(note)
        if not is_cluster_mode():
            compute_sweep_layout(plan, get_local_resources(), search.total_count)
        precision, code = self._manifest.identity.precision, len(self._manifest.code)
        run_context = replace(plan.create_run_context(owner.token), precision=precision, git=self._git_commit)
        run_context = replace(run_context, code=code, has_replicate_orders=self._manifest.has_replicate_orders)
        self._mirror.start(self._directory, plan.sweep, running=True)
        with self._terminal.quiet(self._directory), ray_connection.connect_to_ray(self._fork_server) as cluster:
            try:
                from headsweep.runtime.dispatcher import Dispatcher  # Tune is imported while a local Ray starts.
                from headsweep.runtime.worker_pool import WorkerPool

                machines = discover_cluster_resources(cluster.local, self._terminal.say)
                layout = compute_sweep_layout(plan, machines, search.total_count)
                self._terminal.say(f"{plan.sweep.name}: starting {layout}.")
                shared_layout = plan_shared_gpu_layout(*_get_layout_inputs(plan, machines, search.total_count))
                pool = WorkerPool(layout, run_context, cluster, owner.fence_group, self._terminal.say)
                with show_progress(self._terminal, packs) as update_progress:
                    on_progress = partial(self._report_progress, packs.trial_store.changed_ids, update_progress)
                    handlers = self._handle_group_join, on_progress
                    dispatcher = Dispatcher(
                        packs, pool, plan.definition.space, self._deadline, *handlers, shared_layout
                    )
                    dispatcher.run_sweep(callbacks)
            except BaseException:
                self._mirror.notify_end(stopped=True)  # `ray job stop` allows 3 seconds, so notify before cleanup.
                raise
            self._finalize_sweep(search)

    def _handle_group_join(self, report: WorkerReport) -> str:
        """Return the sweep's precision, which the first worker group to join determines."""
        identity = self._manifest.identity
        if identity.precision == "auto":
            identity.precision = report.precision
            self._directory.write_manifest(self._manifest)
        if self._device is None:
            self._device = report.device
            for line in (f"Precision: {identity.precision}. Executor: {report.executor}.", *report.notes):
                self._terminal.say(line)
        return identity.precision

    def _report_progress(self, changed_ids: set[str], update_progress: Any, fractions: dict[int, float]) -> None:
        self._mirror.notify_changes(changed_ids)
        changed_ids.clear()
        update_progress(fractions)

    def _finalize_sweep(self, search: Search) -> None:
        log = self._terminal.say
        if search.reached_target:
            log("The metric has reached its target, so no new trial starts.")
        elif time.monotonic() > self._deadline and search.finished_count < search.total_count:
            log("`time_budget` is exhausted. Rerun the command to resume.")
        elif search.out_of_space_count and search.total_count == self._plan.sweep.run_cap:
            log(f"run_cap counts {search.out_of_space_count} trial(s) from an earlier space. Increase it to continue.")
        if search.excluded_count:
            log(f"Skipped {search.excluded_count} unfinished trial(s) outside the search space.")
        state = self._directory.compute_state_hash(self._directory.read_trials())
        if corrupt := self._find_corrupt_best_trials([search.best] if search.best else []):
            raise SweepError(f"best.pt of the best trial {corrupt[0].id} is corrupt. Rerun the command to restore it.")
        files, winner = self._directory.files, self._directory.read_winner_record()
        is_unverified = winner and not winner.is_verified
        is_outdated = self._manifest.reported_state != state or not files.read(FINDINGS) or is_unverified
        if search.best and is_outdated:
            with allow_gpu(self._plan.sweep.resources.gpus_per_worker != 0):
                write_summary(self._directory, log, (self._plan.trainer, self._plan.split))
            self._directory.write_manifest(self._manifest.model_copy(update={"reported_state": state}))
        self._mirror.notify_end(stopped=False)

    def _build_trial_metadata(self, params: Values) -> dict[str, Any]:
        software = {"headsweep": __version__, "torch": torch.__version__, "python": platform.python_version()}
        metadata = describe_trial(self._plan.trainer, params) | self._manifest.dump_replicated_fields()
        metadata["dev_groups"] = list(self._plan.split.dev_groups)
        return metadata | {"git": self._git_commit, "software": software, "device": self._device}


def _get_git_commit(plan: Plan) -> str | None:
    """Return the commit of the repository that contains the sweep file."""
    directory = str(plan.file.path.parent if plan.file.path else ".")
    command = ["git", "-C", directory, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
