"""One trial in plain PyTorch, written idiomatically. Every baseline uses this training loop.

Each model in this module has `compute_loss(batch)`, and `compute_scores(batch)`, which returns per-example metrics.
"""

import copy
import itertools
import math
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class NpzFiles(torch.utils.data.Dataset):
    def __init__(self, files, names, before_read=lambda path: None):
        self.files, self.names, self.before_read = files, names, before_read

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        self.before_read(self.files[index])
        with np.load(self.files[index]) as archive:
            return [torch.from_numpy(archive[name]) for name in self.names]


def compute_ause(score, error):
    retained_counts = len(error) - torch.arange(50, device=error.device) * len(error) // 50
    model_curve, oracle_curve = (
        error[key.argsort(stable=True)].cumsum(0)[retained_counts - 1] / retained_counts for key in (score, error)
    )
    return (model_curve - oracle_curve).mean()


class Confhead(nn.Module):
    def __init__(self, params, statistics):
        super().__init__()
        self.mean, self.std = (nn.Buffer(tensor) for tensor in statistics[:2])
        self.tau, weight, errors = params["tau"], params["class_weight"], statistics[2]
        balanced = (errors <= self.tau).sum() / (errors > self.tau).sum()
        self.weight = nn.Buffer(balanced if weight == "balanced" else torch.tensor(float(weight)))
        sizes, layers = [len(self.mean), *params["widths"]], []
        for a, b in itertools.pairwise(sizes):
            layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(inplace=True)]
        self.net = nn.Sequential(*layers, nn.Conv2d(sizes[-1], 1, 1))

    @staticmethod
    def compute_statistics(dataset):
        images = (dataset[index] for index in range(min(64, len(dataset))))
        x, error = (torch.stack(column).float() for column in zip(*images, strict=True))
        return x.mean((0, 2, 3))[:, None, None], x.std((0, 2, 3))[:, None, None], error[~error.isnan()]

    def forward(self, x):
        return self.net((x.float() - self.mean) / self.std)[:, 0].float()

    def compute_loss(self, batch):
        labelled = ~batch[1].isnan()
        positive = (batch[1] > self.tau).float()
        total = F.binary_cross_entropy_with_logits(
            self(batch[0]), positive, labelled.float(), pos_weight=self.weight, reduction="sum"
        )
        return total / labelled.sum().clamp(min=1)

    def compute_scores(self, batch):
        pairs = ((logits, error, ~error.isnan()) for logits, error in zip(self(batch[0]), batch[1], strict=True))
        return torch.stack(
            [compute_ause(logits[labelled], error[labelled]) for logits, error, labelled in pairs if labelled.any()]
        )


class Uncertainty(nn.Module):
    def __init__(self, params, channels):
        super().__init__()
        self.net = nn.Sequential(nn.Conv3d(channels, params["hidden"], 1), nn.SiLU(), nn.Conv3d(params["hidden"], 1, 1))
        nn.init.zeros_(self.net[2].weight)
        nn.init.zeros_(self.net[2].bias)

    def compute_scores(self, batch):
        um, mse = self.net(batch[0]).float().clamp(-10, 10), (batch[0] - batch[1]).square().mean(1, keepdim=True)
        return ((-um).exp() * mse + um).flatten(1).mean(1)

    def compute_loss(self, batch):
        return self.compute_scores(batch).mean()


