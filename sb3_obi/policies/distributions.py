"""Action distributions in NumPy, in the env's own units.

A continuous action is scored as it was executed. Clipping and float32 ``tanh`` both put mass on the
bounds, so an action on a bound gets that mass and any other gets a density. Every distribution uses the
same rule, which makes ratios between different kinds of policy valid.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from scipy import special

from sb3_obi.common.arrays import Array

_EDGE = 5e-5
"""The share of an action's range, at each end, that counts as the bound. It absorbs the rounding of float32."""


class Distribution(ABC):
    """One distribution of actions for each row of a batch. Actions have the shape (n, components)."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def log_prob(self, actions: Array) -> Array: ...


@dataclass(frozen=True)
class Categorical(Distribution):
    """Discrete actions with independent components, each of which has an (n, choices) array of probabilities."""

    probabilities: list[Array]

    def sample(self, rng: np.random.Generator) -> Array:
        cumulative = [p.cumsum(axis=1) for p in self.probabilities]
        return np.array([(c <= rng.random((len(c), 1)) * c[:, -1:]).sum(axis=1) for c in cumulative]).T

    def log_prob(self, actions: Array) -> Array:
        rows, chosen = np.arange(len(actions)), actions.astype(np.int64).T
        with np.errstate(divide="ignore"):
            return np.asarray(sum(np.log(p[rows, a]) for p, a in zip(self.probabilities, chosen, strict=True)))


def epsilon_greedy(scores: Array, epsilon: float | Array, ties: str = "first", masks: Array | None = None) -> Array:
    """Return ε-greedy action probabilities for (n, actions) scores. ``epsilon`` is a number, or one for each row."""
    uniform: float | Array = 1 / scores.shape[1]
    if masks is not None:
        scores = np.where(masks, scores, -np.inf)
        uniform = masks / masks.sum(axis=1, keepdims=True)
    # NumPy reduces slowly over a short axis, so the maximum is looked up from the argmax.
    first = scores.argmax(axis=1)[:, None]
    top = np.take_along_axis(scores, first, axis=1)
    greedy = np.arange(scores.shape[1]) == first
    if ties == "uniform":
        greedy = (scores == top) / np.maximum((scores == top).sum(axis=1, keepdims=True), 1)
    epsilon = np.reshape(epsilon, (-1, 1))
    probabilities = epsilon * uniform + (1 - epsilon) * greedy
    return np.where(np.isnan(top), np.nan, probabilities)


@dataclass
class WithoutDensity(Distribution):
    """Actions that can be drawn but have no known density, as when their noise depends on earlier steps."""

    draw: Callable[[np.random.Generator], Array]

    def sample(self, rng: np.random.Generator) -> Array:
        return self.draw(rng)

    def log_prob(self, actions: Array) -> Array:
        return np.full(len(actions), np.nan)


class PointMass(WithoutDensity):
    """Continuous actions that have no noise, and so no density."""

    def __init__(self, actions: Array) -> None:
        super().__init__(lambda rng: actions)
        self.actions = actions


@dataclass(frozen=True)
class Bounds:
    """The limits of a Box of actions, flattened."""

    low: Array
    high: Array

    @classmethod
    def of(cls, space: Box) -> "Bounds":
        return cls(space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64))

    @property
    def radius(self) -> Array:
        return np.asarray((self.high - self.low) / 2)

    def clip(self, actions: Array) -> Array:
        return np.asarray(np.clip(actions, self.low, self.high))

    def from_unit(self, unit: Array) -> Array:
        """Return actions in the env's units, given them on SB3's [−1, 1] scale."""
        return np.asarray(self.low + (unit + 1) * self.radius)

    def to_unit(self, actions: Array) -> Array:
        return np.asarray((actions - self.low) / self.radius - 1)


@dataclass(frozen=True)
class _Bounded(Distribution):
    """Continuous actions with independent components and Gaussian noise, kept within ``bounds``."""

    mean: Array
    std: Array
    bounds: Bounds

    @abstractmethod
    def log_density(self, x: Array) -> Array: ...

    @abstractmethod
    def _log_tail(self, x: Array, side: int) -> Array:
        """Return the log-probability of lying below ``x`` (side −1) or above it (side 1)."""

    def log_prob(self, actions: Array) -> Array:
        margin = 2 * _EDGE * self.bounds.radius
        low, high = self.bounds.low + margin, self.bounds.high - margin
        with np.errstate(divide="ignore", invalid="ignore"):
            log_probs = self.log_density(np.clip(actions, low, high))
            log_probs = np.where(actions <= low, self._log_tail(low, -1), log_probs)
            return np.asarray(np.where(actions >= high, self._log_tail(high, 1), log_probs).sum(axis=1))


class ClippedGaussian(_Bounded):
    """Gaussian actions, clipped to the bounds, as in PPO."""

    def sample(self, rng: np.random.Generator) -> Array:
        return self.bounds.clip(rng.normal(self.mean, self.std))

    def log_density(self, x: Array) -> Array:
        return np.asarray(-0.5 * ((x - self.mean) / self.std) ** 2 - np.log(self.std * np.sqrt(2 * np.pi)))

    def _log_tail(self, x: Array, side: int) -> Array:
        return np.asarray(special.log_ndtr(side * (self.mean - x) / self.std))


class SquashedGaussian(ClippedGaussian):
    """Gaussian actions passed through ``tanh``, as in SAC. ``mean`` and ``std`` are those before ``tanh``."""

    def sample(self, rng: np.random.Generator) -> Array:
        return self.bounds.from_unit(np.tanh(rng.normal(self.mean, self.std)))

    def log_density(self, x: Array) -> Array:
        unit = self.bounds.to_unit(x)
        return np.asarray(super().log_density(np.arctanh(unit)) - np.log((1 - unit**2) * self.bounds.radius))

    def _log_tail(self, x: Array, side: int) -> Array:
        return super()._log_tail(np.arctanh(self.bounds.to_unit(x)), side)


class NoisyUniform(_Bounded):
    """Uniform actions plus Gaussian noise, clipped to the bounds, as in an off-policy algorithm's warm-up."""

    def sample(self, rng: np.random.Generator) -> Array:
        uniform = rng.uniform(self.bounds.low, self.bounds.high, self.mean.shape)
        return self.bounds.clip(uniform + rng.normal(self.mean, self.std))

    def _scores(self, x: Array) -> tuple[Array, Array, Array]:
        # Without noise, the formulas would divide by zero.
        std = np.maximum(self.std, 1e-9 * self.bounds.radius)
        return (self.bounds.low + self.mean - x) / std, (self.bounds.high + self.mean - x) / std, std

    def log_density(self, x: Array) -> Array:
        low, high, _ = self._scores(x)
        return np.asarray(np.log((special.ndtr(high) - special.ndtr(low)) / (2 * self.bounds.radius)))

    def _log_tail(self, x: Array, side: int) -> Array:
        low, high, std = self._scores(x)
        mass = side * (_integrated_cdf(side * high) - _integrated_cdf(side * low))
        return np.asarray(np.log(mass * std / (2 * self.bounds.radius)))


def _integrated_cdf(z: Array) -> Array:
    return np.asarray(z * special.ndtr(z) + np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi))
