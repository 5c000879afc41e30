"""confhead's parameters and data settings. The defaults match the published run."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

import headsweep
from headsweep.toolkit import AnyCase, Settings

INPUTS = ("features", "depth", "temporal", "radar")

Input = Annotated[Literal["features", "depth", "temporal", "radar"], AnyCase]
Inputs = Annotated[list[Input], Field(min_length=1), AfterValidator(lambda v: [i for i in INPUTS if i in v])]
Alignment = Annotated[Literal["lidar", "radar"], AnyCase]
Radius = Annotated[NonNegativeInt, Field(le=32)]


class Params(headsweep.Params):
    batch_size: PositiveInt = 8
    """The number of images per step, summed over all workers."""
    widths: list[PositiveInt] = [64, 64, 32]
    """The number of output channels of each 3x3 convolution."""
    tau: PositiveFloat = 0.1
    """The label threshold. A cell is positive if its AbsRel exceeds `tau`."""
    class_weight: Annotated[Literal["balanced"], AnyCase] | PositiveFloat = "balanced"
    """The weight of positive cells. `balanced` is the ratio of negative to positive cells at the trial's `tau`."""
    inputs: Inputs | None = None
    """The input groups: any of features, depth, temporal and radar. The default is every group in the data."""
    weights_seed: NonNegativeInt = 0
    """The seed of the initial weights only. Vary `weights_seed` to measure the variance due to initialisation."""
    radar_align: Alignment | None = None
    """The trial's override of `data.radar.align`."""
    radar_radius: Radius | None = None
    """The trial's override of `data.radar.radius`."""
    radar_max_sweeps: NonNegativeInt | None = None
    """The trial's override of `data.radar.max_sweeps`."""
    radar_min_depth: PositiveFloat | None = None
    """The trial's override of `data.radar.min_depth`."""
    radar_max_depth: PositiveFloat | None = None
    """The trial's override of `data.radar.max_depth`."""


class DepthRange(Settings):
    min_depth: PositiveFloat = 1.0
    """The lower bound to which predicted depth is clipped, in metres."""
    max_depth: PositiveFloat = 80.0
    """The upper bound to which predicted depth is clipped, in metres."""

    @model_validator(mode="after")
    def _validate_depth_order(self) -> Self:
        if self.min_depth >= self.max_depth:
            raise ValueError(f"min_depth must be below max_depth, but got {self.min_depth} and {self.max_depth}.")
        return self


class Radar(DepthRange):
    align: Alignment = "radar"
    """The sensor whose disparity-to-depth fit is used to compute the radar residuals."""
    radius: Radius = 1
    """The radius of the square to which each radar point is dilated, in cells."""
    max_sweeps: NonNegativeInt = 0
    """The maximum number of most recent sweeps per radar sensor. A value of 0 uses all sweeps."""


class Data(DepthRange, headsweep.Data):
    inherited = {"rules": 1}

    dev_limit: PositiveInt | None = 3000
    """The maximum number of dev images."""
    eval_tau: PositiveFloat = 0.1
    """The AbsRel threshold for `dev_auroc` and `dev_auprc`, which is independent of each trial's `tau`."""
    align: Alignment = "lidar"
    """The sensor whose disparity-to-depth fit is used to compute the lidar labels. Only a cache uses `align`."""
    radar: Radar = Radar()
    """The default `align`, `radius`, `max_sweeps`, `min_depth` and `max_depth` of a cache's radar channels."""
    rules: Literal[1, 2] = 2
    """A cache's preprocessing version. Version 2 matches the original project, and 1 reproduces format 1's scores."""

    @model_validator(mode="before")
    @classmethod
    def _apply_version_1_defaults(cls, values: Any) -> Any:
        if values.get("rules") == 1 and isinstance(radar := values.get("radar", {}), dict):
            return values | {"radar": {"max_sweeps": 5} | radar}
        return values
