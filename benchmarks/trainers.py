"""Trainers for the cases that measure framework overhead."""

import torch
from slow_disk import simulate_slow_read
from torch.utils.data import TensorDataset

import headsweep
from headsweep_trainers.confhead.plain import PlainImages
from headsweep_trainers.confhead.trainer import ConfheadTrainer


class TrivialTrainer(headsweep.Trainer):
    """A trainer with one weight and one step per epoch."""

    def split(self):
        return headsweep.Split(TensorDataset(torch.ones(1, 1)), TensorDataset(torch.ones(1, 1)))

    def model(self, params):
        return torch.nn.Linear(1, 1, bias=False)

    def loss(self, model, batch, params):
        return model(batch[0]).square().sum(), 1


class SlowImages(PlainImages):
    def __getitem__(self, index):
        simulate_slow_read(self.files[index])
        return super().__getitem__(index)


class SlowConfhead(ConfheadTrainer):
    fixed_examples = False  # Simulate a dataset that is too large to cache in memory.

    def __init__(self, data):
        super().__init__(data)
        self.images = SlowImages(data.path)
        self.dev_batch_size = 8
