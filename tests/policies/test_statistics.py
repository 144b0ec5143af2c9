"""A saved model gets its own statistics and its own env, or is refused."""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import yaml
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_obi import ModelPolicy, evaluate, evaluate_policies
from tests.helpers import Hook, quick_ppo, small

MISSING = "trained under VecNormalize"


def normalized(algorithm=PPO, env="Pendulum-v1", seed=0, **options):
    env = VecNormalize(make_vec_env(env, 2, seed=seed), **options)
    if algorithm is PPO:
        return quick_ppo(env, n_steps=32, batch_size=64, seed=seed), env
    return SAC("MlpPolicy", env, learning_starts=10**6, buffer_size=500, seed=seed, **small()), env


def means(path):
    return [mean.tolist() for mean, _ in ModelPolicy(path).normalizer().statistics.values()]


def zoo_run(folder, env_id, **config):
    (folder / env_id).mkdir()
    (folder / env_id / "args.yml").write_text(yaml.dump(OrderedDict(env=env_id, env_kwargs=None, gym_packages=[])))
    (folder / env_id / "config.yml").write_text(yaml.dump(OrderedDict(config)))
    return folder / env_id


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("name", ["vecnormalize.pkl", "model/vecnormalize.pkl", "model_vecnormalize.pkl"])
def test_a_file_saved_with_the_model_is_used(algorithm, name, tmp_path):
    (model, env), _ = normalized(algorithm), (tmp_path / "model").mkdir()
    model.learn(128).save(tmp_path / "model.zip")
    env.save(tmp_path / name)
    assert means(tmp_path / "model.zip") == [env.obs_rms.mean.tolist()]


@pytest.mark.parametrize("best", [70, 128])
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_each_checkpoint_has_its_own(algorithm, best, tmp_path):
    def save_as_best(timestep):
        seen[timestep] = [env.obs_rms.mean.tolist()]
        if timestep == best:
            model.save(tmp_path / "best/best_model")
            env.save(tmp_path / "best/vecnormalize.pkl")

    (model, env), seen = normalized(algorithm), {}
    (tmp_path / "best").mkdir()
    model.learn(128, callback=[CheckpointCallback(20, tmp_path, save_vecnormalize=True), Hook(save_as_best)])
    for timestep in (40, 80, 120):
        assert means(tmp_path / f"rl_model_{timestep}_steps.zip") == seen[timestep]
    assert means(tmp_path / "best/best_model.zip") == seen[best]


def test_another_models_file_is_never_used(tmp_path):
    normalized(seed=1)[0].learn(128).get_env().save(tmp_path / "vecnormalize.pkl")
    normalized()[0].learn(128).save(tmp_path / "twin")
    with pytest.raises(ValueError, match="another model"):
        ModelPolicy(tmp_path / "twin")
    quick_ppo("Pendulum-v1").learn(1).save(tmp_path / "plain")
    assert means(tmp_path / "plain") == []
    for seed in range(10):
        plain = SAC("MlpPolicy", "Pendulum-v1", learning_starts=10**6, buffer_size=500, seed=seed, **small())
        plain.learn(200 + seed).save(tmp_path / "plain")
        assert means(tmp_path / "plain") == []


def test_an_off_policy_model_that_shows_nothing_takes_a_named_file_and_doubts_another(tmp_path):
    def unbounded():
        return gym.wrappers.TransformObservation(
            gym.make("Pendulum-v1"), lambda x: x + 9, gym.spaces.Box(-99, 99, (3,))
        )

    model, env = normalized(SAC, unbounded)
    model.learn(200).save(tmp_path / "model")
    model.learn(200, reset_num_timesteps=False)
    env.save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(ValueError, match="may have been trained"):
        ModelPolicy(tmp_path / "model")
    env.save(tmp_path / "model_vecnormalize.pkl")
    assert means(tmp_path / "model") == [env.obs_rms.mean.tolist()]


@pytest.mark.parametrize("norm_obs", [True, False])
def test_vectors_of_bytes(norm_obs, tmp_path):
    def make():
        space = gym.spaces.Box(0, 255, (4,), np.uint8)
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: np.uint8(128 + 30 * x), space)

    model, env = normalized(env=make, norm_obs=norm_obs)
    model.learn(64).save(tmp_path / "model")
    if norm_obs:
        with pytest.raises(ValueError, match=MISSING):
            ModelPolicy(tmp_path / "model")
        env.save(tmp_path / "vecnormalize.pkl")
    assert means(tmp_path / "model") == ([env.obs_rms.mean.tolist()] if norm_obs else [])


