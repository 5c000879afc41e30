"""A trained head with its backbone, which maps raw inputs to predictions."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from headsweep import InputError
from headsweep.toolkit import Checkpoint, read_checkpoint_of
from headsweep_trainers.probe.backbone import Backbone
from headsweep_trainers.probe.head import Head
from headsweep_trainers.probe.hub import find_revision


class Probe(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.classes: list[str] | None = checkpoint["classes"]
        self.head = Head(**checkpoint["arguments"])
        self.head.load_state_dict(checkpoint["head"])
        self._output_names, self._target_scale, self.backbone = checkpoint["outputs"], checkpoint["target_scale"], None
        if settings := checkpoint["backbone"]:
            find_revision(settings["name"], settings["revision"])
            self.backbone = Backbone(**settings)
        self._columns: list[str] | None = checkpoint.get("columns")
        self.eval()

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Predict from token ids and their `mask`, from pixel values, or from numeric features."""
        if self.backbone:
            values = self._concatenate_outputs(self.backbone.compute_pooled_outputs(values, mask))
        return self._predict_from_features(values)

    @torch.no_grad()
    def predict(self, inputs: Any) -> Tensor:
        """Return (B, classes) probabilities or (B,) values for texts, images, image paths or numeric rows."""
        if self.backbone:
            pooled = self.backbone([inputs] if isinstance(inputs, str | Image.Image) else list(inputs))
            return self._predict_from_features(self._concatenate_outputs(pooled))
        if hasattr(inputs, "columns") and self._columns and not all(isinstance(x, int) for x in inputs.columns):
            if missing := [name for name in self._columns if name not in inputs.columns]:
                raise InputError(f"The table lacks the input column {missing[0]}.")
            inputs = inputs[self._columns]
        values = torch.as_tensor(np.asarray(inputs, np.float32), device=self.head.mean.device)
        if values.ndim != 2 or values.shape[1] != len(self.head.mean):
            raise InputError(f"The head expects shape (B, {len(self.head.mean)}), but got {tuple(values.shape)}.")
        return self._predict_from_features(values)

    def _concatenate_outputs(self, pooled: dict[str, Tensor]) -> Tensor:
        return torch.cat([pooled[name] for name in self._output_names], 1)

    def _predict_from_features(self, features: Tensor) -> Tensor:
        outputs = self.head(features)
        return outputs.softmax(1) if self.classes else outputs[:, 0] * self._target_scale[1] + self._target_scale[0]


def load_probe(path: str | os.PathLike[str]) -> Probe:
    """Load the probe from a sweep's `best.pt`, and download the backbone if it is not cached on this machine."""
    return Probe(read_checkpoint_of("probe", path, {"head", "classes", "backbone"}))
