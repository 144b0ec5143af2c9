"""How good an algorithm is, over its training seeds."""

import math
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import TypeAlias

import numpy as np
from scipy import special, stats

from sb3_obi.common.arrays import Array, check_real
from sb3_obi.core.comparison import Estimates
from sb3_obi.core.estimate import MEAN, Estimate, History, table_of
from sb3_obi.core.guards import NO_VARIATION, Cover, Fit, Guard, Pad, RareOutcome
from sb3_obi.core.returns import RATE
from sb3_obi.inference.intervals import Interval
from sb3_obi.reporting.tables import SomeRuns, runs_of
from sb3_obi.reporting.tensorboard import tag_of

Statistic: TypeAlias = Callable[..., Array]
IQM, IMPROVEMENT = "interquartile mean", "chance of improvement"
_N_RESAMPLES = 2000


@dataclass(frozen=True, repr=False)
class Aggregate:
    """
    :param mean: By algorithm; the mean over tasks of the mean over seeds
    :param iqm: By algorithm; the mean of the middle half of all its runs
    :param improvement: By pair ``(a, b)``; the chance that a run of a beats one of b on the same task
    """

    mean: Estimates
    iqm: Estimates
    improvement: dict[tuple[str, str], Estimate]

    def __iter__(self) -> Iterator[Estimate]:
        """Each pair comes once."""
        order = list(self.mean)
        pairs = (estimate for (a, b), estimate in self.improvement.items() if order.index(a) < order.index(b))
        return iter([*self.mean.values(), *self.iqm.values(), *pairs])

    def __repr__(self) -> str:
        return "\n".join(map(str, self))

    def _repr_html_(self) -> str:
        return table_of(self)


@dataclass(frozen=True)
class _Scores:
    """One algorithm's runs on one task.

    :param errors: (resamples, runs): draws of each run's own noise
    :param biases: (2, runs): how far below and above its value each run's interval allows for a bias
    """

    estimates: list[Estimate]
    values: Array
    errors: Array
    biases: Array


def aggregate(
    runs: SomeRuns,
    series: str | None = None,
    *,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    confidence_level: float = 0.95,
    seed: int | None = 0,
) -> Aggregate:
    """The statistics of Agarwal et al. (2021), with intervals for the seeds' spread and each run's own error.

    >>> learnt = [evaluate(q_learning(LAKE, seed=seed), LAKE, n_steps=2000, seed=seed) for seed in range(3)]
    >>> aggregate({"Q-learning": learnt}).mean["Q-learning"].bounded
    True

    :param runs: By algorithm: a list with one entry for each seed, or a dict of such lists by task. An entry is an
        ``Estimate``, a history or a run's folder; of those two, the last report counts
    :param series: Which of a run's curves, by its tag, such as "return/recent". By default its first
    :param ranges: By task, the scores that are scaled to 0 and 1
    """
    check_real("confidence_level", confidence_level, lambda x: 0 < x < 1, "between 0 and 1")
    rng, scores = np.random.default_rng(seed), dict[str, dict[str, _Scores]]()
    for name, tasks in (runs if isinstance(runs, Mapping) else {"runs": runs}).items():
        by_task = tasks if isinstance(tasks, Mapping) else {"": tasks}
        scores[name] = {
            task: _scores(f"{name} {task}".strip(), by_task[task], series, _range(ranges, task), rng)
            for task in sorted(by_task)
        }
    _check_alike(scores)

    def estimate(target: str, kind: str, statistic: Statistic, samples: Sequence[_Scores]) -> Estimate:
        every = [each for sample in samples for each in sample.estimates]
        fit = _fit(statistic, samples, rng)
        fit = fit.guarded(*_guards(kind, fit.value, samples))
        if unknown := next((each for each in every if not _is_known(each)), None):
            fit = fit.refusing(f"A run's own interval is not bounded on both sides. {unknown.note or ''}".strip())
        elif all(each.note == NO_VARIATION for each in every):
            fit = fit.refusing(NO_VARIATION)
        n_transitions, timestep = sum(e.n_transitions for e in every), max(e.timestep for e in every)
        metric = every[0].metric if every[0].statistic == MEAN else every[0].quantity
        blank = replace(every[0], target=target, n_transitions=n_transitions, timestep=timestep, statistic=kind)
        blank = replace(
            blank, interval="se", returns=None, share=None, local_steps=(), caveat=_caveat(samples), metric=metric
        )
        return blank.restated(confidence_level, "two-sided", fit=fit)

    samples = {name: list(tasks.values()) for name, tasks in scores.items()}
    return Aggregate(
        Estimates((name, estimate(name, MEAN, _mean, own)) for name, own in samples.items()),
        Estimates((name, estimate(name, IQM, _iqm, own)) for name, own in samples.items()),
        {
            (a, b): estimate(f"{a} > {b}", IMPROVEMENT, _improvement, samples[a] + samples[b])
            for a, b in permutations(samples, 2)
        },
    )


