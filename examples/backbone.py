"""A head on Microsoft's pretrained ResNet-50 (Apache 2.0). It needs `transformers`, and downloads 100 MB."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetModel

import headsweep


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # Frozen and in eval mode, so its batch statistics stay as they are.
        self.backbone = ResNetModel.from_pretrained("microsoft/resnet-50").requires_grad_(False).eval()
        self.head = nn.Linear(2048, 10)

    def forward(self, x):
        images = nn.functional.interpolate(x, size=32, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.backbone(images).pooler_output.flatten(1))


class Backbone(headsweep.Trainer):
    metrics = {"dev_accuracy": headsweep.Metric("maximize"), "dev_loss": headsweep.Metric("minimize")}
    default_metric = "dev_accuracy"

    def split(self):
        digits = load_digits()
        x, y = torch.tensor(digits.images / 4 - 2).float()[:, None], torch.tensor(digits.target)
        return headsweep.Split(TensorDataset(x[:600], y[:600]), TensorDataset(x[1500:], y[1500:]))

    def loader(self, dataset, params, training):
        return DataLoader(dataset, params.batch_size, shuffle=training, generator=torch.Generator().manual_seed(2))

    def model(self, params):
        return Net()

    def optimizer(self, model, params):
        return torch.optim.Adam(model.head.parameters(), params.lr)

    def scheduler(self, optimizer, params, steps):
        return None  # a constant rate

    def loss(self, model, batch, params):
        x, y = batch
        return nn.functional.cross_entropy(model(x), y)

    def measure(self, model, batch, params):  # with dev_loss given here, the backbone runs once
        x, y = batch
        logits = model(x)
        losses = nn.functional.cross_entropy(logits, y, reduction="none")
        return {"dev_accuracy": logits.argmax(1) == y, "dev_loss": losses}
