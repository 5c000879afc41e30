"""The confhead trainer."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Subset, default_collate

from headsweep import InputError, Metric, Split, Trainer
from headsweep.toolkit import (
    Checkpoint,
    Curves,
    Exportable,
    Maps,
    Measures,
    Picture,
    RawInputs,
    Rows,
    derive_seed,
    mean,
    suggest,
)
from headsweep_trainers import calibration, sparsification
from headsweep_trainers.arrays import ArrayFileDataset, compute_dev_batch_size, read_arrays, split_cpu_batch
from headsweep_trainers.confhead import baselines, breakdown, fast_layers, metrics, radar, sparse_layers, stereo
from headsweep_trainers.confhead.cache import is_cache
from headsweep_trainers.confhead.head import ConfHead, from_checkpoint
from headsweep_trainers.confhead.images import (
    Images,
    TrainStatistics,
    compute_train_statistics,
    open_images,
    split_images,
)
from headsweep_trainers.confhead.settings import INPUTS, Data, Params, Radar

Batch = dict[str, Any]
CELLS_PER_PIECE = 20_000
BASELINES = {"channel": "the best single input channel", "random": "a random order"}


class ConfheadTrainer(Trainer):
    Params = Params
    Data = Data
    metrics = {
        "dev_ause": Metric(baselines=BASELINES),
        "dev_aurg": Metric("maximize"),
        "dev_auroc": Metric("maximize"),
        "dev_auprc": Metric("maximize"),
        "dev_ece": Metric(depends_on=("tau",)),
        "dev_brier": Metric(depends_on=("tau",)),
        "dev_loss": Metric(depends_on=("tau", "class_weight")),
    }
    default_metric = "dev_ause"
    usage = (
        "from headsweep_trainers.confhead import load_head\n\n"
        'head, inputs, fields = load_head("{path}")\n'
        "p_error = head.p_error(x)  # (B, C, h, w) to (B, 1, h, w)"
    )
    free_axes = (2, 3)
    suits_bf16 = True
    fixed_examples = True
    draws_random = False

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        # The getters are cached functions, so that all trials' copies of this trainer share one lazily computed result.
        self._get_statistics: Callable[[], TrainStatistics] = cache(
            lambda: compute_train_statistics(self.images, self.data)
        )
        self._get_best_channel: Callable[[], Any] = cache(lambda: baselines.find_best_channel(self.images, self.data))
        self._get_radar_statistics = cache(
            lambda settings: radar.compute_radar_statistics(self.images, self.data, settings)
        )

    @cached_property
    def images(self) -> Images:
        images = open_images(self.data)
        self.dev_batch_size = compute_dev_batch_size(math.prod(images.shape[1:]))
        if self.data.path == "example":
            self.terms = stereo.TERMS
        elif images.description:
            self.terms = "nuScenes is by Motional, under CC BY-NC-SA 4.0, for non-commercial use."
        return images

    @property
    def statistics(self) -> TrainStatistics:
        return self._get_statistics()

    def split(self) -> Split:
        train, dev, scenes = split_images(self.images, self.data)
        if all(self.images[index]["error"].isnan().all() for index in dev):
            raise InputError(f"{self.data.path}: the dev images ({', '.join(scenes[:5])}) have no labelled cell.")
        return Split(self._create_subset(train), self._create_subset(dev), scenes, self.images.files)

    def describe(self, params: Any) -> dict[str, Any]:
        radar.get_radar_variant(params, self.images, self.data)
        return {
            "class_weight": self._compute_class_weight(params),
            "in_channels": len(self._get_channel_indices(params)),
        }

    def model(self, params: Any) -> ConfHead:
        channels = self._get_channel_indices(params)
        if params.weights_seed:
            torch.manual_seed(derive_seed(torch.initial_seed(), params.weights_seed))
        head = ConfHead(len(channels), params.widths, self._compute_class_weight(params))
        head.mean.copy_(self.statistics.mean[channels])
        head.std.copy_(self.statistics.std[channels])
        if variant := radar.get_radar_variant(params, self.images, self.data):
            head.mean[-2:], head.std[-2:] = self._get_radar_statistics(variant)
        return self._configure_head(head, params)

    def prepare(self, batch: Batch, pack: Sequence[Any], training: bool) -> Batch:
        """Standardise `batch` once for the whole `pack`. For dev data, add the labelled cells and the oracle curve."""
        features, error = batch["features"], batch["error"]
        device, rows = error.device, slice(None)
        if device.type == "cpu" and len(labelled := (~error.isnan()).any(2).any(0).nonzero()):
            # Crop the image rows that are outside the receptive field of every labelled cell.
            # GPU batches are not cropped, because GPUs need fixed tensor shapes.
            receptive_radius = max(len(params.widths) for params in pack)
            rows = slice(max(int(labelled[0]) - receptive_radius, 0), int(labelled[-1]) + receptive_radius + 1)
        error, channel_mean, channel_std = error[:, rows], *self._get_device_statistics(device)
        shape = (len(error), len(channel_mean), *error.shape[1:])
        x = torch.empty(shape, device=device, memory_format=torch.channels_last)
        x[:, : features.shape[1]], x[:, features.shape[1] :] = features[:, :, rows], batch["extra_channels"][:, :, rows]
        x = x.sub_(channel_mean).div_(channel_std)
        if torch.is_autocast_enabled(device.type):
            x = x.to(torch.get_autocast_dtype(device.type))
            x = fast_layers.pad_channels(x) if x.is_cuda else x
        prepared = {"x": x, "error": error, "label_mask": (~error.isnan()).float()}
        variants = radar.compute_variant_channels(self.images, self.data, pack, batch["index"])
        prepared |= {key: channels[:, :, rows] for key, channels in variants.items()}
        if not training:
            prepared |= _gather_labelled_cells(error) | {"index": batch["index"]}
            return prepared | {"baselines": baselines.measure_baselines(prepared, self._get_best_channel())}
        if sparse_layers.is_sparse_faster(x, batch["error"]):
            return {"pieces": [_to_sparse_piece(piece) for piece in self.pieces(prepared)]}
        return prepared

    def pieces(self, batch: Batch) -> list[Batch]:
        return batch.get("pieces") or split_cpu_batch(batch, CELLS_PER_PIECE // math.prod(self.images.shape[1:]))

    def loss(self, model: ConfHead, batch: Batch, params: Any) -> tuple[Tensor, Tensor]:
        logits = _compute_logits(model, batch)
        losses = _compute_losses(logits, batch["error"], batch["label_mask"], params.tau, model)
        return losses.sum(), batch["label_mask"].sum()

    def measure(self, model: ConfHead, batch: Batch, params: Any) -> Measures:
        logits = _compute_logits(model, batch).flatten(1).gather(1, batch["cell_indices"])
        error, is_valid, cells = batch["padded_errors"], batch["is_valid"], batch["cell_counts"]
        calibrated = model.calibrate(logits)
        curve = sparsification.compute_curve(logits, error)

        def sum_over_images(values: Tensor) -> tuple[Tensor, Tensor]:
            return values.masked_fill(cells == 0, 0), cells > 0

        def sum_over_cells(values: Tensor) -> tuple[Tensor, Tensor]:
            return (values * is_valid).sum(1, dtype=torch.float64), cells

        return {
            "dev_loss": sum_over_cells(_compute_losses(logits, error, is_valid.float(), params.tau, model)),
            "dev_ause": sum_over_images((curve - batch["oracle_curve"]).mean(1)),
            **{name: sum_over_images(values) for name, values in batch["baselines"].items()},
            "dev_aurg": sum_over_images(curve[:, 0] - curve.mean(1)),
            "dev_brier": sum_over_cells((calibrated.sigmoid() - (error > params.tau).float()).square()),
            "logit": calibrated.flatten()[batch["valid_indices"]],
            "error": batch["valid_errors"],
            "cell_counts": cells,
            "index": batch["index"],
        }

    def summarise(self, rows: Rows, params: Any) -> dict[str, float]:
        counts = metrics.count_labels_by_score(rows["logit"], rows["error"] > self.data.eval_tau)
        sums = calibration.compute_calibration_sums(rows["logit"].sigmoid(), rows["error"] > params.tau)
        return {name: mean(rows[name]) for name in breakdown.list_ratio_metrics(rows)} | {
            "dev_auroc": float(metrics.compute_auroc(*counts)),
            "dev_auprc": float(metrics.compute_auprc(*counts)),
            "dev_ece": float(calibration.compute_ece(sums)),
        }

    def checkpoint(self, model: ConfHead, params: Any) -> Checkpoint:
        """Return a checkpoint of `model`, with the keys of the original confhead project's checkpoint format."""
        input_names, data = self._get_input_names(params), self.data
        labels = {
            "align": data.align,
            "tau": params.tau,
            "min_depth": data.min_depth,
            "max_depth": data.max_depth,
        }
        return {
            "head": {name: tensor.contiguous() for name, tensor in model.state_dict().items()},
            "in_channels": len(model.mean),
            "widths": params.widths,
            "channels": [channel for name in input_names for channel in self.images.channels[name]],
            "inputs": {name: name in input_names for name in INPUTS}
            | {"labels": labels, "radar_cfg": radar.resolve_settings(params, data).model_dump()},
            "pos_weight": model.class_weight,
            "best_channel": self._get_best_channel(),
            "cache": self.images.description,
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> tuple[Self, Any]:
        """Return the trainer and parameters of `checkpoint`, whose `headsweep` metadata key is optional."""
        inputs = checkpoint["inputs"]
        labels = {key: inputs["labels"][key] for key in ("align", "min_depth", "max_depth")}
        radar_settings = {key: value for key, value in inputs["radar_cfg"].items() if key in Radar.model_fields}
        header = checkpoint.get("headsweep", {}).get("data")
        data = (dict(Data.inherited) | header if header else {"path": "", **labels}) | {"radar": radar_settings}
        input_names: Any = [name for name in INPUTS if inputs[name]]
        return cls(Data(**data)), Params(widths=checkpoint["widths"], tau=inputs["labels"]["tau"], inputs=input_names)

    def restore(self, checkpoint: Checkpoint, params: Any) -> ConfHead:
        """Restore the head, and standardise later batches with the statistics of its training data."""
        head, channels = from_checkpoint(checkpoint), self._get_channel_indices(params)
        if len(channels) != len(head.mean):
            raise InputError(f"The head expects {len(head.mean)} channels, but {self.data.path} has {len(channels)}.")
        channel_count = sum(map(len, self.images.channels.values()))
        stored_statistics = TrainStatistics(
            torch.zeros(channel_count, 1, 1), torch.ones(channel_count, 1, 1), torch.empty(0)
        )
        stored_statistics.mean[channels] = head.mean
        stored_statistics.std[channels] = head.std.masked_fill(head.std == 0, 1)
        self._get_statistics, best_channel = lambda: stored_statistics, checkpoint.get("best_channel")
        self._get_best_channel = lambda: best_channel if best_channel and best_channel[0] < channel_count else None
        self.__dict__.pop("_statistics_by_device", None)
        return self._configure_head(head, params)

    def examples(self, split: str) -> Any:
        """Return the examples of `split`, which may also be any tag of the cache's entries, such as `val`."""
        tags = self.images.tags
        if split in ("train", "dev"):
            train, dev, _ = split_images(self.images, self.data)
            return self._create_subset(dev if split == "dev" else train)
        if indices := [index for index, entry_tags in enumerate(tags) if split == "all" or split in entry_tags]:
            return self._create_subset(indices)
        split_names = sorted({"train", "dev", "all"}.union(*tags))
        raise InputError(f"--split: no entry is tagged {split}. {suggest(split, split_names)}")

    def breakdown(self, rows: Rows, params: Any) -> list[dict[str, Any]]:
        table = []
        for subset, part in breakdown.group_rows_by_subset(rows, self.images).items():
            scenes, intervals = breakdown.compute_confidence_intervals(
                part, self.images, params.tau, self.data.eval_tau
            )
            for name, value in self.summarise(part, params).items():
                low, high = intervals.get(name, (None, None))
                counts = {"images": len(part["index"]), "scenes": scenes}
                table.append({"subset": subset, "metric": name, "value": value, "low": low, "high": high, **counts})
        return table

    def pictures(self, model: ConfHead, batch: Batch, params: Any) -> list[Picture]:
        p_error, error = model.calibrate(_compute_logits(model, batch)).sigmoid(), batch["error"]
        labelled = ~error.isnan()
        exceeds_tau = (error > params.tau).float().where(labelled, torch.nan)
        cells, predicted, observed = calibration.compute_calibration_sums(
            p_error[labelled], error[labelled] > params.tau
        )
        shown_indices = list(range(0, len(error), -(-len(error) // (8 if error.shape[2] < 64 else 3))))
        reliability = [("head", predicted / cells, observed / cells), ("ideal", [0, 1], [0, 1])]
        maps = {
            "p_error": list(p_error[shown_indices]),
            f"AbsRel above {params.tau:.3g}": list(exceeds_tau[shown_indices]),
        }
        return [
            Maps("Predicted and true error", maps, one_scale=True),
            sparsification.plot_curves(p_error.flatten(1), error.flatten(1), "AbsRel"),
            Curves("Reliability", "p_error", f"fraction with AbsRel above {params.tau:.3g}", reliability),
        ]

    @classmethod
    def predictor(cls, checkpoint: Checkpoint) -> Callable[[Tensor], Tensor]:
        return from_checkpoint(checkpoint).p_error

    def predictor_input(self, batch: Batch, params: Any) -> Tensor:
        return torch.cat([batch["features"].float(), batch["extra_channels"]], 1)[:, self._get_channel_indices(params)]

    def raw_inputs(self, params: Any) -> RawInputs | None:
        if self.data.path.lower().endswith(".npy"):
            return None
        if self.data.path == "example" or is_cache(self.data.path):
            return RawInputs(_HeadInputs(self, params), {"path": [x for x in self.images.files if x.endswith(".npz")]})
        files = ArrayFileDataset(self.data.path, (".npz",), lambda path: read_arrays(path, ["inputs"])["inputs"])
        return RawInputs(files, {"path": files.paths})

    @classmethod
    def exportable(cls, checkpoint: Checkpoint) -> Exportable:
        example = torch.zeros(2, checkpoint["in_channels"], 8, 9)
        return Exportable(cls.predictor(checkpoint), {"input": example}, cls.free_axes)

    def _create_subset(self, indices: list[int]) -> Subset[Any]:
        return Subset(self.images, indices)  # type: ignore[arg-type]

    def _get_input_names(self, params: Any) -> list[str]:
        if missing := [name for name in params.inputs or () if name not in self.images.channels]:
            raise InputError(f"parameters.inputs: {missing[0]} needs a nuScenes cache. Plain data has only features.")
        return params.inputs or list(self.images.channels)

    def _get_channel_indices(self, params: Any) -> list[int]:
        input_names = self._get_input_names(params)
        input_by_channel = [name for name, channels in self.images.channels.items() for _ in channels]
        return [index for index, name in enumerate(input_by_channel) if name in input_names]

    def _compute_class_weight(self, params: Any) -> float:
        errors = self.statistics.errors
        positives = int((errors > params.tau).sum())
        if positives in (0, len(errors)):
            raise InputError(
                f"parameters.tau: at {params.tau:g} the train sample has no {'negative' if positives else 'positive'} "
                f"cell, because its AbsRel ranges from {errors.min():.3g} to {errors.max():.3g}. Set tau in that range."
            )
        return (len(errors) - positives) / positives if params.class_weight == "balanced" else params.class_weight

    def _configure_head(self, head: Any, params: Any) -> ConfHead:
        channels, variant = self._get_channel_indices(params), radar.get_radar_variant(params, self.images, self.data)
        head.radar = repr(variant) if variant else None
        uses_all_channels = len(channels) == len(self.statistics.mean) and not variant
        head.register_buffer("channels", None if uses_all_channels else torch.tensor(channels), persistent=False)
        return head.to(memory_format=torch.channels_last)

    @cached_property
    def _statistics_by_device(self) -> dict[torch.device, tuple[Tensor, Tensor]]:
        return {}

    def _get_device_statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._statistics_by_device:
            self._statistics_by_device[device] = (self.statistics.mean.to(device), self.statistics.std.to(device))
        return self._statistics_by_device[device]


class _HeadInputs:
    def __init__(self, trainer: ConfheadTrainer, params: Any) -> None:
        self._trainer, self._params = trainer, params

    def __len__(self) -> int:
        return len(self._trainer.images)

    def __getitem__(self, index: int) -> Tensor:
        return self._trainer.predictor_input(default_collate([self._trainer.images[index]]), self._params)[0]


def _compute_logits(head: Any, batch: Batch) -> Tensor:
    """Return the (B, h, w) logits of `head` for a prepared `batch`, or one logit per patch if it has `patches`."""
    x, patches = batch["x"], batch.get("patches")
    if head.channels is not None:
        x = x.permute(0, 2, 3, 1).index_select(3, head.channels).permute(0, 3, 1, 2)
    if head.radar:  # The in-place write is safe, because `index_select` has copied `x`.
        x[:, -2:] = (batch[head.radar] - head.mean[-2:]) / head.std[-2:]
    if patches:
        return sparse_layers.run_layers(head.net, x, patches).float()
    on_tensor_cores = x.is_cuda and x.dtype == torch.bfloat16
    return (fast_layers.run_layers(head.net, x) if on_tensor_cores else head.net(x))[:, 0].float()


def _compute_losses(logits: Tensor, error: Tensor, label_mask: Tensor, tau: float, head: ConfHead) -> Tensor:
    positive = error > tau
    weight = label_mask.masked_fill(positive, head.class_weight)
    return F.binary_cross_entropy_with_logits(logits, positive.float(), weight, reduction="none")


def _to_sparse_piece(piece: Batch) -> Batch:
    mask = piece["label_mask"].bool()
    cells = {name: piece[name][mask] for name in ("error", "label_mask")}
    return piece | cells | {"patches": sparse_layers.find_patches(mask)}


def _gather_labelled_cells(error: Tensor) -> Batch:
    """Gather the labelled cells of `error` into a NaN-padded (B, max count) tensor, so that sorting skips the rest."""
    missing = error.flatten(1).isnan()
    cells = (~missing).sum(1)
    cell_indices = missing.byte().argsort(dim=1, stable=True)[:, : max(int(cells.max()), 1)]
    padded_errors = error.flatten(1).gather(1, cell_indices)
    is_valid = ~padded_errors.isnan()
    valid_indices = is_valid.flatten().nonzero()[:, 0]
    shared = {
        "cell_indices": cell_indices,
        "padded_errors": padded_errors,
        "is_valid": is_valid,
        "cell_counts": cells,
        "valid_indices": valid_indices,
    }
    return shared | {
        "valid_errors": padded_errors.flatten()[valid_indices],
        "oracle_curve": sparsification.compute_oracle_curve(padded_errors),
    }