def _caveat(samples: Sequence[_Scores]) -> str:
    n = min(len(sample.values) for sample in samples)
    # A kind of run with this chance is absent one time in twenty.
    chance = 1 - 0.05 ** (1 / n)
    return f"From {n} seeds, which may lack a kind of run, such as a failure, that has a chance of {chance:.0%}."


def _range(ranges: Mapping[str, tuple[float, float]] | None, task: str) -> tuple[float, float]:
    if ranges is not None and not (task in ranges and ranges[task][0] < ranges[task][1]):
        raise ValueError(f"ranges must give a low and a higher score for each task, and has none for {task!r}")
    return (0, 1) if ranges is None else ranges[task]


def _scores(
    name: str, runs: SomeRuns, series: str | None, bounds: tuple[float, float], rng: np.random.Generator
) -> _Scores:
    entries = [runs] if isinstance(runs, str | os.PathLike | Estimate | History) else list(runs)
    estimates = [_last(name, [e for part in runs_of(entry) for e in part.estimates], series) for entry in entries]
    if len(estimates) < 2:
        raise ValueError(f"{name} needs the runs of at least two seeds, got {len(estimates)}")
    low, high = bounds
    errors = np.column_stack([_errors(estimate, rng) for estimate in estimates])
    values, biases = np.array([e.value for e in estimates]), np.array(list(map(_biases, estimates))).T
    return _Scores(estimates, (values - low) / (high - low), errors / (high - low), biases / (high - low))


def _last(name: str, history: list[Estimate], series: str | None) -> Estimate:
    by_tag = {tag_of(estimate): estimate for estimate in history}
    if not by_tag or series not in (None, *by_tag):
        raise ValueError(f"a run of {name} has no curve {series or 'at all'}; it has {list(by_tag)}")
    return by_tag[series or next(iter(by_tag))]


def _is_known(estimate: Estimate) -> bool:
    """A run that has never scored has no interval of its own, but its value is as sound as any other run's."""
    return math.isfinite(estimate.width) or estimate.note == NO_VARIATION


def _errors(estimate: Estimate, rng: np.random.Generator) -> Array:
    """Runs that were judged on the same seeds or the same log err together, and so do their replicates."""
    deviations = estimate.replicates.numpy() - estimate.value
    is_unseeded = estimate.returns is not None and estimate.returns.seed is None
    if not is_unseeded and len(deviations) and deviations.std() > 0:
        return np.resize(deviations, _N_RESAMPLES)
    # A band that was read from TensorBoard has only its width.
    spread = estimate.std_error or estimate.width / 2 / special.ndtri((1 + estimate.confidence_level) / 2)
    return np.asarray(rng.standard_normal(_N_RESAMPLES) * (spread if math.isfinite(spread) else 0))


def _biases(estimate: Estimate) -> tuple[float, float]:
    padded = estimate.fit.padded(Interval(0, 0))
    return padded.lower, padded.upper


