"""Trainers that each have one supported behavior or one contract violation."""

import copy
import sys
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

import headsweep


def make_dataset(size, seed):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :1] - x[:, 1:2])


class ValidTrainer(headsweep.Trainer):
    class Params(headsweep.Params):
        epochs: int = 3
        batch_size: int = 8
        hparam: float = 1.0

    def split(self):
        return headsweep.Split(make_dataset(33, 0), make_dataset(11, 1))

    def model(self, params):
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))

    def loss(self, model, batch, params):
        return F.mse_loss(model(batch[0]), batch[1])


class TrainDevUnion(ValidTrainer):
    def split(self):
        split = super().split()
        return headsweep.Split(split.train + split.dev, split.dev)


class InputScalingInPrepare(ValidTrainer):
    def prepare(self, batch, pack, training):
        return batch[0] * 7, batch[1]


# The trainers in this section test the detection of contract violations.


class MeanAsSumLoss(ValidTrainer):
    def loss(self, model, batch, params):
        return super().loss(model, batch, params), len(batch[0])


class SumAsMeanLoss(ValidTrainer):
    def loss(self, model, batch, params):
        return super().loss(model, batch, params) * len(batch[0])


class UnreducedLoss(ValidTrainer):
    def loss(self, model, batch, params):
        return (model(batch[0]) - batch[1]).square()


class MaskedMeanLoss(ValidTrainer):
    def loss(self, model, batch, params):
        weights = batch[0][:, :1].exp()
        return ((model(batch[0]) - batch[1]).square() * weights).sum() / weights.sum()


class ScaledLoss(ValidTrainer):
    def loss(self, model, batch, params):
        return params.hparam * super().loss(model, batch, params)


class ParameterizedLossModule(ValidTrainer):
    def model(self, params):
        self.criterion = nn.HuberLoss(delta=params.hparam)
        return super().model(params)

    def loss(self, model, batch, params):
        return self.criterion(model(batch[0]), batch[1])


class ScaledTrainingLoss(ValidTrainer):
    def loss(self, model, batch, params):
        return (params.hparam if model.training else 1) * super().loss(model, batch, params)


class DeferredParameterRead(ValidTrainer):
    def after_step(self, model, params, step):
        if step == 12:
            model[0].weight.mul_(params.hparam)


class DuplicateLearningRate(ValidTrainer):
    class Params(ValidTrainer.Params):
        learning_rate: float = 0.1


class InputWidthMismatch(ValidTrainer):
    def model(self, params):
        return nn.Linear(3, 1)


class OptimizerWeightMismatch(ValidTrainer):
    def optimizer(self, model, params):
        return torch.optim.SGD(self.model(params).parameters(), params.lr)


NETWORK = nn.Linear(4, 1)
SEEN = {"steps": 0}


class GlobalNetwork(ValidTrainer):
    def model(self, params):
        return NETWORK


class GlobalStepCounter(ValidTrainer):
    def loss(self, model, batch, params):
        SEEN["steps"] += model.training
        return super().loss(model, batch, params) * (2 if SEEN["steps"] > 1000 else 1)


class ClosureState(ValidTrainer):
    def model(self, params):
        ticks = count(1)
        self.tick = lambda: next(ticks)
        return super().model(params)

    def loss(self, model, batch, params):
        return super().loss(model, batch, params) * (self.tick() if model.training else 1)


class PartialCheckpoint(ValidTrainer):
    def checkpoint(self, model, params):
        return {"first": model[0].state_dict()}

    def restore(self, checkpoint, params):
        (model := self.model(params))[0].load_state_dict(checkpoint["first"])
        return model


class MultiColumnMetric(ValidTrainer):
    metrics = {"dev_error": headsweep.Metric()}
    default_metric = "dev_error"

    def measure(self, model, batch, params):
        return {"dev_error": torch.cat([model(batch[0]), batch[1]], 1)}


