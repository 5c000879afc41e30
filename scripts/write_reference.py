"""Write docs/keys.md and docs/sweep.schema.json from the field descriptions of the settings classes."""

import json
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import BaseModel

from headsweep.cli.json_schema import build_sweep_schema
from headsweep.config.entries import ParameterSpec
from headsweep.config.schema import ConstraintSettings, EarlyTerminate, MetricSettings, Resources, Sweep

DOCS = Path(__file__).parent.parent / "docs"


def render_table(title, model):
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        has_scalar_default = not (
            field.is_required() or field.default in (None, {}, []) or isinstance(field.default, BaseModel | list)
        )
        default = f"`{json.dumps(field.default).replace(chr(34), '')}`" if has_scalar_default else ""
        lines.append(
            f"| `{name}` | {default} | {field.description.replace('<storage>/mlflow.db', '`<storage>/mlflow.db`')} |"
        )
    return "\n".join(lines)


def render_pages():
    sections = {
        "Top level": Sweep,
        "`metric`": MetricSettings,
        "`constraints`": ConstraintSettings,
        "`early_terminate`": EarlyTerminate,
        "`resources`": Resources,
        "An entry under `parameters`": ParameterSpec,
    }
    for name in ("probe", "confhead", "uncertainty", "regressor"):
        trainer = entry_points(group="headsweep.trainers")[name].load()
        sections |= {f"{name}: `parameters`": trainer.Params, f"{name}: `data`": trainer.Data}
    intro = "# Every key\n\n[sweep-file.md](sweep-file.md) shows how they fit together."
    intro += " `scripts/write_reference.py` writes this page."
    return {
        "keys.md": "\n\n".join([intro, *(render_table(*section) for section in sections.items())]) + "\n",
        "sweep.schema.json": json.dumps(build_sweep_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, text in render_pages().items():
        (DOCS / name).write_text(text)
