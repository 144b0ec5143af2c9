"""Find a log's columns in a table, and read their cells."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.core.metrics import SUCCESS, SUCCESS_KEY
from sb3_obi.sources.logs.table_files import Table

ColumnNames = Mapping[str, str | Sequence[str]]

VECTORS = ("observation", "action", "next_observation")
LABELS = ("group", "episode")
COLUMNS = (*VECTORS, "reward", "terminated", "truncated", "action_prob", "step", *LABELS)
METRIC = "metric"
"""For a column that stands in for an entry of ``info``. It is named by its key."""
_GROUPED = r"[+-]?[1-9]\d{{0,2}}{}\d{{3}}"


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Columns:
    """``positions`` maps each of ``COLUMNS`` that the table has to one position, or to several for a vector."""

    def __init__(self, table: Table, renamed: ColumnNames) -> None:
        self.table = table
        self.key = renamed.get(METRIC)
        for name in renamed.keys() - {*COLUMNS, METRIC}:
            raise ValueError(f"columns maps {name!r}, but its keys must be among {', '.join(COLUMNS)}")
        self.positions = {name: found for name in COLUMNS if (found := self._find(name, renamed.get(name)))}
        if self.key is not None:
            plain_name = self._find(SUCCESS, None) if self.key == SUCCESS_KEY else []
            self.positions[METRIC] = plain_name or self._find(METRIC, self.key)
        needed = ["observation", "action", "reward", "terminated"]
        # A flag under another name may be an old ``done``, which marks every end.
        derivable = ["next_observation"] if "terminated" in renamed else ["next_observation", "truncated"]
        for name in needed + ([] if "episode" in self.positions else derivable):
            if name not in self.positions:
                otherwise = "" if name in needed else ", nor an 'episode' column to derive it from"
                raise ValueError(
                    f"{table.name} has no column {name!r}{otherwise}. Its columns are {table.header[:30]}; "
                    f"map another name with columns={{{name!r}: ...}}, or --column {name}=..."
                )

    def _find(self, name: str, given: str | Sequence[str] | None) -> list[int]:
        if given is not None and not isinstance(given, str):
            if name not in VECTORS and len(given) != 1:
                raise ValueError(f"columns must map {name!r} to one column, got {list(given)}")
            return [position for single in given for position in self._find(name, single)]
        header = [_plain(column) for column in self.table.header]
        wanted = _plain(given or name)
        numbered = [re.fullmatch(rf"{re.escape(wanted)}_(\d+)", column) for column in header]
        components = sorted((int(match[1]), position) for position, match in enumerate(numbered) if match)
        whole = [position for position, column in enumerate(header) if column == wanted]
        numbers = [number for number, _ in components] if name in VECTORS else []
        if len(whole) > 1 or (whole and numbers):
            raise ValueError(f"{self.table.name} has more than one column that could be {wanted!r}; keep one")
        if numbers and numbers != list(range(min(numbers[0], 1), min(numbers[0], 1) + len(numbers))):
            raise ValueError(f"{self.table.name} must number the {wanted}_ columns without gaps, got {numbers}")
        found = [position for _, position in components] if numbers else whole
        if given is not None and not found:
            raise ValueError(f"{self.table.name} has no column {given!r}. Its columns are {self.table.header[:30]}")
        return found

    @property
    def has_one_flag(self) -> bool:
        """For both real ends and time limits."""
        return self.positions.get("truncated") in (None, self.positions["terminated"])

    @property
    def has_steps(self) -> bool:
        return {"step", "episode"} <= self.positions.keys()

    def ends(self, piece: pd.DataFrame) -> Array:
        flags = [self.numbers(piece, name) == 1 for name in ("terminated", "truncated") if name in self.positions]
        return np.asarray(np.any(flags, axis=0))

    @property
    def label_positions(self) -> list[int]:
        return [self.positions[name][0] for name in LABELS if name in self.positions]

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise ValueError(f"{self.table.name}, row {row}: {problem}")

    def labels(self, piece: pd.DataFrame, name: str) -> Array:
        cells = piece[self.positions[name][0]]
        if cells.isna().any():
            self.refuse(cells.index[cells.isna()][0], f"{name} is blank")
        # Each distinct label is cleaned once.
        codes, distinct = pd.factorize(cells)
        return np.array([" ".join(str(label).split()) for label in distinct], dtype=object)[codes]

    def numbers(self, piece: pd.DataFrame, name: str, may_be_blank: Array | bool = False) -> Array:
        """(n,), or (n, components). A blank is NaN."""
        parts = [self._cells(piece[position], self.table.header[position]) for position in self.positions[name]]
        values = parts[0] if len(parts) == 1 else np.column_stack(parts)
        blank = np.isnan(values).reshape(len(values), -1).any(axis=1) & ~np.asarray(may_be_blank)
        if blank.any():
            self.refuse(piece.index[blank][0], f"{name} is blank or NaN")
        return values

    def _cells(self, cells: "pd.Series[Any]", name: str) -> Array:
        if pd.api.types.is_numeric_dtype(cells):
            return cells.to_numpy(np.float64, na_value=np.nan)
        filled = cells.dropna()
        if len(filled) and isinstance(filled.iloc[0], list | tuple | np.ndarray):
            shapes = [np.shape(cell) for cell in filled]
            if len(set(shapes)) > 1:
                self.refuse(
                    filled.index[[s != shapes[0] for s in shapes]][0], f"{name} must keep the shape {shapes[0]}"
                )
            vectors = np.full((len(cells), *shapes[0]), np.nan)
            vectors[cells.notna().to_numpy()] = filled.tolist()
            return vectors
        codes, distinct = pd.factorize(cells.fillna("").astype(str) if cells.dtype == object else cells)
        values = np.full(len(distinct) + 1, np.nan)
        has_decimal_commas = self.table.delimiter != "," and any("," in str(cell) for cell in distinct)
        for code, cell in enumerate(distinct):
            try:
                if has_decimal_commas and re.fullmatch(_GROUPED.format(r"\."), str(cell).strip()):
                    raise ValueError("whose point could mark decimals or thousands, as other cells have decimal commas")
                values[code] = self._number(str(cell).strip().casefold())
            except ValueError as error:
                self.refuse(cells.index[codes == code][0], f"{name} is {reprlib.repr(cell)}, {error}")
        return values[codes]

    def _number(self, text: str) -> float:
        if text in ("true", "false", "", "na"):
            return {"true": 1.0, "false": 0.0}.get(text, np.nan)
        if self.table.delimiter != ";" and re.fullmatch(_GROUPED.format(","), text):
            raise ValueError("whose comma could mark decimals or thousands; write numbers like 1234.5")
        try:
            return float(text.replace(",", ".") if self.table.delimiter != "," else text)
        except ValueError:
            vector = "; give a vector as numbered columns, such as observation_0" if text[0] in "[(" else ""
            raise ValueError(f"which is not a number like 1234.5, TRUE or FALSE{vector}") from None
