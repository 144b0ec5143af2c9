"""Estimate how good an algorithm is, over its training seeds and tasks."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import combinations, permutations
from typing import Any

import numpy as np
from scipy import special, stats

from sb3_obi.common.arrays import Array, check_real
from sb3_obi.core.comparison import Estimates
from sb3_obi.core.display import sentences
from sb3_obi.core.estimate import MEAN, Estimate, History, table_of
from sb3_obi.core.guards import NO_VARIATION, Cover, Fit, Pad, RareOutcome
from sb3_obi.core.returns import RATE
from sb3_obi.inference.intervals import Interval
from sb3_obi.reporting.tables import SomeRuns, runs_of
from sb3_obi.reporting.tensorboard import tag_of

IQM, IMPROVEMENT = "interquartile mean", "chance of improvement"
_N_RESAMPLES = 2000
"""So many resamples give a standard error to within about 2%."""


@dataclass(frozen=True, repr=False)
class Aggregate:
    """The result of ``aggregate``.

    :param mean: For each algorithm, the mean over tasks of the mean over seeds
    :param iqm: For each algorithm, the mean of the middle half of all its runs
    :param improvement: For each pair ``(a, b)``, the chance that a run of a beats one of b on the same task
    """

    mean: Estimates
    iqm: Estimates
    improvement: dict[tuple[str, str], Estimate]

    def __iter__(self) -> Iterator[Estimate]:
        """Yield every estimate, with each pair of algorithms in one order only."""
        pairs = (self.improvement[pair] for pair in combinations(self.mean, 2))
        return iter([*self.mean.values(), *self.iqm.values(), *pairs])

    def __repr__(self) -> str:
        return "\n".join(map(str, self))

    def _repr_html_(self) -> str:
        return table_of(self)


@dataclass(frozen=True)
class _Scores:
    """One algorithm's runs on one task.

    :param errors: Draws of each run's own noise, of shape (resamples, runs)
    :param biases: The lowest and highest bias that each run's interval allows for, of shape (2, runs)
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
    """Estimate each algorithm's mean, interquartile mean and chance of improvement (Agarwal et al., 2021).

    The intervals allow for the spread of the seeds and for each run's own error.

    >>> learnt = [evaluate(q_learning(LAKE, seed=seed), LAKE, n_steps=2000, seed=seed) for seed in range(3)]
    >>> aggregate({"Q-learning": learnt}).mean["Q-learning"].bounded
    True

    :param runs: For each algorithm, a list with an entry for each seed, or a dict of such lists by task. An entry is an
        ``Estimate``, a history or a run's folder; of those two, the last report counts
    :param series: The tag of the curve to use, such as "return/recent". By default it is each run's first
    :param ranges: For each task, the two scores that are scaled to 0 and 1
    """
    check_real("confidence_level", confidence_level, lambda x: 0 < x < 1, "between 0 and 1")
    rng = np.random.default_rng(seed)
    algorithms = {
        name: tasks if isinstance(tasks, Mapping) else {"": tasks}
        for name, tasks in (runs if isinstance(runs, Mapping) else {"runs": runs}).items()
    }
    if len({frozenset(tasks) for tasks in algorithms.values()}) != 1 or not all(algorithms.values()):
        found = {name: sorted(tasks) for name, tasks in algorithms.items()}
        raise ValueError(f"every algorithm needs runs on the same tasks, got {found}")
    scores = {
        name: [
            _scores(final_estimates(sentences(str(name), str(task)), tasks[task], series), _range(ranges, task), rng)
            for task in sorted(tasks)
        ]
        for name, tasks in algorithms.items()
    }
    measures = {f"{e.quantity} at gamma={e.gamma:g}" for own in scores.values() for each in own for e in each.estimates}
    if len(measures) > 1:
        raise ValueError(
            f"the runs must measure the same thing, got the {' and the '.join(sorted(measures))}; see series="
        )
    estimate = partial(_estimate, confidence_level, rng)
    return Aggregate(
        Estimates((name, estimate(name, MEAN, own)) for name, own in scores.items()),
        Estimates((name, estimate(name, IQM, own)) for name, own in scores.items()),
        {(a, b): estimate(f"{a} > {b}", IMPROVEMENT, scores[a] + scores[b]) for a, b in permutations(scores, 2)},
    )


def final_estimates(name: str, runs: SomeRuns, series: str | None) -> list[Estimate]:
    """Return the estimate that stands for each seed, which is the last one of its curve.

    :param name: The algorithm and the task, for errors
    """
    estimates = []
    for entry in [runs] if isinstance(runs, str | os.PathLike | Estimate | History) else runs:
        by_tag = {tag_of(estimate): estimate for run in runs_of(entry) for estimate in run.estimates}
        if not by_tag or series not in (None, *by_tag):
            raise ValueError(f"a run of {name} has no curve {series or 'at all'}; it has {list(by_tag)}")
        estimates.append(by_tag[series or next(iter(by_tag))])
    if len(estimates) < 2:
        raise ValueError(f"{name} needs the runs of at least two seeds, got {len(estimates)}")
    return estimates


def _range(ranges: Mapping[str, tuple[float, float]] | None, task: str) -> tuple[float, float]:
    if ranges is None:
        return 0, 1
    if not (task in ranges and ranges[task][0] < ranges[task][1]):
        raise ValueError(f"ranges must give a low and a higher score for each task, and has none for {task!r}")
    return ranges[task]


