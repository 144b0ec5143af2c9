"""Intervals, differences and ``select_best``'s race, on episodes drawn from the tables of real checkpoints."""

import argparse
from collections import defaultdict

import numpy as np
from scipy import stats

from benchmarks.tasks.checkpoints import DESIGN_RUNS, N_EPISODES, RUNS, checkpoints, contestants, table
from sb3_obi import Estimate, compare, evaluate_policies
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.runs.contest import looks, race

SETTINGS = Settings(1, time_limit=NO_LIMIT, seed=0)
N_RACED, MOST_EPISODES = 10, 1000


def t_half_width(values, tail=0.025):
    return stats.t.isf(tail, len(values) - 1) * stats.sem(values)


def by_env(rows):
    """``rows`` maps an env to its results."""
    return {"All": np.concatenate(list(rows.values())), **{env_id: np.array(found) for env_id, found in rows.items()}}


def intervals(runs, rng):
    print("| Episodes | Of | Envs | Coverage | t interval's | Median width over t's |\n" + "|---" * 6 + "|")
    for n, paired in ((10, False), (30, False), (10, True), (30, True)):
        rows = defaultdict(list)
        for env_id, seed in runs:
            returns = table(env_id, seed)[0]
            for k in np.repeat(np.arange(paired, len(returns)), 20):
                drawn = returns[:, rng.integers(N_EPISODES, size=n)]
                ours, values, truth = estimate(drawn[k]), drawn[k], returns[k].mean()
                if paired:
                    ours = compare(ours, estimate(drawn[k - 1]))
                    values, truth = values - drawn[k - 1], truth - returns[k - 1].mean()
                half = t_half_width(values)
                ratio = ours.width / 2 / half if half else np.inf
                rows[env_id].append((ours.bounded and truth in ours, abs(values.mean() - truth) <= half, ratio))
        for name, found in by_env(rows).items():
            coverage, of_t, ratio = found[:, 0].mean(), found[:, 1].mean(), np.median(found[:, 2])
            kind = "Neighbours' difference" if paired else "One checkpoint"
            print(f"| {n} | {kind} | {name} | {coverage:.1%} | {of_t:.1%} | {ratio:.2f} |", flush=True)


def estimate(values):
    return Estimate.of_returns(Returns(values, 0), "checkpoint", SETTINGS, 0)


def live_pairs(runs):
    """Through ``evaluate_policies``, beside a paired t-test on the whole episodes in the same 8,192 steps."""
    print("| Env | γ | Pairs | Coverage | Median width over paired t's | Most |\n" + "|---" * 6 + "|")
    for env_id, gamma in ((env_id, gamma) for env_id in ("Hopper-v5", "LunarLander-v3") for gamma in (1, 0.99)):
        rows = []
        for seed in [seed for each, seed in runs if each == env_id][:2]:
            paths, truths = checkpoints(env_id, seed), table(env_id, seed)[0].mean(axis=1)
            for k in range(1, len(paths)):
                a, b = evaluate_policies(
                    {"a": paths[k], "b": paths[k - 1]}, env_id, None, 8192, k, gamma=gamma
                ).values()
                difference, n = compare(a, b), min(len(a.returns or ()), len(b.returns or ()))
                plain = 2 * t_half_width(a.returns.values[:n] - b.returns.values[:n]) if n > 1 else np.nan
                rows.append((truths[k] - truths[k - 1] in difference, difference.width / plain))
        covered, ratios = np.array(rows).T
        coverage = f"{covered.mean():.0%}" if gamma == 1 else ""
        print(
            f"| {env_id} | {gamma} | {len(rows)} | {coverage} | {np.nanmedian(ratios):.2f} | {np.nanmax(ratios):.2f} |"
        )


def equal_shares(returns, lengths, tolerance, rng, n_trials=100):
    """The steps at the first size for which, in 95% of trials, paired t-tests clear a winner that is right.

    The size is chosen knowing the truth, which favours it. The second number needs no test, only the right top mean.
    """
    good, found = returns.mean(axis=1) >= returns.mean(axis=1).max() - tolerance, [np.nan, np.nan]
    for n in reversed(looks(MOST_EPISODES, 0.05, N_RACED)[0]):
        drawn = returns[:, rng.integers(N_EPISODES, size=(n_trials, n))]
        leaders = drawn.mean(axis=2).argmax(axis=0)
        leads = drawn[leaders, np.arange(n_trials)] - drawn
        lower = leads.mean(axis=2) - stats.t.isf(0.05 / (N_RACED - 1), n - 1) * stats.sem(leads, axis=2)
        for place, right in enumerate((good[leaders] & (lower >= -tolerance).all(axis=0), good[leaders])):
            if right.mean() >= 0.95 or n == MOST_EPISODES:
                found[place] = n * lengths.mean(axis=1).sum()
    return found


def races(runs, rng):
    """The last ten checkpoints of each run. The tolerance is 2% of the range of the run's mean returns."""
    print("| Envs | Right | Clear | Steps | Equal shares with tests | Ratio | Without tests |\n" + "|---" * 7 + "|")
    rows = defaultdict(list)
    for env_id, seed in runs:
        whole = table(env_id, seed)
        (returns, lengths), tolerance = whole[:, -N_RACED:], 0.02 * np.ptp(whole[0].mean(axis=1))
        baselines, truths = equal_shares(returns, lengths, tolerance, rng), returns.mean(axis=1)
        for _ in range(20):
            field = {str(k): each for k, each in enumerate(contestants(returns, lengths, rng, MOST_EPISODES))}
            leader, rivals, _ = race(field, tolerance, 0.05, MOST_EPISODES)
            n_steps = sum(each.lengths.sum() for each in field.values())
            rows[env_id].append((truths[int(leader)] >= truths.max() - tolerance, not rivals, n_steps, *baselines))
    for name, found in by_env(rows).items():
        right, clear, ours, tested, untested = found.mean(axis=0)
        steps = f"{ours:,.0f} | {tested:,.0f} | {ours / tested:.2f} | {untested:,.0f}"
        print(f"| {name} | {right:.1%} | {clear:.0%} | {steps} |")


def main():
    parts = {"intervals": intervals, "pairs": lambda runs, rng: live_pairs(runs), "races": races}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--design", action="store_true", help="Use the runs that are kept for design.")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](DESIGN_RUNS if arguments.design else RUNS, np.random.default_rng(0))


if __name__ == "__main__":
    main()
