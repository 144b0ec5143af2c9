"""The policy that an algorithm acts with in training: warm-up, epsilon and action noise included."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_obi import sb3_internals
from sb3_obi.arrays import Array
from sb3_obi.policies import networks, noise
from sb3_obi.policies.base import Context
from sb3_obi.policies.distributions import Bounds, ClippedGaussian, Distribution, NoisyUniform, WithoutDensity
from sb3_obi.policies.model import ModelPolicy
from sb3_obi.spaces import Batch


class ActingPolicy(ModelPolicy):
    def warms_up(self, timestep: int) -> bool:
        """Whether the step taken after ``timestep`` others is uniformly random."""
        model = self.model
        if not isinstance(model, OffPolicyAlgorithm) or (model.use_sde and model.use_sde_at_warmup):
            return False
        return timestep < model.learning_starts

    def _settings(self) -> tuple[Any, ...]:
        return *super()._settings(), self.warms_up(self.model.num_timesteps), repr(self._noise())

    def _epsilon(self) -> float:
        return 1.0 if self.warms_up(self.model.num_timesteps) else super()._epsilon()

    def _noise(self) -> Any:
        added = self.model.action_noise if isinstance(self.model, OffPolicyAlgorithm) else None
        return None if added is None else sb3_internals.single_noise(added)

    def distribution(self, normalized: Batch, context: Context) -> Distribution:
        if not isinstance(self.model.action_space, Box):
            return super().distribution(normalized, context)
        return self.continuous_distribution(normalized, context, self.warms_up(self.model.num_timesteps))

    def continuous_distribution(self, normalized: Batch, context: Context, warming_up: bool) -> Distribution:
        added, bounds = self._noise(), Bounds.of(self.model.action_space)
        head = networks.run(self.model.policy, normalized, context)
        zeros = np.zeros_like(head.mean)
        plain = NoisyUniform(zeros, zeros, bounds) if warming_up else self._continuous(head, context)
        if added is None:
            return plain
        if type(added) is NormalActionNoise:
            mean, std = (zeros + parameter * bounds.radius for parameter in sb3_internals.noise_parameters(added))
            if warming_up:
                return NoisyUniform(mean, std, bounds)
            if head.std is None and std.all():
                return ClippedGaussian(bounds.from_unit(head.mean) + mean, std, bounds)

        def draw(rng: np.random.Generator) -> Array:
            return bounds.clip(plain.sample(rng) + noise.action_noise(added, zeros.shape, context, rng) * bounds.radius)

        return WithoutDensity(draw)
