"""Turn a table's ordered rows into steps: where each episode ends, and what follows each row."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.core.metrics import SUCCESS_KEY
from sb3_obi.core.reset_rows import DROPPED, reset_rows
from sb3_obi.sources.logs.base import REAL
from sb3_obi.sources.logs.table_columns import ADVICE, FLAGS, METRIC, Columns

Rows = dict[str, Array]
"""By column. "final" marks the rows with no action, which only say how an episode ended."""

_FINAL = "A last row with no action is taken for the outcome of the step before it."
_ONLY_FINAL = "Episodes that have no action at all are left out."
_SPARSE = "Rewards before an episode's last step are blank, and are taken for 0."


def read_rows(columns: Columns, piece: pd.DataFrame) -> Rows:
    has = columns.positions
    rows = {"row": piece.index.to_numpy(), "key": columns.episode_keys(piece)}
    rows["action"] = columns.numbers(piece, "action", may_be_blank=not columns.is_bandit)
    rows["final"] = final = _blank(rows["action"])
    rows |= {name: columns.numbers(piece, name, final) for name in ("observation", ADVICE) if name in has}
    rows |= {name: np.nan_to_num(columns.numbers(piece, name, final)) if name in has else 0.0 * final for name in FLAGS}
    for name in has.keys() & {"reward", "next_observation", "action_prob", METRIC}:
        rows[name] = columns.numbers(piece, name, may_be_blank=True)
    if "step" in has and not has.keys() & {"episode", "next_observation"}:
        rows["step"] = columns.numbers(piece, "step")
    if "group" in has:
        rows["group"] = columns.hashed(piece, "group").view(np.int64)
    return rows


def _blank(values: Array) -> Array:
    return np.asarray(np.isnan(values).any(axis=tuple(range(1, values.ndim))))


def _ends(rows: Rows) -> Array:
    return np.asarray((rows["terminated"] == 1) | (rows["truncated"] == 1))


def _where(rows: Rows, wanted: Array) -> Rows:
    return rows if wanted.all() else {name: column[wanted] for name, column in rows.items()}


def without_reset_rows(pieces: Iterator[Rows], remarks: set[str]) -> Iterator[Rows]:
    head = [piece for piece in (next(pieces, None), next(pieces, None)) if piece]
    if not head:
        return
    rows, here = head[0], head[0]["observation"]
    there = rows.get("next_observation", np.concatenate([here[1:], here[-1:] * np.nan]))
    firsts = np.append(True, _ends(rows)[:-1] | (np.diff(rows["key"]) != 0))
    found = there.shape == here.shape and reset_rows(
        here, there, rows["reward"], rows["terminated"] == 1, _ends(rows), firsts, "next_observation" not in rows
    )
    if not np.any(found):
        yield from chain(head, pieces)
        return
    remarks.add(DROPPED)
    ended, key = False, rows["key"][0]
    for rows in chain(head, pieces):
        firsts = np.append(ended, _ends(rows)[:-1]) | (np.diff(rows["key"], prepend=key) != 0)
        ended, key = _ends(rows)[-1], rows["key"][-1]
        # In a long table, the end that a row follows may lie in any piece.
        kept = ~np.asarray(found if len(head) == 1 else firsts & (rows["reward"] == 0) & ~_ends(rows))
        yield from [_where(rows, kept)] if kept.any() else []


def linked(columns: Columns, pieces: Iterator[Rows], remarks: set[str]) -> Iterator[Rows]:
    """Each row is then a step, with its flags, its reward and its next observation."""
    early: dict[tuple[str, bool], int] = {}
    rows, led_on = next(pieces, None), False
    while rows is not None:
        following = next(pieces, None)
        # The last row of the table is followed by no row of its episode.
        after = following or {name: column[-1:] for name, column in rows.items()} | {"key": ~rows["key"][-1:]}
        below = {name: _shifted(column, after[name]) for name, column in rows.items() if name != "next_observation"}
        goes_on = (below["key"] == rows["key"]) & (not columns.is_bandit)
        final = rows["final"]
        for row in rows["row"][final & goes_on & ~_ends(rows)][:1]:
            columns.refuse(row, "action is blank, which only an episode's last row may be")
        if (final & ~np.append(led_on, goes_on[:-1])).any():
            remarks.add(_ONLY_FINAL)
        led_on, concluded = bool(goes_on[-1]), goes_on & below["final"] & ~final
        if concluded.any():
            remarks.add(_FINAL)
            _conclude(rows, below, concluded)
        _link(columns, rows, below, goes_on & ~concluded, concluded)
        rows = _where(rows, ~final)
        for name in rows.keys() & {"reward", METRIC}:
            _fill_blanks(columns, rows, name, early, remarks)
        yield from [rows] if len(rows["row"]) else []
        rows = following


def _shifted(column: Array, after: Array) -> Array:
    """A piece whose cells are all blank does not show their shape."""
    return np.concatenate([column[1:], after[:1] if after.shape[1:] == column.shape[1:] else column[-1:] * np.nan])


def _conclude(rows: Rows, below: Rows, concluded: Array) -> None:
    """A final row's flags and reward go to the step before it."""
    for name in FLAGS:
        rows[name] = np.maximum(rows[name], below[name] * concluded)
    for name in rows.keys() & {"reward", METRIC}:
        rows[name] = np.where(concluded & ~np.isnan(below[name]), np.nan_to_num(rows[name]) + below[name], rows[name])


