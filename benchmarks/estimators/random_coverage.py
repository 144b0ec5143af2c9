"""Coverage and width of the default interval on random tasks, by trait, beside the plain interval.

Seeds from 100,000 were used to design the estimators; those from 0 are for reporting.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.tasks.random_tasks import TRAITS, Task


def plain_interval(returns):
    """The 95% t interval on finished episodes."""
    if len(returns) < 2:
        return -np.inf, np.inf
    half_width = stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
    return returns.mean() - half_width, returns.mean() + half_width


def judge(seed, **traits):
    task = Task(seed, **traits)
    truth, (data, returns) = task.value(), task.sample()
    evaluator = task.evaluator(seed=seed)
    evaluator.update(data)
    estimate, (low, high) = evaluator.estimate(), plain_interval(returns)
    return task.traits | {
        "episodes": "under 100" if task.n_episodes < 100 else "100 to 999" if task.n_episodes < 1000 else "1,000 up",
        "length": "under 10" if task.length < 10 else "10 to 99" if task.length < 100 else "100 up",
        "estimator": estimate.estimator,
        "bounded": estimate.bounded,
        "covers": truth in estimate,
        "plain_covers": low <= truth <= high and np.isfinite(low),
        "ratio": estimate.width / (high - low) if low < high < np.inf else np.nan,
    }


def row(name, results):
    bounded = results[results.bounded]
    cells = [
        f"{len(results):,}",
        f"{bounded.covers.mean():.1%}",
        f"{results.bounded.mean():.1%}",
        f"{results[results.plain_covers].bounded.mean():.1%}",
        f"{results.plain_covers.mean():.1%}",
        *(f"{bounded.ratio.quantile(q):.2f}" for q in (0.5, 0.9)),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def table(results):
    print("| Tasks | Number | Coverage | Bounded | Where plain covers | Plain's coverage | Median width | 90th |")
    print("|---" * 8 + "|")
    print(row("All", results))
    for trait in (*TRAITS, "episodes", "length", "estimator"):
        for option, part in results.groupby(trait):
            print(row(f"{trait.capitalize()}: {option}", part))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    table(pd.DataFrame(map(judge, range(arguments.first_seed, arguments.first_seed + arguments.tasks))))


if __name__ == "__main__":
    main()
