"""A linear head on a frozen backbone that logs the batch size of each forward pass."""

import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, Subset

import headsweep


class LoggingLinear(nn.Linear):
    def forward(self, x):
        with open(os.environ["PASSES"], "a") as file:
            print(len(x), os.getpid(), file=file)
        if os.environ.get("BREAK_AT") == f"{x[0, 0]:.0f}":
            raise KeyboardInterrupt
        return super().forward(x / 50).tanh()


class RowDataset(Dataset):
    def __init__(self, x, jitter):
        self.x, self.jitter = x, jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (torch.rand(()) if self.jitter else 0), self.x[index, :1] / 50


class FrozenBackbone(headsweep.Trainer):
    class Data(headsweep.Data):
        jitter: bool = False

    def split(self):
        backbone = LoggingLinear(2, 6)
        nn.init.constant_(backbone.bias, float(os.environ.get("BIAS", 0)))
        rows = RowDataset(torch.tensor(np.load(self.data.path)), self.data.jitter)
        features = self.frozen(rows, backbone, batch_size=16)
        return headsweep.Split(Subset(features, range(40)), Subset(features, range(40, 50)))

    def model(self, params):
        return nn.Linear(6, 1)

    def loss(self, model, batch, params):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


class PerSplitFeatures(FrozenBackbone):
    """A trainer with an augmented train split, and with dev and test splits that pass the same `key` to `frozen`."""

    def split(self):
        backbone, x = LoggingLinear(2, 6), torch.tensor(np.load(self.data.path))
        dev, test = (self.frozen(RowDataset(rows, False), backbone, key="one") for rows in (x[30:40], x[40:]))
        return headsweep.Split(self.frozen(RowDataset(x[:30], True), backbone), dev, test=test)
