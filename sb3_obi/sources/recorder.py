"""Copy a VecEnv's steps, and hand them over in batches."""

import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi import spaces
from sb3_obi.arrays import Array
from sb3_obi.evaluation.transitions import Transitions
from sb3_obi.sb3_internals import EnvStep
from sb3_obi.sources.raw import RawView
from sb3_obi.spaces import Batch, map_batch

_BATCH_ROWS, _BATCH_BYTES = 4096, 2**23

_CLIPPED = (
    "VecNormalize clipped an episode's last observation, so its true value is lost; a larger clip_obs avoids this"
)
_ALIASED = (
    "An episode's last observation equals the first of the next. If the env reuses one array, make it return a "
    "copy: the last observation is being overwritten"
)


def join(batches: list[Batch]) -> Batch:
    return map_batch(lambda *parts: np.concatenate(parts), *batches)


class Recorder:
    """
    :param seen: The observations that the env last returned
    :param horizon: With ``gamma=1``. A time limit that strikes before it then ends the episode's return
    """

    def __init__(self, env: VecEnv, seen: Batch, horizon: int | None) -> None:
        self.view, self.n_envs, self.horizon = RawView(env), env.num_envs, horizon
        self.action_space = env.action_space
        self.observations = [self.view.first(seen)]
        self.steps: list[tuple[Array, Array, Array | None]] = []
        self.endings: list[tuple[int, Batch, bool]] = []
        self.n_steps, self.began_at = 0, np.zeros(self.n_envs, np.int64)
        self.warned: set[str] = set()
        row_bytes = spaces.row_bytes(env.observation_space)
        self.batch_steps = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes) // self.n_envs)

    @property
    def full(self) -> bool:
        return len(self.steps) >= self.batch_steps

    def record(self, step: EnvStep) -> None:
        before = self.observations[-1]
        self.observations.append(self.view.following(before, step.new_observations, step.dones))
        self.n_steps += 1
        for env in step.dones.nonzero()[0].tolist():
            self._end_episode(env, before, step.infos[env])
        masks = None if step.action_masks is None else np.array(step.action_masks, bool).reshape(self.n_envs, -1)
        self.steps.append((step.actions.copy(), self.view.rewards(step.rewards), masks))

    def _end_episode(self, env: int, before: Batch, info: dict[str, Any]) -> None:
        truncated = bool(info.get("TimeLimit.truncated", False))
        if self.horizon is not None and self.n_steps - self.began_at[env] < self.horizon:
            truncated = False
        self.began_at[env] = self.n_steps
        reset = map_batch(lambda part: part[env], self.observations[-1])
        if "terminal_observation" not in info and not truncated:
            last, clipped = reset, False
        else:
            last, clipped = self.view.terminal(before, info["terminal_observation"], env)
        if truncated and clipped:
            self._warn(_CLIPPED)
        continuous = isinstance(self.view.space, Box) and self.view.space.dtype.kind == "f"
        if truncated and continuous and np.array_equal(last, reset) and not np.array_equal(last, before[env]):
            self._warn(_ALIASED)
        self.endings.append((len(self.steps) * self.n_envs + env, last, truncated))

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def take(self) -> Transitions:
        """The steps since the last call, which must be at least one."""
        actions, rewards, masks = zip(*self.steps, strict=True)
        n = len(self.steps) * self.n_envs
        next_observations = join(self.observations[1:])
        terminated, truncated = np.zeros((2, n), bool)
        for row, last, cut in self.endings:
            map_batch(lambda column, value, row=row: column.__setitem__(row, value), next_observations, last)
            (truncated if cut else terminated)[row] = True
        observations = join(self.observations[:-1])
        try:
            spaces.pack("last", self.view.space, map_batch(lambda column: column[terminated], next_observations))
        except ValueError:
            # Nothing follows a termination, so some envs put a placeholder there that is not in their space.
            map_batch(
                lambda there, here: there.__setitem__(terminated, here[terminated]), next_observations, observations
            )
        transitions = Transitions(
            observations=observations,
            actions=np.concatenate(actions).reshape(n, *self.action_space.shape or ()),
            rewards=np.concatenate(rewards),
            next_observations=next_observations,
            terminated=terminated,
            truncated=truncated,
            env_indices=np.arange(n) % self.n_envs,
            action_masks=None if masks[0] is None else np.concatenate(masks),
        )
        self.observations, self.steps, self.endings = self.observations[-1:], [], []
        return transitions
