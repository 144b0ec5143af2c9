"""Episodes as SB3's Monitor records them, which are those of ``ep_rew_mean``.

Wrappers outside it may clip or scale the rewards, and end an episode at each lost life.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_obi.common.arrays import Array, compiled
from sb3_obi.core.transitions import Transitions
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.asking import ask, has_attribute
from sb3_obi.sources.live.single_env import RECORD


def is_monitored(env: VecEnv) -> bool:
    try:
        return is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor))
    except (NotImplementedError, AttributeError):
        return False


def counts_each_life(env: VecEnv) -> bool:
    """Whether ``ep_rew_mean`` is over the lives of a game. It is over whole games only with a Monitor inside."""
    return has_attribute(env, single_env.GAME_OVER) and (
        is_vecenv_wrapped(env, VecMonitor) or not all(env.env_is_wrapped(Monitor))
    )


def records_what_is_seen(env: VecEnv) -> bool:
    """Whether no wrapper can come between the Monitor, if there is one, and the agent's rewards."""
    if not is_monitored(env):
        return True
    outermost = ask(env, single_env.is_monitor)
    return len(outermost) == env.num_envs and all(outermost) and not is_vecenv_wrapped(env, VecMonitor)


class EpisodeSums:
    """``totals`` holds each env's sum so far, or NaN in an episode whose start was not seen."""

    def __init__(self, n_envs: int, mid_episode: bool) -> None:
        self.totals: Array = np.full(n_envs, np.nan if mid_episode else 0.0)

    def __call__(self, values: Array, ends: Array, envs: Array) -> Array:
        """The sum over the episode that ends at each of the rows ``ends``."""
        is_end = np.zeros(len(values), bool)
        is_end[ends] = True
        return _sums_so_far(values.astype(np.float64), is_end, envs.astype(np.int64), self.totals)[ends]


@compiled
def _sums_so_far(values: Array, is_end: Array, envs: Array, totals: Array) -> Array:
    sums = np.empty(len(values))
    for i, env in enumerate(envs):
        sums[i] = totals[env] + values[i]
        totals[env] = 0.0 if is_end[i] else sums[i]
    return sums


class MonitorView:
    def __init__(self, env: VecEnv, mid_episode: bool = False) -> None:
        self.monitored = is_monitored(env)
        self.sums = EpisodeSums(env.num_envs, mid_episode)

    def __call__(self, batch: Transitions) -> Transitions:
        """A recorder's batch, in which each episode's last reward makes up its recorded return."""
        infos: Any = batch.infos
        # Of the rows that are marked truncated, some are only where the recording stopped.
        cut = np.flatnonzero(np.asarray(batch.truncated))
        timed_out = np.zeros(len(infos), bool)
        timed_out[cut] = [infos[row].get("TimeLimit.truncated", False) for row in cut]
        batch = replace(batch, timed_out=timed_out)
        if not self.monitored:
            return batch
        rewards, terminated = np.array(batch.rewards), np.zeros(len(infos), bool)
        dones = np.flatnonzero(np.logical_or(batch.terminated, batch.truncated))
        ends = np.array([row for row in dones.tolist() if RECORD in infos[row]], np.int64)
        terminated[ends] = np.asarray(batch.terminated)[ends]
        recorded = np.array([infos[row][RECORD]["r"] for row in ends], float)
        stops = np.union1d(ends, cut)
        missing = recorded - self.sums(rewards, stops, np.asarray(batch.env_indices))[np.searchsorted(stops, ends)]
        # The record is rounded, and may have been summed in single precision.
        rewards[ends] += np.where(np.abs(missing) > 1e-5 * (1 + np.abs(recorded)), missing, 0)
        return replace(batch, rewards=rewards, terminated=terminated)
