"""Metrics for the day, rain and night subsets, with confidence intervals from a bootstrap over scenes."""

from typing import Any

import torch
from torch import Tensor

from headsweep.toolkit import Rows, generator
from headsweep_trainers import calibration
from headsweep_trainers.confhead import metrics
from headsweep_trainers.confhead.images import Images

RESAMPLE_COUNT = 1000
SCORE_BINS = 2048  # AUROC and AUPRC are resampled from each scene's histogram of scores.
PER_CELL_COLUMNS = ("logit", "error")


def list_ratio_metrics(rows: Rows) -> list[str]:
    """Return the names of the metrics that are measured as a sum and a count."""
    return [name for name in rows if name.startswith("dev_")]


def get_subset_name(condition: str, weather: str) -> str:
    """Return "night", "rain" or "day", in that precedence, or "" if `condition` and `weather` are empty."""
    text = f"{condition} {weather}".lower()
    return next((name for name in ("night", "rain") if name in text), "day" if text.strip() else "")


def group_rows_by_subset(rows: Rows, images: Images) -> dict[str, Rows]:
    names = [get_subset_name(*images.conditions[index]) for index in rows["index"].tolist()]
    rows_by_subset = {
        name: _select_rows(rows, [n == name for n in names]) for name in ("day", "rain", "night") if name in names
    }
    return {"all": rows} | rows_by_subset


def compute_confidence_intervals(rows: Rows, images: Images, tau: float, eval_tau: float) -> tuple[int, dict[str, Any]]:
    """Return the scene count and a 95% confidence interval per metric. Intervals require at least two scenes."""
    scenes = [images.groups[index] for index in rows["index"].tolist()]
    names = sorted(set(scenes))
    if len(names) < 2 or not len(rows["logit"]):
        return len(names), {}
    sample = rows["logit"][:: max(1, len(rows["logit"]) // 1_000_000)].sort().values
    edges = sample[torch.linspace(0, len(sample) - 1, SCORE_BINS + 1)[1:-1].long()]
    per_cell = {name: rows[name].split(rows["cell_counts"].tolist()) for name in PER_CELL_COLUMNS}
    images_by_scene: dict[str, list[int]] = {name: [] for name in names}
    for image, scene in enumerate(scenes):
        images_by_scene[scene].append(image)

    def compute_scene_sums(image_indices: list[int]) -> dict[str, Tensor]:
        logit, error = (torch.cat([per_cell[name][image] for image in image_indices]) for name in PER_CELL_COLUMNS)
        bins, positive = SCORE_BINS - 1 - torch.bucketize(logit, edges), error > eval_tau
        return {name: rows[name][image_indices].double().sum(0) for name in list_ratio_metrics(rows)} | {
            "positives": torch.bincount(bins[positive], minlength=SCORE_BINS).double(),
            "negatives": torch.bincount(bins[~positive], minlength=SCORE_BINS).double(),
            "calibration": calibration.compute_calibration_sums(logit.sigmoid(), error > tau),
        }

    by_scene = [compute_scene_sums(image_indices) for image_indices in images_by_scene.values()]
    resampled_scenes = torch.randint(len(names), (RESAMPLE_COUNT, len(names)), generator=generator("bootstrap"))
    ones = torch.ones(resampled_scenes.shape)
    weights = torch.zeros_like(ones).scatter_add_(1, resampled_scenes, ones).double()
    total = {key: torch.tensordot(weights, torch.stack([s[key] for s in by_scene]), 1) for key in by_scene[0]}
    values = {name: total[name][:, 0] / total[name][:, 1] for name in list_ratio_metrics(rows)} | {
        "dev_auroc": metrics.compute_auroc(total["positives"], total["negatives"]),
        "dev_auprc": metrics.compute_auprc(total["positives"], total["negatives"]),
        "dev_ece": calibration.compute_ece(total["calibration"]),
    }
    quantiles = torch.tensor([0.025, 0.975], dtype=torch.float64)
    return len(names), {name: value.nanquantile(quantiles).tolist() for name, value in values.items()}


def _select_rows(rows: Rows, is_selected: list[bool]) -> Rows:
    by_image = torch.tensor(is_selected)
    by_cell = by_image.repeat_interleave(rows["cell_counts"])
    return {name: values[by_cell if name in PER_CELL_COLUMNS else by_image] for name, values in rows.items()}
