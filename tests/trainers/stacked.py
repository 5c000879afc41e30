"""Small models with behaviors that a stack must reproduce or detect. `hparam` differs between the trials."""

import itertools
from collections import OrderedDict
from types import MethodType

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import headsweep

NOISE = np.random.default_rng(0)


class ConfigurableNetwork(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.behavior = behavior = params.behavior
        self.first, self.last = nn.Linear(4, 200, bias=behavior != "batch norm"), nn.Linear(200, 1)
        self.middle = {
            "dropout": nn.Dropout(0.3),
            "swept dropout": nn.Dropout(params.hparam),
            "reads rate": nn.Dropout(params.hparam),
            "batch norm": nn.BatchNorm1d(200, momentum=0.3),
            "swept slope": nn.LeakyReLU(params.hparam),
        }.get(behavior, nn.Identity())
        self.branch = nn.Linear(2, 2)
        self.register_buffer(
            "scale", torch.tensor(params.hparam if behavior in ("swept buffer", "buffer on self") else 1.0)
        )
        if behavior == "holds params":
            self.params = params
        elif behavior == "closure":
            self.scale_output = lambda x: x * params.hparam
        elif behavior == "second name":
            self.bias_aliases = [self.last.bias]
        elif behavior == "detached view":
            self.view = self.last.bias.detach()
        elif behavior == "slice of a weight":
            self.view = self.last.weight.detach()[:, :1]
        elif behavior == "copies a weight":
            self.register_buffer("view", torch.zeros(1))
        elif behavior == "transposed weight":
            self.first.weight = nn.Parameter(self.first.weight.detach().t().contiguous().t())
        elif behavior == "stateful gradient hook":
            average = [0.0]
            self.last.bias.register_hook(lambda x: average.append(0.5 * average[-1] + float(x)) or x + average[-1])
        elif behavior == "host read in backward":
            self.last.bias.register_hook(lambda x: x / 100 if abs(x.tolist()[0]) > 1.5 else x)
        elif behavior == "iterator":
            self.count_calls = itertools.count().__next__
        elif behavior == "counts in a closure":
            calls = []
            self.count_calls = lambda: calls.append(None) or len(calls)
        elif behavior == "hook":
            self.last.register_forward_hook(lambda module, inputs, output: output * params.hparam)

    def forward(self, x):
        y = self.last(self.middle(self.first(x)).tanh()) * self.scale
        match self.behavior:
            case "holds params":
                return y * self.params.hparam
            case "closure":
                return self.scale_output(y)
            case "second name":
                return y + 100 * self.bias_aliases[0].detach()
            case "detached view" | "slice of a weight":
                return y + 100 * self.view
            case "copies a weight" if self.training:
                y = y + 100 * (self.last.bias.detach() - self.view)
                self.view.copy_(self.last.bias.detach())
            case "assigns buffer" if self.training:
                self.scale = 0.9 * self.scale + 0.1 * y.detach().abs().mean()
            case "functional dropout":
                return F.dropout(y, 0.2, self.training)
            case "reads rate":
                return F.dropout(y, self.middle.p, self.training)
            case "noise":
                return y + 0.1 * torch.randn_like(y)
            case "attribute on a weight" if self.training:
                self.last.bias.call_count = getattr(self.last.bias, "call_count", 0) + 1
                return y + 0.01 * self.last.bias.call_count
            case "numpy noise":
                return y + 0.1 * np.random.rand()
            case "iterator" | "counts in a closure" if self.training:
                return y + 0.01 * self.count_calls()
            case "shared generator" if self.training:
                return y + NOISE.normal()
            case "rare branch" if x[0, 0] > 0.5:
                return y + self.branch(x[:, :2]).sum(1, keepdim=True)
            case "host":
                return y / max(y.abs().max().item(), 1)
        return y


def clip_gradients_and_step(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if optimizer.state.get(weights[0], {}).get("step") == 12:
        nn.utils.clip_grad_norm_(weights, 0.01)
    torch.optim.Adam.step(optimizer)


class StackTrainer(headsweep.Trainer):
    class Params(headsweep.Params):
        epochs: int = 3
        batch_size: int = 8
        behavior: str = "none"
        hparam: float = 0.1

    metrics = {"dev_loss": headsweep.Metric(), "dev_error": headsweep.Metric()}

    def split(self):
        x = torch.randn(350, 4)
        y = x[:, :1] - x[:, 1:2] ** 2
        return headsweep.Split(TensorDataset(x[:61], y[:61]), TensorDataset(x[61:], y[61:]))

    def model(self, params):
        self.calls, self.gain = 0, 1.0
        model = self.network = ConfigurableNetwork(params)
        self.scale = model.scale if params.behavior == "buffer on self" else 1
        return model

    def loss(self, model, batch, params):
        if params.behavior == "counts" and batch[0][0, 0] > 1:
            self.calls += 1
        loss = F.mse_loss(model(batch[0]), batch[1]) * self.scale * self.gain * (1 + self.calls)
        return loss * params.hparam if params.behavior == "reads params" else loss

    def measure(self, model, batch, params):
        return {"dev_error": (model(batch[0]) - batch[1]).abs()[:, 0]}

    def optimizer(self, model, params):
        groups = [{"params": model.first.parameters(), "lr": params.lr / 3}, {"params": model.last.parameters()}]
        match params.behavior:
            case "adam groups":
                return torch.optim.Adam(groups, params.lr, (0.8, 0.9), weight_decay=params.hparam)
            case "wrapped step":
                optimizer = torch.optim.Adam(groups, params.lr)
                optimizer.step = MethodType(clip_gradients_and_step, optimizer)
                return optimizer
            case "extends a group":
                return torch.optim.Adam(model.last.parameters(), params.lr)
            case "sgd":
                return torch.optim.SGD(groups, params.lr, params.hparam)
        return super().optimizer(model, params)

    def scheduler(self, optimizer, params, steps):
        if params.behavior == "extends a group":
            weights, body = optimizer.param_groups[0]["params"], list(self.network.first.parameters())
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step == 11 and weights.extend(body)) or 1)
        if params.behavior in ("one cycle", "wrapped step"):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, params.lr, steps)
        if params.behavior == "random schedule":
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: torch.rand(()).item() * np.random.rand())
        if params.behavior == "restarts Adam":
            return torch.optim.lr_scheduler.LambdaLR(
                optimizer, lambda step: (step == 12 and optimizer.state.clear()) or 1
            )
        return super().scheduler(optimizer, params, steps)

    def schedule(self, params, step, steps):
        if params.behavior == "raises" and params.hparam == 0.2 and step == 13:
            raise ValueError(f"injected schedule failure at step {step}")
        if params.behavior == "schedule reads a weight" and step % 3 == 1:
            return 0.5 + 3 * abs(self.network.last.bias.item())
        return 1e30 if params.behavior == "nan" and params.hparam == 0.2 and step > 10 else 1 - step / steps


