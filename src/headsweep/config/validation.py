"""Formats pydantic's validation errors as messages that give the key and the fix."""

import reprlib
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from headsweep.core.errors import InputError, suggest


def validate[Model: BaseModel](model: type[Model], values: Any, prefix: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(format_validation_error(error, prefix, model)) from None


def format_validation_error(error: ValidationError, prefix: str, model: type[BaseModel] | None = None) -> str:
    details = error.errors()
    # A misspelled required key causes both a missing-key and an unknown-key error. The latter is more useful.
    detail = next((item for item in details if item["type"] == "extra_forbidden"), details[0])
    key = ".".join([*filter(None, [prefix]), *_get_location_keys(detail)])
    if detail["type"] == "extra_forbidden":
        text = f"unknown key. {suggest(detail['loc'][-1], _get_field_names(model, detail['loc'][:-1]))}"
    elif detail["type"] == "missing":
        text = "this key is required, but is missing."
    elif detail["type"] == "value_error":
        text = str(detail["ctx"]["error"])
    else:
        # A union has an error for each of its members.
        expected_messages = [item["msg"] for item in details if _get_location_keys(item) == _get_location_keys(detail)]
        text = " or ".join(dict.fromkeys(message.removeprefix("Input should be ") for message in expected_messages))
        text = f"expected {text}" if detail["msg"].startswith("Input should be ") else text
        text = text.replace(", unable to parse string as a number", "")
        text = text.replace(", unable to parse string as an integer", "")
        text = f"{text}, but got {reprlib.repr(detail['input'])}."
    return f"{key}: {text}" if key else text


def _get_location_keys(detail: Mapping[str, Any]) -> list[str]:
    """Return the keys in the location of `detail`, without the labels that pydantic gives to a union's members."""
    if detail["type"] == "extra_forbidden":
        return [str(part) for part in detail["loc"]]
    parts = [part for part in detail["loc"] if isinstance(part, str)]
    return [part for part in parts if part.isidentifier() and part not in ("int", "float", "str", "bool")]


def _get_field_names(model: Any, location: tuple[int | str, ...]) -> list[str]:
    for part in location:
        if part in getattr(model, "model_fields", {}):
            annotation = model.model_fields[part].annotation
            model = next((hint for hint in (annotation, *get_args(annotation)) if hasattr(hint, "model_fields")), None)
    return list(getattr(model, "model_fields", {}))
