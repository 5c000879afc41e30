"""Finds credentials in a trainer's files, so that a snapshot can exclude those files."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

MIN_SECRET_LENGTH = 6
MIN_RANDOM_LENGTH = 24
_SECRET_WORDS = (
    r"passw(?:or)?d|passphrase|pwd|secret|credentials?|(?:api|access|private|secret|account|license|wandb)[-_]?key"
    r"|authorization|connection[-_]?string|token"
)
_SECRET_NAME = re.compile(rf"(?:^|[-_.])(?:{_SECRET_WORDS}|key|auth|pass|pat)$|(?:{_SECRET_WORDS})$", re.IGNORECASE)
_STRONG_NAME = re.compile(rf"(?:{_SECRET_WORDS}|[-_]pass)$", re.IGNORECASE)
_SECRET_FILE = re.compile(
    rf"(?:^|/)(?:[^/]*(?:{_SECRET_WORDS}|secrets)|kaggle|id_[a-z0-9]+sa|netrc|keys?)(?:\.\w+)?$|\.(?:pem|key|env|p12|pfx)$",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})["']?\]?(?:\s?:\s?str)?[ \t]*([:=,])[ \t]*(?:[bru]?["']([^"'\n]*)["']|([^\s"',#]+))"""
)
_KNOWN_FORMAT = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20}|sk-[\w-]{20}|gh[pousr]_\w{20}|github_pat_\w{20}|glpat-[\w-]{16}|xox[a-z]-[\w-]{10}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30}|dapi[0-9a-f]{32}|wandb_v1_\w{20}|eyJ[\w-]{10,}\.eyJ)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY|://[^\s/:@]*:[^\s@{}$/][^\s@{}]*@|\bBearer [\w.~+/-]{16}"
    r"""|(?i:(?:=[^\s,()]+ |[;?&])(?:password|pwd|api_?key|token)=[^\s"';&{}$%]{6})"""
    r"""|(?i:auth\w*\s*=\s*\w*\(\s*["'][^"']*["'],\s*["'][^"']{6})"""
)
_RANDOM_CANDIDATE = re.compile(rf"[A-Za-z0-9+/_-]{{{MIN_RANDOM_LENGTH},}}")
_OPAQUE_VALUE = re.compile(r"(?=.*[A-Za-z]\d+[A-Za-z]+\d)(?=.*[A-Za-z0-9]{12})[\w+=-]+")
_IDENTIFIER_NAME = re.compile(r"hash|sha\d*|md5|revision|commit|checksum|digest|fingerprint|name|id$", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"(?:^|[-_.])(?:pad|unk|mask|[be]os|cls|sep|start|end|special|stop|image)[-_]?token$", re.I)
# The name of an environment variable, such as API_KEY, also counts as a placeholder.
_PLACEHOLDER = re.compile(r"\*+|<.*>|\[.*\]|\$?\{.*\}|\$\w+|[A-Z]+(?:_[A-Z]+)+")


def find_secret(name: str, content: bytes) -> str | None:
    """Return the reason why the file `name` may contain a secret, without quoting the secret."""
    is_code = name.endswith(".py")
    if not is_code and _SECRET_FILE.search(name):
        return "its name is that of a credentials file"
    environment_secrets = get_environment_secrets()
    text = content.decode(errors="replace")
    if not is_code and _OPAQUE_VALUE.fullmatch(text.strip()):
        return "it contains only one opaque string"
    for line_number, line in enumerate(text.splitlines(), 1):
        if contains_secret(line, environment_secrets) or any(
            is_secret_setting(key, value) or (not is_code and _is_opaque_setting(key, value))
            for key, value in _find_settings(line, is_code)
        ):
            return f"line {line_number} looks like a credential"
    return None


def find_secret_key(values: Mapping[Any, Any]) -> str | None:
    """Return the first key in the nested mapping `values` whose name or value format indicates a credential."""
    for key, value in values.items():
        if isinstance(value, str) and (is_secret_setting(str(key), value) or _KNOWN_FORMAT.search(value)):
            return str(key)
        if isinstance(value, Mapping) and (nested := find_secret_key(value)):
            return nested
    return None


def contains_secret(text: str, environment_secrets: list[str]) -> bool:
    """Return whether `text` contains a known token format, a random string or one of `environment_secrets`."""
    return bool(
        _KNOWN_FORMAT.search(text)
        or any(map(_is_random_token, _RANDOM_CANDIDATE.findall(text)))
        or any(value in text for value in environment_secrets)
    )


def is_secret_setting(name: str, value: str) -> bool:
    if len(value) < MIN_SECRET_LENGTH or value.rstrip("}").isdigit() or not _SECRET_NAME.search(name):
        return False
    if _SPECIAL_TOKEN.search(name) or _PLACEHOLDER.fullmatch(value):
        return False
    # A generic name such as `key` may have a non-secret value such as "input_ids", so the value must look random.
    return bool(_STRONG_NAME.search(name) or (len(value) >= 16 and re.fullmatch(r"(?=.*\d.*\d)[A-Za-z0-9+/=]+", value)))


def _is_opaque_setting(name: str, value: str) -> bool:
    """Return whether `value` is a long mix of letters and digits whose `name` does not denote a hash or an id."""
    return bool(_OPAQUE_VALUE.fullmatch(value)) and not _IDENTIFIER_NAME.search(name)


def _find_settings(line: str, is_code: bool) -> Iterator[tuple[str, str]]:
    """Yield the (name, value) pairs in `line`, including `getenv` defaults. If `is_code`, values must be quoted."""
    position = 0
    while match := _ASSIGNMENT.search(line, position):
        name, separator, quoted, bare = match.groups()
        position = match.end(2)
        if separator != "," or (is_code and name.isupper()):
            yield name, quoted or ("" if is_code else bare or "")


def _is_random_token(text: str) -> bool:
    """Return whether `text` is likely a random token, based on its entropy and its changes of character class.

    Hex hashes and identifiers switch between digits, uppercase and lowercase too rarely to match.
    """
    classes = [2 * character.isupper() + character.islower() for character in text if character.isalnum()]
    change_count = sum(left != right for left, right in pairwise(classes))
    entropy = -sum(count / len(text) * math.log2(count / len(text)) for count in Counter(text).values())
    separator_count = len(text) - len(classes)
    return len(set(classes)) == 3 and change_count > 0.5 * len(text) and entropy > 4 and separator_count < len(text) / 8


def get_environment_secrets() -> list[str]:
    variables = ((name, value) for name, value in os.environ.items() if name not in ("PWD", "OLDPWD"))
    return [value for name, value in variables if len(value) >= 8 and is_secret_setting(name, value)]