class StepHookTrainer(StackTrainer):
    def before_step(self, model, params):
        nn.utils.clip_grad_norm_(model.parameters(), params.hparam)

    def after_step(self, model, params, step):
        match params.behavior:
            case "for one step":
                self.gain = 100 * params.hparam if step == 12 else 1.0
            case "new memory" if step == 12:
                model.last.weight.data = model.last.weight.data * params.hparam
            case "dropout":
                model.last.bias.add_(0.1 * torch.randn(1))


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, self.training)


class MixedWidthTrainer(StackTrainer):
    """A trainer whose first layer has `round(50 * hparam)` units, so that trials differ in their tensor shapes."""

    def model(self, params):
        self.calls, self.gain, self.scale = 0, 1.0, 1
        width, rate = round(params.hparam * 50), params.hparam
        middle = {
            "dropout": nn.Dropout(0.3),
            "swept dropout": nn.Dropout(rate),
            "fused dropout": FunctionModule(lambda x, training: torch.native_dropout(x, rate, training)[0]),
            "batch norm": nn.BatchNorm1d(width),
            "sigmoid": nn.Sigmoid(),
            "layer norm": nn.LayerNorm(width),
            "softmax": nn.Softmax(1),
            "mean": FunctionModule(lambda x, _: x - x.mean(1, keepdim=True)),
            "ones": FunctionModule(lambda x, _: x + torch.ones_like(x)),
        }.get(params.behavior, nn.Identity())
        first = nn.Linear(4, width, bias=params.behavior not in ("batch norm", "softmax", "mean"))
        layers = {"first": first, "middle": middle, "gelu": nn.GELU(), "hidden": nn.Linear(width, 20 - width)}
        layers |= {"dropout": nn.Dropout(0.1 * ("dropout" in params.behavior)), "last": nn.Linear(20 - width, 1)}
        return nn.Sequential(OrderedDict(layers))

    def loss(self, model, batch, params):
        loss = super().loss(model, batch, params)
        return loss + 0.01 * (model.hidden.weight + 1).square().sum() if params.behavior == "penalty" else loss


class ImageTrainer(headsweep.Trainer):
    class Params(StackTrainer.Params):
        epochs: int = 2

    def split(self):
        x = torch.randn(30, 3, 12, 12)
        y = x[:, 0].mean((1, 2))
        return headsweep.Split(TensorDataset(x[:22], y[:22]), TensorDataset(x[22:], y[22:]))

    def model(self, params):
        return nn.ModuleList([nn.Conv2d(3, 8, 3), nn.Linear(8 * 5 * 5, 1)])

    def loss(self, model, batch, params):
        x = F.max_pool2d(model[0](batch[0]), 2)
        x = F.dropout(x, params.hparam, model.training) if params.behavior == "dropout" else x
        if params.behavior == "noise" or (params.behavior == "noise at last" and len(x) == 6):
            x = x + torch.randn_like(x)
        elif params.behavior == "amplifies rounding":
            x = x * (1 + 0.01 * (1e6 * x.detach()).sin())
        elif params.behavior == "writes through a view at last" and len(x) == 6:
            x.view(len(x), -1)[:, :50] *= 0
        elif params.behavior == "writes through data at last" and len(x) == 6:
            x.data.clamp_(max=0.1)
        elif params.behavior == "hook at last" and len(x) == 6 and x.requires_grad:
            x.register_hook(torch.neg)
        elif params.behavior == "aliased dropout at last" and len(x) == 6:
            x = x + 0
            x = x + F.dropout(x, 0.0).relu_()
        is_last = params.behavior == "view_as at last" and len(x) == 6
        x = x.view_as(torch.empty(6, 200)) if is_last else x.view(len(x), -1)
        x = F.dropout(x, params.hparam, model.training)
        return F.mse_loss(model[1](x)[:, 0], batch[1])


class InfiniteInputTrainer(MixedWidthTrainer):
    """A trainer with one infinite input value, which a frozen linear layer and `nn.Tanh` map to finite values."""

    def split(self):
        split = super().split()
        split.train.tensors[0][5, 0] = -torch.inf
        return split

    def model(self, params):
        model = super().model(params)
        model.first.requires_grad_(False)
        model.middle = nn.Tanh()
        return model
