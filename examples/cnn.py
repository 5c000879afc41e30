import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import headsweep


class Shifted(Dataset):
    """Moves each image by up to one pixel."""

    def __init__(self, x, y):
        self.x, self.y = nn.functional.pad(x, (1, 1, 1, 1)), y
        self.generator = torch.Generator().manual_seed(1)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        top, left = torch.randint(3, (2,), generator=self.generator)
        return self.x[index, :, top : top + 8, left : left + 8], self.y[index]


class CNN(headsweep.Trainer):
    class Params(headsweep.Params):  # adds to epochs, batch_size, lr and weight_decay
        channels: int = 16
        clip: float = 1.0

    metrics = {"dev_accuracy": headsweep.Metric("maximize"), "dev_loss": headsweep.Metric("minimize")}
    default_metric = "dev_accuracy"

    def split(self):  # your own data is at self.data.path
        digits = load_digits()
        x, y = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
        dev, test = TensorDataset(x[1200:1500], y[1200:1500]), TensorDataset(x[1500:], y[1500:])
        return headsweep.Split(Shifted(x[:1200], y[:1200]), dev, test=test)

    def loader(self, dataset, params, training):
        generator = torch.Generator().manual_seed(2)
        return DataLoader(dataset, params.batch_size, shuffle=training, drop_last=training, generator=generator)

    def model(self, params):
        width = params.channels
        first = [nn.Conv2d(1, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        second = [nn.Conv2d(width, width, 3, 2, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16 * width, 10))

    def optimizer(self, model, params):
        return torch.optim.SGD(model.parameters(), params.lr, momentum=0.9, weight_decay=params.weight_decay)

    def scheduler(self, optimizer, params, steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, params.lr, total_steps=steps)

    def loss(self, model, batch, params):  # the mean over the batch
        x, y = batch
        return nn.functional.cross_entropy(model(x), y)

    def before_step(self, model, params):
        nn.utils.clip_grad_norm_(model.parameters(), params.clip)

    def measure(self, model, batch, params):  # one value for each example
        x, y = batch
        return {"dev_accuracy": model(x).argmax(1) == y}
