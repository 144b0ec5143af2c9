"""Count episodes and their returns as SB3's Monitor does for ``ep_rew_mean``.

These can differ from what the agent sees, because wrappers outside the Monitor may clip or scale the rewards, and may
end an episode at each lost life.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_obi.common.arrays import ROUNDING, Array, compiled
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.env_access import has_attribute, holds_for_all, wrapped_in
from sb3_obi.sources.live.single_env import RECORD


def is_monitored(env: VecEnv) -> bool:
    """Return whether a Monitor or VecMonitor records the episodes of every env."""
    return is_vecenv_wrapped(env, VecMonitor) or all(wrapped_in(env, Monitor))


def counts_each_life(env: VecEnv) -> bool:
    """Return whether ``ep_rew_mean`` counts each life as an episode. With only an inner Monitor, it counts games."""
    return has_attribute(env, single_env.GAME_OVER) and (
        is_vecenv_wrapped(env, VecMonitor) or not all(wrapped_in(env, Monitor))
    )


def records_what_is_seen(env: VecEnv) -> bool:
    """Return whether the recorded returns are sure to be sums of the rewards that the agent sees."""
    if not is_monitored(env):
        return True
    return holds_for_all(env, single_env.is_monitor) and not is_vecenv_wrapped(env, VecMonitor)


class EpisodeSums:
    """Sums values over each env's episodes, across batches.

    :param mid_episode: Whether the envs are already in episodes, whose sums are then NaN
    """

    def __init__(self, n_envs: int, mid_episode: bool) -> None:
        self.totals: Array = np.full(n_envs, np.nan if mid_episode else 0.0)

    def __call__(self, values: Array, ends: Array, envs: Array) -> Array:
        """Add a batch, and return the sum of each episode that ends at one of the rows ``ends``."""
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
    """Changes recorded transitions so that their episodes and returns are those that the Monitor reports."""

    def __init__(self, env: VecEnv, mid_episode: bool = False) -> None:
        self.monitored = is_monitored(env)
        self.sums = EpisodeSums(env.num_envs, mid_episode)

    def __call__(self, batch: Transitions) -> Transitions:
        """Return the batch without the ends at lost lives, and with last rewards that make up the recorded returns."""
        infos: Any = batch.infos
        # Some rows are marked truncated only because the recording stopped there, and not by a time limit.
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
        # The Monitor rounds its record, and may have summed it in single precision.
        rewards[ends] += np.where(np.abs(missing) > ROUNDING * (1 + np.abs(recorded)), missing, 0)
        return replace(batch, rewards=rewards, terminated=terminated)
