"""Plot data that trainers return, and that the report renders."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Curves:
    title: str
    x_label: str
    y_label: str
    series: list[tuple[str, Any, Any]]
    """The (label, x values, y values) of each series. Series with the same label share a colour."""


@dataclass(frozen=True)
class Maps:
    title: str
    panels: dict[str, list[Any]]
    """A row of 2-D arrays for each label. NaN values are rendered grey."""
    one_scale: bool = False
    """Whether all rows share one colour scale."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Any]]
    """The table rows, in which each cell is a string, a number or a PIL image."""


Picture = Curves | Maps | Table
