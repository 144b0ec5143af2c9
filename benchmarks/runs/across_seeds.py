"""``aggregate`` from five seeds, beside rliable on the same data. It needs ``pip install rliable "pandas<3"``."""

import argparse
from functools import cache

import numpy as np
from rliable import library, metrics
from scipy import stats

from benchmarks.runs.few_episodes import SETTINGS
from sb3_obi import Estimate, aggregate, exact_value, q_learning
from sb3_obi.core.returns import Returns

N_SEEDS, N_EPISODES, LAKE = 5, 10, "obi/FrozenLake8x8-v0"


@cache
def learnt(n_steps):
    """The exact returns of 100 runs of Q-learning."""
    return np.array([exact_value(LAKE, q_learning(LAKE, n_steps=n_steps, seed=seed), 1) for seed in range(100)])


def populations(rng):
    """For each case: the true returns of two algorithms' runs, and how a run's episodes are drawn."""

    def noisy(skill):
        return skill + rng.normal(size=N_EPISODES)

    size = 2000
    yield "Normal", (rng.normal(1, 1, size), rng.normal(0, 1, size)), noisy
    yield "Skewed", (rng.gamma(2, 1, size), rng.gamma(1.5, 1, size)), noisy
    failing = (rng.normal(10, 1, size) * (rng.random(size) > share) for share in (0.2, 0.4))
    yield "A fifth of runs fail", tuple(failing), noisy
    yield "Q-learning, FrozenLake 8x8", (learnt(300_000), learnt(100_000)), lambda p: 1.0 * (rng.random(100) < p)


def trial(skills, episodes, rng):
    """The intervals of the mean, the IQM and the chance of improvement: ours, then rliable's."""
    runs = {
        name: [
            Estimate.of_returns(Returns(episodes(skill), int(rng.integers(2**30))), name, SETTINGS, 0)
            for skill in rng.choice(population, N_SEEDS)
        ]
        for name, population in zip("ab", skills, strict=True)
    }
    ours = aggregate(runs)
    a, b = (np.array([[run.value] for run in runs[name]]) for name in "ab")
    both = library.get_interval_estimates({"a": a}, lambda x: np.array([x.mean(), metrics.aggregate_iqm(x)]), reps=500)
    pair = library.get_interval_estimates({"ab": (a, b)}, metrics.probability_of_improvement, reps=500)
    own = [(each.lower, each.upper) for each in (ours.mean["a"], ours.iqm["a"], ours.improvement["a", "b"])]
    return own, [*both[1]["a"].T, pair[1]["ab"].ravel()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    n_trials, rng = parser.parse_args().trials, np.random.default_rng(0)
    np.random.seed(0)  # noqa: NPY002 (rliable draws from it)
    print("| Runs | Method | Mean | Interquartile mean | Chance of improvement |\n" + "|---" * 5 + "|")
    for name, (a, b), episodes in populations(rng):
        truths = [a.mean(), stats.trim_mean(a, 0.25), np.mean(np.sign(a[:, None] - b) + 1) / 2]
        lower, upper = np.moveaxis(np.array([trial((a, b), episodes, rng) for _ in range(n_trials)]), -1, 0)
        coverage, widths = ((lower <= truths) & (truths <= upper)).mean(axis=0), np.median(upper - lower, axis=0)
        for method, shares, sizes in zip(("Ours", "rliable"), coverage, widths, strict=True):
            cells = (f"{share:.0%}, {size:.3g}" for share, size in zip(shares, sizes, strict=True))
            print(f"| {name} | {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
