"""Turn a table's ordered rows into steps, by finding where each episode ends and which observation follows each row."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.core.metrics import SUCCESS_KEY
from sb3_obi.core.stream.reset_rows import DROPPED, reset_rows
from sb3_obi.sources.logs.base import REAL
from sb3_obi.sources.logs.table_columns import ADVICE, FLAGS, METRIC, Columns, is_blank

Rows = dict[str, Array]
"""Some rows of a table, as an array for each role. There are three more arrays: "row" holds the row numbers, "key"
identifies the episodes, and "outcome" marks the rows with no action, which only say how their episode ended."""

_OUTCOME = "A last row with no action is taken for the outcome of the step before it."
_ONLY_OUTCOME = "Episodes that have no action at all are left out."
_SPARSE = "Rewards before an episode's last step are blank, and are taken for 0."


def read_rows(columns: Columns, piece: pd.DataFrame) -> Rows:
    """Reads a piece of a table as numbers. Each row is read on its own, so the piece may be in any order."""
    roles = columns.names.keys()
    rows = {"row": piece.index.to_numpy(), "key": columns.keys(piece)}
    rows["action"] = columns.numbers(piece, "action", may_be_blank=not columns.is_bandit)
    rows["outcome"] = is_blank(rows["action"])
    for role in ("observation", ADVICE, *FLAGS):
        if role in roles:
            rows[role] = columns.numbers(piece, role, may_be_blank=rows["outcome"])
    for role in FLAGS:
        rows[role] = np.nan_to_num(rows.get(role, np.zeros(len(piece))))
    for role in sorted(roles & {"reward", "next_observation", "action_prob", METRIC}):
        rows[role] = columns.numbers(piece, role, may_be_blank=True)
    if "step" in roles and not roles & {"episode", "next_observation"}:
        rows["step"] = columns.numbers(piece, "step")
    if "group" in roles:
        rows["group"] = columns.keys(piece, ["group"])
    return rows


def select(rows: Rows, wanted: Array | slice) -> Rows:
    return {role: column[wanted] for role, column in rows.items()}


def _ends(rows: Rows) -> Array:
    """Returns whether each row is flagged as terminated or truncated."""
    return np.asarray((rows["terminated"] == 1) | (rows["truncated"] == 1))


def without_reset_rows(pieces: Iterator[Rows], remarks: set[str]) -> Iterator[Rows]:
    """Yields the pieces without the dummy steps that only reset a vector env, if the first piece shows any."""
    head = list(islice(pieces, 2))
    if not head:
        return
    rows = head[0]
    here = rows["observation"]
    there = rows.get("next_observation", np.concatenate([here[1:], here[-1:] * np.nan]))
    firsts = np.append(True, _begin_episodes(rows))
    is_derived = "next_observation" not in rows
    found = reset_rows(here, there, rows["reward"], rows["terminated"] == 1, _ends(rows), firsts, is_derived)
    if not found.any():
        yield from chain(head, pieces)
        return
    remarks.add(DROPPED)
    begins = False
    for rows, following in pairwise(chain(head, pieces, head[:1])):
        # In a long table the end that a reset row follows may lie in any piece, so it is known by its own cells.
        if len(head) > 1:
            found = np.append(begins, _begin_episodes(rows)) & (rows["reward"] == 0) & ~_ends(rows)
        begins = _ends(rows)[-1] or following["key"][0] != rows["key"][-1]
        if not found.all():
            yield select(rows, ~found)


def _begin_episodes(rows: Rows) -> Array:
    """Returns whether each row but the first seems to begin an episode."""
    return np.asarray(_ends(rows)[:-1] | (np.diff(rows["key"]) != 0))


def as_steps(columns: Columns, pieces: Iterator[Rows], remarks: set[str]) -> Iterator[Rows]:
    """Yields the pieces with every row made a step, which has its flags, its reward and its next observation."""
    examples: dict[str, tuple[list[int], list[int]]] = {"reward": ([], []), METRIC: ([], [])}
    was_going_on = False
    for rows, following in pairwise(chain(pieces, [{}])):
        # The table's last row is given a successor from another episode.
        after = following or select(rows, slice(-1, None)) | {"key": ~rows["key"][-1:]}
        below = {role: np.concatenate([column[1:], after[role][:1]]) for role, column in rows.items()}
        goes_on = (below["key"] == rows["key"]) & (not columns.is_bandit)
        outcome = rows["outcome"]
        columns.refuse(
            rows["row"][outcome & goes_on & ~_ends(rows)], "action is blank, which only an episode's last row may be"
        )
        if (outcome & ~np.append(was_going_on, goes_on[:-1])).any():
            remarks.add(_ONLY_OUTCOME)
        was_going_on = goes_on[-1]
        has_outcome = goes_on & below["outcome"] & ~outcome
        if has_outcome.any():
            remarks.add(_OUTCOME)
            _add_outcomes(rows, below, has_outcome)
        _link(columns, rows, below, goes_on & ~has_outcome, has_outcome)
        if outcome.any():
            rows = select(rows, ~outcome)
        for role in rows.keys() & examples:
            _fill_blanks(columns, rows, role, *examples[role], remarks)
        if len(rows["row"]):
            yield rows


def _add_outcomes(rows: Rows, below: Rows, has_outcome: Array) -> None:
    """Gives the flags and the reward of each outcome row to the step before it."""
    for role in FLAGS:
        rows[role] = np.maximum(rows[role], below[role] * has_outcome)
    for role in rows.keys() & {"reward", METRIC}:
        rows[role] = np.where(has_outcome & ~np.isnan(below[role]), np.nan_to_num(rows[role]) + below[role], rows[role])


def _link(columns: Columns, rows: Rows, below: Rows, goes_on: Array, has_outcome: Array) -> None:
    """Flags each episode's last row, and fills in the next observations that the table does not give.

    :param below: The row after each row
    :param goes_on: Whether the row below is a step with the same episode id
    :param has_outcome: Whether the row below is the outcome of this one
    """
    here = rows["observation"]
    there = rows.get("next_observation", np.full_like(here, np.nan))
    flagged, blank = _ends(rows), is_blank(there)
    same_as_below = (there == below["observation"]).reshape(len(here), -1).all(axis=1)
    if "episode" in columns.names:
        # An id may be used again after its episode has ended, but only where the observations show a fresh start.
        columns.refuse(
            rows["row"][goes_on & flagged & (blank | same_as_below)],
            "the episode ends here, yet has later rows; put its rows in time order, and flag only the last",
        )
    elif "next_observation" in rows:
        columns.refuse(
            rows["row"][blank & ~flagged & ~has_outcome & ~rows["outcome"]],
            "next_observation is blank, and there is no episode column",
        )
    elif "step" in rows:
        columns.refuse(
            rows["row"][goes_on & ~flagged & (below["step"] <= rows["step"])],
            "no episode ends here, yet the next row's step is no later; name an 'episode' column",
        )
    last_rows_end = "terminated" not in columns.names and (columns.is_bandit or columns.layout.ends == REAL)
    flag = "terminated" if last_rows_end else "truncated"
    rows[flag] = np.where(~goes_on & ~flagged, 1, rows[flag])
    if columns.has_one_flag:
        # Such logs often come from envs that reset themselves, and so hold the next episode's first observation.
        blank |= flagged & same_as_below & ~has_outcome
    # What followed an episode's last row is unknown, though its reward still counts.
    last = flagged | ~goes_on
    unknown = blank & last & ~(has_outcome & ~is_blank(below["observation"]))
    if ADVICE in rows:
        unknown |= last
        rows["next_advice"] = _choose(last, rows[ADVICE], below[ADVICE])
    rows["next_observation"] = _choose(unknown, here, _choose(blank, below["observation"], there))
    rows["next_unknown"] = unknown


def _choose(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Returns whole rows from one array or the other, as ``np.where`` does for single entries."""
    return np.where(condition, if_true.T, if_false.T).T


def _fill_blanks(
    columns: Columns, rows: Rows, role: str, blanks: list[int], filled: list[int], remarks: set[str]
) -> None:
    """Sets blank rewards, or blanks of the metric, to 0. Raises if they may be values that were lost.

    Where only an episode's last step pays, the other steps are often left blank. So blanks are accepted only if every
    step before a last one is blank.

    :param blanks: Rows of the table so far that are blank. The first of this piece is added
    :param filled: Rows so far that are not blank, and not the last of their episode. The first of this piece is added
    """
    blank = np.isnan(rows[role])
    columns.refuse(
        rows["row"][blank & (rows["terminated"] == 1)],
        f"{role} is blank or NaN where its episode ends; fill it in, or mark the episode as cut",
    )
    blanks.extend(rows["row"][blank][:1])
    filled.extend(rows["row"][~blank & ~_ends(rows)][:1])
    if filled and not (role == METRIC and columns.metric_key == SUCCESS_KEY):
        columns.refuse(blanks, f"{role} is blank or NaN, unlike that of row {filled[0]}; if it means 0, write 0")
    if blank.any() and role == "reward":
        remarks.add(_SPARSE)
    rows[role] = np.where(blank, 0, rows[role])