def _check_alike(scores: Mapping[str, Mapping[str, _Scores]]) -> None:
    if not scores or len({tuple(tasks) for tasks in scores.values()}) > 1 or not all(scores.values()):
        raise ValueError(
            f"every algorithm needs runs on the same tasks, got { {n: list(t) for n, t in scores.items()} }"
        )
    every = (estimate for tasks in scores.values() for sample in tasks.values() for estimate in sample.estimates)
    if len(measures := sorted({f"{e.quantity} at gamma={e.gamma:g}" for e in every})) > 1:
        raise ValueError(f"the runs must measure the same thing, got the {' and the '.join(measures)}; see series=")


def _mean(*tasks: Array, axis: int = -1) -> Array:
    return np.asarray(np.mean([task.mean(axis) for task in tasks], axis=0))


def _iqm(*tasks: Array, axis: int = -1) -> Array:
    return np.asarray(stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis))


def _improvement(*tasks: Array, axis: int = -1) -> Array:
    """The first half are one algorithm's, and the rest the other's. A tie counts half."""
    pairs = zip(tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :], strict=True)
    chances = [
        stats.mannwhitneyu(a, b, axis=axis, method="asymptotic").statistic / a.shape[axis] / b.shape[axis]
        for a, b in pairs
    ]
    return np.asarray(np.mean(chances, axis=0))


def _fit(statistic: Statistic, samples: Sequence[_Scores], rng: np.random.Generator) -> Fit:
    """Seeds are resampled within each task. Their spread holds each run's own noise, but not noise that runs share.

    With n seeds the bootstrap's variance is short by ``(n − 1) / n``, and is itself uncertain. So it is scaled up, and
    the t quantile has Satterthwaite's degrees of freedom. Percentiles alone cover far too seldom with five seeds.
    """
    values, sizes = [sample.values for sample in samples], np.array([len(sample.values) for sample in samples])
    with np.errstate(all="ignore"), warnings.catch_warnings():
        # SciPy warns of runs that all have one score.
        warnings.simplefilter("ignore")
        value = float(statistic(*values))
        resampled = stats.bootstrap(values, statistic, n_resamples=_N_RESAMPLES, method="percentile", random_state=rng)
        together = statistic(*(sample.values + sample.errors for sample in samples))
        apart = statistic(*(sample.values + rng.permuted(sample.errors, axis=0) for sample in samples))
        # The chance of improvement has two sides, so the least and the most come from opposite biases.
        n_first = len(samples) // 2 if statistic is _improvement else len(samples)
        lowest, highest = (
            float(statistic(*(each.values + each.biases[end ^ (k >= n_first)] for k, each in enumerate(samples))))
            for end in (0, 1)
        )
    spread = resampled.bootstrap_distribution - resampled.bootstrap_distribution.mean()
    own = together - together.mean()
    shared = own * math.sqrt(max(1 - apart.var() / (together.var() + 1e-300), 0))
    deviations = (spread + shared) * math.sqrt(sizes.min() / (sizes.min() - 1))
    guards = (
        Cover(Fit(value, own, math.inf), "Widened to the runs' own noise, as the seeds happen to agree more closely."),
        Pad(value - lowest, highest - value, "Widened for the bias that the runs' own intervals allow for."),
    )
    variances = np.array([each.var(ddof=1) for each in values]) / sizes + 1e-100
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return Fit(
        value, deviations, round(freedom + 1, 6), guards, origin=(zlib.crc32(np.concatenate(values).tobytes()), 0)
    )


def _guards(kind: str, value: float, samples: Sequence[_Scores]) -> list[Guard]:
    """Where one algorithm has won every time, no resample shows that it could lose."""
    if kind != IMPROVEMENT:
        return []
    half = len(samples) // 2
    n_runs = min(sum(len(sample.values) for sample in side) for side in (samples[:half], samples[half:]))
    return [
        RareOutcome(value, n_runs, value, 1 - value, note="Widened for a kind of run that so few seeds may lack."),
        RATE,
    ]
