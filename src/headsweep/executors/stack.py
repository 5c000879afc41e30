"""Replays equal traces of several trials as one batched program, with a row for each trial."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headsweep.executors import operators, padding
from headsweep.executors.padding import UnstackableError
from headsweep.executors.trace import HOST_READ, Node, Slot, TensorLayout, Trace
from headsweep.state.rng import TorchRngState, get_torch_rng_state, set_torch_rng_state

# vmap emits this warning when it loops over an operator that has no batching rule.
warnings.filterwarnings("ignore", "There is a performance drop")


class TraceMismatchError(Exception):
    """The current batch takes a different control flow path than the batch on which the trace was recorded."""


class StackResult(NamedTuple):
    outputs: list[Tensor | None]
    writes: dict[int, Tensor]
    """Maps the slot of each mutated tensor to its new value, which has the shape (trial_count, ...)."""
    rng_states: list[TorchRngState]
    """The state of PyTorch's generators after each trial's step."""


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    node: Node
    released_slots: list[int]
    """The slots that no later instruction reads. Freeing their values keeps the working set in the CPU cache."""


class Stack:
    """A batched program that runs on copies of the trials' tensors. Only `commit_writes` changes the originals."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        first = self._trace = traces[0]
        self._size = len(traces)
        self._constants: dict[int, Tensor] = {}
        self._columns: dict[int, list[Tensor]] = {}
        for slot, tensor in first.external_tensors.items():
            column = [trace.external_tensors[slot] for trace in traces]
            if len({member.data_ptr() for member in column}) == len(column):
                self._columns[slot] = column
            elif slot in first.writes:
                raise UnstackableError("its trials mutate a tensor that they share")
            elif all(member.is_set_to(tensor) for member in column):
                self._constants[slot] = tensor
            else:
                self._columns[slot] = column
        self.written_slots = list(first.writes)
        self._result_slots = [slot for slot in (*first.outputs, *first.writes.values()) if slot is not None]
        self._batched_slots = set(self._columns)
        self._shared_program: list[_Instruction] = []
        """The instructions that run once for all trials, including every host read."""
        self._batched_program: list[_Instruction] = []
        self._unavailable_slots: set[int] = set()
        """The unbatched slots whose shape differs between trials, such as `empty_like` results. None may be read."""
        self._shapes = [[layout.shape for layout in slot] for slot in zip(*(x.layouts for x in traces), strict=True)]
        self._padded_slots = {slot for slot, shapes in enumerate(self._shapes) if len(set(shapes)) > 1}
        self.is_padded = bool(self._padded_slots)
        draws = [[node for node in trace.nodes if _is_random_node(node)] for trace in traces]
        self._draws = draws if any(nodes != draws[0] for nodes in draws) else []
        """Each trial's random operator nodes. Empty if all trials have equal nodes and can share the random values."""
        self._draw_keys = list(map(repr, self._draws))
        read_slots = {*self._result_slots, *(slot for node in first.nodes for slot in node.find_slots())}
        self._drawn_slots = sorted(read_slots.intersection(x for node in draws[0] for x in node.outputs if self._draws))
        self._batched_slots.update(self._drawn_slots)
        for nodes in zip(*(trace.nodes for trace in traces), strict=True):
            if not (self._draws and _is_random_node(nodes[0])):
                self._add_instruction(nodes)
        if not self._unavailable_slots.isdisjoint(read_slots):
            raise UnstackableError("it creates a tensor whose shape varies between trials")
        live_slots = set(self._result_slots)
        for instruction in reversed(self._batched_program):
            instruction.released_slots.extend(set(instruction.node.find_slots()) - live_slots)
            live_slots.update(instruction.released_slots)

    def _add_instruction(self, nodes: Sequence[Node]) -> None:
        node = nodes[0]
        function, outputs = operators.get_implementation(node.operator), [x for x in node.outputs if x is not None]
        is_padded = not self._padded_slots.isdisjoint([*node.find_slots(), *outputs])
        if (index := self._trace.find_scalar_index(node)) is not None and len({x.args[index] for x in nodes}) > 1:
            function, node = self._batch_scalar(nodes, index)
        if is_padded and node.operator in operators.SHAPE_OPERATORS:
            if type(node.args[0]) is not Slot:
                raise UnstackableError("it reshapes an empty tensor whose shape varies between trials")
            node = node.replace_argument(1, list(padding.get_padded_shape(self._shapes[outputs[0]])))
        elif self._batched_slots.isdisjoint(node.find_slots()):
            self._shared_program.append(_Instruction(function, node, []))
            self._unavailable_slots.update(outputs if is_padded else ())
            return
        if node.operator in operators.HOST_READS:
            raise UnstackableError(HOST_READ)
        for index in operators.BATCHABLE_OPERATORS[node.operator]:
            if not self._batched_slots.isdisjoint(node._replace(args=(node.args[index],), kwargs={}).find_slots()):
                raise UnstackableError(f"the indices of {node.operator} come from a weight or a buffer")
        self._batched_program.append(_Instruction(function, node, []))
        self._batched_slots.update(outputs)
        if is_padded and padding.needs_mask(nodes[0], self._shapes[next(node.find_slots())], self._shapes[outputs[0]]):
            for output in sorted(self._padded_slots.intersection(outputs)):
                self._add_masking(output)

    def _batch_scalar(self, nodes: Sequence[Node], index: int) -> tuple[Callable[..., Any], Node]:
        """Return a function and a node in which a (trial_count,) tensor replaces the scalar argument at `index`."""
        node, function = nodes[0], operators.SCALAR_OPERATORS[nodes[0].operator][1]
        assert function is not None  # Random operators run once for each trial.
        layouts = [self._trace.layouts[slot] for slot in (*node.find_slots(), *node.outputs) if slot is not None]
        dtype = torch.float64 if any(layout.dtype == torch.float64 for layout in layouts) else torch.float32
        scalars = torch.tensor([x.args[index] for x in nodes], dtype=dtype, device=layouts[-1].device)
        node = node.replace_argument(index, self._add_batched_constant(scalars))
        if node.args[index + 1 :]:
            node = node._replace(args=node.args[:2], kwargs={"alpha": node.args[2]})
        if layouts[-1].dtype == torch.bfloat16:
            return lambda input, scalar: function(input.float(), scalar), node
        return function, node

    def _add_batched_constant(self, rows: Tensor) -> Slot:
        slot = len(self._trace.layouts) + len(self._constants)
        self._constants[slot] = rows
        self._batched_slots.add(slot)
        return Slot(slot)

    def _add_masking(self, slot: int) -> None:
        layout = self._trace.layouts[slot]
        mask = self._add_batched_constant(padding.create_mask(self._shapes[slot], layout.device))
        node = Node(operators.aten.where.self, (mask, Slot(slot), 0), {}, [slot], (layout.shape, layout.dtype))
        self._batched_program.append(_Instruction(torch.where, node, []))

    def find_unwritten_slot(self, tensors: Sequence[Tensor]) -> int | None:
        """Return the slot whose per-trial tensors are `tensors`, or None if there is none or the step mutates it."""
        slots = (slot for slot, column in self._columns.items() if all(map(Tensor.is_set_to, column, tensors)))
        return next((slot for slot in slots if slot not in self.written_slots), None)

    def has_aliases(self, other_tensors: Sequence[Tensor]) -> bool:
        """Return whether two slots, or a slot and one of `other_tensors`, share a storage."""
        columns = [*self._columns.values(), self._constants.values(), other_tensors]
        storages = [{tensor.untyped_storage().data_ptr() for tensor in column} for column in columns]
        return sum(map(len, storages)) > len(set().union(*storages))

    def gather_tensors(self, existing: dict[Any, Tensor]) -> dict[int, Tensor]:
        """Return stacked (trial_count, ...) copies of the trials' tensors by slot, reusing those in `existing`."""
        return existing | {slot: padding.stack_rows(x) for slot, x in self._columns.items() if slot not in existing}

    @torch.no_grad()
    def replay_trace(self, batch: Sequence[Tensor], resident_tensors: dict[int, Tensor] | None = None) -> StackResult:
        values: dict[int, Any] = dict(enumerate(batch)) | self._constants
        _execute_program(self._shared_program, values)
        rows = {slot: values.pop(slot) for slot in self._batched_slots.intersection(values)}
        drawn_rows, rng_states = self._draw_rows() if self._draws else ({}, [get_torch_rng_state()] * self._size)
        rows |= drawn_rows | (resident_tensors or self.gather_tensors({}))

        def run_row(row: dict[int, Tensor]) -> list[Tensor]:
            values.update(row)
            _execute_program(self._batched_program, values)
            return [values[slot] for slot in self._result_slots]

        results = dict(zip(self._result_slots, torch.vmap(run_row)(rows), strict=True))
        outputs = [None if slot is None else results[slot] for slot in self._trace.outputs]
        return StackResult(outputs, {slot: results[final] for slot, final in self._trace.writes.items()}, rng_states)

    def _draw_rows(self) -> tuple[dict[int, Tensor], list[TorchRngState]]:
        """Run each trial's random operators from the current RNG state. Return the stacked values and final states."""
        initial_state, values, final_states = get_torch_rng_state(), dict[str, dict[int, Tensor]](), {}
        for key, nodes in dict(zip(self._draw_keys, self._draws, strict=True)).items():
            set_torch_rng_state(initial_state)
            _execute_program([_Instruction(node.operator, node, []) for node in nodes], values.setdefault(key, {}))
            final_states[key] = get_torch_rng_state()
        rows = {slot: padding.stack_rows([values[key][slot] for key in self._draw_keys]) for slot in self._drawn_slots}
        return rows, [final_states[key] for key in self._draw_keys]

    @torch.no_grad()
    def commit_writes(self, writes: dict[int, Tensor]) -> None:
        for slot, rows in writes.items():
            padding.copy_rows(self._columns[slot], rows)


