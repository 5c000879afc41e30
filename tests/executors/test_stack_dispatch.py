"""Tests that a stacked step reads no tensor on the host, uses one device and has a constant operator count."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from headsweep.executors.adam_pack import AdamPack
from headsweep.executors.stack import Stack
from headsweep.executors.trace import record_trace


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


def log_step_on_meta_device(trial_count):
    """Return the operators that one step dispatches for `trial_count` stacked trials.

    The step runs on the meta device, which raises an error on a device-to-host copy or a cross-device operand.
    """
    batch, traces, models = [torch.randn(16, 4), torch.arange(16) % 3], [], []
    for index in range(trial_count):
        models.append(model := nn.Sequential(nn.Linear(4, 5 + index % 4), nn.ReLU(), nn.Linear(5 + index % 4, 3)))

        def compute_gradients(batch, model=model):
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            return [weight.grad for weight in model.parameters()]

        traces.append(record_trace(compute_gradients, batch, []))
    stack, columns = Stack(traces), list(zip(*(model.parameters() for model in models), strict=True))
    weights = [[weight.detach().to("meta") for weight in column] for column in columns]
    states = [[{"step": torch.ones(()), "exp_avg": x, "exp_avg_sq": x} for x in column] for column in weights]
    pack = AdamPack([torch.optim.AdamW(model.parameters()).param_groups[0] for model in models], weights, states)
    resident_tensors = dict(zip(map(stack.find_unwritten_slot, columns), pack.weights, strict=True))
    with OperatorLog() as log:
        pack.step(stack.replay_trace([tensor.to("meta") for tensor in batch], resident_tensors).outputs)
    return log.operators


def test_step_dispatches_the_same_operators_for_8_and_256_trials_on_one_device():
    operators = log_step_on_meta_device(8)
    assert torch.ops.aten.bmm.default in operators and operators == log_step_on_meta_device(256)
