"""Radar channels for trials that override `data.radar`. Each distinct override is called a variant."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from headsweep import InputError
from headsweep.toolkit import validate
from headsweep_trainers.confhead.cache import CachedImages
from headsweep_trainers.confhead.images import Images, compute_channel_statistics
from headsweep_trainers.confhead.settings import Data, Radar


def resolve_settings(params: Any, data: Data) -> Radar:
    overrides = {name: value for name in Radar.model_fields if (value := getattr(params, f"radar_{name}")) is not None}
    return _merge_settings(data.radar, tuple(overrides.items())) if overrides else data.radar


def get_radar_variant(params: Any, images: Images, data: Data) -> Radar | None:
    """Return the trial's radar settings, or None if it uses the `data.radar` channels or no radar input."""
    if (settings := resolve_settings(params, data)) == data.radar:
        return None
    if not isinstance(images, CachedImages):
        raise InputError(f"parameters: the radar settings require a nuScenes cache, but {data.path} is plain data.")
    return settings if "radar" in (params.inputs or images.channels) else None


def compute_radar_statistics(images: Any, data: Data, settings: Radar) -> tuple[Tensor, Tensor]:
    return compute_channel_statistics(images, data, lambda index: images.read_radar_channels(index, [settings])[0])


def compute_variant_channels(images: Any, data: Data, pack: Sequence[Any], indices: Tensor) -> dict[str, Tensor]:
    """Return (B, 2, h, w) channels for each variant in `pack`, keyed by the variant's `repr`."""
    pack_variants = list(dict.fromkeys(filter(None, (get_radar_variant(params, images, data) for params in pack))))
    if not pack_variants:
        return {}
    per_image = [images.read_radar_channels(index, pack_variants) for index in indices.tolist()]
    channels = torch.stack(per_image, 1).to(indices.device)
    return dict(zip(map(repr, pack_variants), channels, strict=True))


@cache
def _merge_settings(defaults: Radar, overrides: tuple[tuple[str, Any], ...]) -> Radar:
    return validate(Radar, defaults.model_dump() | dict(overrides), "parameters: radar")
