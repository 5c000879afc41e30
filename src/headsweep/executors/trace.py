"""Records the ATen operators of one trial's forward and backward pass as a program without mutation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from headsweep.executors import operators
from headsweep.executors.function_mode import StepMode
from headsweep.executors.operators import aten
from headsweep.state.tensors import collect_tensors

_METADATA_FUNCTIONS = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement"}
_METADATA_FUNCTIONS |= {"stride", "is_contiguous", "is_floating_point", "is_complex", "element_size", "result_type"}
_METADATA_FUNCTIONS |= {"register_hook", "retain_grad", "broadcast_tensors"}
_FIRST_ARGUMENT_FUNCTIONS = {"to", "type_as", "view_as", "expand_as", "reshape_as", "sum_to_size"}
HOST_READ = "it reads a tensor's value in Python, as `.item()` and `if` do"


@dataclass(frozen=True, slots=True)
class Slot:
    """A reference to a value in a trace."""

    index: int


@dataclass(frozen=True, slots=True)
class TensorLayout:
    """A tensor argument whose values are not read."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Node(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[int | None]
    """The slot of each result."""
    expected: Any
    """The result of a host read, or else the shape and dtype of the first result."""

    def replace_argument(self, index: int, value: Any) -> "Node":
        return self._replace(args=(*self.args[:index], value, *self.args[index + 1 :]))

    def find_slots(self) -> Iterator[int]:
        for argument in (*self.args, *self.kwargs.values()):
            for item in argument if isinstance(argument, list) else [argument]:
                if isinstance(item, Slot):
                    yield item.index


class TraceVariation(IntEnum):
    """The differences allowed between the traces of one stack. Each level also allows those of all lower levels."""

    NONE = 0
    SCALARS = 1
    SHAPES = 2


@dataclass
class Trace:
    nodes: list[Node] = field(default_factory=list)
    layouts: list[TensorLayout] = field(default_factory=list)
    """The layout of each slot. The batch's tensors take the first slots."""
    external_tensors: dict[int, Tensor] = field(default_factory=dict)
    """Maps a slot to its tensor, for tensors that are created outside the step, such as weights and buffers."""
    writes: dict[int, int] = field(default_factory=dict)
    """Maps the slot of each mutated external tensor to the slot of its final value."""
    outputs: list[int | None] = field(default_factory=list)
    failure: str | None = None
    """The reason why the trace cannot be replayed, or None."""

    def find_scalar_index(self, node: Node) -> int | None:
        """Return the index of the float argument of `node` in which the trials of a stack may differ."""
        index, _ = operators.SCALAR_OPERATORS.get(node.operator, (len(node.args), None))
        if index >= len(node.args) or type(node.args[index]) is not float:
            return None
        dtypes = {node.expected[1], self.layouts[node.args[0].index].dtype if type(node.args[0]) is Slot else None}
        is_scaling = node.operator in operators.SCALING_OPERATORS and torch.bfloat16 in dtypes
        return index if is_scaling or dtypes & {torch.float32, torch.float64} else None

    def compute_key(self, variation: TraceVariation) -> str:
        """Return a key that is equal for traces that differ only in tensor values and as `variation` allows."""
        nodes = self.nodes if variation == TraceVariation.NONE else list(map(self._remove_scalar, self.nodes))
        shapes: list[Any] = [layout.shape for layout in self.layouts]
        if variation == TraceVariation.SHAPES:
            # An axis of size 0 or 1 cannot be padded, because operators broadcast or squeeze it.
            nodes, shapes = list(map(_remove_shapes, nodes)), [[min(size, 2) for size in shape] for shape in shapes]
        types = [(layout.dtype, layout.device.type) for layout in self.layouts]
        return repr((nodes, shapes, types, list(self.external_tensors), self.writes, self.outputs))

    def _remove_scalar(self, node: Node) -> Node:
        return node if (index := self.find_scalar_index(node)) is None else node.replace_argument(index, float)


def record_trace(function: Callable[[Any], Sequence[Tensor | None]], batch: Any, writable: Iterable[Tensor]) -> Trace:
    """Record `function(batch)` and undo its writes. `function` may mutate only `batch` and `writable`."""
    recorder = _TraceRecorder(collect_tensors(batch))
    try:
        with recorder, _HostReadDetector(recorder):
            outputs = function(batch)
        return recorder.finish_trace(outputs, writable)
    finally:
        recorder.undo_writes()


