"""The regressor's parameters and data settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

import headsweep
from headsweep.toolkit import AnyCase
from headsweep_trainers.regressor.model import validate_embedding_dim

UnitFraction = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=1, le=10_000)]
LayerCount = Annotated[int, Field(le=1000)]
ColumnNames = Annotated[list[str], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Params(headsweep.Params):
    batch_size: PositiveInt = 256
    """The number of windows per step, summed over all workers."""
    lr: PositiveFloat = 1e-4
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 1e-3
    """The weight decay, which applies only to linear and attention weight matrices."""
    warmup: UnitFraction = 0.05
    """The fraction of all steps over which the learning rate increases linearly, before its cosine decay."""
    ema_decay: UnitFraction = 0.999
    """The decay of the moving average of the weights, which is evaluated and saved. The decay increases from 0.1."""
    objective: Annotated[Literal["flow", "ddpm"], AnyCase] = "flow"
    """The training objective: flow matching, or DDPM with 100 steps."""
    sample_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of network evaluations per sample: Euler steps for `flow`, or DDIM steps for `ddpm`."""
    relative: bool = False
    """Predict targets relative to the last observation. See `data.anchors`."""
    num_layers: Annotated[LayerCount, Field(ge=1)] = 6
    """The number of decoder layers."""
    num_attention_heads: PositiveInt = 6
    """The number of heads in each attention layer."""
    embedding_dim: PositiveInt = 768
    """The embedding width, which must be even and a multiple of `num_attention_heads`."""
    p_drop_emb: UnitFraction = 0.1
    """The dropout probability of the embeddings."""
    p_drop_attn: UnitFraction = 0.1
    """The dropout probability inside the transformer layers."""
    causal_attn: bool = False
    """Use causal attention, so that position t attends only to targets and observations up to t."""
    num_cond_layers: Annotated[LayerCount, Field(ge=0)] = 0
    """The number of transformer layers in the condition encoder. A value of 0 selects a small MLP."""
    norm_first: bool = False
    """Apply layer normalisation before each sublayer (pre-norm)."""

    @model_validator(mode="after")
    def _validate_embedding_dim(self) -> Self:
        validate_embedding_dim(self.embedding_dim, self.num_attention_heads)
        return self


class Data(headsweep.Data):
    inherited = {"max_gap": None, "series": "seattle"}

    series: Annotated[Literal["seattle", "bounces"], AnyCase] = "seattle"
    """The series for `data: example`: Seattle's hourly temperature, or a simulated ball that bounces in a box."""
    observations: ColumnNames | None = None
    """The observation columns or zarr keys. The default is `state` or `observation.state`."""
    targets: ColumnNames | None = None
    """The target columns or zarr keys. The default is `action`."""
    history: Length = 2
    """The number of observations per window, ending at step t."""
    horizon: Length = 16
    """The number of targets per window, starting at step t. A target that is also an observation starts at t + 1."""
    episode: str | None = None
    """A table's episode column, by default `episode` or `episode_index`. Without episodes, the split is by time."""
    time: Literal[False] | str | None = None
    """The column that orders a table's rows, by default a column such as `date`. `false` keeps the file's order."""
    time_format: str | None = None
    """The `strptime` format of the `time` column, or `number`. Set `time_format` only if the format is ambiguous."""
    max_gap: Annotated[float, Field(ge=1)] | None = 1.5
    """A time step longer than `max_gap` times the median step splits the series. `null` disables gap detection."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal separator. Set `decimal` only if numbers such as 1.250 are ambiguous."""
    encoding: str | None = None
    """A CSV file's encoding, such as cp1252 or utf-16. The default is UTF-8."""
    anchors: list[NonNegativeInt] | None = None
    """The observation index of each `relative` target dimension. The default matches by column, and then by index."""
    dev_limit: PositiveInt | None = 512
    """The maximum number of dev windows."""
