"""The keys of a sweep file. The JSON Schema and the docs' reference are generated from these models."""

import re
from itertools import count, takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic.types import NonNegativeInt, PositiveFloat, PositiveInt

MAX_TRIALS = 100_000
MAX_EPOCHS = 100_000
METHODS = ("grid", "random", "bayes", "list")

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
StringOrList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
MappingOrList = BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
Auto = Annotated[Literal["auto"], AnyCase]
CheckName = Literal[
    "first_step", "gradients", "loss_scale", "workers", "unread_parameters", "dev_loss", "shared_state", "checkpoint"
]
Check = Annotated[CheckName, AnyCase]


class Settings(BaseModel):
    """Validated, immutable values. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    part = r"(\d+(?:\.\d+)?)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)\s*"
    if not re.fullmatch(f"(?:{part})+", value := value.strip().lower()):
        raise ValueError(f"{value!r} is not a duration. Write it like 90s, 45m, 2h or 1h30m.")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * units[unit[0]] for number, unit in re.findall(part, value))


def _validate_method(name: str) -> str:
    if ":" not in name and (name := name.strip().lower()) not in METHODS:
        raise ValueError(f"expected {', '.join(METHODS)} or a searcher's module:Class, but got {name!r}.")
    return name


def validate_sweep_name(name: str) -> str:
    name = name.strip(" ")
    if re.search(r"[/\\]", name) or name.startswith(".") or not name.isprintable() or not name.strip():
        raise ValueError(f"{name!r} is not a valid directory name. Use no slash, control character or leading dot.")
    if name.lower().startswith(("mlflow.db", "mlartifacts")):
        raise ValueError(f"{name!r} is reserved for MLflow's files. Set a different `name`.")
    if len(name.encode()) > 200:
        raise ValueError(f"the name has {len(name.encode())} bytes, and the limit is 200. Shorten `name`.")
    return name.strip()


class MetricSettings(Settings):
    name: str | None = None
    """The metric that ranks trials. By default the trainer's default metric."""
    goal: Annotated[Literal["minimize", "maximize"] | None, AnyCase] = None
    """By default the goal that the trainer declares for the metric. The opposite goal is an error."""
    target: float | None = None
    """Start no new trial once one has reached this value."""
    impute: Annotated[Literal["best", "worst", "latest"], AnyCase] = "best"
    """The score that a searcher receives for a failed or diverged trial: its best, the worst, or its latest."""


class ConstraintSettings(Settings):
    name: str
    """`weights`, `flops` or one of the trainer's metrics."""
    min: float | None = None
    """The lowest allowed value."""
    max: float | None = None
    """The highest allowed value."""

    @model_validator(mode="after")
    def _require_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError(f"the constraint on {self.name} needs `min` or `max`.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(
                f"the constraint on {self.name} has a `min` of {self.min:g}, above its `max` of {self.max:g}."
            )
        return self


class EarlyTerminate(Settings):
    type: Annotated[Literal["hyperband", "asha"], AnyCase] = "hyperband"
    """Both names mean asynchronous successive halving."""
    min_iter: PositiveInt | None = None
    """No trial is pruned before this epoch, by a rung or by `patience`. By default 1."""
    max_iter: PositiveInt | None = None
    """No trial is pruned from this epoch on. With `s`, rungs count down from it instead of up from `min_iter`."""
    s: Annotated[int, Field(ge=1, le=30)] | None = None
    """The number of rungs below `max_iter`."""
    eta: Annotated[float, Field(ge=1.1, le=1000)] = 3
    """The reduction factor: a rung promotes 1/`eta` of its trials, and rung epochs grow by a factor of `eta`."""
    strict: bool = False
    """Compare trials by their value at the rung instead of their best value so far."""
    patience: PositiveInt | None = None
    """Prune a trial after this many epochs without improvement. If only this is set, there are no rungs."""

    @model_validator(mode="after")
    def _require_rung(self) -> Self:
        if self.max_iter and self.s and not self.compute_rungs():
            raise ValueError(
                f"the latest rung, max_iter / eta = {self.max_iter / self.eta:.3g}, is below min_iter "
                f"({self.min_iter or 1}). Remove `s` to count rungs up from min_iter."
            )
        return self

    def compute_rungs(self) -> list[int]:
        """Return the epoch of each rung."""
        if self.patience and not self.model_fields_set & {"min_iter", "max_iter", "s", "eta", "strict"}:
            return []
        last = self.max_iter or MAX_EPOCHS
        if self.max_iter and self.s:
            epochs_below = {int(last / self.eta**power) for power in range(1, self.s + 1)}
            return sorted(epoch for epoch in epochs_below if epoch >= (self.min_iter or 1))
        epochs = (int((self.min_iter or 1) * self.eta**power) for power in count())
        return sorted(set(takewhile(lambda epoch: epoch < last, epochs)))