class ManualLearningRateDecay(ValidTrainer):
    def optimizer(self, model, params):
        self.stored_optimizer = super().optimizer(model, params)
        return self.stored_optimizer

    def after_step(self, model, params, step):
        self.stored_optimizer.param_groups[0]["lr"] *= 0.9


class PlateauModeMismatch(ValidTrainer):
    def scheduler(self, optimizer, params, steps):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")


class RaggedExamples(ValidTrainer):
    def split(self):
        return headsweep.Split(*([torch.ones(1 + n % 3) for n in range(9)] for _ in range(2)))


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return iter(make_dataset(9, 0))


class StreamWithoutLoader(ValidTrainer):
    def split(self):
        return headsweep.Split(StreamingDataset(), StreamingDataset())


class LoadersInSplit(ValidTrainer):
    def split(self):
        return headsweep.Split(DataLoader(make_dataset(9, 0)), DataLoader(make_dataset(9, 1)))


class RandomDevSampler(ValidTrainer):
    def loader(self, dataset, params, training):
        return DataLoader(dataset, 4, sampler=WeightedRandomSampler([1] * len(dataset), len(dataset)))


class NoisyDataset(Dataset):
    def __init__(self, seed, size=33):
        self.examples, self.noise = make_dataset(size, seed), 0.0

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        x, y = self.examples[index]
        return x + self.noise * torch.randn(4) + 0.1 * np.random.rand(), y


class DatasetSetInModel(ValidTrainer):
    def split(self):
        self.train = NoisyDataset(0)
        return headsweep.Split(self.train, make_dataset(11, 1))

    def model(self, params):
        self.train.noise = params.hparam
        return super().model(params)


class LargeSharedList(ValidTrainer):
    def split(self):
        self.losses = [0.0] * 2000
        return super().split()

    def after_step(self, model, params, step):
        self.losses[step] = float(step > 7)


class SharedIterator(ValidTrainer):
    def split(self):
        self.extra = cycle(DataLoader(make_dataset(9, 2), 3))
        return super().split()


class RunningMeanState(ValidTrainer):
    def model(self, params):
        self.seen = torch.zeros(4)
        return super().model(params)

    def loss(self, model, batch, params):
        self.seen.lerp_(batch[0].mean(0), 0.1 * model.training)
        return super().loss(model, batch, params)


class CrossBatchState(ValidTrainer):
    last = 0

    def loss(self, model, batch, params):
        x, y = batch
        if model.training:
            x, self.last = x + self.last, x[:1].mean().item()
        return super().loss(model, (x, y), params)


class MaskedTrainingLoss(MaskedMeanLoss):
    def loss(self, model, batch, params):
        return (MaskedMeanLoss if model.training else ValidTrainer).loss(self, model, batch, params)


class StatefulLoader(ValidTrainer):
    epoch = 0

    def loader(self, dataset, params, training):
        self.epoch += training
        return DataLoader(dataset, 4 * self.epoch)


class ExtraBackwardPass(ValidTrainer):
    def loss(self, model, batch, params):
        self.batch = batch
        return super().loss(model, batch, params)

    @torch.enable_grad()
    def before_step(self, model, params):
        if params.hparam:
            model.zero_grad()
            self.loss(model, self.batch, params).backward()


class RandomSubsetLoader(ValidTrainer):
    def loader(self, dataset, params, training):
        return DataLoader(Subset(dataset, np.random.choice(33, 8).tolist()) if training else dataset, 8)


class PersistentLoaderWorkers(ValidTrainer):
    def split(self):
        return headsweep.Split(LocalRngDataset(0), make_dataset(11, 1))

    def loader(self, dataset, params, training):
        return DataLoader(dataset, params.batch_size, num_workers=1, persistent_workers=True)


class LocalRngDataset(NoisyDataset):
    rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.examples[index][0] + self.rng.normal(), self.examples[index][1]


class InputGradientLoss(ValidTrainer):
    def loss(self, model, batch, params):
        (slope,) = torch.autograd.grad(model(batch[0].requires_grad_()).sum(), batch[0], create_graph=True)
        return (slope - 1).square().mean()


