"""Schedules of scalar step sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3_obi.common.arrays import Array, check_count, check_real, finite


def _check_positive(name: str, value: float) -> None:
    check_real(name, value, lambda x: 0 < x < math.inf, "above 0")


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """The options that every schedule of step sizes shares.

    :param burn_in: Iterates left out of the Polyak-Ruppert average
    :param step_ratio: κ: the gradient methods step their second vector by κ times the step size
    :param theta0: The first iterate; zero by default
    :param extrapolate: Also run at twice the step size, and take ``2θ(α) − θ(2α)``. This Richardson-Romberg
        extrapolation cancels a constant step's bias to first order. The larger step must be stable too
    """

    burn_in: int = 0
    step_ratio: float = 1.0
    theta0: Sequence[float] | None = None
    extrapolate: bool = False

    def __post_init__(self) -> None:
        check_count("burn_in", self.burn_in, 0)
        _check_positive("step_ratio", self.step_ratio)
        if self.theta0 is not None:
            object.__setattr__(self, "theta0", tuple(finite("theta0", self.theta0).ravel().tolist()))

    def __call__(self, t: Array) -> Array:
        """Return the step sizes at steps ``t``, counted from 1."""
        raise NotImplementedError

    def first_iterate(self, dim: int) -> Array:
        """Return ``theta0`` as a vector of length ``dim``."""
        if self.theta0 is None:
            return np.zeros(dim)
        if len(self.theta0) != dim:
            raise ValueError(f"theta0 must have one entry per parameter, {dim}, got {len(self.theta0)}")
        return np.array(self.theta0, dtype=np.float64)


def check_step_size(given: object, optional: bool = True) -> None:
    if not (isinstance(given, StepSize) or (optional and given is None)):
        raise TypeError(f"step_size must be {'None, ' * optional}Polynomial(...) or Constant(...), got {given!r}")


@dataclass(frozen=True)
class Polynomial(StepSize):
    """A shrinking step size, ``α_t = alpha0 · (t + t0)^(−eta)``."""

    alpha0: float = 1.0
    eta: float = 2 / 3
    t0: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_positive("alpha0", self.alpha0)
        check_real("eta", self.eta, lambda x: 0.5 < x < 1, "between 0.5 and 1, both excluded")
        check_count("t0", self.t0, 0)
        if self.extrapolate:
            raise ValueError("extrapolate needs a Constant step: a shrinking one has no lasting bias to cancel")

    def __call__(self, t: Array) -> Array:
        return np.asarray(self.alpha0 * (t + self.t0) ** -self.eta)


@dataclass(frozen=True)
class Constant(StepSize):
    """A constant step size. With Markov noise, the averaged iterate keeps a bias of order ``alpha``."""

    alpha: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_positive("alpha", self.alpha)

    def __call__(self, t: Array) -> Array:
        return np.full(len(t), float(self.alpha))