class Resources(Settings):
    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    """Data-parallel workers in each group."""
    gpus_per_worker: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"
    """1 where the cluster has or can get GPUs, else 0. One-worker groups can share a GPU by fractions."""
    groups: Annotated[int, Field(ge=1, le=1024)] | Auto = "auto"
    """The number of worker groups that train concurrently."""
    pack: Annotated[int, Field(ge=1, le=1024)] | Auto = "auto"
    """The maximum number of trials that share one pass over the data."""


class Sweep(Settings):
    """A headsweep sweep file."""

    name: Annotated[str, AfterValidator(validate_sweep_name)]
    """The name of the sweep directory. By default the file's name."""
    description: Annotated[str, Field(max_length=5000)] | None = None
    """Free text, shown in MLflow and the report."""
    trainer: str
    """probe, confhead, uncertainty, regressor, another installed trainer, file.py:Class or package.module:Class."""
    data: dict[str, Any]
    """`example`, a path, an s3:// URI, or the trainer's data settings with a `path`. Optional for a custom trainer."""
    method: Annotated[str, AfterValidator(_validate_method)] = "grid"
    """grid, random, bayes, list (just `start_with`), or a Ray Tune searcher as module:Class or file.py:Class."""
    method_options: dict[str, Any] = {}
    """The arguments of a searcher that `method` names by its class."""
    learn_from: Annotated[list[str], StringOrList, Field(max_length=8)] = []
    """Directories of earlier sweeps that warm-start `bayes`. Their scores are excluded from this leaderboard."""
    run_cap: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    """The number of configurations in the sweep, those of earlier runs included."""
    metric: Annotated[list[MetricSettings], Field(min_length=1, max_length=4)] = [MetricSettings()]
    """The metric that ranks the trials. Further items of a list are secondary objectives."""
    constraints: Annotated[list[ConstraintSettings], MappingOrList] = []
    """Bounds on metrics. A configuration that violates one cannot win."""
    early_terminate: EarlyTerminate | None = None
    """Prune low-scoring trials early."""
    parameters: dict[str, Any] = {}
    """A value or a search range for any of the trainer's parameters."""
    start_with: list[dict[str, Any]] = []
    """Configurations to try first. Omitted parameters take their fixed value, else their default."""
    seed: NonNegativeInt = 0
    """Seeds the search, the initial weights, the batch order, dropout and noise. Never the split."""
    seeds: Annotated[int, Field(ge=1, le=32)] = 1
    """Replicates of each configuration. The search and the ranking use their mean."""
    time_budget: Annotated[PositiveFloat | None, BeforeValidator(_parse_duration, float | str | None)] = None
    """The duration after which no epoch starts, such as 45m or 2h. It applies to each `run` separately."""
    stall_timeout: Annotated[float, Field(ge=1), BeforeValidator(_parse_duration, float | str)] = 600
    """A trial fails if it completes no step or dev batch within this timeout, such as 90s or 10m."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], AnyCase] = "auto"
    """`auto` is fp32, or bf16 if the trainer sets `suits_bf16` and the device supports it. The sweep stores it."""
    skip_checks: Annotated[list[Check], StringOrList] = []
    """The trainer checks to skip. The error message of a failed check includes its name."""
    resources: Resources = Resources()
    """Workers, GPUs, groups and packs."""
    storage: str
    """A directory or an s3:// URI. By default HEADSWEEP_STORAGE, else ./runs."""
    tracking_uri: str | None = None
    """By default MLFLOW_TRACKING_URI, else SQLite at <storage>/mlflow.db."""
    experiment: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """The MLflow experiment, such as Databricks' /Users/me@example.com/heads. By default `name`."""

    @field_validator("metric", mode="before")
    @classmethod
    def _normalize_metric(cls, value: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        return [{"name": item} if isinstance(item, str) else item for item in items]

    @model_validator(mode="after")
    def _validate_method_options(self) -> Self:
        if self.method_options and self.method in METHODS:
            raise ValueError(f"method_options: {self.method} takes no options. They apply to a searcher class.")
        if self.learn_from and self.method != "bayes":
            raise ValueError("learn_from: only `method: bayes` learns from earlier sweeps.")
        return self

    @property
    def rungs(self) -> list[int]:
        return self.early_terminate.compute_rungs() if self.early_terminate else []

    @property
    def is_adaptive(self) -> bool:
        """Whether `method` uses scores to suggest configurations."""
        return self.method not in ("grid", "random", "list")

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, values: Any) -> Any:
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}
