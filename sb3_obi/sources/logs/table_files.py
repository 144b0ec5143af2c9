"""Read a frame, a CSV file or a Parquet file in pieces."""

import csv
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sb3_obi.common import extras
from sb3_obi.sources.logs.base import BATCH_ROWS

FILE = "(file)"
"""A column that is added to joined tables, to tell their episodes apart where each table numbers its own."""
HEAD_ROWS = 2000
"""The rows that are inspected to learn a table's form. They take little time beside one full piece."""
_FULL_HEADER = 4
"""A line with this many names is taken for the header, as a title or note above it seldom fills so many cells."""


@dataclass(frozen=True)
class Table:
    """A frame or a file, which is read in pieces.

    Each piece is a frame with the table's own column names and values. Its index holds the row numbers that errors
    give: the line in a CSV file, and otherwise the position from 0.

    :param name: What errors call the table
    :param read: Yields the pieces, given the columns that a CSV file must keep as text, and the rows in a piece
    :param delimiter: That of a CSV file. It decides whether a comma in a number is a decimal mark
    """

    name: str
    header: list[str]
    read: Callable[[Collection[str], int], Iterator[pd.DataFrame]]
    n_rows: int | None = None
    delimiter: str = ","

    def pieces(self, texts: Collection[str] = (), length: int | None = None) -> Iterator[pd.DataFrame]:
        """Yields the pieces without their blank rows. No piece is empty."""
        for piece in self.read(texts, length or BATCH_ROWS):
            if piece.iloc[:, 0].hasnans:
                piece = piece.dropna(how="all")
            if len(piece):
                yield piece


TableSource = pd.DataFrame | str | os.PathLike[str] | Table


def open_table(source: TableSource) -> Table:
    """Opens a frame or a file. A file is taken for CSV unless its suffix is that of Parquet."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        return _frame(source)
    path = Path(source)
    if not path.is_file():
        raise ValueError(f"no log file at {os.fspath(source)!r}")
    return _parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _csv(path)


def joined(tables: list[Table], apart: bool) -> Table:
    """Returns one table that holds the rows of several, in turn.

    :param apart: Whether the same id in two tables stands for two episodes. If so, the column ``FILE`` is added
    """
    first = tables[0]
    for table in tables:
        if sorted(table.header) != sorted(first.header):
            raise ValueError(f"these tables are read as one, so {table.name} needs the columns of {first.name}")

    def read(texts: Collection[str], length: int) -> Iterator[pd.DataFrame]:
        for number, table in enumerate(tables):
            for piece in table.pieces(texts, length):
                yield piece.assign(**{FILE: number}) if apart else piece

    name = f"one of {first.name} and the {len(tables) - 1} after it" if len(tables) > 1 else first.name
    lengths = [table.n_rows for table in tables if table.n_rows is not None]
    n_rows = sum(lengths) if len(lengths) == len(tables) else None
    return Table(name, first.header + [FILE] * apart, read, n_rows, first.delimiter)


def _frame(frame: pd.DataFrame) -> Table:
    """Opens a frame. The named levels of its index count as columns."""
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    header = list(map(str, frame.columns))

    def read(texts: Collection[str], length: int) -> Iterator[pd.DataFrame]:
        for first in range(0, len(frame), length):
            yield _numbered(frame.iloc[first : first + length].set_axis(header, axis=1), first)

    return Table("the frame", header, read, len(frame))


def _parquet(path: Path) -> Table:
    parquet = extras.require("pyarrow.parquet", "parquet")
    with _naming_errors(path):
        file = parquet.ParquetFile(path)

    def read(texts: Collection[str], length: int) -> Iterator[pd.DataFrame]:
        first = 0
        with _naming_errors(path):
            for batch in file.iter_batches(length):
                yield _numbered(batch.to_pandas(ignore_metadata=True), first)
                first += len(batch)

    return Table(str(path), file.schema_arrow.names, read, file.metadata.num_rows)


def _numbered(piece: pd.DataFrame, first_row: int) -> pd.DataFrame:
    return piece.set_axis(range(first_row, first_row + len(piece)))


def _csv(path: Path) -> Table:
    """Opens a CSV file in UTF-8, which pandas decompresses according to its suffix."""
    n_above, line = _header_line(path)
    delimiter = _delimiter(line)
    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))

    def read(texts: Collection[str], length: int) -> Iterator[pd.DataFrame]:
        with (
            _naming_errors(path),
            pd.read_csv(
                path,
                sep=delimiter,
                skiprows=n_above + 1,
                # The extra column catches rows with too many fields, which pandas would sometimes cut short.
                names=range(len(header) + 1),
                index_col=False,
                dtype={position: str for position, name in enumerate(header) if name in texts},
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                chunksize=length,
            ) as reader,
        ):
            for piece in reader:
                piece.index += n_above + 2
                if len(spilled := piece[len(header)].dropna()):
                    raise ValueError(f"row {spilled.index[0]}: more fields than the header's {len(header)}")
                yield piece.iloc[:, :-1].set_axis(header, axis=1)

    return Table(str(path), header, read, delimiter=delimiter)


def _header_line(path: Path) -> tuple[int, str]:
    """Returns the number of lines above a CSV file's header, such as a title, and the header's text."""
    with _naming_errors(path):
        # Text does not use this separator, so each line is read as one field.
        lines = pd.read_csv(
            path,
            sep="\x1f",
            names=["line"],
            usecols=[0],
            dtype=str,
            nrows=HEAD_ROWS,
            quoting=csv.QUOTE_NONE,
            skip_blank_lines=False,
            na_filter=False,
        ).line.tolist()
    if not any(map(_n_names, lines)):
        raise ValueError(f"{path} is empty")
    for n_above, line in enumerate(lines):
        if _n_names(line) >= _FULL_HEADER:
            return n_above, line
    return max(enumerate(lines), key=lambda numbered: _n_names(numbered[1]))


def _delimiter(line: str) -> str:
    return max(",;\t", key=line.count)


def _n_names(line: str) -> int:
    return sum(bool(field.strip(' "')) for field in line.split(_delimiter(line)))


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    """Turns the many errors of parsers and decompressors into a ValueError that names the file."""
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not text in UTF-8; save it as 'CSV UTF-8', or pass pandas.read_csv(path, encoding=...)"
        ) from error
    except Exception as error:
        raise ValueError(f"{path} is broken: {str(error).strip()}") from error
