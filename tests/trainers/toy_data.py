"""A sibling module of a trainer, which the workers must also be able to import."""

import torch
from torch.utils.data import TensorDataset


def make_linear_dataset(count):
    x = torch.linspace(-1, 1, count)[:, None]
    return TensorDataset(x, 2 * x + 1)
