"""Small environments with known answers, and shared checks."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, Evaluator, Policy, Transitions, optimal_q_table
from sb3_obi.common import spaces as packing

LAKE, SEPSIS = "obi/FrozenLake4x4-v0", "obi/Sepsis-v0"
STATED = {"markov": True, "stationary": True}
"""For data from an env that meets both, in tests of something else."""


def small():
    return {"policy_kwargs": {"net_arch": [16]}}


RUNS = 200
"""Enough for ``assert_mostly`` to reject a true share of 85% nineteen times in twenty."""


def assert_mostly(hits, level=0.95):
    """Fails one time in a thousand if the true share is ``level``."""
    hits = list(hits)
    assert len(hits) >= RUNS
    assert stats.binomtest(sum(hits), len(hits), level, alternative="less").pvalue > 1e-3, f"{sum(hits)}/{len(hits)}"


def assert_covers(truths, estimates, widest=np.inf, level=0.95):
    """Every interval is bounded, their median width is under ``widest``, and they hold the truth often enough."""
    lower, upper = np.array([(estimate.lower, estimate.upper) for estimate in estimates]).T
    assert np.isfinite(upper - lower).all()
    assert np.median(upper - lower) < widest
    assert_mostly(((lower <= truths) & (truths <= upper)).tolist(), level)


def assert_all_hold(truth, estimates):
    """For runs too slow to measure coverage by: each is bounded, and holds the truth at a stricter level."""
    for estimate in estimates:
        assert estimate.bounded
        assert truth in estimate.restated(0.9999)


def assert_saves_again(evaluator, path, load):
    """An evaluator from an older file gives the same estimates once it is saved in today's format."""
    evaluator.save(path)
    again = load(path).estimates()
    for estimate in evaluator.estimates().values():
        assert_same(estimate, again[estimate.target])


def assert_same(first, second):
    assert (first.value, first.lower, first.upper, first.note) == (
        second.value,
        second.lower,
        second.upper,
        second.note,
    )
    np.testing.assert_array_equal(first.replicates, second.replicates)


def lake_data(n_steps, epsilon=0.3, seed=0):
    behavior = EpsilonGreedy(optimal_q_table(LAKE), epsilon).source.probabilities
    return Simulator(gym.make(LAKE)).sample(behavior, n_steps, seed)


def lake_evaluator(target=None, **settings):
    target = optimal_q_table(LAKE) if target is None else target
    return Evaluator(spaces.Discrete(16), spaces.Discrete(4), target, **{"seed": 0} | settings)


def fed(evaluator, *batches, **options):
    for batch in batches:
        evaluator.update(batch, **options)
    return evaluator


def events(folder):
    (file,) = folder.rglob("events.*")
    return EventAccumulator(str(file), {"scalars": 0, "histograms": 0, "tensors": 0}).Reload()


def recorded(callback):
    """The steps that a callback holds, with observations unpacked."""
    evaluator = callback.evaluator
    steps = evaluator.storage.window.last(10**9)
    here, there = (
        packing.unpack(evaluator.observation_space, x) for x in (steps.observations, steps.next_observations)
    )
    return steps, here, there


class Coin(Policy):
    """Takes action 1 with a fixed chance."""

    def __init__(self, chance=0.5):
        self.chance = chance

    def sample(self, observations, rng, context=None):
        first = packing.map_batch(len, observations)
        while not isinstance(first, int):
            first = next(iter(first.values() if isinstance(first, dict) else first))
        return (rng.random(first) < self.chance).astype(np.int64)

    def log_prob(self, observations, actions, context=None):
        with np.errstate(divide="ignore"):
            return np.log(np.where(actions == 1, self.chance, 1 - self.chance))

    def fingerprint(self):
        return hash(self.chance)


