"""Appendable JSON lists. Each item is on its own line, so an append does not rewrite the earlier items."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from headsweep.storage.backend import Directory

LIST_SUFFIX = b"\n]"
MIN_ITEMS_FOR_APPEND = 32
"""The minimum item count at which a list is appended to instead of rewritten.

A shorter list is rewritten atomically without fsync, because the `last.pt` checkpoint contains a copy of it.
"""


def write_list(directory: Directory, name: str, items: Sequence[Any], stored: int = 0) -> None:
    """Write `items` to the file `name`. `stored` is the number of items that this process has already written."""
    if stored >= MIN_ITEMS_FOR_APPEND:
        new_suffix = _encode_lines(items[stored:], b",") + LIST_SUFFIX
        if directory.replace_suffix(name, LIST_SUFFIX, new_suffix):
            return
    directory.write(name, b"[" + _encode_lines(items, b"") + LIST_SUFFIX, durable=len(items) >= MIN_ITEMS_FOR_APPEND)


def read_list(directory: Directory, name: str) -> list[Any]:
    """Return the items in the file `name`, up to the first corrupt one."""
    content = directory.read(name) or b"[]"
    with suppress(ValueError):
        return json.loads(content)
    items = []
    with suppress(ValueError):
        for line in content.splitlines()[1:]:
            items.append(json.loads(line.removesuffix(b",")))
    return items


def _encode_lines(items: Sequence[Any], start: bytes) -> bytes:
    return start + b",".join(b"\n" + json.dumps(item, allow_nan=False).encode() for item in items) if items else b""
