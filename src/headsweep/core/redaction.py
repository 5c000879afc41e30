"""Removes passwords and control characters from text before it is printed or logged."""

import re


def redact_passwords(text: str) -> str:
    """Remove the credentials from each URL in `text`, up to the last `@`, as a password may contain `@` and `/`."""
    return re.sub(r"(?<=://)([^\s/:@]*:\S*|[^\s/]+)@", "", text)


def sanitize_text(text: str) -> str:
    """Return `text` with passwords removed and control characters escaped, so a terminal does not interpret them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], redact_passwords(text))