# The trainers in this section test supported behaviors and run-time failures.


class DeferredPruning(ValidTrainer):
    def after_step(self, model, params, step):
        if step == 6:
            prune.l1_unstructured(model[0], "weight", 0.5)


class DeferredGradientMask(ValidTrainer):
    def after_step(self, model, params, step):
        if step == 6:
            model[0].weight.register_hook(torch.zeros_like)


class PerTrialIterator(ValidTrainer):
    def model(self, params):
        self.extra, self.late = cycle(DataLoader(make_dataset(9, 2), 3)), False
        return super().model(params)

    def after_step(self, model, params, step):
        self.late = step > 5

    def loss(self, model, batch, params):
        return super().loss(model, next(self.extra) if self.late and model.training else batch, params)


class DatasetSetInLoader(ValidTrainer):
    def split(self):
        return headsweep.Split(NoisyDataset(0), make_dataset(11, 1))

    def loader(self, dataset, params, training):
        if training:
            dataset.noise = params.hparam
        return DataLoader(dataset, params.batch_size, shuffle=training)


class ParameterReadInCollate(ValidTrainer):
    def split(self):
        return headsweep.Split(NoisyDataset(0), make_dataset(11, 1))

    def loader(self, dataset, params, training):
        def collate_examples(examples):
            x, y = torch.utils.data.default_collate(examples)
            return x * (params.hparam if len(y) == 1 else 1), y  # Only an epoch's last batch has size 1.

        return DataLoader(dataset, params.batch_size, shuffle=training, collate_fn=collate_examples)


class LoaderWorkers(DatasetSetInLoader):
    def loader(self, dataset, params, training):
        return DataLoader(dataset, params.batch_size, shuffle=training, num_workers=2 * training)


class BatchNormTrainer(ValidTrainer):
    def model(self, params):
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


class AliasedParams(ValidTrainer):
    class Params(ValidTrainer.Params):
        penalty: float = Field(0.0, alias="lambda")
        width: int = Field(2, alias="model.width")

    def model(self, params):
        return nn.Sequential(nn.Linear(4, params.width), nn.Linear(params.width, 1))

    def loss(self, model, batch, params):
        return super().loss(model, batch, params) + model.training * params.penalty


class EdgeCaseTrainer(ValidTrainer):
    """A trainer with a test split, a metric that is initially NaN, and a `sys.exit` call when `hparam` is 2."""

    metrics = {"val/hits@3": headsweep.Metric()}
    default_metric = "val/hits@3"

    def split(self):
        self.inputs = 4
        groups = headsweep.hold_out(np.arange(5), self.data)
        return headsweep.Split(make_dataset(33, 0), make_dataset(11, 1), groups, test=make_dataset(7, 2))

    def model(self, params):
        self.epochs_scored = 0
        return nn.Linear(self.inputs, 1)

    def schedule(self, params, step, steps):
        return np.float64(1 - step / steps)

    def after_step(self, model, params, step):
        if params.hparam == 2 and step == 7:
            sys.exit("the trainer exited")

    def summarise(self, rows, params):
        self.epochs_scored = getattr(self, "epochs_scored", 1) + 1
        scores = super().summarise(rows, params)
        return scores | {"val/hits@3": scores["dev_loss"] if self.epochs_scored > 1 else float("nan")}


class ConcurrentTrainer(ValidTrainer):
    """A trainer that, from step `hparam` on, performs an operation that `ThreadedExecutor` does not support."""

    class Params(ValidTrainer.Params):
        behavior: str = "none"

    draws_random = False

    def model(self, params):
        self.is_late = False
        return super().model(params)

    def after_step(self, model, params, step):
        self.is_late |= step == params.hparam and params.behavior != "none"

    def loss(self, model, batch, params):
        x, y = batch
        if self.is_late and model.training:
            x = x.mul_(2) if params.behavior == "in place" else x + torch.randn_like(x)
        return super().loss(model, (x, y), params)


