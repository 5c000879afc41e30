"""The trainer interface: parameters, data, a model, a loss and metrics, all in single-device PyTorch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from headsweep.config.schema import MAX_EPOCHS, Settings
from headsweep.core.errors import InputError, suggest
from headsweep.feature_cache.population import create_frozen_dataset
from headsweep.feature_cache.stage import Backbone, Collate, FrozenStage
from headsweep.state.clone import copy_weight_storage, get_methods
from headsweep.trainer import kept
from headsweep.trainer.deployment import Exportable, RawInputs, Signature
from headsweep.trainer.plots import Picture
from headsweep.trainer.schedules import FactorSchedule
from headsweep.trainer.scored_call import ScoredCall

Checkpoint = dict[str, Any]
Measures = dict[str, Tensor | tuple[Tensor, Tensor | int]]
Rows = dict[str, Tensor]


class Params(Settings):
    """The hyperparameters that a sweep can vary. Subclass it to add those of a trainer."""

    epochs: Annotated[int, Field(ge=1, le=MAX_EPOCHS)] = 8
    """The number of passes over the data. The schedule depends on it, so each value is a separate trial."""
    batch_size: PositiveInt = 32
    """The number of examples in a step, across all workers."""
    samples_per_epoch: PositiveInt | None = None
    """The maximum number of examples in an epoch, for earlier pruning and checkpoints."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 1e-4
    """AdamW's decoupled weight decay."""


class Data(Settings):
    """The settings that define the data that trials are scored on. They cannot be swept."""

    inherited: ClassVar[Mapping[str, Any]] = {}
    """The previous default of each setting whose default has changed, for sweeps and checkpoints that omit it.

    A sweep that has scores keeps its stored value of each such setting, unless its sweep file sets a value.
    """

    inputs_only: ClassVar[tuple[str, ...]] = ()
    """The settings that change a model's inputs but not its targets. Sweeps that differ in them are comparable."""

    path: str
    """`example`, a path or an s3:// URI. A trainer always receives `example` or a local path."""
    dev_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The fraction of groups that is held out."""
    split_seed: NonNegativeInt = 0
    """The seed that selects the held-out groups."""
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """The number of cross-validation folds, instead of `dev_fraction`. Configurations are ranked by the mean."""
    _fold: int = 0

    @property
    def dev_fold(self) -> int:
        """The zero-based index of the held-out fold."""
        return self._fold


@dataclass(frozen=True)
class Metric:
    goal: Literal["minimize", "maximize"] = "minimize"
    depends_on: tuple[str, ...] = ()
    """The parameters that change the metric's definition. The metric cannot rank a sweep that varies any of them."""
    baselines: Mapping[str, str] = field(default_factory=dict)
    """The description of each baseline that the winner is compared with, keyed by metric name suffix.

    For example, the baseline `linear` of the metric `accuracy` is reported as `accuracy_linear`.
    """


@dataclass(frozen=True)
class Split:
    train: Dataset[Any]
    dev: Dataset[Any]
    dev_groups: Sequence[str | int] = ()
    files: Sequence[str] | None = None
    """The files whose content is the data. The default is every file under `data.path`."""
    test: Dataset[Any] | None = None
    """The test split, which the search never uses. Only the winner is scored on it."""
    notes: Sequence[str] = ()
    """Messages about the data that `check` and `run` print, such as the number of dropped rows."""

    def part(self, name: str) -> Dataset[Any]:
        parts = {"dev": self.dev, "train": self.train} | ({} if self.test is None else {"test": self.test})
        if name == "all":
            return ConcatDataset([parts[part] for part in ("train", "dev", "test") if part in parts])
        if name not in parts:
            raise InputError(f"--split: there is no split {name}. {suggest(name, [*parts, 'all'])}")
        return parts[name]


