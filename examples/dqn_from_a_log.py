"""Evaluate a DQN on CartPole from the log of another policy, which has no probabilities, beside the truth."""

import argparse

import gymnasium as gym
import numpy as np
import pandas as pd
from stable_baselines3 import DQN

from sb3_obi import evaluate


def log_of_a_clumsy_controller(n_episodes):
    env, rng, rows = gym.make("CartPole-v1"), np.random.default_rng(0), []
    for episode in range(n_episodes):
        (state, _), done = env.reset(seed=episode), False
        while not done:
            action = int(state[2] + state[3] > 0) if rng.random() < 0.4 else int(rng.integers(2))
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, reward, following, terminated, truncated))
            state, done = following, terminated or truncated
    columns = ["observation", "action", "reward", "next_observation", "terminated", "truncated"]
    return pd.DataFrame(rows, columns=columns)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000, help="Of training.")
model = DQN("MlpPolicy", "CartPole-v1", learning_rate=1e-3, target_update_interval=500, seed=0)
model.learn(parser.parse_args().steps)

print(evaluate({"From the log": model}, log_of_a_clumsy_controller(300), estimator="model"))
print(evaluate({"From real episodes": model}, "CartPole-v1", n_episodes=2000))
