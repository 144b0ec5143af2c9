"""Keep the episodes that the callback plays to a small share of training's time.

Time is counted in *work*: the microseconds that the steps and updates would take on one typical core. A clock would
make the number of episodes, and so the results of a seeded run, depend on what else the machine is doing.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_obi.common import sb3_internals, spaces
from sb3_obi.policies.base import Policy
from sb3_obi.policies.sb3.plain_mlp import plain_layers
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.env_access import map_envs

FEWEST_EPISODES = 16
"""With fewer, a t interval on LunarLander's skewed returns covers under 90%."""
MOST_EPISODES = 96
"""More would add little to a learning curve."""
N_COPIES = FEWEST_EPISODES
"""So many copies play side by side. A pass of the network then costs little beside the envs' own steps."""
_SHARE = 0.08
"""The share of training's work that playing may take. Work only estimates time, so this is below a tenth."""

_IMAGE_BYTES = 2**13
"""An observation this large is taken for an image. Humanoid's vector has 3 KB, and a stack of Atari frames 28 KB."""

# The work of each kind of operation, as measured with SB3's default settings.
_TRAINING_STEP = 270
_GRADIENT_STEP = 1000
_MULTIPLICATION = 2e-5
_NUMPY_PASS = 90
_TORCH_PASS = 700
_RECORDED_STEP = 15
_ESTIMATE = 10_000
_ENV_STEPS_AND_COPIES = {
    "ale_py": (450, 170_000),
    "car_racing": (5600, 25_000),
    "bipedal_walker": (140, 3000),
    "box2d": (45, 1500),
    "mujoco": (70, 9000),
    "sepsis": (10, 7000),
    "": (12, 600),
}
"""The work of one step of an env and of making one copy of it, by a part of the name of the env's module."""
_MULTIPLICATIONS_PER_PIXEL = 270
"""The convolutions of SB3's NatureCNN take this many, which its number of weights does not show."""
_GPU_SPEEDUP = 30
"""A guess at how much faster a GPU multiplies than one core does."""
_MOST_CORES = 8
"""A SubprocVecEnv is taken to run on at most this many cores, so that the budget is the same on every machine."""


def holds_images(space: spaces.Space) -> bool:
    """Say whether observations from this space are as large as images."""
    return spaces.row_bytes(space) >= _IMAGE_BYTES


def _row_work(model: Any) -> float:
    """Give the work of one observation's pass through all of a model's networks."""
    space = model.observation_space
    n_weights = sum(weights.numel() for weights in model.policy.parameters())
    n_pixels = spaces.row_bytes(space) * holds_images(space)
    work = _MULTIPLICATION * (n_weights + _MULTIPLICATIONS_PER_PIXEL * n_pixels)
    return float(work if model.device.type == "cpu" else work / _GPU_SPEEDUP)


class Lengths(NamedTuple):
    """The mean and the greatest length of some episodes, in steps."""

    mean: float
    longest: float


@dataclass
class Budget:
    """Keeps account of the work that training earns and that playing spends.

    :param credit: The work that training has earned and the episodes have not used
    :param lengths: For each target, the lengths of the episodes that it last played
    """

    credit: float = 0.0
    lengths: dict[str, Lengths] = field(default_factory=dict)

    def begin(self, model: Any, env: VecEnv) -> None:
        """Start counting from where the model is now."""
        module = map_envs(env, single_env.module, [0])[0]
        self.env_step, self.copy = next(work for name, work in _ENV_STEPS_AND_COPIES.items() if name in module)
        n_cores = min(env.num_envs, _MOST_CORES) if isinstance(env.unwrapped, SubprocVecEnv) else 1
        self.timestep_work = _TRAINING_STEP / env.num_envs + self.env_step / n_cores + _row_work(model)
        self.progress = model.num_timesteps, sb3_internals.n_updates(model)
        self.to_come = 0.0
        self.began_in_debt = self.credit < 0

    def earn(self, model: Any) -> None:
        """Add credit for the training since the last call. ``to_come`` is what the rest will earn at this pace."""
        now = model.num_timesteps, sb3_internals.n_updates(model)
        (n_steps, n_updates), self.progress = np.subtract(now, self.progress).tolist(), now
        n_batches, batch_size = sb3_internals.batches_of_an_update(model)
        # The backward pass takes twice as long as the forward one.
        update_work = n_batches * (_GRADIENT_STEP + 3 * batch_size * _row_work(model))
        earned = _SHARE * (n_steps * self.timestep_work + n_updates * update_work)
        self.credit += earned
        self.to_come = earned / max(n_steps, 1) * max(sb3_internals.total_timesteps(model) - now[0], 0)

    def work(self, policies: dict[str, Policy], n_episodes: int, guess: Lengths) -> float:
        """Give the work for each of these policies to play so many episodes.

        :param guess: The lengths to expect of the targets that have not played yet
        """
        total, n_rounds = float(self.copy * N_COPIES), n_episodes / N_COPIES
        for name, policy in policies.items():
            model, lengths = policy.model, self.lengths.get(name, guess)
            of_pass = _NUMPY_PASS if model is None or plain_layers(model.policy) else _TORCH_PASS
            of_step = self.env_step + _RECORDED_STEP + (0 if model is None else _row_work(model))
            total += 2 * _ESTIMATE + n_rounds * max(lengths) * of_pass + n_episodes * lengths.mean * of_step
        return total

    def affordable(self, policies: dict[str, Policy], guess: Lengths, is_last: bool) -> int:
        """Count the episodes that each target may play now, which may be 0.

        The last report of a ``learn()`` may overdraw, so that even a short run gets a band. A later ``learn()`` must
        first repay that.
        """
        may_overdraw = is_last and (self.credit >= 0 or not self.began_in_debt)
        kept = 0 if is_last else max(self.work(policies, FEWEST_EPISODES, guess) - self.to_come, 0)
        sizes = range(FEWEST_EPISODES, MOST_EPISODES + 1, N_COPIES)
        fitting = (n for n in reversed(sizes) if self.work(policies, n, guess) <= self.credit - kept)
        return next(fitting, FEWEST_EPISODES * may_overdraw)
