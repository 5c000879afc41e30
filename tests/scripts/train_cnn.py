"""The script that examples/cnn.py was ported from."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset


class AugmentedImages(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels, self.generator = images, labels, torch.Generator().manual_seed(1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        row, column = torch.randint(3, (2,), generator=self.generator).tolist()
        return F.pad(self.images[index], (1, 1, 1, 1)).narrow(1, row, 8).narrow(2, column, 8), self.labels[index]


def build_conv_block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def main(seed, epochs, lr):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (images / 16).float().view(-1, 1, 8, 8)
    order = torch.Generator().manual_seed(2)
    loader = DataLoader(AugmentedImages(images[:1200], labels[:1200]), 32, True, drop_last=True, generator=order)
    torch.manual_seed(seed)
    model = nn.Sequential(build_conv_block(1, 16, 1), build_conv_block(16, 16, 2), nn.Flatten(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs=epochs, steps_per_epoch=len(loader))
    for _ in range(epochs):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        model.eval()
        with torch.no_grad():
            logits, y = model(images[1200:1500]), labels[1200:1500]
        yield {
            "dev_loss": F.cross_entropy(logits, y).item(),
            "dev_accuracy": (logits.argmax(1) == y).sum().item() / 300,
        }
