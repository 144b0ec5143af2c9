"""Every algorithm and kind of space: training is left alone, and the probabilities are exact."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_obi import ModelPolicy, PolicyEvaluationCallback, evaluate
from sb3_obi.policies.base import Context
from tests.helpers import LAKE, Coin, Counter, Drift, recorded, small

pytestmark = pytest.mark.filterwarnings("ignore:This model's actions")


class Masked(gym.Env):
    """Only the arm that is allowed pays. The mask follows the state, or is drawn apart from it."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self, follows_state=True):
        self.follows_state = follows_state

    def draw(self):
        self.state, other = self.np_random.integers(3, size=2)
        self.banned = self.state if self.follows_state else other
        return self.state

    def action_masks(self):
        return np.arange(3) != self.banned

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        reward = -100.0 if action == self.banned else float(action)
        return self.draw(), reward, bool(self.np_random.random() < 0.5), False, {}


ON, OFF = {"n_steps": 32, "batch_size": 32}, {"learning_starts": 45, "batch_size": 16, "train_freq": 8}
HER = OFF | {"replay_buffer_class": HerReplayBuffer}
LSTM = ON | {"policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 8}}
NOISE = NormalActionNoise(np.full(1, 0.1), np.full(1, 0.6))
OU_NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
POLE, PENDULUM = "CartPole-v1", lambda: gym.make("Pendulum-v1", max_episode_steps=20)
RUNS = {
    "PPO": (PPO, POLE, ON),
    "PPO, finite": (PPO, LAKE, ON),
    "PPO, continuous": (PPO, PENDULUM, ON),
    "PPO, gSDE": (PPO, PENDULUM, ON | {"use_sde": True, "sde_sample_freq": 4}),
    "A2C": (A2C, POLE, {}),
    "DQN": (DQN, POLE, OFF),
    "DQN, HER": (DQN, lambda: BitFlippingEnv(4), HER),
    "SAC": (SAC, PENDULUM, OFF),
    "SAC, gSDE": (SAC, PENDULUM, OFF | {"use_sde": True}),
    "SAC, noise": (SAC, PENDULUM, OFF | {"action_noise": NOISE}),
    "SAC, HER": (SAC, lambda: BitFlippingEnv(4, continuous=True), HER),
    "TD3": (TD3, PENDULUM, OFF | {"action_noise": NOISE}),
    "TD3, no noise": (TD3, PENDULUM, OFF),
    "DDPG, OU noise": (DDPG, PENDULUM, OFF | {"action_noise": OU_NOISE}),
    "TRPO": (TRPO, POLE, ON),
    "QRDQN": (QRDQN, POLE, OFF),
    "TQC": (TQC, PENDULUM, OFF),
    "CrossQ": (CrossQ, PENDULUM, OFF),
    "MaskablePPO": (MaskablePPO, Masked, ON),
    "RecurrentPPO": (RecurrentPPO, POLE, LSTM),
    "RecurrentPPO, finite": (RecurrentPPO, LAKE, LSTM),
    "RecurrentPPO, continuous": (RecurrentPPO, PENDULUM, LSTM),
}
WITHOUT_RATIOS = ["PPO, gSDE", "SAC, gSDE", "SAC, noise", "TD3, no noise", "DDPG, OU noise"]


def build(name, seed=0, **more):
    algorithm, env, options = RUNS[name]
    policy = "MlpLstmPolicy" if "Recurrent" in name else "MultiInputPolicy" if "HER" in name else "MlpPolicy"
    options = small() | options | more
    return algorithm(policy, make_vec_env(env, 2, seed=seed), seed=seed, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(estimate|Evaluation)")
@pytest.mark.parametrize("name", RUNS)
def test_training_ends_on_identical_weights(name, tmp_path):
    build(name, seed=99).save(tmp_path / "old")

    def train(watched):
        model, callback = build(name), None
        if watched:
            targets = {"current": "current", "greedy": "greedy", "old": tmp_path / "old.zip"}
            callback = PolicyEvaluationCallback(targets, 70, eval_env="auto", eval_steps=100, features="network")
        model.learn(192, callback=callback)
        draws = random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002
        return model.policy.state_dict(), [module.training for module in model.policy.modules()], draws, callback

    *plain, _ = train(False)
    *watched, callback = train(True)
    torch.testing.assert_close(plain[0], watched[0], rtol=0, atol=0)
    assert plain[1:] == watched[1:]
    assert len(callback.history) == 9
    assert np.isfinite([estimate.value for estimate in callback.history]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RUNS if name not in WITHOUT_RATIOS])
def test_a_policy_that_does_not_learn_has_ratio_one(name):
    frozen = {"learning_rate": 0} | ({"target_kl": 1e-14} if name == "TRPO" else {})
    frozen |= {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3} if "DQN" in name else {}
    frozen |= {"gradient_steps": 0} if name == "CrossQ" else {}
    callback = PolicyEvaluationCallback(log_freq=50)
    build(name, **frozen).learn(192, callback=callback)
    steps, target = recorded(callback)[0], callback.evaluator.targets["current"]
    ratios = target.ratios(steps, target.stamp(), {})
    # With two envs, the step that crosses learning_starts=45 is still uniform.
    first = 46 if "learning_starts" in RUNS[name][2] else 0
    np.testing.assert_allclose(ratios[first:], 1, atol=1e-3)
    assert (np.abs(ratios[:first] - 1) > 1e-3).mean() > 0.9 if first else len(ratios) >= 192


@pytest.mark.parametrize("name", WITHOUT_RATIOS)
def test_no_probability_is_invented(name):
    callback = PolicyEvaluationCallback()
    build(name).learn(128, callback=callback)
    assert np.isnan(recorded(callback)[0].log_probs[46:]).all()


def test_dqn_probabilities_match_its_frequencies():
    options = {"learning_starts": 2002, "exploration_fraction": 1, "train_freq": 50, "learning_rate": 0}
    model, callback = DQN("MlpPolicy", make_vec_env(LAKE, 4, seed=0), seed=0, **options), PolicyEvaluationCallback()
    model.learn(12_000, callback=callback)
    steps = recorded(callback)[0]
    greedy, chance = model.predict(steps.observations, deterministic=True)[0] == steps.actions, np.exp(steps.log_probs)
    np.testing.assert_allclose(chance[:2004], 0.25)
    assert (chance[2004:] != 0.25).all()
    expected = np.where(greedy, chance, 1 - 3 * chance)
    for part in np.split(np.arange(12_000), [2004, 5000, 8500]):
        assert greedy[part].mean() == pytest.approx(expected[part].mean(), abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {"n_steps": 4096, "n_epochs": 1, "batch_size": 4096}),
        (SAC, {"learning_starts": 0, "gradient_steps": 0, "train_freq": 512}),
        (TD3, {"learning_starts": 0, "gradient_steps": 0, "train_freq": 512, "action_noise": NOISE}),
        (TD3, {"learning_starts": 10**6, "train_freq": 512, "action_noise": NOISE}),
        (TD3, {"learning_starts": 10**6, "train_freq": 512}),
    ],
    ids=["clipped", "squashed", "noise", "warm-up with noise", "warm-up"],
)
def test_continuous_probabilities_match_the_executed_actions(algorithm, options):
    def env():
        counter = Counter(spaces.Box(0, 1, (1,)))
        return gym.wrappers.TransformObservation(counter, np.zeros_like, counter.observation_space)

    model, callback = (
        algorithm("MlpPolicy", env(), learning_rate=0, seed=0, **small(), **options),
        PolicyEvaluationCallback(),
    )
    if algorithm is SAC:
        torch.nn.init.constant_(model.actor.log_std.bias, 1.2)
    model.learn(4096, callback=callback)
    steps, policy = recorded(callback)[0], callback.evaluator.targets["current"].policy
    edges = np.linspace(5e-5, 1 - 5e-5, 7)
    grid = edges[:-1, None] + np.diff(edges)[:, None] * stats.beta(0.3, 0.3).ppf(np.linspace(1e-4, 1 - 1e-4, 2000))
    density = np.exp(policy.log_prob(np.zeros((grid.size, 2), np.float32), grid.reshape(-1, 1))).reshape(grid.shape)
    at_bounds = np.exp(policy.log_prob(np.zeros((2, 2), np.float32), np.array([[0.0], [1.0]])))
    chances = np.array([at_bounds[0], *np.trapezoid(density, grid), at_bounds[1]])
    assert chances.sum() == pytest.approx(1, abs=2e-3)
    own_draws = policy.sample(np.zeros((4096, 2), np.float32), np.random.default_rng(0))
    for actions in (steps.actions, own_draws):
        counts = np.bincount(np.digitize(actions[:, 0], edges), minlength=8)
        assert stats.chisquare(counts, chances / chances.sum() * 4096).pvalue > 1e-3
    np.testing.assert_allclose(steps.log_probs, policy.log_prob(steps.observations, steps.actions), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("follows_state", [True, False])
def test_masks_from_before_the_step_are_used(follows_state):
    model = MaskablePPO("MlpPolicy", Masked(follows_state), n_steps=512, n_epochs=1, learning_rate=0, seed=0, **small())
    callback = PolicyEvaluationCallback({"current": "current", "table": np.tile([0, 1, 2], (3, 1))}, seed=0)
    model.learn(4096, callback=callback)
    steps = recorded(callback)[0]
    assert steps.masks[np.arange(4096), steps.actions].all()
    # Uniform over the allowed arms earns 1 a step, and the best allowed arm 5/3.
    for name, reward in [("current", 1), ("table", 5 / 3)]:
        assert reward / (1 - 0.495) in callback.estimate(name)
    assert callback.estimate().width < 0.3
    assert 1 / (1 - 0.495) in evaluate(ModelPolicy(model), Masked(follows_state), n_steps=2000)


def test_a_recurrent_target_keeps_its_own_state():
    model, env = build("RecurrentPPO"), gym.make("CartPole-v1")
    torch.nn.init.normal_(model.policy.action_net.weight, std=30)
    observations, actions, state = [env.reset(seed=0)[0]], [], None
    for _ in range(8):
        action, state = model.predict(observations[-1], state, deterministic=True)
        actions.append(action)
        observations.append(env.step(action)[0])
    context = Context(None, np.zeros(8, int), np.arange(8) == 0)
    assert (
        not ModelPolicy(model, deterministic=True)
        .log_prob(np.array(observations[:8]), np.array(actions), context)
        .any()
    )


def picture(x):
    return np.full((36, 36, 3), np.clip(128 + 20 * x, 0, 255), np.uint8)


IMAGE, LINE = spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.Box(-np.inf, np.inf, (1,))
VIEWS = {
    "MultiDiscrete": (spaces.MultiDiscrete([2, 3]), lambda x: np.array([x > 0, np.digitize(x, [-1, 1])])),
    "huge MultiDiscrete": (spaces.MultiDiscrete([1000] * 9), lambda x: np.full(9, int(np.clip(500 + 50 * x, 0, 999)))),
    "huge Discrete": (spaces.Discrete(2 * 10**6), lambda x: int(10**6 + 10**5 * x)),
    "MultiBinary": (spaces.MultiBinary(40), lambda x: (x > np.linspace(-3, 3, 40)).astype(np.int8)),
    "image": (IMAGE, picture),
    "Dict": (spaces.Dict(image=IMAGE, x=LINE), lambda x: {"image": picture(x), "x": np.array([x], np.float32)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("view", [view for view in VIEWS if view != "huge Discrete"])
def test_observation_spaces_in_training(view):
    env = DummyVecEnv([lambda: Drift(*VIEWS[view])] * 8)
    env = VecNormalize(env, norm_obs_keys=["x"]) if view == "Dict" else env
    policy = {"image": "CnnPolicy", "Dict": "MultiInputPolicy"}.get(view, "MlpPolicy")
    model = PPO(policy, env, n_steps=256, n_epochs=1, batch_size=2048, learning_rate=0, seed=0, **small())
    callback = PolicyEvaluationCallback(seed=0)
    model.learn(4096, callback=callback)
    assert Drift.value(0.5, 0.99) in callback.estimate()
    assert callback.estimate().width < 10


@pytest.mark.parametrize("view", [*VIEWS, "Tuple"])
def test_observation_spaces_outside_training(view):
    pair = (spaces.Tuple([LINE, spaces.Discrete(2)]), lambda x: (np.array([x], np.float32), int(x > 0)))
    estimate = evaluate(Coin(0.55), Drift(*VIEWS.get(view, pair)), behavior=Coin(), n_steps=10_000)
    assert estimate.value == pytest.approx(Drift.value(0.55, 0.99), abs=3 * estimate.std_error)
    assert estimate.width < 8


@pytest.mark.parametrize(
    "action_space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3), spaces.Box(-1, 3, (2, 2))]
)
def test_action_spaces(action_space):
    callback = PolicyEvaluationCallback({"current": "current", "greedy": "greedy"}, eval_env="auto", eval_steps=200)
    model = PPO("MlpPolicy", Counter(action_space), n_steps=128, learning_rate=0, seed=0, **small())
    torch.nn.init.normal_(model.policy.action_net.bias)
    model.learn(128, callback=callback)
    (steps, here, _), targets = recorded(callback), callback.evaluator.targets
    np.testing.assert_allclose(targets["current"].ratios(steps, 0, {}), 1, atol=1e-4)
    greedy = targets["greedy"].policy.sample(here, np.random.default_rng(0))
    np.testing.assert_allclose(greedy, model.predict(here, deterministic=True)[0], atol=1e-6)
    assert callback.estimate("greedy").bounded


def test_atari_wrappers_are_named_in_the_output():
    class Game(Drift):
        @property
        def ale(self):
            return self

        def lives(self):
            return 1

    callback = PolicyEvaluationCallback()
    A2C("MlpPolicy", ClipRewardEnv(EpisodicLifeEnv(Game())), **small()).learn(100, callback=callback)
    assert "clipped to their signs and summed over one life" in str(callback.estimate())