def _link(columns: Columns, rows: Rows, below: Rows, goes_on: Array, concluded: Array) -> None:
    """Mark where episodes end, and find each row's next observation where the table does not give it."""
    here, n, ends = rows["observation"], len(goes_on), _ends(rows)
    there = rows.get("next_observation", np.full_like(here, np.nan))
    if np.isnan(there).all():
        there = np.full_like(here, np.nan)
    if there.shape != here.shape:
        columns.refuse(rows["row"][0], "next_observation must have as many components as observation")
    blank, same_as_below = _blank(there), (there == below["observation"]).reshape(n, -1).all(axis=1)
    if "episode" in columns.positions:
        # An id may be used again after its episode has ended, but only where the observations show a fresh start.
        for row in rows["row"][goes_on & ends & (blank | same_as_below)][:1]:
            columns.refuse(
                row, "the episode ends here, yet has later rows; put its rows in time order, and flag only the last"
            )
    elif "next_observation" in rows:
        for row in rows["row"][blank & ~ends & ~concluded & ~rows["final"]][:1]:
            columns.refuse(row, "next_observation is blank, and there is no episode column")
    elif "step" in rows:
        for row in rows["row"][goes_on & ~ends & (below["step"] <= rows["step"])][:1]:
            columns.refuse(row, "no episode ends here, yet the next row's step is no later; name an 'episode' column")
    last_rows_end = "terminated" not in columns.positions and (columns.is_bandit or columns.layout.ends == REAL)
    flag = "terminated" if last_rows_end else "truncated"
    rows[flag] = np.where(~goes_on & ~ends, 1, rows[flag])
    if columns.has_one_flag:
        # Such logs often come from envs that reset themselves, and so hold the next episode's first observation.
        blank |= ends & same_as_below & ~concluded
    # What followed an episode's last row is unknown, though its reward still counts.
    last = ends | ~goes_on
    rows["next_unknown"] = blank & last & ~(concluded & ~_blank(below["observation"]))
    if ADVICE in rows:
        rows["next_unknown"] |= last
        rows["next_advice"] = below[ADVICE].copy()
        rows["next_advice"][last] = rows[ADVICE][last]
    rows["next_observation"] = there.copy()
    rows["next_observation"][blank] = below["observation"][blank]
    rows["next_observation"][rows["next_unknown"]] = here[rows["next_unknown"]]


def _fill_blanks(
    columns: Columns, rows: Rows, name: str, early: dict[tuple[str, bool], int], remarks: set[str]
) -> None:
    """Where only last steps pay, the rest are often left blank. Any other blank may be a value that was lost.

    :param early: The first row so far, of those before a last step, that is blank and that is not
    """
    blank, last = np.isnan(rows[name]), _ends(rows)
    for row in rows["row"][blank & (rows["terminated"] == 1)][:1]:
        columns.refuse(row, f"{name} is blank or NaN where its episode ends; fill it in, or mark the episode as cut")
    for is_blank in (True, False):
        for row in rows["row"][(blank == is_blank) & (~last | (blank & is_blank))][:1]:
            early.setdefault((name, is_blank), row)
    if (name, True) in early and (name, False) in early and not (name == METRIC and columns.key == SUCCESS_KEY):
        columns.refuse(
            early[name, True],
            f"{name} is blank or NaN, unlike that of row {early[name, False]}; if it means 0, write 0",
        )
    if blank.any():
        remarks.update([_SPARSE] * (name == "reward"))
        rows[name] = np.where(blank, 0, rows[name])
