"""`headsweep new`: a directory with a trainer, a sweep file and a table that run unmodified."""

import json
import math
import random
from importlib.resources import files
from pathlib import Path

from headsweep.config.schema import validate_sweep_name
from headsweep.core.errors import InputError

ROW_COUNT = 900


def create_project(directory: Path) -> None:
    contents = {name: files(__name__).joinpath(name).read_text() for name in ("trainer.py", "sweep.yaml")}
    name = json.dumps(directory.resolve().name, ensure_ascii=False)
    contents |= {"sweep.yaml": contents["sweep.yaml"].replace("NAME", name), "data.csv": _generate_spiral_csv()}
    try:
        validate_sweep_name(directory.resolve().name)
        if directory.exists() and any(directory.iterdir()):
            raise InputError(f"The directory {directory} is not empty. Specify a different NAME.")
        directory.mkdir(parents=True, exist_ok=True)
        for file, text in contents.items():
            (directory / file).write_text(text, "utf-8")
    except ValueError as error:
        raise InputError(str(error)) from None
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}.") from None


def _generate_spiral_csv() -> str:
    """Return a CSV table of three simulated, noisy spiral arms."""
    rng, lines = random.Random(0), ["x,y,label"]
    for row in range(ROW_COUNT):
        radius = rng.uniform(0.1, 1)
        angle = 6 * radius + row % 3 * math.tau / 3 + rng.gauss(0, 0.4)
        x, y = 50 + 40 * radius * math.cos(angle), 20 * radius * math.sin(angle)
        lines.append(f"{x:.2f},{y:.2f},{('red', 'green', 'blue')[row % 3]}")
    return "\n".join(lines) + "\n"
