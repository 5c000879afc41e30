"""Checks that the trainer reads each swept parameter."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from headsweep.config.space import get_field_keys
from headsweep.state.access_tracking import track_parameter_reads
from headsweep.state.clone import find_global_scopes
from headsweep.trainer.base import Params, Trainer
from headsweep.training.protocol import DryRunInputs
from headsweep.validation.dry_run import DryRun, DryRunError


def check_unread_parameters(dry_run: DryRun, dry_run_inputs: DryRunInputs, accessed_names: set[str]) -> str | None:
    """Return an error message if the trainer never reads a swept parameter, or else None.

    `accessed_names` covers only the first dry run, so the bytecode and the other configurations are also checked.
    """
    trainer = dry_run.trainer
    referenced_names = {name for code in _find_code_objects(type(trainer)) for name in _find_params_attributes(code)}
    field_keys = get_field_keys(trainer.Params)
    accessed_names = accessed_names | {key for field, key in field_keys.items() if field in referenced_names}
    for values in dry_run_inputs.configurations:
        if not set(dry_run_inputs.swept) - accessed_names:
            break
        with suppress(DryRunError):
            trial = dry_run.build_trial(track_parameter_reads(trainer.Params(**values), accessed_names.add))
            dry_run.train_epoch(trial, 1)
            dry_run.score_trial(trial)
    if not (unread := [name for name in dry_run_inputs.swept if name not in accessed_names]):
        return None
    pronoun = "it" if len(unread) == 1 else "them"
    candidates = [name for name in Params.model_fields if name in accessed_names]
    similar = " and ".join(
        candidate for name in unread for candidate in candidates if _are_names_similar(name, candidate)
    )
    hint = f"Did you mean {similar}?" if similar else f"Use {pronoun} in the trainer, or give {pronoun} one value."
    return f"nothing reads the swept {' and '.join(unread)}, so trials that differ in {pronoun} are the same. {hint}"


def _are_names_similar(name: str, other: str) -> bool:
    """Return whether `name` or `other` is a substring or an acronym of the other, such as lr for learning_rate."""
    initials = ["".join(word[:1] for word in identifier.lower().split("_")) for identifier in (name, other)]
    return other == initials[0] or name.lower() == initials[1] or other in name.lower() or name.lower() in other


def _find_code_objects(trainer_class: type) -> Iterator[CodeType]:
    def walk_code(code: CodeType) -> Iterator[CodeType]:
        yield code
        for constant in code.co_consts:
            yield from walk_code(constant) if isinstance(constant, CodeType) else ()

    for scope in find_global_scopes(trainer_class).values():
        owner = scope.owner
        if isinstance(owner, type) and issubclass(owner, Trainer) and not issubclass(trainer_class, owner):
            continue  # `owner` is another trainer in the same file.
        for value in scope.get_variables().values():
            if isinstance(value, FunctionType) and value.__name__ not in ("describe", "checkpoint"):
                yield from walk_code(value.__code__)


def _find_params_attributes(code: CodeType) -> Iterator[Any]:
    """Yield the NAME of each `params.NAME` in `code`."""
    for loaded, attribute in pairwise(dis.get_instructions(code)):
        last = loaded.argval[-1:] if isinstance(loaded.argval, tuple) else (loaded.argval,)
        if attribute.opname == "LOAD_ATTR" and last == ("params",):
            yield attribute.argval
