"""Read a table, with one row for each step, as a log."""

import bisect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sb3_obi.common.arrays import Array, distributions
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.core.stream.transitions import Transitions, log_of_probabilities
from sb3_obi.sources.logs.base import BANDIT, REAL, ROW, Layout, Log
from sb3_obi.sources.logs.table_columns import ADVICE, METRIC, Columns, plain
from sb3_obi.sources.logs.table_files import TableSource
from sb3_obi.sources.logs.table_order import ordered_rows
from sb3_obi.sources.logs.table_rows import Rows, as_steps, select, without_reset_rows

_BANDIT = "Each row is taken for a whole episode."
_ROUNDING = 0.005
"""The most that a probability is off by when it is written with two decimals."""


def table_log(source: TableSource, layout: Layout, is_part: bool = False) -> Log:
    """Opens a table as a log.

    :param is_part: Whether the table is one of several in a log, and so may be empty
    """
    columns = Columns(source, layout)
    return Log(
        partial(_batches, columns, is_part), n_rows=columns.table.n_rows, time_limit=1 if columns.is_bandit else None
    )


def _batches(columns: Columns, is_part: bool, observation_space: Space, action_space: Space) -> Iterator[Transitions]:
    """Yields the table's steps as checked transitions."""
    remarks = {_BANDIT} if columns.is_bandit and columns.layout.ends != BANDIT else set()
    build = partial(_transitions, columns, remarks, observation_space, action_space)
    rows = None
    for rows in as_steps(columns, without_reset_rows(ordered_rows(columns, remarks), remarks), remarks):
        try:
            transitions = build(rows)
        except ValueError:
            columns.refuse(*_first_fault(build, rows))
            raise
        yield transitions
    if rows is None and not is_part:
        raise ValueError(f"{columns.table.name} has no rows")


def _first_fault(build: Callable[[Rows], Transitions], rows: Rows) -> tuple[Array, str]:
    """Finds by bisection the first row that ``build`` refuses. Returns the row numbers from there on, and the error."""

    def error_in(start: int, last: int) -> str:
        try:
            build(select(rows, slice(start, last + 1)))
        except ValueError as error:
            return str(error).replace(" at index 0", "").replace("row 0 sums", "they sum")
        return ""

    first = bisect.bisect(range(len(rows["row"])), False, key=lambda last: bool(error_in(0, last)))
    return rows["row"][first:], error_in(first, first)


def _transitions(
    columns: Columns, remarks: set[str], observation_space: Any, action_space: Space, rows: Rows
) -> Transitions:
    """Returns steps as transitions. Raises ValueError if they do not fit the spaces."""

    def observations(prefix: str) -> Batch:
        states = rows[f"{prefix}observation"]
        if ADVICE not in rows:
            return _shaped(states, observation_space)
        return _shaped(states, observation_space[0]), _checked_advice(columns, rows[prefix + ADVICE], action_space)

    transitions = Transitions(
        observations=observations(""),
        actions=_shaped(rows["action"], action_space),
        rewards=rows["reward"],
        next_observations=observations("next_"),
        terminated=rows["terminated"],
        truncated=rows["truncated"],
        behavior_log_probs=log_of_probabilities(rows["action_prob"], action_space) if "action_prob" in rows else None,
        next_unknown=rows["next_unknown"],
        one_flag=columns.has_one_flag,
        groups=rows.get("group"),
        infos={ROW: rows["row"]} | ({str(columns.metric_key): rows[METRIC]} if METRIC in rows else {}),
        from_a_file=columns.layout.ends != REAL,
        remarks=tuple(remarks),
    )
    transitions.checked(observation_space, action_space)
    return transitions


def _shaped(values: Array, space: Space) -> Array:
    """Returns the rows in the space's shape if they have its size, and otherwise as they are."""
    fits = space.shape is not None and values[0].size == math.prod(space.shape)
    return values.reshape(len(values), *space.shape or ()) if fits else values


def _checked_advice(columns: Columns, advice: Array, action_space: Any) -> Array:
    """Returns the advised actions, or the advised probabilities in the order of the actions.

    Where the actions are words, each column of probabilities is matched to the action that its name ends with.
    """
    if advice.ndim == 1:
        if (advice % 1).any():
            raise ValueError("the advice must be an action; for probabilities, give Column a list, one for each action")
        return advice
    if words := columns.layout.vocabulary.actions:
        names = [f"_{plain(name)}" for name in columns.names[ADVICE]]
        order = [[i for i, name in enumerate(names) if name.endswith(f"_{plain(word)}")] for word in words.words]
        if sorted(order) == [[i] for i in range(len(names))]:
            advice = advice[:, np.ravel(order)]
        elif not words.are_ordered:
            raise ValueError(f"the advice needs a column for each action, whose name ends with it: {words.words}")
    n_columns = advice.shape[1]
    if n_columns != action_space.n:
        raise ValueError(
            f"the advice has {n_columns} columns, and needs one for each action from 0 to {action_space.n - 1}"
        )
    totals = advice.sum(axis=1, keepdims=True)
    are_rounded = abs(totals - 1) < _ROUNDING * n_columns
    return distributions("the advice's probabilities", advice / np.where(are_rounded, totals, 1))
