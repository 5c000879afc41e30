"""The script that examples/lstm.py was ported from, which imports that example's data and network."""

import torch
import torch.nn.functional as F
from lstm import Net, pad, sequences
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import DataLoader, WeightedRandomSampler


def main(seed, epochs, lr):
    train, (tokens, labels) = sequences(800, 0), pad(sequences(300, 1))
    classes = torch.tensor([label for _, label in train])
    sampler = WeightedRandomSampler(1 / classes.bincount()[classes], 800, generator=torch.Generator().manual_seed(2))
    loader = DataLoader(train, 32, sampler=sampler, collate_fn=pad)
    torch.manual_seed(seed)
    model = Net(16)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            logits = model(tokens)
        scheduler.step(score := balanced_accuracy_score(labels, logits.argmax(1)))
        yield {"dev_loss": F.cross_entropy(logits, labels).item(), "dev_balanced_accuracy": score}
