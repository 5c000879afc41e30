"""The ATen operators that a stack may replay. test_operators.py compares each batching rule with a loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
SHORT_AXIS_LENGTH = 16
_NO_REDUCTION, _MEAN = 0, 1  # The codes of ATen's `reduction` arguments.


def _resolve_operators(names: str) -> set[Any]:
    pairs = (name.partition(".") for name in names.split())
    return {getattr(getattr(aten, name), overload or "default") for name, _, overload in pairs}


BATCHABLE_OPERATORS: dict[Any, tuple[int, ...]] = dict.fromkeys(
    _resolve_operators(
        """
        abs neg exp log log1p sqrt rsqrt reciprocal sin cos sgn erf pow.Tensor_Scalar clamp clamp_min
        relu threshold_backward tanh tanh_backward sigmoid sigmoid_backward gelu gelu_backward silu silu_backward
        elu elu_backward leaky_relu leaky_relu_backward softplus softplus_backward hardtanh hardtanh_backward
        mish mish_backward add.Tensor add.Scalar sub.Tensor rsub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar
        lerp.Tensor maximum minimum where.self masked_fill.Scalar logical_and bitwise_and.Tensor bitwise_not
        eq.Scalar eq.Tensor ne.Scalar lt.Scalar lt.Tensor le.Scalar gt.Scalar gt.Tensor ge.Scalar isnan any
        sum sum.dim_IntList mean mean.dim amax amin max max.dim min argmax var.correction std.correction
        linalg_vector_norm logsumexp cumsum flip
        _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
        mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
        binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
        nll_loss_forward nll_loss_backward mm addmm bmm mv dot
        view _unsafe_view t transpose.int permute expand squeeze.dim unsqueeze select.int select_backward
        slice.Tensor slice_backward split.Tensor unbind.int cat stack repeat clone _to_copy copy_ constant_pad_nd alias
        gather scatter.src scatter.value scatter_add index_select index_add index.Tensor index_put
        embedding embedding_dense_backward
        native_batch_norm native_batch_norm_backward native_layer_norm native_layer_norm_backward
        convolution convolution_backward max_pool2d_with_indices max_pool2d_with_indices_backward
        avg_pool2d avg_pool2d_backward
        """
    ),
    (),
)
"""For each operator, the indices of the arguments that must be the same tensor for all trials."""
# Argument 1 must be shared: `vmap` cannot batch a boolean mask, and it adds an offset to batched indices, which breaks
# `padding_idx`.
BATCHABLE_OPERATORS |= dict.fromkeys(
    _resolve_operators("embedding embedding_dense_backward index.Tensor index_put"), (1,)
)

TEMPLATE_OPERATORS = _resolve_operators(
    """
    empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided new_zeros new_ones
    new_full zero_ fill_.Scalar copy_ bernoulli_.float native_dropout normal_ uniform_
    """
)
"""Operators that read only the shape, strides and dtype of their first argument."""
FACTORIES = _resolve_operators("empty.memory_format zeros ones full scalar_tensor eye")
FACTORIES |= _resolve_operators("arange arange.start arange.start_step rand randn randint randint.low randperm")
HOST_READS = _resolve_operators("_local_scalar_dense equal")
_SCALAR_ARITHMETIC = """
    mul.Tensor mul.Scalar div.Tensor div.Scalar add.Tensor add.Scalar sub.Tensor rsub.Scalar pow.Tensor_Scalar
    clamp_min gt.Scalar ge.Scalar lt.Scalar le.Scalar
    """
SCALAR_OPERATORS: dict[Any, tuple[int, Callable[..., Tensor] | None]] = {
    **{x: (1, getattr(torch, x.overloadpacket.__name__)) for x in _resolve_operators(_SCALAR_ARITHMETIC)},
    aten.masked_fill.Scalar: (2, lambda input, mask, value: torch.where(mask, value, input)),
    aten.bernoulli_.float: (1, None),
    aten.native_dropout.default: (1, None),
}
"""Maps an operator to the index of its per-trial float argument and to a function that takes a tensor at that index."""
SCALING_OPERATORS = _resolve_operators("mul.Tensor mul.Scalar div.Tensor div.Scalar bernoulli_.float native_dropout")
"""Operators whose scalar may vary by trial for a bf16 tensor, because they compute in fp32.

The other SCALAR_OPERATORS support per-trial scalars only for fp32 and fp64 tensors.
"""
SHAPE_OPERATORS = _resolve_operators("view _unsafe_view expand")
"""Operators whose second argument is the shape of their result."""
ZERO_PRESERVING_OPERATORS = _resolve_operators(
    """
    t transpose.int permute unsqueeze squeeze.dim view _unsafe_view clone alias _to_copy
    mm addmm bmm sum sum.dim_IntList mul.Tensor mul.Scalar
    embedding embedding_dense_backward abs neg sgn relu threshold_backward tanh tanh_backward gelu gelu_backward silu
    silu_backward elu elu_backward leaky_relu leaky_relu_backward mish mish_backward sigmoid_backward softplus_backward
    """
)
"""Operators for which zero-padded arguments give a zero-padded result whose other elements are unchanged."""
MASKED_OPERATORS = _resolve_operators(
    """
    add.Tensor add.Scalar sub.Tensor rsub.Scalar div.Tensor div.Scalar pow.Tensor_Scalar sigmoid softplus expand
    hardtanh hardtanh_backward native_batch_norm native_batch_norm_backward
    """
)
"""Operators for which zero padding changes no unpadded element, but whose result's padding must be reset to 0."""
SUPPORTED_OPERATORS = {*BATCHABLE_OPERATORS, *TEMPLATE_OPERATORS, *FACTORIES, *HOST_READS}