def _scores(estimates: list[Estimate], bounds: tuple[float, float], rng: np.random.Generator) -> _Scores:
    """Return the runs' numbers, scaled so that the bounds are 0 and 1."""
    low, high = bounds
    values = np.array([estimate.value for estimate in estimates])
    errors = np.column_stack([_errors(estimate, rng) for estimate in estimates])
    biases = np.column_stack([astuple(estimate.fit.padded(Interval(0, 0))) for estimate in estimates])
    return _Scores(estimates, (values - low) / (high - low), errors / (high - low), biases / (high - low))


def _errors(estimate: Estimate, rng: np.random.Generator) -> Array:
    """Return draws of a run's own error.

    They are its replicates where possible, so that runs judged on the same seeds or the same log err together.
    """
    deviations = estimate.replicates.numpy() - estimate.value
    is_unseeded = estimate.returns is not None and estimate.returns.seed is None
    if not is_unseeded and len(deviations) and deviations.std() > 0:
        return np.resize(deviations, _N_RESAMPLES)
    # A band that was read from TensorBoard has only its width.
    spread = estimate.std_error or estimate.width / 2 / special.ndtri((1 + estimate.confidence_level) / 2)
    return rng.normal(0, spread if math.isfinite(spread) else 0, _N_RESAMPLES)


def _mean(tasks: list[Array]) -> Any:
    return np.mean([task.mean(-1) for task in tasks], axis=0)


def _iqm(tasks: list[Array]) -> Any:
    return stats.trim_mean(np.concatenate(tasks, -1), 0.25, -1)


def _improvement(tasks: list[Array]) -> Any:
    """Return the chance that a run in the first half of the list beats one in the second half. A tie counts half."""
    half = len(tasks) // 2
    chances = [
        stats.mannwhitneyu(a, b, axis=-1, method="asymptotic").statistic / a.shape[-1] / b.shape[-1]
        for a, b in zip(tasks[:half], tasks[half:], strict=True)
    ]
    return np.mean(chances, axis=0)


_STATISTICS = {MEAN: _mean, IQM: _iqm, IMPROVEMENT: _improvement}
"""Each takes an array of scores for each task, with the runs along the last axis and any resamples along the first."""


def _estimate(
    confidence_level: float, rng: np.random.Generator, target: str, statistic: str, samples: list[_Scores]
) -> Estimate:
    """Return the estimate of one statistic. It has no interval if some run has none."""
    runs = [run for sample in samples for run in sample.estimates]
    with np.errstate(all="ignore"):
        fit = _fit(statistic, samples, rng)
    # A run that has never scored has no interval of its own, but its value is as sound as any other run's.
    varied = [run for run in runs if run.note != NO_VARIATION]
    if not varied:
        fit = fit.refusing(NO_VARIATION)
    elif unknown := next((run for run in varied if not math.isfinite(run.width)), None):
        fit = fit.refusing(sentences("A run's own interval is not bounded on both sides.", unknown.note))
    n_seeds = min(len(sample.values) for sample in samples)
    # A kind of run with this chance is absent one time in twenty.
    chance = 1 - 0.05 ** (1 / n_seeds)
    first = runs[0]
    return replace(
        first,
        target=target,
        n_transitions=sum(run.n_transitions for run in runs),
        timestep=max(run.timestep for run in runs),
        metric=first.metric if first.statistic == MEAN else first.quantity,
        statistic=statistic,
        caveat=(
            f"From {n_seeds} seeds, which may lack a kind of run, such as a failure, that has a chance of {chance:.0%}."
        ),
        interval="se",
        returns=None,
        share=None,
        local_steps=(),
    ).restated(confidence_level, "two-sided", fit=fit)


def _fit(kind: str, samples: list[_Scores], rng: np.random.Generator) -> Fit:
    """Bootstrap a statistic by resampling the seeds within each task.

    The spread of the seeds holds each run's own noise, so only the noise that runs share is added. With n seeds the
    bootstrap's variance is short by ``(n − 1) / n``, and is itself uncertain. So it is scaled up, and the t quantile
    has Satterthwaite's degrees of freedom. Percentiles alone cover far too seldom with five seeds.
    """
    statistic = _STATISTICS[kind]
    values = [sample.values for sample in samples]
    sizes = np.array(list(map(len, values)))
    value = float(statistic(values))
    resampled = statistic([rng.choice(each, (_N_RESAMPLES, len(each))) for each in values])
    together = statistic([sample.values + sample.errors for sample in samples])
    apart = statistic([sample.values + rng.permuted(sample.errors, axis=0) for sample in samples])
    own = together - together.mean()
    shared = own * math.sqrt(max(1 - apart.var() / (together.var() + 1e-300), 0))
    deviations = (resampled - resampled.mean() + shared) * math.sqrt(sizes.min() / (sizes.min() - 1))
    # The chance of improvement is lowest when the second algorithm's biases are highest.
    half = len(samples) // 2 if kind == IMPROVEMENT else len(samples)
    lowest, highest = statistic([each.values + each.biases[:: 1 if k < half else -1] for k, each in enumerate(samples)])
    guards = (
        Cover(Fit(value, own, math.inf), "Widened to the runs' own noise, as the seeds happen to agree more closely."),
        Pad(value - lowest, highest - value, "Widened for the bias that the runs' own intervals allow for."),
    )
    variances = np.array([each.var(ddof=1) for each in values]) / sizes + 1e-100
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    origin = zlib.crc32(np.concatenate(values).tobytes()), 0
    fit = Fit(value, deviations, round(freedom + 1, 6), guards, origin=origin)
    if kind != IMPROVEMENT:
        return fit
    # Where one algorithm has won every time, no resample shows that it could lose.
    n_runs = min(sizes[:half].sum(), sizes[half:].sum())
    note = "Widened for a kind of run that so few seeds may lack."
    return fit.guarded(RareOutcome(value, n_runs, value, 1 - value, note=note), RATE)
