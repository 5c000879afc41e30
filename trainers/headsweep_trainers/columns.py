"""Case-insensitive lookup of columns by name."""

from collections.abc import Collection

from headsweep import InputError
from headsweep.toolkit import suggest


def normalize_name(name: object) -> str:
    return str(name).strip().casefold()


def find_column(name: str, column_names: Collection[str], source: str, setting_name: str) -> str:
    """Return the entry of `column_names` that equals `name`, ignoring case and surrounding whitespace."""
    if name in column_names:
        return name
    matches = [column for column in column_names if normalize_name(column) == normalize_name(name)]
    if len(matches) != 1:
        reason = (
            f"several columns named {name}. Rename one."
            if matches
            else f"no column {name}. {suggest(name, column_names)}"
        )
        raise InputError(f"data.{setting_name}: {source} has {reason}")
    return matches[0]
