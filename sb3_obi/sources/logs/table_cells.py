"""Read a table's cells as numbers."""

import re
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.policies.vocabulary import Words

Refuse = Callable[[int, str], NoReturn]
"""Given a row and the problem."""

_GROUPED = r"[+-]?[1-9]\d{{0,2}}{}\d{{3}}"
_CONSTANTS = {"true": 1.0, "false": 0.0, "": np.nan, "na": np.nan}
_FLAGS = _CONSTANTS | dict.fromkeys(("yes", "y", "t"), 1.0) | dict.fromkeys(("no", "n", "f"), 0.0)


def is_word(cell: object) -> bool:
    if (
        not isinstance(cell, str)
        or (text := cell.strip().casefold()) in _CONSTANTS
        or text.startswith(("[", "(", "array("))
    ):
        return False
    try:
        float(text.replace(",", "."))
    except ValueError:
        return any(map(str.isalpha, text)) or bool(re.search(r"\d ?[-–+]|[<>≤≥]", text))
    return False


def is_blank(cell: object) -> bool:
    return str(cell).strip() in ("", "NA")


def numbers(cells: "pd.Series[Any]", name: str, delimiter: str, refuse: Refuse, is_flag: bool = False) -> Array:
    """(n,), or (n, components) for cells that are lists. A blank is NaN."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(np.float64, na_value=np.nan)
    filled = cells.dropna()
    if len(filled) and isinstance(filled.iloc[0], list | tuple | np.ndarray):
        shapes = [np.shape(cell) for cell in filled]
        if len(set(shapes)) > 1:
            refuse(filled.index[[s != shapes[0] for s in shapes]][0], f"{name} must keep the shape {shapes[0]}")
        vectors = np.full((len(cells), *shapes[0]), np.nan)
        vectors[cells.notna().to_numpy()] = filled.tolist()
        return vectors
    cells = cells.fillna("").astype(str) if cells.dtype == object else cells
    has_decimal_commas = delimiter != "," and any("," in str(cell) for cell in cells.unique())

    def number(cell: object) -> float:
        text = str(cell).strip().casefold()
        if has_decimal_commas and re.fullmatch(_GROUPED.format(r"\."), text):
            raise ValueError("whose point could mark decimals or thousands, as other cells have decimal commas")
        constants = _FLAGS if is_flag else _CONSTANTS
        return constants[text] if text in constants else _number(text, delimiter)

    return _each(cells, number, name, refuse)


def _number(text: str, delimiter: str) -> float:
    if delimiter != ";" and re.fullmatch(_GROUPED.format(","), text):
        raise ValueError("whose comma could mark decimals or thousands; write numbers like 1234.5")
    try:
        return float(text.replace(",", ".") if delimiter != "," else text)
    except ValueError:
        vector = "; give a vector as numbered columns, such as observation_0" if text[0] in "[(" else ""
        vector = vector or "; for states or actions that mix words and numbers, make the column categorical"
        raise ValueError(f"which is not a number like 1234.5, TRUE or FALSE{vector}") from None


def places(cells: "pd.Series[Any]", name: str, words: Words, refuse: Refuse) -> Array:
    known = {word: float(place) for place, word in enumerate(words.words)}
    return _each(cells, lambda cell: known.get(str(cell).strip(), np.nan), name, refuse)


def _each(cells: "pd.Series[Any]", read: Callable[[object], float], name: str, refuse: Refuse) -> Array:
    """Each distinct cell is read once."""
    codes, distinct = pd.factorize(cells)
    values = np.full(len(distinct) + 1, np.nan)
    for code, cell in enumerate(distinct):
        try:
            values[code] = read(cell)
        except ValueError as error:
            refuse(cells.index[codes == code][0], f"{name} is {reprlib.repr(cell)}, {error}")
    return values[codes]


def are_dates(cells: "pd.Series[Any]") -> bool:
    first = next(iter(cells.dropna()), 0)
    return (
        hasattr(first, "year")
        or hasattr(first, "total_seconds")
        or (isinstance(first, str) and bool(re.search(r"\d[-/.]\w+[-/.]\d|\d:\d|^\d{4}-\d\d$", first)))
    )


def times(cells: "pd.Series[Any]") -> "pd.Series[pd.Timestamp]":
    """A duration is taken as from a date, so that it is not taken for a count of steps."""
    cells = cells + pd.Timestamp("2001-01-01") if pd.api.types.is_timedelta64_dtype(cells) else cells
    text = cells if pd.api.types.is_datetime64_any_dtype(cells) else cells.astype("string").str.strip()
    return pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")


def seconds(cells: "pd.Series[Any]", name: str, refuse: Refuse) -> Array:
    found = times(cells)
    for row in cells.index[found.isna() & cells.notna()][:1]:
        advice = "as days and months could be either way round, write dates like 2024-03-01 08:00"
        refuse(row, f"{name} is {reprlib.repr(cells[row])}; {advice}")
    return (found - pd.Timestamp("2000-01-01", tz="UTC")).dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
