"""The script that examples/backbone.py was ported from."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetModel


def main(seed, epochs, lr):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = F.interpolate((images / 4 - 2).float().view(-1, 1, 8, 8), size=32, mode="bilinear").repeat(1, 3, 1, 1)
    loader = DataLoader(TensorDataset(images[:600], labels[:600]), 32, True, generator=torch.Generator().manual_seed(2))
    torch.manual_seed(seed)
    backbone, head = ResNetModel.from_pretrained("microsoft/resnet-50").eval(), torch.nn.Linear(2048, 10)
    optimizer = torch.optim.Adam(head.parameters(), lr)

    @torch.no_grad()
    def extract_features(x):
        return backbone(x).pooler_output.flatten(1)

    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(head(extract_features(x)), y).backward()
            optimizer.step()
        logits, y = head(extract_features(images[1500:])), labels[1500:]
        yield {
            "dev_loss": F.cross_entropy(logits, y).item(),
            "dev_accuracy": (logits.argmax(1) == y).sum().item() / 297,
        }
