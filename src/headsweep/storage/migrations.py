"""Migrates manifests, winner records and pickles from earlier format versions when they are read."""

import io
import pickle
from typing import Any

from headsweep.storage.manifest import Manifest, WinnerRecord

MOVED_MODULES = {
    "errors": "core.errors",
    "hashing": "core.hashing",
    "pictures": "trainer.plots",
    "spec.messages": "config.validation",
    "spec.reading": "config.yaml_io",
    "spec.settings": "config.schema",
    "store.fingerprint": "storage.fingerprint",
    "store.folder": "storage.backend",
    "store.lock": "storage.lock",
    "store.staging": "storage.staging",
    "store.sweep_folder": "storage.sweep_store",
    "terminal": "core.console",
    "training.predicting": "trainer.deployment",
    "training.randomness": "state.rng",
    "training.splits": "data.splits",
    "training.trainer": "trainer.base",
    "user_code": "core.user_code",
}
"""The current path of each module that defined a public name or a public settings validator in formats 1 and 2."""


def load_manifest(content: dict[str, Any]) -> Manifest:
    defaults = {"own_orders": False, "first_format": content["format"], "code": [content.pop("trainer_files", [])]}
    return Manifest.model_validate(defaults | content)


def load_winner_record(content: dict[str, Any]) -> WinnerRecord:
    """Parse `content`. Formats 1 and 2 store one input and one output spec, with size -1 for a dynamic axis."""

    def convert_spec(side: str) -> dict[str, Any]:
        free_axes = [axis for axis, size in enumerate(content[side]["shape"]) if size == -1]
        return {side: content[side] | {"free_axes": free_axes}}

    if "predictor" in content:
        return WinnerRecord.model_validate(content)
    specs = {"predictor": {"inputs": convert_spec("input")}, "outputs": convert_spec("output")}
    return WinnerRecord.model_validate(content | specs | {"is_verified": False})


def load_pickle(content: bytes) -> Any:
    return _MigratingUnpickler(io.BytesIO(content)).load()


def _migrate_module_name(module: str) -> str:
    package, _, path = module.partition(".")
    return f"headsweep.{MOVED_MODULES.get(path, path)}" if package == "headsweep" and path else module


class _MigratingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        resolved = super().find_class(_migrate_module_name(module), name)
        if module.startswith("cloudpickle") and name == "subimport":  # `subimport` restores a module reference.
            return lambda module_name: resolved(_migrate_module_name(module_name))
        return resolved
