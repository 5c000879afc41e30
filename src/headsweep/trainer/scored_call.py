"""A JSON-serializable record of the module call that produced a checkpoint's score, which a predictor replays."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import Tensor, nn

from headsweep.core.errors import InputError
from headsweep.state.object_graph import find_objects, is_shared_data

CALL = "__call__"
SINGLE_INPUT, SINGLE_OUTPUT = "input", "output"


@dataclass(frozen=True)
class ScoredCall:
    module: str = "model"
    """The module's path from `model` or from the trainer, such as `self.ema`."""
    method: str = CALL
    arguments: dict[str, Any] = field(default_factory=lambda: {"0": {"input": SINGLE_INPUT}})
    """The call's arguments by position or keyword, each encoded as `{kind: content}`.

    The kind is `input`, `attribute`, `value`, `list`, `tuple` or `dict`.
    """

    @property
    def input_names(self) -> list[str]:
        return list(dict.fromkeys(_find_input_names({"dict": self.arguments})))

    def bind(self, trainer: Any, model: nn.Module) -> Callable[..., Any]:
        """Return a function that replays this call on `model`, and takes its inputs in `input_names` order."""
        objects = index_objects(trainer, model)
        if self.module not in objects:
            raise InputError(f"The restored trainer has no {self.module}, which was scored. Create it in `model`.")
        module = objects[self.module].eval()
        return module if self == ScoredCall(self.module) else _BoundCall(module, self, objects)


class _BoundCall(nn.Module):
    def __init__(self, module: nn.Module, call: ScoredCall, objects: dict[str, Any]) -> None:
        super().__init__()
        self.module, self._call, self._find_object = module, call, objects.__getitem__

    def forward(self, *inputs: Tensor) -> Any:
        named_inputs = dict(zip(self._call.input_names, inputs, strict=True))
        arguments = self._decode_argument({"dict": self._call.arguments}, named_inputs)
        positional = [arguments.pop(key) for key in list(arguments) if key.isdigit()]
        return getattr(self.module, self._call.method)(*positional, **arguments)

    def _decode_argument(self, argument: dict[str, Any], inputs: dict[str, Tensor]) -> Any:
        ((kind, content),) = argument.items()
        if kind == "dict":
            return {key: self._decode_argument(item, inputs) for key, item in content.items()}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(self._decode_argument(item, inputs) for item in content)
        if kind == "attribute":
            return self._find_object(content)
        return inputs[content] if kind == "input" else content


def index_objects(trainer: Any, model: nn.Module) -> dict[str, Any]:
    """Return the modules and tensors that the trainer and the model reference, by path."""
    nodes = find_objects({"model": model, "self": trainer}, is_shared_data)
    return {node.path: node.value for node in nodes if isinstance(node.value, nn.Module | Tensor)}


def flatten_outputs(output: Any, prefix: str = "") -> dict[str, Tensor]:
    """Flatten a tensor, tuple, mapping or dataclass. A tuple's items are named output_0, output_1 and so on."""
    if isinstance(output, Tensor):
        return {prefix or SINGLE_OUTPUT: output}
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    if isinstance(output, Mapping):
        items = [(f"{prefix}.{key}".lstrip("."), value) for key, value in output.items()]
    elif isinstance(output, tuple | list):
        items = [(f"{prefix or SINGLE_OUTPUT}_{index}", value) for index, value in enumerate(output)]
    else:
        return {}
    return {name: tensor for key, value in items for name, tensor in flatten_outputs(value, key).items()}


def select_row_outputs(output: Any, row_count: int) -> dict[str, Tensor]:
    """Return the outputs that have a row for each example, which omits a scalar loss."""
    return {name: x for name, x in flatten_outputs(output).items() if x.ndim and len(x) == row_count}


def _find_input_names(argument: dict[str, Any]) -> Iterator[str]:
    ((kind, content),) = argument.items()
    if kind == "input":
        yield content
    elif kind in ("dict", "list", "tuple"):
        for item in content.values() if kind == "dict" else content:
            yield from _find_input_names(item)
