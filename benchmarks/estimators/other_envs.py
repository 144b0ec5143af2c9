"""Coverage of the default on envs that others wrote, and on random ones: rare rewards, γ = 0.999, far targets."""

import argparse
from dataclasses import dataclass
from functools import cache

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from benchmarks.tasks.simulate import Simulator, TableEnv, random_mdp
from sb3_obi import EpsilonGreedy, TabularPolicy, evaluate, exact_value, optimal_q_table


def limited(env, n_steps=200):
    return gym.wrappers.TimeLimit(env, n_steps)


def lottery(seed, chance):
    """A random MDP in which every step may also win, or in odd seeds lose, as much as a typical value."""
    table, prize = random_mdp(seed, 20, 3).P, (-1) ** seed * 0.2 / chance
    for outcomes in (outcomes for state in table for outcomes in state):
        outcomes[:] = [(p * (1 - chance), *rest) for p, *rest in outcomes] + [(chance, 0, prize, False)]
    return limited(TableEnv(table, np.eye(20)[0]))


@cache
def registered(env_id, **options):
    return gym.make(env_id, max_episode_steps=200, **options)


ENVS = {
    "Taxi": lambda seed: registered("Taxi-v4"),
    "Taxi, rainy": lambda seed: registered("Taxi-v4", is_rainy=True),
    "CliffWalking, slippery": lambda seed: registered("CliffWalking-v1", is_slippery=True),
    "Random lakes": lambda seed: gym.make("FrozenLake-v1", desc=generate_random_map(6, 0.85, seed)),
    "Random MDPs": lambda seed: limited(random_mdp(seed, 40, 4)),
    "Random MDPs, a prize in 1,000 steps": lambda seed: lottery(seed, 1e-3),
    "Random MDPs, a prize in 10,000 steps": lambda seed: lottery(seed, 1e-4),
    "Sepsis": lambda seed: registered("obi/Sepsis-v0"),
}


@dataclass(frozen=True)
class Setting:
    """The target is ε-greedy in the optimal Q-table; the behaviour in that, or in a blurred copy if ``far``."""

    target_epsilon: float
    behavior_epsilon: float
    n_steps: int = 30_000
    gamma: float = 0.99
    far: bool = False


SETTINGS = {
    "On-policy": Setting(0.2, 0.2),
    "Little data": Setting(0.2, 0.2, n_steps=2000),
    "Greedy": Setting(0, 0.3),
    "γ = 0.999": Setting(0.1, 0.3, gamma=0.999),
    "From uniform": Setting(0, 1),
    "From another policy": Setting(0, 0.2, far=True),
}


@cache
def solved(env, gamma):
    return optimal_q_table(env, gamma), Simulator(env)


def run(make_env, setting, seed):
    env, gamma = make_env(seed), setting.gamma
    q, simulator = solved(env, gamma)
    blur = setting.far * np.ptp(q, axis=1, keepdims=True) * np.random.default_rng([seed, 5]).normal(size=q.shape) / 2
    target, behavior = EpsilonGreedy(q, setting.target_epsilon), EpsilonGreedy(q + blur, setting.behavior_epsilon)
    log = simulator.sample(behavior.source.probabilities, setting.n_steps, seed)
    return exact_value(env, target, gamma), evaluate(target, log, seed=seed, gamma=gamma, progress_bar=False)


def blackjack_value(sticks):
    """Exactly, for an endless deck. ``sticks`` is the chance of sticking, by the player's sum."""
    cards = [min(card, 10) for card in range(1, 14)]

    def total(hard, ace):
        return hard + 10 * (ace and hard <= 11)

    @cache
    def against(mine, hard, ace):
        theirs = total(hard, ace)
        if theirs >= 17:
            return 1.0 if theirs > 21 else float(np.sign(mine - theirs))
        return np.mean([against(mine, hard + card, ace or card == 1) for card in cards])

    @cache
    def value(hard, ace, shown):
        if hard > 21:
            return -1.0
        hit, mine = 0.99 * np.mean([value(hard + card, ace or card == 1, shown) for card in cards]), total(hard, ace)
        # A bust is paid at once, and so is not discounted.
        hit -= 0.01 * np.mean([hard + card > 21 for card in cards])
        return sticks[mine] * against(mine, shown, shown == 1) + (1 - sticks[mine]) * hit

    return np.mean([value(a + b, 1 in (a, b), shown) for a in cards for b in cards for shown in cards])


def blackjack(setting, seed):
    """In the env itself, which has no table. The target sticks from 17, and a far behaviour from 12."""

    def policy(threshold, epsilon):
        sticks = np.where(np.arange(32) >= threshold, 1 - epsilon / 2, epsilon / 2)
        return sticks, TabularPolicy(np.repeat(np.column_stack([sticks, 1 - sticks]), 22, axis=0))

    (sticks, target), env = policy(17, setting.target_epsilon), gym.make("Blackjack-v1", sab=False)
    behavior = policy(12 if setting.far else 17, setting.behavior_epsilon)[1]
    return blackjack_value(sticks), evaluate(target, env, behavior, setting.n_steps // 10, seed, progress_bar=False)


def cell(results):
    """The share of runs that miss is of all runs; the width is of the bounded ones."""
    widths = [estimate.width for _, estimate in results if estimate.bounded]
    coverage, share = np.mean([truth in estimate for truth, estimate in results]), len(widths) / len(results)
    width = f"{np.median(widths):.3g}" if widths else "none"
    return f"{coverage:.0%}, {width}" + (f" ({share:.0%})" if 0 < share < 0.995 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=600)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    print(f"| Env | {' | '.join(SETTINGS)} |\n" + "|---" * (len(SETTINGS) + 1) + "|")
    for name, make_env in ENVS.items():
        cells = [cell([run(make_env, setting, seed) for seed in seeds]) for setting in SETTINGS.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    cells = [cell([blackjack(s, seed) for seed in seeds]) if s.gamma == 0.99 else "" for s in SETTINGS.values()]
    print(f"| Blackjack, a tenth of the steps | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