def get_functional_form(operator: Any) -> Any:
    """Return the out-of-place overload of an in-place operator, or else `operator`."""
    name, _, overload = operator.__name__.partition(".")
    if operator in TEMPLATE_OPERATORS or not name.endswith("_"):
        return operator
    return getattr(getattr(aten, name[:-1], None), overload, operator)


def _run_batch_norm(input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    """Return the batch norm outputs and updated copies of `mean` and `variance`.

    The kernel mutates the running statistics in place, although its schema does not declare the mutation.
    """
    statistics = [] if mean is None else [mean.clone(), variance.clone()]
    return *torch.native_batch_norm(input, weight, bias, *(statistics or (None, None)), *settings), *statistics


def _run_copy(template: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(template.dtype).expand(template.shape)


def _run_view(input: Tensor, shape: list[int]) -> Tensor:
    """Reshape `input`, whose strides may differ from the recorded ones. A replay never writes through a view."""
    return input.reshape(shape)


# vmap's own rules for the following operators are several times slower on small tensors.


def _run_addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    if scales:
        return torch.addmm(bias, left, right, **scales)
    return _FusedAddmm.apply(bias, left, right) if left.dtype == torch.bfloat16 else torch.mm(left, right) + bias


class _FusedAddmm(torch.autograd.Function):
    """A batched `addmm` that rounds only the final sum.

    The batching rule of `vmap` also rounds the matrix product, which changes ReLU masks in bf16.
    """

    @staticmethod
    def forward(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return torch.addmm(bias, left, right)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        """A stack replays the recorded backward pass, so this function is never differentiated."""

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *tensors: Tensor) -> tuple[Tensor, int]:
        pairs = zip(tensors, axes, strict=True)
        bias, left, right = (x.expand(info.batch_size, *x.shape) if i is None else x.movedim(i, 0) for x, i in pairs)
        return torch.baddbmm(bias[:, *[None] * (3 - bias.ndim)], left, right), 0


def _run_log_softmax(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Compute log-softmax, transposing `input` if its last axis is too short for the kernel to vectorize."""
    if input.ndim != 2 or dim % 2 != 1 or input.shape[1] >= SHORT_AXIS_LENGTH:
        return aten._log_softmax(input, dim, half_to_float)
    return input.t().log_softmax(0).t()


def _run_log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return gradient - output.exp() * gradient.sum(dim, keepdim=True)


def _run_nll_loss(input: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    if input.ndim != 2 or weight is not None or reduction == _NO_REDUCTION:
        return aten.nll_loss_forward(input, target, weight, reduction, ignore_index)
    is_counted = target != ignore_index
    total = -input.gather(1, (target * is_counted)[:, None])[:, 0].where(is_counted, 0).sum()
    count = is_counted.sum().to(input.dtype)
    return total / count if reduction == _MEAN else total, count


def _run_nll_loss_backward(gradient: Tensor, input: Tensor, target: Tensor, *settings: Any) -> Tensor:
    weight, reduction, ignore_index, count = settings
    if input.ndim != 2 or weight is not None or reduction == _NO_REDUCTION:
        return aten.nll_loss_backward(gradient, input, target, *settings)
    classes = torch.arange(input.shape[1], device=input.device)
    is_selected = (target[:, None] == classes) & (target != ignore_index)[:, None]
    return torch.where(is_selected, -gradient / count if reduction == _MEAN else -gradient, 0)


def _run_smooth_l1_backward(gradient: Tensor, input: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    slope = ((input - target) / beta).clamp(-1, 1) if beta else (input - target).sign()
    return slope * (gradient / input.numel() if reduction == _MEAN else gradient)


_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _run_batch_norm,
    aten.copy_.default: _run_copy,
    aten.addmm.default: _run_addmm,
    aten._log_softmax.default: _run_log_softmax,
    aten._log_softmax_backward_data.default: _run_log_softmax_backward,
    aten.nll_loss_forward.default: _run_nll_loss,
    aten.nll_loss_backward.default: _run_nll_loss_backward,
    aten.smooth_l1_loss_backward.default: _run_smooth_l1_backward,
    aten.view.default: _run_view,
    aten._unsafe_view.default: _run_view,
}


def get_implementation(operator: Any) -> Callable[..., Any]:
    return _IMPLEMENTATIONS.get(operator, operator)
