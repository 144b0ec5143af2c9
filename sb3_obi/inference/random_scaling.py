"""Random scaling (Lee, Liao, Seo and Shin, 2022): studentise an average by the path of its partial sums."""

from functools import lru_cache

import numpy as np
import scipy

from sb3_obi.common.arrays import Array

_SINES = np.sin((np.arange(2048) + 0.5) * np.pi / 4096)
"""The nodes of the midpoint rule for integrals over a quarter circle."""
_MAX_ROUNDS = 400
"""Beyond this many rounds, neighbours are pooled, since the exact quantile needs the eigenvalues of a square matrix."""
_N_DRAWS = 40_000
"""The draws behind the p-value of a joint test, which is then accurate to about 0.001 near 0.05."""


def _scale(steps: Array, widths: Array) -> Array:
    """Return ``Σ_s width_s B_s B_sᵀ``, with B the partial sums of the centred steps. It is not a variance."""
    bridge = np.cumsum(steps, axis=-1)
    return np.asarray((bridge * widths) @ bridge.T)


def scale_of_segments(sums: Array, lengths: Array) -> Array:
    """Return the paper's ``V_n / n``, from each segment's part in the average, given as (..., segments)."""
    centred = sums - np.multiply.outer(sums.sum(axis=-1), lengths / lengths.sum())
    return _scale(centred, (lengths + np.append(lengths[1:], 0)) / 2 / lengths.sum())


def scale_of_rounds(errors: Array, local_steps: Array) -> Array:
    """Return ``V_T`` of Local SGD (Li, Liang, Chang and Zhang, 2022), from each round's deviation from their mean."""
    return _scale(errors / len(local_steps), 1 / local_steps / (1 / local_steps).sum())


@lru_cache
def critical_value(error_rate: float) -> float:
    """Return the two-sided quantile of ``B(1) / √∫ bridge²``, by Craig's form of the normal tail."""

    def log_tail(q: float) -> float:
        z = q / _SINES
        return float(np.log(np.mean(np.sqrt(2 * z / -np.expm1(-2 * z)) * np.exp((q - z) / 2))) - q / 2)

    return float(scipy.optimize.brentq(lambda q: log_tail(q) - np.log(error_rate), 1e-9, 1e3))


@lru_cache
def critical_value_of_rounds(error_rate: float, local_steps: tuple[int, ...]) -> float:
    """Return the two-sided quantile for exactly these rounds, since ``critical_value`` holds only for very many."""
    groups = np.array_split(1 / np.array(local_steps), min(len(local_steps), _MAX_ROUNDS))
    h = np.sqrt([group.sum() for group in groups])
    h, elapsed = h / np.linalg.norm(h), np.cumsum([len(group) for group in groups]) / len(local_steps)
    bridge = np.outer(h, h) * (np.tri(len(h)) - elapsed[:, None])
    numerator, denominator = np.outer(h, h), bridge.T @ bridge

    def log_tail(q: float) -> float:
        *others, positive = np.linalg.eigvalsh(numerator - q**2 * denominator)
        logs = -np.log1p(np.outer(np.abs(others) / positive, _SINES**-2)).sum(axis=0) / 2
        return float(scipy.special.logsumexp(logs) - np.log(len(logs)))

    return float(scipy.optimize.brentq(lambda q: log_tail(q) - np.log(error_rate), 1e-9, 1e4, rtol=1e-8))


@lru_cache
def joint_statistics(n_restrictions: int) -> Array:
    """Return draws from the limit of the Wald statistic, which has no closed form beyond one restriction."""
    rng, n_terms = np.random.default_rng(0), 50 + 5 * n_restrictions
    # The bridge is drawn from its Karhunen-Loève series, and the mean of the terms that are left out is added back.
    sizes = 1 / (np.pi * np.arange(1, n_terms + 1))
    rest, draws = np.eye(n_restrictions) * (1 / 6 - sizes @ sizes), []
    # Drawing in batches limits the memory.
    for _ in range(100):
        terms = rng.normal(size=(_N_DRAWS // 100, n_restrictions, n_terms)) * sizes
        ends = rng.normal(size=(len(terms), n_restrictions, 1))
        draws.append((ends * np.linalg.solve(terms @ terms.mT + rest, ends)).sum(axis=(1, 2)))
    return np.concatenate(draws)