@pytest.mark.parametrize("training", [True, False])
def test_an_envs_statistics_never_replace_the_models_own(training, tmp_path):
    def fresh():
        env = VecNormalize(make_vec_env("Pendulum-v1"), training=training)
        env.reset()
        return env

    (model, env), other = normalized(), normalized(seed=1)[0].learn(64).get_env()
    model.learn(128).save(tmp_path / "model")
    with pytest.raises(ValueError, match="learnt none yet"):
        evaluate(tmp_path / "model", fresh())
    with pytest.raises(ValueError, match="learnt none yet"):
        evaluate(PPO.load(tmp_path / "model", env=fresh()), "Pendulum-v1")
    env.save(tmp_path / "vecnormalize.pkl")
    for given in (fresh(), other):
        ours, true = (evaluate(tmp_path / "model", each, n_steps=800) for each in (given, given.venv))
        assert ours.value == pytest.approx(true.value, rel=1e-6)


def test_zoo_checkpoints_do_not_get_the_final_statistics(tmp_path):
    folder = zoo_run(tmp_path, "Pendulum-v1", normalize=True)
    for algorithm in (PPO, SAC):
        model, env = normalized(algorithm)
        model.learn(128, callback=CheckpointCallback(20, tmp_path)).save(tmp_path / "Pendulum-v1.zip")
        env.save(folder / "vecnormalize.pkl")
        assert means(tmp_path / "Pendulum-v1.zip") == [env.obs_rms.mean.tolist()]
        with pytest.raises(ValueError, match="saved at another time"):
            ModelPolicy(tmp_path / "rl_model_40_steps.zip")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [{}, {"n_jobs": 1}])
def test_an_id_stands_for_the_zoo_runs_env(workers, tmp_path):
    wrappers = [{"gymnasium.wrappers.ClipReward": {"min_reward": -3}}]
    zoo_run(tmp_path, "CartPole-v1", env_wrapper=wrappers, env_kwargs={"max_episode_steps": 5}, frame_stack=2)
    quick_ppo(VecFrameStack(make_vec_env("CartPole-v1"), 2)).save(tmp_path / "model")
    estimate = evaluate(tmp_path / "model", "CartPole-v1", n_steps=2000, gamma=1, **workers)
    assert estimate.value == pytest.approx(5)
    assert "clipped" in estimate.caveat
    assert "Zoo run's env_kwargs, env_wrapper, frame_stack" in estimate.caveat


def test_a_zoo_env_that_cannot_be_rebuilt_or_is_not_everyones(tmp_path):
    zoo_run(tmp_path, "CartPole-v1", env_wrapper="our_lab.FrameSkip")
    (model := quick_ppo("CartPole-v1")).save(tmp_path / "model")
    with pytest.raises(ValueError, match="No module named 'our_lab'"):
        evaluate(tmp_path / "model", "CartPole-v1")
    with pytest.raises(ValueError, match="not that of every model"):
        evaluate_policies({"zoo": tmp_path / "model", "mine": model}, "CartPole-v1")
    assert evaluate(tmp_path / "model", gym.make("CartPole-v1"), n_steps=500).bounded


@pytest.mark.filterwarnings("ignore:.*unversioned")
@pytest.mark.parametrize(
    ("env_id", "is_own"), [("gymnasium:CartPole-v1", True), ("CartPole", True), ("CartPole-v0", False)]
)
def test_any_spelling_of_the_zoo_runs_id_gets_its_arguments(env_id, is_own, tmp_path):
    zoo_run(tmp_path, "CartPole-v1", env_kwargs={"max_episode_steps": 5})
    PPO("MlpPolicy", "CartPole-v1", seed=0).save(tmp_path / "model")
    estimate = evaluate(tmp_path / "model", env_id, n_episodes=5, gamma=1)
    assert (estimate.value == 5, "env_kwargs" in (estimate.caveat or "")) == (is_own, is_own)
