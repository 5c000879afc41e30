"""A JSON Schema of sweep files, for editors."""

from pathlib import Path
from typing import Any

from headsweep.config.entries import CHOICE_DISTRIBUTIONS, PRIOR_DISTRIBUTIONS, RANGE_DISTRIBUTIONS, ParameterSpec
from headsweep.config.schema import METHODS, Sweep
from headsweep.config.space import get_field_keys
from headsweep.config.sweep_file import WANDB_ONLY_KEYS, resolve_class
from headsweep.source import trainer_source


def build_sweep_schema(trainer: str | None = None) -> dict[str, Any]:
    """Return the schema. If `trainer` is given, `parameters` and `data` list its keys."""
    schema = Sweep.model_json_schema()
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    schema["required"] = ["trainer"]  # The loader supplies defaults for the other keys.
    schema["$defs"]["Entry"] = ParameterSpec.model_json_schema()
    distributions = [*RANGE_DISTRIBUTIONS, *PRIOR_DISTRIBUTIONS, *CHOICE_DISTRIBUTIONS]
    schema["$defs"]["Entry"]["properties"]["distribution"]["enum"] = distributions
    entry = {"anyOf": [{"$ref": "#/$defs/Entry"}, {"not": {"type": "object"}}]}
    keys, data = schema["properties"], {"type": "object", "required": ["path"]}
    keys["parameters"]["additionalProperties"] = entry
    if trainer:
        from headsweep.data.loading import load_class

        trainer_class = load_class(trainer_source.find_trainer_source(resolve_class(trainer, Path.cwd())))
        data = trainer_class.Data.model_json_schema()
        schema["$defs"] |= data.pop("$defs", {})
        fields = trainer_class.Params.model_fields
        parameter_schemas = {
            key: entry | {"description": fields[name].description or ""}
            for name, key in get_field_keys(trainer_class.Params).items()
        }
        keys["parameters"] |= {"properties": parameter_schemas, "additionalProperties": False}
    string_schema = {"type": "string"}
    metric = [string_schema, {"$ref": "#/$defs/MetricSettings"}]
    variants_by_key = {
        "data": [string_schema, data],
        "metric": [*metric, {"type": "array", "items": {"anyOf": metric}}],
        "method": [{"enum": list(METHODS)}, string_schema | {"pattern": ":"}],
        "learn_from": [string_schema, {"type": "array", "items": string_schema}],
    }
    for key, variants in variants_by_key.items():
        keys[key] = {"anyOf": variants, "description": keys[key]["description"]}
    keys |= {key: {"description": "Only W&B uses this. It is ignored."} for key in WANDB_ONLY_KEYS}
    return schema
