"""Check that a policy or features given at loading are those that a file was made with.

A file cannot hold code, so it holds what that code gave for a few made-up inputs.
"""

from dataclasses import dataclass

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.core.target import Target
from sb3_obi.estimators.features import user_features
from sb3_obi.policies.base import Context


@dataclass(frozen=True)
class SampleOutputs:
    """Some made-up inputs, with the log-probabilities and features that a target gave for them."""

    observations: Array
    actions: Array
    log_probs: Array
    features: Array | None

    @classmethod
    def of(cls, target: Target) -> "SampleOutputs":
        """Record the target's outputs, for as many inputs as keep the record small."""
        n = int(np.clip(2**14 // spaces.row_bytes(target.observation_space), 3, 64))
        return cls._on(target, spaces.examples(target.observation_space, n), spaces.examples(target.action_space, n))

    @classmethod
    def _on(cls, target: Target, observations: Array, actions: Array) -> "SampleOutputs":
        context = Context(env_indices=np.arange(len(actions)), episode_starts=np.ones(len(actions), bool))
        with np.errstate(all="ignore"):
            features = None if target.settings.features is None else user_features(target, observations)
            return cls(observations, actions, target.log_probs(observations, actions, context), features)

    def differences(self, target: Target) -> list[str]:
        """Say which of "target" and "features" now answer otherwise, by more than another machine's rounding."""
        now = self._on(target, self.observations, self.actions)
        answers = {"target": (self.log_probs, now.log_probs), "features": (self.features, now.features)}
        return [name for name, (then, later) in answers.items() if not _alike(then, later)]


def _alike(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return first is second
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, 1e-4 * scale, equal_nan=True)
