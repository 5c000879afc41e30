"""The typed content of `sweep.json` and `winner.json`. A field's alias is its stored key."""

import uuid
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from headsweep.core.hashing import digest
from headsweep.core.records import Constraint, Objective

FORMAT_VERSION = 3
REPLICATED_KEYS = {"format", "sweep_id", "identity", "salt", "code", "own_orders"}
"""The manifest's keys that each trial's config.json repeats."""


class StoredRecord(BaseModel):
    model_config = ConfigDict(extra="allow", validate_by_name=True, serialize_by_alias=True)


class SweepIdentity(StoredRecord):
    """The settings that must be equal for two scores to be comparable."""

    trainer: str
    trainer_version: Any
    data: dict[str, Any]
    fingerprint: str
    examples: list[int | None]
    """The sizes of the train and dev splits, with None for an iterable dataset that has no length."""
    metric: str
    goal: str
    seed: int
    seeds: int
    precision: str
    # The defaults of `folds` and `objectives` are not stored, because they would change the salt.
    folds: int = Field(1, exclude_if=lambda folds: folds == 1)
    objectives: list[list[str]] = Field([], exclude_if=lambda objectives: not objectives)
    """The metric and the goal of each secondary objective."""

    @property
    def objective(self) -> Objective:
        return Objective(self.metric, self.goal, tuple(Objective(metric, goal) for metric, goal in self.objectives))

    @property
    def replicate_count(self) -> int:
        """The number of trials per configuration."""
        return self.seeds * self.folds

    def compute_salt(self) -> str:
        return digest(self.model_dump(exclude={"precision"}))

    def describe_replicates(self) -> str:
        """Return a text such as `5 folds`, or an empty string if each configuration has one trial."""
        return " and ".join(f"{getattr(self, key)} {key}" for key in ("folds", "seeds") if getattr(self, key) > 1)

    def describe_examples(self) -> str:
        return "{} train and {} dev examples".format(*("streamed" if n is None else f"{n:,}" for n in self.examples))


class StoredSettings(StoredRecord):
    """The sweep file's settings in the latest run. The defaults apply if the manifest is rebuilt from config.json."""

    trainer: str = ""
    description: str | None = None
    data: dict[str, Any] = {}
    method: str = ""
    run_cap: int | None = None
    parameters: dict[str, Any] = {}
    start_with: list[dict[str, Any]] = []
    constraints: list[Constraint] = []
    skip_checks: list[str] = []
    resources: dict[str, Any] = {"workers": 1}
    storage: str | None = None
    experiment: str | None = None


class Manifest(StoredRecord):
    identity: SweepIdentity
    format: int = FORMAT_VERSION
    """The format version. An older version is retained until the sweep trains again."""
    first_format: int = FORMAT_VERSION
    sweep_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    salt: str = Field(default_factory=lambda fields: fields["identity"].compute_salt())
    """The salt of trial ids. It derives from the initial identity, so accepted code edits do not change the ids."""
    has_replicate_orders: bool = Field(default=True, alias="own_orders")
    """Whether each replicate has its own batch order."""
    sweep: StoredSettings = Field(default_factory=StoredSettings)
    ranges: dict[str, dict[str, Any]] = {}
    defaults: dict[str, Any] = {}
    code: list[list[str]] = [[]]
    """The file names of each code version, oldest first."""
    protected_ids: list[str] = Field(default=[], alias="spared")
    """The ids of the configurations that are being retrained to restore a checkpoint, and must not be pruned."""
    reported_state: str | None = Field(default=None, alias="reported")
    """The state hash of the trials that the report describes."""

    @property
    def objective(self) -> Objective:
        """The identity's objective, with the constraints of the latest run."""
        return replace(self.identity.objective, constraints=tuple(self.sweep.constraints))

    def dump_replicated_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.model_dump().items() if key in REPLICATED_KEYS}


class WinnerRecord(StoredRecord):
    """The description of the winner's MLflow model."""

    trial: str = ""
    epoch: int = 0
    code: str = "trainer"
    """The name of the directory that contains `files`."""
    trainer_class: str = Field(validation_alias="class", serialization_alias="class")
    files: list[str]
    requirements: list[str] = []
    imports: list[str] = []
    columns: list[str] = []
    predictor: dict[str, Any]
    """A serialized PredictorSpec."""
    outputs: dict[str, dict[str, Any]]
    """A serialized ArraySpec for each output."""
    is_verified: bool = True
