"""Tables and plots of the best trial's errors on the dev data."""

from collections import Counter
from typing import Any

from torch import Tensor

from headsweep.toolkit import Curves, Picture, Rows, Table
from headsweep_trainers.calibration import compute_calibration_sums
from headsweep_trainers.probe.examples import Examples
from headsweep_trainers.probe.images import open_image

MAX_TABLE_ROWS = 12
THUMBNAIL_SIZE = (96, 96)


def plot_classification_errors(
    rows: Rows, targets: Tensor, example_indices: Tensor, examples: Examples, classes: list[str]
) -> list[Picture]:
    """Return the error tables and the reliability plot. `example_indices` maps dev rows to `examples` indices."""
    predicted, class_sizes = rows["predicted"], targets.bincount()
    is_incorrect = predicted != targets
    pair_counts = Counter(zip(targets[is_incorrect].tolist(), predicted[is_incorrect].tolist(), strict=True))
    pairs = pair_counts.most_common(MAX_TABLE_ROWS)
    confusions = [
        [classes[true], classes[predicted_class], f"{count} of {class_sizes[true]}"]
        for (true, predicted_class), count in pairs
    ]
    worst_rows = [
        [
            *_format_example_cells(examples, example_indices[n]),
            classes[targets[n]],
            classes[predicted[n]],
            float(rows["confidence"][n]),
        ]
        for n in rows["dev_loss"].argsort(descending=True)[:MAX_TABLE_ROWS]
        if is_incorrect[n]
    ]
    count, confidence, correct_count = compute_calibration_sums(rows["confidence"], ~is_incorrect)
    reliability = [("head", confidence / count, correct_count / count), ("ideal", [0, 1], [0, 1])]
    return [
        Table("The most frequent confusions", ["true", "predicted", "dev examples"], confusions),
        Table(
            "The worst dev examples", [*_get_example_header(examples), "true", "predicted", "probability"], worst_rows
        ),
        Curves("Reliability", "probability of the prediction", "accuracy", reliability),
    ]


def plot_regression_errors(
    predicted: Tensor, targets: Tensor, example_indices: Tensor, examples: Examples
) -> list[Picture]:
    order = (predicted - targets).abs().argsort(descending=True)
    worst_rows = [
        [*_format_example_cells(examples, example_indices[n]), float(targets[n]), float(predicted[n])]
        for n in order[:MAX_TABLE_ROWS]
    ]
    bins = predicted.argsort().chunk(20)
    means = [float(predicted[bin_indices].mean()) for bin_indices in bins]
    lines = [("head", means, [float(targets[bin_indices].mean()) for bin_indices in bins]), ("ideal", means, means)]
    return [
        Table("The worst dev examples", [*_get_example_header(examples), "true", "predicted"], worst_rows),
        Curves("Predicted and true targets", "predicted", "mean true target", lines),
    ]


def _get_example_header(examples: Examples) -> list[str]:
    return [*["image"] * (examples.kind == "image"), *examples.display_columns]


def _format_example_cells(examples: Examples, example_index: Any) -> list[Any]:
    cells = [str(column[example_index])[:200] for column in examples.display_columns.values()]
    if examples.kind != "image":
        return cells
    image = open_image(examples.inputs[example_index], examples.pixel_range)
    image.thumbnail(THUMBNAIL_SIZE)
    return [image, *cells]
