"""When the callback reports, and which of training's steps it uses."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, DQN, SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_obi import ModelPolicy, PolicyEvaluationCallback, Transitions, evaluate, exact_value
from tests.helpers import (
    LAKE,
    RUNS,
    Coin,
    Drift,
    Hook,
    assert_all_hold,
    assert_covers,
    drift_data,
    drift_evaluator,
    fed,
    quick_ppo,
    small,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "log_freq", "timesteps"),
    [
        (lambda: quick_ppo(make_vec_env(LAKE, 3), n_steps=1000, batch_size=3000), None, [3000, 6000]),
        (lambda: quick_ppo(LAKE, n_steps=768, batch_size=768), None, [2304, 4608, 5376]),
        (lambda: quick_ppo(LAKE, n_steps=2560), 1000, [1000, 2000, 3000, 4000, 5000, 5120]),
        (lambda: quick_ppo(LAKE, n_steps=2560), 2560, [2560, 5120]),
        (lambda: A2C("MlpPolicy", LAKE, n_steps=50, **small()), None, [2050, 4100, 5000]),
        (lambda: DQN("MlpPolicy", LAKE, train_freq=500, **small()), None, [2500, 5000]),
        (lambda: SAC("MlpPolicy", "Pendulum-v1", train_freq=(3, "episode"), **small()), None, [2400, 4800, 5400]),
    ],
)
def test_reports_come_at_the_ends_of_rollouts_and_never_twice(make, log_freq, timesteps):
    callback = PolicyEvaluationCallback(log_freq=log_freq, eval_env=False)
    make().learn(5000, callback=callback)
    assert [estimate.timestep for estimate in callback.history] == timesteps


def test_each_report_is_of_the_policy_that_acted():
    callback = PolicyEvaluationCallback(seed=0, eval_env=False)
    quick_ppo("CartPole-v1", n_steps=2048, learning_rate=0.01).learn(6144, callback=callback)
    assert [estimate.diagnostics["mismatch"] for estimate in callback.history] == pytest.approx([0] * 3, abs=1e-6)
    assert callback.estimate().diagnostics["mismatch"] > 0.1


@pytest.mark.slow
def test_episodes_that_began_under_an_older_policy_bring_their_ratios():
    def run(seed):
        # 300 envs at every age. The first action is remembered, and pays at each of an episode's 12 steps.
        rng, policy = np.random.default_rng(seed), Coin(0.3)
        evaluator = drift_evaluator(policy, gamma=1, horizon=12, seed=seed)
        evaluator.restart(mid_episode=True)
        age, first = np.arange(300) % 12, np.zeros(300)
        for step in range(28):
            policy.chance = 0.3 if step < 24 else 0.45
            actions = policy.sample(age, rng)
            first = np.where(age == 0, actions, first)
            ages, log_probs = age[:, None], policy.log_prob(None, actions)
            evaluator.update(Transitions(ages, actions, first, ages + 1, age == 11, age < 0, log_probs, np.arange(300)))
            age = (age + 1) % 12
        return evaluator.estimate()

    assert_covers(12 * 0.45, map(run, range(3 * RUNS)), widest=3)


def test_an_episode_from_a_far_older_policy_does_not_spoil_those_of_the_latest():
    def run(seed):
        # The first episode is half over when the policy changes, so its weight is a long product.
        policy, rng = Coin(0.5), np.random.default_rng(seed)
        evaluator, data = drift_evaluator(policy, gamma=1, horizon=200), drift_data(4, 0.5, seed, ending=0, limit=200)
        chances = np.where(np.arange(800) < 100, 0.5, 0.6)
        actions, policy.chance = (rng.random(800) < chances) * 1, 0.6
        log_probs = np.log(np.where(actions, chances, 1 - chances))
        return fed(evaluator, replace(data, actions=actions, behavior_log_probs=log_probs)).estimate()

    assert min(run(seed).diagnostics["effective_episodes"] for seed in range(50)) > 2.7


@pytest.mark.slow
def test_hidden_state_is_not_taken_for_a_change():
    class Levels(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.level = self.np_random.normal()
            return 0, {}

        def step(self, action):
            return self.np_random.integers(5), self.level + self.np_random.normal(), False, False, {}

    callback = PolicyEvaluationCallback(gamma=1, seed=0)
    quick_ppo(gym.wrappers.TimeLimit(Levels(), 50), n_steps=2048).learn(10_240, callback=callback)
    assert callback.evaluator.storage.n_forgotten == 0
    assert_all_hold(0, callback.history)


def test_the_few_episodes_after_a_change_count_as_few():
    evaluator = drift_evaluator()
    for period in range(8):
        data = drift_data(100, 0.5, period)
        evaluator.update(replace(data, rewards=data.rewards + 10 * (period == 7)))
        (estimate,) = evaluator.report(["target"]).values()
    # One period from before the change is kept.
    assert evaluator.storage.n_forgotten == sum(len(drift_data(100, 0.5, period)) for period in range(6))
    assert estimate.fit.n_effective <= 200
    assert_all_hold(11 * Drift.value(0.5, 0.99), [estimate])


def test_what_a_changed_target_gains_on_old_steps_may_be_luck():
    policy = Coin(0.5)
    evaluator = fed(drift_evaluator(policy), drift_data(500, 0.5, 0))
    as_played, policy.chance = evaluator.estimate(), 0.6
    assert evaluator.estimate().value > as_played.upper
    assert evaluator.estimate().lower < as_played.value


def pay_for_each_step(env):
    for outcomes in env.unwrapped.P.values():
        for action, possible in outcomes.items():
            outcomes[action] = [(chance, state, reward + 1, ends) for chance, state, reward, ends in possible]


@pytest.mark.slow
def test_a_table_that_changes_is_no_longer_believed_and_the_older_data_are_left_out():
    env, callback = gym.make(LAKE), PolicyEvaluationCallback(seed=0)
    model = quick_ppo(env, n_steps=2048, learning_rate=0)
    model.learn(12_288, callback=[callback, Hook(lambda timestep: timestep != 8192 or pay_for_each_step(env))])
    assert not any("may change" in str(estimate) for estimate in callback.history[:4])
    assert all("env appears to have changed" in estimate.caveat for estimate in callback.history[4:])
    assert_all_hold(exact_value(env, ModelPolicy(model)), callback.history[4:])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["current", Coin()], ids=["current", "fixed"])
def test_a_curriculum_on_box_observations_leaves_the_older_data_out(target):
    bonus, callback = [0], PolicyEvaluationCallback(target, seed=0)
    env = gym.wrappers.TransformReward(Drift(), lambda reward: reward + bonus[-1])
    model = quick_ppo(env, n_steps=2048, learning_rate=0)
    model.learn(16_384, callback=[callback, Hook(lambda timestep: timestep != 8192 or bonus.append(1))])
    assert Drift.value(0.5, 0.99) in callback.history[3]
    assert all(2 * Drift.value(0.5, 0.99) in each and each.bounded for each in callback.history[4:])
    # For three reports, the change is taken to be going on.
    assert callback.history[-1].width < 20


@pytest.mark.slow
def test_precision_does_not_stop_on_a_stretch_that_lacks_a_rare_outcome():
    class Rare(gym.Env):
        observation_space, action_space = Drift().observation_space, Drift.action_space

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.zeros(1, np.float32), {}

        def step(self, action):
            reward = -20 if self.np_random.random() < 0.01 else 1 + 0.3 * self.np_random.normal()
            return np.zeros(1, np.float32), reward, True, False, {}

    estimates = (evaluate(Coin(), Rare(), n_steps=1000, seed=s, precision=0.15, log_freq=100) for s in range(RUNS))
    assert_covers(0.79, estimates, widest=0.31)
