"""Evaluate a target that a log's own column gives."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple

from sb3_obi.common import spaces
from sb3_obi.common.spaces import Space
from sb3_obi.core.metrics import name_of
from sb3_obi.core.target import can_count
from sb3_obi.core.transitions import Steps
from sb3_obi.inference.testing import SIGNIFICANT
from sb3_obi.policies.advice import Advised, Column
from sb3_obi.policies.base import Policy
from sb3_obi.policies.tabular import TabularPolicy
from sb3_obi.runs.log_feed import LogFeed
from sb3_obi.sources.logs.opening import advice_shape

_MOST_CELLS = 2**24


def followed(
    column: Column, feed: LogFeed, observation_space: Space, action_space: Space
) -> tuple[Policy, LogFeed, Space]:
    """The policy that follows the advice, with the feed and the observation space that it needs.

    Advice that is the same whenever the state is, is a table. Any other has seen more, so it joins the observation.
    """
    if not isinstance(action_space, Discrete) or action_space.start:
        raise ValueError(f"a Column needs Discrete actions that are numbered from 0, got {action_space}")
    reading = feed.reading(column.names)
    gives_chances = advice_shape(reading.sources[0], reading.layout) != ()
    joint = Tuple([observation_space, Box(0, 1, (int(action_space.n),), np.float64) if gives_chances else action_space])
    batches = (batch.checked(joint, action_space) for batch in reading.batches(joint, action_space))
    table = _checked_table(batches, joint, action_space, column)
    return (Advised(), reading, joint) if table is None else (TabularPolicy(table), feed, observation_space)


def _checked_table(batches: Iterable[Steps], joint: Any, action_space: Discrete, column: Column) -> Any:
    """None if no table gives the advice. Raises if the advice has seen the action that was then taken."""
    n_states, n_actions = spaces.size(joint[0]), int(action_space.n)
    fits = can_count(joint[0], action_space) and n_states * n_actions <= _MOST_CELLS
    table = np.zeros((int(n_states), n_actions)) if fits else None
    total = squares = n_steps = 0.0
    for steps in batches:
        observations = spaces.unpack(joint, steps.observations)
        excess = np.nan_to_num(np.exp(Advised().log_prob(observations, steps.actions) - steps.log_probs) - 1)
        total, squares, n_steps = total + excess.sum(), squares + excess @ excess, n_steps + len(steps)
        if table is not None:
            states, advice = spaces.to_indices(joint[0], steps.observations["0"]), observations[1]
            chances = advice if advice.ndim == 2 else advice[:, None] == np.arange(n_actions)
            new = ~table[states].any(axis=1)
            table[states[new]] = chances[new]
            table = table if np.allclose(table[states], chances, 0, 1e-9) else None
    # Whatever the advice is, its ratio to the true chance of the action taken has a mean of at most 1.
    if total > SIGNIFICANT * np.sqrt(squares) + 0.05 * n_steps:
        raise ValueError(
            f"the advice in {column.name!r} agrees with the action taken more often than action_prob allows. "
            "It must have been made without knowing that action, and action_prob must allow for whoever saw it"
        )
    return table


def for_first_parts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The user's functions are given the observation without what has joined it."""
    features, metric = settings.get("features"), settings.get("metric")
    changed: dict[str, Any] = {}
    if callable(features):
        changed["features"] = lambda observations: features(observations[0])
    if callable(metric):
        changed["metric"] = lambda here, action, reward, there, info: metric(here[0], action, reward, there[0], info)
        changed["metric"].__name__ = name_of(metric)
    return {**settings, **changed}
