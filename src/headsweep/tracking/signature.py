"""The signature and the requirements of the winner's MLflow model."""

from importlib.metadata import packages_distributions, version
from typing import Any

import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec

from headsweep.storage.manifest import WinnerRecord

# The requirements are explicit because MLflow takes seconds to infer them. headsweep is bundled with the model.
BASE_REQUIREMENTS = ["mlflow", "torch", "numpy", "pydantic", "pyyaml", "platformdirs", "filelock", "psutil"]
BASE_REQUIREMENTS += ["joblib", "rich", "safetensors"]


def _create_tensor_schema(specs: dict[str, Any]) -> Schema:
    tensors = []
    for name, spec in specs.items():
        dtype = np.dtype(spec["dtype"].replace("bfloat16", "float32"))
        shape = tuple(-1 if axis in spec["free_axes"] else size for axis, size in enumerate(spec["shape"]))
        tensors.append(TensorSpec(dtype, shape, name if len(specs) > 1 else None))
    return Schema(tensors)


def create_signature(winner: WinnerRecord) -> ModelSignature:
    inputs = winner.predictor["inputs"]
    column_type = "string" if all(spec["dtype"] == "str" for spec in inputs.values()) else "double"
    columns = [ColSpec(column_type, name) for name in winner.columns]
    input_schema = Schema(columns) if columns else _create_tensor_schema(inputs)
    signature = ModelSignature(input_schema, _create_tensor_schema(winner.outputs))
    # MLflow's schema enforcement accepts either named columns or an array, and only one dtype. The private flag below
    # delegates validation to the model. If MLflow ignores the flag, it only rejects more input formats.
    signature._is_signature_from_type_hint = True
    return signature


def list_requirements(winner: WinnerRecord) -> list[str]:
    """Return pinned requirements, including the distributions of the packages that the trainer imports."""
    imports = set(winner.imports) - {"headsweep", "headsweep_trainers", *BASE_REQUIREMENTS}
    providers = packages_distributions() if imports else {}
    distributions = [distribution for name in sorted(imports) for distribution in providers.get(name, ())]
    names = [*BASE_REQUIREMENTS, *winner.requirements, *distributions]
    return [f"{name}=={version(name).partition('+')[0]}" for name in dict.fromkeys(map(str.lower, names))]
