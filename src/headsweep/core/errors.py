"""Exceptions that the CLI reports as a message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from headsweep.core.redaction import sanitize_text


class SweepError(Exception):
    """A sweep could not continue. Its completed epochs are preserved."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(sanitize_text(message))


class InputError(SweepError):
    """A sweep file, an option or the data is invalid. The message gives the location and the fix."""

    exit_code = 2


class Interrupted(SweepError):
    """Ctrl-C or SIGTERM stopped a sweep."""

    exit_code = 130


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Convert an OSError caused by a full or read-only disk into a SweepError, whichever library raises it."""
    try:
        yield
    except OSError as error:
        if hint := get_disk_error_hint(error):
            raise SweepError(f"Could not write {error.filename or 'a file'}: {error.strerror}. {hint}") from None
        raise


def get_disk_error_hint(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space on that disk and rerun the command. Completed epochs are preserved."
    return (
        "Change the permissions of that path, or use a writable path."
        if error.errno in (errno.EROFS, errno.EACCES)
        else ""
    )


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a hint for the unknown name `word`: its closest match in `known`, or else all of `known`."""
    names = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]}?"
    return f"Choose from: {', '.join(names.values())}."


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of any InputError with `source`, a file name or a key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__


class TrainerContractError(Exception):
    """A trainer violates the `Trainer` interface contract.

    The violation may depend on the parameter values, so it fails one trial instead of the sweep.
    """