class ControlCodeError(ValidTrainer):
    def after_step(self, model, params, step):
        if step == 6:
            raise ValueError("\x1b[2J")


class ConfigurableWidth(ValidTrainer):
    def model(self, params):
        return nn.Sequential(nn.Linear(4, int(params.hparam)), nn.Linear(int(params.hparam), 1))


class EpochDependentDataset(Dataset):
    epoch = 0

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.zeros(4), torch.tensor([10.0 * self.epoch])

    def set_epoch(self, epoch):
        self.epoch = epoch


class EpochDependentSubset(ValidTrainer):
    def split(self):
        return headsweep.Split(Subset(EpochDependentDataset(), range(8)), make_dataset(11, 1))


class ModeDependentLinear(nn.Linear):
    """A linear layer whose bias differs between train mode and eval mode."""

    def train(self, mode=True):
        if mode != self.training:
            self.bias.data += -100 if mode else 100
        return super().train(mode)


class ModeDependentWeights(ValidTrainer):
    def model(self, params):
        return ModeDependentLinear(4, 1)


class FloodingLoss(ValidTrainer):
    """A trainer whose loss, after step 6, is `abs(mean - hparam) + hparam`, which is nonlinear in the batch mean."""

    def model(self, params):
        self.level = 0
        return super().model(params)

    def after_step(self, model, params, step):
        self.level = params.hparam * (step > 6)

    def loss(self, model, batch, params):
        return (super().loss(model, batch, params) - self.level).abs() + self.level


class HistoryWeightedLoss(ValidTrainer):
    """A trainer that accumulates its losses. If `hparam` is nonzero, their sum scales the loss after step 6."""

    def model(self, params):
        self.total, self.weight = 0.0, 1.0
        return super().model(params)

    def after_step(self, model, params, step):
        self.weight = self.total if params.hparam and step == 6 else self.weight

    def loss(self, model, batch, params):
        loss = super().loss(model, batch, params)
        self.total += loss.item()
        return self.weight * loss


class DistillationTrainer(ValidTrainer):
    """A trainer that uses the output of a teacher's hidden layer as the target."""

    def split(self):
        self.teacher, self.features = nn.Sequential(nn.Linear(4, 1), nn.Tanh()).requires_grad_(False), {}
        self.register_hook(self.teacher[0])
        self.teacher(torch.zeros(1, 4))
        return super().split()

    def register_hook(self, layer):
        pass

    def compute_target(self, x):
        return self.teacher[0](x)

    def loss(self, model, batch, params):
        return F.mse_loss(model(batch[0]), self.compute_target(batch[0]))


class DistillationWithHook(DistillationTrainer):
    def register_hook(self, layer):
        layer.register_forward_hook(lambda module, inputs, output: self.features.update(hidden=output))

    def compute_target(self, x):
        self.teacher(x)
        return self.features["hidden"]


class DistillationWithDefaultArgument(DistillationWithHook):
    def register_hook(self, layer):
        layer.register_forward_hook(
            lambda module, inputs, output, features=self.features: features.update(hidden=output)
        )


class DistillationWithTuple(DistillationWithHook):
    def register_hook(self, layer):
        self.steps = (self.teacher[0], lambda output: self.features.update(hidden=output))

    def compute_target(self, x):
        self.steps[1](self.steps[0](x))
        return self.features["hidden"]


class DistillationWithPartial(DistillationWithHook):
    def register_hook(self, layer):
        self.hook = partial(lambda features, module, inputs, output: features.update(hidden=output), self.features)
        layer.register_forward_hook(self.hook)


class DataclassCounter(ValidTrainer):
    """A trainer that adds 1 to the loss once `counter.steps` exceeds 11."""

    @dataclass
    class StepCounter:
        steps: int = 0

    def split(self):
        self.counter = self.StepCounter()
        return super().split()

    def after_step(self, model, params, step):
        self.counter.steps += 1

    def loss(self, model, batch, params):
        return super().loss(model, batch, params) + (self.counter.steps > 11)


