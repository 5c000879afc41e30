"""Stable hashes and seeds for plain values."""

import hashlib
import json
from typing import Any


def digest(*values: Any) -> str:
    """Return a hash of `values` as 12 hex digits, identical in every process and on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def derive_seed(*values: Any) -> int:
    """Return a 32-bit seed derived from `values`. NumPy's and PyTorch's CPU generators use only 32 bits."""
    return int(digest(*values)[:8], 16)
