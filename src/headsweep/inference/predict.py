"""`headsweep predict`: writes a checkpoint's outputs for raw inputs to a .csv, .npy or .npz file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headsweep.config.sweep_file import EXAMPLE
from headsweep.core.console import Terminal
from headsweep.core.csv_export import format_frame_as_csv
from headsweep.core.errors import InputError
from headsweep.core.user_code import trainer_code
from headsweep.inference.checkpoint_loader import LoadedCheckpoint
from headsweep.inference.comparison import to_array
from headsweep.inference.input_order import HINT, Columns, SplitReader
from headsweep.inference.output_file import create_output_file
from headsweep.inference.predictor import Predictor, PredictorSpec
from headsweep.inference.row_independence import verify_column_order
from headsweep.state.clone import get_methods
from headsweep.trainer.base import Trainer
from headsweep.trainer.scored_call import SINGLE_INPUT, SINGLE_OUTPUT

FORMATS = (".csv", ".npy", ".npz")
MAX_BATCH_BYTES = 16 << 20
MAX_BATCH_SIZE = 256
MAX_CELL_VALUE_COUNT = 10_000

type Batches = Iterable[dict[str, Any]]


def write_predictions(
    loaded: LoadedCheckpoint, data: str, out: Path, changes: Mapping[str, Any], terminal: Terminal
) -> int:
    """Write the predictions for `data` to `out`, and return their count."""
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"--out: specify a file that ends in {', '.join(FORMATS)}. Got {out}.")
    with (
        loaded.open_trainer(data, changes) as trainer,
        trainer_code("Predicting"),
        torch.no_grad(),
        create_output_file(out, out.suffix.lower()) as path,
    ):
        predictor = loaded.create_predictor(None if data.lower().endswith(".npy") else data)
        batches, row_count, columns = _read_inputs(loaded, trainer, predictor.spec, changes)
        if not row_count:
            raise InputError(f"{data} contains no examples to predict.")
        _write_outputs(trainer, _compute_outputs(predictor, batches, row_count, path, terminal), columns, path)
    return row_count


def _compute_outputs(
    predictor: Predictor, batches: Batches, row_count: int, path: Path, terminal: Terminal
) -> dict[str, np.ndarray]:
    """Collect the outputs in memory-mapped files in the directory of `path`, because they may exceed memory."""
    layouts, completed_count = set(), 0
    with terminal.bar() as update_progress:
        for batch in batches:
            outputs = {name: to_array(output) for name, output in predictor.predict(batch).items()}
            layouts.add(tuple((name, array.dtype, array.shape[1:]) for name, array in outputs.items()))
            if len(layouts) > 1:
                names = ", ".join(sorted({name for name, *_ in set.symmetric_difference(*map(set, layouts))}))
                raise InputError(f"--data: the shape of {names} varies between batches. Pad it in `predictor`.")
            for index, array in enumerate(outputs.values()):
                with path.with_suffix(f".{index}").open("ab") as file:
                    file.write(np.ascontiguousarray(array))
            completed_count += len(array)
            update_progress(completed_count, row_count, f"{completed_count:,} examples")
    return {
        name: np.memmap(path.with_suffix(f".{index}"), dtype, "r", shape=(row_count, *shape))
        for index, (name, dtype, shape) in enumerate(layouts.pop())
    }


def _read_inputs(
    loaded: LoadedCheckpoint, trainer: Trainer, spec: PredictorSpec, changes: Mapping[str, Any]
) -> tuple[Batches, int, Columns]:
    """Return batches for the predictor, the number of examples, and the columns that identify them."""
    path, names = trainer.data.path, list(spec.inputs) or [SINGLE_INPUT]
    if (raw := get_methods(trainer).raw_inputs(loaded.params)) is not None:
        return _create_batches(raw.examples, names, bool(spec.inputs)), len(raw.examples), dict(raw.columns)
    # A file with the training data's suffix must be read by `split`, if `split` transforms its values.
    is_raw = spec.transforms_arrays and Path(path).suffix == Path(loaded.trainer.data.path).suffix
    if path.lower().endswith(".npy") and not is_raw:
        array = np.load(path, "r")
        return _create_batches(array, names, bool(spec.inputs)), len(array), {}
    if path.lower().endswith(".npz") and not is_raw and set((archive := np.load(path)).files) == set(names):
        arrays = [archive[name] for name in names]
        if len(set(row_counts := list(map(len, arrays)))) > 1:
            raise InputError(f"{path}: the arrays {', '.join(names)} have different numbers of rows: {row_counts}.")
        return _create_batches(list(zip(*arrays, strict=True)), names, True), len(arrays[0]), {}
    if loaded.trainer.data.path == EXAMPLE != path:
        raise InputError(f"--data: this trainer generates or locates its data, so pass `example`. {HINT}")
    reader = SplitReader(trainer, loaded.checkpoint, spec, loaded.params)
    reader.verify_order(open_trainer := partial(loaded.open_trainer, changes=changes))
    verify_column_order(trainer, reader.split, Path(loaded.trainer.data.path), open_trainer)
    return reader.read_batches(), len(reader.dataset), reader.columns


def _create_batches(examples: Any, names: list[str], is_typed: bool) -> Iterator[dict[str, Any]]:
    """Yield batches of `examples`. An example with several inputs is a mapping or tuple that matches `names`."""

    def split_example(example: Any) -> list[Any]:
        parts = [example.get(name) for name in names] if isinstance(example, Mapping) else example
        parts = list(parts) if isinstance(example, Mapping | tuple) and len(parts) == len(names) else [example]
        if len(parts) != len(names) or any(part is None for part in parts):
            raise InputError(f"The model takes {', '.join(names)}. Give an .npz file or `raw_inputs` with those names.")
        return parts

    example_bytes = sum(getattr(part, "nbytes", 1) for part in split_example(examples[0]))
    for rows in batched(range(len(examples)), min(max(MAX_BATCH_BYTES // max(example_bytes, 1), 1), MAX_BATCH_SIZE)):
        columns = zip(*(split_example(examples[row]) for row in rows), strict=True)
        yield {name: _stack_values(values, is_typed) for name, values in zip(names, columns, strict=True)}


def _stack_values(values: tuple[Any, ...], is_typed: bool) -> Any:
    if isinstance(values[0], str):
        return np.array(values, object)
    if isinstance(values[0], Tensor):
        return torch.stack(values)
    batch = torch.from_numpy(np.stack(values))
    return batch.float() if batch.dtype == torch.float64 and not is_typed else batch


def _write_outputs(trainer: Trainer, outputs: dict[str, np.ndarray], columns: Columns, path: Path) -> None:
    single = outputs[SINGLE_OUTPUT] if len(outputs) == 1 else None
    if path.suffix == ".npy":
        if single is None:
            raise InputError(f"--out: the model returns {', '.join(outputs)}, so specify an .npz or .csv file.")
        return np.save(path, single)
    if path.suffix == ".npz":
        arrays: Any = {name: np.array(column) for name, column in columns.items() if name in ("path", "split", "index")}
        return np.savez(path, **arrays | (outputs if single is None else {"prediction": single}))
    if shape := next((array.shape[1:] for array in outputs.values() if array[0].size > MAX_CELL_VALUE_COUNT), None):
        raise InputError(f"--out: a prediction has the shape {shape}, so specify an .npy or .npz file.")
    import pandas as pd

    if single is None:
        predicted = {name: array.reshape(-1) if array[0].size == 1 else array for name, array in outputs.items()}
    else:
        predicted = get_methods(trainer).prediction_columns(np.array(single))
    cells = {k: [json.dumps(x.tolist()) for x in v] if np.ndim(v) > 1 else v for k, v in predicted.items()}
    identifiers = {f"input.{name}" if name in cells else name: list(column) for name, column in columns.items()}
    path.write_text(format_frame_as_csv(pd.DataFrame(identifiers | cells)), "utf-8")
