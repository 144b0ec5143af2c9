"""Pin what ``sb3_internals`` takes from SB3, so that a change there fails here first."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise, VectorizedActionNoise

import sb3_obi
from sb3_obi.common import sb3_internals
from tests.helpers import Counter


@pytest.mark.parametrize("algorithm", [PPO, SAC, RecurrentPPO])
def test_the_step_that_a_callback_sees(algorithm):
    env = Counter(gym.spaces.Box(0, 1, (1,)))

    class Check(BaseCallback):
        def _on_step(self):
            step = sb3_internals.env_step(self.locals, on_policy=algorithm is not SAC)
            here, action, reward, _, terminated, truncated = env.log[-1]
            np.testing.assert_array_equal(sb3_internals.last_observations(self.model)[0], here)
            executed = sb3_internals.as_executed(self.model, step.actions)
            assert (executed[0], step.rewards[0], step.dones[0]) == (action, reward, terminated or truncated)
            if algorithm is RecurrentPPO:
                assert sb3_internals.last_episode_starts(self.model)[0] == (here[1] == 0)
                assert not torch.equal(
                    sb3_internals.last_lstm_states(self.model)[0][0], self.locals["lstm_states"].pi[0]
                )
            return self.n_calls < 20

    algorithm("MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", env).learn(100, callback=Check())
    assert len(env.log) == 20


def test_noise_parameters():
    noise = OrnsteinUhlenbeckActionNoise(np.array([1.0]), np.array([2.0]), theta=0.3, dt=0.4)
    model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, action_noise=VectorizedActionNoise(noise, 2))
    _, single = sb3_internals.noises_by_env(model)
    assert (*sb3_internals.noise_parameters(single), *sb3_internals.noise_dynamics(single)) == (1, 2, 0.3, 0.4)


def test_no_other_module_reaches_into_sb3():
    for file in Path(sb3_obi.__file__).parent.rglob("*.py"):
        private = re.findall(r"(?:model|network|noise|distribution|env)\._[a-z]\w*|locals\[", file.read_text())
        assert not private or file.name == "sb3_internals.py", (file, private)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {"n_steps": 48, "batch_size": 32}), (A2C, {"n_steps": 8}), (DQN, {"learning_starts": 0})],
)
def test_the_updates_and_their_batches_count_the_gradient_steps(algorithm, options):
    model = algorithm("MlpPolicy", "CartPole-v1", **options).learn(48)
    n_steps = next(iter(model.policy.optimizer.state.values()))["step"]
    assert sb3_internals.n_updates(model) * sb3_internals.batches_of_an_update(model)[0] == n_steps
