"""Read a log once through to learn what the user has not said: its words, and its spaces."""

import math
import reprlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.core.target import MAX_ACTIONS, MAX_PRODUCT_STATES, MAX_STATES
from sb3_obi.policies.vocabulary import Vocabulary, Words
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.opening import is_table
from sb3_obi.sources.logs.table_cells import Cells, distinct_texts, first_filled, holds_lists, is_word
from sb3_obi.sources.logs.table_columns import ADVICE, Columns
from sb3_obi.sources.logs.table_files import TableSource


def vocabulary_of(sources: Sequence[TableSource], layout: Layout) -> Vocabulary:
    """Returns the names and words of these tables. They are read to the end only if their first rows hold words."""
    tables = [Columns(source, layout) for source in sources]
    first = next((columns for columns in tables if len(columns.head)), tables[0])
    # A variable is a position in ``sharing_words``, where 0 is the action.
    worded = {
        variable: names[0]
        for variable, names in enumerate(first.sharing_words)
        if names and _holds_words(first.head[names[0]], is_action=variable == 0)
    }
    seen: dict[int, set[str]] = {variable: set() for variable in worded}
    orders: dict[int, set[tuple[str, ...]]] = {variable: set() for variable in worded}
    for columns in tables if worded else ():
        names = {variable: columns.sharing_words[variable] for variable in worded}
        for piece in columns.table.pieces(set(chain(*names.values()))):
            for variable, own in names.items():
                orders[variable].add(_categories(piece[own[0]]))
                seen[variable].update(*(distinct_texts(piece[name]) for name in own if not holds_lists(piece[name])))
    words = {variable: _words(name, seen[variable], orders[variable]) for variable, name in worded.items()}
    actions, *observations = map(words.get, range(len(first.sharing_words)))
    if any(holds_lists(first.head[name]) for name in first.names["observation"]):
        return Vocabulary(actions=actions)
    return Vocabulary(tuple(first.names["observation"]), tuple(observations), actions)


def _categories(cells: Cells) -> tuple[str, ...]:
    """Returns the categories of a categorical column as text, in their order. Any other column has none."""
    return tuple(str(category).strip() for category in getattr(cells.dtype, "categories", ()))


def _holds_words(cells: Cells, is_action: bool) -> bool:
    """Returns whether a column holds labels. Unless it is categorical, a word among numbers is taken for a slip."""
    if categories := _categories(cells):
        # Categories that can serve as the numbers of states or actions are read as those numbers.
        numbers = pd.to_numeric(pd.Series(categories).replace({"True": "1", "False": "0"}), errors="coerce")
        return not (numbers.isin(range(MAX_ACTIONS)) if is_action else numbers.notna()).all()
    if not isinstance(first_filled(cells), str):
        return False
    texts = distinct_texts(cells)
    return bool(texts) and all(map(is_word, texts))


def _words(name: str, seen: set[str], orders: set[tuple[str, ...]]) -> Words:
    """Returns a column's words, in the order of its categories if all its pieces agree on one, or else sorted."""
    order = orders.pop()
    if order and not orders:
        return Words((*order, *sorted(seen - set(order))), are_ordered=True)
    spellings: dict[str, str] = {}
    for word in sorted(seen):
        if (other := spellings.setdefault(word.casefold(), word)) != word:
            raise ValueError(
                f"{name} holds both {reprlib.repr(other)} and {reprlib.repr(word)}; spell them alike, or if they "
                "differ, make the column categorical"
            )
    return Words(tuple(sorted(seen)), are_ordered=False)


def inferred_spaces(sources: Sequence[Any], layout: Layout) -> tuple[Space, Space, int]:
    """Returns the least observation and action spaces that hold these tables or transitions, and their length."""
    states = actions = np.full(3, np.nan)
    n_rows = 0
    for source in sources:
        for observed, chosen in _values(source, layout):
            n_rows += len(chosen[0])
            states = _extended(states, observed)
            actions = _extended(actions, chosen)
    observation_space = _least_space(states, layout.vocabulary.observations, MAX_STATES, MAX_PRODUCT_STATES)
    return observation_space, _least_space(actions, [layout.vocabulary.actions], MAX_ACTIONS, MAX_ACTIONS), n_rows


def _values(source: Any, layout: Layout) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yields, for each piece of a log, its arrays of observations and its arrays of actions, taken or advised."""
    if isinstance(source, Transitions) and not isinstance(source.observations, dict | tuple):
        yield [source.observations, source.next_observations], [source.actions]
        return
    if not is_table(source):
        raise ValueError("neither the log nor the targets give the spaces; pass observation_space= and action_space=")
    columns = Columns(source, layout)
    roles = [role for role in ("observation", "next_observation") if role in columns.names]
    for piece in columns.pieces():
        actions = [columns.numbers(piece, "action", may_be_blank=True)]
        for names in columns.advice:
            advice = columns.read(piece, ADVICE, names)
            # Probabilities show that the actions go up to their last column.
            actions.append(np.round(advice) if advice.ndim == 1 else np.full(len(piece), advice.shape[1] - 1))
        yield [columns.numbers(piece, role, may_be_blank=True) for role in roles], actions


def _extended(maxima: Array, arrays: list[Any]) -> Array:
    """Returns the maxima of −x, x and x's fractional part, on the last axis, once these arrays of x are included.

    Blanks and infinities are passed over, as are arrays that lack the first one's shape. Later checks refuse those.
    """
    for array in arrays:
        if np.shape(array) == np.shape(arrays[0]):
            values = np.array(array, np.float64)
            values[np.isinf(values)] = np.nan
            own = [np.fmax.reduce(each, initial=np.nan) for each in (-values, values, values % 1)]
            maxima = np.fmax(maxima, np.stack(own, axis=-1))
    return maxima


def _least_space(maxima: Array, words: Sequence[Words | None], most_alone: int, most_together: int) -> Space:
    """Returns the least space that holds values with the maxima that ``_extended`` gives.

    :param words: Those of each component, all of which the space must hold
    :param most_alone: The largest size of a Discrete space. Beyond it, whole numbers are taken for measurements
    :param most_together: The same for a MultiDiscrete space
    """
    if np.isnan(maxima).any():
        raise ValueError("the log has no rows, or a column that is all blank")
    for component, own in zip(maxima.reshape(-1, 3), words, strict=False):
        if own:
            component[:2] = 0, len(own.words) - 1
    low, high = -maxima[..., 0], maxima[..., 1]
    are_whole = not maxima[..., 2].any()
    start = np.minimum(low, 0) if low.ndim == 0 else low
    sizes = high - start + 1
    if are_whole and low.ndim == 0 and sizes <= most_alone:
        return Discrete(int(sizes), start=int(start))
    if are_whole and low.ndim == 1 and math.prod(sizes.tolist()) <= most_together:
        return MultiDiscrete(sizes.astype(np.int64), start=start.astype(np.int64))
    return Box(np.atleast_1d(low), np.atleast_1d(high), dtype=np.float64)
