import torch
from torch.utils.data import TensorDataset, random_split

import headsweep


class Line(headsweep.Trainer):
    def split(self):
        x = torch.randn(1000, 8)
        train, dev = random_split(TensorDataset(x, x.sum(1, keepdim=True)), [0.8, 0.2])
        return headsweep.Split(train, dev)

    def model(self, params):
        return torch.nn.Linear(8, 1)

    def loss(self, model, batch, params):
        x, y = batch
        return torch.nn.functional.mse_loss(model(x), y)
