"""Images embedded in the report as data URIs."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from headsweep.trainer.plots import Maps

# The colours go from dark violet to yellow with increasing lightness, so they are legible in greyscale too.
COLORMAP = np.array([(48, 24, 96), (44, 94, 152), (32, 150, 140), (120, 200, 90), (250, 228, 60)])
COLOURS = [f"#{bytes(colour.tolist()).hex()}" for colour in COLORMAP]


def to_data_uri(image: Image.Image) -> str:
    image.save(content := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def render_heat_maps(picture: Maps) -> dict[str, dict[str, Any]]:
    """Render each row of `picture`. A colour scale is clipped at the 2nd and 98th percentiles."""
    panels = {label: [np.asarray(array, np.float64) for array in row] for label, row in picture.panels.items()}
    rendered_rows = {}
    for label, row in panels.items():
        scale_arrays = [array for panel_row in (panels.values() if picture.one_scale else [row]) for array in panel_row]
        finite = np.concatenate([values[np.isfinite(values)] for values in scale_arrays])
        low, high = np.quantile(finite, [0.02, 0.98]) if len(finite) else (0, 1)
        images = [to_data_uri(_apply_colormap((values - low) / (high - low or 1))) for values in row]
        rendered_rows[label] = {"images": images, "low": f"{low:.2g}", "high": f"{high:.2g}"}
    return rendered_rows


def _apply_colormap(normalized_values: np.ndarray) -> Image.Image:
    stops = np.linspace(0, 1, len(COLORMAP))
    channels = [np.interp(np.nan_to_num(normalized_values), stops, channel) for channel in COLORMAP.T]
    pixels = np.stack(channels, -1).astype(np.uint8)
    pixels[np.isnan(normalized_values)] = 225
    return Image.fromarray(pixels)
