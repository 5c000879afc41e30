"""Users' trainers on real data, with no performance hints. `data.path` is a dataset of the reference data."""

import io
import re
import zipfile
from collections import Counter
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import headsweep

MAX_TOKENS, VOCABULARY_SIZE = 20, 1500


class Params(headsweep.Params):
    width: int = 64
    depth: int = 1
    dropout: float = 0.0


def split_rows(tensors, is_dev):
    return headsweep.Split(*(TensorDataset(*(x[mask] for x in tensors)) for mask in (~is_dev, is_dev)))


class TabularMlp(headsweep.Trainer):
    """Regresses the offset of Push-T's action from the pusher, on 23 columns. Every tenth episode is held out."""

    Params = Params

    def split(self):
        import zarr

        root = zarr.open_group(self.data.path, mode="r")
        state, keypoints, action = (torch.from_numpy(root[f"data/{x}"][:]) for x in ("state", "keypoint", "action"))
        episodes = np.searchsorted(root["meta/episode_ends"][:], np.arange(len(state)), side="right")
        is_dev = torch.from_numpy(episodes % 10 == 0)
        columns = torch.cat([state, (keypoints - state[:, None, :2]).flatten(1)], 1), action - state[:, :2]
        return split_rows([((x - x[~is_dev].mean(0)) / x[~is_dev].std(0)).float() for x in columns], is_dev)

    def model(self, params):
        sizes = pairwise([23, *[params.width] * params.depth])
        hidden = [x for a, b in sizes for x in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(params.dropout))]
        return nn.Sequential(*hidden, nn.Linear(params.width, 2))

    def loss(self, model, batch, params):
        return F.mse_loss(model(batch[0]), batch[1])


class CifarCnn(headsweep.Trainer):
    """Classifies the CIFAR-10 sample, whose test images are the dev data."""

    Params = Params

    def split(self):
        from PIL import Image

        with zipfile.ZipFile(self.data.path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".jpg")]
            pixels = np.stack([Image.open(io.BytesIO(archive.read(name))) for name in names])
        parts, classes, _ = np.array([name.split("/") for name in names]).T
        images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 64 - 2).contiguous()
        labels = torch.from_numpy(np.unique(classes, return_inverse=True)[1])
        return split_rows([images, labels], torch.from_numpy(parts == "test"))

    def model(self, params):
        sizes = [3, *(params.width * min(2**index, 4) for index in range(params.depth))]
        blocks = [
            (nn.Conv2d(a, b, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in pairwise(sizes)
        ]
        head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(params.dropout), nn.Linear(4 * sizes[-1], 10)
        return nn.Sequential(*(layer for block in blocks for layer in block), *head)

    def loss(self, model, batch, params):
        return F.cross_entropy(model(batch[0]), batch[1])


class LstmClassifier(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(VOCABULARY_SIZE, params.width), nn.Dropout(params.dropout)
        self.lstm = nn.LSTM(params.width, params.width, params.depth, batch_first=True)
        self.head = nn.Linear(params.width, 77)

    def forward(self, tokens):
        return self.head(self.dropout(self.lstm(self.dropout(self.embedding(tokens)))[0].amax(1)))


class BankingLstm(headsweep.Trainer):
    """Classifies Banking77's questions from their words. Every tenth row is held out."""

    Params = Params

    def split(self):
        import pandas as pd

        texts, intents = pd.read_csv(f"{self.data.path}/train.csv").T.values
        words = [re.findall(r"\w+", text.lower())[:MAX_TOKENS] for text in texts]
        frequent = Counter(word for row in words for word in row).most_common(VOCABULARY_SIZE - 2)
        indices = {word: index for index, (word, _) in enumerate(frequent, 2)}
        tokens = torch.tensor([[indices.get(word, 1) for word in row] + [0] * (MAX_TOKENS - len(row)) for row in words])
        labels = torch.from_numpy(np.unique(intents, return_inverse=True)[1])
        return split_rows([tokens, labels], torch.arange(len(labels)) % 10 == 0)

    def model(self, params):
        return LstmClassifier(params)

    def loss(self, model, batch, params):
        return F.cross_entropy(model(batch[0]), batch[1])
