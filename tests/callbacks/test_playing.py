"""By default the targets play real episodes, where that is safe and within a budget."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import ClipReward, RecordVideo, TimeLimit, TransformReward
from stable_baselines3 import A2C, DQN, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from benchmarks.tasks.monte_carlo import monte_carlo_values, parallel_envs
from sb3_obi import PolicyEvaluationCallback, compare
from sb3_obi.callbacks.playing import Playing
from sb3_obi.core.estimate import PLAYED
from sb3_obi.sources.live.copies import freezing
from tests.helpers import RUNS, Coin, Hook, assert_all_hold, assert_covers, assert_same, quick_ppo, small

pytestmark = pytest.mark.filterwarnings("ignore:.*has no band")


def lean(observations):
    """A deterministic CartPole policy, which no steps of a random one can speak for."""
    return (observations[:, 2] > 0).astype(int)


def n_played(estimate):
    return estimate.diagnostics.get(PLAYED, 0)


@pytest.mark.slow
def test_the_same_episodes_give_a_value_and_a_return_that_cover():
    callbacks = [PolicyEvaluationCallback(lean, seed=seed) for seed in range(RUNS)]
    model = quick_ppo("CartPole-v1", n_steps=16, batch_size=16, n_epochs=1)
    for callback in callbacks:
        model.learn(16, callback=callback)
    values, returns = ([getattr(each, name)[0] for each in callbacks] for name in ("history", "return_history"))
    true_value, true_return = monte_carlo_values(parallel_envs("CartPole-v1", 20_000), lean, 0.99, 500)
    assert_covers(true_value, values, widest=8)
    assert_covers(true_return, returns, widest=12)
    np.testing.assert_allclose(values[0].returns.values, (1 - 0.99 ** returns[0].returns.values) / 0.01)


def test_a_policy_without_noise_gets_a_band_and_no_warning():
    callback = PolicyEvaluationCallback(seed=0)
    model = TD3("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1")), train_freq=100, seed=0, **small())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.learn(400, callback=callback)
    assert [(each.bounded, n_played(each)) for each in (callback.history[0], callback.return_history[0])] == [
        (True, 16)
    ] * 2


def test_a_target_that_training_speaks_for_plays_nothing():
    callback = PolicyEvaluationCallback({"current": "current", "lean": lean}, seed=0)
    quick_ppo("CartPole-v1", n_steps=2048).learn(2048, callback=callback)
    assert [bool(n_played(estimate)) for estimate in callback.history] == [False, True]


def test_targets_play_the_same_seeds():
    callback = PolicyEvaluationCallback({"a": lean, "b": lambda x: lean(x)}, seed=0)
    quick_ppo("CartPole-v1").learn(256, callback=callback)
    assert compare(*callback.return_history[:2]).value == 0


STEPS = []


class OwnPole(CartPoleEnv):
    def step(self, action):
        STEPS.append(action)
        return super().step(action)


class OwnWrapper(gym.Wrapper):
    def step(self, action):
        STEPS.append(action)
        return super().step(action)


class OwnVecWrapper(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        STEPS.append(None)
        return self.venv.step_wait()


def with_own_step():
    env = gym.make("CartPole-v1")
    step = env.step
    env.step = lambda action: STEPS.append(action) or step(action)
    return env


@pytest.mark.parametrize(
    "make",
    [
        lambda: TimeLimit(OwnPole(), 500),
        lambda: OwnWrapper(gym.make("CartPole-v1")),
        lambda: OwnVecWrapper(make_vec_env("CartPole-v1")),
        with_own_step,
        lambda: TransformReward(gym.make("CartPole-v1"), lambda reward: STEPS.append(reward) or reward),
    ],
)
def test_an_env_of_the_users_own_is_neither_copied_nor_stepped(make, monkeypatch):
    monkeypatch.setattr(freezing, "frozen", pytest.fail)
    STEPS.clear()
    quick_ppo(make()).learn(256, callback=(callback := PolicyEvaluationCallback(lean)))
    assert (callback.history[0].bounded, callback.estimate().bounded, len(STEPS)) == (False, False, 256)


def test_false_forbids_it_and_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(freezing, "frozen", pytest.fail)
    model = quick_ppo("CartPole-v1").learn(256, callback=(callback := PolicyEvaluationCallback(lean, eval_env=False)))
    callback.save(tmp_path / "saved")
    model.learn(256, callback=(loaded := PolicyEvaluationCallback.load(tmp_path / "saved", lean)))
    assert [estimate.bounded for estimate in loaded.history] == [False, False]


def test_the_copies_write_no_file_and_leave_training_as_it_was(tmp_path):
    def run(folder, callback):
        env = RecordVideo(gym.make("CartPole-v1", render_mode="rgb_array"), str(folder), lambda episode: episode > 50)
        model = quick_ppo(Monitor(env, str(folder / "log"))).learn(512, callback=callback)
        files = {file.name: len(file.read_text().splitlines()) for file in folder.iterdir()}
        return files, model.policy.parameters_to_vector().tolist()

    callback = PolicyEvaluationCallback(lean, log_freq=256)
    assert run(tmp_path / "with", callback) == run(tmp_path / "without", None)
    assert n_played(callback.history[-1])


def test_a_copy_opens_no_window(monkeypatch):
    env = gym.make("InvertedPendulum-v5", render_mode="human").unwrapped
    monkeypatch.setattr(type(env), "render", lambda self: pytest.fail("It was rendered."))
    twin = freezing.thawed(freezing.frozen(env))
    twin.reset(seed=0)
    assert twin.step(np.zeros(1))[1] == 1


def test_unlike_envs_count_equally_and_as_they_are_now():
    def make(bonus):
        return lambda: Monitor(ClipReward(TimeLimit(gym.make("CartPole-v1"), 5), min_reward=1 + bonus))

    env = SubprocVecEnv([make(0), make(10)], "fork")
    callback = PolicyEvaluationCallback(Coin(1), seed=0, gamma=1)
    shorten = Hook(lambda timestep: env.env_method("set_wrapper_attr", "_max_episode_steps", 3))
    quick_ppo(VecFrameStack(env, 2), n_steps=2, batch_size=4).learn(4, callback=[callback, shorten])
    env.close()
    assert callback.history[0].value == 3 * 6


def slow_learner():
    return DQN("MlpPolicy", "CartPole-v1", train_freq=64, seed=0, **small())


@pytest.mark.slow
def test_dear_episodes_make_reports_rarer_and_a_seeded_run_repeats():
    first, second = (PolicyEvaluationCallback(lambda x: (x[:, 2] + x[:, 3] > 0) * 1, seed=0) for _ in range(2))
    slow_learner().learn(40_960, callback=first)
    slow_learner().learn(40_960, callback=[second, Hook(lambda timestep: timestep % 9000 or second.estimate())])
    assert 1 < len(first.history) < 5
    assert first.history[-1].timestep == 40_960
    assert all(estimate.bounded and n_played(estimate) >= 16 for estimate in first.history)
    for pair in zip(first.return_history, second.return_history, strict=True):
        assert_same(*pair)


def test_with_log_freq_every_report_comes_and_only_auto_plays_at_each():
    default, auto = (PolicyEvaluationCallback(lean, 100, eval_env=given, eval_steps=100) for given in (None, "auto"))
    slow_learner().learn(384, callback=[default, auto])
    assert [estimate.bounded for estimate in default.history] == [False, False, False, True]
    assert [estimate.bounded for estimate in auto.history] == [True] * 4


def test_the_budget_is_saved_and_copied(tmp_path):
    callback = PolicyEvaluationCallback(lean, seed=0)
    model = A2C("MlpPolicy", "CartPole-v1", seed=0, **small()).learn(4000, callback=callback)
    callback.save(tmp_path / "saved")
    resumed = [callback, copy.deepcopy(callback), PolicyEvaluationCallback.load(tmp_path / "saved", lean)]
    model.learn(4000, callback=resumed, reset_num_timesteps=False)
    assert len({tuple((each.timestep, each.value) for each in other.history[-2:]) for other in resumed}) == 1


def test_a_loop_of_short_runs_keeps_to_the_budget():
    model, callback = quick_ppo("CartPole-v1", n_steps=64), PolicyEvaluationCallback(lean)
    for _ in range(3):
        model.learn(64, callback, reset_num_timesteps=False)
    assert [n_played(estimate) for estimate in callback.history] == [16, 0, 0]


def test_the_models_seed_is_enough_to_repeat_a_run():
    callbacks = [PolicyEvaluationCallback(lean) for _ in range(2)]
    quick_ppo("CartPole-v1", seed=3).learn(256, callbacks)
    assert_same(*(callback.history[0] for callback in callbacks))


@pytest.mark.parametrize(
    "broken", ["recent_episodes.RecentEpisodes.estimate", "policy_evaluation.PolicyEvaluationCallback._over_all_looks"]
)
def test_an_error_in_making_a_report_does_not_stop_training(broken, monkeypatch):
    monkeypatch.setattr(f"sb3_obi.callbacks.{broken}", lambda *arguments: 1 / 0)
    with pytest.warns(UserWarning, match="division by zero"):
        model = quick_ppo("CartPole-v1").learn(512, PolicyEvaluationCallback(log_freq=256))
    assert model.num_timesteps == 512


def test_an_error_of_a_child_callback_reaches_the_user():
    child = Hook(lambda timestep: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quick_ppo("CartPole-v1").learn(256, PolicyEvaluationCallback(callback_after_eval=child))


def test_copies_of_a_mujoco_env_write_no_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = freezing.frozen(gym.make("HalfCheetah-v5"))
    (tmp_path / "MUJOCO_LOG.TXT").unlink(missing_ok=True)
    freezing.thawed(copy)
    assert not list(tmp_path.iterdir())


def test_a_policy_that_is_stuck_is_cut_short():
    """The env has no time limit, and this policy walks into its edge for ever."""
    callback = PolicyEvaluationCallback(np.zeros(48, int), seed=0)
    quick_ppo(DummyVecEnv([lambda: gym.make("CliffWalking-v1")])).learn(256, callback=callback)
    assert_all_hold(-100, callback.history)
    assert not callback.return_history[0].bounded


def test_an_error_in_playing_stops_nothing(monkeypatch):
    monkeypatch.setattr(Playing, "_play", lambda *arguments: 1 / 0)
    with pytest.warns(UserWarning, match="could not play"):
        model = quick_ppo("CartPole-v1").learn(256, callback=(callback := PolicyEvaluationCallback(lean)))
    assert (model.num_timesteps, "division by zero" in callback.history[0].note) == (256, True)


def test_a_warning_is_two_sentences_and_its_advice_works():
    with pytest.warns(UserWarning, match="has no band") as caught:
        quick_ppo(TimeLimit(OwnPole(), 500)).learn(256, callback=PolicyEvaluationCallback(lean))
    (what, remedy) = str(caught[0].message).split(". ")
    assert (what.startswith("value/target has no band"), remedy.startswith("Pass eval_env='auto'")) == (True, True)
    quick_ppo(TimeLimit(OwnPole(), 500)).learn(
        256, callback=(callback := PolicyEvaluationCallback(lean, eval_env="auto"))
    )
    assert callback.history[0].bounded
