"""The callback's second measure: whole episodes, in the units of ``ep_rew_mean``."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.callbacks.costs import history_bytes_of_return
from sb3_obi.common.arrays import Array
from sb3_obi.core import metrics
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Pad
from sb3_obi.core.returns import NEVER_HAPPENED, Returns
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.core.transitions import Transitions
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies.stand_ins import Optimal
from sb3_obi.sources.live.monitored import EpisodeSums, MonitorView

_OUTLASTED = "Widened for episodes under way that have outlasted all the finished ones, which are thus the short ones."
_SHARED = (
    "horizon",
    "interval",
    "alternative",
    "n_bootstrap",
    "confidence_level",
    "seed",
    "trained_on_data",
    "estimator",
    "markov",
    "stationary",
    "device",
)


class EpisodeReturn:
    """``evaluator`` is None where the first measure is the return already, or is of another metric.

    ``saved`` is the state to go on from, where there is no evaluator yet.
    """

    def __init__(self) -> None:
        self.evaluator: Evaluator | None = None
        self.saved: dict[str, Any] | None = None
        self.recent: deque[float] = deque()
        self.settings = Settings()
        self.view: MonitorView | None = None
        self.sums: EpisodeSums | None = None
        self.lengths: EpisodeSums | None = None
        self.longest = 0.0
        self.counts_events = False

    def state(self) -> dict[str, Any] | None:
        return self.evaluator.state() if self.evaluator else self.saved

    def attach(self, first: Evaluator, n_recent: int, kept: bool, wanted: bool) -> None:
        """Raises if the return cannot be estimated; the recent episodes are followed even then.

        :param kept: Earlier data still count
        """
        state, given = self.state() if kept else None, first.settings
        keywords = {name: getattr(given, name) for name in _SHARED}
        keywords["time_limit"] = given.time_limit
        keywords["history_bytes"] = history_bytes_of_return(first.observation_space, given.history_bytes)
        metric = metrics.RETURN if given.metric == metrics.REWARD else given.metric
        self.settings = Settings.of(keywords | {"metric": metric, "horizon": None, "time_limit": NO_LIMIT})
        self.recent = deque(self.recent if kept else (), n_recent)
        self.evaluator = self.saved = None
        policies = {name: t.policy for name, t in first.targets.items() if not isinstance(t.policy, Optimal)}
        if wanted and policies:
            both = first.observation_space, first.action_space
            self.evaluator = Evaluator.from_state(state, policies, None) if state else None
            self.evaluator = self.evaluator or Evaluator(*both, policies, metric=metric, **keywords)

    def begin(self, env: VecEnv, carries_on: bool, mid_episode: bool) -> None:
        """:param carries_on: The next step follows the last one that was seen"""
        if not (carries_on and self.view):
            self.view, self.sums = MonitorView(env, mid_episode), EpisodeSums(env.num_envs, mid_episode)
            self.lengths = EpisodeSums(env.num_envs, mid_episode)
        if self.evaluator and not (carries_on and self.evaluator.n_transitions):
            self.evaluator.restart(mid_episode)

    def follow(self, batch: Transitions) -> Transitions:
        """Note the episodes that finish in this batch. Returns it as Monitor records it."""
        assert self.view is not None
        assert self.sums is not None
        assert self.lengths is not None
        recorded, is_return = self.view(batch), self.settings.metric == metrics.RETURN
        # Only the return is over a whole game, and the time limit ends any of them.
        batch = recorded if is_return else replace(batch, timed_out=batch.truncated)
        ends = np.flatnonzero(np.logical_or(batch.terminated, batch.truncated))
        envs = np.asarray(batch.env_indices)
        measured = metrics.measured(self.settings.metric, batch)
        sums, self.counts_events = self.sums(measured, ends, envs), measured.dtype == bool
        self.recent.extend(sums[~np.isnan(sums)].tolist())
        self.longest = float(np.nanmax(self.lengths(np.ones(len(batch)), ends, envs), initial=self.longest))
        return recorded

    def outlasting(self) -> Array:
        """The sums so far of the episodes under way that are longer than any which has finished."""
        if self.sums is None or self.lengths is None or not self.longest:
            return np.zeros(0)
        return np.asarray(self.sums.totals[self.lengths.totals > self.longest])

    def of_recent(self, name: str, n_transitions: int) -> Estimate:
        returns = Returns(np.array(self.recent), is_rate=self.settings.is_rate or self.counts_events)
        estimate = Estimate.of_returns(returns, name, self.settings, n_transitions)
        estimate = estimate.remarking(NEVER_HAPPENED if self.counts_events and estimate.value == 0 else None)
        if not len(running := self.outlasting()) or returns.is_binary:
            return estimate
        # Each is taken to last as long again.
        shift = float((2 * running - estimate.value).sum()) / (len(returns) + len(running))
        return estimate.restated(fit=estimate.fit.guarded(Pad(-shift, shift, _OUTLASTED)))
