"""The report and the model card."""

import re
from collections import Counter
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup, escape
from PIL import Image

from headsweep.core.records import Configuration
from headsweep.reporting import charts, images, leaderboard
from headsweep.reporting.importance import ParameterImportance
from headsweep.reporting.leaderboard import Row, format_value
from headsweep.storage.manifest import Manifest
from headsweep.trainer.plots import Curves, Maps, Picture, Table

MAX_ROWS = 3000


@dataclass(frozen=True)
class ReportData:
    """The report data of one sweep, or of several compared sweeps."""

    name: str
    manifest: Manifest
    rows: list[Row]
    configurations: list[Configuration]
    """The configuration of each entry of `rows`, in the same order."""
    findings: list[str]
    checkpoint: str
    effects: dict[str, ParameterImportance] | None = None
    progress: Curves | None = None
    pictures: list[Picture] = field(default_factory=list)


def render_report(report_data: ReportData) -> str:
    objective, pictures = report_data.manifest.objective, report_data.pictures
    row_indices = [index for index, row in enumerate(report_data.rows) if index < MAX_ROWS or row.get("pareto")]
    rows = [report_data.rows[index] for index in row_indices]
    configurations = [report_data.configurations[index] for index in row_indices]
    data = charts.build_trial_chart_data(rows, configurations, objective, report_data.manifest.ranges) | {
        "colours": images.COLOURS,
        "progress": [charts.serialize_curves(report_data.progress)] if report_data.progress else [],
        "pictures": [charts.serialize_curves(picture) for picture in pictures if isinstance(picture, Curves)],
    }
    return _render_template(
        "report.html",
        report_data,
        data=data,
        plotly=files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
        script=files("headsweep.reporting").joinpath("templates/report.js").read_text("utf-8"),
        table=leaderboard.format_row_cells(report_data.rows, objective, MAX_ROWS),
        legend=leaderboard.build_legend(report_data.rows),
        swept=leaderboard.find_varied_parameters(report_data.rows),
        failures=[row for row in report_data.rows if row["error"]][:20],
        maps=[(picture.title, images.render_heat_maps(picture)) for picture in pictures if isinstance(picture, Maps)],
        tables=[picture for picture in pictures if isinstance(picture, Table) and picture.rows],
    )


def render_model_card(report_data: ReportData, terms: str, usage: str) -> str:
    identity, trials = report_data.manifest.identity, report_data.configurations[0].trials
    return _render_template(
        "card.md",
        report_data,
        table=leaderboard.format_row_cells(report_data.rows, report_data.manifest.objective, 20),
        terms=terms,
        usage=usage.replace("{path}", report_data.checkpoint),
        examples=identity.describe_examples(),
        history=next(trial.history for trial in trials if report_data.rows[0]["dir"].endswith(trial.id)),
    )


def _render_template(template: str, report_data: ReportData, **extra_context: Any) -> str:
    environment = Environment(
        loader=PackageLoader("headsweep.reporting"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "test_name": leaderboard.to_test_metric_name,
        "show": format_value,
        "plain": _escape_markdown,
        "with_code": _format_code_spans,
        "cell": _format_cell,
        "range": _format_range,
    }
    identity, counts = report_data.manifest.identity, Counter(row["status"] for row in report_data.rows)
    context = {
        "identity": identity,
        "sweep": report_data.manifest.sweep,
        "objective": identity.objective,
        "replicates": identity.describe_replicates(),
        "winner": report_data.rows[0],
        "statuses": ", ".join(f"{count:,} {status}" for status, count in counts.most_common()),
    }
    return environment.get_template(template).render(vars(report_data) | context | extra_context)


def _escape_markdown(value: Any) -> str:
    """Escape `value` so that Markdown renders it literally."""
    return re.sub(r"([\\`*\[\]<>#|~&]|\b_|_\b)", r"\\\1", format_value(value))


def _format_code_spans(sentence: str) -> Markup:
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(sentence)))


def _format_cell(value: Any) -> str:
    if isinstance(value, Image.Image):
        return Markup('<img alt="" src="{}">').format(images.to_data_uri(value))
    return format_value(value)


def _format_range(entry: Any) -> str:
    """Format a parameter's `entry` in the sweep file."""
    if not isinstance(entry, dict):
        return ""
    if "values" in entry:
        return ", ".join(map(format_value, entry["values"]))
    if "min" in entry:
        return f"{format_value(entry['min'])} to {format_value(entry['max'])} {entry.get('distribution', '')}".strip()
    return format_value(entry)
