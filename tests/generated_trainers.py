"""Generate the source of small trainers in which a swept parameter affects the computation in different ways."""

import random
from textwrap import dedent, indent

# Each entry has statements for `Net.__init__`, and an expression that applies the parameter to `hidden`.
PARAMETER_USAGES = {
    "attribute": ("self.gain = params.gain", "hidden * self.gain"),
    "method": ("self.apply_gain = getattr(self, f'apply_{params.kind}')", "self.apply_gain(hidden)"),
    "closure": ("gain = params.gain\nself.apply_gain = lambda x: x * gain", "self.apply_gain(hidden)"),
    "default argument": ("self.apply_gain = lambda x, gain=params.gain: x + gain", "self.apply_gain(hidden)"),
    "partial": ("self.apply_gain = partial(F.leaky_relu, negative_slope=params.gain)", "self.apply_gain(hidden)"),
    "class": ("self.part = {'usual': Usual, 'odd': Odd}[params.kind]()", "self.part(hidden)"),
    "class attribute": ("self.part = type('Part', (Usual,), {'gain': params.gain})()", "self.part(hidden)"),
    "assigned class attribute": ("Net.gain = params.gain", "hidden * self.gain"),
    "buffer": ("self.register_buffer('gain', torch.tensor(params.gain))", "hidden * self.gain"),
    "index buffer": ("self.register_buffer('order', torch.arange(6).roll(int(params.gain)))", "hidden[:, self.order]"),
    "tensor": ("self.gain = torch.full((6,), params.gain)", "hidden * self.gain"),
    "new tensor": ("self.gain = params.gain", "hidden * torch.tensor(self.gain)"),
    "array": ("self.gain = np.full(6, params.gain, 'float32')", "hidden * torch.from_numpy(self.gain)"),
    "global lookup": ("self.kind = params.kind", "FUNCTIONS[self.kind](hidden)"),
    "assigned global": ("SETTINGS['gain'] = params.gain", "hidden * SETTINGS['gain']"),
    "derived field": ("self.params = params", "hidden * self.params._derived"),
    "derived property": ("self.params = params", "hidden * self.params.doubled"),
    "dropout rate": ("self.drop = nn.Dropout(params.gain / 4)", "self.drop(hidden)"),
    "gradient function": ("self.gain = params.gain", "ScaleGradient.apply(hidden, self.gain)"),
    "gradient hook": ("self.gain = params.gain", "add_gradient_hook(hidden, self.gain)"),
    "forward hook": (
        "self.part = nn.Identity()\nself.part.register_forward_hook(lambda module, inputs, x: x * params.gain)",
        "self.part(hidden)",
    ),
    "detach": ("self.is_odd = params.kind == 'odd'", "(hidden.detach() if self.is_odd else hidden) + hidden"),
    "comparison": ("self.gain = params.gain", "hidden.masked_fill(hidden > self.gain / 4, self.gain)"),
    "exponent": ("self.gain = params.gain", "(hidden + 2) ** (self.gain + 0.25)"),
    "selection": ("self.gain = params.gain", "hidden + 0.01 * x[x > self.gain].sum()"),
    "threshold": ("self.limit = 4 * params.gain", "hidden * (0.5 if x.max().item() > self.limit else 1)"),
    "array threshold": ("self.limit = 4 * params.gain", "hidden * (0.5 if x.numpy().max() > self.limit else 1)"),
}
TRIGGERS = {
    "always": "True",
    "rare value": "x.max() > 5",
    "rare list value": "max(x[:, 0].tolist()) > 5",
    "rare mask": "len(x[x[:, 0] > 5]) > 0",
    "short batch": "len(x) < 8",
    "late step": "self.is_late",
    "late buffer": "self.step_count > 9",
    "python draw": "random.random() < 0.2",
    "torch draw": "torch.rand(()) < 0.2",
}
LAYERS = {
    "none": "nn.Identity()",
    "dropout": "nn.Dropout(0.2)",
    "batch norm": "nn.BatchNorm1d(6)",
    "layer norm": "nn.LayerNorm(6)",
    "in place": "nn.ELU(inplace=True)",
    "embedding": "MappedEmbedding()",
}
LOSSES = {
    "mean": "F.mse_loss(output, y)",
    "classes": "F.cross_entropy(torch.cat([output, -output], 1), (y[:, 0] > 0).long())",
    "masked": "((output - y).square() * (y > -1)).sum(), (y > -1).sum()",
}
UPDATES = {
    "default": "",
    "sgd": "def optimizer(self, model, params):\n    return torch.optim.SGD(model.parameters(), params.lr, 0.5)",
    "clipped": "def before_step(self, model, params):\n    nn.utils.clip_grad_norm_(model.parameters(), 0.5)",
}
LATE_HOOKS = {
    "late step": "def after_step(self, model, params, step):\n    model.is_late = step > 9",
    "late buffer": "def after_step(self, model, params, step):\n    model.step_count += 1",
}
TEMPLATE = """
import random
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PrivateAttr
from torch import nn
from torch.utils.data import TensorDataset

import headsweep

SETTINGS = {{"gain": 1.0}}
FUNCTIONS = {{"usual": torch.sin, "odd": torch.cos}}

class Usual(nn.Module):
    gain = 1.0
    def forward(self, x):
        return x * self.gain

class Odd(nn.Module):
    def forward(self, x):
        return x.flip(1)

class MappedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("vocabulary", torch.tensor([1, 2, 0]))
        self.embedding = nn.Embedding(3, 6, padding_idx=0)
    def forward(self, hidden, x):
        return hidden + self.embedding(self.vocabulary[(x[:, 0] > 0).long() + (x[:, 0] > 5).long()])

class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.gain = gain
        return x.clone()
    @staticmethod
    def backward(context, gradient):
        return gradient * torch.tensor([context.gain, 1, -context.gain] * 2), None

def add_gradient_hook(x, gain):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient + 0.01 * gain)
    return x

class Net(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(3, 6, bias=False), {layer}, nn.Linear(6, 1)
        if params.width:
            hidden = nn.Linear(6, params.width), nn.Dropout({rate}), nn.SiLU()
            self.last = nn.Sequential(*hidden, nn.Linear(params.width, 1))
        self.is_late = False
        self.register_buffer("step_count", torch.zeros(()))
{setup}
    def apply_usual(self, x):
        return x
    def apply_odd(self, x):
        return -x
    def forward(self, x):
        hidden = self.middle(self.first(x){extra_argument}).tanh()
        if {trigger}:
            hidden = {expression}
        return self.last(hidden)

class Generated(headsweep.Trainer):
    class Params(headsweep.Params):
        epochs: int = 2
        batch_size: int = 8
        kind: str = "usual"
        gain: float = 1.0
        width: int = 0
        _derived: float = PrivateAttr(0)
        def model_post_init(self, context):
            self._derived = self.gain**2
        @property
        def doubled(self):
            return 2 * self.gain

    def split(self):
        x = torch.randn(80, 3, generator=torch.Generator().manual_seed({seed}))
        x[{rare_row}, 0] = 6
        y = x[:, :1].tanh() - x[:, 1:2]
        return headsweep.Split(TensorDataset(x[:60], y[:60]), TensorDataset(x[60:], y[60:]))
    def model(self, params):
        return Net(params)
    def loss(self, model, batch, params):
        output, y = model(batch[0]), batch[1]
        return {loss}
{methods}
"""


