"""The public API for trainers, in addition to the names in `headsweep`. See docs/toolkit.md."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from headsweep.config.schema import AnyCase, Settings
from headsweep.config.validation import validate
from headsweep.config.yaml_io import read_mapping
from headsweep.core.console import Terminal
from headsweep.core.errors import Interrupted, suggest
from headsweep.core.files import cache_folder, write_whole
from headsweep.core.hashing import derive_seed, digest
from headsweep.core.user_code import trainer_code
from headsweep.state.rng import generator
from headsweep.storage import lock
from headsweep.storage.backend import LocalFolder
from headsweep.storage.fingerprint import fingerprint, hash_file, visible_files
from headsweep.storage.sweep_store import SweepFolder
from headsweep.trainer.base import Checkpoint, Measures, Rows, mean
from headsweep.trainer.deployment import Exportable, RawInputs, Signature
from headsweep.trainer.plots import Curves, Maps, Picture, Table
from headsweep.training.checkpoints import read_checkpoint_of

__all__ = [
    "AnyCase",
    "Checkpoint",
    "Curves",
    "Exportable",
    "Interrupted",
    "LocalFolder",
    "Maps",
    "Measures",
    "Picture",
    "RawInputs",
    "Rows",
    "Settings",
    "Signature",
    "SweepFolder",
    "Table",
    "Terminal",
    "cache_folder",
    "derive_seed",
    "digest",
    "fingerprint",
    "generator",
    "hash_file",
    "lock",
    "mean",
    "read_checkpoint_of",
    "read_mapping",
    "spread",
    "suggest",
    "trainer_code",
    "validate",
    "visible_files",
    "write_whole",
]


def spread(factory: Callable[[], Any], batches: Sequence[Any], say: Callable[[str], None]) -> Iterator[Any]:
    from headsweep.runtime import parallel_map  # The import is lazy because `parallel_map` imports Ray.

    return parallel_map.map_batches(factory, batches, say)
