"""Tests that `LayerwiseRnnMode` matches PyTorch's native RNN implementation in outputs and gradients."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from headsweep.state.tensors import collect_tensors
from headsweep.training.rnn_dropout import LayerwiseRnnMode


@pytest.mark.parametrize("module_class", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_bidirectional", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_layerwise_module_has_the_same_outputs_and_gradients(monkeypatch, module_class, is_bidirectional, is_packed):
    module, x = module_class(3, 4, 3, dropout=0.4, bidirectional=is_bidirectional), torch.randn(5, 2, 3)

    def run_module():
        torch.manual_seed(0)
        output, state = module(pack_sequence([x[:, 0], x[:3, 1]]) if is_packed else x)
        tensors = collect_tensors([output.data if is_packed else output, state])
        return tensors, torch.autograd.grad(sum(tensor.sum() for tensor in tensors), list(module.parameters()))

    expected, dropout, rates = run_module(), torch.dropout, []
    monkeypatch.setattr(torch, "dropout", lambda x, rate, training: rates.append(rate) or dropout(x, rate, training))
    with LayerwiseRnnMode():
        torch.testing.assert_close(run_module(), expected)
    assert rates == [0.4, 0.4]