class Counter(gym.Env):
    """Shows its own step count, and logs every transition. Episodes end and time out by turns."""

    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, action_space=None, reward=None):
        self.action_space, self.reward = action_space or spaces.Discrete(2), reward
        self.count, self.n_episodes, self.log = 0, 0, []

    def observe(self):
        return np.array([self.count, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.time, self.n_episodes = self.count + 1, 0, self.n_episodes + 1
        return self.observe(), {}

    def step(self, action):
        here = self.observe()
        self.count, self.time = self.count + 1, self.time + 1
        reward = float(self.count % 7) if self.reward is None else self.reward(self.count)
        terminated, truncated = self.time == 3 and self.n_episodes % 2 == 0, self.time == 5
        self.log.append((here, np.array(action), reward, self.observe(), terminated, truncated))
        return self.observe(), reward, terminated, truncated, {}


class Drift(gym.Env):
    """A noisy level that the action pushes up or down, shown in any space. Its value is known in closed form.

    ``x′ = 0.8 x + (a − ½) + noise``, the reward is ``1 + x``, and each step ends the episode with chance ``ending``.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, show=None, ending=0.05):
        self.observation_space = space or spaces.Box(-np.inf, np.inf, (1,))
        self.show, self.ending = show or (lambda x: np.array([x], np.float32)), ending

    @staticmethod
    def value(chance, gamma, ending=0.05):
        survives = gamma * (1 - ending)
        return 1 / (1 - survives) + (chance - 0.5) / 0.2 * (1 / (1 - survives) - 1 / (1 - 0.8 * survives))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal()
        return self.show(self.x), {}

    def step(self, action):
        reward, self.x = 1 + self.x, 0.8 * self.x + action - 0.5 + 0.3 * self.np_random.normal()
        return self.show(self.x), reward, bool(self.np_random.random() < self.ending), False, {}


def drift_data(n_episodes, chance, seed, ending=0.05, limit=300):
    """Whole episodes of ``Drift`` under ``Coin(chance)``."""
    rng = np.random.default_rng([seed, 3])
    actions = (rng.random((n_episodes, limit)) < chance).astype(np.int64)
    x = np.empty((n_episodes, limit + 1))
    x[:, 0] = rng.normal(size=n_episodes)
    for t in range(limit):
        x[:, t + 1] = 0.8 * x[:, t] + actions[:, t] - 0.5 + 0.3 * rng.normal(size=n_episodes)
    ends = rng.random((n_episodes, limit)) < ending
    kept, last = np.cumsum(ends, axis=1) - ends == 0, np.broadcast_to(np.arange(limit) == limit - 1, ends.shape)
    here, there = x[:, :-1][kept], x[:, 1:][kept]
    log_probs = Coin(chance).log_prob(None, actions[kept])
    return Transitions(here[:, None], actions[kept], 1 + here, there[:, None], ends[kept], last[kept], log_probs)


def drift_evaluator(target=None, **settings):
    return Evaluator(Drift().observation_space, Drift.action_space, target or Coin(), **{"seed": 0} | settings)


class Noise(gym.Env, gym.utils.EzPickle):
    """One-step episodes in which nothing that the agent does matters."""

    observation_space, action_space = gym.spaces.Discrete(100), gym.spaces.Discrete(4)

    def __init__(self):
        gym.utils.EzPickle.__init__(self)
        self.mean = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(100), {}

    def step(self, action):
        return 0, self.np_random.normal(self.mean), True, False, {}


class Bandit(gym.Env):
    """One step, which pays ``reward(action)``."""

    def __init__(self, action_space=None, reward=float, observation_space=None):
        self.action_space, self.reward = action_space or spaces.Discrete(2), reward
        self.observation_space = observation_space or spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        return self.reset()[0], self.reward(action) + 0.1 * self.np_random.normal(), True, False, {}


class Hook(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.num_timesteps) is not False


def quick_ppo(env, **options):
    return PPO("MlpPolicy", env, **{"n_steps": 256, "batch_size": 256, "n_epochs": 2, "seed": 0, **small()} | options)


def episodes(actions, rewards, behavior=None):
    """Episodes of one length, from arrays with a row for each. The observation is the age."""
    n_steps = actions.shape[1]
    ages = np.tile(np.arange(n_steps), len(actions))[:, None]
    log_probs, last = (behavior or Coin()).log_prob(ages, actions.ravel()), ages[:, 0] == n_steps - 1
    return Transitions(ages, actions.ravel(), rewards.ravel(), ages + 1, last, np.zeros_like(last), log_probs)


class Game(gym.Env):
    """Three lives, each lost with a chance of a fifth at every step. Action 1 scores 30, and action 0 scores 10."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space, self.ale = space, self

    @staticmethod
    def score(chance):
        """After each lost life but the last, EpisodicLifeEnv takes one step of action 0, which is safe here."""
        return 15 * (10 + 20 * chance) + 2 * 10

    def lives(self):
        return self.n_lives

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n_lives, self.lost = 3, False
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        self.lost = not self.lost and self.np_random.random() < 0.2
        self.n_lives -= self.lost
        seen = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        return seen, 10.0 + 20 * action, not self.n_lives, False, {}


class Errand(gym.Env):
    """Four steps, of which each with action 1 costs 2. It succeeds with a chance of a quarter for each of those."""

    observation_space, action_space = spaces.Discrete(25), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.effort = 0
        return 0, {}

    def step(self, action):
        self.time, self.effort = self.time + 1, self.effort + int(action)
        info = {"cost": 2.0 * action}
        if self.time == 4:
            info["is_success"] = self.np_random.random() < self.effort / 4
        return 5 * self.time + self.effort, self.np_random.normal(), self.time == 4, False, info
