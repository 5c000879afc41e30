"""The clip dataset: `DIR/<group>/<name>.npz` or `.safetensors`, with one clip per file."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from headsweep import InputError
from headsweep.toolkit import write_whole
from headsweep_trainers.arrays import list_grouped_files, read_arrays, require_finite, require_shape
from headsweep_trainers.uncertainty.head import per_token_mse_map, recover_x0_flow_match

SUFFIXES = (".npz", ".safetensors")
FLOW_ARRAY_NAMES = ("noisy_target", "v_pred", "sigma")


def save_clips(
    folder: str | os.PathLike[str],
    groups: Sequence[str | int] | Tensor,
    x0_target: Tensor,
    noisy_target: Tensor,
    v_pred: Tensor,
    sigma: Tensor | float,
) -> None:
    """Save a (B, C, T, H, W) batch under `folder`, one clip per file. `groups` names each clip's source video."""
    names = [str(group) for group in (groups.tolist() if isinstance(groups, Tensor) else groups)]
    if len(names) != len(x0_target) or any(not name or name.startswith((".", "__")) or "/" in name for name in names):
        raise ValueError(f"groups must be {len(x0_target)} valid directory names, but got {names}")
    sigmas = torch.as_tensor(sigma, dtype=torch.float32).flatten().expand(len(names))
    x0_pred = recover_x0_flow_match(noisy_target.float(), v_pred.float(), sigmas)
    for index, name in enumerate(names):
        clip = {"x0_target": x0_target[index], "x0_pred": x0_pred[index], "sigma": sigmas[index]}
        content = save({key: tensor.detach().cpu().contiguous() for key, tensor in clip.items()})
        write_whole(Path(folder, name, f"{uuid.uuid4().hex}.safetensors"), content)


class ClipDataset:
    def __init__(self, root: str) -> None:
        self.files, self.groups = list_grouped_files(root, SUFFIXES)
        self.shape = tuple(read_arrays(self.files[0], ["x0_target"])["x0_target"].shape)
        if len(self.shape) != 4:
            raise InputError(f"{self.files[0]}: x0_target has shape {self.shape}, expected (C, T, H, W).")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        """Return `x` as (T, H, W, C), `mse` as (T, H, W), and `sigma`, which is NaN if the file has none."""
        path = self.files[index]
        arrays = read_clip(path, self.shape, f"as in {self.files[0]}", ["x0_target"])
        mse = per_token_mse_map(arrays["x0_pred"][None], arrays["x0_target"][None])[0, 0]
        return {"x": arrays["x0_pred"].movedim(0, -1).contiguous(), "mse": mse, "sigma": arrays["sigma"]}


def read_clip(
    path: str, shape: Sequence[int] = (), requirement: str = "", required: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Return the arrays in `path`, always including `x0_pred` and `sigma`. `sigma` is NaN if the file has none."""
    arrays = {k: v.float() for k, v in read_arrays(path, required, ["x0_pred", *FLOW_ARRAY_NAMES]).items()}
    for name in {*required, "x0_pred", *FLOW_ARRAY_NAMES} & set(arrays):
        if name == "sigma":
            if arrays[name].numel() != 1 or not 0 <= arrays[name].item() <= 1:
                raise InputError(f"{path}: sigma must be one number from 0 to 1, not a timestep or an array.")
        else:
            require_shape(path, name, arrays[name], shape or arrays[name].shape, requirement)
            require_finite(path, name, arrays[name])
    sigma = arrays.get("sigma", torch.tensor(torch.nan)).reshape(())
    if "x0_pred" not in arrays:
        if missing := [name for name in FLOW_ARRAY_NAMES if name not in arrays]:
            raise InputError(f"{path} needs x0_pred, or {', '.join(FLOW_ARRAY_NAMES)}, but lacks {missing[0]}.")
        arrays["x0_pred"] = recover_x0_flow_match(arrays["noisy_target"], arrays["v_pred"], sigma)
    return arrays | {"sigma": sigma}
