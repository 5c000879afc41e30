"""Trainers whose behavior on a GPU differs from that on a CPU."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import headsweep


class LstmClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(20, 8), nn.Conv1d(8, 8, 3)
        self.lstm, self.head = nn.LSTM(8, 16, 2, batch_first=True, dropout=0.2), nn.Linear(16, 3)
        self.offset = 0

    def forward(self, tokens):
        tokens = tokens + self.offset
        return self.head(self.lstm(self.convolution(self.embedding(tokens).mT).mT)[0][:, -1])


class SequenceTrainer(headsweep.Trainer):
    """A trainer with class weights in an unregistered tensor, dropout inside an LSTM, and noise in its loss."""

    class Params(headsweep.Params):
        fault: str = "none"

    def split(self):
        tokens = torch.randint(20, (600, 6))
        self.class_weights = torch.tensor([1.0, 2.0, 1.5])
        labels = tokens[:, -1] % 3
        return headsweep.Split(TensorDataset(tokens[:512], labels[:512]), TensorDataset(tokens[512:], labels[512:]))

    def model(self, params):
        return LstmClassifier()

    def loss(self, model, batch, params):
        if params.fault == "memory" and model.offset:
            torch.empty(1 << 40, device=batch[0].device)
        logits = model(batch[0])
        logits = logits + 0.01 * model.training * torch.randn_like(logits)
        return F.cross_entropy(logits, batch[1], self.class_weights, reduction="sum"), len(logits)

    def after_step(self, model, params, step):
        model.offset = 100 if step > 20 and params.fault != "none" else 0


class NoisyRowDataset(Dataset):
    def __init__(self, rows, noise):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (self.noise and self.noise * torch.randn(4)), self.rows[index, :1]


class AugmentedFeatureTrainer(headsweep.Trainer):
    """A trainer with a frozen backbone, an augmented train split, cached dev features and 2 `DataLoader` workers."""

    def split(self):
        rows, backbone = torch.randn(96, 4), nn.Linear(4, 8)
        train, dev = NoisyRowDataset(rows[:64], 0.1), NoisyRowDataset(rows[64:], 0)
        return headsweep.Split(self.frozen(train, backbone), self.frozen(dev, backbone))

    def loader(self, dataset, params, training):
        return DataLoader(dataset, 16, shuffle=training, num_workers=2)

    def model(self, params):
        return nn.Linear(8, 1)

    def loss(self, model, batch, params):
        return F.mse_loss(model(batch[0]), batch[1])
