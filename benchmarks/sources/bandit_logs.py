"""Bandit logs made from scikit-learn's data sets, beside the t interval of plain importance sampling.

A context is a sample, an action is a guess at its label, and the reward is 1 if that is right. The logger and the
target are classifiers that were fitted to a part of the data. Contexts are drawn from the rest, so the truth is exact.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sb3_obi import Column, compare, evaluate, evaluate_learner

DATA_SETS = {"Digits": datasets.load_digits, "Wine": datasets.load_wine, "Breast cancer": datasets.load_breast_cancer}
SHARPNESS = {"soft": 0.3, "sharp": 1.0, "very sharp": 3.0}


def classifier():
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))


class Task:
    """The logger has seen three samples of each label, and the target a third of the data."""

    def __init__(self, name, sharpness, seed):
        self.rng = rng = np.random.default_rng([seed, 5])
        features, labels = DATA_SETS[name](return_X_y=True)
        taught, rest = np.split(rng.permutation(len(labels)), [len(labels) // 3])
        few = np.concatenate([taught[labels[taught] == label][:3] for label in np.unique(labels)])
        self.features, self.labels = features[rest], labels[rest]
        scores = classifier().fit(features[few], labels[few]).predict_log_proba(self.features)
        self.logger = special.softmax(sharpness * np.maximum(scores, -100), axis=1)
        self.target = classifier().fit(features[taught], labels[taught])

    def value(self, policy):
        return np.mean(policy.predict(self.features) == self.labels)

    def log(self, n_rows):
        rows = self.rng.integers(len(self.labels), size=n_rows)
        actions = (self.logger[rows].cumsum(axis=1)[:, :-1] < self.rng.random((n_rows, 1))).sum(axis=1)
        steps = {
            "action": actions,
            "reward": 1.0 * (actions == self.labels[rows]),
            "action_prob": self.logger[rows, actions],
        }
        return pd.DataFrame(self.features[rows]).add_prefix("observation_").assign(**steps)


def contexts(log):
    return log.filter(like="observation").to_numpy()


def importance_sampling(log, policy):
    terms = (policy.predict(contexts(log)) == log.action) * log.reward / log.action_prob
    return terms.mean() + stats.t.ppf([0.025, 0.975], len(log) - 1) * terms.sem()


def run(task, n_rows, seed):
    log = task.log(n_rows)
    return task.value(task.target), evaluate(task.target, log, seed=seed), importance_sampling(log, task.target)


def against_importance_sampling(seeds):
    print("| Data | Logger | Rows | Coverage | Bounded | Median width | Plain's coverage | Over plain's width |")
    print("|---" * 8 + "|")
    for name in DATA_SETS:
        for kind, sharpness in SHARPNESS.items():
            for n_rows in (500, 5000):
                runs = [run(Task(name, sharpness, seed), n_rows, seed) for seed in seeds]
                ratios = [ours.width / (high - low) for truth, ours, (low, high) in runs if low <= truth <= high]
                cells = [f"{np.mean([truth in ours for truth, ours, _ in runs if ours.bounded]):.1%}"]
                cells += [f"{np.mean([ours.bounded for _, ours, _ in runs]):.0%}"]
                cells += [f"{np.median([ours.width for _, ours, _ in runs]):.3f}"]
                cells += [f"{len(ratios) / len(runs):.0%}", f"{np.median(ratios):.2f}"]
                print(f"| {name} | {kind} | {n_rows:,} | {' | '.join(cells)} |", flush=True)


def other_ways(task, seed, n_rows=2000):
    """Each with its truth."""
    log, learnt = task.log(n_rows), []

    def fit(rows):
        learnt.append(classifier().fit(contexts(rows[rows.reward > 0]), rows.action[rows.reward > 0]))
        return learnt[-1]

    learner = evaluate_learner(fit, log, seed=seed)
    yield "`evaluate_learner`", np.mean([task.value(policy) for policy in learnt]), learner
    try:
        unknown = evaluate(task.target, log.drop(columns="action_prob"), seed=seed, propensity_model=classifier())
        yield "`propensity_model`", task.value(task.target), unknown
    except ValueError:
        yield "`propensity_model`", np.nan, None
    pair = [
        evaluate(Column("advice"), log.assign(advice=each.predict(contexts(log))), seed=seed)
        for each in (task.target, learnt[0])
    ]
    yield "One `Column` less another", task.value(task.target) - task.value(learnt[0]), compare(*pair)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    against_importance_sampling(seeds)
    found = {}
    for seed in seeds:
        for kind, sharpness in SHARPNESS.items():
            for way, truth, estimate in other_ways(Task(list(DATA_SETS)[seed % 3], sharpness, seed), seed):
                found.setdefault(way, {}).setdefault(kind, []).append((truth, estimate))
    print(f"\n| | {' | '.join(SHARPNESS)} |\n" + "|---" * 4 + "|")
    for way, by_logger in found.items():
        bounded = [[(truth, e) for truth, e in runs if e is not None and e.bounded] for runs in by_logger.values()]
        cells = (
            f"{np.mean([truth in e for truth, e in runs]):.0%}, {np.median([e.width for _, e in runs]):.3f} "
            f"({len(runs) / len(seeds):.0%})"
            for runs in bounded
        )
        print(f"| {way} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
