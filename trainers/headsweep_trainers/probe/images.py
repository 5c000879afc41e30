"""Converts image files and PIL images to the 8-bit RGB that a backbone expects."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from headsweep import InputError

type PixelRange = Sequence[float] | None

UINT16_RANGE = (0, 65535)
HIGH_BIT_DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm")


def open_image(source: Any, pixel_range: PixelRange = None) -> Image.Image:
    """Open `source`, apply its EXIF rotation, scale `pixel_range` to 8 bits if needed, and composite onto white."""
    with _open_image_source(source) as stored:
        image = ImageOps.exif_transpose(stored)
        if _has_high_bit_depth(image):
            low, high = pixel_range or UINT16_RANGE
            if not pixel_range and image.mode == "F":
                raise InputError(f"{source} has floating-point pixels. Set data.pixel_range.")
            scaled = (np.nan_to_num(np.asarray(image, np.float64)) - low) * 255 / (high - low)
            image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def find_pixel_range(paths: Sequence[str]) -> list[float] | None:
    """Return the pixel range of the high-bit-depth images in `paths`, widened to powers of two, such as 0 to 4096."""
    low, high = math.inf, -math.inf
    for path in (path for path in paths if path.lower().endswith(HIGH_BIT_DEPTH_SUFFIXES)):
        with _open_image_source(path) as image:
            if _has_high_bit_depth(image):
                pixels = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
                low, high = min(low, pixels.min()), max(high, pixels.max())
    return [-_round_up_to_power_of_two(-low), _round_up_to_power_of_two(high)] if low < high else None


def _round_up_to_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value)) if value > 0 else 0.0


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


@contextmanager
def _open_image_source(source: Any) -> Iterator[Image.Image]:
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
            yield image
    except InputError:
        raise
    except Exception as error:  # Each format raises different exception types.
        raise InputError(f"{source} is corrupt, or is not an image ({error}). Remove it, or save it again.") from None
