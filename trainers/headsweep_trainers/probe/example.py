"""The data for `data: example`: handwritten digits, as images if there is a backbone and otherwise as a table."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from headsweep import InputError
from headsweep_trainers.arrays import get_cached_example

TERMS = "The example is the UCI set of handwritten digits (Alpaydin and Kaynak, CC BY 4.0), through scikit-learn."
IMAGE_COUNT = 400


def build_example(backbone: str | None) -> str:
    """Build the example data and return its path."""
    if find_spec("sklearn") is None:
        raise InputError("data: the example dataset requires scikit-learn. Run `pip install scikit-learn`.")
    directory = get_cached_example("digits-1", _write_digits)
    return f"{directory}/pictures" if backbone else f"{directory}/digits.csv"


def _write_digits(directory: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index in range(IMAGE_COUNT):
        class_directory = directory / "pictures" / ("test" if index % 5 == 0 else "train") / str(digits.target[index])
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 - digits.images[index] * 255 / 16).astype(np.uint8)).save(class_directory / f"{index}.png")
    table = pd.DataFrame(digits.data.astype(int), columns=digits.feature_names).assign(label=digits.target)
    table.assign(split=np.where(table.index % 5, "train", "test")).to_csv(directory / "digits.csv", index=False)
