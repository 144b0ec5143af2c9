"""The container of a saved file: a zip of numbered NumPy arrays, and a JSON header that refers to them."""

import io
import json
import math
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from sb3_obi.common.arrays import Array

_MOST_HEADER_INFLATION = 128
"""The header is parsed whole, so one that is over this many times its compressed size is taken for a zip bomb."""


@contextmanager
def replaced_atomically(path: Path) -> Iterator[io.BufferedWriter]:
    """Open a temporary file that replaces ``path`` when the block ends, so a failed write leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_archive(path: Path, header: dict[str, Any], arrays: list[Array]) -> None:
    """Write the header and the arrays to one compressed file, atomically."""
    with replaced_atomically(path) as file:
        np.savez_compressed(file, *arrays, header=np.frombuffer(json.dumps(header).encode(), np.uint8))


def member_name(reference: dict[str, int]) -> str:
    """Return the name in the zip of the array that the header refers to as ``{"array": number}``."""
    return f"arr_{reference['array']}.npy"


class Archive(zipfile.ZipFile):
    """A saved file that is open for reading. It can tell an array's shape without decompressing the array."""

    def header(self) -> Any:
        """Return the parsed JSON header."""
        self.layout("header.npy")
        member = self.getinfo("header.npy")
        if member.file_size > _MOST_HEADER_INFLATION * member.compress_size:
            raise ValueError("its header is too large")
        return json.loads(self.array("header.npy").tobytes())

    def layout(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape and dtype that an array declares, after checking them against its size in the zip."""
        with self.open(name) as member:
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(member)
            if member.tell() + math.prod(shape) * dtype.itemsize != self.getinfo(name).file_size:
                raise ValueError("an array is not of the size that it declares")
        return shape, dtype

    def array(self, name: str) -> Array:
        """Decompress an array. Check its ``layout`` first, since NumPy allocates whatever shape it declares."""
        with self.open(name) as member:
            return npy.read_array(member, allow_pickle=False)
