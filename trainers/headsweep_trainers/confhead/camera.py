"""Computes a `p_error` map from a camera image."""

import os
from functools import lru_cache

import numpy as np
import torch
from PIL import Image

from headsweep import InputError
from headsweep_trainers.confhead.depth_model import MODEL_BY_CHANNEL_COUNT, DepthAnything, pool_disparity
from headsweep_trainers.confhead.grids import normalize_disparity
from headsweep_trainers.confhead.head import load_head

_get_depth_model = lru_cache(maxsize=1)(DepthAnything)


@torch.no_grad()
def p_error_map(
    image: Image.Image | np.ndarray | str | os.PathLike[str],
    checkpoint: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
) -> np.ndarray:
    """Return the probability of a depth error for each cell of the (h, w) grid that covers `image`.

    `model` is a Hugging Face model name or a directory. The default is the depth model recorded in `checkpoint`.
    """
    head, inputs, fields = load_head(checkpoint)
    if required_inputs := [name for name in ("temporal", "radar") if inputs[name]]:
        raise InputError(
            f"The head also needs {' and '.join(required_inputs)}. Train a head with inputs: [features, depth]."
        )
    if fields.get("cache") is None:
        raise InputError(
            f"The head in {checkpoint} was trained on plain data, not on a nuScenes cache. "
            "Call head.p_error with a tensor of its input channels."
        )
    channels = len(head.mean) - inputs["depth"]
    settings = fields["cache"].get("settings", {}) if isinstance(fields["cache"], dict) else {}
    name = model or settings.get("depth_model") or MODEL_BY_CHANNEL_COUNT.get(channels)
    if name is None:
        raise InputError(f"The checkpoint {checkpoint} does not record its depth model. Pass the `model` argument.")
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else Image.open(image)
    (disparity,), (features,) = _get_depth_model(os.fspath(name))([image])
    if inputs["features"] and len(features) != channels:
        raise InputError(f"The head expects {channels} features, but {name} outputs {len(features)}.")
    depth = torch.from_numpy(normalize_disparity(pool_disparity(disparity, features.shape[1:])))[None]
    parts = {"features": features.half().float(), "depth": depth}  # A cache stores features as float16.
    return head.p_error(torch.cat([part for key, part in parts.items() if inputs[key]])[None])[0, 0].numpy()
