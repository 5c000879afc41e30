"""The probe's parameters and data settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

import headsweep
from headsweep.toolkit import AnyCase

UnitFraction = Annotated[float, Field(ge=0, lt=1)]
ColumnNames = Annotated[list[str], Field(min_length=1), BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class Params(headsweep.Params):
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 12
    """The number of passes over the training data."""
    batch_size: PositiveInt = 64
    """The number of examples per step, summed over all workers."""
    weight_decay: NonNegativeFloat = 1e-2
    """AdamW's decoupled weight decay."""
    layer: int = -1
    """The index of the backbone layer to use. Index 0 is the embedding layer, and -1 is the last layer."""
    pooling: Annotated[Literal["auto", "cls", "mean", "both"], AnyCase] = "auto"
    """The summary token, the token mean, or their concatenation. `auto` is `cls` for a ViT, and otherwise `mean`."""
    widths: Annotated[list[PositiveInt], Field(max_length=16)] = []
    """The widths of the hidden layers. An empty list gives a linear head."""
    dropout: UnitFraction = 0.0
    """The dropout probability before each linear layer."""
    class_weight: Annotated[Literal["none", "sqrt", "balanced"], AnyCase, BeforeValidator(lambda v: v or "none")] = (
        "none"
    )
    """`balanced` weights each class by its inverse train frequency, and `sqrt` by the square root of that weight."""
    label_smoothing: UnitFraction = 0.0
    """The fraction of each label's probability mass that is distributed uniformly over all classes."""


class Data(headsweep.Data):
    inputs_only = ("backbone", "revision", "inputs", "max_length", "crop", "pixel_range")
    inherited = {"rules": 1}

    backbone: str | None = None
    """A Hugging Face model's name or directory, for images or text. Without a backbone, the inputs are numeric."""
    revision: str | None = None
    """The backbone's commit. The default is the cached commit, or the latest commit if none is cached."""
    inputs: ColumnNames | None = None
    """The input columns. A backbone takes one text or path column. Numeric inputs default to all other columns."""
    target: str | None = None
    """The column of labels or regression targets. The default is `label`, `target`, `class`, `category` or `y`."""
    group: str | None = None
    """The column of group ids, such as patient ids. Each group is assigned to one split. The default is `group`."""
    task: Annotated[Literal["auto", "classify", "regress"], AnyCase] = "auto"
    """`auto` selects regression for non-integer targets, and classification for text or up to 20 distinct integers."""
    max_length: Annotated[int, Field(ge=2)] = 256
    """The maximum number of tokens per text. Longer texts are truncated."""
    crop: bool = False
    """Apply the centre crop of the backbone's preprocessor. By default, the whole image is resized to a square."""
    pixel_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The black and white levels of high-bit-depth or float images. The default is the data range in powers of 2."""
    label_case: Annotated[Literal["distinct", "merge"] | None, AnyCase] = None
    """Whether labels that differ only in letter case are one class. Set `label_case` only if such labels exist."""
    rules: Literal[1, 2] = 2
    """The preprocessing version. Version 1 reproduces the split, pooling and labels of sweeps from before format 3."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal separator. Set `decimal` only if numbers such as 1.250 are ambiguous."""
    encoding: str | None = None
    """A CSV file's encoding, such as cp1252 or utf-16. The default is UTF-8."""
