"""Put a table's rows in order: episode by episode, and in time order within each."""

import math
import tempfile
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs import table_cells
from sb3_obi.sources.logs.base import BATCH_BYTES, BATCH_ROWS
from sb3_obi.sources.logs.table_columns import LABELS, Columns
from sb3_obi.sources.logs.table_rows import Rows, read_rows

_SHARE_FROM_THE_START = 0.2
"""If more of the episodes begin at step 0 or 1, the steps are a count. On a shared clock few would begin together."""
_SHARE_GOING_BACK = 0.25
"""If dates go back more often, the rows are out of order. Shuffled dates go back half the time, and slips seldom."""
_FEWEST_ROWS = 2**18
"""A part has at least about this many rows, however wide, so that the first holds enough episodes to speak for all."""
_BYTE_VALUES = 256


def ordered_rows(columns: Columns, remarks: set[str]) -> Iterator[Rows]:
    """Yields the table's rows in order, without the episodes that were under way when the log began.

    A table that is in order already is streamed as it is. Any other is sorted, and its steps are checked.

    :param remarks: The caveats for the user, to which this adds
    """
    if "episode" in columns.names and not columns.has_steps:
        _check_unused_dates(columns)
    if columns.is_bandit or not columns.names.keys() & LABELS or _is_in_order(columns):
        yield from (read_rows(columns, piece) for piece in columns.pieces())
        return
    first_step, remark = None, None
    for number, part in enumerate(_sorted_parts(columns)):
        if columns.has_steps:
            begins = np.append(True, np.diff(part["key"]) != 0)
            firsts = part["time"][begins]
            # The parts hold episodes at random, so the first part speaks for them all.
            if number == 0 and _are_counts(firsts):
                first_step = firsts.min()
            _check_steps(columns, part, begins, are_counts=first_step is not None)
            if first_step is not None and (late := firsts > first_step).any():
                remark = remark or _late_remark(columns, late.mean())
                remarks.add(remark)
                part = part[~late[begins.cumsum() - 1]]
        for first in range(0, len(part), BATCH_ROWS):
            yield {name: part[name][first : first + BATCH_ROWS].copy() for name in part.dtype.names or ()}


def _is_in_order(columns: Columns) -> bool:
    """Returns whether the table needs no sorting, and has no repeat, gap or late start among its steps.

    This reads the table an extra time, but a million ordered rows of Parquet then take 0.5 s to evaluate, not 0.8 s.
    """
    keys, firsts = [], []
    strides = {1.0}
    last_key, last_step = 0, 0.0
    for piece in columns.pieces():
        own, steps = columns.keys(piece), columns.steps(piece)
        begins = np.diff(own, prepend=last_key) != 0
        keys.append(own[begins])
        firsts.append(steps[begins])
        moves = np.diff(steps, prepend=last_step)[~begins]
        strides |= {moves.min(initial=1), moves.max(initial=1)}
        last_key, last_step = own[-1], steps[-1]
        # Looking whenever the number of pieces has doubled ends the search early, and at most doubles its cost.
        if len(keys).bit_count() == 1 and not _are_distinct(keys):
            return False
    if not keys or not columns.has_steps:
        return not keys or _are_distinct(keys)
    starts = np.concatenate(firsts)
    are_regular = (strides == {1} and not np.ptp(starts)) if _are_counts(starts) else min(strides) > 0
    return are_regular and _are_distinct(keys)


def _are_distinct(keys: list[Array]) -> bool:
    return bool(np.diff(np.sort(np.concatenate(keys))).all())


def _are_counts(firsts: Array) -> bool:
    """Returns whether steps are counted from each episode's start, given their first values. Else they are a clock."""
    n_earliest = np.count_nonzero(firsts == firsts.min())
    return bool(firsts.min() in (0, 1) and n_earliest > max(_SHARE_FROM_THE_START * len(firsts), 1))