class Regressor(nn.Module):
    """Flow matching on normalised windows, with `nn.TransformerDecoder`."""

    def __init__(self, params, shapes):
        super().__init__()
        (history, observed), (horizon, dim), width = *shapes, params["embedding_dim"]
        self.steps = params["sample_steps"]
        self.x_in = nn.Linear(dim, width)
        self.z_in = nn.Linear(observed, width)
        self.drop = nn.Dropout(params["p_drop_emb"])
        self.x_pos, self.z_pos = (nn.Parameter(0.02 * torch.randn(n, width)) for n in (horizon, history + 1))
        self.encoder = nn.Sequential(nn.Linear(width, 4 * width), nn.Mish(), nn.Linear(4 * width, width))
        layer = nn.TransformerDecoderLayer(
            width, params["num_attention_heads"], 4 * width, params["p_drop_attn"], "gelu", batch_first=True
        )
        self.decoder = nn.TransformerDecoder(layer, params["num_layers"])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, dim))
        self.frequencies = nn.Buffer(100 * torch.logspace(0, -4, width // 2))

    def forward(self, x, time, z):
        angles = time[:, None, None] * self.frequencies
        memory = torch.cat([torch.cat([angles.sin(), angles.cos()], 2), self.z_in(z)], 1) + self.z_pos
        return self.head(self.decoder(self.drop(self.x_in(x) + self.x_pos), self.encoder(self.drop(memory))))

    def compute_loss(self, batch):
        z, x0 = batch
        noise, time = torch.randn_like(x0), torch.rand(len(x0), device=x0.device)
        return F.mse_loss(self(torch.lerp(noise, x0, time[:, None, None]), time, z).float(), x0 - noise)

    def compute_scores(self, batch):
        z = batch[0].repeat_interleave(8, 0)
        x = torch.randn(len(z), *batch[1].shape[1:], device=z.device)
        for step in range(self.steps):
            x = x + self(x, x.new_full((len(x),), step / self.steps), z) / self.steps
        return (x.unflatten(0, (-1, 8)).mean(1) - batch[1]).norm(dim=-1).mean(-1)


class Probe(nn.Sequential):
    def __init__(self, params, width, classes):
        sizes = itertools.pairwise([width, *params["widths"], classes])
        layers = [(nn.GELU(), nn.Dropout(params["dropout"]), nn.Linear(*layer_sizes)) for layer_sizes in sizes]
        super().__init__(*[module for layer in layers for module in layer][1:])
        self.smoothing = params["label_smoothing"]

    def compute_scores(self, batch):
        return (self(batch[0]).argmax(1) != batch[1]).float()

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.smoothing)


class UserModel(nn.Module):
    """A model and its loss from user_models.py."""

    def __init__(self, trainer, params):
        super().__init__()
        self.trainer, self.params = trainer, SimpleNamespace(**params)
        self.model = trainer.model(self.params)

    def compute_scores(self, batch):
        return self.compute_loss(batch).expand(len(batch[0]))

    def compute_loss(self, batch):
        return self.trainer.loss(self.model, batch, self.params)


def train_epochs(model, params, train, dev, device="cpu", bf16=False, compiled=False):
    """Yield (train loss, dev metric, model to save) for each epoch. `train` and `dev` are iterables of batches."""
    model.to(device)
    if isinstance(model, Confhead):
        model.to(memory_format=torch.channels_last)
    average = copy.deepcopy(model) if isinstance(model, Regressor) else model
    optimizer = torch.optim.AdamW(model.parameters(), params["lr"], weight_decay=params["weight_decay"], fused=True)
    compute_loss = model.compute_loss
    if compiled:
        compute_loss = torch.compile(compute_loss, mode="reduce-overhead", dynamic=False)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, params["epochs"] * len(train))
    for _ in range(params["epochs"]):
        model.train()
        losses = []
        for batch in train:
            optimizer.zero_grad()
            with torch.autocast(torch.device(device).type, torch.bfloat16, bf16):
                loss = compute_loss([tensor.to(device, non_blocking=True) for tensor in batch])
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach().clone())  # A CUDA graph overwrites its output buffer.
            if average is not model:
                torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)(
                    list(average.parameters()), list(model.parameters()), None
                )
        average.eval()
        with torch.no_grad():
            score = (
                torch.cat([average.compute_scores([tensor.to(device) for tensor in batch]) for batch in dev])
                .mean()
                .item()
            )
        yield torch.stack(losses).mean().item(), score if math.isfinite(score) else math.inf, average


class DeviceBatchLoader:
    """An iterable of batches from tensors that reside on a device."""

    def __init__(self, columns, batch_size, shuffle):
        self.columns, self.batch_size, self.order = columns, batch_size, torch.randperm if shuffle else torch.arange

    @staticmethod
    def load_columns(dataset, device):
        columns = getattr(dataset, "tensors", None) or map(torch.stack, zip(*dataset, strict=True))
        layout = {4: torch.channels_last}
        return [x.to(device, memory_format=layout.get(x.ndim, torch.preserve_format)) for x in columns]

    def __len__(self):
        return -(-len(self.columns[0]) // self.batch_size)

    def __iter__(self):
        order = self.order(len(self.columns[0]), device=self.columns[0].device)
        return ([column[indices] for column in self.columns] for indices in order.split(self.batch_size))


def make_data_loader(dataset, batch_size, shuffle, workers=0):
    pinned = workers > 0 and torch.cuda.is_available()
    return DataLoader(
        dataset, batch_size, shuffle, num_workers=workers, persistent_workers=workers > 0, pin_memory=pinned
    )
