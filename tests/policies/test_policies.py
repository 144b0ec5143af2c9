import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DDPG, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_obi import EpsilonGreedy, ModelPolicy, NetworkFeatures, TabularPolicy
from sb3_obi.common import spaces as packing
from sb3_obi.policies.base import Context
from sb3_obi.policies.sb3.acting import ActingPolicy
from sb3_obi.policies.sb3.plain_mlp import plain_layers
from tests.helpers import LAKE, small

RNG = np.random.default_rng(0)
OBSERVATIONS = np.random.default_rng(1).normal(size=(50, 3)).astype(np.float32)


@pytest.mark.parametrize(("ties", "expected"), [("first", [0.1, 0.8, 0.1]), ("uniform", [0.1, 0.45, 0.45])])
def test_epsilon_greedy_ties(ties, expected):
    policy = EpsilonGreedy([[0, 1, 1]], 0.3, ties)
    np.testing.assert_allclose(np.exp(policy.log_prob(np.zeros(3, int), np.arange(3))), expected)
    draws = policy.sample(np.zeros(20_000, int), np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(draws) / 20_000, expected, atol=0.01)


def test_a_table_numbers_product_spaces_in_row_major_order():
    states = gym.spaces.Tuple([gym.spaces.Discrete(2, start=5), gym.spaces.Discrete(3)])
    policy = TabularPolicy(np.eye(6)).bind(states, gym.spaces.MultiDiscrete([3, 2]))
    assert policy.sample((np.array([5, 6]), np.array([2, 2])), RNG).tolist() == [[1, 0], [2, 1]]


def test_dqn_as_a_policy():
    model, states = DQN("MlpPolicy", LAKE, seed=0, **small()), np.arange(16)
    model.exploration_rate, greedy = 0.2, model.predict(states, deterministic=True)[0]
    for policy, chance in [(ModelPolicy(model, True), 1), (ModelPolicy(model), 0.85), (EpsilonGreedy(model, 0.4), 0.7)]:
        np.testing.assert_allclose(np.exp(policy.log_prob(states, greedy)), chance)


@pytest.fixture
def normalized():
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = PPO("MlpPolicy", env, n_steps=64, seed=0, **small()).learn(64)
    return model, env, model.predict(env.normalize_obs(OBSERVATIONS), deterministic=True)[0]


@pytest.mark.parametrize("normalize", [False, True])
def test_off_policy_models_show_whether_they_were_normalized(normalize, tmp_path):
    wrapper = VecNormalize(make_vec_env("CartPole-v1", 8, seed=0))
    wrapper.reset()
    DQN("MlpPolicy", wrapper if normalize else "CartPole-v1", seed=0, **small()).learn(200).save(tmp_path / "model")
    if normalize:
        with pytest.raises(ValueError, match="trained under VecNormalize"):
            ModelPolicy(tmp_path / "model")
    wrapper.save(tmp_path / "vecnormalize.pkl")
    assert bool(ModelPolicy(tmp_path / "model").normalizer().statistics) == normalize


def test_a_finished_model_keeps_its_statistics_when_the_env_moves_on(normalized):
    model, env, expected = normalized
    policies = [ModelPolicy(model, True), ModelPolicy(model, True, vec_normalize=env)]
    PPO("MlpPolicy", env, n_steps=256, **small()).learn(256)
    for policy in policies:
        np.testing.assert_allclose(policy.sample(OBSERVATIONS, RNG), expected, atol=1e-6)
    model.learn(64)
    now = model.predict(env.normalize_obs(OBSERVATIONS), deterministic=True)[0]
    np.testing.assert_allclose(policies[0].sample(OBSERVATIONS, RNG), now, atol=1e-6)


def test_frames_stacked_after_normalizing_look_as_they_did_in_training():
    raw = VecFrameStack(make_vec_env("Pendulum-v1", seed=0), 3)
    inner = VecNormalize(make_vec_env("Pendulum-v1", seed=0), training=False)
    inner.obs_rms.mean += 0.5
    seen = VecFrameStack(inner, 3)
    normalizer = ModelPolicy(PPO("MlpPolicy", seen, **small())).normalizer()
    np.testing.assert_allclose(normalizer(raw.reset()), seen.reset())
    np.testing.assert_allclose(normalizer(raw.step(np.ones((1, 1)))[0]), seen.step(np.ones((1, 1)))[0])


