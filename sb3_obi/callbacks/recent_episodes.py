"""Follow the latest episodes of training, which are those that ``ep_rew_mean`` averages."""

from collections import deque
from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.core import metrics
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Pad
from sb3_obi.core.returns import NEVER_HAPPENED, Returns
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.sources.live.monitored import EpisodeSums, MonitorView

_OUTLASTED = "Widened for episodes under way that have outlasted all the finished ones, which are thus the short ones."


class RecentEpisodes:
    """Keeps the ``returns`` of the latest finished episodes, or their sums of another metric."""

    def __init__(self) -> None:
        self.returns: deque[float] = deque()
        self.settings = Settings()
        self.is_following = False
        self.longest = 0.0
        self.counts_events = False

    def attach(self, settings: Settings, n_recent: int, keep: bool) -> None:
        """Get ready for a model.

        :param settings: Those of the targets' values
        :param keep: Whether the earlier episodes still count
        """
        metric = metrics.RETURN if settings.metric == metrics.REWARD else settings.metric
        self.settings = undiscounted(settings, metric=metric, horizon=None, time_limit=NO_LIMIT)
        self.returns = deque(self.returns if keep else (), n_recent)

    def restart(self, env: VecEnv, mid_episode: bool) -> None:
        """Drop the episodes under way. The next steps begin new ones, unless ``mid_episode``."""
        self.is_following = True
        self.view = MonitorView(env, mid_episode)
        self.sums = EpisodeSums(env.num_envs, mid_episode)
        self.lengths = EpisodeSums(env.num_envs, mid_episode)

    def follow(self, batch: Transitions) -> Transitions:
        """Record the episodes that finish in this batch, and give the batch as SB3's Monitor sees it."""
        monitored = self.view(batch)
        # Only the return is over a whole game. Any other metric ends with each life, and at the time limit.
        batch = monitored if self.settings.metric == metrics.RETURN else replace(batch, timed_out=batch.truncated)
        ends = np.flatnonzero(np.logical_or(batch.terminated, batch.truncated))
        envs = np.asarray(batch.env_indices)
        measured = metrics.measured(self.settings.metric, batch)
        self.counts_events = measured.dtype == bool
        sums = self.sums(measured, ends, envs)
        self.returns.extend(sums[~np.isnan(sums)].tolist())
        self.longest = float(np.nanmax(self.lengths(np.ones(len(batch)), ends, envs), initial=self.longest))
        return monitored

    def outlasting(self) -> Array:
        """Give the sums so far of the episodes under way that are longer than any which has finished."""
        return self.sums.totals[self.lengths.totals > self.longest] if self.longest else np.zeros(0)

    def estimate(self, name: str, n_transitions: int) -> Estimate:
        """Estimate the mean of the recent episodes."""
        returns = Returns(np.array(self.returns), is_rate=self.settings.is_rate or self.counts_events)
        estimate = Estimate.of_returns(returns, name, self.settings, n_transitions)
        estimate = estimate.remarking(NEVER_HAPPENED if self.counts_events and estimate.value == 0 else None)
        if not len(running := self.outlasting()) or returns.is_binary:
            return estimate
        # Each is taken to last as long again.
        shift = float((2 * running - estimate.value).sum()) / (len(returns) + len(running))
        return estimate.restated(fit=estimate.fit.guarded(Pad(-shift, shift, _OUTLASTED)))


def undiscounted(settings: Settings, **changes: object) -> Settings:
    """Give the settings for a plain sum over each episode, without those that suit only a discounted value."""
    of_value_only = dict.fromkeys(
        ("return_range", "method", "step_size", "features", "trace_decay", "estimand", "weights")
    )
    return Settings.of(vars(settings) | of_value_only | {"gamma": 1} | changes)
