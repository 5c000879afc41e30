"""Typical user models, with no performance hints. The baselines use the same models, losses and datasets."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import headsweep


def generate_labels(x, class_count):
    """Return `x` and its labels from a random linear teacher model."""
    return x, (x.flatten(1).float() @ torch.randn(x[0].numel(), class_count)).argmax(1)


def split_tensors(tensors, dev_count):
    return headsweep.Split(
        TensorDataset(*(x[dev_count:] for x in tensors)), TensorDataset(*(x[:dev_count] for x in tensors))
    )


def build_mlp(sizes, dropout=0.0):
    hidden = [(nn.Linear(a, b), nn.ReLU(), *[nn.Dropout(dropout)] * (dropout > 0)) for a, b in pairwise(sizes[:-1])]
    return nn.Sequential(*(layer for layers in hidden for layer in layers), nn.Linear(*sizes[-2:]))


class ClassifierTrainer(headsweep.Trainer):
    class Params(headsweep.Params):
        dropout: float = 0.1

    def loss(self, model, batch, params):
        return F.cross_entropy(model(batch[0]), batch[1])


class TinyMlp(ClassifierTrainer):
    Params = headsweep.Params

    def split(self):
        return split_tensors(generate_labels(torch.randn(11_000, 48), 7), 1000)

    def model(self, params):
        return build_mlp([48, 64, 32, 7])


class WideMlp(ClassifierTrainer):
    def split(self):
        return split_tensors(generate_labels(torch.randn(11_000, 384), 77), 1000)

    def model(self, params):
        return build_mlp([384, 256, 256, 77], params.dropout)


class MixedWidths(TinyMlp):
    class Params(headsweep.Params):
        width: int = 64

    def model(self, params):
        return build_mlp([48, params.width, 32, 7])


class MlpProbeTrainer(ClassifierTrainer):
    class Params(ClassifierTrainer.Params):
        width: int = 256

    def split(self):
        return split_tensors(generate_labels(torch.randn(12_288, 768), 10), 2048)

    def model(self, params):
        return build_mlp([768, params.width, 10], params.dropout)


class AugmentedImages(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist()
        image = F.pad(self.images[index], (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
        image = image.flip(2) if torch.rand(()) < 0.5 else image
        return image * (0.8 + 0.4 * torch.rand(())), self.labels[index]


class Cnn(ClassifierTrainer):
    def split(self):
        x, y = generate_labels(torch.randn(2300, 3, 32, 32), 10)
        return headsweep.Split(AugmentedImages(x[300:], y[300:]), TensorDataset(x[:300], y[:300]))

    def model(self, params):
        blocks = [
            (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
            for a, b in [(3, 16), (16, 32)]
        ]
        head = nn.Flatten(), nn.Dropout(params.dropout), nn.Linear(32 * 8 * 8, 10)
        return nn.Sequential(*(layer for block in blocks for layer in block), *head)


class LstmNetwork(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm = nn.LSTM(12, 64, 2, batch_first=True, dropout=dropout)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(64, 5))

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Lstm(ClassifierTrainer):
    def split(self):
        return split_tensors(generate_labels(torch.randn(4400, 24, 12), 5), 400)

    def model(self, params):
        return LstmNetwork(params.dropout)


class TransformerNetwork(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.tokens, self.position_embedding = nn.Embedding(500, 64), nn.Parameter(0.02 * torch.randn(24, 64))
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, dropout, batch_first=True), 2)
        self.head = nn.Linear(64, 4)

    def forward(self, tokens):
        return self.head(self.layers(self.tokens(tokens) + self.position_embedding).mean(1))


class Transformer(ClassifierTrainer):
    def split(self):
        return split_tensors(generate_labels(torch.randint(500, (2200, 24)), 4), 200)

    def model(self, params):
        return TransformerNetwork(params.dropout)


class LeNet(ClassifierTrainer):
    class Net(nn.Module):
        def __init__(self, dropout):
            super().__init__()
            self.one, self.two, self.head = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5), build_mlp([320, 50, 10], dropout)

        def forward(self, x):
            x = F.relu(F.max_pool2d(self.two(F.relu(F.max_pool2d(self.one(x), 2))), 2))
            return self.head(x.view(-1, 320))

    def split(self):
        return split_tensors(generate_labels(torch.randn(5500, 1, 28, 28), 10), 500)

    def model(self, params):
        return self.Net(params.dropout)


# The following models were written after the executors were tuned, and were never profiled.


class Tabular(ClassifierTrainer):
    """Regression on numeric features and one categorical feature, with batch norm."""

    class Net(nn.Module):
        def __init__(self, dropout):
            super().__init__()
            self.category = nn.Embedding(30, 6)
            self.body = nn.Sequential(
                nn.Linear(26, 48), nn.BatchNorm1d(48), nn.GELU(), nn.Dropout(dropout), *build_mlp([48, 24, 1])
            )

        def forward(self, numbers, category):
            return self.body(torch.cat([numbers, self.category(category)], 1))[:, 0]

    def split(self):
        x, category = torch.randn(9000, 20), torch.randint(30, (9000,))
        return split_tensors((x, category, x[:, 0] * x[:, 1] + category / 30), 1000)

    def model(self, params):
        return self.Net(params.dropout)

    def loss(self, model, batch, params):
        return F.smooth_l1_loss(model(*batch[:2]), batch[2])


class Gru(ClassifierTrainer):
    class Net(nn.Module):
        def __init__(self, dropout):
            super().__init__()
            self.words, self.drop = nn.Embedding(2000, 32), nn.Dropout(dropout)
            self.gru, self.head = nn.GRU(32, 48, batch_first=True, bidirectional=True), nn.Linear(96, 3)

        def forward(self, tokens):
            return self.head(self.drop(self.gru(self.drop(self.words(tokens)))[0].amax(1)))

    def split(self):
        return split_tensors(generate_labels(torch.randint(2000, (2500, 20)), 3), 300)

    def model(self, params):
        return self.Net(params.dropout)
