"""The callback's estimates, and its life cycle."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CallbackList, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_obi import EpsilonGreedy, ModelPolicy, PolicyEvaluationCallback, Polynomial, exact_value, optimal_q_table
from tests.helpers import (
    LAKE,
    SEPSIS,
    Coin,
    Counter,
    Drift,
    Hook,
    Noise,
    assert_all_hold,
    assert_same,
    quick_ppo,
    recorded,
    small,
)

BOTH = {"current": "current", "greedy": "greedy"}


@pytest.mark.slow
@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {"n_steps": 256, "n_epochs": 2, "learning_rate": 3e-3}), (A2C, {"n_steps": 32}), (DQN, {"train_freq": 16})],
)
def test_every_target_follows_its_own_exact_value(algorithm, options, n_envs):
    model = algorithm("MlpPolicy", make_vec_env(LAKE, n_envs, seed=0), seed=0, **small(), **options)
    fixed = EpsilonGreedy(optimal_q_table(LAKE), 0.5)
    callback = PolicyEvaluationCallback(BOTH | {"fixed": fixed}, confidence_level=0.999, seed=0, eval_env=False)
    hits = []
    policies = {"current": ModelPolicy(model), "greedy": model, "fixed": fixed}

    def check(timestep):
        if timestep % 2048 == 0:
            hits.extend(exact_value(LAKE, policies[e.target]) in e for e in callback.history[-3:])

    model.learn(8192, callback=[callback, Hook(check)])
    assert hits == [True] * 12
    assert [e.timestep for e in callback.history[::3]] == [2048, 4096, 6144, 8192]
    assert callback.estimate().n_transitions == 8192
    assert callback.estimate().width < 0.3
    assert callback.ensemble("fixed").shape == (200, 16)


@pytest.mark.slow
def test_sampled_and_greedy_play_have_different_values():
    model = quick_ppo(SEPSIS, learning_rate=0, gamma=0.9)
    with torch.no_grad():
        model.policy.action_net.bias[7] = 2
    callback = PolicyEvaluationCallback(BOTH, seed=0)
    model.learn(12_000, callback=callback)
    sampled, greedy = exact_value(SEPSIS, ModelPolicy(model), 0.9), exact_value(SEPSIS, model, 0.9)
    assert (sampled in callback.estimate("current"), greedy in callback.estimate("current")) == (True, False)
    assert (sampled in callback.estimate("greedy"), greedy in callback.estimate("greedy")) == (False, True)
    assert str(callback.estimate("greedy")).startswith("greedy: value")
    assert "gamma=0.9," in str(callback.estimate())


class FiveSteps(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, view, terminates, times_out):
        self.view, self.terminates, self.times_out = view, terminates, times_out
        self.observation_space = gym.spaces.Box(0, 5, (1,)) if view == "box" else gym.spaces.Discrete(6)

    def show(self):
        shown = self.time if self.terminates else 0
        return {"box": np.array([shown], np.float32), "finite": shown, "hidden": 0}[self.view]

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        return self.show(), 1.0, self.terminates and self.time == 5, self.times_out and self.time == 5, {}


@pytest.mark.parametrize("view", ["finite", "box", "hidden"])
@pytest.mark.parametrize(("terminates", "times_out", "value"), [(0, 1, 10), (1, 0, 4.0951), (1, 1, 4.0951)])
def test_a_timeout_is_not_an_ending(view, terminates, times_out, value):
    callback = PolicyEvaluationCallback(seed=0)
    quick_ppo(FiveSteps(view, terminates, times_out), gamma=0.9).learn(1024, callback=callback)
    assert callback.estimate().value == pytest.approx(value, abs=0.01)
    assert value in callback.estimate()


@pytest.mark.parametrize("wrap", ["plain", "normalized", "stacked", "normalized, then stacked", "subprocess"])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_recorded_steps_equal_the_envs_own_log(algorithm, wrap):
    if (algorithm, wrap) == (DQN, "normalized, then stacked"):
        pytest.skip("SB3's DQN cannot run on this stack")
    env = SubprocVecEnv([Counter] * 2, "fork") if wrap == "subprocess" else DummyVecEnv([Counter] * 2)
    env = VecNormalize(env) if "normalized" in wrap else env
    env = VecFrameStack(env, 2) if "stacked" in wrap else env
    callback = PolicyEvaluationCallback(log_freq=50)
    options = {"n_steps": 64} if algorithm is PPO else {"learning_starts": 50}
    algorithm("MlpPolicy", env, seed=0, **small(), **options).learn(256, callback=callback)
    steps, here, there = recorded(callback)
    for index, log in enumerate(env.get_attr("log")):
        rows = steps.envs == index
        observations, actions, rewards, successors, terminated, truncated = map(np.array, zip(*log, strict=True))
        np.testing.assert_array_equal(here[rows, -2:], observations)
        np.testing.assert_allclose(there[rows, -2:], successors, atol=1e-4)
        for column, expected in [(steps.actions, actions), (steps.rewards, rewards), (steps.terminated, terminated)]:
            np.testing.assert_array_equal(column[rows], expected)
        np.testing.assert_array_equal(steps.truncated[rows], truncated)
        np.testing.assert_array_equal(steps.times[rows], observations[:, 1])
        if "stacked" in wrap:
            np.testing.assert_array_equal(there[rows, :2], observations)
            np.testing.assert_array_equal(here[rows, :2], (observations - 1) * (observations[:, 1:] > 0))
    env.close()


@pytest.mark.slow
def test_vec_normalize_leaves_a_fixed_policys_estimate_alone():
    def estimate(wrap):
        model, callback = (
            quick_ppo(wrap(DummyVecEnv([Drift])), learning_rate=0),
            PolicyEvaluationCallback(Coin(), seed=0),
        )
        torch.nn.init.zeros_(model.policy.action_net.weight)
        model.learn(4096, callback=callback)
        return callback.estimate()

    plain, normalized = estimate(lambda env: env), estimate(lambda env: VecNormalize(VecNormalize(env, norm_obs=False)))
    np.testing.assert_allclose([normalized.lower, normalized.upper], [plain.lower, plain.upper], rtol=1e-5)
    assert Drift.value(0.5, 0.99) in plain


def test_looking_changes_no_later_result():
    def history(looks):
        callback = PolicyEvaluationCallback(BOTH, log_freq=512, seed=0)
        quick_ppo("CartPole-v1").learn(
            1024, callback=[callback, Hook(lambda t: t % 77 or not looks or callback.estimate())]
        )
        return callback.history

    for quiet, watched in zip(history(False), history(True), strict=True):
        assert_same(quiet, watched)


@pytest.mark.parametrize("algorithm", [A2C, DQN])
@pytest.mark.parametrize("between", ["nothing", "early stop", "evaluate_policy", "reset", "set_env"])
def test_a_second_learn_records_no_false_step(algorithm, between):
    env, callback = DummyVecEnv([Counter]), PolicyEvaluationCallback()
    model = algorithm("MlpPolicy", env, seed=0, **small())
    model.learn(60, callback=CallbackList([callback, Hook(lambda t: between != "early stop" or t < 42)]))
    first_run = callback.estimate().n_transitions
    if between == "evaluate_policy":
        evaluate_policy(model, env, 1, warn=False)
    if between == "set_env":
        model.set_env(env)
    model.learn(40, callback=callback, reset_num_timesteps=between == "reset")
    steps, here, there = recorded(callback)
    assert len(steps) == first_run + 40 - (between not in ("reset", "nothing"))
    assert (steps.times >= 0).all() or between not in ("reset", "nothing")
    np.testing.assert_array_equal(there, here + 1)
    np.testing.assert_array_equal(steps.times[steps.times >= 0], here[steps.times >= 0, 1])
    callback.on_training_end()
    assert len(callback.history) == 2


@pytest.mark.slow
def test_data_are_kept_for_the_same_task_and_dropped_for_another():
    model, callback = quick_ppo(gym.make(LAKE)), PolicyEvaluationCallback(seed=0)
    model.learn(512, callback=callback)
    for env, n_transitions in [(gym.make(LAKE), 1024), (gym.make(LAKE, is_slippery=False), 512)]:
        model.set_env(env)
        model.learn(512, callback=callback)
        assert callback.estimate().n_transitions == n_transitions


@pytest.mark.slow
def test_a_moving_target_replays_scalar_steps():
    callback = PolicyEvaluationCallback(step_size=Polynomial(), method="tdc", seed=0)
    model = quick_ppo(SEPSIS).learn(2048, callback=callback)
    assert exact_value(SEPSIS, ModelPolicy(model)) in callback.estimate()
    assert callback.estimate().diagnostics["distance_to_go"] < -0.3


def test_plain_return_uses_the_envs_time_limit():
    env, callback = gym.make(SEPSIS, max_episode_steps=5), PolicyEvaluationCallback(gamma=1, seed=0)
    model = quick_ppo(env).learn(4096, callback=callback)
    assert exact_value(env, ModelPolicy(model), 1) in callback.estimate()
    assert exact_value(SEPSIS, ModelPolicy(model), 1) not in callback.estimate()


def test_arguments_as_yaml_gives_them(tmp_path):
    quick_ppo(LAKE).save(tmp_path / "old")
    arguments = {"log_freq": "1e2", "gamma": "9e-1", "step_size": {"alpha0": "1e-1", "burn_in": 10}}
    callback = PolicyEvaluationCallback(target={"old": str(tmp_path / "old.zip")}, **arguments)
    quick_ppo(LAKE).learn(256, callback=callback)
    assert [(e.target, e.timestep, e.gamma) for e in callback.history] == [("old", t, 0.9) for t in (100, 200, 256)]
    assert callback.evaluator.settings.step_size == Polynomial(0.1, burn_in=10)


def test_nan_rewards_do_not_stop_training():
    callback = PolicyEvaluationCallback(log_freq=100)
    model = DQN("MlpPolicy", Counter(reward=lambda count: np.nan if count == 200 else count % 3), seed=0, **small())
    with pytest.warns(UserWarning, match="rewards has NaN"):
        model.learn(400, callback=callback)
    assert model.num_timesteps == 400
    assert not callback.estimate().bounded
    assert "NaN" in callback.estimate().note


def test_a_target_with_nan_weights_spoils_only_its_own_estimate():
    old = quick_ppo(SEPSIS)
    callback = PolicyEvaluationCallback({"old": old, "new": "current"}, seed=0)
    spoil = Hook(lambda t: torch.nn.init.constant_(old.policy.action_net.bias, np.nan))
    with pytest.warns(UserWarning, match="old"):
        quick_ppo(SEPSIS).learn(1024, callback=[callback, spoil])
    assert [estimate.bounded for estimate in callback.history] == [False, True]


@pytest.mark.parametrize(
    ("model", "callback", "message"),
    [
        (lambda: ARS("LinearPolicy", "Pendulum-v1"), PolicyEvaluationCallback, "ARS shows no transitions"),
        (lambda: quick_ppo(LAKE), lambda: PolicyEvaluationCallback(np.zeros((64, 4))), "does not fit"),
        (lambda: quick_ppo(LAKE), lambda: PolicyEvaluationCallback(quick_ppo(SEPSIS)), "model's spaces"),
        (lambda: quick_ppo(LAKE), lambda: PolicyEvaluationCallback("gredy"), "'current' and 'greedy'"),
        (lambda: quick_ppo(LAKE), lambda: PolicyEvaluationCallback(method="q"), "method must be"),
        (lambda: quick_ppo(Counter(gym.spaces.Discrete(2, start=5))), PolicyEvaluationCallback, "start at 0"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(model, callback, message):
    model = model()
    with pytest.raises(ValueError, match=message):
        model.learn(100, callback=callback())
    assert model.num_timesteps == 0


@pytest.mark.parametrize("attach", [lambda c: EveryNTimesteps(1, c), lambda c: EveryNTimesteps(9, c), lambda c: [c, c]])
def test_missed_or_doubled_steps_are_refused(attach):
    with pytest.raises(ValueError, match="every step exactly once"):
        quick_ppo(LAKE).learn(100, callback=attach(PolicyEvaluationCallback()))


@pytest.mark.slow
@pytest.mark.parametrize("eval_env", ["auto", "Pendulum-v1", gym.make("Pendulum-v1"), make_vec_env("Pendulum-v1", 2)])
def test_eval_env_speaks_for_a_deterministic_policy(eval_env):
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = SAC("MlpPolicy", env, gamma=0.9, seed=0, train_freq=50, **small())
    callback = PolicyEvaluationCallback("greedy", eval_env=eval_env, eval_steps=4000, gamma=1, seed=0)
    model.learn(300, callback=callback)
    env.training, env.norm_reward = False, False
    assert evaluate_policy(model, env, 20)[0] in callback.estimate()
    assert callback.estimate().width < 700
    assert callback.estimate().timestep == 300
    assert callback.estimate().diagnostics["episodes_played"] >= 20


def test_auto_copies_wrappers_and_leaves_the_monitor_file_alone(tmp_path):
    def doubled(env):
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    env = VecFrameStack(make_vec_env("CartPole-v1", seed=0, wrapper_class=doubled, monitor_dir=str(tmp_path)), 3)
    callback = PolicyEvaluationCallback("greedy", eval_env="auto", gamma=1, seed=0)
    model = quick_ppo(env).learn(256, callback=callback)
    lengths = np.loadtxt(tmp_path / "0.monitor.csv", delimiter=",", skiprows=2)[:, 1]
    assert lengths.sum() <= 256
    assert callback.estimate().value == pytest.approx(2 * evaluate_policy(model, env, 200)[0], rel=0.1)
    env.close()


def test_auto_remakes_envs_that_run_in_subprocesses():
    env = make_vec_env("CartPole-v1", vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    callback = PolicyEvaluationCallback("greedy", eval_env="auto")
    quick_ppo(env).learn(256, callback=callback)
    env.close()
    assert callback.estimate().bounded


def test_the_training_env_is_no_eval_env():
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match="must not be the training env"):
        quick_ppo(env).learn(10, callback=PolicyEvaluationCallback(eval_env=env))


def test_without_ratios_it_says_so_once_and_invents_none():
    callback = PolicyEvaluationCallback(log_freq=200, eval_env=False)
    with pytest.warns(UserWarning, match="has no band") as caught:
        TD3("MlpPolicy", "Pendulum-v1", train_freq=50, seed=0, **small()).learn(800, callback=callback)
    assert len(caught) == 1
    assert all(not estimate.bounded and "eval_env" in estimate.note for estimate in callback.history)


@pytest.mark.filterwarnings("ignore:.*has no band")
@pytest.mark.parametrize(("sde_sample_freq", "bounded"), [(4, True), (-1, False)])
def test_gsde_uses_its_own_rollout_if_the_noise_is_redrawn(sde_sample_freq, bounded):
    callback = PolicyEvaluationCallback(log_freq=1024, eval_env=False)
    quick_ppo("Pendulum-v1", n_steps=1024, use_sde=True, sde_sample_freq=sde_sample_freq).learn(2048, callback=callback)
    assert [estimate.bounded for estimate in callback.history] == [bounded, bounded]
    assert not callback.estimate().bounded


@pytest.mark.parametrize("disturbed", [False, True])
def test_a_resumed_time_limit_is_not_taken_for_an_ending(disturbed):
    model, callback = quick_ppo(gym.wrappers.TimeLimit(Drift(ending=0), 100)), PolicyEvaluationCallback(gamma=1)
    for _ in range(3):
        model.learn(256, callback=callback, reset_num_timesteps=False)
        if disturbed:
            model.get_env().step(np.zeros(1, int))
    steps = recorded(callback)[0]
    assert (steps.timed_out.sum(), (steps.terminated & ~steps.timed_out).sum()) == (7, 0)


def test_a_placeholder_after_termination_does_no_harm():
    class Blank(Drift):
        def step(self, action):
            observation, reward, terminated, *rest = super().step(action)
            return observation * np.nan if terminated else observation, reward, terminated, *rest

    callback = PolicyEvaluationCallback(seed=0)
    quick_ppo(Blank()).learn(1024, callback=callback)
    assert callback.estimate().bounded


@pytest.mark.slow
def test_luck_in_training_is_not_taken_for_skill():
    def estimates():
        for seed in range(8):
            callback = PolicyEvaluationCallback("greedy", log_freq=10**6, seed=seed)
            PPO("MlpPolicy", make_vec_env(Noise, 8), n_steps=256, batch_size=256, seed=seed).learn(
                4096, callback=callback
            )
            yield callback.estimate()

    assert_all_hold(0, estimates())


def test_auto_copies_every_env_as_it_is_now():
    env = DummyVecEnv([Noise, Noise])
    env.envs[1].mean = 10
    callback = PolicyEvaluationCallback("greedy", eval_env="auto", seed=0)
    quick_ppo(env, n_steps=8, batch_size=16).learn(16, callback=callback)
    assert callback.estimate().value == pytest.approx(5, abs=0.3)
