"""Opens confhead data, splits it by scene, and computes its statistics."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headsweep import InputError, hold_out
from headsweep_trainers.arrays import get_cached_example, sample_in_order
from headsweep_trainers.confhead import stereo
from headsweep_trainers.confhead.cache import CachedImages, is_cache
from headsweep_trainers.confhead.plain import PlainImages
from headsweep_trainers.confhead.settings import Data

STATISTICS_IMAGE_COUNT = 256

Images = PlainImages | CachedImages


def open_images(data: Data) -> Images:
    if data.path == "example":
        return PlainImages(get_cached_example("stereo-1", stereo.build_example))
    return CachedImages(data) if is_cache(data.path) else PlainImages(data.path)


def split_images(images: Images, data: Data) -> tuple[list[int], list[int], list[str]]:
    """Return train indices, dev indices and dev scenes. The split is stratified by (condition, weather)."""
    train_tagged_indices = [index for index, tags in enumerate(images.tags) if "train" in tags]
    strata: dict[tuple[str, str], set[str]] = {}
    for index in train_tagged_indices:
        strata.setdefault(images.conditions[index], set()).add(images.groups[index])
    kind = "group" if isinstance(images, PlainImages) else "scene tagged train"
    dev_scenes = {scene for scenes in strata.values() if len(scenes) > 1 for scene in hold_out(scenes, data)}
    dev_scenes = dev_scenes or set(hold_out((images.groups[index] for index in train_tagged_indices), data, kind))
    dev_candidates = [index for index in train_tagged_indices if images.groups[index] in dev_scenes]
    dev = sample_in_order(dev_candidates, data.dev_limit, data.split_seed)
    return [index for index in train_tagged_indices if images.groups[index] not in dev_scenes], dev, sorted(dev_scenes)


@dataclass(frozen=True)
class TrainStatistics:
    mean: Tensor
    """`mean` and `std` have shape (C, 1, 1)."""
    std: Tensor
    errors: Tensor
    """The errors of the labelled cells in the sampled images."""


def compute_train_statistics(images: Images, data: Data) -> TrainStatistics:
    errors = array("f")

    def read_channels(index: int) -> Tensor:
        example = images[index]
        errors.frombytes(example["error"][~example["error"].isnan()].float().numpy().tobytes())
        return torch.cat([example["features"].float(), example["extra_channels"]])

    mean, std = compute_channel_statistics(images, data, read_channels)
    if not errors:
        raise InputError(f"{data.path}: none of the sampled train images has a labelled cell.")
    return TrainStatistics(mean, std, torch.frombuffer(errors, dtype=torch.float32))


def compute_channel_statistics(
    images: Images, data: Data, read_channels: Callable[[int], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the (C, 1, 1) mean and std of sampled train images. `read_channels` maps an index to (C, h, w)."""
    # `means` and `variances` hold lists, because small tensors would fragment the glibc heap and retain up to 1 GB.
    means, variances = [], []
    for index in sample_in_order(split_images(images, data)[0], STATISTICS_IMAGE_COUNT, data.split_seed):
        cells = read_channels(index).flatten(1)
        centre = cells.mean(1)
        means.append(centre.tolist())
        variances.append((cells - centre[:, None]).square_().mean(1).tolist())
    between_image_variance, mean = torch.var_mean(torch.tensor(means, dtype=torch.float64), 0, correction=0)
    std = (between_image_variance + torch.tensor(variances, dtype=torch.float64).mean(0)).sqrt()
    std[std <= 1e-6 * mean.abs()] = 1  # Channels that are constant within rounding error are not scaled.
    return mean.float()[:, None, None], std.float()[:, None, None]
