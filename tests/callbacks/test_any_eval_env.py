"""Our EvalCallback runs wherever SB3's does, and the other players with it."""

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import IdentityEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecMonitor, VecVideoRecorder

from sb3_obi import EvalCallback, PolicyEvaluationCallback, evaluate, read_history, select_best
from tests.helpers import LAKE, assert_all_hold, quick_ppo

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment is not", "ignore:Training and eval env")


def evaluated(env, model, kind=EvalCallback, **keywords):
    callback = kind(env, eval_freq=64, verbose=0, **keywords)
    model.learn(64, callback=callback)
    return callback


def tiny(env, algorithm=PPO):
    return algorithm("MlpPolicy", env, n_steps=64, n_epochs=1, learning_rate=0, seed=0)


class Jobs(gym.Env):
    """It has masks only while an episode is under way. Only the allowed actions pay."""

    observation_space, action_space = gym.spaces.Box(0, 20, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = list(self.np_random.integers(2, size=self.np_random.integers(3, 9)))
        self.share = 1 / len(self.jobs)
        return np.float32([len(self.jobs)]), {}

    def step(self, action):
        return np.float32([len(self.jobs)]), self.share * (action == self.jobs.pop(0)), not self.jobs, False, {}

    def action_masks(self):
        return np.arange(2) == self.jobs[0]


class Plain(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


@pytest.mark.parametrize("wrap", [lambda env: env, Plain])
@pytest.mark.parametrize("n_envs", [2, 8])
def test_idle_envs_are_not_asked_for_masks(n_envs, wrap):
    model, env = tiny(make_vec_env(Jobs), MaskablePPO), wrap(make_vec_env(Jobs, n_envs))
    assert evaluated(env, model).last_mean_reward == pytest.approx(1)
    assert evaluate(model, env, n_episodes=5, gamma=1).value == pytest.approx(1)
    assert select_best({"a": model}, env, n_episodes=5).estimates["a"].value == pytest.approx(1)


def test_training_without_masks_is_judged_without_them():
    def mean(kind):
        env = make_vec_env(lambda: InvalidActionEnvDiscrete(dim=8, n_invalid_actions=6), seed=0)
        callback = kind(env, eval_freq=64, n_eval_episodes=30, verbose=0)
        tiny(make_vec_env(lambda: InvalidActionEnvDiscrete(dim=8)), MaskablePPO).learn(64, callback, use_masking=False)
        return callback

    assert_all_hold(mean(callbacks.EvalCallback).last_mean_reward, mean(EvalCallback).history)


class ReadsInfo(Plain):
    def step_wait(self):
        step = self.venv.step_wait()
        assert all("prob" in info for info in step[3])
        return step


class IgnoresSeeds(Plain):
    def seed(self, seed=None):
        return [None] * self.num_envs


class RefusesSeeds(Plain):
    """As SuperSuit's vector of PettingZoo's agents does."""

    def seed(self, seed=None):
        raise AttributeError("no seed")


@pytest.mark.parametrize("wrap", [ReadsInfo, IgnoresSeeds, RefusesSeeds])
def test_wrappers_of_the_users_own(wrap):
    env, down = wrap(make_vec_env(LAKE, 3, env_kwargs={"is_slippery": False})), np.ones(16, int)
    assert len(evaluated(env, tiny(LAKE)).history[0].returns) == 5
    assert evaluate(down, env, n_episodes=5, metric="length").value == 3
    assert evaluate(down, env, n_steps=90, metric="length").value == pytest.approx(3)


@pytest.mark.slow
def test_spare_envs_can_be_rendered_and_filmed(tmp_path):
    env = VecVideoRecorder(make_vec_env(LAKE, 8), str(tmp_path), lambda step: step == 0, 2)
    assert len(evaluated(env, tiny(LAKE), render=True).history[0].returns) == 5
    assert list(tmp_path.glob("*.mp4"))


class Lives(gym.Env):
    """Three lives of four steps. Later ones pay more."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    ale = property(lambda self: self)

    def lives(self):
        return 3 - self.time // 4

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, float(self.time), self.time >= 12, False, {}


@pytest.mark.parametrize("wrap", [VecMonitor, lambda env: env])
def test_every_life_counts_where_lives_are_the_episodes(wrap):
    def make():
        return wrap(DummyVecEnv([lambda: EpisodicLifeEnv(Lives())]))

    ours, theirs = (
        evaluated(make(), tiny(Lives()), kind, n_eval_episodes=6) for kind in (EvalCallback, callbacks.EvalCallback)
    )
    assert ours.last_mean_reward == pytest.approx(theirs.last_mean_reward)
    if wrap is VecMonitor:
        assert evaluate(np.zeros(1, int), make(), n_episodes=6, metric="return").value == pytest.approx(64 / 3)


def test_a_subclass_gets_the_locals_that_sb3_gives():
    def names(kind):
        class Spy(kind):
            def _log_success_callback(self, locals_, globals_):
                self.names = set(locals_)

        return evaluated(make_vec_env(LAKE), tiny(LAKE), Spy).names

    assert names(EvalCallback) == names(callbacks.EvalCallback)


def test_sb3s_own_loop_lists_the_episodes_in_the_order_of_their_seeds():
    model = tiny("CartPole-v1")
    envs = Plain(make_vec_env("CartPole-v1", 8)), make_vec_env("CartPole-v1", 8)
    first, second = (evaluated(env, model, n_eval_episodes=8).history[0].returns.values for env in envs)
    np.testing.assert_array_equal(first, second)
    assert (np.diff(first) < 0).any()


VECTORS = {
    "compiled": lambda: gym.make_vec("CartPole-v1", 4),
    **{
        f"{kind}, {mode.value}": lambda kind=kind, mode=mode: gym.make_vec(
            "CartPole-v1", 4, kind, {"autoreset_mode": mode} | ({"context": "fork"} if kind == "async" else {})
        )
        for kind in ("sync", "async")
        for mode in gym.vector.AutoresetMode
    },
}


@pytest.mark.filterwarnings("error:An episode's last")
@pytest.mark.parametrize("make", VECTORS.values(), ids=VECTORS)
def test_gymnasiums_own_vector_envs(make, request):
    model, env = tiny("CartPole-v1"), make()
    request.addfinalizer(env.close)
    truth = evaluate(model, "CartPole-v1", n_episodes=500, gamma=1).value
    watching = PolicyEvaluationCallback("greedy", eval_env=env, eval_steps=4000, gamma=1, horizon=500, seed=0)
    model.learn(64, watching)
    played = [
        evaluate(model, env, gamma=1, horizon=500, **budget) for budget in ({"n_episodes": 30}, {"n_steps": 4000})
    ]
    assert_all_hold(truth, [*evaluated(env, model, n_eval_episodes=30).history, *watching.history, *played])


def test_a_resumed_run_keeps_the_earlier_evaluations(tmp_path):
    def learn(model, kind=EvalCallback, **keywords):
        callback = kind(make_vec_env("CartPole-v1"), eval_freq=128, log_path=tmp_path, verbose=0, **keywords)
        model.learn(256, callback, reset_num_timesteps=False)
        return [estimate.timestep for estimate in read_history(tmp_path) if estimate.returns is not None]

    model = quick_ppo("CartPole-v1", tensorboard_log=tmp_path / "board")
    assert learn(model, callbacks.EvalCallback) == [128, 256]
    model.save(tmp_path / "model")
    assert learn(model) == [128, 256, 384, 512]
    assert not list(tmp_path.glob("*earlier*"))
    # SB3's means have no bands, and must not be paired with ours.
    bands = [(each.timestep, each.value) for each in read_history(model.logger.dir)]
    assert bands == [(each.timestep, pytest.approx(each.value)) for each in read_history(tmp_path)[2:]]
    # Rows that do not fit, or that come after the checkpoint, are kept in another file.
    assert learn(PPO.load(tmp_path / "model", model.get_env())) == [128, 256, 384, 512]
    assert learn(model, n_eval_episodes=3) == [640, 768]
    assert [len(np.load(file)["timesteps"]) for file in tmp_path.glob("evaluations_earlier_?.npz")] == [4, 4]


def test_a_resumed_run_keeps_a_better_best_model(tmp_path):
    def learn(model):
        paths = {"log_path": tmp_path, "best_model_save_path": tmp_path}
        callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=64, verbose=0, **paths)
        model.learn(64, callback, reset_num_timesteps=False)
        return callback.last_mean_reward

    model = tiny("CartPole-v1")
    before = learn(model)
    model.policy.action_net.bias.data[0] += 100
    assert learn(model) < before
    assert PPO.load(tmp_path / "best_model").num_timesteps == 64


def test_copies_of_an_env_that_draws_from_its_spaces_play_different_episodes():
    env = make_vec_env(lambda: IdentityEnv(4))
    assert len(set(evaluated(env, tiny(IdentityEnv(4)), n_eval_episodes=10).history[0].returns.values)) > 3
