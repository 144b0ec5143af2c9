"""Minimise a loss of the user's own by Local SGD, with intervals for the minimum."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from sb3_obi.common.arrays import Array, finite, numeric
from sb3_obi.federated.rounds import HALF, MAIN, STEP_SHARES, Path, Round, Schedule, random_offset, shares
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.inference.solver import LinearEstimate
from sb3_obi.lsa.step_sizes import Polynomial, StepSize
from sb3_obi.runs.workers import Workers

Gradient = Callable[[Array, np.random.Generator], ArrayLike]
_DEFAULT_STEP = Polynomial(0.1)
"""It is stable from the first round for any curvature up to 20."""


@dataclass(frozen=True)
class _GradientClient:
    """A client that follows a stochastic gradient. Its three runs draw the same samples."""

    gradient: Gradient
    seed: list[Any]

    def train(self, thetas: Array, turn: Round) -> tuple[Array, Array]:
        for run, share in enumerate(STEP_SHARES):
            theta = thetas[:, run].copy()
            rng = np.random.default_rng([*self.seed, turn.number])
            for _ in range(turn.n_steps):
                slope = numeric("a gradient", self.gradient(theta, rng))
                if slope.shape != theta.shape:
                    raise ValueError(f"a gradient must have theta's shape, {theta.shape}, got {slope.shape}")
                theta = theta - share * turn.alpha * slope
            thetas[:, run] = theta
        return thetas, np.zeros(0)


@dataclass(frozen=True)
class LocalSGD:
    """The result of ``local_sgd``."""

    path: Path
    rule: IntervalRule

    @property
    def theta(self) -> torch.Tensor:
        """The parameters, averaged over the rounds after the burn-in."""
        return torch.tensor(self.path.means[:, MAIN], device="cpu")

    def estimate(self, c: ArrayLike) -> LinearEstimate:
        """Estimate the sum of the parameters weighted by ``c``, with an interval."""
        path, vector = self.path, finite("c", c)
        if vector.shape != path.start.shape:
            raise ValueError(f"c must have shape {path.start.shape}, got {vector.shape}")
        with np.errstate(all="ignore"):
            distance = float(np.linalg.norm(vector) * np.linalg.norm(path.means[:, MAIN] - path.start))
            fit = path.fit(path.thetas @ vector, float(vector @ path.means[:, HALF]), path.remembered(vector), distance)
            interval, note = fit.interval(self.rule)
            spread = self.rule.std_error(fit.deviations, fit.n_effective)
        return LinearEstimate(fit.value, interval.lower, interval.upper, spread, torch.zeros(0, device="cpu"), note)


def local_sgd(
    gradients: Sequence[Gradient],
    theta0: ArrayLike,
    *,
    n_rounds: int = 200,
    local_steps: int = 10,
    growth: float = 0.0,
    step_size: StepSize = _DEFAULT_STEP,
    client_weights: ArrayLike | None = None,
    confidence_level: float = 0.95,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Executor | None = None,
) -> LocalSGD:
    """Minimise the clients' weighted sum of losses, which must be smooth and strongly convex.

    The keywords are those of ``evaluate_federated``.

    :param gradients: For each client, ``gradient(theta, rng)`` on a sample drawn with ``rng`` alone
    """
    if not (isinstance(gradients, Sequence) and all(map(callable, gradients))):
        raise TypeError("gradients must be a list of functions of theta and rng, one for each client")
    start = finite("theta0", theta0).astype(np.float64)
    if start.ndim != 1 or not len(start):
        raise ValueError(f"theta0 must have shape (d,), got {start.shape}")
    schedule = Schedule(n_rounds, local_steps, growth, step_size)
    weights = shares(client_weights, len(gradients))
    rule = IntervalRule("random_scaling", confidence_level, local_steps=schedule.averaged_steps)
    entropy = np.random.SeedSequence(seed).entropy
    clients = [_GradientClient(gradient, [entropy, 3, number]) for number, gradient in enumerate(gradients)]
    return LocalSGD(Path.run(clients, weights, start, random_offset(start), schedule, Workers(n_jobs, executor)), rule)
