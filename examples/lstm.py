import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, WeightedRandomSampler

import headsweep


def sequences(count, seed):
    """Simulated token sequences. In the rare class, a 1 is followed at once by a 2."""
    generator, examples = torch.Generator().manual_seed(seed), []
    for length in torch.randint(3, 20, (count,), generator=generator).tolist():
        tokens = torch.randint(1, 9, (length,), generator=generator)
        examples.append((tokens, int(((tokens[:-1] == 1) & (tokens[1:] == 2)).any())))
    return examples


def pad(examples):
    tokens, labels = zip(*examples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Net(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.embedding = nn.Embedding(9, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 2)

    def forward(self, tokens):
        lengths = (tokens != 0).sum(1).cpu()
        packed = pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][-1])


class LSTM(headsweep.Trainer):
    class Params(headsweep.Params):
        hidden: int = 16

    metrics = {"dev_balanced_accuracy": headsweep.Metric("maximize"), "dev_loss": headsweep.Metric("minimize")}
    default_metric = "dev_balanced_accuracy"

    def split(self):
        return headsweep.Split(sequences(800, seed=0), sequences(300, seed=1))

    def loader(self, dataset, params, training):
        if not training:
            return DataLoader(dataset, 128, collate_fn=pad)
        labels = torch.tensor([label for _, label in dataset])
        weights, generator = 1 / labels.bincount()[labels], torch.Generator().manual_seed(2)
        sampler = WeightedRandomSampler(weights, len(dataset), generator=generator)
        return DataLoader(dataset, params.batch_size, sampler=sampler, collate_fn=pad)

    def model(self, params):
        return Net(params.hidden)

    def scheduler(self, optimizer, params, steps):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)

    def loss(self, model, batch, params):
        tokens, labels = batch
        return nn.functional.cross_entropy(model(tokens), labels)

    def measure(self, model, batch, params):  # these are no metrics, so they just reach `summarise`
        tokens, labels = batch
        return {"right": model(tokens).argmax(1) == labels, "label": labels}

    def summarise(self, rows, params):
        recalls = [rows["right"][rows["label"] == label].float().mean() for label in (0, 1)]
        return super().summarise(rows, params) | {"dev_balanced_accuracy": sum(recalls) / 2}
