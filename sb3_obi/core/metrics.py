"""What is summed over an episode: its rewards, or something in their place."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, finite
from sb3_obi.core.stream.transitions import Transitions

Metric = str | Callable[[Any, Any, float, Any, Mapping[str, Any]], float]
"""A name, a key of ``info``, or a function of a step's observation, action, reward, next observation and info."""

REWARD, RETURN, LENGTH, SUCCESS = "reward", "return", "length", "success"
SUCCESS_KEY = "is_success"
_CALL = "()"


def check_metric(metric: object) -> None:
    """Raise unless this can be a metric."""
    if not (callable(metric) or (isinstance(metric, str) and metric and metric.isprintable())):
        raise TypeError(f"metric must be 'reward', 'return', 'length', 'success', a key or a function, got {metric!r}")


def saved_form(metric: Metric) -> str:
    """Give the text that stands for a metric in a file. A function is saved as its name and a pair of brackets."""
    return metric if isinstance(metric, str) else name_of(metric) + _CALL


def name_of(metric: Metric) -> str:
    """Give the name that a metric has in tags and estimates."""
    name = metric.removesuffix(_CALL) if isinstance(metric, str) else getattr(metric, "__name__", "")
    return name if isinstance(metric, str) or name.isidentifier() else "metric"


def key_of(metric: Metric) -> str | None:
    """Give the entry of ``info`` that the metric reads, if it reads just one."""
    return (
        None if callable(metric) or metric in (REWARD, RETURN, LENGTH) else SUCCESS_KEY if metric == SUCCESS else metric
    )


def reads_every_info(metric: Metric) -> bool:
    """Say whether the metric needs the info of every step, and not only that of an episode's last."""
    return metric not in (REWARD, RETURN, LENGTH, SUCCESS)


def measured(metric: Metric, transitions: Transitions) -> Array:
    """Work out each step's part of the metric. Booleans stay booleans."""
    rewards = np.ravel(transitions.rewards)
    if metric in (REWARD, RETURN):
        return rewards
    if metric == LENGTH:
        return np.ones(len(rewards))
    if callable(metric):
        columns = transitions.observations, transitions.actions, rewards, transitions.next_observations
        steps = ((*spaces.take(columns, row), _info(transitions, row)) for row in range(len(rewards)))
        values = [metric(*step) for step in steps]
        return _numbers("the metric's results", values, len(rewards))
    if metric.endswith(_CALL):
        raise ValueError(
            f"the metric {name_of(metric)!r} is a function, which no file holds; pass it to load as metric="
        )
    return _successes(transitions) if metric == SUCCESS else _entries(transitions, metric, np.arange(len(rewards)))


def _successes(transitions: Transitions) -> Array:
    """Give 1 for the last step of each successful episode. As in SB3, only that step's info is read."""
    ended = np.ravel(transitions.terminated) != 0
    ends = np.flatnonzero(ended | (np.ravel(transitions.truncated) != 0))
    key = (
        SUCCESS
        if len(ends) and _info(transitions, ends[0]).keys() & {SUCCESS, SUCCESS_KEY} == {SUCCESS}
        else SUCCESS_KEY
    )
    if transitions.timed_out is None:
        # Such a row may only be where the recording stopped.
        ends = np.array([row for row in ends.tolist() if ended[row] or key in _info(transitions, row)], np.int64)
    else:
        ends = np.flatnonzero(ended | (np.ravel(transitions.timed_out) != 0))
    values = np.zeros(len(ended))
    values[ends] = _entries(transitions, key, ends) != 0
    return values


def _info(transitions: Transitions, row: int) -> Any:
    return {} if transitions.infos is None else spaces.take(transitions.infos, row)


def _entries(transitions: Transitions, key: str, rows: Array) -> Array:
    infos: Any = {} if transitions.infos is None else transitions.infos
    try:
        entries = np.asarray(infos[key])[rows] if isinstance(infos, Mapping) else [infos[row][key] for row in rows]
    except KeyError:
        raise ValueError(
            f"the metric needs info[{key!r}], which some steps lack. Where that means 0, or for another measure, pass "
            f"a function, such as metric=lambda obs, action, reward, next_obs, info: info.get({key!r}, 0)"
        ) from None
    return _numbers(f"info[{key!r}]", entries, len(rows))


def _numbers(name: str, values: Any, n: int) -> Array:
    numbers = finite(name, values)
    if numbers.size != n:
        raise ValueError(f"{name} must be one number for each step, got the shape {numbers.shape[1:]}")
    return numbers.ravel() if numbers.dtype == bool else numbers.ravel().astype(np.float64)