@pytest.mark.parametrize("content", [None, b"not a zip"])
def test_a_missing_or_foreign_model_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "model.zip").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.zip"):
        ModelPolicy(tmp_path / "model.zip")


def test_network_features_are_frozen():
    model = SAC("MlpPolicy", "Pendulum-v1", **small())
    features = NetworkFeatures(model)
    with torch.no_grad():
        expected = model.actor.latent_pi(torch.tensor(OBSERVATIONS))
    model.learn(110)
    np.testing.assert_array_equal(features(OBSERVATIONS), expected)


def test_ornstein_uhlenbeck_noise_is_reproduced():
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.1), theta=0.5, dt=1)
    policy = ActingPolicy(DDPG("MlpPolicy", "Pendulum-v1", action_noise=noise, learning_starts=0, seed=0, **small()))
    memory, rng, same = {}, np.random.default_rng(0), np.zeros((4000, 3), np.float32)
    first, second = (policy.sample(same, rng, Context(None, np.arange(4000), np.full(4000, s), memory)) for s in (1, 0))
    # The torque's range doubles the noise, and half of it is carried over.
    np.testing.assert_allclose(np.cov(first.T, second.T), [[0.04, 0.02], [0.02, 0.05]], rtol=0.1)


def test_gsde_noise_is_reproduced():
    model = PPO("MlpPolicy", "Pendulum-v1", use_sde=True, sde_sample_freq=2, seed=0, policy_kwargs={"log_std_init": -2})
    memory, rng, same = {}, np.random.default_rng(0), np.ones((4000, 3), np.float32)
    contexts = (Context(None, np.arange(4000), np.full(4000, step == 0), memory) for step in range(3))
    first, second, third = (ModelPolicy(model).sample(same, rng, context) for context in contexts)
    np.testing.assert_array_equal(first, second)
    assert abs(np.corrcoef(first.T, third.T)[0, 1]) < 0.05
    assert first.std() == pytest.approx(
        model.policy.get_distribution(torch.ones(1, 3)).distribution.scale.item(), rel=0.05
    )


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.Tanh, torch.nn.ELU])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "env_id"), [*itertools.product([DQN, PPO], ["CartPole-v1", LAKE]), (PPO, "Pendulum-v1")]
)
def test_plain_networks_run_in_numpy_as_in_torch(algorithm, env_id, activation, hooked):
    model = algorithm("MlpPolicy", env_id, policy_kwargs={"activation_fn": activation}, seed=0)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.normal_(0, 0.2)
    if hooked:
        stack = model.q_net.q_net if algorithm is DQN else model.policy.mlp_extractor.policy_net
        stack[0].register_forward_hook(lambda module, inputs, output: -output)
    assert (plain_layers(model.policy) is None) == (hooked or activation is torch.nn.ELU)
    observations = packing.examples(model.observation_space, 1500)
    with torch.no_grad():
        if algorithm is DQN:
            ours, expected = ModelPolicy(model).scores(observations, Context()), model.q_net(torch.tensor(observations))
        else:
            actions = np.ones((1500, *model.action_space.shape), model.action_space.dtype)
            ours = ModelPolicy(model).log_prob(observations, actions)
            expected = model.policy.evaluate_actions(torch.tensor(observations), torch.tensor(actions))[1]
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_network_that_has_diverged_takes_no_action(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0)
    for parameter in model.policy.parameters():
        parameter.data[:] = np.nan
    with pytest.raises(ValueError, match="network gives NaN"):
        ModelPolicy(model, True).sample(np.zeros((2, 4)), RNG)


def test_a_replaced_method_is_used_and_a_negative_state_is_refused():
    model, states = PPO("MlpPolicy", LAKE, seed=0), np.arange(16)
    with pytest.raises(IndexError):
        ModelPolicy(model).sample(np.array([-1]), RNG)
    model.policy.mlp_extractor.forward_actor = lambda features: -model.policy.mlp_extractor.policy_net(features)
    assert (ModelPolicy(model, True).sample(states, RNG) == model.predict(states, deterministic=True)[0]).all()
