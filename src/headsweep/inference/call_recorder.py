"""Records the `nn.Module` calls made by a trainer's `measure` or `loss` method."""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headsweep.state.tensors import collect_tensors, get_tensor_versions, map_tensors
from headsweep.trainer.scored_call import CALL, flatten_outputs

LAYOUT_FUNCTIONS = {"to", "type", "type_as", "float", "double", "long", "int", "bool", "cpu", "clone", "detach"}
LAYOUT_FUNCTIONS |= {"contiguous", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "as_tensor"}
LAYOUT_FUNCTIONS |= {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "requires_grad_", "__getitem__"}
LAYOUT_FUNCTIONS |= {"half", "bfloat16", "byte", "short", "view_as", "reshape_as", "t", "T", "mT", "data"}
HOST_READ_FUNCTIONS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}


class LayoutTracker(TorchFunctionMode):
    """Tracks a batch's tensors through casts and changes of layout.

    Comparing values on a sample batch is insufficient, because an operation such as `clamp` may alter only outliers.
    """

    def __init__(self, leaves: list[Tensor]) -> None:
        super().__init__()
        self._tensors = {id(leaf): (leaf, get_tensor_versions([leaf]), index) for index, leaf in enumerate(leaves)}
        self.has_host_read = False

    def get_leaf_index(self, tensor: Tensor) -> int | None:
        """Return None unless `tensor` contains the unchanged values of one of the batch's tensors."""
        _, initial_versions, index = self._tensors.get(id(tensor), (None, None, None))
        return index if initial_versions == get_tensor_versions([tensor]) else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        self.has_host_read |= name in HOST_READ_FUNCTIONS
        if name in LAYOUT_FUNCTIONS and isinstance(result, Tensor) and args and isinstance(args[0], Tensor):
            keys = () if name != "__getitem__" else args[1] if isinstance(args[1], tuple) else args[1:]
            is_full = all(key is None or key is ... or (isinstance(key, slice) and key == slice(None)) for key in keys)
            if is_full and (index := self.get_leaf_index(args[0])) is not None:
                self._tensors[id(result)] = result, get_tensor_versions([result]), index
        return result


@dataclass
class RecordedCall:
    module: nn.Module
    method: str
    arguments: dict[str, Any]
    """The arguments, keyed by keyword or by positional index as a string. Tensors are not copied."""
    values: dict[int, Tensor]
    """A copy of each tensor argument at call time, keyed by the tensor's `id`."""
    rng_state: Tensor
    leaf_indices: dict[int, int | None]
    """Maps the `id` of each tensor argument to the index of its source tensor in the batch, or to None."""
    follows_host_read: bool
    """Whether a function such as `Tensor.item` ran before the call, which may make the call depend on the data."""
    output: Any = None
    nested_calls: list["RecordedCall"] = field(default_factory=list)


def record_calls[Result](
    function: Callable[[], Result], modules: set[nn.Module], tracker: LayoutTracker | None = None
) -> tuple[Result, list[RecordedCall]]:
    """Run `function`, and return its result and its outermost calls to methods of `modules`.

    A call that returns None or only scalars, such as a loss, is replaced by its nested calls.
    A forward hook would miss `model.forward(x)` and `model.predict(x)`, so `sys.setprofile` is used.
    """
    outermost: list[RecordedCall] = []
    active: list[tuple[FrameType, RecordedCall]] = []

    def observe_event(frame: FrameType, event: str, value: Any) -> None:
        if event == "call" and (call := _describe_call(frame, modules, tracker)):
            active.append((frame, call))
        elif event == "return" and active and active[-1][0] is frame:
            call = active.pop()[1]
            siblings = active[-1][1].nested_calls if active else outermost
            tensors = flatten_outputs(value).values()
            if value is None or isinstance(value, int | float) or (tensors and not any(x.ndim for x in tensors)):
                siblings += call.nested_calls
            else:
                call.output, call.nested_calls = map_tensors(Tensor.clone, value), []
                siblings.append(call)

    previous = sys.getprofile()
    sys.setprofile(observe_event)
    try:
        with tracker or nullcontext():
            return function(), outermost
    finally:
        sys.setprofile(previous)


def _describe_call(frame: FrameType, modules: set[nn.Module], tracker: LayoutTracker | None) -> RecordedCall | None:
    code = frame.f_code
    module = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    method = CALL if code is nn.Module.__call__.__code__ else code.co_name
    if not (isinstance(module, nn.Module) and module in modules and hasattr(type(module), method)):
        return None
    names, variadic, keywords, variables = inspect.getargvalues(frame)
    positional = [*(variables[name] for name in names[1 : code.co_argcount]), *variables.get(variadic or "", ())]
    arguments = {str(index): value for index, value in enumerate(positional)}
    arguments |= {name: variables[name] for name in names[code.co_argcount :]} | variables.get(keywords or "", {})
    arguments = map_tensors(lambda tensor: tensor, arguments)  # The callee may mutate a container.
    if not (tensors := collect_tensors(arguments)):
        return None
    values = {id(tensor): tensor.clone() for tensor in tensors}
    leaf_indices = {id(tensor): tracker.get_leaf_index(tensor) for tensor in tensors} if tracker else {}
    follows_host_read = bool(tracker and tracker.has_host_read)
    return RecordedCall(module, method, arguments, values, torch.get_rng_state(), leaf_indices, follows_host_read)
