"""Checks that a sweep can resume: new scores must be comparable with the stored scores."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from headsweep.core.errors import InputError, prefix_errors
from headsweep.core.records import Configuration
from headsweep.data.loading import load_class, open_data
from headsweep.data.splits import compute_data_fingerprint
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.source.pickling import hash_class
from headsweep.source.trainer_source import PARENT_PLACEHOLDER, PICKLE, compute_semantic_hash
from headsweep.state.rng import preserve_global_rng_state
from headsweep.storage import code_versions
from headsweep.storage.manifest import FORMAT_VERSION, Manifest, SweepIdentity
from headsweep.sweep.plan import Plan, check_metric_dependencies, find_varied_names
from headsweep.trainer.base import mean
from headsweep.training.checkpoints import read_checkpoint
from headsweep.training.scoring import score_dataset
from headsweep.validation.format_1 import find_format_1_bug
from headsweep.validation.format_2 import find_format_2_bug

IDENTITY_KEY_LABELS = {
    "trainer_version": "the trainer's code",
    "fingerprint": "the data's content",
    "examples": "the number of train and dev examples",
}
ACCEPT_CHANGES_HINT = "Or pass --accept-changes to resume and record each trial's code version."


def filter_scored_configurations(configurations: Sequence[Configuration]) -> list[Configuration]:
    return [configuration for configuration in configurations if any(trial.history for trial in configuration.trials)]


def check_continuation(plan: Plan, configurations: Sequence[Configuration], accept_changes: bool = False) -> bool:
    """Raise if a change makes stored scores incomparable with new scores. Return whether the code changed."""
    if not (scored := filter_scored_configurations(configurations)):
        return False
    manifest = plan.sweep_directory.require_manifest()
    old, new = (_flatten_identity(identity) for identity in (manifest.identity, plan.identity))
    changed = [key for key in old | new if old.get(key) != new.get(key) and not _is_equivalent(key, plan, manifest)]
    edited_files = _find_edited_extra_files(plan, manifest, configurations)
    if edited_files and "trainer_version" not in changed:
        changed.append("trainer_version")
    with prefix_errors(plan.file.label):
        if rejected := [key for key in changed if key != "trainer_version" or not accept_changes]:
            changes = "; ".join(
                f"the trainer reads {' and '.join(edited_files[:5])}, which changed"
                if key == "trainer_version" and edited_files
                else f"{IDENTITY_KEY_LABELS.get(key, key)} was {old.get(key)} and is now {new.get(key)}"
                for key in rejected
            )
            raise InputError(
                f"new scores would not be comparable with those in {plan.sweep_directory.location}: {changes}. "
                f"Revert the change, or {_format_new_sweep_hint(plan)} "
                f"{ACCEPT_CHANGES_HINT if rejected == ['trainer_version'] else ''}".strip()
            )
        settings = [*plan.definition.initial_configurations, *(configuration.params for configuration in scored)]
        check_metric_dependencies(
            plan.definition, find_varied_names(settings), "has another value in this sweep's earlier trials"
        )
    return bool(changed)


def check_earlier_format(plan: Plan, accept_changes: bool = False) -> bool:
    """Raise InputError if a bug in an earlier headsweep version affected the stored scores, unless `accept_changes`.

    Return whether new trials need a new code version.
    """
    if (format := plan.sweep_directory.require_manifest().format) >= FORMAT_VERSION:
        return False
    is_custom_trainer, context = bool(plan.definition.source.files), plan.create_local_context()
    if format == 1:
        fault = find_format_1_bug(context, plan.dry_run_inputs, plan.sweep.data)
    else:
        fault = find_format_2_bug(context, plan.dry_run_inputs)
    if not fault and not is_custom_trainer and _has_different_dev_loss(plan):
        fault = "the data was misread"
    if not fault:
        # With storage format 2, stacked execution or the feature cache may have given undetectably wrong scores.
        return format == 2 and not type(plan.trainer).__module__.startswith("headsweep_trainers.")
    if accept_changes:
        return True
    raise InputError(
        f"{plan.file.label}: the scores in {plan.sweep_directory.location} come from an earlier headsweep version, "
        f"in which {fault}. That bug is fixed, so new scores would not be comparable with them. "
        f"For correct scores, {_format_new_sweep_hint(plan)} {ACCEPT_CHANGES_HINT}"
    )


def _find_edited_extra_files(plan: Plan, manifest: Manifest, configurations: Sequence[Configuration]) -> list[str]:
    """Return the extra local files that the trainer imports or opens and that changed after training."""
    source, version = plan.definition.source, len(manifest.code)
    hashes = code_versions.read_extra_hashes(plan.sweep_directory, version)
    # Storage format 1 recorded no extra files. Later formats record them when a code version commits its first epoch.
    trials = (trial for configuration in configurations for trial in configuration.trials)
    has_trained = str(version) in code_versions.format_code_versions(trials).split("+")
    edited_files = [name for name in source.extras if name not in hashes and has_trained and manifest.first_format > 1]
    for name, stored_hash in hashes.items():
        path = source.get_file_path(name)
        if not path.is_file() or compute_semantic_hash(name, path.read_bytes()) != stored_hash:
            edited_files.append(name)
    return [name.replace(PARENT_PLACEHOLDER, "..") for name in edited_files]


def _has_different_dev_loss(plan: Plan) -> bool:
    """Return whether a stored checkpoint has a different dev loss on the data as it is loaded now."""
    with suppress(InputError):
        checkpoint = read_checkpoint(f"{build_leaderboard(plan.sweep_directory)[0]['dir']}/best.pt")
        trainer, split = open_data(plan.definition.trainer_class, plan.sweep.data)
        params = trainer.Params(**checkpoint["headsweep"]["params"])
        with preserve_global_rng_state():
            rows = score_dataset(trainer, trainer.restore(checkpoint, params), params, split.dev, lambda _: None)
        stored_loss = checkpoint["history"][-1]["dev_loss"]
        return not math.isclose(mean(rows["dev_loss"]), stored_loss, rel_tol=1e-2, abs_tol=1e-6)
    return False


def _format_new_sweep_hint(plan: Plan) -> str:
    return f"start a new sweep with --set name={plan.sweep.name}-2."


def _is_equivalent(key: str, plan: Plan, manifest: Manifest) -> bool:
    """Return whether the differing old and new values of `key` are equivalent."""
    source, old = plan.definition.source, getattr(manifest.identity, key, None)
    if key.startswith("data.") and (name := key.removeprefix("data.")) not in manifest.identity.data:
        value = plan.identity.data[name]  # The setting was added to the trainer after the sweep started.
        return plan.trainer.Data.inherited.get(name, value) == value
    if key == "data.backbone":  # The backbone directory may have moved.
        return manifest.identity.data.get("revision", 0) == plan.identity.data.get("revision")
    if key == "precision":
        return plan.sweep.precision == "auto"
    if key == "trainer_version" and source.files:
        # The stored code is hashed again: format 1 hashed the source text, and AST hashes vary by Python version.
        latest = code_versions.load_stored_source(plan.sweep_directory, manifest, len(manifest.code))
        if PICKLE in source.files and latest.hash != source.hash:
            with suppress(InputError):  # The class hashes of storage formats 1 and 2 included memory addresses.
                return hash_class(load_class(latest)) == hash_class(load_class(source))
        return old == source.text_hash or latest.hash == source.hash
    if key == "fingerprint" and manifest.format == 1:  # Format 1 also hashed .py files in the data directory.
        excluded_files = [name for name in plan.excluded_files if not name.endswith(".py") and not name.startswith("*")]
        return old == compute_data_fingerprint(plan.trainer, plan.split, excluded_files)
    return False


def _flatten_identity(identity: SweepIdentity) -> dict[str, Any]:
    return identity.model_dump(exclude={"data"}) | {f"data.{key}": value for key, value in identity.data.items()}
