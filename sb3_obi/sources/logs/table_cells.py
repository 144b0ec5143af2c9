"""Turn a column of a table's cells into an array of floats. A blank cell becomes NaN."""

import re
import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.policies.vocabulary import Words

Cells: TypeAlias = "pd.Series[Any]"
Refuse = Callable[[Any, str], None]
"""Given some row numbers and a problem, raises an error about the first of those rows, if there is one."""

_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_DATE = r"\d[-/.]\w+[-/.]\d|\d:\d|^\d{4}-\d\d$"
_CONSTANTS = {"true": 1.0, "false": 0.0, "": np.nan, "na": np.nan}
_FLAGS = _CONSTANTS | dict.fromkeys(("yes", "y", "t"), 1.0) | dict.fromkeys(("no", "n", "f"), 0.0)


def first_filled(cells: Cells) -> Any:
    """Returns the first cell that is not missing, or None."""
    return cells.get(cells.first_valid_index())


def holds_lists(cells: Cells) -> bool:
    return isinstance(first_filled(cells), list | tuple | np.ndarray)


def holds_dates(cells: Cells) -> bool:
    """Returns whether the cells are dates, times or durations, as objects or as text."""
    first = first_filled(cells)
    if isinstance(first, str):
        return bool(re.search(_DATE, first))
    return hasattr(first, "year") or hasattr(first, "total_seconds")


def distinct_texts(cells: Cells) -> set[str]:
    """Returns the distinct cells that are not blank, as text without the spaces around it."""
    return {str(cell).strip() for cell in cells.dropna().unique()} - {"", "NA"}


def is_word(text: str) -> bool:
    """Returns whether text is a label, such as "high" or "18-25", rather than a number, a truth value or a vector."""
    if text.casefold() in _CONSTANTS or text.startswith(("[", "(", "array(")):
        return False
    try:
        float(text.replace(",", "."))
    except ValueError:
        return any(map(str.isalpha, text)) or bool(re.search(r"\d ?[-–+]|[<>≤≥]", text))
    return False


def vectors(cells: Cells, refuse: Refuse) -> Array:
    """Reads cells that are lists, as an array of shape (n, components)."""
    filled = cells.dropna()
    shape = np.shape(filled.iloc[0])
    refuse(filled.index[[np.shape(cell) != shape for cell in filled]], f"{cells.name} must keep the shape {shape}")
    values = np.full((len(cells), *shape), np.nan)
    values[cells.notna()] = filled.tolist()
    return values


def numbers(cells: Cells, delimiter: str, refuse: Refuse, is_flag: bool) -> Array:
    """Reads numbers and truth values. Text such as 1,234 is refused where it could be read in two ways.

    :param delimiter: That of the CSV file. Unless it is a comma, a comma in a number may be the decimal mark
    :param is_flag: Whether words such as "yes" and "no" are truth values too
    """
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(np.float64, na_value=np.nan)
    cells = cells.astype("string")
    constants = _FLAGS if is_flag else _CONSTANTS
    has_decimal_commas = delimiter != "," and any("," in text for text in distinct_texts(cells))

    def number(text: str) -> float:
        text = text.casefold()
        if text in constants:
            return constants[text]
        if re.fullmatch(_THOUSANDS, text) and (delimiter != ";" if "," in text else has_decimal_commas):
            raise ValueError("whose separator could mark decimals or thousands; write numbers like 1234.5")
        try:
            return float(text.replace(",", ".") if has_decimal_commas else text)
        except ValueError:
            advice = "for states or actions that mix words and numbers, make the column categorical"
            if text[0] in "[(":
                advice = "give a vector as numbered columns, such as observation_0"
            raise ValueError(f"which is not a number like 1234.5, TRUE or FALSE; {advice}") from None

    return _read_each(cells, number, refuse)


def places(cells: Cells, words: Words, refuse: Refuse) -> Array:
    """Reads words, each as its position among ``words``."""
    known = {word: place for place, word in enumerate(words.words)}
    return _read_each(cells, lambda text: known.get(text, np.nan), refuse)


def _read_each(cells: Cells, read: Callable[[str], float], refuse: Refuse) -> Array:
    """Applies ``read`` once to the text of each distinct cell, and refuses the first row at which it fails."""
    codes, distinct = pd.factorize(cells)
    # A missing cell has the code −1, which picks the extra NaN at the end.
    values = np.full(len(distinct) + 1, np.nan)
    for code, cell in enumerate(distinct):
        try:
            values[code] = read(str(cell).strip())
        except ValueError as error:
            refuse(cells.index[codes == code], f"{cells.name} is {reprlib.repr(cell)}, {error}")
    return values[codes]


def seconds(cells: Cells) -> Cells:
    """Reads ISO dates, or durations, as seconds. A date in any other form becomes NaN."""
    if pd.api.types.is_timedelta64_dtype(cells):
        # Durations are moved away from 0, so that they are not mistaken for a count of steps.
        cells = cells + pd.Timestamp("2001-01-01")
    if not pd.api.types.is_datetime64_any_dtype(cells):
        cells = cells.astype("string").str.strip()
    times = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    return (times - pd.Timestamp("2000-01-01", tz="UTC")).dt.total_seconds()


def dates(cells: Cells, refuse: Refuse) -> Array:
    """Reads dates as ``seconds`` does, but refuses those that are not in ISO form."""
    values = seconds(cells).to_numpy(np.float64, na_value=np.nan)
    unread = cells[np.isnan(values) & cells.notna()]
    advice = "as days and months could be either way round, write dates like 2024-03-01 08:00"
    refuse(unread.index, f"{cells.name} is {reprlib.repr(first_filled(unread))}; {advice}")
    return values


def label_hashes(cells: Cells, refuse: Refuse) -> Array:
    """Returns a hash of each id. It is the same in every piece and file, whether the id is a number or text there."""
    codes, distinct = pd.factorize(cells)
    refuse(cells.index[codes < 0], f"{cells.name} is blank")
    labels = np.array(list(map(_label, distinct.tolist())), object)
    return np.asarray(pd.util.hash_array(labels, categorize=False)[codes])


def _label(cell: object) -> str:
    """Returns an id as text with single spaces, and a date without a time of midnight.

    7.0 becomes 7, as one blank turns a column's integers into floats.
    """
    text = " ".join(str(cell).split()).removesuffix(" 00:00:00")
    whole = text.removesuffix(".0")
    return whole if whole.isdigit() else text
