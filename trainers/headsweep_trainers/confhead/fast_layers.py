"""The head's layers, optimised for bf16 on a GPU. The result equals `head.net(x)`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHANNEL_MULTIPLE = 16  # If the channel count is not a multiple of 16, cuDNN pads the whole batch once per trial.


class _ConvReLU(torch.autograd.Function):
    """Adds the bias and applies the ReLU inside the convolution, which avoids two extra kernel launches."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        output = torch.cudnn_convolution_relu(x, weight, bias, (1, 1), (1, 1), (1, 1), 1)
        context.save_for_backward(x, weight, output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, output = context.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
        output_mask = [context.needs_input_grad[0], True, True]
        return torch.ops.aten.convolution_backward(
            gradient, x, weight, [len(weight)], (1, 1), (1, 1), (1, 1), False, (0, 0), 1, output_mask
        )


def pad_channels(tensor: Tensor, channel_count: int | None = None) -> Tensor:
    """Zero-pad a channels-last `tensor` to `channel_count`, by default the next multiple of `CHANNEL_MULTIPLE`."""
    padding = channel_count - tensor.shape[1] if channel_count else -tensor.shape[1] % CHANNEL_MULTIPLE
    return F.pad(tensor.permute(0, 2, 3, 1), (0, padding)).permute(0, 3, 1, 2) if padding else tensor


def run_layers(net: Any, x: Tensor) -> Tensor:
    """Apply `net` to `x`, which may have zero-padded channels beyond the first layer's input channels."""
    for layer in net[:-1:2]:
        weight = pad_channels(layer.weight.to(x.dtype), x.shape[1])
        x = _ConvReLU.apply(x, weight, layer.bias.to(x.dtype))
    return net[-1](x[:, : net[-1].in_channels])
