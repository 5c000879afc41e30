"""A classifier for a table with numeric columns and a `label` column."""

import pandas as pd
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import headsweep
from headsweep.toolkit import RawInputs


class Standardise(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, x):
        return (x - self.mean) / self.std


class Classifier(headsweep.Trainer):
    class Params(headsweep.Params):  # adds to epochs, batch_size, lr and weight_decay
        hidden: int = 64
        dropout: float = 0.1

    metrics = {"dev_accuracy": headsweep.Metric("maximize"), "dev_loss": headsweep.Metric("minimize")}
    default_metric = "dev_accuracy"

    def split(self):
        table = pd.read_csv(self.data.path, dtype={"label": str})
        # keep() sets attributes and stores them in each checkpoint. On other data they get the stored values.
        self.keep(columns=list(table.columns.drop("label")), classes=sorted(set(table["label"])))
        x = torch.tensor(table[self.columns].to_numpy("float32"))
        y = torch.tensor([self.classes.index(label) for label in table["label"]])
        dev = headsweep.hold_out(range(len(y)), self.data)  # hold out whole groups if rows belong together
        train = sorted(set(range(len(y))) - set(dev))
        self.keep(mean=x[train].mean(0), std=x[train].std(0).clamp(min=1e-6))
        dataset = TensorDataset(x, y)
        return headsweep.Split(Subset(dataset, train), Subset(dataset, dev))

    def model(self, params):
        return nn.Sequential(
            Standardise(self.mean, self.std),
            nn.Linear(len(self.columns), params.hidden),
            nn.ReLU(),
            nn.Dropout(params.dropout),
            nn.Linear(params.hidden, params.hidden),
            nn.ReLU(),
            nn.Linear(params.hidden, len(self.classes)),
        )

    def loss(self, model, batch, params):  # the mean over the batch
        x, y = batch
        return nn.functional.cross_entropy(model(x), y)

    def measure(self, model, batch, params):  # one value for each example
        x, y = batch
        return {"dev_accuracy": model(x).argmax(1) == y}

    def raw_inputs(self, params):  # for `headsweep predict`, on a table that needs no label
        return RawInputs(pd.read_csv(self.data.path)[self.columns].to_numpy("float32"))
