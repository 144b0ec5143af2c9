"""An episode is what the env makes it, whatever its wrappers state."""

import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_obi import Evaluator, PolicyEvaluationCallback, Transitions, compare, evaluate
from sb3_obi.core.stream.balance import LengthsByEnv
from tests.helpers import RUNS, STATED, Coin, assert_all_hold, assert_covers, quick_ppo

FINITE, BOX = gym.spaces.Discrete(2), gym.spaces.Box(0, 1, (1,))


class Paying(gym.Env):
    """Pays about 1 for action 1 and half as much for action 0, and shows nothing."""

    action_space = FINITE

    def __init__(self, space=FINITE, length=np.inf):
        self.observation_space, self.length = space, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        self.time += 1
        reward = (1 + action) / 2 + 0.1 * self.np_random.normal()
        return (
            np.zeros(self.observation_space.shape, self.observation_space.dtype),
            reward,
            self.time >= self.length,
            False,
            {},
        )


class Skipping(gym.Wrapper):
    def step(self, action):
        first, second = super().step(action), super().step(action)
        return second[0], first[1] + second[1], *second[2:]


class Overtime(gym.Wrapper):
    def step(self, action):
        return *super().step(action)[:3], self.unwrapped.time == 45, {}


class Impatient(gym.Wrapper):
    def step(self, action):
        return (
            *super().step(action)[:3],
            self.unwrapped.time == self.np_random.choice([2, 99]) or self.unwrapped.time == 4,
            {},
        )


LIMITS = {
    "nested": (lambda env: TimeLimit(TimeLimit(env, 30), 200), 30),
    "skipping": (lambda env: Skipping(TimeLimit(env, 60)), 60),
    "outlived": (lambda env: Overtime(TimeLimit(env, 20)), 45),
}


@pytest.mark.parametrize(("wrap", "n_paid"), LIMITS.values(), ids=LIMITS)
def test_the_episodes_that_are_seen_set_the_limit(wrap, n_paid):
    on_box = evaluate(Coin(), wrap(Paying(BOX)), n_steps=3000, gamma=1)
    assert_all_hold(0.75 * n_paid, [on_box])
    # No episode follows this target, so only the counts can speak for it.
    counted = evaluate(Coin(1), wrap(Paying()), Coin(), n_steps=3000, gamma=1, **STATED)
    assert_all_hold(n_paid, [counted])
    assert (counted.estimator, max(counted.width, on_box.width) < 3) == ("counts", True)
    callback = PolicyEvaluationCallback(Coin(1), gamma=1, seed=0)
    quick_ppo(wrap(Paying())).learn(1024, callback=callback)
    assert_all_hold(n_paid, callback.history)


def test_a_horizon_still_cuts_longer_episodes():
    assert_all_hold(10, [evaluate(Coin(1), Overtime(TimeLimit(Paying(), 20)), n_steps=2000, gamma=1, horizon=10)])


def test_limits_that_vary_are_left_to_the_scores():
    estimate = evaluate(Coin(1), Impatient(TimeLimit(Paying(), 50)), Coin(), n_steps=6000, gamma=1)
    assert_all_hold(3, [estimate])
    assert estimate.estimator == "scores"


def test_a_reset_that_only_goes_on_with_the_game_is_no_start():
    class Late(Paying):
        ale = types.SimpleNamespace(lives=lambda: 0)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward - (self.time <= 100), *rest

    env = EpisodicLifeEnv(Late(BOX, 300))
    # The second call finds the env in mid-game.
    for _ in range(2):
        assert_all_hold(0, [estimate := evaluate(Coin(1), env, n_steps=6150, gamma=0.9)])
        assert estimate.width < 0.4


def unlike(space):
    return DummyVecEnv([lambda length=length: TimeLimit(Paying(space, length), 50) for length in (2, 20) * 2])


@pytest.mark.slow
@pytest.mark.parametrize("space", [FINITE, BOX])
def test_every_env_is_an_equally_likely_start(space):
    callback = PolicyEvaluationCallback({"current": "current", "fixed": Coin()}, gamma=1, seed=0)
    quick_ppo(unlike(space), n_steps=500, batch_size=2000, learning_rate=0).learn(2000, callback=callback)
    here, in_workers = (evaluate(Coin(), unlike(space), n_steps=4000, gamma=1, n_jobs=n) for n in (None, 1))
    estimates = [*callback.history, here, in_workers]
    assert_all_hold(0.75 * 11, estimates)
    assert max(estimate.width for estimate in estimates) < 4
    difference = compare(callback.history[0], in_workers)
    assert (0 in difference, difference.bounded) == (True, True)
    assert all("changed" not in (estimate.caveat or "") for estimate in estimates)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "estimator"), [(Coin(), "scores"), (Coin(1), "counts")])
def test_coverage_in_unlike_envs(target, estimator):
    """Each env shows its own number, and its episodes end with its own chance."""
    endings, envs = np.array([0.5, 0.1]), np.tile(np.arange(2), 1500)

    def estimate(seed):
        rng = np.random.default_rng(seed)
        actions, ended = rng.integers(2, size=3000), rng.random(3000) < endings[envs]
        steps = Transitions(envs, actions, 1 + actions, envs, ended, ended & False, np.full(3000, np.log(0.5)), envs)
        evaluator = Evaluator(FINITE if estimator == "counts" else BOX, FINITE, target, seed=seed, **STATED)
        evaluator.update(
            steps
            if estimator == "counts"
            else Transitions(**vars(steps) | dict.fromkeys(("observations", "next_observations"), envs[:, None]))
        )
        return evaluator.estimate()

    estimates = [estimate(seed) for seed in range(RUNS)]
    assert_covers((1 + target.chance) * np.mean(1 / (1 - 0.99 * (1 - endings))), estimates, 5)
    assert estimates[0].estimator == estimator


def test_like_envs_are_not_told_apart():
    def differ(seed):
        lengths, rng = LengthsByEnv(), np.random.default_rng(seed)
        lengths.add(rng.integers(16, size=100), rng.geometric(0.05, 100))
        return lengths.differ

    assert sum(map(differ, range(1000))) <= 1