def _sorted_parts(columns: Columns) -> Iterator[Array]:
    """Yields the rows as sorted record arrays, each of whole episodes and small enough for the memory.

    Each piece is written to a nameless temporary file, grouped by one byte of its episodes' keys. A part is then read
    back as a range of that byte from every piece. Within a part, episodes come in the order of their first rows.

    This is written by hand because it saves over a tenth of the job. Evaluating ten million shuffled rows takes 10 s of
    one core, of which such a sort takes 3 to 5 s. DuckDB 2.0, in bounded memory, took 14 s to sort as many rows from
    frames, and 8 s from Arrow batches.
    """
    with tempfile.SpooledTemporaryFile(BATCH_BYTES) as file:
        offsets = []
        n_rows = 0
        for piece in columns.pieces():
            rows = read_rows(columns, piece) | {"time": columns.steps(piece), "place": n_rows + np.arange(len(piece))}
            n_rows += len(piece)
            buckets = rows["key"].astype(np.uint8)
            order = np.argsort(buckets, kind="stable")
            dtype = np.dtype([(name, column.dtype, column.shape[1:]) for name, column in rows.items()], align=True)
            offsets.append(file.tell() + dtype.itemsize * np.searchsorted(buckets[order], range(_BYTE_VALUES + 1)))
            file.write(np.rec.fromarrays(list(rows.values()), dtype).take(order).data)

        def read(start: int, stop: int) -> bytes:
            file.seek(start)
            return file.read(stop - start)

        n_parts = math.ceil(min(file.tell() / BATCH_BYTES, n_rows / _FEWEST_ROWS))
        for low, high in pairwise(np.linspace(0, _BYTE_VALUES, n_parts + 1, dtype=int)):
            part = np.frombuffer(b"".join(read(own[low], own[high]) for own in offsets), dtype)
            if len(part):
                as_read = np.argsort(part["place"])
                episodes = pd.factorize(part["key"][as_read])[0]
                yield part.take(as_read[np.lexsort((part["time"][as_read], episodes))])


def _check_steps(columns: Columns, part: Array, begins: Array, are_counts: bool) -> None:
    """Raises if an episode of a sorted part has a step twice or, where the steps are counts, skips one."""
    steps, rows = part["time"], part["row"]
    moves = np.diff(steps, prepend=steps[0])
    for place in np.flatnonzero(~begins & (moves == 0)):
        step = f"step {steps[place]:g}" if are_counts else f"the time of row {rows[place - 1]}"
        columns.refuse(rows[place:], f"its episode has {step} twice; keep one, or give each episode its own id")
    for place in np.flatnonzero(~begins & (moves != 1) & are_counts):
        columns.refuse(
            rows[place:],
            f"its episode jumps from step {steps[place - 1]:g} to {steps[place]:g}; add the missing rows, "
            "or if none is missing, number each episode's steps one by one",
        )


def _late_remark(columns: Columns, share: float) -> str:
    """Returns the caveat that this share of the episodes begin late and are left out. Raises if most of them do."""
    if share > 0.5:
        raise ValueError(
            f"{columns.table.name}: {share:.0%} of the episodes begin at a later step than the rest. If step is a "
            "clock, count it from each episode's start. If they were under way when the log began, leave them out"
        )
    return f"{100 * share:.2g}% of the episodes begin late, as if under way when the log began, and are left out."


def _check_unused_dates(columns: Columns) -> None:
    """Raises if a column of dates that has no role shows that the rows are not in time order."""
    for name, cells in columns.unused.items():
        if table_cells.holds_dates(cells):
            moves = table_cells.seconds(cells).groupby([columns.head[own] for own in columns.names["episode"]]).diff()
            if (moves < 0).sum() > _SHARE_GOING_BACK * moves.count():
                raise ValueError(
                    f"{columns.table.name}: {name} goes back within episodes; to order the rows by it, map it to "
                    "'step'. If they are in time order as they are, drop it"
                )
