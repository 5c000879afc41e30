"""Distinguishes user code from library code, and locates the line of user code that raised an exception."""

import multiprocessing
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headsweep.core.errors import InputError, SweepError, describe_error

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
_LIBRARY_PREFIXES = (sysconfig.get_path("stdlib") + os.sep, _PACKAGE_DIRECTORY + os.sep, "<frozen", "<string>")

trainer_packages: set[str] = set()
"""The packages of the installed trainers that this process has loaded, which count as user code."""


def is_user_file(path: str) -> bool:
    return not path.startswith(_LIBRARY_PREFIXES) and {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def is_user_module(name: str, installed: bool = True) -> bool:
    """Return whether the module `name` is user code. Installed trainer packages count if `installed` is true.

    A module that is not in `sys.modules` counts as user code, because its classes were pickled by value.
    """
    if name == "__main__" or name not in sys.modules or (installed and name.partition(".")[0] in trainer_packages):
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return isinstance(file, str) and os.path.isabs(file) and is_user_file(file)


def find_error_location(error: BaseException) -> str | None:
    """Return the file and line of the innermost user code frame in the traceback of `error`."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
        if package in trainer_packages or (is_user_file(file) and not file.endswith((".pyx", ".pxi"))):
            return f"{file}, line {line}"
    return None


def format_user_error(error: BaseException) -> str:
    """Format `error`, with its location in user code on the first line."""
    if isinstance(error, InputError):
        return str(error)
    first_line, newline, rest = describe_error(error).partition("\n")
    location = find_error_location(error)
    return f"{first_line}{f' ({location})' if location else ''}{newline}{rest}"


@contextmanager
def trainer_code(doing: str) -> Iterator[None]:
    """Convert an exception in trainer code into an InputError that names the line that raised it."""
    try:
        yield
    except SweepError:
        raise
    except (Exception, SystemExit) as error:
        location = find_error_location(error)
        raise InputError(f"{doing} failed{f' at {location}' if location else ''}: {describe_error(error)}") from error


@contextmanager
def prefer_fork() -> Iterator[None]:
    """Use `fork` instead of `forkserver`, whose child processes cannot import a trainer file by its module name."""
    previous = multiprocessing.get_start_method(allow_none=True)
    if (previous or multiprocessing.get_all_start_methods()[0]) == "forkserver":
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(previous, force=True)
