"""The uncertainty trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor
from torch.utils.data import Subset

import headsweep
from headsweep import InputError, Metric, Split, Trainer, hold_out
from headsweep.toolkit import Checkpoint, Curves, Exportable, Maps, Measures, Picture, RawInputs, Rows, mean
from headsweep_trainers import sparsification
from headsweep_trainers.arrays import (
    ArrayFileDataset,
    compute_dev_batch_size,
    get_cached_example,
    sample_in_order,
    split_cpu_batch,
)
from headsweep_trainers.uncertainty import example
from headsweep_trainers.uncertainty.clips import SUFFIXES, ClipDataset, read_clip
from headsweep_trainers.uncertainty.head import UncertaintyHead, compute_token_nll, from_checkpoint

Batch = dict[str, Tensor]
STATISTICS_CLIP_COUNT = 512
SIGMA_BINS = 16
TOKENS_PER_PIECE = 8192
BASELINES = {"constant": "one variance for all tokens", "sigma": "a variance from sigma alone"}


class Params(headsweep.Params):
    batch_size: PositiveInt = 8
    """The number of clips per step, summed over all workers."""
    hidden: PositiveInt = 64
    """The width of the hidden layer."""
    um_min: float = -10.0
    """The lower bound to which the log-variance is clamped."""
    um_max: float = 10.0
    """The upper bound to which the log-variance is clamped."""
    use_sigma: bool = False
    """Add ln sigma^2 to the log-variance, and input ln sigma to the hidden layer. Every clip must then have a sigma."""

    @model_validator(mode="after")
    def _validate_clamp_range(self) -> Self:
        if not self.um_min < 0 < self.um_max:
            raise ValueError(
                f"expected um_min < 0 < um_max, but got um_min={self.um_min} and um_max={self.um_max}. "
                "The log-variance is initialised to 0 and has no gradient outside its clamp range."
            )
        return self


class Data(headsweep.Data):
    dev_limit: PositiveInt | None = 1000
    """The maximum number of dev clips."""


@dataclass(frozen=True)
class BaselineLogVariances:
    """The values of ln E[mse] over the train clips: overall, and per sigma bin if the data has sigmas."""

    constant: float
    sigmas: list[float]
    by_sigma: list[float]


class UncertaintyTrainer(Trainer):
    Params = Params
    Data = Data
    metrics = {"dev_nll": Metric(baselines=BASELINES), "dev_ause": Metric(), "dev_loss": Metric()}
    default_metric = "dev_nll"
    usage = (
        "from headsweep_trainers.uncertainty import load_head\n\n"
        'um = load_head("{path}")(x0_pred)  # (B, C, T, H, W) to log-variances of (B, 1, T, H, W)'
    )
    free_axes = (2, 3, 4)
    suits_bf16 = True
    fixed_examples = True
    draws_random = False

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        # `get_baselines` is cached, so that all trials' copies of this trainer share one lazily computed result.
        self.get_baselines: Callable[[], BaselineLogVariances] = cache(self._fit_baselines)

    @cached_property
    def clips(self) -> Any:
        if self.data.path == "example":
            self.terms = example.TERMS
        clips = ClipDataset(self._get_data_directory())
        self.dev_batch_size = compute_dev_batch_size(int(np.prod(clips.shape[1:])))
        return clips

    def _fit_baselines(self) -> BaselineLogVariances:
        train: Any = self.split().train
        sample = (train[index] for index in sample_in_order(range(len(train)), STATISTICS_CLIP_COUNT, 0))
        sigma, mse = np.array(sorted((clip["sigma"].item(), clip["mse"].mean().item()) for clip in sample)).T
        bin_count = np.clip(len(mse) // 8, 1, SIGMA_BINS)
        bins = [] if np.isnan(sigma).any() else np.array_split(np.arange(len(mse)), bin_count)

        def compute_log_mean(values: np.ndarray) -> float:
            return float(np.log(max(values.mean(), 1e-30)))

        bin_sigmas = [float(sigma[indices].mean()) for indices in bins]
        return BaselineLogVariances(
            compute_log_mean(mse), bin_sigmas, [compute_log_mean(mse[indices]) for indices in bins]
        )

    def split(self) -> Split:
        clips, dev_groups = self.clips, hold_out(self.clips.groups, self.data)
        is_dev = np.isin(clips.groups, dev_groups)
        dev = sample_in_order(np.flatnonzero(is_dev).tolist(), self.data.dev_limit, self.data.split_seed)
        return Split(Subset(clips, np.flatnonzero(~is_dev).tolist()), Subset(clips, dev), dev_groups, clips.files)

    def describe(self, params: Any) -> dict[str, Any]:
        if params.use_sigma and not self.get_baselines().sigmas:
            raise InputError(f"parameters.use_sigma: not every clip in {self.data.path} has a sigma.")
        return {}

    def model(self, params: Any) -> UncertaintyHead:
        return UncertaintyHead(**self._get_head_arguments(params))

    def prepare(self, batch: Batch, pack: Sequence[Any], training: bool) -> Batch:
        if any(params.use_sigma for params in pack):
            batch = batch | {"sigmas": batch["sigma"].view(-1, 1, 1, 1).expand_as(batch["mse"]).contiguous()}
        if training:
            return batch
        mse, baselines = batch["mse"].flatten(1), self.get_baselines()
        by_sigma = np.interp(batch["sigma"].cpu(), baselines.sigmas or [0], baselines.by_sigma or [np.nan])
        return batch | {
            "oracle_curve": sparsification.compute_oracle_curve(mse),
            "dev_nll_constant": compute_token_nll(mse.new_tensor(baselines.constant), mse.mean(1)),
            "dev_nll_sigma": compute_token_nll(mse.new_tensor(by_sigma), mse.mean(1)),
        }

    def pieces(self, batch: Batch) -> list[Batch]:
        maps = {name: batch[name].flatten() for name in ("mse", "sigmas") if name in batch}
        return split_cpu_batch({"x": batch["x"].flatten(0, -2)} | maps, TOKENS_PER_PIECE)

    def loss(self, model: UncertaintyHead, batch: Batch, params: Any) -> tuple[Tensor, int]:
        um = model.predict_tokens(batch["x"], batch.get("sigmas"))
        return compute_token_nll(um, batch["mse"]).sum(), batch["mse"].numel()

    def measure(self, model: UncertaintyHead, batch: Batch, params: Any) -> Measures:
        mse = batch["mse"].flatten(1)
        outputs = [model.predict_tokens(piece["x"], piece.get("sigmas")) for piece in self.pieces(batch)]
        um = torch.cat(outputs).view_as(mse)
        nll = compute_token_nll(um, mse).mean(1)
        return {
            "dev_loss": nll,
            "dev_nll": nll,
            "dev_nll_constant": batch["dev_nll_constant"],
            "dev_nll_sigma": batch["dev_nll_sigma"],
            "dev_ause": (sparsification.compute_curve(um, mse) - batch["oracle_curve"]).mean(1),
        }

    def summarise(self, rows: Rows, params: Any) -> dict[str, float]:
        return {name: mean(values) for name, values in rows.items()}

    def checkpoint(self, model: UncertaintyHead, params: Any) -> Checkpoint:
        return {
            "head": model.state_dict(),
            "arguments": self._get_head_arguments(params),
            "baselines": vars(self.get_baselines()),
        }

    def restore(self, checkpoint: Checkpoint, params: Any) -> UncertaintyHead:
        if (expected_channels := checkpoint["arguments"]["in_channels"]) != self.clips.shape[0]:
            raise InputError(
                f"The head expects {expected_channels} channels, but {self.data.path} has {self.clips.shape[0]}."
            )
        self.get_baselines = lambda: BaselineLogVariances(**checkpoint["baselines"])
        return from_checkpoint(checkpoint)

    def examples(self, split: str) -> Any:
        return self.clips if split == "all" else super().examples(split)

    def pictures(self, model: UncertaintyHead, batch: Batch, params: Any) -> list[Picture]:
        um, mse = model.predict_tokens(batch["x"], batch.get("sigmas")), batch["mse"]
        shown_indices = list(range(0, len(mse), -(-len(mse) // 8)))
        bins = um.flatten().argsort().chunk(20)
        predicted = [um.flatten()[b].mean().item() for b in bins]
        observed = [mse.flatten()[b].mean().log().item() for b in bins]
        maps = {
            "predicted variance": list(um[shown_indices, 0].exp()),
            "true squared error": list(mse[shown_indices, 0]),
        }
        lines = [("head", predicted, observed), ("ideal", predicted, predicted)]
        return [
            Maps("Predicted and true variance, in the first frame of dev clips", maps, one_scale=True),
            Curves("Predicted and true variance", "predicted log-variance", "log of the mean squared error", lines),
            sparsification.plot_curves(um.flatten(1), mse.flatten(1), "squared error"),
        ]

    @classmethod
    def predictor(cls, checkpoint: Checkpoint) -> Callable[[Tensor], Tensor]:
        return from_checkpoint(checkpoint).predict_from_channels

    def predictor_input(self, batch: Batch, params: Any) -> Tensor:
        return _build_input_channels(batch["x"].movedim(-1, 1), batch["sigma"], params)

    def raw_inputs(self, params: Any) -> RawInputs | None:
        if self.data.path.lower().endswith(".npy"):
            return None

        def read_input(path: str) -> Tensor:
            clip = read_clip(path, required=["sigma"] * params.use_sigma)
            return _build_input_channels(clip["x0_pred"][None], clip["sigma"], params)[0]

        files = ArrayFileDataset(self._get_data_directory(), SUFFIXES, read_input)
        return RawInputs(files, {"path": files.paths})

    @classmethod
    def exportable(cls, checkpoint: Checkpoint) -> Exportable:
        arguments = checkpoint["arguments"]
        example = torch.ones(2, arguments["in_channels"] + arguments.get("use_sigma", False), 3, 4, 5)
        return Exportable(cls.predictor(checkpoint), {"input": example}, cls.free_axes)

    def _get_data_directory(self) -> str:
        return get_cached_example("pans-1", example.build_example) if self.data.path == "example" else self.data.path

    def _get_head_arguments(self, params: Any) -> dict[str, Any]:
        head_arguments = params.model_dump(include={"hidden", "um_min", "um_max", "use_sigma"})
        return {"in_channels": self.clips.shape[0]} | head_arguments


def _build_input_channels(x0_pred: Tensor, sigma: Tensor, params: Any) -> Tensor:
    """Return `x0_pred`, with `sigma` appended as a last channel if `params.use_sigma` is set."""
    sigma_channel = sigma.view(-1, 1, 1, 1, 1).expand_as(x0_pred[:, :1])
    return torch.cat([x0_pred, sigma_channel], 1) if params.use_sigma else x0_pred
