"""An SB3 model as a policy."""

import math
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi.common import sb3_internals, spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import (
    Bounds,
    Categorical,
    ClippedGaussian,
    Distribution,
    PointMass,
    SquashedGaussian,
    WithoutDensity,
    epsilon_greedy,
)
from sb3_obi.policies.sb3 import loading, networks, noise, plain_mlp, statistics
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.sb3.normalization import Normalizer
from sb3_obi.policies.sb3.own_methods import OwnMethods
from sb3_obi.policies.sb3.zoo import ZooRun

Statistics = VecNormalize | AnyPath | Literal[False] | None

READ, ASKED, OPAQUE = range(3)
"""Where a model's action probabilities come from: its network's outputs, calls of its own methods, or nowhere."""
_CAVEATS = {
    ASKED: "The model chooses actions in its own way, so it was run through its own methods.",
    OPAQUE: "The model chooses actions in its own way, with unknown probabilities, so only its own steps speak for it.",
}
_N_TRIED = 64
"""The random observations on which ``predict`` is compared with the network. A few may differ by broken ties."""


class ModelPolicy(Policy):
    """A policy that acts as an SB3 model's ``predict`` does, with the weights as they are at each call.

    It takes the env's own observations, and normalises them itself if the model was trained under VecNormalize.

    >>> evaluate(ModelPolicy(PPO("MlpPolicy", "CartPole-v1")), "CartPole-v1", n_steps=1000).bounded
    True

    :param model_or_path: A model, or the path of a saved one. Loading runs code from the file
    :param deterministic: As in ``predict``
    :param vec_normalize: The VecNormalize, or its saved file, that the model was trained under. By default
        the model's own, or a file beside it that was saved with it. False for none
    :param fallback: Statistics to use if the model needs some and has none
    """

    model: Any

    def __init__(
        self,
        model_or_path: BaseAlgorithm | AnyPath,
        deterministic: bool = False,
        vec_normalize: Statistics = None,
        *,
        fallback: VecNormalize | None = None,
    ) -> None:
        path = model_or_path if isinstance(model_or_path, str | os.PathLike) else None
        model = model_or_path if path is None else loading.load_model(path)
        if not isinstance(model, BaseAlgorithm):
            raise TypeError(f"model_or_path must be an SB3 model or a path, got {type(model).__name__}")
        if not networks.is_readable(model.policy):
            raise ValueError(
                f"{type(model).__name__} has no torch policy of a kind that can be evaluated; "
                "for a model such as SBX's, use sb3_obi.EvalCallback, or write it as a Policy"
            )
        self.model = model
        self.deterministic = deterministic
        self.zoo_run = None if path is None else ZooRun.beside(path)
        self.own = OwnMethods(model)
        self.heeds_masks = True
        self._access: int | None = None
        self._runner: Callable[[Batch, Context], networks.Output] | None = None
        attached = model.get_vec_normalize_env()
        # A trained model that was loaded into a new VecNormalize has lost the statistics that it needs.
        loaded = model.num_timesteps > 0 and sb3_internals.last_observations(model) is None
        lost = loaded and attached is not None and statistics.is_fresh(attached, model)
        self._follows_model = vec_normalize is None and attached is not None and not lost
        self._progress: tuple[int, float] | None = None
        self._normalizer = Normalizer.of(self._find_statistics(vec_normalize, path, fallback or attached))
        self.normalizer()

    def _find_statistics(
        self, given: Statistics, path: AnyPath | None, fallback: VecNormalize | None
    ) -> VecNormalize | None:
        if given is None and not self._follows_model:
            return statistics.training_statistics(self.model, path, self.zoo_run, fallback)
        if isinstance(given, str | os.PathLike):
            return statistics.load_statistics(given)
        if given and not isinstance(given, VecNormalize):
            raise TypeError(f"vec_normalize must be a VecNormalize or a path, got {type(given).__name__}")
        return given or None

    def normalizer(self) -> Normalizer:
        """Return the function that scales observations for the network."""
        # Follow the statistics only while this model trains: another may go on to use the same env.
        progress = (self.model.num_timesteps, self.model.start_time)
        if self._follows_model and progress != self._progress:
            self._normalizer = Normalizer.of(self.model.get_vec_normalize_env())
            self._progress = progress
        return self._normalizer

    def __getstate__(self) -> dict[str, Any]:
        # The model may be pickled without its env, so take the latest statistics now.
        self.normalizer()
        return vars(self) | {"_runner": None}

    @contextmanager
    def fixed_layers(self) -> Iterator[None]:
        """Inspect the network's layers once for the whole block, and not at each call. The weights may still change."""
        self._runner = plain_mlp.runner(self.model.policy)
        try:
            yield
        finally:
            self._runner = None

    def _run(self, normalized: Batch, context: Context) -> networks.Output:
        return (self._runner or plain_mlp.runner(self.model.policy))(normalized, context)

    @property
    def markov(self) -> bool:
        # Frames that are stacked after normalising depend on the episode's age, which says which of them are padding.
        is_stacked = self._normalizer.precedes_stack(self.model.observation_space)
        remembers = is_stacked or networks.is_recurrent(self.model.policy)
        return not remembers and (self.deterministic or not self.model.use_sde)

    @property
    def uses_masks(self) -> bool:
        return self.heeds_masks and networks.takes_masks(self.model)

    @property
    def caveat(self) -> str | None:
        return _CAVEATS.get(self.access)

    @property
    def access(self) -> int:
        """Where the action probabilities come from: READ, ASKED or OPAQUE."""
        if self._access is None:
            self._access = self._tried_access()
        return self._access

    def _tried_access(self) -> int:
        """Find ``access`` by comparing the network's outputs with the model's own actions on random observations."""
        space = self.model.observation_space
        n = min(_N_TRIED, spaces.rows_per_batch(space))
        observations = spaces.unpack(space, spaces.examples(space, n))
        # Every row starts an episode, so a recurrent policy's memory is never read.
        context = Context(None, np.arange(n), np.ones(n, bool))
        greedy = None
        if not sb3_internals.is_customised(self.model):
            greedy = self._from_network(observations, context, True).sample(np.random.default_rng(0))
        if self.own.draws_when_deterministic(observations, context):
            return OPAQUE
        if greedy is not None:
            predicted = self.own.actions(observations, context, deterministic=True)
            # Rounding may break a tie either way.
            if np.isclose(greedy, predicted, rtol=1e-3, atol=1e-4).mean() > 0.95:
                return READ
        known = self._is_greedy() or self.own.output(observations, context) is not None
        return ASKED if known and not networks.is_recurrent(self.model.policy) else OPAQUE

    def bind(self, observation_space: Space, action_space: Space) -> "ModelPolicy":
        own = self.model.observation_space
        if not _accepts(own, observation_space) or not spaces.are_alike(self.model.action_space, action_space):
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
            checksum = zlib.crc32(
                tensor.cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().data, checksum
            )
        return checksum

    def _settings(self) -> tuple[object, ...]:
        """Return all that decides the actions besides the weights and the statistics. Saved files hold its hash."""
        return self.deterministic, self._epsilon()

    def _epsilon(self) -> float:
        return 0.0 if self.deterministic else float(getattr(self.model, "exploration_rate", 0.0))

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        space = self.model.action_space
        normalized = self.normalizer()(observations, context.ages)
        distribution = self.distribution(normalized, context, for_sampling=True)
        return distribution.sample(rng).reshape(-1, *space.shape).astype(space.dtype)

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        distribution = self.distribution(self.normalizer()(observations, context.ages), context)
        return distribution.log_prob(np.reshape(actions, (len(actions), -1)))

    def scores(self, normalized: Batch, context: Context) -> Array:
        """Return a score for each Discrete action, which is highest for the deterministic one."""
        if self.access == READ:
            return self._run(normalized, context).mean
        return np.asarray(self.own.actions(normalized, context, True) == np.arange(self.model.action_space.n), float)

    def distribution(self, normalized: Batch, context: Context, for_sampling: bool = False) -> Distribution:
        """Return the distribution of actions for observations that are already normalised.

        :param for_sampling: The caller will only draw from it, so it need not have a density
        """
        if self.access == READ:
            return self._from_network(normalized, context, self.deterministic)
        if self._is_greedy() and self.access == ASKED:
            return self._around_greedy(normalized, context)
        if self._is_greedy():
            return WithoutDensity(lambda rng: self._around_greedy(normalized, context, _seed(rng)).sample(rng))
        if self.access == ASKED and (self.model.use_sde or not for_sampling):
            if output := self.own.output(normalized, context):
                return self._from_output(output, context, False)
            self._access = OPAQUE
        return WithoutDensity(lambda rng: self._own_sample(normalized, context, rng))

    def _own_sample(self, normalized: Batch, context: Context, rng: np.random.Generator) -> Array:
        if self.model.use_sde:
            raise ValueError("this model's gSDE noise cannot be drawn afresh; evaluate it with deterministic=True")
        return self.own.actions(normalized, context, False, _seed(rng))

    def _is_greedy(self) -> bool:
        """Return whether the policy takes the deterministic action, but for a chance of ε."""
        has_no_noise = not hasattr(sb3_internals.actor_of(self.model.policy), "action_dist")
        return self.deterministic or (has_no_noise and sb3_internals.is_stock(self.model.predict))

    def _around_greedy(self, normalized: Batch, context: Context, seed: int = 0) -> Distribution:
        """Return the distribution that takes the model's own deterministic action, but for a chance of ε."""
        greedy, space = self.own.actions(normalized, context, True, seed), self.model.action_space
        if isinstance(space, gym_spaces.Box):
            return PointMass(greedy)
        codes = [1.0 * (chosen[:, None] == np.arange(n)) for chosen, n in zip(greedy.T, _sizes(space), strict=True)]
        return Categorical([epsilon_greedy(code, self._epsilon()) for code in codes])

    def _from_network(self, normalized: Batch, context: Context, deterministic: bool) -> Distribution:
        output = self._run(normalized, context)
        if np.isnan(output.mean).any():
            raise ValueError("the policy's network gives NaN; check its weights and the observations")
        return self._from_output(output, context, deterministic)

    def _from_output(self, output: networks.Output, context: Context, deterministic: bool) -> Distribution:
        if isinstance(self.model.action_space, gym_spaces.Box):
            return self._continuous(output, context, deterministic)
        if networks.q_network(self.model.policy):
            epsilon = 0.0 if deterministic else self._epsilon()
            return Categorical([epsilon_greedy(output.mean, epsilon, masks=context.action_masks)])
        return self._discrete(output.mean, context.action_masks, deterministic)

    def _discrete(self, logits: Array, masks: Array | None, deterministic: bool) -> Distribution:
        sizes = _sizes(self.model.action_space)
        if logits.shape[1] < sum(sizes):
            # A binary action has one logit, so its other choice is given a logit of zero.
            logits = np.stack([np.zeros_like(logits), logits], axis=2).reshape(len(logits), -1)
        if masks is not None:
            # This is the logit that sb3-contrib gives a masked action.
            logits = np.where(masks, logits, -1e8)
        components = [logits[:, first:last] for first, last in pairwise([0, *accumulate(sizes)])]
        if deterministic:
            return Categorical([epsilon_greedy(component, 0.0) for component in components])
        return Categorical([_softmax(component) for component in components])

    def _continuous(self, output: networks.Output, context: Context, deterministic: bool) -> Distribution:
        bounds = Bounds.of(self.model.action_space)
        squashed = self.model.policy.squash_output
        std, latent = output.std, output.sde_latent

        def executed(actions: Array) -> Array:
            if not squashed:
                return bounds.clip(actions)
            # TD3's actor ends in tanh; a stochastic one squashes after adding its noise.
            unit = actions if std is None else np.tanh(actions)
            # RecurrentPPO trains without rescaling a squashed action.
            return bounds.clip(unit) if networks.is_recurrent(self.model.policy) else bounds.from_unit(unit)

        if deterministic or std is None:
            return PointMass(executed(output.mean))
        if latent is not None:
            held_for = self.sde_noise_lasts
            return WithoutDensity(
                lambda rng: executed(output.mean + noise.sde_noise(latent, std, held_for, context, rng))
            )
        return (SquashedGaussian if squashed else ClippedGaussian)(output.mean, std, bounds)

    @property
    def sde_noise_lasts(self) -> float:
        """The number of steps for which training keeps one gSDE noise matrix."""
        frequency = self.model.sde_sample_freq if self.model.sde_sample_freq > 0 else math.inf
        if not hasattr(self.model, "train_freq"):
            return min(frequency, float(self.model.n_steps))
        steps, unit = self.model.train_freq
        return min(frequency, float(steps) if unit.value == "step" else math.inf)


def _softmax(logits: Array) -> Array:
    # NumPy reduces slowly along a short last axis, so the actions are put on the first.
    by_action = np.ascontiguousarray(logits.T)
    odds = np.exp(by_action - by_action.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0)).T


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def _sizes(space: Any) -> list[int]:
    """Return the number of choices in each component of a discrete action."""
    if isinstance(space, gym_spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return list(space.nvec.flat) if isinstance(space, gym_spaces.MultiDiscrete) else [space.n]


def _accepts(own: Space, given: Space) -> bool:
    """Return whether a network built for the space ``own`` can take observations from ``given``."""
    if isinstance(own, gym_spaces.Dict) and isinstance(given, gym_spaces.Dict):
        return set(own) == set(given) and all(_accepts(own[key], given[key]) for key in own)
    if isinstance(own, gym_spaces.Box) and isinstance(given, gym_spaces.Box):
        transposed = (*own.shape[1:], own.shape[0]) if is_image_space(own) else None
        return given.shape in (own.shape, transposed)
    return spaces.are_alike(own, given)
