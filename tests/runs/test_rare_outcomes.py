"""Outcomes that a few episodes may lack."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from sb3_obi import evaluate, select_best
from tests.helpers import RUNS, assert_mostly

FIRST, SECOND = np.array([0]), np.array([1])


class Lottery(gym.Env):
    """One step, which pays what that action's function draws."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, *draws):
        self.draws = draws

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.draws[action](self.np_random)), True, False, {}


def lean(observations):
    return (observations[:, 2] > 0).astype(int)


def test_a_crash_that_was_never_seen_has_the_exact_binomial_bound():
    def crash(observation, action, reward, next_observation, info):
        return abs(next_observation[0]) > 2

    estimate = evaluate(lean, "CartPole-v1", metric=crash, n_episodes=50, alternative="less")
    assert (estimate.value, estimate.upper) == (0, pytest.approx(1 - 0.05 ** (1 / 50)))
    assert "the chance that an episode has it at all" in estimate.caveat


@pytest.mark.parametrize("chance", [0.05, 0.5, 1])
def test_zeros_and_ones_get_the_exact_binomial_interval(chance):
    estimate = evaluate(FIRST, Lottery(lambda rng: rng.random() < chance), n_episodes=60, gamma=1)
    exact = stats.binomtest(round(60 * estimate.value), 60).proportion_ci()
    assert (estimate.lower, estimate.upper) == pytest.approx(exact, abs=1e-6)


def test_whole_numbers_that_tie_get_the_plain_interval():
    env = Lottery(lambda rng: rng.integers(95, 101))
    estimates = [evaluate(FIRST, env, n_episodes=10, gamma=1, seed=seed) for seed in range(15)]
    plain = [2 * stats.t.ppf(0.975, 9) * stats.sem(estimate.returns.values) for estimate in estimates]
    assert np.median([estimate.width for estimate in estimates]) < 1.15 * np.median(plain)


def test_cvar_waits_until_its_tail_could_have_shown_a_crash():
    env = Lottery(lambda rng: -100 if rng.random() < 0.03 else rng.normal(250, 20))
    assert "needs 109 episodes" in evaluate(FIRST, env, n_episodes=40, gamma=1).cvar(0.1).note
    assert evaluate(FIRST, env, n_episodes=109, gamma=1).cvar(0.1).bounded


JACKPOT = Lottery(lambda rng: rng.normal(-10, 1), lambda rng: rng.normal(-20, 1) + 200 * (rng.random() < 1 / 7))
CRASH = Lottery(lambda rng: -100 if rng.random() < 1 / 20 else rng.normal(255, 5), lambda rng: rng.normal(245, 5))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "tolerance"), [(JACKPOT, 5), (CRASH, 2)])
def test_select_best_keeps_its_error_rate_where_the_better_policy_usually_looks_worse(env, tolerance):
    policies = {"worse": FIRST, "better": SECOND}
    results = [select_best(policies, env, tolerance, n_episodes=200, seed=seed) for seed in range(RUNS)]
    assert_mostly(bool(result.rivals) or result.best == "better" for result in results)
    assert any(not result.rivals for result in results)


def test_the_verdict_says_what_it_could_have_missed():
    env = Lottery(lambda rng: rng.normal(), lambda rng: rng.normal(10))
    verdict = select_best({"worse": FIRST, "better": SECOND}, env).verdict
    assert "a failure of better's that is rarer than 1 episode in 20" in verdict
    assert "a jackpot of another policy's rarer than 1 in 7" in verdict
