"""The baselines for a head: the best single input channel, and a random order."""

import torch
from torch import Tensor

from headsweep_trainers import sparsification
from headsweep_trainers.arrays import sample_in_order
from headsweep_trainers.confhead.images import STATISTICS_IMAGE_COUNT, Images, split_images
from headsweep_trainers.confhead.settings import Data

MAX_LABELLED_CELLS = 50_000  # `find_best_channel` stops after it has read this many labelled cells.


def find_best_channel(images: Images, data: Data) -> list[int]:
    """Return the channel and the sign with the lowest AUSE on a sample of the train images."""
    sample = sample_in_order(split_images(images, data)[0], STATISTICS_IMAGE_COUNT, data.split_seed)
    means, cell_count = [], 0
    for sample_index in torch.randperm(len(sample), generator=torch.Generator().manual_seed(0)).tolist():
        example = images[sample[sample_index]]
        if (labelled := ~example["error"].isnan()).any():
            channels = torch.cat([example["features"].float(), example["extra_channels"]])[:, labelled]
            error = example["error"][labelled].expand(2 * len(channels), -1)
            means.append(sparsification.compute_curve(torch.cat([channels, -channels]), error).mean(1))
            if (cell_count := cell_count + error.shape[1]) > MAX_LABELLED_CELLS:
                break
    is_negated, channel = divmod(int(torch.stack(means).mean(0).argmin()), len(means[0]) // 2)
    return [channel, -1 if is_negated else 1]


def measure_baselines(batch: dict[str, Tensor], channel_and_sign: list[int] | None) -> dict[str, Tensor]:
    """Return each baseline's per-image AUSE for a dev `batch`. The random baseline's curve is the mean error."""
    oracle = batch["oracle_curve"]
    baseline_scores = {"dev_ause_random": oracle[:, 0] - oracle.mean(1)}
    if channel_and_sign:
        channel, sign = channel_and_sign
        scores = sign * batch["x"][:, channel].flatten(1).gather(1, batch["cell_indices"])
        curve = sparsification.compute_curve(scores, batch["padded_errors"])
        baseline_scores["dev_ause_channel"] = (curve - oracle).mean(1)
    return baseline_scores
