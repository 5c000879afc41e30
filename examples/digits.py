import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset, TensorDataset

import headsweep


class Digits(headsweep.Trainer):
    class Params(headsweep.Params):  # adds to epochs, batch_size, lr and weight_decay
        hidden: int = 64
        dropout: float = 0.1
        smoothing: float = 0.0

    metrics = {
        "dev_accuracy": headsweep.Metric("maximize"),
        "dev_loss": headsweep.Metric("minimize", depends_on=("smoothing",)),
    }
    default_metric = "dev_accuracy"

    def split(self):  # your own data is at self.data.path
        x, y = load_digits(return_X_y=True)
        dataset = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
        groups = [row // 100 for row in range(len(y))]  # rows that belong together
        held = headsweep.hold_out(groups, self.data)
        train = [row for row, group in enumerate(groups) if group not in held]
        dev = [row for row, group in enumerate(groups) if group in held]
        return headsweep.Split(Subset(dataset, train), Subset(dataset, dev), held)

    def model(self, params):
        layers = [nn.Linear(64, params.hidden), nn.ReLU(), nn.Dropout(params.dropout)]
        return nn.Sequential(*layers, nn.Linear(params.hidden, 10))

    def loss(self, model, batch, params):  # a sum, and the number of its terms
        x, y = batch
        total = nn.functional.cross_entropy(model(x), y, reduction="sum", label_smoothing=params.smoothing)
        return total, len(y)

    def measure(self, model, batch, params):  # one value for each example
        x, y = batch
        return {"dev_accuracy": model(x).argmax(1) == y}