def generate_sweep(seed):
    """Return (description, trainer source, parameters per trial). One trial has a different `kind` and `gain`."""
    rng = random.Random(seed)
    route, trigger, layer, loss, update = (
        rng.choice(list(x)) for x in (PARAMETER_USAGES, TRIGGERS, LAYERS, LOSSES, UPDATES)
    )
    trigger = "always" if rng.random() < 0.3 else trigger
    setup, expression = PARAMETER_USAGES[route]
    source = dedent(TEMPLATE).format(
        layer=LAYERS[layer],
        extra_argument=", x" * (layer == "embedding"),
        setup=indent(setup, " " * 8),
        trigger=TRIGGERS[trigger],
        expression=expression,
        loss=LOSSES[loss],
        methods=indent(f"{UPDATES[update]}\n{LATE_HOOKS.get(trigger, '')}", " " * 4),
        seed=seed,
        rare_row=rng.randrange(60),
        rate=0.2 * (seed % 2),
    )
    trials = [{"lr": 0.01 * (index + 1)} for index in range(rng.randint(3, 5))]
    outlier_index = rng.randrange(len(trials))
    trials[outlier_index] |= {"kind": "odd", "gain": rng.choice([0.5, 2.0])}
    if rng.random() < 0.5:
        trials = [trial | {"width": rng.randint(1, 9)} for trial in trials]
    return f"{route}, {trigger}, {layer}, {loss}, {update}, odd trial {outlier_index} of {len(trials)}", source, trials
