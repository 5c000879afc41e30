"""Trainers that test frozen modules, `samples_per_epoch`, schedulers and derived parameters in the training loop."""

import torch
from pydantic import BaseModel, Field, PrivateAttr
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import headsweep


class BaseTrainer(headsweep.Trainer):
    class Params(headsweep.Params):
        epochs: int = 4
        batch_size: int = 4
        kind: str = ""

    def split(self):
        x = torch.arange(42.0)[:, None]
        return headsweep.Split(TensorDataset(x[:20]), TensorDataset(x[20:]))

    def model(self, params):
        return nn.Linear(1, 1)

    def loss(self, model, batch, params):
        return model(batch[0] / 20).square().mean()


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([index + torch.rand(()).item() / 2]),) for index in range(20))


class CappedEpochTrainer(BaseTrainer):
    """A trainer that reports the index of each epoch's first row as the metric `first_row`."""

    metrics = {"first_row": headsweep.Metric(), "dev_loss": headsweep.Metric()}

    def loader(self, dataset, params, training):
        return DataLoader(StreamingDataset() if training and params.kind == "stream" else dataset, params.batch_size)

    def loss(self, model, batch, params):
        if model.training and getattr(self, "first_row", None) is None:
            self.first_row = int(batch[0][0])
        return super().loss(model, batch, params)

    def summarise(self, rows, params):
        first_row, self.first_row = self.first_row, None
        return super().summarise(rows, params) | {"first_row": first_row}


class PretrainedBlock(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(1, 1), nn.Dropout(0.5)).requires_grad_(False).eval()


class FrozenBlockTrainer(BaseTrainer):
    """A trainer that reports as metrics whether each frozen block's dropout is in train mode."""

    def model(self, params):
        blocks = [nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.5)).requires_grad_(False) for _ in range(3)]
        pretrained = nn.Sequential(blocks[0], nn.Linear(1, 1), blocks[1]).eval()
        return nn.Sequential(pretrained, blocks[2].eval(), PretrainedBlock.from_pretrained())

    def summarise(self, rows, params):
        return super().summarise(rows, params) | self.modes

    def after_step(self, model, params, step):
        blocks = {"first": model[0][0], "after_adapter": model[0][2], "singled_out": model[1], "loaded": model[2]}
        self.modes = {name: float(block[1].training) for name, block in blocks.items()}


SCHEDULERS = {
    "step decay": lambda optimizer, params, steps: lr_scheduler.StepLR(optimizer, 1, 0.7),
    "slow step decay": lambda optimizer, params, steps: lr_scheduler.StepLR(optimizer, 5, 0.05),
    "milestones": lambda optimizer, params, steps: lr_scheduler.MultiStepLR(optimizer, [2, 3]),
    "cosine over epochs": lambda optimizer, params, steps: lr_scheduler.CosineAnnealingLR(optimizer, params.epochs),
    "cosine over steps": lambda optimizer, params, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "warm-up": lambda optimizer, params, steps: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
    "gentle decay": lambda optimizer, params, steps: lr_scheduler.ExponentialLR(optimizer, 0.99),
}


class CustomScheduler(BaseTrainer):
    def scheduler(self, optimizer, params, steps):
        return SCHEDULERS[params.kind](optimizer, params, steps)


class PerEpochScheduler(CustomScheduler):
    scheduler_interval = "epoch"


class DefaultSchedulePerEpoch(BaseTrainer):
    scheduler_interval = "epoch"


class DerivedBatchSize(BaseTrainer):
    class Params(BaseTrainer.Params):
        scale: int = 1
        _batch_size: int = PrivateAttr(0)

        def model_post_init(self, context):
            self._batch_size = 2 * self.scale

    def loader(self, dataset, params, training):
        return DataLoader(dataset, params._batch_size)


class OptimizerParams(BaseModel):
    momentum: float = 0.0
    nesterov: bool = False


class AliasedParams(BaseTrainer):
    class Params(headsweep.Params):
        epochs: int = Field(2, alias="trainer.max_epochs")
        batch_size: int = Field(4, alias="data.batch_size")
        sgd: OptimizerParams = OptimizerParams()

    def optimizer(self, model, params):
        return torch.optim.SGD(model.parameters(), params.lr, params.sgd.momentum)


class SumAndCountListMetrics(BaseTrainer):
    metrics = {"dev_row": headsweep.Metric(), "dev_count": headsweep.Metric(), "dev_loss": headsweep.Metric()}
    dev_batch_size = 10

    def measure(self, model, batch, params):
        rows = batch[0]
        return {"dev_row": [rows.sum(), len(rows)], "dev_count": [float(len(rows)), len(rows)]}
