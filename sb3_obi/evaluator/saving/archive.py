"""A zip of NumPy arrays, and a JSON header that arranges them. An array is inflated only once its shape is approved."""

import io
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from sb3_obi.common.arrays import Array

_MOST_HEADER_INFLATION = 128


@contextmanager
def replaced_atomically(path: Path) -> Iterator[io.BufferedWriter]:
    """The old file stays whole until the new one is."""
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
    with replaced_atomically(path) as file:
        np.savez_compressed(file, *arrays, header=np.frombuffer(json.dumps(header).encode(), np.uint8))


class Archive:
    """The header refers to an array by its number, or after a migration may hold the array itself."""

    def __init__(self, file: IO[bytes]) -> None:
        self.zip = zipfile.ZipFile(file)
        self.claimed: set[int] = set()

    def header(self) -> Any:
        member = self.zip.getinfo("header.npy")
        shape, dtype = self._describe("header.npy")
        if dtype != np.uint8 or len(shape) != 1 or shape[0] > _MOST_HEADER_INFLATION * member.compress_size:
            raise ValueError("its header is too large")
        return json.loads(self._read("header.npy").tobytes())

    def claim(self, reference: int | Array) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and dtype that an array declares. None is used twice."""
        if isinstance(reference, np.ndarray):
            return reference.shape, reference.dtype
        if reference in self.claimed:
            raise ValueError("an array is used twice")
        self.claimed.add(reference)
        return self._describe(f"arr_{reference}.npy")

    def read(self, reference: int | Array) -> Array:
        return reference if isinstance(reference, np.ndarray) else self._read(f"arr_{reference}.npy")

    def _describe(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with self.zip.open(name) as member:
            short = np.lib.format.read_magic(member) == (1, 0)
            shape, _, dtype = (np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0)(
                member
            )
            if member.tell() + np.prod(shape, dtype=object) * dtype.itemsize != self.zip.getinfo(name).file_size:
                raise ValueError("an array is not of the size that it declares")
        return shape, dtype

    def _read(self, name: str) -> Array:
        with self.zip.open(name) as member:
            return np.asarray(np.lib.format.read_array(member, allow_pickle=False))
