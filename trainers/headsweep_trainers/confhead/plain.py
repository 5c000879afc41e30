"""The plain format, for any depth model: `DIR/<group>/<name>.npz` with `inputs` and `error`."""

import torch
from torch import Tensor

from headsweep import InputError
from headsweep_trainers.arrays import list_grouped_files, read_arrays, require_finite, require_shape


class PlainImages:
    def __init__(self, root: str) -> None:
        self.files, self.groups = list_grouped_files(root, (".npz",))
        first_inputs = read_arrays(self.files[0], ["inputs"])["inputs"]
        if first_inputs.ndim != 3:
            raise InputError(f"{self.files[0]}: inputs has shape {tuple(first_inputs.shape)}, expected (C, h, w).")
        self.shape = tuple(first_inputs.shape)
        self._is_float16 = first_inputs.dtype == torch.float16
        self.channels = {"features": [f"input_{index}" for index in range(len(first_inputs))]}
        self.conditions = [("", "")] * len(self.files)
        self.tags: list[tuple[str, ...]] = [("train",)] * len(self.files)
        self.description = None
        self._is_validated = bytearray(len(self.files))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        arrays = read_arrays(self.files[index], ["inputs", "error"], is_validated=bool(self._is_validated[index]))
        inputs, error = arrays["inputs"] if self._is_float16 else arrays["inputs"].float(), arrays["error"].float()
        if not self._is_validated[index]:
            self._validate_arrays(self.files[index], inputs, error)
        self._is_validated[index] = True
        extra_channels = torch.empty(0, *error.shape)
        return {"features": inputs, "extra_channels": extra_channels, "error": error, "index": torch.tensor(index)}

    def _validate_arrays(self, path: str, inputs: Tensor, error: Tensor) -> None:
        require_shape(path, "inputs", inputs, self.shape, f"as in {self.files[0]}")
        require_shape(path, "error", error, self.shape[1:], "to match inputs")
        if self._is_float16 and inputs.dtype != torch.float16:
            raise InputError(f"{path}: inputs is {inputs.dtype}, but {self.files[0]} has float16. Use one dtype.")
        require_finite(path, "inputs", inputs)
        if (is_invalid := (error < 0) | error.isinf()).any():
            index = tuple(is_invalid.nonzero()[0].tolist())
            raise InputError(f"{path}: error is {error[index]:g} at {index}. Expected AbsRel, or NaN for no label.")
