"""Reads data stored as `DIR/<group>/<name>.npz`, with validation errors that name the invalid file."""

import os
import shutil
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor

from headsweep import InputError
from headsweep.toolkit import cache_folder, generator, visible_files
from headsweep_trainers.npz import read_validated_npz


def list_grouped_files(root: str, suffixes: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the paths under `root` that end in one of `suffixes`, and the group directory name of each path."""
    files = [file for file in visible_files(root) if file.lower().endswith(suffixes)]
    layout = f"{root}/<group>/<name>{' or '.join(suffixes)}"
    if not files:
        raise InputError(f"{root} has no data. Expected files laid out as {layout}.")
    path_parts = [file.removeprefix(root).lstrip(os.sep).split(os.sep) for file in files]
    for file, relative_parts in zip(files, path_parts, strict=True):
        if len(relative_parts) < 2:
            raise InputError(f"{file} is not in a group directory, which the dev split requires. Use {layout}.")
    return files, [relative_parts[0] for relative_parts in path_parts]


def read_arrays(
    path: str, required: Sequence[str], optional: Sequence[str] = (), is_validated: bool = False
) -> dict[str, Tensor]:
    """Read the `required` and `optional` arrays from `path`, with pickle disabled to prevent code execution.

    If `is_validated` is true, read only the `required` arrays, with `read_validated_npz`.
    """
    requested_names = [*required, *optional]
    try:
        if is_validated:
            return {name: torch.from_numpy(array) for name, array in read_validated_npz(path, required).items()}
        if path.lower().endswith(".safetensors"):
            names = list(arrays := load_file(path))
        else:
            with np.load(path, allow_pickle=False) as archive:
                names = archive.files
                arrays = {name: torch.from_numpy(archive[name]) for name in requested_names if name in names}
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and safetensors raise different exception types.
        raise InputError(f"{path} is truncated, or does not hold plain numeric arrays ({error}).") from None
    if missing := [name for name in required if name not in arrays]:
        raise InputError(f"{path} has no array named {missing[0]}. It has: {', '.join(names) or 'none'}.")
    return arrays


def require_shape(path: str, name: str, array: Tensor, shape: Sequence[int], requirement: str) -> None:
    if tuple(array.shape) != tuple(shape):
        raise InputError(f"{path}: {name} has shape {tuple(array.shape)}, expected {tuple(shape)} {requirement}.")


def require_finite(path: str, name: str, array: Tensor) -> None:
    if array.numel() and not all(extreme.isfinite() for extreme in array.aminmax()):
        index = tuple((~array.isfinite()).nonzero()[0].tolist())
        raise InputError(f"{path}: {name} is {array[index].item()} at {index}. Every value must be finite.")


def sample_in_order[Item](items: Sequence[Item], count: int | None, seed: int) -> list[Item]:
    """Return a uniform sample of at most `count` of `items`, in their original order."""
    indices = torch.randperm(len(items), generator=generator("sample", seed))[:count]
    return [items[index] for index in indices.sort().values.tolist()]


def split_cpu_batch(batch: dict[str, Tensor], row_count: int) -> list[dict[str, Tensor]]:
    """Split a CPU `batch` into micro-batches of `row_count` rows. A GPU batch is not split."""
    first = next(iter(batch.values()))
    starts = range(0, len(first), max(row_count, 1))
    return [batch] if first.is_cuda else [{k: v[s : s + starts.step] for k, v in batch.items()} for s in starts]


def compute_dev_batch_size(cell_count: int) -> int:
    """Return the dev batch size for examples that each have `cell_count` grid cells.

    The result depends on the device, so the calling trainer's metrics must be independent of the batch size.
    """
    return max(1, (640_000 if torch.cuda.is_available() else 80_000) // cell_count)


def get_cached_example(name: str, build_example: Callable[[Path], Any]) -> str:
    """Return the directory of the example `name`, which `build_example` creates once per machine."""
    directory = cache_folder("examples") / name
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            partial_directory = directory.with_name(f"{name}.partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            build_example(partial_directory)
            partial_directory.rename(directory)
    return str(directory)


def import_scikit_image(module: str) -> Any:
    """Import `module` from scikit-image, which only the example datasets require."""
    if find_spec("skimage") is None:
        raise InputError("data: the example dataset requires scikit-image. Run `pip install scikit-image`.")
    return import_module(f"skimage.{module}")


def to_relative_paths(files: Sequence[str], root: str) -> list[str]:
    """Return the paths of `files` relative to `root`, or relative to its parent directory if `root` is a file."""
    directory = root if os.path.isdir(root) else os.path.dirname(root)
    return [os.path.relpath(file, directory) for file in files]


def compute_mean_and_std(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float64 mean and standard deviation of `values` along axis 0.

    The standard deviation is 1 for a column that is constant within rounding error.
    """
    std, mean = torch.std_mean(values.double(), 0, correction=0)
    return mean, std.masked_fill(std <= 1e-7 * mean.abs(), 1)


class ArrayFileDataset:
    """A dataset with one float32 array per file, for `headsweep predict`."""

    def __init__(self, root: str, suffixes: tuple[str, ...], read_array: Callable[[str], Tensor]) -> None:
        self._files = [file for file in visible_files(root) if file.lower().endswith(suffixes)]
        self._read_array = read_array
        if not self._files:
            raise InputError(f"{root} has no {' or '.join(suffixes)} file.")
        self.paths = to_relative_paths(self._files, root)
        self._shape = read_array(self._files[0]).shape

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Tensor:
        array = self._read_array(path := self._files[index]).float()
        require_shape(path, "the input", array, self._shape, f"as in {self._files[0]}")
        require_finite(path, "the input", array)
        return array
