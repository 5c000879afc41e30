"""The frozen depth model, Depth Anything V2, which is loaded with transformers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from headsweep import InputError

MODEL_BY_CHANNEL_COUNT = {
    c: f"depth-anything/Depth-Anything-V2-{s}-hf" for c, s in {32: "Small", 64: "Base", 128: "Large"}.items()
}
SHORT_SIDE_PIXELS = 518
PATCH_SIZE = 14
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class DepthModel(Protocol):
    def feature_shape(self, width: int, height: int) -> tuple[int, int, int]:
        """Return the feature shape (C, h, w) for an image of `width` by `height` pixels."""

    def __call__(self, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        """Return relative disparity (B, H, W) at any resolution and features (B, C, h, w), on the CPU."""


def compute_input_size(width: int, height: int) -> tuple[int, int]:
    scale = SHORT_SIDE_PIXELS / min(width, height)
    return round(width * scale / PATCH_SIZE) * PATCH_SIZE, round(height * scale / PATCH_SIZE) * PATCH_SIZE


class DepthAnything:
    def __init__(self, name: str) -> None:
        """Wrap the model `name`, which is a Hugging Face model name or a directory."""
        self._name = name
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def feature_shape(self, width: int, height: int) -> tuple[int, int, int]:
        width, height = compute_input_size(width, height)
        channel_count = self._load_pretrained("AutoConfig").fusion_hidden_size // 2
        return channel_count, 2 * height // PATCH_SIZE, 2 * width // PATCH_SIZE

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        width, height = compute_input_size(*images[0].size)
        resized = [image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC) for image in images]
        pixels = torch.from_numpy(np.stack([np.asarray(image) for image in resized])).to(self._device) / 255
        pixels = (pixels - pixels.new_tensor(IMAGENET_MEAN)) / pixels.new_tensor(IMAGENET_STD)
        activations: list[Tensor] = []
        with self._model.head.conv1.register_forward_hook(lambda _, __, output: activations.append(output)):
            disparity = self._model(pixel_values=pixels.permute(0, 3, 1, 2)).predicted_depth
        features = F.adaptive_avg_pool2d(activations[0], (2 * height // PATCH_SIZE, 2 * width // PATCH_SIZE))
        return disparity.cpu(), features.cpu()

    @cached_property
    def _model(self) -> Any:
        return self._load_pretrained("DepthAnythingForDepthEstimation").to(self._device).eval()

    def _load_pretrained(self, class_name: str) -> Any:
        try:
            import transformers
        except ImportError:
            raise InputError('transformers is not installed. In the checkout, run: pip install ".[nuscenes]"') from None
        try:
            return getattr(transformers, class_name).from_pretrained(self._name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"The depth model {self._name} failed to load: {str(error).splitlines()[0]}") from None


def pool_disparity(disparity: Tensor, grid_size: Sequence[int]) -> np.ndarray:
    return F.adaptive_avg_pool2d(disparity[None], (grid_size[0], grid_size[1]))[0].numpy()