class SlotsCounter(DataclassCounter):
    @dataclass(slots=True)
    class StepCounter:
        steps: int = 0


class PydanticCounter(DataclassCounter):
    class StepCounter(BaseModel):
        steps: int = 0


class VariableLengthDataset(EpochDependentDataset):
    def __len__(self):
        return 8 * (self.epoch + 1)


class VariableEpochLength(ValidTrainer):
    def split(self):
        return headsweep.Split(VariableLengthDataset(), make_dataset(11, 1))


class HardExampleMining(ValidTrainer):
    """A trainer that, from step `hparam` on, updates the per-example scores by which `loader` selects examples."""

    def split(self):
        self.hardness = torch.ones(33)
        return super().split()

    def loader(self, dataset, params, training):
        return DataLoader(Subset(dataset, self.hardness.argsort()[:24].tolist()) if training else dataset, 8)

    def after_step(self, model, params, step):
        self.hardness[step] += step >= params.hparam


class TopKLoss(ValidTrainer):
    class Params(ValidTrainer.Params):
        batch_size: int = 32

    def loss(self, model, batch, params):
        errors = (model(batch[0]) - batch[1]).square().flatten()
        return errors.topk(min(16, len(errors))).values.mean()


class StochasticLoss(ValidTrainer):
    def loss(self, model, batch, params):
        return super().loss(model, (batch[0] + params.hparam * torch.randn_like(batch[0]), batch[1]), params)


class ContrastiveLoss(ValidTrainer):
    def loss(self, model, batch, params):
        one, other = (model(batch[0] + 0.01 * torch.randn_like(batch[0])) for _ in range(2))
        return F.cross_entropy(one @ other.T, torch.arange(len(one)))


class DistributedSamplerLoader(ValidTrainer):
    def loader(self, dataset, params, training):
        return DataLoader(dataset, 8, sampler=torch.utils.data.DistributedSampler(dataset, 2, 0) if training else None)


class OptimizerReplacement(ValidTrainer):
    def optimizer(self, model, params):
        self.current = torch.optim.Adam(model.parameters())
        return self.current

    def after_step(self, model, params, step):
        if step == params.hparam:
            self.current = torch.optim.SGD(model.parameters())


class WeightRollback(ValidTrainer):
    """A trainer that saves its weights each epoch, and restores the previous epoch's weights after epoch `hparam`."""

    def model(self, params):
        self.net, self.epoch, self.saved = super().model(params), 0, None
        return self.net

    def summarise(self, rows, params):
        self.epoch += 1
        if self.epoch == params.hparam:
            self.net.load_state_dict(self.saved)
        self.saved = copy.deepcopy(self.net.state_dict())
        return super().summarise(rows, params)


class UnmaskedPadding(ValidTrainer):
    """A trainer that averages over padded positions. Sequence lengths alternate, so all shards have equal padding."""

    def split(self):
        examples = [(torch.ones(1 + n % 2, 4), torch.ones(1)) for n in range(32)]
        return headsweep.Split(examples, examples[:8])

    def loader(self, dataset, params, training):
        def collate_examples(examples):
            x, y = zip(*examples, strict=True)
            return nn.utils.rnn.pad_sequence(x, batch_first=True), torch.stack(y)

        return DataLoader(dataset, 8, collate_fn=collate_examples)

    def loss(self, model, batch, params):
        return super().loss(model, (batch[0].mean(1), batch[1]), params)


class SkippedInitialSteps(ValidTrainer):
    def before_step(self, model, params):
        if not hasattr(self, "is_warm"):
            model.zero_grad()

    def after_step(self, model, params, step):
        if step == 6:
            self.is_warm = True


class ZeroInitialization(ValidTrainer):
    def model(self, params):
        model = nn.Linear(4, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model
