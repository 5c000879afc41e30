"""Applies the dropout between an RNN's layers with PyTorch's random number generator instead of cuDNN's.

cuDNN has one dropout state per device, which all trials would share. Reseeding rebuilds it and synchronizes the GPU.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RNN_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

warnings.filterwarnings("ignore", "RNN module weights are not part")  # cuDNN copies one layer's weights for each call.


def create_rnn_mode(model: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    has_dropout = any(isinstance(x, nn.RNNBase) and x.dropout and x.num_layers > 1 for x in model.modules())
    return LayerwiseRnnMode() if has_dropout and device.type == "cuda" else nullcontext()


class LayerwiseRnnMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in RNN_FUNCTIONS or kwargs:
            return function(*args, **(kwargs or {}))
        input_count = 1 if isinstance(args[3], bool) else 2  # A packed sequence also has its batch sizes.
        output, *batch_sizes = args[:input_count]
        hidden, weights, has_biases, layer_count, rate, is_training, *options = args[input_count:]
        is_lstm = not isinstance(hidden, Tensor)
        initial_states = zip(*(x.chunk(layer_count) for x in (hidden if is_lstm else [hidden])), strict=True)
        final_states: list[list[Tensor]] = []
        for state, layer_weights in zip(initial_states, batched(weights, len(weights) // layer_count), strict=True):
            output = torch.dropout(output, rate, is_training) if final_states else output
            settings = layer_weights, has_biases, 1, 0.0, is_training, *options
            output, *final_state = function(output, *batch_sizes, state if is_lstm else state[0], *settings)
            final_states.append(final_state)
        return output, *map(torch.cat, zip(*final_states, strict=True))
