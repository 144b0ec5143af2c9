"""Decide when the callback reports."""

import math
from typing import Any

from sb3_obi.callbacks.budget import holds_images
from sb3_obi.common import sb3_internals
from sb3_obi.common.spaces import Space

_LEAST_GAP = 2048
"""The timesteps between reports, which is one rollout of PPO's by default."""
_TARGETS_PER_GAP = 3
"""Each report solves every target, so the gap grows with their number to keep the callback's share of time small."""
_GAPS_FOR_IMAGES = 8
"""Each report runs a network on the latest steps again, which is far dearer with images."""


def least_gap(space: Space, n_targets: int) -> int:
    """Give the default number of timesteps between reports."""
    return _LEAST_GAP * math.ceil(n_targets / _TARGETS_PER_GAP) * (_GAPS_FOR_IMAGES if holds_images(space) else 1)


class Schedule:
    """Says at which steps of one ``learn()`` a report is due.

    By default that is a rollout's last step. It comes before the update, so the policy is still the one that acted.

    :param log_freq: The timesteps between reports, or None for the default
    """

    def __init__(self, model: Any, log_freq: int | None, n_targets: int) -> None:
        self.model = model
        self.log_freq = log_freq
        self.least_gap = least_gap(model.observation_space, n_targets)
        self.total_timesteps = sb3_internals.total_timesteps(model)
        self.reported_at: int = model.num_timesteps
        # A report that was due is put off while the budget holds too few episodes for it.
        self.due_at = self.reported_at
        self.is_last = False
        off_policy = hasattr(model, "train_freq")
        self.rollout_length = model.train_freq.frequency if off_policy else model.n_steps
        self.counts_episodes = off_policy and model.train_freq.unit.value == "episode"
        self.progress = 0

    def begin_rollout(self) -> None:
        """Start counting the steps of a new rollout."""
        self.progress = 0

    def is_due(self, local_variables: dict[str, Any]) -> bool:
        """Say whether a report is due at this step. Call it once for each step."""
        now = self.model.num_timesteps
        self.progress += int(sb3_internals.dones(local_variables).sum()) if self.counts_episodes else 1
        rollout_ends = self.progress >= self.rollout_length
        self.is_last = bool(rollout_ends and now >= self.total_timesteps)
        if self.is_last:
            return True
        if self.log_freq is None:
            return bool(rollout_ends and now - self.due_at >= self.least_gap)
        return bool(now // self.log_freq > self.due_at // self.log_freq)
