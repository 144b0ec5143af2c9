"""The policy with which an algorithm acts in training."""

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, length
from sb3_obi.policies.base import Context
from sb3_obi.policies.distributions import (
    Bounds,
    ClippedGaussian,
    Distribution,
    NoisyUniform,
    PointMass,
    WithoutDensity,
)
from sb3_obi.policies.sb3 import networks, noise
from sb3_obi.policies.sb3.model import ASKED, OPAQUE, READ, ModelPolicy, Statistics
from sb3_obi.policies.sb3.own_methods import OwnMethods


class ActingPolicy(ModelPolicy):
    """A model's policy with all of its exploration: the random warm-up, ε and action noise.

    ``unknown`` is true if even the model's own ``predict`` does not act as training does.
    """

    def __init__(self, model: BaseAlgorithm, vec_normalize: Statistics = None) -> None:
        super().__init__(model, False, vec_normalize)
        self.own = OwnMethods(model, as_in_training=not isinstance(model, OffPolicyAlgorithm))
        self.unknown = False

    def distrust(self) -> None:
        """Fall back to the next safer ``access``, because the model has been seen to act otherwise than this policy."""
        self._access = ASKED if self.access == READ and not networks.is_recurrent(self.model.policy) else OPAQUE
        self.unknown = self.access == OPAQUE and not self.own.as_in_training

    def warms_up(self, timestep: int) -> bool:
        """Return whether the step that follows ``timestep`` others is uniformly random."""
        model = self.model
        if not isinstance(model, OffPolicyAlgorithm) or (model.use_sde and model.use_sde_at_warmup):
            return False
        return timestep < model.learning_starts

    def _settings(self) -> tuple[object, ...]:
        noises = dict.fromkeys(map(repr, sb3_internals.noises_by_env(self.model)))
        return *super()._settings(), self.warms_up(self.model.num_timesteps), *(noises or ["None"])

    def _epsilon(self) -> float:
        return 1.0 if self.warms_up(self.model.num_timesteps) else super()._epsilon()

    def distribution(self, normalized: Batch, context: Context, for_sampling: bool = False) -> Distribution:
        if self.unknown and for_sampling:
            raise ValueError("in training this model does not act as its predict() does; evaluate 'greedy' instead")
        if not isinstance(self.model.action_space, Box):
            return super().distribution(normalized, context, for_sampling)
        return self.continuous_distribution(normalized, context, self.warms_up(self.model.num_timesteps), for_sampling)

    def continuous_distribution(
        self, normalized: Batch, context: Context, warming_up: bool, for_sampling: bool = False
    ) -> Distribution:
        """Return the distribution of actions in a Box, in or after the warm-up. Each row has its own env's noise."""
        noises = sb3_internals.noises_by_env(self.model)
        bounds = Bounds.of(self.model.action_space)
        shape = length(normalized), len(bounds.low)
        zeros = np.zeros(shape)
        plain: Distribution = NoisyUniform(zeros, zeros, bounds)
        if not warming_up:
            plain = super().distribution(normalized, context, for_sampling)
        if not noises:
            return plain
        if not for_sampling and all(type(each) is NormalActionNoise for each in noises):
            envs = np.zeros(shape[0], int) if context.env_indices is None else context.env_indices % len(noises)
            by_env = np.array([np.broadcast_arrays(*sb3_internals.noise_parameters(each), zeros[0]) for each in noises])
            mean, std = by_env[envs, 0] * bounds.radius, by_env[envs, 1] * bounds.radius
            if warming_up:
                return NoisyUniform(mean, std, bounds)
            if isinstance(plain, PointMass) and std.all():
                return ClippedGaussian(plain.actions + mean, std, bounds)

        def draw(rng: np.random.Generator) -> Array:
            return bounds.clip(plain.sample(rng) + noise.action_noise(noises, shape, context, rng) * bounds.radius)

        return WithoutDensity(draw)
