"""A table as a log: one row for each step."""

import bisect
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.metrics import SUCCESS_KEY
from sb3_obi.core.transitions import Transitions, log_of_probabilities
from sb3_obi.sources.logs.base import Log
from sb3_obi.sources.logs.reset_rows import without_reset_rows
from sb3_obi.sources.logs.table_columns import METRIC, ColumnNames, Columns
from sb3_obi.sources.logs.table_files import TableSource, open_table
from sb3_obi.sources.logs.table_order import episode_by_episode, episode_keys

Rows = dict[str, Array]


def table_log(source: TableSource, renamed: ColumnNames | None, is_part: bool = False) -> Log:
    """:param is_part: Of a log in several tables. It may be empty, and its groups keep their own names"""
    columns, remarks = Columns(open_table(source), renamed or {}), set[str]()
    return Log(partial(_batches, columns, is_part, remarks), n_rows=columns.table.n_rows, remarks=remarks)


def read_rows(columns: Columns, piece: pd.DataFrame, groups: dict[str, int] | None) -> Rows:
    """:param groups: The numbers given so far; None to keep their names"""
    rows = {"row": piece.index.to_numpy(), "key": episode_keys(columns, piece)}
    for name in ("observation", "action", "reward", "terminated", "truncated"):
        rows[name] = columns.numbers(piece, name) if name in columns.positions else np.zeros(len(piece))
    if "next_observation" in columns.positions:
        rows["next_observation"] = columns.numbers(piece, "next_observation", may_be_blank=True)
    if "action_prob" in columns.positions:
        rows["action_prob"] = columns.numbers(piece, "action_prob", may_be_blank=True)
    if METRIC in columns.positions:
        # Success is often given only on an episode's last row.
        unended = (rows["terminated"] == 0) & (columns.key == SUCCESS_KEY)
        rows[METRIC] = np.nan_to_num(columns.numbers(piece, METRIC, unended), posinf=np.inf, neginf=-np.inf)
    if "group" in columns.positions:
        # Numbered as they appear, so that how they are spelled cannot affect the bootstrap.
        codes, distinct = pd.factorize(columns.labels(piece, "group"))
        named = [label if groups is None else groups.setdefault(label, len(groups)) for label in distinct]
        rows["group"] = np.array(named)[codes]
    return rows


def _batches(
    columns: Columns, is_part: bool, remarks: set[str], observation_space: Space, action_space: Space
) -> Iterator[Transitions]:
    groups: dict[str, int] | None = None if is_part else {}
    ordered = without_reset_rows(columns, episode_by_episode(columns, remarks), remarks)
    pieces = (read_rows(columns, piece, groups) for piece in ordered)
    rows = next(pieces, None)
    if rows is None and not is_part:
        raise ValueError(f"{columns.table.name} has no rows")
    while rows is not None:
        following = next(pieces, None)
        # The last row of the table is followed by no row of its episode.
        after = following or {"key": ~rows["key"][-1:], "observation": rows["observation"][-1:]}
        _link(columns, rows, after)
        yield _checked(columns, rows, observation_space, action_space)
        rows = following


def _link(columns: Columns, rows: Rows, after: Rows) -> None:
    """Mark where episodes end, and find each row's next observation where the table does not give it."""
    here, n = rows["observation"], len(rows["row"])
    goes_on = np.append(rows["key"][1:], after["key"][:1]) == rows["key"]
    below = np.concatenate([here[1:], after["observation"][:1]])
    ends = (rows["terminated"] == 1) | (rows["truncated"] == 1)
    there = rows.get("next_observation", np.full_like(here, np.nan))
    if np.isnan(there).all():
        there = np.full_like(here, np.nan)
    if there.shape != here.shape:
        columns.refuse(rows["row"][0], "next_observation must have as many components as observation")
    blank = np.isnan(there).reshape(n, -1).any(axis=1)
    same_as_below = (there == below).reshape(n, -1).all(axis=1)
    if "episode" in columns.positions:
        # An id may be used again after its episode has ended, but only where the observations show a fresh start.
        misplaced = goes_on & ends & (blank | same_as_below)
        if misplaced.any():
            columns.refuse(
                rows["row"][misplaced][0],
                "the episode ends here, yet has later rows; put its rows in time order, and flag only the last",
            )
    elif (blank & ~ends).any():
        columns.refuse(rows["row"][blank & ~ends][0], "next_observation is blank, and there is no episode column")
    rows["truncated"] = np.where(~goes_on & (rows["truncated"] == 0), 1, rows["truncated"])
    if columns.has_one_flag:
        # Such logs often come from envs that reset themselves, and so hold the next episode's first observation.
        blank |= ends & same_as_below
    # What followed an episode's last row is unknown, though its reward still counts.
    rows["next_unknown"] = blank & (ends | ~goes_on)
    rows["next_observation"] = there.copy()
    rows["next_observation"][blank] = below[blank]
    rows["next_observation"][rows["next_unknown"]] = here[rows["next_unknown"]]


def _checked(columns: Columns, rows: Rows, observation_space: Space, action_space: Space) -> Transitions:
    def shaped(values: Array, space: Space) -> Array:
        fits = space.shape is not None and values[0].size == math.prod(space.shape)
        return values.reshape(len(values), *space.shape or ()) if fits else values

    def build(part: slice) -> Transitions:
        here, there = (shaped(rows[name][part], observation_space) for name in ("observation", "next_observation"))
        probabilities = rows["action_prob"][part] if "action_prob" in rows else None
        transitions = Transitions(
            observations=here,
            actions=shaped(rows["action"][part], action_space),
            rewards=rows["reward"][part],
            next_observations=there,
            terminated=rows["terminated"][part],
            truncated=rows["truncated"][part],
            behavior_log_probs=None if probabilities is None else log_of_probabilities(probabilities, action_space),
            next_unknown=rows["next_unknown"][part],
            one_flag=columns.has_one_flag,
            groups=rows["group"][part] if "group" in rows else None,
            infos={columns.key: rows[METRIC][part]} if METRIC in rows else None,
        )
        transitions.checked(observation_space, action_space)
        return transitions

    def problem(part: slice) -> str | None:
        try:
            build(part)
        except ValueError as error:
            return str(error).replace(" at index 0", "")
        return None

    try:
        return build(slice(None))
    except ValueError:
        first = bisect.bisect(range(len(rows["row"])), False, key=lambda i: problem(slice(i + 1)) is not None)
        columns.refuse(rows["row"][first], str(problem(slice(first, first + 1))))