def _get_layout(tensor: Tensor) -> TensorLayout:
    return TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def _remove_shapes(node: Node) -> Node:
    args = node.args[:1] if node.operator in operators.SHAPE_OPERATORS else node.args
    args = tuple((x.dtype, x.device) if isinstance(x, TensorLayout) else x for x in args)
    return node._replace(args=args, expected=None) if node.outputs else node


def _is_plain_copy(target: Tensor, source: Any) -> bool:
    is_tensor = isinstance(source, Tensor)
    return is_tensor and all(getattr(target, name) == getattr(source, name) for name in ("shape", "dtype", "device"))


def _get_view_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _TraceRecorder(TorchDispatchMode):
    """Records operators. Tensors are identified by their memory, so all aliases of a weight share a slot."""

    def __init__(self, batch: list[Tensor]) -> None:
        super().__init__()
        self.trace = Trace()
        self.consumed: set[int] = set()
        """The ids of the tensors that operators have received."""
        self.host_read_count = 0
        self._slots: dict[int, dict[tuple[Any, ...], int]] = defaultdict(dict)
        """Maps a storage address and a view key to a slot. A write to the storage removes its entries."""
        self._internal_addresses: set[int] = set()
        self._written_addresses: set[int] = set()
        self._undo_log: list[tuple[Tensor, Tensor]] = []
        self._retained_objects: list[Any] = [batch]  # Retaining objects prevents the reuse of their addresses and ids.
        for tensor in batch:
            self._define_slot(tensor, is_new_storage=True)

    def record_failure(self, reason: str) -> None:
        """Record `reason` without raising, because user code could catch an exception."""
        self.trace.failure = self.trace.failure or reason

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # `_HostReadDetector` must not intercept the recorder's reads.
            # Fused GPU dropout is recorded as a random mask and a multiplication, so that trials can share the mask.
            if operator is aten.native_dropout.default:
                mask = self._record_call(operator, (args[0], float(args[1]), args[2]), {})[1]
                scale = 1.0 if args[2] is False else 1 / (1 - args[1]) if args[1] < 1 else 0.0
                return self._record_masking(args[0], mask, scale), mask
            if operator is aten.native_dropout_backward.default:
                return self._record_masking(*args)
            return self._record_call(operator, args, kwargs or {})

    def _record_masking(self, tensor: Tensor, mask: Tensor, scale: float) -> Tensor:
        return self._record_call(aten.mul.Tensor, (self._record_call(aten.mul.Tensor, (tensor, mask), {}), scale), {})

    def _record_call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = collect_tensors((args, kwargs))
        self.consumed.update(map(id, inputs))
        if any(tensor.layout != torch.strided or tensor.is_complex() for tensor in inputs):
            self.record_failure("it uses a sparse or complex tensor")
        mutated = list(_find_mutated_tensors(operator, args, kwargs))
        for tensor in mutated:
            if tensor.layout != torch.strided or _get_address(tensor) not in self._internal_addresses:
                self._undo_log.append((tensor, tensor.clone()))
        functional = operators.get_functional_form(operator)
        is_alias = operator in (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
        if not is_alias and functional not in operators.SUPPORTED_OPERATORS:
            self.record_failure(f"it uses the operator {operator}, which stacks do not support")
        if self.trace.failure or is_alias:
            if operator is aten.lift_fresh.default and not self.trace.failure:
                self._add_constant(args[0])
            return operator(*args, **kwargs)
        is_template = operator in operators.TEMPLATE_OPERATORS
        encoded = tuple(self._encode_argument(value, is_template and index == 0) for index, value in enumerate(args))
        encoded_kwargs = {name: self._encode_argument(value) for name, value in kwargs.items()}
        result = operator(*args, **kwargs)
        self._retained_objects.append((inputs, result))
        if operator in operators.HOST_READS:
            self.host_read_count += 1
            self.trace.nodes.append(Node(operator, encoded, encoded_kwargs, [], result))
            return result
        results = list(result) if isinstance(result, tuple | list) else [result]
        if any(tensor is not None and tensor.layout != torch.strided for tensor in results):
            self.record_failure("it uses a sparse tensor")
            return result
        for tensor in mutated:  # All other views of the storage are now stale.
            self._slots[_get_address(tensor)].clear()
            self._written_addresses.add(_get_address(tensor))
        if operator is aten.native_batch_norm.default and args[3] is not None:
            results += mutated or [None, None]
        input_addresses = set(map(_get_address, inputs))
        outputs = [None if x is None else self._define_slot(x, _get_address(x) not in input_addresses) for x in results]
        first = next(tensor for tensor in results if tensor is not None)
        if operator is aten.copy_.default and _is_plain_copy(*args[:2]):
            functional, encoded, encoded_kwargs = aten.alias.default, encoded[1:2], {}  # Autograd copies each gradient.
        self.trace.nodes.append(Node(functional, encoded, encoded_kwargs, outputs, (first.shape, first.dtype)))
        return result

    def finish_trace(self, outputs: Sequence[Tensor | None], writable: Iterable[Tensor]) -> Trace:
        trace = self.trace
        if trace.failure:
            return trace
        trace.outputs = [None if tensor is None else self._find_slot(tensor) for tensor in outputs]
        writable_views = set(map(_get_view_key, writable))
        for slot, tensor in list(trace.external_tensors.items()):
            if _get_address(tensor) in self._written_addresses:
                trace.writes[slot] = self._find_slot(tensor)
                if _get_view_key(tensor) not in writable_views:
                    self.record_failure("it mutates a tensor that is not an attribute of the trainer or the model")
        read_slots = {*trace.outputs, *trace.writes.values(), *(x for node in trace.nodes for x in node.find_slots())}
        allocation = aten.new_empty_strided.default
        trace.nodes = [node for node in trace.nodes if node.operator is not allocation or node.outputs[0] in read_slots]
        return trace

    @torch.no_grad()
    def undo_writes(self) -> None:
        for tensor, previous in reversed(self._undo_log):
            tensor.copy_(previous)

    def _encode_argument(self, value: Any, is_template: bool = False) -> Any:
        if isinstance(value, Tensor):
            if is_template and _get_address(value) not in self._internal_addresses and value.numel():
                self._find_slot(value)  # An external tensor that is overwritten needs a slot for the write.
            if is_template or not value.numel():
                return _get_layout(value)
            return Slot(self._find_slot(value))
        if isinstance(value, torch.Generator):
            self.record_failure("it uses a custom torch.Generator")
        return [self._encode_argument(item) for item in value] if isinstance(value, list | tuple) else value

    def _find_slot(self, tensor: Tensor) -> int:
        address = _get_address(tensor)
        if (slot := self._slots[address].get(_get_view_key(tensor))) is not None:
            return slot
        if address in self._internal_addresses or address in self._written_addresses:
            self.record_failure("it writes to part of a tensor in place")
        slot = self._define_slot(tensor, is_new_storage=False)
        self.trace.external_tensors[slot] = tensor.detach()
        return slot

    def _add_constant(self, tensor: Tensor) -> None:
        """Register `tensor` as a constant, because `torch.tensor(...)` creates it outside the dispatcher."""
        if _get_address(tensor) not in self._slots:
            self._retained_objects.append(tensor)
            self.trace.external_tensors[self._define_slot(tensor, is_new_storage=True)] = tensor.clone()

    def _define_slot(self, tensor: Tensor, is_new_storage: bool) -> int:
        slot = len(self.trace.layouts)
        self.trace.layouts.append(_get_layout(tensor))
        self._slots[_get_address(tensor)][_get_view_key(tensor)] = slot
        if is_new_storage:
            self._internal_addresses.add(_get_address(tensor))
        return slot


def _find_mutated_tensors(operator: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    if operator is aten.native_batch_norm.default and args[5]:
        yield from collect_tensors(args[3:5])
    if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
        for index, argument in enumerate(operator._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                yield from collect_tensors(args[index] if index < len(args) else kwargs.get(argument.name))


class _HostReadDetector(StepMode):
    """Detects reads of tensor values that bypass the dispatcher, as `tolist`, `numpy` and `print` do."""

    def __init__(self, recorder: _TraceRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def handle_call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        recorder.consumed.clear()
        host_read_count = recorder.host_read_count
        result = function(*args, **kwargs)
        if name not in _METADATA_FUNCTIONS:
            inputs = collect_tensors(args[:1] if name in _FIRST_ARGUMENT_FUNCTIONS else (args, kwargs))
            outputs = collect_tensors(result)
            is_consumed = recorder.consumed.union(map(id, outputs)).issuperset(map(id, inputs))
            is_recorded = result is None or outputs or recorder.host_read_count > host_read_count
            if inputs and not (is_consumed and is_recorded):
                recorder.record_failure(f"it reads a tensor's value in Python, with `{name}`")
        return result
