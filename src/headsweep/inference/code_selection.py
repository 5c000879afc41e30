"""Selects the code that loads a checkpoint: by default, the stored code that trained it."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from headsweep.config.sweep_file import resolve_class
from headsweep.core.errors import InputError
from headsweep.data import loading
from headsweep.source import trainer_source
from headsweep.source.trainer_source import TrainerSource
from headsweep.storage import code_versions
from headsweep.storage.sweep_store import SweepFolder
from headsweep.trainer.base import Checkpoint, Trainer

DEPLOYMENT_MEMBERS = {"predictor", "predictor_input", "raw_inputs", "prediction_columns", "exportable", "signature"}
DEPLOYMENT_MEMBERS |= {"free_axes"}


class SelectedCode(NamedTuple):
    trainer_class: type[Trainer]
    is_installed: bool
    is_original: bool
    """Whether `trainer_class` is known to be the code that trained the checkpoint."""


def select_code(reference: Any, checkpoint: Checkpoint, sweep: SweepFolder | None, is_trusted: bool) -> SelectedCode:
    """Select the code for `reference`, a trainer's name or class. `is_trusted` means that the user chose `sweep`.

    Code that was edited after training is selected only if one of DEPLOYMENT_MEMBERS differs from the stored code.
    The caller must then verify the score.
    """
    header = checkpoint.get("headsweep", {})
    if isinstance(reference, type):
        return SelectedCode(reference, False, False)
    reference, manifest, stored = resolve_class(reference, Path.cwd()), sweep and sweep.read_manifest(), None
    # Code from an untrusted sweep directory runs only if its manifest matches `reference` and `sweep.storage`.
    recorded_paths = (manifest.sweep.trainer, manifest.sweep.storage) if manifest else None
    if sweep and manifest and (is_trusted or recorded_paths == (reference, sweep.storage)):
        version = code_versions.get_code_version(checkpoint["history"][-1])
        stored = code_versions.load_stored_source(sweep, manifest, header.get("code", version))
    try:
        named_source = trainer_source.find_trainer_source(reference)
    except InputError:
        if not (stored and stored.files):
            raise
        return SelectedCode(loading.load_class(stored), False, True)
    if stored and stored.files and _dump_deployment_members(named_source) == _dump_deployment_members(stored):
        with suppress(InputError):  # The stored code may need a secret file that has changed since training.
            return SelectedCode(loading.load_class(stored), False, True)
    trainer_class = loading.load_class(named_source)
    return SelectedCode(trainer_class, not named_source.files, header.get("code_hash") == named_source.hash)


def _dump_deployment_members(source: TrainerSource) -> list[str]:
    members = []
    for name, text in sorted(source.files.items()):
        with suppress(SyntaxError):
            classes = ast.walk(ast.parse(text)) if name.endswith(".py") else ()
            for statement in (x for node in classes if isinstance(node, ast.ClassDef) for x in node.body):
                targets = [statement, *getattr(statement, "targets", ()), getattr(statement, "target", None)]
                if DEPLOYMENT_MEMBERS & {getattr(target, "name", getattr(target, "id", None)) for target in targets}:
                    members.append(ast.dump(statement))
    return members
