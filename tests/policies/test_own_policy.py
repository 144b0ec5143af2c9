"""The policy that is judged is the one that the model really has."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from scipy import special
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy

from sb3_obi import EpsilonGreedy, ModelPolicy, PolicyEvaluationCallback, evaluate
from sb3_obi.policies.base import NO_CONTEXT
from sb3_obi.policies.sb3.model import READ
from sb3_obi.policies.sb3.plain_mlp import plain_layers, runner
from tests.helpers import Bandit, Coin, Hook, assert_all_hold, quick_ppo, small

FINITE, LINE = gym.spaces.Discrete(2), gym.spaces.Box(-1, 1, (1,))
STILL = {"learning_rate": 0, "n_steps": 2048, "batch_size": 2048, "n_epochs": 1, "seed": 0, **small()}
pytestmark = pytest.mark.filterwarnings("ignore:This model's actions have no usable")


def assert_near(truth, estimate, width=0.1):
    assert_all_hold(truth, [estimate])
    assert estimate.width < width


def zeroed(model):
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    return model


class Prior(ActorCriticPolicy):
    """Takes action 1 with the chance expit(−2), where its network says a half."""

    def distribution(self, observations):
        logits = self.action_net(self.mlp_extractor.forward_actor(self.extract_features(observations)))
        return self.action_dist.proba_distribution(logits + torch.tensor([0, -2.0]))

    def forward(self, observations, deterministic=False):
        actions = self.distribution(observations).get_actions(deterministic)
        return actions, self.predict_values(observations), self.action_dist.log_prob(actions)

    def _predict(self, observations, deterministic=False):
        return self.distribution(observations).get_actions(deterministic)


class Shield(ActorCriticPolicy):
    """In training alone, overrules action 1 half of the time, and does not tell its log-probability."""

    def forward(self, observations, deterministic=False):
        actions, values, log_probs = super().forward(observations, deterministic)
        return actions * (torch.rand(len(actions)) < 0.5), values, log_probs


class NeverOne(DQNPolicy):
    def _predict(self, observations, deterministic=True):
        return (self.q_net(observations) - torch.tensor([0, 1e8])).argmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("space", [FINITE, LINE])
def test_a_policy_with_its_own_logits_keeps_its_probabilities(space):
    env, callback = (
        Bandit(observation_space=space),
        PolicyEvaluationCallback({"own": "current", "even": Coin()}, seed=0),
    )
    model = zeroed(PPO(Prior, env, **STILL)).learn(2048, callback=callback)
    assert_near(special.expit(-2), callback.estimate("own"))
    assert_near(0.5, callback.estimate("even"), 0.15)
    assert "its own methods" in callback.estimate("own").caveat
    assert_near(special.expit(-2), evaluate(ModelPolicy(model), env, n_steps=2000))
    assert_near(special.expit(-2), evaluate(ModelPolicy(model), env, Coin(), n_steps=2000))


@pytest.mark.slow
@pytest.mark.parametrize("space", [FINITE, LINE])
def test_a_policy_with_unknown_probabilities_is_judged_on_its_own_steps(space):
    env, callback = (
        Bandit(observation_space=space),
        PolicyEvaluationCallback({"own": "current", "even": Coin()}, seed=0),
    )
    model = zeroed(PPO(Shield, env, **STILL)).learn(2048, callback=callback)
    own, even = callback.history[-2:]
    assert_near(0.25, own)
    assert "unknown probabilities" in own.caveat
    assert (0.5 in even, even.bounded) == (True, space is FINITE)
    assert_near(0.5, evaluate(ModelPolicy(model), env, n_steps=2000))


@pytest.mark.slow
@pytest.mark.parametrize("space", [FINITE, LINE])
def test_a_q_policy_with_its_own_choice(space):
    env, targets = Bandit(observation_space=space), {"own": "current", "greedy": "greedy"}
    callback = PolicyEvaluationCallback(targets, seed=0)
    options = {"exploration_fraction": 1e-9, "exploration_final_eps": 0.4, "learning_rate": 0, "train_freq": 100}
    model = zeroed(DQN(NeverOne, env, seed=0, **options, **small()))
    model.q_net.q_net[-1].bias.data[1] = 1
    model.learn(2000, callback=callback)
    assert_near(0.2, callback.estimate("own"))
    assert_near(0, callback.estimate("greedy"))
    assert_near(0, evaluate(model, env, n_steps=1000))
    assert_near(0.1, evaluate(EpsilonGreedy(model, 0.2), env, n_steps=1000))


@pytest.mark.slow
def test_continuous_policies_with_their_own_actions():
    class Halved(SACPolicy):
        def _predict(self, observations, deterministic=False):
            return super()._predict(observations, deterministic) / 2 + 0.25

    env = Bandit(LINE, lambda action: float(action[0]))
    model = zeroed(SAC(Halved, env, buffer_size=1, **small()))
    for deterministic in (True, False):
        assert_near(0.25, evaluate(ModelPolicy(model, deterministic), env, n_steps=1000))
    squashed = zeroed(PPO("MlpPolicy", env, **STILL))
    squashed.policy.action_dist = SquashedDiagGaussianDistribution(1)
    # The mean of tanh(Z)², where clipping would give 0.516.
    assert_near(0.394, evaluate(ModelPolicy(squashed), Bandit(LINE, lambda a: float(a[0] ** 2)), n_steps=2000))


def test_masked_and_recurrent_policies_with_their_own_methods():
    class Wordy(MaskableActorCriticPolicy):
        def _predict(self, *arguments, **keywords):
            return super()._predict(*arguments, **keywords)

    class Contrary(RecurrentActorCriticPolicy):
        def _predict(self, *arguments, **keywords):
            actions, states = super()._predict(*arguments, **keywords)
            return 1 - actions, states

    env = Bandit(gym.spaces.Discrete(3))
    env.action_masks = lambda: np.array([False, True, True])
    assert_near(1.5, evaluate(ModelPolicy(zeroed(MaskablePPO(Wordy, env))), env, n_steps=1000))
    assert_near(1, evaluate(zeroed(RecurrentPPO(Contrary, Bandit())), Bandit(), n_steps=300))


def test_a_network_that_draws_is_run_with_fresh_draws():
    class Noisy(FlattenExtractor):
        def forward(self, observations):
            return torch.randn(len(observations), 2)

    env = Bandit(observation_space=FINITE)
    model = zeroed(PPO("MlpPolicy", env, policy_kwargs={"features_extractor_class": Noisy, "net_arch": []}))
    model.policy.action_net.weight.data[1] = 1
    assert_near(0.5, evaluate(model, env, n_steps=1000))
    with pytest.raises(ValueError, match="best action"):
        evaluate(EpsilonGreedy(model, 0.1), env)


@pytest.mark.parametrize(("space", "truth"), [(FINITE, special.expit(2)), (LINE, 0.917)])
def test_a_reading_that_sb3s_log_probabilities_contradict_is_dropped(space, truth):
    """Only ``forward`` goes through the extractor's own. 0.917 is the mean of N(2, 1), clipped to ±1."""
    model, callback = zeroed(PPO("MlpPolicy", Bandit(space, np.sum), **STILL)), PolicyEvaluationCallback(seed=0)
    model.policy.action_net.weight.data[-1] = 2 / 16
    model.policy.mlp_extractor.forward = lambda features: (torch.ones(len(features), 16),) * 2
    with pytest.warns(UserWarning, match="has not acted as"):
        model.learn(2048, callback=callback)
    assert_near(truth, callback.history[-1])


