"""The regressor trainer."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import Subset

from headsweep import InputError, Metric, Split, Trainer
from headsweep.toolkit import Checkpoint, Curves, Exportable, Measures, Picture, RawInputs, Rows, mean
from headsweep_trainers.arrays import sample_in_order
from headsweep_trainers.regressor import dropout, example
from headsweep_trainers.regressor.policy import Policy, from_checkpoint
from headsweep_trainers.regressor.series import Series, read_series
from headsweep_trainers.regressor.settings import Data, Params
from headsweep_trainers.regressor.windows import Windows

Batch = dict[str, Tensor]
SAMPLE_COUNT = 8
BASELINES = {"linear": "a least-squares linear fit"}
STATISTICS_WINDOW_COUNT = 30_000
NETWORK_PARAMETERS = {
    "num_layers",
    "num_attention_heads",
    "embedding_dim",
    "p_drop_emb",
    "p_drop_attn",
    "causal_attn",
    "num_cond_layers",
    "norm_first",
}


class PolicyWithEma(nn.Module):
    """The trained policy (`online`) and its exponential moving average (`average`), used for metrics and saving."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.online = policy
        self.average = copy.deepcopy(policy).requires_grad_(False)
        self.masks = dropout.install_dropout(policy)
        self.weights = list(self.average.parameters()), list(self.online.parameters())


