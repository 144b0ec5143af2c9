"""Put a table's rows episode by episode, in time order."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs.base import BATCH_ROWS
from sb3_obi.sources.logs.table_columns import LABELS, Columns


def filled_pieces(columns: Columns) -> Iterator[pd.DataFrame]:
    for piece in columns.table.pieces(columns.label_positions):
        if piece[columns.positions["reward"][0]].isna().any():
            piece = piece.dropna(how="all")
        if len(piece):
            yield piece


def episode_keys(columns: Columns, piece: pd.DataFrame) -> Array:
    """Episodes may be numbered afresh in each group."""
    labels = {name: columns.labels(piece, name) for name in LABELS if name in columns.positions}
    if not labels:
        return np.zeros(len(piece), np.uint64)
    return pd.util.hash_pandas_object(pd.DataFrame(labels), index=False).to_numpy()


def steps_of(columns: Columns, piece: pd.DataFrame) -> Array:
    """Without a ``step`` column, the rows are in order as they come."""
    return columns.numbers(piece, "step") if columns.has_steps else np.zeros(len(piece))


def episode_by_episode(columns: Columns, remarks: set[str]) -> Iterator[pd.DataFrame]:
    """Stream the table if it is in order. Otherwise it has to be sorted, in memory."""
    if not columns.label_positions or _is_in_order(columns):
        yield from filled_pieces(columns)
        return
    used = sorted({position for positions in columns.positions.values() for position in positions})
    whole = pd.concat(piece[used] for piece in filled_pieces(columns))
    episodes, steps = pd.factorize(episode_keys(columns, whole))[0], steps_of(columns, whole)
    order = np.lexsort((steps, episodes))
    if columns.has_steps:
        order = order[_of_whole_episodes(columns, episodes[order], steps[order], whole.index[order], remarks)]
    for first in range(0, len(order), BATCH_ROWS):
        yield whole.iloc[order[first : first + BATCH_ROWS]]


def _is_in_order(columns: Columns) -> bool:
    """Whether each episode's rows are together, and any steps run on from its start."""
    keys, firsts, strides = [np.zeros(0, np.uint64)], [np.zeros(0)], {1.0}
    last: tuple[Array, Array] | None = None
    for piece in filled_pieces(columns):
        own, steps = episode_keys(columns, piece), steps_of(columns, piece)
        key_before, step_before = last or (~own[:1], steps[:1])
        begins = own != np.append(key_before, own[:-1])
        keys.append(own[begins])
        firsts.append(steps[begins])
        moves = np.diff(steps, prepend=step_before)[~begins]
        strides |= {moves.min(initial=1), moves.max(initial=1)}
        last = own[-1:], steps[-1:]
    if not pd.Index(np.concatenate(keys)).is_unique:
        return False
    begun = np.concatenate(firsts)
    if not (columns.has_steps and len(begun)):
        return True
    return (strides == {1} and not np.ptp(begun)) if _counts_from_the_start(begun) else min(strides) > 0


def _counts_from_the_start(firsts: Array) -> bool:
    """From the episodes' first steps. Otherwise the column is a clock across episodes, and only orders them."""
    return bool(firsts.min() in (0, 1) and np.count_nonzero(firsts == firsts.min()) > max(0.2 * len(firsts), 1))


def _of_whole_episodes(
    columns: Columns, episodes: Array, steps: Array, rows: "pd.Index[int]", remarks: set[str]
) -> Array:
    """Of the sorted rows, those whose episode's start is in the table. Raises at a repeat or a gap."""
    begins, moves = np.diff(episodes, prepend=-1) != 0, np.diff(steps, prepend=steps[0])
    for place in np.flatnonzero(~begins & (moves == 0))[:1]:
        columns.refuse(
            rows[place], f"its episode has step {steps[place]:g} twice; keep one, or give each episode its own id"
        )
    if not _counts_from_the_start(steps[begins]):
        return np.ones(len(steps), bool)
    for place in np.flatnonzero(~begins & (moves != 1))[:1]:
        columns.refuse(
            rows[place],
            f"its episode jumps from step {steps[place - 1]:g} to {steps[place]:g}; add the missing rows, "
            "or if none is missing, number each episode's steps one by one",
        )
    under_way = steps[begins] > steps.min()
    if under_way.any():
        remarks.add(f"{under_way.sum():,} episodes were under way when the log began, and are left out.")
    return np.asarray(~under_way[episodes])
