"""Models, optimizers, schedulers, losses and loaders for the parity tests. This module does not import headsweep.

`state` holds the training script's variables: a namespace in the reference loop, and `self` in a trainer.
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

MODELS = [
    *("mlp", "no gradient", "rare branch", "frozen", "on self", "in place", "lazy", "float64", "complex", "sparse"),
    *("unfrozen late", "new group", "average", "counter", "data as weights", "weight norm"),
    "second optimizer",
    *("dropout", "batch norm", "fine-tuned", "own generator", "global generator", "gradient hook"),
]
SHARD_DEPENDENT_MODELS = MODELS[-6:]  # The last 6 entries of MODELS depend on how a batch is sharded.
OPTIMIZERS = ["default", "momentum", "rmsprop", "state in groups", "lookahead", "lbfgs", "accumulating"]
SCHEDULERS = ["cosine", "numpy", "none", "one cycle", "warm-up", "plateau", "stepped by hand", "set by hand"]
LOSSES = ["mean", "sum", "masked", "zero_grad"]
LOADERS = ["default", "shuffled", "weighted", "counting sampler", "iterable"]

NOISE = np.random.default_rng(5)


def make_dataset(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].sum(1, keepdim=True) + x[:, 3:4].square())


def initialize_state(state):
    # `vectors` is too large to be copied per trial.
    state.vectors = torch.randn(70_000, 8, generator=torch.Generator().manual_seed(3))
    state.rng, state.step_count, state.log = np.random.default_rng(1), 0, []


class ConfigurableNetwork(nn.Module):
    def __init__(self, kind, vectors):
        super().__init__()
        self.kind, self.gain = kind, 1.0
        self.first = nn.LazyLinear(8) if kind == "lazy" else nn.Linear(6, 8, bias=kind != "batch norm")
        self.middle, self.last = nn.Identity(), nn.Linear(8, 1)
        if kind in ("frozen", "fine-tuned"):
            self.middle = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8) if kind == "frozen" else nn.Identity())
            self.middle.append(nn.Dropout(0.3)).eval().requires_grad_(kind == "fine-tuned")
        elif kind in ("dropout", "batch norm"):
            self.middle = nn.Dropout(0.3) if kind == "dropout" else nn.BatchNorm1d(8)
        elif kind in ("unfrozen late", "new group"):
            self.first.requires_grad_(False)
        elif kind == "rare branch":
            self.branch = nn.Linear(8, 8)
        elif kind == "complex":
            self.rotation = nn.Parameter(torch.randn(8, dtype=torch.cfloat))
        elif kind == "sparse":
            self.table = nn.Embedding(40, 8, sparse=True)
        elif kind == "data as weights":
            self.table = nn.Embedding.from_pretrained(vectors[:40], freeze=False)
        elif kind == "weight norm":
            self.middle = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        elif kind == "gradient hook":
            self.last.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))

    def forward(self, x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.kind != "no gradient"):
            hidden = self.middle(self.first(x)).tanh()
        if self.kind == "rare branch" and (branch_mask := x[:, :1] > 1.5).any():
            hidden = torch.where(branch_mask, self.branch(hidden), hidden)
        if self.kind == "complex":
            hidden = (hidden * self.rotation).imag + (hidden * self.rotation).real
        if hasattr(self, "table"):
            hidden = hidden + self.table((x[:, 0].abs() * 10).long().clamp(max=39))
        return self.last(hidden) * self.gain


def make_model(state, params):
    model = ConfigurableNetwork(params.model, state.vectors)
    if params.model == "on self":
        state.model = model
    if params.model == "second optimizer":
        state.offset = nn.Parameter(torch.zeros(1))
        state.second_optimizer = torch.optim.SGD([state.offset], 0.3, 0.5)
    if params.model == "average":
        state.average = copy.deepcopy(model)
    return model.double() if params.model == "float64" else model


class InverseSqrtDecayOptimizer(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.data.add_(weight.grad, alpha=-group["lr"] / group["count"] ** 0.5)


class LookaheadOptimizer(torch.optim.SGD):
    """An optimizer whose slow weights and step counter are not in its `state_dict`."""

    def __init__(self, weights, lr):
        super().__init__(weights, lr)
        self.calls, self.slow = 0, {}

    def step(self):
        super().step()
        self.calls += 1
        for weight in self.param_groups[0]["params"] if self.calls % 3 == 0 else ():
            slow = self.slow.setdefault(weight, weight.detach().clone())
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


class AccumulatingSGD(torch.optim.SGD):
    """An SGD optimizer that accumulates the gradients of four batches per update."""

    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 4 == 0:
            super().step()

    def zero_grad(self):
        if self.calls % 4 == 0:
            super().zero_grad()


def make_optimizer(state, model, params, default):
    weights = [weight for weight in model.parameters() if weight.requires_grad or params.model != "new group"]
    kind = params.optimizer
    if params.model in ("sparse", "new group") and kind in ("default", "rmsprop", "lbfgs"):
        kind = "momentum"
    state.optimizer = {
        "default": default,
        "momentum": lambda: torch.optim.SGD(weights, params.lr, 0.5, weight_decay=0.1 * (params.model != "sparse")),
        "rmsprop": lambda: torch.optim.RMSprop(weights, params.lr / 3, weight_decay=0.1),
        "state in groups": lambda: InverseSqrtDecayOptimizer(weights, {"lr": params.lr}),
        "lookahead": lambda: LookaheadOptimizer(weights, params.lr),
        "accumulating": lambda: AccumulatingSGD(weights, params.lr / 2),
        "lbfgs": lambda: torch.optim.LBFGS(weights, params.lr, max_iter=3),
    }[kind]()
    if params.scheduler == "stepped by hand":
        model.stepper = lr_scheduler.StepLR(state.optimizer, 3, 0.5)
    return state.optimizer


def compute_lr_factor(params, step, steps):
    return {"cosine": float((1 + np.cos(np.pi * step / steps)) / 2), "numpy": np.exp(-step / 9)}.get(
        params.scheduler, 1
    )


def make_scheduler(optimizer, params, steps):
    if params.scheduler == "one cycle":
        return lr_scheduler.OneCycleLR(optimizer, params.lr, steps, cycle_momentum="momentum" in optimizer.defaults)
    if params.scheduler == "warm-up":
        phases = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=6), lr_scheduler.ExponentialLR(optimizer, 0.8)]
        return lr_scheduler.SequentialLR(optimizer, phases, [6])
    if params.scheduler == "plateau":
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
    return None


def compute_loss(state, model, batch, params):
    x, y = batch
    if params.model == "float64":
        x, y = x.double(), y.double()
    if params.model == "in place":
        x.mul_(0.5)
    if params.model.endswith("generator") and model.training:
        x = x + 0.3 * float((state.rng if params.model == "own generator" else NOISE).normal())
    if params.loss == "zero_grad":
        model.zero_grad()
    if params.model == "on self":
        model = state.model
    if params.model == "average" and not model.training:
        model = state.average
    if params.model == "second optimizer":
        state.second_optimizer.zero_grad()
        y = y + state.offset
    errors = F.smooth_l1_loss(model(x), y, reduction="none") * (1 + state.step_count / 10)
    if params.loss == "masked":
        weights = 0.05 * (x[:, 1:2] > -0.5)  # `weights.sum()` is below 1, and is 0 in some batches.
        return (errors * weights).sum(), weights.sum()
    return errors.mean() if params.loss == "mean" else (errors.sum(), len(y))


def clip_gradients(model, params):
    dense = [weight for weight in model.parameters() if weight.grad is not None and not weight.grad.is_sparse]
    if params.clip:
        nn.utils.clip_grad_norm_(dense, 0.3)


def update_state_after_step(state, model, params, step):
    if params.model in ("unfrozen late", "new group") and step == 6:
        model.first.requires_grad_(True)
        if params.model == "new group":
            state.optimizer.add_param_group({"params": list(model.first.parameters()), "lr": params.lr / 2})
    if params.model == "average":
        for average, weight in zip(state.average.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight, 0.4)
    if params.model == "second optimizer":
        state.second_optimizer.step()
    if params.model == "counter":
        state.log.append(step)
        state.step_count, model.gain = len(state.log), model.gain * 0.97
    if params.scheduler == "stepped by hand":
        model.stepper.step()
    if params.scheduler == "set by hand" and step % 4 == 3:
        state.optimizer.param_groups[0]["lr"] *= 0.5


class StreamingDataset(IterableDataset):
    """A dataset without `__len__` that seeds its shuffle with the number of `__iter__` calls."""

    def __init__(self, dataset):
        self.dataset, self.passes = dataset, 0

    def __iter__(self):
        self.passes += 1
        return (self.dataset[i] for i in np.random.default_rng(self.passes).permutation(len(self.dataset)))


class RotatingSampler(torch.utils.data.Sampler):
    def __init__(self, count):
        self.order = list(range(count))

    def __iter__(self):
        self.order = self.order[5:] + self.order[:5]
        return iter(self.order)

    def __len__(self):
        return len(self.order)


def make_loader(dataset, params, training):
    generator = torch.Generator().manual_seed(7)
    if params.loader == "iterable" and training:
        return DataLoader(StreamingDataset(dataset), params.batch_size)
    if params.loader == "shuffled" or not training:
        return DataLoader(dataset, params.batch_size, True, drop_last=True, generator=generator)
    sampler = RotatingSampler(len(dataset))
    if params.loader == "weighted":
        sampler = WeightedRandomSampler(dataset.tensors[1][:, 0].abs(), len(dataset), generator=generator)
    return DataLoader(dataset, params.batch_size, sampler=sampler)
