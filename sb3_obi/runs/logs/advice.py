"""Evaluate a ``Column`` target, which follows the advice that a table records at each step."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple

from sb3_obi.common import spaces
from sb3_obi.common.spaces import Space
from sb3_obi.core.metrics import name_of
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.target import can_count
from sb3_obi.inference.testing import SIGNIFICANT
from sb3_obi.policies.advice import Advised, Column
from sb3_obi.policies.base import Policy
from sb3_obi.policies.tabular import TabularPolicy
from sb3_obi.runs.logs.feed import LogFeed

_MOST_CELLS = 2**24
"""The most entries in a table of advice by state and action, which keeps it within 128 MiB."""
_EXCESS = 0.05
"""The mean importance ratio may exceed 1 by this much, so that a long log is not refused for rounded probabilities."""


def followed(
    column: Column, feed: LogFeed, observation_space: Space, action_space: Space
) -> tuple[Policy, LogFeed, Space]:
    """Returns the policy that follows the advice, with the feed and the observation space that it needs.

    Advice that depends on the state alone becomes a tabular policy. Any other advice has seen more than the
    observation, so it becomes the second part of the observation.
    """
    # This imports pandas, which a job without a log should not wait for.
    from sb3_obi.sources.logs.table_columns import ADVICE, Columns

    if not isinstance(action_space, Discrete) or action_space.start:
        raise ValueError(f"a Column needs Discrete actions that are numbered from 0, got {action_space}")
    reading = feed.reading(column.names)
    columns = Columns(feed.sources[0], reading.layout)
    gives_chances = columns.numbers(columns.head, ADVICE, may_be_blank=True).ndim > 1
    joint = Tuple([observation_space, Box(0, 1, (int(action_space.n),), np.float64) if gives_chances else action_space])
    batches = (batch.checked(joint, action_space) for batch in reading.batches(joint, action_space))
    table = _checked_table(batches, joint, action_space, column)
    return (Advised(), reading, joint) if table is None else (TabularPolicy(table), feed, observation_space)


def _checked_table(batches: Iterable[Steps], joint: Any, action_space: Discrete, column: Column) -> Any:
    """Returns the advice's probabilities by state and action, or None if the state alone does not give them.

    Raises ValueError if the advice seems to have been made with knowledge of the action that was then taken.
    """
    n_states, n_actions = spaces.size(joint[0]), int(action_space.n)
    fits = can_count(joint[0], action_space) and n_states * n_actions <= _MOST_CELLS
    table = np.zeros((int(n_states), n_actions)) if fits else None
    total = squares = n_steps = 0.0
    for steps in batches:
        observations = spaces.unpack(joint, steps.observations)
        excess = np.nan_to_num(np.exp(Advised().log_prob(observations, steps.actions) - steps.log_probs) - 1)
        total += excess.sum()
        squares += excess @ excess
        n_steps += len(steps)
        if table is not None:
            states = spaces.to_indices(joint[0], steps.observations["0"])
            advice = observations[1]
            chances = advice if advice.ndim == 2 else advice[:, None] == np.arange(n_actions)
            new = ~table[states].any(axis=1)
            table[states[new]] = chances[new]
            table = table if np.allclose(table[states], chances, rtol=0) else None
    # Whatever the advice is, its ratio to the true chance of the action taken has a mean of at most 1.
    if total > SIGNIFICANT * np.sqrt(squares) + _EXCESS * n_steps:
        raise ValueError(
            f"the advice in {column.name!r} agrees with the action taken more often than action_prob allows. "
            "It must have been made without knowing that action, and action_prob must allow for whoever saw it"
        )
    return table


def for_first_parts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with the user's features and metric wrapped to see only the observation's first part."""
    features, metric = settings.get("features"), settings.get("metric")
    changed: dict[str, Any] = {}
    if callable(features):
        changed["features"] = lambda observations: features(observations[0])
    if callable(metric):
        changed["metric"] = lambda here, action, reward, there, info: metric(here[0], action, reward, there[0], info)
        changed["metric"].__name__ = name_of(metric)
    return {**settings, **changed}
