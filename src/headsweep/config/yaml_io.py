"""Reads and writes YAML, with limits on file size, nesting depth and node count."""

import re
from pathlib import Path
from typing import Any

import yaml

from headsweep.core.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_NODES = 100_000  # Nodes are counted after aliases are expanded.


class _SweepYamlLoader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: 1e-3 is a number, and no, 010, 1:30 and dates are text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self._depth = 0
        self._node_count = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, previous_node_count = self.peek_event().start_mark, self._node_count
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _create_yaml_error(f"values are nested more than {MAX_DEPTH} deep", mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        # A recursive alias has no entry in `_sizes` yet, so it counts as `MAX_NODES` and is rejected.
        self._node_count += self._sizes.get(id(node), MAX_NODES) if is_alias else 1
        if self._node_count > MAX_NODES:
            raise _create_yaml_error(f"the file expands to more than {MAX_NODES:,} values", mark)
        self._sizes.setdefault(id(node), self._node_count - previous_node_count)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _reject_duplicate_keys(node)
        return node


class _SweepYamlDumper(yaml.SafeDumper):
    """Quotes each string that `_SweepYamlLoader` would parse as another type."""

    yaml_implicit_resolvers = _SweepYamlLoader.yaml_implicit_resolvers


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _SweepYamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def _create_yaml_error(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _reject_duplicate_keys(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _create_yaml_error("a key must be a scalar", key.start_mark)
        if key.value in lines:
            raise _create_yaml_error(
                f"the key {key.value} repeats line {lines[key.value]}. Remove the duplicate", key.start_mark
            )
        lines[key.value] = key.start_mark.line + 1


def parse_yaml(text: bytes | str, source: str) -> Any:
    try:
        return yaml.load(text, _SweepYamlLoader)
    except yaml.MarkedYAMLError as error:
        problem = error.problem or error.context or "invalid YAML"
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here. Use spaces"
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {problem}.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source}: byte {error.position} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, KeyError, AttributeError, IndexError) as error:  # An explicit tag such as `!!int x` failed.
        raise InputError(f"{source}: a value does not match its YAML tag ({error}).") from None


def dump_yaml(content: dict[str, Any]) -> str:
    return yaml.dump(content, Dumper=_SweepYamlDumper, sort_keys=False, allow_unicode=True)


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: the file is larger than the limit of {MAX_BYTES // 1024} KiB.")
    content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of the form `key: value`, such as `trainer: confhead`.")
    return content
