"""Put a table's rows episode by episode, in time order."""

import pickle
import tempfile
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs import table_cells
from sb3_obi.sources.logs.base import BATCH_ROWS
from sb3_obi.sources.logs.table_columns import KEY, LABELS, Columns

_ROWS_IN_MEMORY, _N_PARTS = 2**18, 64


def steps_of(columns: Columns, piece: pd.DataFrame) -> Array:
    """Without a ``step`` column, the rows are in order as they come."""
    return columns.numbers(piece, "step") if columns.has_steps else np.zeros(len(piece))


def episode_by_episode(columns: Columns, remarks: set[str]) -> Iterator[pd.DataFrame]:
    if "episode" in columns.positions and not columns.has_steps:
        _check_dates(columns)
    if columns.is_bandit or not columns.positions.keys() & LABELS or _is_in_order(columns):
        yield from columns.pieces()
        return
    counts_steps, remark = None, None
    for part in _parts(columns):
        episodes, steps = pd.factorize(part[KEY])[0], steps_of(columns, part)
        order = np.lexsort((steps, episodes))
        if columns.has_steps:
            begins, steps = np.diff(episodes[order], prepend=-1) != 0, steps[order]
            if counts_steps is None:
                counts_steps, first_step = _counts_from_the_start(steps[begins]), steps.min()
            _check_steps(columns, begins, steps, part.index[order], counts_steps)
            if counts_steps and (under_way := steps[begins] > first_step).any():
                remarks.add(remark := remark or _left_out(columns, under_way.mean()))
                order = order[~under_way[episodes[order]]]
        for first in range(0, len(order), BATCH_ROWS):
            yield part.iloc[order[first : first + BATCH_ROWS]]


def _check_dates(columns: Columns) -> None:
    """Dates that the user has not named may still show that the rows are not in time order."""
    head = columns.head.dropna(subset=columns.positions["episode"])
    for position in (position for position in columns.unused if table_cells.are_dates(head[position])):
        moves = table_cells.times(head[position]).groupby([head[p] for p in columns.positions["episode"]]).diff()
        if (pd.to_timedelta(moves).dt.total_seconds() < 0).sum() > moves.count() / 4:
            name = columns.table.header[position]
            raise ValueError(
                f"{columns.table.name}: {name} goes back within episodes; to order the rows by it, map it to 'step'. "
                "If they are in time order as they are, drop it"
            )


def _left_out(columns: Columns, share: float) -> str:
    """:param share: Of the episodes, which begin at a later step than the rest"""
    if share > 0.5:
        raise ValueError(
            f"{columns.table.name}: {share:.0%} of the episodes begin at a later step than the rest. If step is a "
            "clock, count it from each episode's start. If they were under way when the log began, leave them out"
        )
    return f"{100 * share:.2g}% of the episodes begin late, as if under way when the log began, and are left out."


def _parts(columns: Columns) -> Iterator[pd.DataFrame]:
    """The table in parts of whole episodes. A large one is dealt out by episode, through a file that has no name."""
    used = sorted({p for name, positions in columns.positions.items() if name != "episode" for p in positions})
    loads = _loads(piece[used].assign(**{KEY: columns.episode_keys(piece)}) for piece in columns.pieces())
    first, second = next(loads), next(loads, None)
    if second is None:
        yield first
        return
    with tempfile.TemporaryFile() as file:
        places: list[list[int]] = [[] for _ in range(_N_PARTS)]
        for load in chain([first, second], loads):
            for number, rows in load.groupby(load[KEY].to_numpy() % _N_PARTS):
                places[int(number)].append(file.tell())  # type: ignore[call-overload]
                pickle.dump(rows, file)

        def stored(place: int) -> pd.DataFrame:
            file.seek(place)
            return pd.DataFrame(pickle.load(file))

        yield from _loads(pd.concat(map(stored, part)) for part in places if part)


def _loads(pieces: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    held: list[pd.DataFrame] = []
    for piece in pieces:
        held.append(piece)
        if sum(map(len, held)) >= _ROWS_IN_MEMORY:
            yield pd.concat(held)
            held = []
    yield from [pd.concat(held)] if held else []


def _is_in_order(columns: Columns) -> bool:
    """Whether each episode's rows are together, and any steps run on from its start."""
    keys, firsts, strides = [np.zeros(0, np.uint64)], [np.zeros(0)], {1.0}
    last: tuple[Array, Array] | None = None
    for piece in columns.pieces():
        own, steps = columns.episode_keys(piece), steps_of(columns, piece)
        key_before, step_before = last or (~own[:1], steps[:1])
        begins = own != np.append(key_before, own[:-1])
        keys.append(own[begins])
        firsts.append(steps[begins])
        moves = np.diff(steps, prepend=step_before)[~begins]
        strides |= {moves.min(initial=1), moves.max(initial=1)}
        last = own[-1:], steps[-1:]
        # Looking each time the pieces have doubled ends the search early, and at most doubles its cost.
        if len(keys).bit_count() == 1 and not _are_distinct(keys):
            return False
    begun = np.concatenate(firsts)
    if not (_are_distinct(keys) and columns.has_steps and len(begun)):
        return _are_distinct(keys)
    return (strides == {1} and not np.ptp(begun)) if _counts_from_the_start(begun) else min(strides) > 0


def _are_distinct(keys: list[Array]) -> bool:
    return bool(np.diff(np.sort(np.concatenate(keys))).all())


def _counts_from_the_start(firsts: Array) -> bool:
    """From the episodes' first steps. Otherwise the column is a clock across episodes, and only orders them."""
    return bool(firsts.min() in (0, 1) and np.count_nonzero(firsts == firsts.min()) > max(0.2 * len(firsts), 1))


def _check_steps(columns: Columns, begins: Array, steps: Array, rows: "pd.Index[int]", counts_steps: bool) -> None:
    """Raises at a repeat or a gap in the sorted rows."""
    moves = np.diff(steps, prepend=steps[0])
    for place in np.flatnonzero(~begins & (moves == 0))[:1]:
        step = f"step {steps[place]:g}" if counts_steps else f"the time of row {rows[place - 1]}"
        columns.refuse(rows[place], f"its episode has {step} twice; keep one, or give each episode its own id")
    for place in np.flatnonzero(~begins & (moves != 1) & counts_steps)[:1]:
        columns.refuse(
            rows[place],
            f"its episode jumps from step {steps[place - 1]:g} to {steps[place]:g}; add the missing rows, "
            "or if none is missing, number each episode's steps one by one",
        )
