"""A table as a log: one row for each step."""

import bisect
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from gymnasium.spaces import Tuple

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, distributions
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.core.transitions import Transitions, log_of_probabilities
from sb3_obi.sources.logs.base import BANDIT, REAL, ROW, Layout, Log
from sb3_obi.sources.logs.table_columns import ADVICE, METRIC, Columns, plain
from sb3_obi.sources.logs.table_files import TableSource, open_table
from sb3_obi.sources.logs.table_order import episode_by_episode
from sb3_obi.sources.logs.table_rows import Rows, linked, read_rows, without_reset_rows

_BANDIT = "Each row is taken for a whole episode."
_ROUNDING = 0.005
"""What a probability that was written with two decimals may be off by."""


def table_log(source: TableSource, layout: Layout, is_part: bool = False) -> Log:
    """:param is_part: Of a log in several tables. It may be empty, and its groups keep their own names"""
    columns = Columns(open_table(source), layout)
    return Log(
        partial(_batches, columns, is_part), n_rows=columns.table.n_rows, time_limit=1 if columns.is_bandit else None
    )


def _batches(columns: Columns, is_part: bool, observation_space: Space, action_space: Space) -> Iterator[Transitions]:
    remarks = {_BANDIT} if columns.is_bandit and columns.layout.ends != BANDIT else set()
    groups: dict[int, int] = {}
    pieces = (read_rows(columns, piece) for piece in episode_by_episode(columns, remarks))
    rows = None
    for rows in linked(columns, without_reset_rows(pieces, remarks), remarks):
        if "group" in rows and not is_part:
            # Numbered as they appear, so that how they are spelled cannot affect the bootstrap.
            codes, distinct = pd.factorize(rows["group"])
            rows["group"] = np.array([groups.setdefault(label, len(groups)) for label in distinct.tolist()])[codes]
        yield _checked(columns, rows, tuple(remarks), observation_space, action_space)
    if rows is None and not is_part:
        raise ValueError(f"{columns.table.name} has no rows")


def _probabilities(columns: Columns, advice: Array, n_actions: int) -> Array:
    """In the order of the actions. Where those are words, each column's name must end with its own."""
    words, names = columns.layout.vocabulary.actions, [plain(columns.table.header[p]) for p in columns.advice[0]]
    if words:
        order = [[i for i, name in enumerate(names) if f"_{name}".endswith(f"_{plain(word)}")] for word in words.words]
        if sorted(order) == [[i] for i in range(len(names))]:
            advice = advice[:, np.ravel(order)]
        elif not words.are_ordered:
            raise ValueError(f"the advice needs a column for each action, whose name ends with it: {words.words}")
    if advice.shape[1] != n_actions:
        raise ValueError(
            f"the advice has {advice.shape[1]} columns, and needs one for each action from 0 to {n_actions - 1}"
        )
    totals = advice.sum(axis=1, keepdims=True)
    return distributions(
        "the advice's probabilities", advice / np.where(abs(totals - 1) < _ROUNDING * advice.shape[1], totals, 1)
    )


def _checked(
    columns: Columns, rows: Rows, remarks: tuple[str, ...], observation_space: Space, action_space: Space
) -> Transitions:
    def shaped(values: Array, space: Space) -> Array:
        fits = space.shape is not None and values[0].size == math.prod(space.shape)
        return values.reshape(len(values), *space.shape or ()) if fits else values

    def observed(prefix: str, part: slice) -> Batch:
        observations = rows[f"{prefix}observation"][part]
        if ADVICE not in rows:
            return shaped(observations, observation_space)
        assert isinstance(observation_space, Tuple)
        advice = rows[prefix + ADVICE][part]
        if advice.ndim == 1 and (advice % 1).any():
            raise ValueError("the advice must be an action; for probabilities, give Column a list, one for each action")
        return shaped(observations, observation_space[0]), advice if advice.ndim == 1 else _probabilities(
            columns, advice, int(spaces.size(action_space))
        )

    def build(part: slice) -> Transitions:
        probabilities = rows["action_prob"][part] if "action_prob" in rows else None
        transitions = Transitions(
            observations=observed("", part),
            actions=shaped(rows["action"][part], action_space),
            rewards=rows["reward"][part],
            next_observations=observed("next_", part),
            terminated=rows["terminated"][part],
            truncated=rows["truncated"][part],
            behavior_log_probs=None if probabilities is None else log_of_probabilities(probabilities, action_space),
            next_unknown=rows["next_unknown"][part],
            one_flag=columns.has_one_flag,
            groups=rows["group"][part] if "group" in rows else None,
            infos={ROW: rows["row"][part]} | ({str(columns.key): rows[METRIC][part]} if METRIC in rows else {}),
            from_a_file=columns.layout.ends != REAL,
            remarks=remarks,
        )
        transitions.checked(observation_space, action_space)
        return transitions

    def problem(part: slice) -> str | None:
        try:
            build(part)
        except ValueError as error:
            return str(error).replace(" at index 0", "").replace("row 0 sums", "they sum")
        return None

    try:
        return build(slice(None))
    except ValueError:
        first = bisect.bisect(range(len(rows["row"])), False, key=lambda i: problem(slice(i + 1)) is not None)
        columns.refuse(rows["row"][first], str(problem(slice(first, first + 1))))
