"""SB3 models as policies."""

import inspect
import math
import os
import zlib
from typing import Any, Literal

import numpy as np
from gymnasium import spaces as gym_spaces
from scipy import special
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi.arrays import Array
from sb3_obi.policies import loading, networks, noise
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import (
    Bounds,
    Categorical,
    ClippedGaussian,
    Distribution,
    SquashedGaussian,
    WithoutDensity,
    epsilon_greedy,
)
from sb3_obi.policies.loading import AnyPath
from sb3_obi.policies.normalization import Normalizer
from sb3_obi.spaces import Batch, Space

Statistics = VecNormalize | AnyPath | Literal[False] | None


class ModelPolicy(Policy):
    """What ``model.predict`` does, with the weights as they are at each call. It takes raw observations.

    :param model_or_path: A model, or the path of a saved one. Loading runs code from the file
    :param deterministic: As in ``predict``
    :param vec_normalize: The VecNormalize, or its saved file, that the model was trained under. By default
        the model's own, or the file that the RL Zoo or CheckpointCallback left beside it. False for none
    """

    model: Any

    def __init__(
        self, model_or_path: BaseAlgorithm | AnyPath, deterministic: bool = False, vec_normalize: Statistics = None
    ) -> None:
        path = model_or_path if isinstance(model_or_path, str | os.PathLike) else None
        model = model_or_path if path is None else loading.load_model(path)
        if not isinstance(model, BaseAlgorithm):
            raise TypeError(f"model_or_path must be an SB3 model or a path, got {type(model).__name__}")
        if not networks.is_readable(model.policy):
            raise ValueError(f"{type(model).__name__} has no torch policy of a kind that can be evaluated")
        self.model = model
        self.deterministic = deterministic
        self._follows_model = vec_normalize is None and model.get_vec_normalize_env() is not None
        self._progress: tuple[int, float] | None = None
        self._normalizer = Normalizer.of(self._find_statistics(vec_normalize, path))
        self.normalizer()

    def _find_statistics(self, given: Statistics, path: AnyPath | None) -> VecNormalize | None:
        if given is None and not self._follows_model:
            return loading.training_statistics(self.model, path)
        if isinstance(given, str | os.PathLike):
            return loading.load_statistics(given)
        if given and not isinstance(given, VecNormalize):
            raise TypeError(f"vec_normalize must be a VecNormalize or a path, got {type(given).__name__}")
        return given or None

    def normalizer(self) -> Normalizer:
        # Follow the statistics only while this model trains: another may go on to use the same env.
        progress = (self.model.num_timesteps, self.model.start_time)
        if self._follows_model and progress != self._progress:
            self._normalizer, self._progress = Normalizer.of(self.model.get_vec_normalize_env()), progress
        return self._normalizer

    @property
    def markov(self) -> bool:
        return not networks.is_recurrent(self.model.policy) and (self.deterministic or not self.model.use_sde)

    @property
    def uses_masks(self) -> bool:
        return "action_masks" in inspect.signature(self.model.predict).parameters

    def bind(self, observation_space: Space, action_space: Space) -> "ModelPolicy":
        own = self.model.observation_space
        if not _accepts(own, observation_space) or self.model.action_space != action_space:
            raise ValueError(
                f"the model's spaces are {own} and {self.model.action_space}, but the data's are "
                f"{observation_space} and {action_space}; use the wrappers that it was trained with"
            )
        if isinstance(action_space, gym_spaces.Box) and action_space.dtype.kind != "f":
            raise ValueError("SB3 sends real numbers for a Box of integer actions; declare it as float32")
        if any(np.any(getattr(space, "start", 0)) for space in (observation_space, action_space)):
            raise ValueError("SB3 mishandles discrete spaces that do not start at 0; shift them with a wrapper")
        return self

    def fingerprint(self) -> int:
        checksum = zlib.crc32(repr(self._settings()).encode(), self.normalizer().fingerprint())
        for tensor in getattr(self.model.policy, "actor", self.model.policy).state_dict().values():
            checksum = zlib.crc32(tensor.cpu().numpy().tobytes(), checksum)
        return checksum

    def _settings(self) -> tuple[Any, ...]:
        """Everything but the weights and statistics that decides the actions."""
        return self.deterministic, self._epsilon()

    def _epsilon(self) -> float:
        return 0.0 if self.deterministic else float(getattr(self.model, "exploration_rate", 0.0))

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        space = self.model.action_space
        actions = self.distribution(self.normalizer()(observations), context).sample(rng)
        return actions.reshape(-1, *space.shape).astype(space.dtype)

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        distribution = self.distribution(self.normalizer()(observations), context)
        return distribution.log_prob(np.reshape(actions, (len(actions), -1)))

    def distribution(self, normalized: Batch, context: Context) -> Distribution:
        """The distribution of actions, for observations as the network takes them."""
        head = networks.run(self.model.policy, normalized, context)
        if np.isnan(head.mean).any():
            raise ValueError("the policy's network gives NaN; check its weights and the observations")
        if networks.has_q_values(self.model.policy):
            return Categorical([epsilon_greedy(head.mean, self._epsilon(), masks=context.action_masks)])
        if isinstance(self.model.action_space, gym_spaces.Box):
            return self._continuous(head, context)
        return self._discrete(head.mean, context.action_masks)

    def scores(self, observations: Batch, context: Context) -> Array:
        """The Q-values or logits of Discrete actions."""
        return networks.run(self.model.policy, self.normalizer()(observations), context).mean

    def _discrete(self, logits: Array, masks: Array | None) -> Distribution:
        space = self.model.action_space
        sizes = np.ravel(space.nvec) if isinstance(space, gym_spaces.MultiDiscrete) else [logits.shape[1]]
        if isinstance(space, gym_spaces.MultiBinary):
            sizes = [2] * int(np.prod(space.shape))
            if logits.shape[1] == len(sizes):
                logits = np.stack([np.zeros_like(logits), logits], axis=2).reshape(len(logits), -1)
        if masks is not None:
            logits = np.where(masks, logits, -1e8)
        components = np.split(logits, np.cumsum(sizes)[:-1], axis=1)
        if self.deterministic:
            return Categorical([epsilon_greedy(component, 0.0) for component in components])
        return Categorical([special.softmax(component, axis=1) for component in components])

    def _continuous(self, head: networks.Head, context: Context) -> Distribution:
        bounds, squashed = Bounds.of(self.model.action_space), self.model.policy.squash_output
        std, latent = head.std, head.sde_latent

        def executed(actions: Array) -> Array:
            if not squashed:
                return bounds.clip(actions)
            # TD3's actor ends in tanh; a stochastic one squashes after adding its noise.
            unit = actions if std is None else np.tanh(actions)
            # RecurrentPPO trains without rescaling a squashed action.
            return bounds.clip(unit) if networks.is_recurrent(self.model.policy) else bounds.from_unit(unit)

        if self.deterministic or std is None:
            return WithoutDensity(lambda rng: executed(head.mean))
        if latent is not None:
            held_for = self.sde_noise_lasts
            return WithoutDensity(
                lambda rng: executed(head.mean + noise.sde_noise(latent, std, held_for, context, rng))
            )
        return (SquashedGaussian if squashed else ClippedGaussian)(head.mean, std, bounds)

    @property
    def sde_noise_lasts(self) -> float:
        """The steps for which training keeps one gSDE noise matrix."""
        frequency = self.model.sde_sample_freq if self.model.sde_sample_freq > 0 else math.inf
        if not hasattr(self.model, "train_freq"):
            return min(frequency, float(self.model.n_steps))
        steps, unit = self.model.train_freq
        return min(frequency, float(steps) if unit.value == "step" else math.inf)


def _accepts(own: Any, given: Any) -> bool:
    """Whether a network built for ``own`` can take observations from ``given``."""
    if isinstance(own, gym_spaces.Dict) and isinstance(given, gym_spaces.Dict):
        return set(own) == set(given) and all(_accepts(own[key], given[key]) for key in own)
    if isinstance(own, gym_spaces.Box) and isinstance(given, gym_spaces.Box):
        transposed = (*own.shape[1:], own.shape[0]) if is_image_space(own) else None
        return given.shape in (own.shape, transposed)
    return bool(own == given)