@pytest.mark.parametrize("algorithm", [DQN, TD3])
def test_exploration_that_we_did_not_know_of_is_noticed(algorithm):
    def explore_more(timestep):
        if algorithm is DQN:
            model.predict = lambda *_, **__: (rng.integers(2, size=1), None)
        else:
            model._sample_action = lambda *_: (rng.uniform(-1, 1, (1, 1)).astype(np.float32),) * 2

    rng, callback = np.random.default_rng(0), PolicyEvaluationCallback(seed=0)
    noise = {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))} if algorithm is TD3 else {}
    env = Bandit(LINE if noise else FINITE, lambda action: float(np.sum(action) ** 2))
    model = algorithm("MlpPolicy", env, learning_rate=0, learning_starts=0, train_freq=50, **noise, **small())
    with pytest.warns(UserWarning, match="has not acted as"):
        zeroed(model).learn(3000, callback=[callback, Hook(explore_more)])
    assert not callback.history[-1].bounded or 0.5 in callback.history[-1]


@pytest.mark.slow
def test_exploration_that_begins_late_is_noticed():
    def explore_more(timestep):
        if timestep == 500:
            model.predict = lambda *_, **__: (rng.integers(2, size=1), None)

    rng, callback = np.random.default_rng(0), PolicyEvaluationCallback(seed=0)
    never = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "gradient_steps": 0}
    model = DQN("MlpPolicy", Bandit(), learning_starts=10, seed=0, **never, **small())
    with pytest.warns(UserWarning, match="has not acted as"):
        model.learn(2048, callback=[callback, Hook(explore_more)])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_epsilon_greedy_steps_get_the_probabilities_that_they_had(algorithm):
    def note(timestep):
        epsilon = 1 if timestep <= 10 else model.exploration_rate
        is_greedy = hook.locals["actions"][0] == model.predict(model._last_obs, deterministic=True)[0][0]
        expected.append(np.log(epsilon / 2 + (1 - epsilon) * is_greedy))

    expected, hook, callback = [], Hook(note), PolicyEvaluationCallback(seed=0, estimator="scores")
    model = algorithm("MlpPolicy", "CartPole-v1", learning_starts=10, exploration_final_eps=0.1, seed=0, **small())
    model.learn(800, callback=[callback, hook])
    np.testing.assert_allclose(callback.evaluator.storage.window.last(800).log_probs, expected, rtol=1e-6)


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC, TD3, MaskablePPO, RecurrentPPO])
def test_stock_models_are_read(algorithm):
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    model = algorithm(policy, "Pendulum-v1" if algorithm in (SAC, TD3) else "CartPole-v1", **small())
    assert (ModelPolicy(model).access, ModelPolicy(model).caveat) == (READ, None)


