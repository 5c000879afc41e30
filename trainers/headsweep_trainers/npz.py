"""A fast reader for .npz files that `np.load` has already validated.

This reader skips the CRC check and the buffer copies of `np.load`, which are slower than a GPU training step.
"""

import io
import struct
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

# A ZIP local header ends with the lengths of the member's name and extra field.
LOCAL_HEADER = struct.Struct("<26xHH")
NPY_PREFIX = struct.Struct("<8xH")  # NumPy writes format 1.0 for every plain numeric array.


def read_validated_npz(path: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    arrays = {}
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        for name in names:
            member = archive.getinfo(f"{name}.npy")
            if member.compress_type != zipfile.ZIP_STORED:
                arrays[name] = np.lib.format.read_array(archive.open(member))
                continue
            file.seek(member.header_offset)
            file.seek(sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))), io.SEEK_CUR)
            prefix = file.read(NPY_PREFIX.size)
            shape, is_fortran_order, dtype = _parse_npy_header(prefix[-2:] + file.read(NPY_PREFIX.unpack(prefix)[0]))
            flat = np.empty(shape, dtype).reshape(-1)
            file.readinto(flat.data)
            arrays[name] = flat.reshape(shape, order="F" if is_fortran_order else "C")
    return arrays


@lru_cache(maxsize=16384)
def _parse_npy_header(header: bytes) -> Any:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))
