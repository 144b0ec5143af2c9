"""Estimate the covariance of some estimates from their deviations, as each kind of interval defines it."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.inference import random_scaling
from sb3_obi.lsa.path import segment_lengths
from sb3_obi.lsa.weights import Clusters, Segments, Weights

SCHEME_OF_KIND: dict[str, type[Weights]] = {
    **dict.fromkeys(("auto", "quantile", "se", "anytime"), Weights),
    "plugin": Clusters,
    **dict.fromkeys(("batch_means", "random_scaling"), Segments),
}
N_BATCHES = 20
"""The batches of batch means. More would be shorter, and so more correlated; fewer would widen the t quantile."""
_SMOOTHED_SEGMENTS = 9
"""How many neighbouring segments are pooled to tell the level of noise, since one segment gives only one sample."""


@dataclass(frozen=True)
class Spread:
    """The estimated covariance of some estimates, with what is needed to turn it into an interval or a test.

    :param covariance: For random scaling it is that of batch means, since ``scale`` is not a variance
    :param freedom: The degrees of freedom of ``covariance``, or for random scaling of the path
    :param scale: The matrix that random scaling divides by; None for other kinds
    :param local_steps: The number of steps in each round, if the path is that of Local SGD
    """

    covariance: Array
    freedom: float
    scale: Array | None = None
    local_steps: tuple[int, ...] = ()

    @classmethod
    def of(cls, kind: str, deviations: Array, n_effective: float, n_steps: int) -> "Spread":
        """Return the spread of ``deviations``, (estimates, columns). A column is a replicate, cluster or segment."""
        scheme, n_columns = SCHEME_OF_KIND[kind], deviations.shape[1]
        if scheme.has_ensemble:
            # The spread is itself an estimate, from finitely many blocks and replicates.
            freedom = 1 / (1 / max(n_effective - 1, 1e-9) + 1 / (n_columns - 1))
            return cls(np.atleast_2d(np.cov(deviations)), freedom)
        sums = deviations / math.sqrt(n_columns)
        used = np.flatnonzero(deviations.any(axis=0))
        if len(used) < 2:
            return cls(np.zeros((len(sums),) * 2), n_effective - 1)
        if not scheme.is_path:
            return cls(np.atleast_2d(np.cov(sums[:, used])) * len(used), min(n_effective, len(used)) - 1)

        # Leading segments that are all zero hold the burn-in, or data that were not used.
        lengths = segment_lengths(n_steps)[used[0] :]
        sums, lengths = sums[:, used[0] :][:, lengths > 0], lengths[lengths > 0]
        batch = ((np.cumsum(lengths) - lengths / 2) * N_BATCHES // lengths.sum()).astype(np.int64)
        members = (batch[:, None] == np.unique(batch)).astype(float)
        shares = lengths @ members / lengths.sum()
        errors = sums @ members - np.outer(sums.sum(axis=1), shares)
        covariance = (errors / shares) @ errors.T / max(len(shares) - 1, 1)
        if kind == "batch_means":
            return cls(covariance, min(n_effective, len(shares), len(used), _evenness(sums, lengths)) - 1)
        return cls(
            covariance,
            min(n_effective, len(used), 2 * _evenness(sums, lengths)) - 1,
            random_scaling.scale_of_segments(sums, lengths),
        )

    @classmethod
    def of_rounds(cls, errors: Array, local_steps: tuple[int, ...]) -> "Spread":
        """Return the spread of Local SGD, from each round's deviation from their mean, (estimates, rounds)."""
        sums = [batch.sum(axis=1) / len(local_steps) for batch in np.array_split(errors, N_BATCHES // 2, axis=1)]
        scale = random_scaling.scale_of_rounds(errors, np.array(local_steps))
        return cls(np.atleast_2d(np.cov(sums, rowvar=False)) * len(sums), len(sums) - 1, scale, local_steps)

    def half_width(self, tail: float) -> float:
        """Return the half-width of the first estimate's interval, which misses on each side with chance ``tail``."""
        if self.local_steps and self.scale is not None:
            return random_scaling.critical_value_of_rounds(2 * tail, self.local_steps) * math.sqrt(self.scale[0, 0])
        student = -special.stdtrit(max(self.freedom, 1), tail)
        if self.scale is None:
            return float(student * np.sqrt(self.covariance[0, 0]))
        # A path of few independent pieces is rougher than the Brownian one that the critical value is for.
        roughness = student / -special.ndtri(tail)
        return float(random_scaling.critical_value(2 * tail) * roughness * np.sqrt(self.scale[0, 0]))

    def wald_test(self, errors: Array) -> tuple[float, float]:
        """Return the statistic and p-value for the hypothesis that these errors are noise."""
        k = len(errors)
        matrix = self.covariance if self.scale is None else self.scale
        sizes = np.sqrt(np.diag(matrix))
        if self.freedom < k or not sizes.all() or np.linalg.matrix_rank(matrix / np.outer(sizes, sizes)) < k:
            raise ValueError("the restrictions are redundant, or the data are too few to test so many")
        statistic = float(errors @ np.linalg.solve(matrix, errors))
        if self.scale is not None:
            draws = random_scaling.joint_statistics(k)
            return statistic, float((np.sum(draws >= statistic) + 1) / (len(draws) + 1))
        # Hotelling's T² has a scaled F distribution.
        rest = self.freedom - k + 1
        return statistic, float(special.fdtrc(k, rest, statistic * rest / (k * self.freedom)))


def _evenness(sums: Array, lengths: Array) -> float:
    """Return how many batches the noise is spread over. It is fewer if the behaviour changed along the path."""
    places = np.arange(len(lengths))
    is_near = np.abs(places[:, None] - places) <= _SMOOTHED_SEGMENTS // 2
    noise = (is_near @ sums[0] ** 2) / (is_near @ lengths)
    return float(2 * N_BATCHES * (noise @ lengths) ** 2 / (noise**2 @ lengths * lengths.sum() + 1e-300))
