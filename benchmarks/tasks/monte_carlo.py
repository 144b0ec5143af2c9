"""The value of a frozen policy from many simulated episodes, with no time limit.

Classic control tasks are stepped as whole arrays, which makes thousands of episodes cheap.
"""

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import AcrobotEnv


class Pendulums:
    def __init__(self, n):
        self.n = n

    def reset(self, seed):
        self.angle, self.speed = np.random.default_rng(seed).uniform(-1, 1, (2, self.n))
        self.angle *= np.pi
        return self.observe(), {}

    def observe(self):
        return np.column_stack([np.cos(self.angle), np.sin(self.angle), self.speed])

    def step(self, actions):
        torque = np.clip(actions[:, 0], -2, 2)
        from_upright = (self.angle + np.pi) % (2 * np.pi) - np.pi
        cost = from_upright**2 + 0.1 * self.speed**2 + 0.001 * torque**2
        self.speed = np.clip(self.speed + (15 * np.sin(self.angle) + 3 * torque) * 0.05, -8, 8)
        self.angle = self.angle + self.speed * 0.05
        return self.observe(), -cost, np.zeros(self.n, bool), None, {}


class Acrobots:
    def __init__(self, n):
        self.n, self.env = n, AcrobotEnv()

    def reset(self, seed):
        self.state = np.random.default_rng(seed).uniform(-0.1, 0.1, (4, self.n))
        return self.observe(), {}

    def observe(self):
        upper, lower, *speeds = self.state
        return np.column_stack([np.cos(upper), np.sin(upper), np.cos(lower), np.sin(lower), *speeds])

    def step(self, actions):
        def slope(state):
            return np.array(self.env._dsdt([*state, actions - 1.0])[:4])

        dt = self.env.dt
        k1 = slope(self.state)
        k2 = slope(self.state + dt / 2 * k1)
        k3 = slope(self.state + dt / 2 * k2)
        k4 = slope(self.state + dt * k3)
        self.state = self.state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        limits = np.array([[self.env.MAX_VEL_1], [self.env.MAX_VEL_2]])
        self.state[2:] = np.clip(self.state[2:], -limits, limits)
        swung_up = -np.cos(self.state[0]) - np.cos(self.state[0] + self.state[1]) > 1
        return self.observe(), swung_up - 1.0, swung_up, None, {}


class FirstEpisodes:
    """Separate envs, of which only those still running are stepped."""

    def __init__(self, env_id, n):
        self.envs = [gym.make(env_id).unwrapped for _ in range(n)]

    def reset(self, seed):
        self.observations = np.array([env.reset(seed=10**6 + seed + k)[0] for k, env in enumerate(self.envs)])
        self.ended = np.zeros(len(self.envs), bool)
        return self.observations, {}

    def step(self, actions):
        rewards = np.zeros(len(actions))
        for k in np.flatnonzero(~self.ended):
            self.observations[k], rewards[k], self.ended[k], _, _ = self.envs[k].step(actions[k])
        return self.observations, rewards, self.ended, None, {}


def parallel_envs(env_id, n):
    if env_id == "CartPole-v1":
        return gym.make_vec(env_id, n, max_episode_steps=10**9)
    arrays = {"Pendulum-v1": Pendulums, "Acrobot-v1": Acrobots}
    return arrays[env_id](n) if env_id in arrays else FirstEpisodes(env_id, n)


def monte_carlo_returns(envs, act, gamma, limit=0):
    """The discounted return of each env's first episode, and the sum of its first ``limit`` rewards."""
    observations, _ = envs.reset(seed=0)
    running, discounted, plain, t = np.ones(len(observations), bool), 0.0, 0.0, 0
    while running.any() and (t < limit or gamma**t > 1e-3):
        observations, rewards, terminated, _, _ = envs.step(act(observations.astype(np.float32)))
        rewards = rewards.astype(float) * running
        discounted += gamma**t * rewards
        plain += (t < limit) * rewards
        running &= ~terminated
        t += 1
    return discounted + gamma**t * rewards * running / (1 - gamma), plain


def monte_carlo_values(envs, act, gamma, limit=0):
    return tuple(returns.mean() for returns in monte_carlo_returns(envs, act, gamma, limit))
