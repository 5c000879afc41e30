"""Tests that each batched operator matches a loop over the trials, in the forward and in the backward pass."""

import gc
import weakref
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from headsweep.executors import operators
from headsweep.executors.padding import UnstackableError, stack_rows
from headsweep.executors.stack import Stack
from headsweep.executors.trace import TraceVariation, record_trace
from headsweep.state.tensors import clone_batch, collect_tensors, map_tensors

ROW_COUNT = 3
BATCH_NORM = torch.ops.aten.native_batch_norm.default
LABELS = torch.tensor([0, 2, 1, 2])
INDICES = torch.tensor([[0, 2], [1, 1], [2, 0], [0, 1]])
UNARY = "abs neg exp log log1p sqrt rsqrt reciprocal sin cos erf relu tanh sigmoid square sum mean max min std var"
ACTIVATIONS = (F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.hardtanh, F.mish, F.normalize)
LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy)
# Each function takes two (4, 3) tensors with values in (0, 1). Together they cover every batchable operator.
FUNCTIONS = [
    *(lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()),
    *(lambda x, y, function=function: function(x - y) for function in ACTIVATIONS),
    *(lambda x, y, f=f, r=r: f(x, y.detach(), reduction=r) for f in LOSSES for r in ("mean", "sum", "none")),
    lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach(), pos_weight=y[0].detach()),
    lambda x, y: F.cross_entropy(x, LABELS) + F.cross_entropy(x, LABELS, ignore_index=2, reduction="sum"),
    lambda x, y: F.cross_entropy(x, LABELS, ignore_index=0) + F.smooth_l1_loss(x, y.detach(), beta=0.2),
    lambda x, y: F.cross_entropy(x, LABELS, reduction="none", ignore_index=1),
    lambda x, y: F.cross_entropy(x, LABELS, y[0].detach(), reduction="sum"),
    lambda x, y: F.cross_entropy(x, LABELS, y[0].detach(), ignore_index=1, label_smoothing=0.1),
    lambda x, y: (x + y) * (x - y) / y + (1 - x) * 2 + torch.ops.aten.add.Scalar(x, 1.5) / 3,
    lambda x, y: torch.lerp(x, y, y) + torch.maximum(x, y) + torch.minimum(x, y) + x.clamp(0.3, 0.6) + x.clamp_min(0.5),
    lambda x, y: torch.where((x > y) & ~(x < y) & (x != 1) & (x <= 1) & (x >= 0), x, y).masked_fill(x.isnan().any(), 0),
    lambda x, y: x.sum(0) + x.mean(0) + x.amax(0) + x.amin(0) + x.max(0).values + x.logsumexp(0) + x.argmax(0),
    lambda x, y: x.cumsum(0).flip(1).softmax(1) + x.log_softmax(0),
    lambda x, y: F.linear(x, y, y[:, 0]) @ (x @ y[0]) + x[0] @ y[0],
    lambda x, y: x.view(2, 2, 3) @ y.view(2, 3, 2) + F.linear(x.view(2, 2, 3).transpose(0, 1), y[:2]),
    lambda x, y: x[None].permute(2, 0, 1).squeeze(1)[1:, 0].expand(2, 2).repeat(1, 2).double(),
    lambda x, y: torch.cat([*x.split(2), torch.stack(y.unbind())]) + F.pad(x, (0, 0, 2, 2)),
    lambda x, y: x.gather(1, INDICES).sum() + x.index_select(0, LABELS) + x[LABELS] + x[y > 0.5].sum(),
    lambda x, y: x.scatter(1, LABELS[:, None], 0.5) + torch.empty_like(x).copy_(y) + torch.ops.aten.alias(x),
    lambda x, y: F.embedding(INDICES, x) + F.embedding(INDICES, y, padding_idx=0),
    lambda x, y: F.batch_norm(x, y[0].detach().clone(), y[1].detach().clone(), y[2], y[3], training=True),
    lambda x, y: F.batch_norm(x, y[0].detach(), y[1].detach(), y[2], y[3], training=False),
    lambda x, y: F.batch_norm(x, None, None, training=True),
    lambda x, y: F.layer_norm(x, (3,), y[0], y[1]) + F.layer_norm(x.t(), (4,)).t(),
    lambda x, y: F.conv1d(x[None], y.view(2, 2, 3), y[0, :2], padding=1, groups=2),
    lambda x, y: F.max_pool2d(F.conv2d(x.view(1, 1, 4, 3), y.view(3, 1, 2, 2), y[0], padding=1), 2),
    lambda x, y: F.avg_pool2d(x.view(1, 1, 4, 3), 2, padding=1),
]


