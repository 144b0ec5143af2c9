"""Linear stochastic approximation with the online bootstrap, for problems of your own."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from sb3_obi.common.arrays import Array, check_choice, check_count, finite, whole_numbers
from sb3_obi.inference.intervals import MAX_BOOTSTRAP, UNBOUNDED, IntervalRule
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Observations, Rows
from sb3_obi.lsa.scalar_gain import ScalarGain
from sb3_obi.lsa.step_sizes import StepSize, check_step_size

MAX_DIM = 4096
"""The most parameters. The matrix gain keeps and inverts a dense square matrix."""
_CHUNK = 2048
"""Steps reach the gains in chunks of this length, so that results do not depend on how the caller batched them."""
Gain = MatrixGain | ScalarGain


@dataclass(frozen=True, eq=False)
class LinearEstimate:
    """An estimate of ``cᵀθ``, a weighted sum of the solution θ with the weights c that you chose.

    Its interval is unbounded if the data do not determine that sum, or if θ overflowed.
    """

    value: float
    lower: float
    upper: float
    std_error: float
    replicates: torch.Tensor
    note: str | None = None


@dataclass(frozen=True)
class HypothesisTest:
    """The result of a Wald test."""

    statistic: float
    p_value: float


class LinearSolver:
    """Solves ``E[A_t] θ = E[b_t]`` from a stream of ``A_t = Σ_k u_k v_kᵀ`` and ``b_t = r_t u_1``.

    For linear regression, ``u = v = x`` and ``r = y``. With a scalar step size, the interval is the
    published one, and does not allow for iterates that have yet to arrive.

    >>> x, solver = np.random.default_rng(0).normal(size=(1000, 2)), LinearSolver(2)
    >>> solver.update(u=x, v=x, r=x @ [1, -2])
    >>> round(solver.estimate([0, 1]).value)
    -2

    :param step_size: None for the matrix gain; ``Polynomial`` or ``Constant`` for averaged scalar steps
    :param weights: "block" holds each bootstrap weight over a block of steps, as dependent data need;
        "step" draws one for each step
    """

    def __init__(
        self,
        dim: int,
        *,
        step_size: StepSize | None = None,
        weights: str = "block",
        interval: str = "auto",
        n_bootstrap: int = 200,
        confidence_level: float = 0.95,
        seed: int | None = None,
    ) -> None:
        check_count("dim", dim, 1, MAX_DIM)
        check_choice("weights", weights, ("block", "step"))
        check_step_size(step_size)
        self.dim = dim
        self.weights = weights
        self.rule = IntervalRule(interval, confidence_level)
        draws = self.rule.weights(seed, n_bootstrap)
        # The estimate comes from the first gain and its spread from the last, as the plug-in needs a matrix gain.
        self._gains: list[Gain] = []
        if step_size is not None:
            self._gains.append(ScalarGain(step_size.first_iterate(dim), step_size, draws))
        if step_size is None or interval == "plugin":
            self._gains.append(MatrixGain(dim, draws))
        self._pending: list[tuple[Array, ...]] = []
        self._blocks_seen: set[int] = set()
        self._turns: dict[int, int] = {}
        self.n_steps = 0

    def update(self, u: ArrayLike, v: ArrayLike, r: ArrayLike, blocks: ArrayLike | None = None) -> None:
        """Continue the stream. Bad input raises, and changes nothing.

        :param u: (n, dim) for rank one, or (n, rank, dim); ``v`` likewise
        :param r: (n,)
        :param blocks: An integer for each step; steps with the same one share a weight. By default, runs of
            steps whose length grows as the square root of the stream's
        """
        r = finite("r", r)
        if r.ndim != 1:
            raise ValueError(f"r must have shape (n,), got {r.shape}")
        u, v = self._factors("u", u, len(r)), self._factors("v", v, len(r))
        if u.shape != v.shape or (self._pending and u.shape[1] != self._pending[0][0].shape[1]):
            raise ValueError(f"u and v must keep one rank throughout, got shapes {u.shape} and {v.shape}")
        t = np.arange(self.n_steps, self.n_steps + len(r))
        numbers = np.sqrt(t).astype(np.int64) if blocks is None else whole_numbers("blocks", blocks, -(2**62), 2**62)
        if numbers.shape != r.shape:
            raise ValueError(f"blocks must have shape {r.shape}, got {numbers.shape}")
        if blocks is not None and self.rule.scheme.is_path:
            raise ValueError("blocks have no place in a path's time order; use interval='plugin' or the default")
        if blocks is not None and self.rule.kind == "plugin":
            numbers = self._in_turn(numbers)
        numbers = t if self.weights == "step" or self.rule.scheme.is_path else numbers
        # The replicates limit the degrees of freedom too, so there is no need to count far more blocks than those.
        if len(self._blocks_seen) < MAX_BOOTSTRAP:
            self._blocks_seen.update(np.unique(numbers)[:MAX_BOOTSTRAP].tolist())

        columns, first = (u, v, r, numbers), 0
        for last in range(_CHUNK - self.n_steps % _CHUNK, len(r) + 1, _CHUNK):
            _feed(self._gains, [*self._pending, tuple(column[first:last] for column in columns)])
            self._pending, first = [], last
        if first < len(r):
            self._pending.append(tuple(column[first:].copy() for column in columns))
        self.n_steps += len(r)

    def _in_turn(self, blocks: Array) -> Array:
        """Renumber the blocks in order of appearance, since numbers such as timestamps could all share a cluster."""
        position, distinct = pd.factorize(blocks)
        turns = [self._turns.setdefault(block, len(self._turns)) for block in distinct.tolist()]
        return np.array(turns, np.int64)[position]

    def _factors(self, name: str, given: ArrayLike, n: int) -> Array:
        array = finite(name, given)
        if array.ndim not in (2, 3) or (len(array), array.shape[-1]) != (n, self.dim):
            raise ValueError(f"{name} must have shape ({n}, {self.dim}) or ({n}, rank, {self.dim}), got {array.shape}")
        return array[:, None] if array.ndim == 2 else array

    def _solved(self) -> tuple[Ensemble, Callable[[Array], bool]]:
        """Return the ensemble on every step so far, and a test of whether the data determine ``cᵀθ``."""
        gains = copy.deepcopy(self._gains)
        if self._pending:
            _feed(gains, self._pending)
        first, last = gains[0], gains[-1]
        if isinstance(last, ScalarGain):
            return last.ensemble(), lambda c: True
        ensemble = last.ensemble(system := last.system())
        theta = first.ensemble().theta if isinstance(first, ScalarGain) else ensemble.theta
        return Ensemble(theta, ensemble.deviations), system.determines

    @property
    def theta(self) -> torch.Tensor:
        """The estimate of θ from every step so far."""
        return self._solved()[0].theta

    def ensemble(self) -> torch.Tensor:
        """Return the bootstrap replicates of θ, (n_bootstrap, dim)."""
        if not self.rule.scheme.has_ensemble:
            raise ValueError(f"interval={self.rule.kind!r} keeps no ensemble")
        return self._solved()[0].replicates

    def estimate(self, c: ArrayLike) -> LinearEstimate:
        """Estimate the sum of the solution's entries weighted by ``c``, with an interval."""
        vector = finite("c", c).astype(np.float64)
        if vector.shape != (self.dim,):
            raise ValueError(f"c must have shape ({self.dim},), got {vector.shape}")
        ensemble, determines = self._solved()
        rule = replace(self.rule, n_steps=self.n_steps)
        n_effective = len(self._blocks_seen)
        value, deviations = ensemble.project(vector)
        interval = rule(value, deviations, n_effective)
        if not (math.isfinite(interval.width) and interval.width > 0 and determines(vector)):
            interval = UNBOUNDED
        spread = rule.std_error(deviations, n_effective)
        return LinearEstimate(value, interval.lower, interval.upper, spread, rule.replicates(value, deviations))

    def test(self, restrictions: ArrayLike, c: ArrayLike) -> HypothesisTest:
        """Run a Wald test of ``Rθ = c``, for R of shape (k, dim), at one look."""
        if self.rule.kind == "anytime":
            raise ValueError("the test holds at one look, not at any time; use another kind of interval")
        matrix = np.atleast_2d(finite("restrictions", restrictions)).astype(np.float64)
        values = np.ravel(finite("c", c))
        if matrix.shape != (len(values), self.dim):
            raise ValueError(f"restrictions must have shape ({len(values)}, {self.dim}) to match c, got {matrix.shape}")
        ensemble, determines = self._solved()
        deviations = matrix @ ensemble.deviations.numpy()
        if not (np.isfinite(deviations).all() and all(map(determines, matrix))):
            raise ValueError("the data do not determine Rθ, or the iterates have overflowed")
        spread = replace(self.rule, n_steps=self.n_steps).spread(deviations, len(self._blocks_seen))
        return HypothesisTest(*spread.wald_test(matrix @ ensemble.theta.numpy() - values))


def _feed(gains: list[Gain], parts: Sequence[tuple[Array, ...]]) -> None:
    u, v, r, blocks = map(np.concatenate, zip(*parts, strict=True))
    left, right = (tuple(Rows.dense(side[:, k]) for k in range(side.shape[1])) for side in (u, v))
    for gain in gains:
        gain.update(Observations(left, right, r.astype(np.float64)), blocks)