@pytest.mark.slow
def test_each_env_has_its_own_action_noise():
    noise = VectorizedActionNoise(NormalActionNoise(np.zeros(1), np.ones(1)), 2)
    noise.noises = [NormalActionNoise(np.zeros(1), np.full(1, sigma)) for sigma in (0.1, 0.3)]
    envs = DummyVecEnv([lambda: Bandit(LINE, lambda action: 10 * float(action[0] ** 2))] * 2)
    narrow = zeroed(PPO("MlpPolicy", envs, **small()))
    narrow.policy.log_std.data[:] = np.log(0.1)
    callback = PolicyEvaluationCallback({"own": "current", "narrow": ModelPolicy(narrow)}, seed=0)
    model = TD3("MlpPolicy", envs, action_noise=noise, learning_starts=0, gradient_steps=0, seed=0, **small())
    zeroed(model).learn(4000, callback=callback)
    assert_near(0.1, callback.estimate("narrow"))
    assert_near(0.5, callback.estimate("own"), 0.15)
    assert_near(0.5, evaluate(callback.evaluator.targets["own"].policy, envs, n_steps=4000), 0.15)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("net_arch", [[], [8, 8]])
def test_off_policy_actors_run_in_numpy_as_in_torch(algorithm, hooked, net_arch):
    network = algorithm("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": net_arch}, seed=0).policy
    if hooked:
        network.actor.mu.register_forward_hook(lambda module, inputs, output: -output)
    assert (plain_layers(network) is None) == (hooked or (algorithm is SAC and not net_arch))
    # Large enough for SAC's limits on its spread to matter.
    observations = 30 * np.random.default_rng(0).normal(size=(1500, 3)).astype(np.float32)
    head, inputs = runner(network)(observations, NO_CONTEXT), torch.tensor(observations)
    with torch.no_grad():
        mean, log_std, _ = network.actor.get_action_dist_params(inputs) if algorithm is SAC else (network(inputs), 0, 0)
    np.testing.assert_allclose(head.mean, mean, atol=1e-4)
    assert head.std is None if algorithm is TD3 else np.allclose(np.log(head.std), log_std, atol=1e-4)


def test_new_layers_are_seen_after_a_rollout():
    env = Bandit(observation_space=FINITE)
    policy = ModelPolicy(zeroed(PPO("MlpPolicy", env, **STILL)), deterministic=True)
    assert evaluate(policy, env, n_steps=500).value < 0.2
    policy.model.policy.action_net.bias.data = torch.tensor([0, 1.0])
    assert policy.sample(np.zeros(1, int), np.random.default_rng(0)) == 1


def test_loading_keeps_the_life_of_gsde_noise(tmp_path):
    model = quick_ppo("Pendulum-v1", use_sde=True)
    model.save(tmp_path / "model")
    live, loaded = (evaluate(ModelPolicy(each), "Pendulum-v1", n_steps=600) for each in (model, tmp_path / "model"))
    assert live.value == loaded.value


def test_a_real_frame_of_zeros_is_not_padding():
    class Walk(gym.Env):
        observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), FINITE

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            self.time += 1
            return np.zeros(1, np.float32), action + 0.01 * self.np_random.normal(), self.time == 3, False, {}

    scaled = VecNormalize(DummyVecEnv([Walk]), training=False)
    scaled.obs_rms.mean -= 1
    env = VecFrameStack(scaled, 2)
    # It takes action 1 when the older frame is real: at each step but the first.
    model = zeroed(PPO("MlpPolicy", env, **STILL | {"policy_kwargs": {"net_arch": []}}))
    model.policy.action_net.weight.data[1, 0], model.policy.action_net.bias.data[0] = 40, 20
    callback = PolicyEvaluationCallback(gamma=1, horizon=3, seed=0)
    model.learn(2048, callback=callback)
    for estimate in (
        callback.estimate(),
        evaluate(model, VecFrameStack(DummyVecEnv([Walk]), 2), None, 600, gamma=1, horizon=3),
    ):
        assert_near(2, estimate)


def test_a_wrapper_outside_vec_normalize_may_only_watch():
    class Scaling(VecEnvWrapper):
        factor = 1

        def reset(self):
            return self.factor * self.venv.reset()

        def step_wait(self):
            observations, *rest = self.venv.step_wait()
            return self.factor * observations, *rest

    model = quick_ppo(env := Scaling(VecNormalize(make_vec_env("CartPole-v1", 2))))
    assert evaluate(model, env, n_steps=500).bounded
    env.factor = 2
    with pytest.raises(ValueError, match="Scaling changes the observations"):
        evaluate(model, env)
    with pytest.raises(ValueError, match="Scaling changes the observations"):
        model.learn(10, callback=PolicyEvaluationCallback())
    assert model.num_timesteps == 0