class Trainer(ABC):
    """The base class of trainers. Subclasses must define `split`, `model` and `loss`. Other methods have defaults.

    Each trial gets its own copy of the trainer, made after `split`. Only `loader`, `prepare` and `noise` run once
    for a whole pack.
    """

    Params: type[Any] = Params
    Data: type[Any] = Data
    metrics: dict[str, Metric] = {"dev_loss": Metric()}
    default_metric = "dev_loss"
    version = "1"
    """The version of an installed trainer, incremented when its results change. A trainer file is hashed instead."""
    terms = "The data's own terms apply to this model."
    """The terms of use in the model card."""
    usage = 'import torch\n\nmodel.load_state_dict(torch.load("{path}", weights_only=True)["model"])'
    """The model card's Python snippet that loads the checkpoint at {path}."""
    free_axes: tuple[int, ...] = ()
    """Axes of the predictor's input and output that may have any size, besides the first."""
    dev_batch_size = 256
    scheduler_interval: Literal["step", "epoch"] | None = None
    """The interval at which the scheduler is stepped.

    None is equivalent to "step", except that an epoch-based scheduler is rejected.
    """
    suits_bf16 = False
    """Whether `precision: auto` may select bf16.

    bf16 has three significant digits, so inputs and targets should be normalized to a magnitude near 1.
    """

    # `fixed_examples` and `draws_random` are performance hints. Each is verified, and neither affects results.
    fixed_examples = False
    """Whether `dataset[i]` returns the same tensors on every call and thread, so that they may be cached."""
    draws_random = True
    """False if the model and loss use no global generator, so a multi-core worker can run trials concurrently."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @abstractmethod
    def split(self) -> Split:
        """Return the datasets. `split` is called once in each process, before any other method."""

    @abstractmethod
    def model(self, params: Any) -> nn.Module: ...

    @abstractmethod
    def loss(self, model: Any, batch: Any, params: Any) -> Tensor | tuple[Tensor, Tensor | int]:
        """Return the mean loss over the examples of `batch`, or a (sum, term count) pair for a masked loss."""

    def keep(self, **values: Any) -> None:
        """Set attributes from `split`, such as a label mapping, and store them in each checkpoint.

        When a checkpoint is scored on other data, the stored values override `values`.
        """
        kept.keep_values(self, values)

    def frozen(
        self,
        dataset: Any,
        backbone: Backbone,
        key: str | None = None,
        batch_size: int = 64,
        collate_fn: Collate | None = None,
    ) -> Any:
        """Return `dataset` with each example's first field replaced by the output of `backbone`. Call it in `split`.

        The backbone runs once for each example, and its output is cached on disk. The cache is keyed by the examples,
        the weights and the trainer's local files, or else by `key`. A cache hit is verified on one batch, except for a
        lazy backbone with a `key`, which must change whenever the features would.
        With random augmentation nothing is cached, and the backbone runs once for each batch of a whole pack.
        """
        return create_frozen_dataset(self, dataset, FrozenStage(backbone, collate_fn), key, batch_size)

    def loader(self, dataset: Any, params: Any, training: bool) -> DataLoader[Any]:
        """Return a DataLoader. Override it for `collate_fn`, samplers, `drop_last`, `num_workers` or iterable data."""
        return DataLoader(dataset, params.batch_size if training else self.dev_batch_size, shuffle=training)

    def measure(self, model: Any, batch: Any, params: Any) -> Measures:
        """Return, for each metric on a dev batch, a value for each example or a (sum, count) pair.

        `loss` supplies `dev_loss` unless the result includes it. Non-metric keys are only passed to `summarise`.
        """
        return {}

    def summarise(self, rows: Rows, params: Any) -> dict[str, float]:
        """Compute the metrics from `rows`: the `measure` results of all dev batches, concatenated on the first axis."""
        metrics = type(self).metrics
        baselines = [f"{name}_{suffix}" for name, metric in metrics.items() for suffix in metric.baselines]
        return {name: mean(values) for name, values in rows.items() if name in ("dev_loss", *metrics, *baselines)}

    def prepare(self, batch: Any, pack: Sequence[Any], training: bool) -> Any:
        """Preprocess `batch` once for all trials. `pack` contains their parameters."""
        return batch

    def pieces(self, batch: Any) -> Iterable[Any]:
        """Split a prepared `batch` into micro-batches, sized for the CPU cache, whose losses sum to the batch loss."""
        return [batch]

    def noise(self, size: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Return random tensors with a row for each example, which are added to a dict batch.

        The tensors do not depend on the worker count, and on dev data are identical for every trial.
        """
        return {}

    def optimizer(self, model: Any, params: Any) -> torch.optim.Optimizer:
        # Frozen weights are included, so that they train if they are unfrozen later.
        weights = [weight for weight in model.parameters() if weight.is_floating_point() or weight.is_complex()]
        fused = not any(weight.is_complex() for weight in weights)
        return torch.optim.AdamW(weights, params.lr, weight_decay=params.weight_decay, fused=fused)

    def scheduler(self, optimizer: torch.optim.Optimizer, params: Any, steps: int) -> Any:
        """Return a scheduler that is stepped `steps` times (see `scheduler_interval`), or None for a constant rate.

        `ReduceLROnPlateau` is always stepped after each epoch, on the sweep's metric. The default follows `schedule`.
        """
        if "initial_lr" in optimizer.param_groups[0] and not is_overridden(self, "schedule"):
            return None  # `optimizer` attached a scheduler, which the trainer steps itself.
        schedule = get_methods(self).schedule
        return FactorSchedule(optimizer, lambda step: schedule(params, min(step, steps), steps))

    def schedule(self, params: Any, step: int, steps: int) -> float:
        """Return the learning rate multiplier after `step` of `steps` steps."""
        return 0.5 * (1 + math.cos(math.pi * step / steps))

    def before_step(self, model: Any, params: Any) -> None:  # noqa: B027
        """Run without autograd before each optimizer step, when the gradients are final, for example to clip them."""

    def after_step(self, model: Any, params: Any, step: int) -> None:  # noqa: B027
        """Run without autograd after each optimizer step, for example to update an average of the weights."""

    def describe(self, params: Any) -> dict[str, Any]:
        """Return additional keys for `config.json`. Raise InputError if `params` are invalid for the data."""
        return {}

    def checkpoint(self, model: Any, params: Any) -> Checkpoint:
        """Return the content of `best.pt`: tensors and plain values only."""
        return {"model": model.state_dict()}

    def restore(self, checkpoint: Checkpoint, params: Any) -> nn.Module:
        model = copy_weight_storage(get_methods(self).model(params))
        kept.restore_changes(self, model, checkpoint)
        model.load_state_dict(checkpoint["model"])
        return model

    def examples(self, split: str) -> Dataset[Any]:
        """Return the dataset that `headsweep evaluate --split` scores."""
        return get_methods(self).split().part(split)

    def breakdown(self, rows: Rows, params: Any) -> list[dict[str, Any]]:
        """Return the rows of the table that `headsweep evaluate` prints."""
        scores = get_methods(self).summarise(rows, params)
        return [{"subset": "all", "metric": metric, "value": value} for metric, value in scores.items()]

    def pictures(self, model: Any, batch: Any, params: Any) -> list[Picture]:
        """Return the report's plots of the winner, from one dev batch on the CPU."""
        return []

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> tuple[Self, Any]:
        """Return the trainer and the parameters that wrote `checkpoint`. No data is read."""
        header = checkpoint["headsweep"]
        trainer = cls(cls.Data(**dict(cls.Data.inherited) | header["data"]))
        kept.restore_kept_values(trainer, checkpoint)
        return trainer, cls.Params(**header["params"])

    @classmethod
    def predictor(cls, checkpoint: Checkpoint) -> Callable[..., Any]:
        """Return the prediction function that `predict`, `export` and the MLflow model use.

        The default repeats the module call that produced the checkpoint's score.
        """
        trainer, params = cls.from_checkpoint(checkpoint)
        call = ScoredCall(**checkpoint["headsweep"].get("call", {}))
        try:
            return call.bind(trainer, get_methods(trainer).restore(checkpoint, params).eval())
        except AttributeError:  # `model` reads an attribute that `split` creates and no checkpoint can store.
            get_methods(trainer).split()
            kept.restore_kept_values(trainer, checkpoint)
            return call.bind(trainer, get_methods(trainer).restore(checkpoint, params).eval())

    def predictor_input(self, batch: Any, params: Any) -> Tensor:
        """Return the input of a custom `predictor`, extracted from a dev `batch` that `prepare` has not processed."""
        fields = batch.values() if isinstance(batch, Mapping) else batch
        return batch if isinstance(batch, Tensor) else next(iter(fields))

    def raw_inputs(self, params: Any) -> RawInputs | None:
        """Return the inputs for `headsweep predict` from the unlabelled `data.path`. `split` has not run.

        A result of None means that `data.path` is an .npy file of predictor inputs, or is read by `split`.
        """
        return None

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        """Convert `outputs` to CSV columns. If `classes` was kept, the prediction is the class at the argmax."""
        classes = getattr(self, "classes", None)
        if isinstance(classes, list | tuple | np.ndarray) and outputs.shape[1:] == (len(classes),):
            return {"prediction": [classes[index] for index in outputs.argmax(1)], "output": outputs}
        return {"prediction": outputs.reshape(-1) if outputs[0].size == 1 else outputs}

    @classmethod
    def exportable(cls, checkpoint: Checkpoint) -> Exportable | None:
        """Return the function that `headsweep export` writes. None means tracing the predictor on a dev batch."""
        return None

    @classmethod
    def signature(cls, checkpoint: Checkpoint) -> Signature | None:
        """Return the predictor's signature, or None to infer it by running the predictor on a dev example."""
        return None


def is_overridden(trainer: Trainer, name: str) -> bool:
    return next(vars(base)[name] for base in type(trainer).__mro__ if name in vars(base)) is not vars(Trainer)[name]


def mean(values: Tensor) -> float:
    """Return the mean of per-example `values`, or of (sum, count) rows."""
    values = values.double()
    return float(values[:, 0].sum() / values[:, 1].sum() if values.ndim == 2 else values.mean())