class CallCollector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.setdefault(operators.get_functional_form(operator), []).append((clone_batch(args), kwargs or {}))
        return operator(*args, **(kwargs or {}))


@cache
def collect_calls():
    """Return the recorded arguments of each operator that FUNCTIONS and their gradients dispatch."""
    generator, collector = torch.Generator().manual_seed(0), CallCollector()
    for function in FUNCTIONS:
        x, y = (torch.rand(4, 3, generator=generator).clamp(0.05, 0.95).requires_grad_() for _ in range(2))
        with collector:
            output = function(x, y)
            output.backward(torch.ones_like(output).cumsum(0) if output.ndim else None)
    return collector.calls


def create_trial_variants(tensor, generator):
    """Return a distinct valid variant of `tensor` per trial: scaled floats, or permuted integers and booleans."""
    tensor = tensor.detach()
    if tensor.is_floating_point():
        return torch.stack(
            [tensor * (0.5 + 0.5 * torch.rand(tensor.shape, generator=generator)) for _ in range(ROW_COUNT)]
        )
    return torch.stack([tensor.roll(row, 0) if tensor.ndim else tensor for row in range(ROW_COUNT)])


def assert_batched_operator_matches_loop(operator, args, kwargs, is_batched, seed):
    function, generator = operators.get_implementation(operator), torch.Generator().manual_seed(seed)
    tensors = [tensor.detach() for tensor in collect_tensors(args)]
    values = [create_trial_variants(x, generator) if flag else x for x, flag in zip(tensors, is_batched, strict=True)]

    def call_with_tensors(function, *row):
        remaining = iter(row)
        return collect_tensors(function(*map_tensors(lambda _: next(remaining), args), **kwargs))

    def run_kernel(*arguments, **options):
        """Return the output of `operator` and, for batch norm, the updated running statistics, as `Stack` does."""
        arguments = clone_batch(arguments)
        return operator(*arguments, **options), arguments[3:5] if operator is BATCH_NORM else ()

    actual = torch.vmap(partial(call_with_tensors, function), tuple(0 if flag else None for flag in is_batched))(
        *values
    )
    rows = ([x[row] if flag else x for x, flag in zip(values, is_batched, strict=True)] for row in range(ROW_COUNT))
    expected = [
        torch.stack(column) for column in zip(*(call_with_tensors(run_kernel, *row) for row in rows), strict=True)
    ]
    for left, right in zip(actual, expected, strict=True):
        if right.numel():
            torch.testing.assert_close(left, right, rtol=1e-4, atol=1e-4, check_dtype=False, equal_nan=True)


@pytest.mark.parametrize("operator", sorted(operators.BATCHABLE_OPERATORS, key=str), ids=str)
@settings(max_examples=20)
@given(data=st.data())
def test_batching_rule_equals_loop(operator, data):
    args, kwargs = data.draw(st.sampled_from(collect_calls()[operator]))
    may_batch = [
        index not in operators.BATCHABLE_OPERATORS[operator] and bool(tensor.numel())
        for index, argument in enumerate(args)
        for tensor in collect_tensors(argument)
    ]
    # The running statistics are per trial, so they are always batched.
    if operator is BATCH_NORM and args[3] is not None:
        is_batched = [data.draw(st.booleans()) for _ in may_batch[:-2]] + [True, True]
    else:
        flags = st.tuples(*(st.booleans() if flag else st.just(False) for flag in may_batch))
        is_batched = list(data.draw(flags.filter(any)))
    # Layer norm's `mean` and `rstd` derive from its input, so the three tensors are batched together.
    if operator is torch.ops.aten.native_layer_norm_backward.default:
        is_batched[1:4] = [any(is_batched[1:4])] * 3
    assert_batched_operator_matches_loop(operator, args, kwargs, is_batched, data.draw(st.integers(0, 99)))


WIDTHS = (2, 5, 3)
# Each function takes a (4, width) and a (width,) tensor. PADDED_FUNCTIONS must cover all operators that allow padding.
PADDED_FUNCTIONS = [
    *(lambda x, y, f=f: f(x) * y for f in (*ACTIVATIONS[:-1], F.relu, torch.tanh, torch.sigmoid, torch.abs, torch.neg)),
    lambda x, y: (1 - x + y - 2) / 3 + torch.ops.aten.add.Scalar(x, 1.5) / (y.square() + 1),
    lambda x, y: torch.ops.aten.div.Scalar(torch.ops.aten.mul.Scalar(x + 1, 2.0), 3.0) + x.sum(1, keepdim=True),
    lambda x, y: F.linear(x, x.t() @ x, y) + (x[None].transpose(1, 2) @ x[None]).permute(0, 2, 1).clone().sum(),
    lambda x, y: F.embedding(INDICES, x) @ (x.t() @ x) + torch.ops.aten.alias(y.double().float()),
    lambda x, y: F.batch_norm(x, None, None, y, y, training=True) * x,
    lambda x, y: F.linear(x.t(), torch.ones(2, 4), torch.ones(2)),
]