def _is_random_node(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in node.operator.tags


def _resolve_argument(argument: Any, values: dict[int, Any]) -> Any:
    if type(argument) is Slot:
        return values[argument.index]
    if type(argument) is TensorLayout:
        return torch.empty_strided(argument.shape, argument.strides, dtype=argument.dtype, device=argument.device)
    return [_resolve_argument(item, values) for item in argument] if type(argument) is list else argument


def _execute_program(program: Sequence[_Instruction], values: dict[int, Any]) -> None:
    for function, node, released_slots in program:
        kwargs = {name: _resolve_argument(value, values) for name, value in node.kwargs.items()}
        result = function(*[_resolve_argument(argument, values) for argument in node.args], **kwargs)
        if not node.outputs:
            if result != node.expected:
                raise TraceMismatchError
        elif isinstance(result, Tensor):
            shape, dtype = node.expected
            # A boolean mask has selected a different number of rows than in the trace.
            if node.operator is operators.aten.index.Tensor and result.shape != shape:
                raise TraceMismatchError
            # An in-place operator keeps the dtype of its first argument, and its functional form may promote it.
            values[node.outputs[0]] = result if result.dtype == dtype else result.to(dtype)  # type: ignore[index]
        else:
            values.update(zip(node.outputs, result, strict=True))  # type: ignore[arg-type]
        for slot in released_slots:
            del values[slot]
