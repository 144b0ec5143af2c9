"""Read a frame, CSV or Parquet file in pieces. Each piece's index holds the row numbers that a user would look for."""

import csv
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.common import get_handle  # type: ignore[import-not-found]

from sb3_obi.common import extras
from sb3_obi.sources.logs.base import BATCH_ROWS

FILE = "(file)"
"""A column that numbers the tables which were joined, where each has its own ids."""
# Bytes that are not UTF-8 can only be in names, which need only be told apart.
_TEXT = {"encoding": "utf-8-sig", "errors": "backslashreplace"}


@dataclass(frozen=True)
class Table:
    """
    :param pieces: Given the positions of the columns that hold text, and a piece's length if not the usual.
        Its columns are positions too
    :param delimiter: Semicolons go with decimal commas
    """

    name: str
    header: list[str]
    pieces: Callable[[list[int], int | None], Iterator[pd.DataFrame]]
    n_rows: int | None = None
    delimiter: str = ","


TableSource = pd.DataFrame | str | os.PathLike[str] | Table


def joined(tables: list[Table], apart: bool) -> Table:
    """:param apart: The same id in two tables stands for two episodes"""
    first = tables[0]
    for table in tables:
        if sorted(table.header) != sorted(first.header):
            raise ValueError(f"these tables are read as one, so {table.name} needs the columns of {first.name}")

    def pieces(texts: list[int], length: int | None) -> Iterator[pd.DataFrame]:
        for number, table in enumerate(tables):
            own = [table.header.index(name) for name in first.header] if table.header != first.header else None
            for piece in table.pieces([own[p] if own else p for p in texts if p < len(first.header)], length):
                piece = piece[own or list(range(len(first.header)))].set_axis(range(len(first.header)), axis=1)
                yield (
                    pd.concat([piece, pd.Series(number, piece.index, name=len(first.header))], axis=1)
                    if apart
                    else piece
                )

    n_rows = None if any(table.n_rows is None for table in tables) else sum(table.n_rows or 0 for table in tables)
    name = f"one of {first.name} and the {len(tables) - 1} after it" if len(tables) > 1 else first.name
    return Table(name, first.header + [FILE] * apart, pieces, n_rows, first.delimiter)


def open_table(source: TableSource) -> Table:
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        return _frame(source)
    path = Path(source)
    if not path.is_file():
        raise ValueError(f"no log file at {os.fspath(source)!r}")
    return _parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _csv(path)


def _numbered(piece: pd.DataFrame, first_row: int) -> pd.DataFrame:
    return piece.set_axis(range(piece.shape[1]), axis=1).set_axis(range(first_row, first_row + len(piece)))


def _frame(frame: pd.DataFrame) -> Table:
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])

    def pieces(texts: list[int], length: int | None) -> Iterator[pd.DataFrame]:
        for first in range(0, len(frame), length or BATCH_ROWS):
            yield _numbered(frame.iloc[first : first + (length or BATCH_ROWS)], first)

    return Table("the frame", list(map(str, frame.columns)), pieces, len(frame))


def _parquet(path: Path) -> Table:
    parquet = extras.require("pyarrow.parquet", "parquet")
    try:
        file = parquet.ParquetFile(path)
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error

    def pieces(texts: list[int], length: int | None) -> Iterator[pd.DataFrame]:
        first = 0
        for batch in file.iter_batches(length or BATCH_ROWS):
            yield _numbered(batch.to_pandas(ignore_metadata=True), first)
            first += len(batch)

    return Table(str(path), file.schema_arrow.names, pieces, file.metadata.num_rows)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Each kind of compression has errors of its own."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is broken: {str(error).strip()}") from error


def _csv(path: Path) -> Table:
    with _reading(path), get_handle(path, "r", compression="infer", **_TEXT) as file:
        top = list(islice(iter(lambda: file.handle.readline(2**20), ""), 1000))
    # The header is the first line that has several names.
    several = min(4, max(map(_n_names, top), default=0))
    n_above, line = next(((n, line) for n, line in enumerate(top) if _n_names(line) >= several), (0, ""))
    if not line.strip() or "\0" in line:
        raise ValueError(f"{path} is empty, or is not text; save it as CSV in UTF-8")
    delimiter = max(",;\t", key=line.count)
    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    options: dict[str, Any] = {
        "sep": delimiter,
        "skiprows": n_above + 1,
        # One more column than the header has, to catch rows that spill over.
        "names": range(len(header) + 1),
        "index_col": False,
        "skip_blank_lines": False,
        "skipinitialspace": True,
        "keep_default_na": False,
        "na_values": [""],
        "encoding": _TEXT["encoding"],
        "encoding_errors": _TEXT["errors"],
        "low_memory": False,
    }

    def pieces(texts: list[int], length: int | None) -> Iterator[pd.DataFrame]:
        spilled: list[int] = []
        with (
            _reading(path),
            pd.read_csv(path, dtype=dict.fromkeys(texts, str), chunksize=length or BATCH_ROWS, **options) as reader,
        ):
            for piece in reader:
                piece.index += n_above + 2
                if spilled := piece.index[piece[len(header)].notna()].tolist():
                    break
                yield piece
        if spilled:
            raise ValueError(f"{path}, row {spilled[0]}: more fields than the header's {len(header)}")

    return Table(str(path), header, pieces, delimiter=delimiter)


def _n_names(line: str) -> int:
    return sum(bool(field.strip(' "\r\n')) for field in line.split(max(",;\t", key=line.count)))