@pytest.mark.parametrize("function", PADDED_FUNCTIONS)
def test_padded_stack_equals_each_width_and_keeps_its_padding_zero(function):
    def compute_gradients(x, y, batch):
        output = function(x, y)
        output.square().sum().backward()
        gradients, x.grad, y.grad = [output.detach(), x.grad, y.grad], None, None
        return gradients

    generator = torch.Generator().manual_seed(0)
    inputs = [[torch.randn(*rows, x, generator=generator).requires_grad_() for rows in ((4,), ())] for x in WIDTHS]
    traces = [record_trace(partial(compute_gradients, x, y), [], []) for x, y in inputs]
    assert len({trace.compute_key(TraceVariation.SHAPES) for trace in traces}) == 1 and not traces[0].failure
    expected = zip(*(compute_gradients(x, y, []) for x, y in inputs), strict=True)
    for rows, tensors in zip(Stack(traces).replay_trace([]).outputs, expected, strict=True):
        torch.testing.assert_close(rows, None if rows is None else stack_rows(tensors), rtol=1e-4, atol=1e-4)


def test_padded_functions_cover_every_operator_that_allows_padding():
    with CallCollector() as collector:
        for function in PADDED_FUNCTIONS:
            function(*(torch.rand(*rows, 3).requires_grad_() for rows in ((4,), ()))).square().sum().backward()
    assert (operators.ZERO_PRESERVING_OPERATORS | operators.MASKED_OPERATORS) - set(collector.calls) == set()


SCALAR_FUNCTIONS = [
    lambda x, s: (x * s + s) / s - s + (s - x) + torch.add(x, s, alpha=2),
    lambda x, s: torch.ops.aten.div.Scalar(torch.ops.aten.mul.Scalar(torch.ops.aten.add.Scalar(x, s), s), s),
    lambda x, s: x.abs() ** (s + 1) + x.clamp_min(s) + x.masked_fill(x < 0, s),
    lambda x, s: x * (x > s) + 2 * x * (x >= s) + 4 * x * (x < s) + 8 * x * (x <= s),
    lambda x, s: F.dropout(x, s) + torch.native_dropout(x, s, True)[0],
]


@pytest.mark.parametrize("function", SCALAR_FUNCTIONS)
def test_trials_that_differ_in_a_scalar_share_a_stack(function):
    def compute_gradients(x, scalar, batch):
        output = function(x, scalar)
        output.square().sum().backward()
        gradient, x.grad = x.grad, None
        return [output.detach(), gradient]

    def call_with_fixed_seed(compute):
        torch.manual_seed(0)
        return compute([])

    inputs = [torch.linspace(-1, 1, 21).requires_grad_() for _ in range(ROW_COUNT)]
    steps = [partial(compute_gradients, x, scalar) for x, scalar in zip(inputs, (0.1, 0.3, 0.6), strict=True)]
    traces = [record_trace(step, [], []) for step in steps]
    assert len({trace.compute_key(TraceVariation.SCALARS) for trace in traces}) == 1 and not traces[0].failure
    expected = [torch.stack(column) for column in zip(*map(call_with_fixed_seed, steps), strict=True)]
    torch.testing.assert_close(call_with_fixed_seed(Stack(traces).replay_trace).outputs, expected)


def test_padding_is_rejected_for_broadcast_axis_and_embedding_rows():
    def record_traces(function, shapes):
        return [record_trace(partial(function, torch.ones(shape)), [], []) for shape in shapes]

    traces = record_traces(lambda x, batch: [torch.ones(3) * x], [1, 3])
    assert len({trace.compute_key(TraceVariation.SHAPES) for trace in traces}) == 2
    with pytest.raises(UnstackableError, match="embedding"):
        Stack(record_traces(lambda x, batch: [F.embedding(INDICES, x)], [(3, 2), (5, 2)]))


def test_results_of_a_stack_are_freed_without_garbage_collection():
    traces = [
        record_trace(lambda batch, x=x: [x * batch[0]], [torch.ones(2)], []) for x in (torch.ones(2), torch.ones(2))
    ]
    gc.disable()
    try:
        batch = [torch.ones(2)]
        references = [weakref.ref(batch[0]), weakref.ref(Stack(traces).replay_trace(batch).outputs[0])]
        del batch
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
