"""When the callback reports."""

from typing import Any

from sb3_obi.common import sb3_internals


class Schedule:
    """For one ``learn()``. A rollout's last step comes before the update, so the policy is still the one that acted.

    :param log_freq: None for the ends of rollouts that are at least ``least_gap`` timesteps apart
    """

    def __init__(self, model: Any, log_freq: int | None, least_gap: int) -> None:
        self.model = model
        self.log_freq, self.least_gap = log_freq, least_gap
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
        self.progress = 0

    def is_due(self, local_variables: dict[str, Any]) -> bool:
        """Call it once for each step."""
        now = self.model.num_timesteps
        self.progress += int(sb3_internals.dones(local_variables).sum()) if self.counts_episodes else 1
        rollout_ends = self.progress >= self.rollout_length
        self.is_last = bool(rollout_ends and now >= self.total_timesteps)
        if self.is_last:
            return True
        if self.log_freq is None:
            return bool(rollout_ends and now - self.due_at >= self.least_gap)
        return bool(now // self.log_freq > self.due_at // self.log_freq)
