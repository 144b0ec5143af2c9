"""Read a log once through for what the user has not said: its words, and its spaces."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from pandas.api.types import is_list_like

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.target import MAX_ACTIONS, MAX_PRODUCT_STATES, MAX_STATES
from sb3_obi.policies.vocabulary import Vocabulary, Words
from sb3_obi.sources.logs.table_cells import is_blank, is_word
from sb3_obi.sources.logs.table_columns import Columns


def vocabulary_of(tables: Sequence[Columns]) -> Vocabulary:
    """The first rows show whether there are words. Only then is the rest read."""
    first = next((columns for columns in tables if len(columns.head)), tables[0])
    kinds = _kinds(first)
    spelt = [
        kind
        for kind, positions in enumerate(kinds)
        if positions and _holds_words(first.head[positions[0]], positions is kinds[-1])
    ]
    seen: dict[int, set[str]] = {kind: set() for kind in spelt}
    orders: dict[int, set[tuple[str, ...]]] = {kind: set() for kind in spelt}
    for columns in tables if spelt else ():
        own = _kinds(columns)
        for piece in columns.table.pieces([position for kind in spelt for position in own[kind]], None):
            for kind in spelt:
                orders[kind].add(_categories(piece[own[kind][0]]))
                for cells in (piece[position].dropna() for position in own[kind]):
                    if len(cells) and not is_list_like(cells.iloc[0]):
                        seen[kind].update(str(cell).strip() for cell in cells.unique() if not is_blank(cell))
    found = {kind: _words(first.table.header[kinds[kind][0]], seen[kind], orders[kind]) for kind in spelt}
    *observations, actions = map(found.get, range(len(kinds)))
    names = tuple(first.table.header[position] for position in first.positions["observation"])
    if any(
        is_list_like(cell) for position in first.positions["observation"] for cell in first.head[position].dropna()[:1]
    ):
        return Vocabulary(actions=actions)
    return Vocabulary(names, tuple(observations), actions)


def _kinds(columns: Columns) -> list[list[int]]:
    """The columns that share their words: those of each component of the observation, and last the action's."""
    here, there = columns.positions["observation"], columns.positions.get("next_observation", [])
    action = columns.positions["action"]
    actions = [*action, *(found[0] for found in columns.advice if len(found) == 1)] if len(action) == 1 else []
    return [*([position, *there[place : place + 1]] for place, position in enumerate(here)), actions]


def _categories(cells: "pd.Series[Any]") -> tuple[str, ...]:
    return (
        tuple(str(each).strip() for each in cells.cat.categories)
        if isinstance(cells.dtype, pd.CategoricalDtype)
        else ()
    )


def _holds_words(cells: "pd.Series[Any]", is_action: bool) -> bool:
    """A word among numbers is more likely a slip, unless the column is categorical."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        # Categories that could number the states or actions themselves still do.
        numbers = pd.to_numeric(pd.Series(_categories(cells)).replace({"True": "1", "False": "0"}), errors="coerce")
        return bool(numbers.isna().any() or (is_action and not numbers.isin(range(MAX_ACTIONS)).all()))
    if pd.api.types.is_numeric_dtype(cells):
        return False
    filled = [cell for cell in cells.dropna() if not is_blank(cell)]
    return bool(filled) and all(map(is_word, filled))


def _words(name: str, seen: set[str], orders: set[tuple[str, ...]]) -> Words:
    order = next(iter(orders))
    if len(orders) == 1 and order:
        return Words((*order, *sorted(seen - set(order))), are_ordered=True)
    spellings: dict[str, str] = {}
    for word in sorted(seen):
        if (other := spellings.setdefault(word.casefold(), word)) != word:
            raise ValueError(
                f"{name} holds both {other[:40]!r} and {word[:40]!r}; spell them alike, or if they differ, make the "
                "column categorical"
            )
    return Words(tuple(sorted(seen)), are_ordered=False)


class Extent:
    """The range of each component over some batches, and whether all are whole numbers. Blanks are passed over."""

    def __init__(self) -> None:
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.are_whole = True

    def add(self, values: Array) -> None:
        if np.isfinite(values).any():
            values = np.where(np.isinf(values), np.nan, values)
            self.low = np.fmin(self.low, np.fmin.reduce(values))
            self.high = np.fmax(self.high, np.fmax.reduce(values))
            self.are_whole &= not np.nan_to_num(values % 1).any()

    def space(self, words: Sequence[Words | None], most: tuple[int, int]) -> Space:
        """:param most: The sizes past which whole numbers are taken for measurements, alone and together"""
        if np.isinf(self.low).any():
            raise ValueError("the log has no rows, or a column that is all blank")
        low, high = np.array(self.low, float), np.array(self.high, float)
        for place, own in enumerate(words):
            if own:
                low.flat[place], high.flat[place] = 0, len(own.words) - 1
        start = np.minimum(low, 0) if low.ndim == 0 else low
        sizes = high - start + 1
        if self.are_whole and low.ndim == 0 and sizes <= most[0]:
            return Discrete(int(sizes), start=int(start))
        if self.are_whole and low.ndim == 1 and math.prod(sizes.tolist()) <= most[1]:
            return MultiDiscrete(sizes.astype(np.int64), start=start.astype(np.int64))
        return Box(np.atleast_1d(low), np.atleast_1d(high), dtype=np.float64)


def spaces_of(batches: Iterable[tuple[list[Array], list[Array]]], vocabulary: Vocabulary) -> tuple[Space, Space, int]:
    """From observations and actions, the least spaces that hold them; and the number of rows."""
    observations, actions, n_rows = Extent(), Extent(), 0
    for states, chosen in batches:
        n_rows += len(states[0])
        for extent, arrays in ((observations, states), (actions, chosen)):
            for values in (values for values in arrays if values.shape == arrays[0].shape):
                extent.add(values.astype(np.float64, copy=False))
    observation_space = observations.space(vocabulary.observations, (MAX_STATES, MAX_PRODUCT_STATES))
    return observation_space, actions.space([vocabulary.actions], (MAX_ACTIONS, MAX_ACTIONS)), n_rows


def values_in(columns: Columns) -> Iterator[tuple[list[Array], list[Array]]]:
    """As ``spaces_of`` takes them. An action may be only advised, or have only a column of probabilities."""
    words = columns.layout.vocabulary.actions
    for piece in columns.pieces():
        states = [
            columns.numbers(piece, name, True)
            for name in ("observation", "next_observation")
            if name in columns.positions
        ]
        actions = [columns.numbers(piece, "action", may_be_blank=True)]
        for first, *rest in columns.advice:
            advice = np.empty((len(piece), 1 + len(rest))) if rest else columns.read(piece[first], "action", words)
            actions.append(np.round(advice) if advice.ndim == 1 else np.full(len(piece), advice.shape[1] - 1.0))
        yield states, actions