class RegressorTrainer(Trainer):
    Params = Params
    Data = Data
    metrics = {
        "dev_energy": Metric(baselines=BASELINES),
        "dev_ade": Metric(baselines=BASELINES),
        "dev_min_ade": Metric(),
        "dev_loss": Metric(depends_on=("objective", "relative")),
    }
    default_metric = "dev_energy"
    usage = (
        "from headsweep_trainers.regressor import load_policy\n\n"
        'policy = load_policy("{path}")\n'
        "trajectories = policy.sample(observations, samples=8)  # (B, history, dim) to (B, 8, horizon, dim)"
    )
    dev_batch_size = 32
    suits_bf16 = True
    fixed_examples = True
    draws_random = False  # On a CPU, each model has its own dropout generator.

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        # The getters are cached functions, so that all trials' copies of this trainer share one lazily computed result.
        self.get_sample_windows = cache(self._sample_windows)
        self.get_linear_weights: Callable[[], Tensor] = cache(self._fit_linear_baseline)

    @cached_property
    def series(self) -> Series:
        if self.data.path == "example":
            self.terms = example.TERMS[self.data.series]
        return read_series(self.data)

    @cached_property
    def windows(self) -> Any:
        return Windows(self.series, self.data)

    def _sample_windows(self) -> Batch:
        return self.windows[sample_in_order(self.windows.split_steps()[0], STATISTICS_WINDOW_COUNT, 0)]

    def _fit_linear_baseline(self) -> Tensor:
        """Fit the baseline by least squares from a window's observations to its targets."""
        targets = self.get_sample_windows()["targets"].flatten(1).double()
        design_matrix = _build_design_matrix(self.get_sample_windows()["observations"])
        return torch.linalg.lstsq(design_matrix, targets, driver="gelsd").solution

    def split(self) -> Split:
        train, dev, episodes = self.windows.split_steps()
        dev = sample_in_order(dev, self.data.dev_limit, self.data.split_seed)
        parts = Subset(self.windows, train), Subset(self.windows, dev)
        return Split(*parts, episodes, self.series.files, notes=self.windows.describe_exclusions())

    def describe(self, params: Any) -> dict[str, Any]:
        return {"anchors": self.windows.resolve_anchors() if params.relative else None}

    def model(self, params: Any) -> PolicyWithEma:
        policy = Policy(**self._get_policy_arguments(params))
        policy.fit_standardizers(**self.get_sample_windows())
        return PolicyWithEma(policy)

    def optimizer(self, model: PolicyWithEma, params: Any) -> torch.optim.Optimizer:
        return model.online.net.configure_optimizers(params.lr, params.weight_decay)

    def schedule(self, params: Any, step: int, steps: int) -> float:
        warmup_steps = int(params.warmup * steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return super().schedule(params, step - warmup_steps, steps - warmup_steps)

    def after_step(self, model: PolicyWithEma, params: Any, step: int) -> None:
        get_ema_multi_avg_fn(min(params.ema_decay, (1 + step) / (10 + step)))(*model.weights, None)

    def noise(self, size: int, generator: torch.Generator) -> Batch:
        shape = (size, self.data.horizon, self.windows.target_dim)
        return {
            "noise": torch.randn(shape, generator=generator),
            "time": torch.rand(size, generator=generator),
            "seed": torch.randint(2**31, (size,), generator=generator),
        }

    def prepare(self, batch: Batch, pack: Sequence[Any], training: bool) -> Batch:
        if training:
            return batch
        targets = batch["targets"]
        linear = (_build_design_matrix(batch["observations"]) @ self.get_linear_weights().to(targets.device)).view_as(
            targets
        )
        distances = (linear - targets).norm(dim=-1)
        return batch | {"dev_ade_linear": distances.mean(-1), "dev_energy_linear": distances.square().mean(-1).sqrt()}

    def loss(self, model: PolicyWithEma, batch: Batch, params: Any) -> tuple[Tensor, int]:
        if not batch["seed"].is_cuda:
            model.masks.set_seed(int(batch["seed"][0]))
        return _compute_losses(model.online, batch).sum(), len(batch["targets"])

    def measure(self, model: PolicyWithEma, batch: Batch, params: Any) -> Measures:
        samples, true_targets = _sample_trajectories(model.average, batch), batch["targets"]
        # The distance between two trajectories is the root mean square of their per-step Euclidean distances.
        flat, scale = samples.flatten(2), self.data.horizon**-0.5
        target_distance = (flat - true_targets.flatten(1)[:, None]).norm(dim=-1).mean(1)
        pair_count = SAMPLE_COUNT * (SAMPLE_COUNT - 1)
        pairwise_distance = (flat[:, :, None] - flat[:, None]).norm(dim=-1).sum((1, 2)) / pair_count
        return {
            "dev_loss": _compute_losses(model.average, batch),
            "dev_energy": (target_distance - pairwise_distance / 2) * scale,
            "dev_energy_linear": batch["dev_energy_linear"],
            "dev_ade": (samples.mean(1) - true_targets).norm(dim=-1).mean(-1),
            "dev_ade_linear": batch["dev_ade_linear"],
            "dev_min_ade": (samples - true_targets[:, None]).norm(dim=-1).mean(-1).amin(1),
        }

    def summarise(self, rows: Rows, params: Any) -> dict[str, float]:
        return {name: mean(values) for name, values in rows.items()}

    def checkpoint(self, model: PolicyWithEma, params: Any) -> Checkpoint:
        return {
            "policy": model.average.state_dict(),
            "arguments": self._get_policy_arguments(params),
            "linear_fit": self.get_linear_weights(),
        }

    def restore(self, checkpoint: Checkpoint, params: Any) -> PolicyWithEma:
        policy = from_checkpoint(checkpoint)
        expected_dims = policy.net.cond_dim, policy.net.in_dim
        actual_dims = self.windows.observation_dim, self.windows.target_dim
        if expected_dims != actual_dims:
            raise InputError(
                f"The model has (observation, target) dimensions {expected_dims}, "
                f"but {self.data.path} has {actual_dims}."
            )
        self.get_linear_weights = lambda: checkpoint["linear_fit"]
        return PolicyWithEma(policy)

    def examples(self, split: str) -> Any:
        if split == "all":
            return Subset(self.windows, self.windows.find_window_steps(self.windows.episode_spans, "input"))
        return super().examples(split)

    def pictures(self, model: PolicyWithEma, batch: Batch, params: Any) -> list[Picture]:
        batch = {name: values[:: max(1, len(values) // 3)][:3] for name, values in batch.items()}
        is_planar, steps = self.windows.target_dim == 2, range(1, self.data.horizon + 1)
        axes = ("first dimension", "second dimension") if is_planar else ("steps ahead", self.series.target_columns[0])
        pictures: list[Picture] = []
        for samples, true_targets in zip(_sample_trajectories(model.average, batch), batch["targets"], strict=True):
            paths = [*(("sampled", path) for path in samples), ("true", true_targets)]
            lines = [
                (label, path[:, 0], path[:, 1]) if is_planar else (label, steps, path[:, 0]) for label, path in paths
            ]
            pictures.append(Curves(f"Sampled and true trajectories, window {len(pictures) + 1}", *axes, lines))
        return pictures

    @classmethod
    def predictor(cls, checkpoint: Checkpoint) -> Callable[[Tensor], Tensor]:
        """Return a function that draws `SAMPLE_COUNT` samples per window.

        All windows use the same initial noise, so the results do not depend on the batch size.
        """
        policy = from_checkpoint(checkpoint)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(1, SAMPLE_COUNT, *policy.target_scale.mean.shape, generator=generator)
        return lambda observations: policy.denoise(observations, noise.repeat(len(observations), 1, 1, 1))

    def raw_inputs(self, params: Any) -> RawInputs | None:
        """Return one input for each step with `data.history` observations. Target columns are not required."""
        if self.data.path.lower().endswith(".npy"):
            return None
        data = self.data.model_copy(update={"targets": []})
        return Windows(read_series(data), data).build_history_inputs()

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        """Return the samples' mean and standard deviation as (horizon, dim), or as (horizon,) for one dimension."""
        outputs = outputs[..., 0] if outputs.shape[-1] == 1 else outputs
        return {"prediction": outputs.mean(1), "std": outputs.std(1, ddof=1)}

    @classmethod
    def exportable(cls, checkpoint: Checkpoint) -> Exportable:
        policy = from_checkpoint(checkpoint)
        observations, noise = policy.observation_scale.mean, policy.target_scale.mean
        inputs = {"observations": observations.repeat(2, 1, 1), "noise": noise.repeat(2, SAMPLE_COUNT, 1, 1)}
        return Exportable(policy.denoise, inputs)

    def _get_policy_arguments(self, params: Any) -> dict[str, Any]:
        dim = self.windows.target_dim
        shapes = {"in_dim": dim, "out_dim": dim, "cond_dim": self.windows.observation_dim}
        shapes |= {"in_horizon": self.data.horizon, "cond_horizon": self.data.history}
        network = shapes | params.model_dump(include=NETWORK_PARAMETERS)
        return {
            "network": network,
            "objective": params.objective,
            "sample_steps": params.sample_steps,
            **self.describe(params),
        }


def _compute_losses(policy: Policy, batch: Batch) -> Tensor:
    return policy.compute_losses(batch["observations"], batch["targets"], batch["noise"], batch["time"])


def _sample_trajectories(policy: Policy, batch: Batch) -> Tensor:
    size, *shape = batch["targets"].shape
    noise = torch.randn(size, SAMPLE_COUNT, *shape, generator=torch.Generator().manual_seed(int(batch["seed"][0])))
    return policy.denoise(batch["observations"], noise.to(batch["targets"].device))


def _build_design_matrix(observations: Tensor) -> Tensor:
    return nn.functional.pad(observations.flatten(1).double(), (0, 1), value=1)
