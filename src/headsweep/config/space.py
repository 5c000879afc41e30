"""The search space: a sweep's `parameters`, validated against the trainer's `Params` model."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from headsweep.config import entries
from headsweep.config.distributions import Choice, Dimension, Range
from headsweep.config.entries import ParameterSpec
from headsweep.config.schema import MAX_TRIALS
from headsweep.config.validation import format_validation_error, validate
from headsweep.core.errors import InputError, suggest

Values = dict[str, Any]


def get_field_keys(model: type[BaseModel]) -> dict[str, str]:
    """Return each field's key in a sweep file: its alias, such as `lambda` or `model.backbone`, or else its name."""
    return {
        name: field.validation_alias if isinstance(field.validation_alias, str) else name
        for name, field in model.model_fields.items()
    }


class SearchSpace:
    def __init__(self, parameters: Mapping[str, Any], model: type[BaseModel], is_grid: bool = False) -> None:
        self._model = model
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        self._conditions: dict[str, dict[str, list[Any]]] = {}
        self._keys = get_field_keys(model)
        self._fields = {key: model.model_fields[name] for name, key in self._keys.items()}
        if any(map(model.model_config.get, ("populate_by_name", "validate_by_name"))):
            parameters = {self._keys.get(name, name): raw for name, raw in parameters.items()}
        self.epochs_key = self._keys.get("epochs", "epochs")
        parameters = _nest_dotted_names(parameters, self._fields)
        if unknown := [name for name in parameters if name not in self._fields]:
            raise InputError("\n".join(self._format_unknown_parameter(f"parameters.{name}", name) for name in unknown))
        self._paths: dict[str, tuple[str, ...]] = {name: (name,) for name in self._fields}
        """The key path of each value in a trial's parameters. A nested value has a dotted name."""
        self._top_level_keys = list(self._fields)
        self.notes: list[str] = []
        dimensions: dict[str, Dimension] = {}
        for name, entry in list(self._flatten_entries(parameters)):
            key = f"parameters.{name}"
            is_integer = _is_integer_type(self._fields[name].annotation)
            check = partial(self._validate_value, key, name)
            dimensions[name] = entries.build_dimension(key, entry, check, is_integer, is_grid)
            if not (is_integer or entry.distribution) and _has_integer_bounds(dimensions[name]):
                self.notes.append(f"{key} samples floats. For integers, as in W&B, add `distribution: int_uniform`.")
            self._conditions[name] = {
                other: self._parse_allowed_values(f"{key}.when.{other}", other, value)
                for other, value in entry.when.items()
            }
        try:
            order = list(TopologicalSorter(self._conditions).static_order())
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise InputError(f"parameters: the `when` conditions form a cycle: {cycle}.") from None
        self.dimensions = {name: dimensions[name] for name in order if name in dimensions}
        """The dimensions in topological order: each comes after the dimensions that its `when` condition uses."""
        self.swept = [
            name
            for name, dimension in dimensions.items()
            if not isinstance(dimension, Choice) or len(dimension.values) > 1 or self._conditions[name]
        ]
        self._points = {name: dimension.list_values() for name, dimension in self.dimensions.items()}

    def _flatten_entries(self, parameters: Mapping[str, Any]) -> Iterator[tuple[str, ParameterSpec]]:
        for name, raw in parameters.items():
            entry = entries.read_entry(key := f"parameters.{name}", raw)
            if entry.parameters is None:
                yield name, entry
                continue
            model: Any = self._fields[name].annotation
            if entry.model_fields_set != {"parameters"} or not hasattr(model, "model_fields"):
                raise InputError(f"{key}.parameters: must be the only key of a parameter that is a pydantic model.")
            nested_fields = {field_key: model.model_fields[field] for field, field_key in get_field_keys(model).items()}
            self._fields |= {f"{name}.{field_key}": field for field_key, field in nested_fields.items()}
            self._paths |= {f"{name}.{field_key}": (*self._paths[name], field_key) for field_key in nested_fields}
            nested = _nest_dotted_names(entry.parameters, nested_fields)
            for field_key in nested.keys() - nested_fields.keys():
                hint = suggest(field_key, nested_fields)
                raise InputError(f"{key}.parameters.{field_key}: there is no such field. {hint}")
            yield from self._flatten_entries({f"{name}.{field_key}": raw for field_key, raw in nested.items()})

    def get_root_parameter(self, name: str) -> str:
        """Return the top-level trainer parameter that contains the dimension `name`."""
        return self._paths[name][0]

    def flatten_params(self, params: Mapping[str, Any]) -> Values:
        """Return a copy of `params` that also has each nested value under its dotted name, such as `optimizer.lr`."""
        flattened = dict(params)
        for name, (*parents, last) in self._paths.items():
            if parents and isinstance(parent := flattened.get(".".join(parents)), Mapping) and last in parent:
                flattened[name] = parent[last]
        return flattened

    def replace_value(self, params: Mapping[str, Any], name: str, value: Any) -> Values:
        """Return `params` with the dimension `name` set to `value`, which is not validated."""
        return self._nest_values({**params, name: value})

    def _nest_values(self, values: Mapping[str, Any]) -> Values:
        """Nest the dotted names in `values`. Omitted fields keep their value from the parent parameter's default."""
        nested: Values = {}
        for name, value in sorted(values.items(), key=lambda item: len(self._paths[item[0]])):
            (*parents, last), target = self._paths[name], nested
            for depth, parent in enumerate(parents, 1):
                target[parent] = dict(target.get(parent) or self._get_default(".".join(parents[:depth])) or {})
                target = target[parent]
            target[last] = value
        return nested

    def complete_params(self, values: Mapping[str, Any], key: str = "parameters") -> Values:
        """Return `values` completed with the defaults of the omitted parameters.

        Inactive parameters also take their default, so that equivalent configurations compare equal.
        """
        active: Values = {}
        for name in self.dimensions:
            if name in values and self.is_active(name, active):
                active[name] = values[name]
        others = {name: value for name, value in values.items() if name not in self.dimensions}
        return _dump_by_field_key(validate(self._model, self._nest_values(active | others), key))

    def build_starting_point(self, index: int, values: Mapping[str, Any]) -> Values:
        key = f"start_with.{index + 1}"
        leaf_values = dict(self._iterate_leaves(key, values))
        fixed = {name: points[0] for name, points in self._points.items() if points is not None and len(points) == 1}
        explicit = {name: self._validate_value(f"{key}.{name}", name, value) for name, value in leaf_values.items()}
        return self.complete_params(fixed | explicit, key)

    def _iterate_leaves(self, key: str, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            self._require_parameter(f"{key}.{name}", name)
            if isinstance(value, Mapping) and any(path[:-1] == self._paths[name] for path in self._paths.values()):
                yield from self._iterate_leaves(key, {f"{name}.{field_key}": item for field_key, item in value.items()})
            else:
                yield name, value

    def sample_at_quantiles(self, fractions: Iterable[float]) -> Values:
        """Return each dimension's value at its quantile. `fractions` has one item per swept dimension."""
        by_name = dict(zip(self.swept, fractions, strict=False))
        return {name: dimension.compute_quantile(by_name.get(name, 0)) for name, dimension in self.dimensions.items()}

    def generate_samples(self, seed: int) -> Iterator[Values]:
        generator = random.Random(seed)
        while True:
            yield self.sample_at_quantiles(generator.random() for _ in self.swept)

    def is_conditional(self, name: str) -> bool:
        return bool(self._conditions[name])

    def is_active(self, name: str, values: Mapping[str, Any]) -> bool:
        """Return whether `values` satisfy the `when` conditions of `name`, and those use only active parameters."""
        return all(
            self.is_active(other, values) and values.get(other, self._get_default(other)) in allowed
            for other, allowed in self._conditions.get(name, {}).items()
        )

    def __contains__(self, params: Mapping[str, Any]) -> bool:
        values = self.flatten_params(params)
        active = {name: values.get(name) for name in self.dimensions if self.is_active(name, values)}
        with suppress(InputError):  # The trainer may derive the other parameters from the active ones.
            is_in_bounds = all(value in self.dimensions[name] for name, value in active.items())
            return is_in_bounds and self.complete_params(active) == params
        return False

    @property
    def size(self) -> float:
        """The number of combinations, ignoring `when` conditions, or infinity if a range cannot be enumerated."""
        return math.prod(math.inf if points is None else float(len(points)) for points in self._points.values())

    def get_defaults(self) -> Values:
        """Return each parameter's default, or None if it has no default."""
        defaults: Values = dict.fromkeys(self._top_level_keys)
        for name in defaults:
            with suppress(InputError):  # The default may be a placeholder, as in `width: int = None`.
                defaults[name] = self._get_default(name)
        return defaults

    def get_ranges(self) -> dict[str, dict[str, Any]]:
        """Return the bounds of each top-level swept parameter that is a uniform range or lists 3 or more numbers."""
        ranges = {}
        for name in self.swept:
            dimension = self.dimensions[name]
            if name not in self._top_level_keys or (isinstance(dimension, Range) and dimension.prior):
                continue
            if not isinstance(dimension, Choice):
                ranges[name] = {"low": dimension.low, "high": dimension.high, "log": dimension.log, "listed": False}
            elif len(numbers := [value for value in dimension.values if type(value) in (int, float)]) > 2:
                ranges[name] = {"low": min(numbers), "high": max(numbers), "log": False, "listed": True}
        return ranges

    def check_grid(self) -> None:
        hint = "or set `method: bayes` and a `run_cap`."
        for name, points in self._points.items():
            if points is None:
                raise InputError(f"parameters.{name}: a grid cannot enumerate this range. Set `values`, {hint}")
        if self.size > MAX_TRIALS:
            reason = f"the grid has {self.size:,.0f} points, and the limit is {MAX_TRIALS:,}"
            raise InputError(f"parameters: {reason}. List fewer values, {hint}")

    def iterate_grid(self, seed: int) -> Iterator[Values]:
        """Yield every grid point in an order shuffled by `seed`, so that a partial sweep samples the whole space."""
        size = int(self.size)
        for index in random.Random(seed).sample(range(size), size):
            values = {}
            for name, points in self._points.items():
                assert points is not None
                index, position = divmod(index, len(points))
                values[name] = points[position]
            yield values

    def _require_parameter(self, key: str, name: str) -> None:
        if name not in self._fields:
            raise InputError(self._format_unknown_parameter(key, name))

    def _format_unknown_parameter(self, key: str, name: str) -> str:
        hint = f"Did you mean {self._keys[name]}?" if name in self._keys else suggest(name, self._fields)
        return f"{key}: the trainer has no such parameter. {hint}"

    def _get_adapter(self, name: str) -> TypeAdapter[Any]:
        if name not in self._adapters:
            field = self._fields[name]
            annotation: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
            config = None if hasattr(field.annotation, "model_fields") else ConfigDict(allow_inf_nan=False)
            self._adapters[name] = TypeAdapter(annotation, config=config)
        return self._adapters[name]

    def _validate_value(self, key: str, name: str, value: Any) -> Any:
        """Validate `value` for the parameter `name`, and return it as `config.json` stores it."""
        adapter = self._get_adapter(name)
        try:
            parsed = adapter.validate_python(value)
            return (
                _dump_by_field_key(parsed)
                if isinstance(parsed, BaseModel)
                else adapter.dump_python(parsed, mode="json")
            )
        except ValidationError as error:
            hint = " To sweep over a list, write {values: [...]}." if _is_unexpected_list(error, value) else ""
            raise InputError(format_validation_error(error, key) + hint) from None

    def _get_default(self, name: str) -> Any:
        field, (*parents, last) = self._fields[name], self._paths[name]
        if parents and (parent := self._get_default(".".join(parents))):
            return parent[last]
        if field.is_required():
            return None
        return self._validate_value(name, name, field.get_default(call_default_factory=True))

    def _parse_allowed_values(self, key: str, name: str, value: Any) -> list[Any]:
        self._require_parameter(key, name)
        try:
            return [self._validate_value(key, name, value)]
        except InputError:
            if not isinstance(value, list):
                raise
            return [self._validate_value(key, name, item) for item in value]


def _nest_dotted_names(parameters: Mapping[str, Any], fields: Mapping[str, Any]) -> Values:
    """Rewrite `optimizer.lr: ENTRY` as `optimizer: {parameters: {lr: ENTRY}}`, unless a field has that exact name."""
    nested = {name: raw for name, raw in parameters.items() if name in fields}
    for name, raw in parameters.items():
        parent, _, child = str(name).partition(".")
        if name in fields or not (parent in fields and hasattr(fields[parent].annotation, "model_fields")):
            nested.setdefault(name, raw)
            continue
        entry = nested.get(parent, {"parameters": {}})
        if not isinstance(entry, dict) or not isinstance(entry.get("parameters"), dict) or child in entry["parameters"]:
            raise InputError(f"parameters.{name}: {parent} already sets this field. Remove one of the two entries.")
        nested[parent] = entry | {"parameters": entry["parameters"] | {child: raw}}
    return nested


def _dump_by_field_key(model: BaseModel) -> Values:
    """Dump `model` as a dict with the keys that a sweep file uses, so that the result can be validated again."""
    dumped = model.model_dump(mode="json", by_alias=False)
    return {
        key: _dump_by_field_key(value) if isinstance(value := getattr(model, name), BaseModel) else dumped[name]
        for name, key in get_field_keys(type(model)).items()
        if name in dumped
    }


def _has_integer_bounds(dimension: Dimension) -> bool:
    """Return whether `dimension` has integer bounds more than 1 apart. A range from 0 to 1 implies floats."""
    if not isinstance(dimension, Range):
        return False
    return dimension.low % 1 == dimension.high % 1 == 0 and dimension.high - dimension.low > 1


def _is_unexpected_list(error: ValidationError, value: Any) -> bool:
    return isinstance(value, list) and error.errors()[0]["type"].endswith(("_type", "literal_error"))


def _is_integer_type(annotation: Any) -> bool:
    def get_member_types(hint: Any) -> set[Any]:
        if get_origin(hint) is Annotated:
            return get_member_types(get_args(hint)[0])
        return {hint}.union(*map(get_member_types, get_args(hint)))

    return int in get_member_types(annotation) and float not in get_member_types(annotation)
