"""Run a model on the observations that its own ``predict`` takes, which are already normalised."""

from typing import Any

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.sb3 import networks
from sb3_obi.policies.sb3.model import ModelPolicy


class _Predicting(Policy):
    """A policy that calls a model's ``predict``, and has no known probabilities."""

    def __init__(self, model: Any, deterministic: bool) -> None:
        self.model = model
        self.deterministic = deterministic

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        return np.asarray(self.model.predict(observations, deterministic=self.deterministic)[0])

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        return np.full(len(actions), np.nan)


def as_predicted(model: Any, deterministic: bool, with_masks: bool) -> Policy:
    """Return a policy that acts as ``model.predict`` does.

    A torch network is run directly, which is faster. Any other, such as SBX's, is run through ``predict``.
    """
    if networks.is_readable(model.policy):
        policy = ModelPolicy(model, deterministic, vec_normalize=False)
        policy.heeds_masks = with_masks
        return policy
    return _Predicting(model, deterministic)
