"""The input features of the heads: the backbone's cached outputs, or the table's numeric columns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headsweep import InputError, Trainer
from headsweep.toolkit import digest, fingerprint
from headsweep_trainers.probe import backbone
from headsweep_trainers.probe.examples import Examples
from headsweep_trainers.probe.head import NUMERIC_OUTPUT_NAME

# `CHUNK_SIZES` is the number of examples per backbone call. Each call sorts its texts by length.
CHUNK_SIZES = {"text": 512, "image": 64}


def get_backbone_settings(data: Any, kind: str) -> dict[str, Any]:
    """Return the keyword arguments of `Backbone`, which are also hashed into the feature cache key.

    If `data.rules` is 1, `pixel_range` and `rules` are omitted, so that keys from sweep format 2 still match.
    """
    names = {"revision", "max_length", "crop", *(("pixel_range", "rules") if data.rules > 1 else ())}
    return {"name": data.backbone, "kind": kind} | data.model_dump(include=names)


class Features:
    def __init__(self, trainer: Trainer, examples: Examples) -> None:
        if examples.kind == "numbers":
            self._numbers, self._frozen = _to_float32(examples), None
            self.cache_key = digest(
                fingerprint(trainer.data.path, examples.files), examples.input_columns, examples.decimal
            )
            self.widths = {NUMERIC_OUTPUT_NAME: self._numbers.shape[1]}
            return
        settings = get_backbone_settings(trainer.data, examples.kind)
        content = examples.inputs if examples.kind == "text" else fingerprint(trainer.data.path, examples.inputs)
        self.cache_key = digest(backbone.VERSION, settings | {"name": None}, content)
        backbone_factory = partial(backbone.Backbone, **settings)
        self._frozen = trainer.frozen(
            examples.inputs, backbone_factory, self.cache_key, CHUNK_SIZES[examples.kind], collate_fn=list
        )
        self.widths = self._frozen.widths

    def gather_rows(self, output_names: Sequence[str], rows: Tensor) -> Tensor:
        """Return the concatenated outputs for `rows` as a (rows, width) CPU tensor."""
        if self._frozen is None:
            return self._numbers[rows.cpu()]
        return torch.cat([self._frozen.read_rows(name, rows) for name in output_names], 1)


def _to_float32(examples: Examples) -> Tensor:
    numbers, std = examples.inputs.astype(np.float32), examples.inputs.std(0)
    if ((std > 0) & ~(np.abs(examples.inputs - numbers).max(0) <= 0.01 * std)).any():
        raise InputError(
            f"data.inputs: the variation in one of the columns {examples.input_columns[:20]} "
            "is below float32 precision. Subtract an offset from that column."
        )
    return torch.from_numpy(numbers)
