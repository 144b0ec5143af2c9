"""Copy a VecEnv's steps, and hand them over in batches."""

import math
import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch, Space, map_batch
from sb3_obi.core.metrics import reads_every_info
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Transitions
from sb3_obi.sources.live.monitored import is_monitored
from sb3_obi.sources.live.raw import RawView
from sb3_obi.sources.live.single_env import RECORD

_BATCH_ROWS, _BATCH_BYTES = 4096, 2**22

_CLIPPED = (
    "VecNormalize clipped an episode's last observation, so its true value is lost; a larger clip_obs avoids this"
)
_ALIASED = (
    "An episode's last observation equals the first of the next. If the env reuses one array, make it return a "
    "copy: the last observation is being overwritten. If episodes do end where they begin, all is well"
)


def _rows(by_step: Array) -> Array:
    """A copy, with a row for each step and env."""
    return by_step.reshape(-1, *by_step.shape[2:]).copy()


def _put(columns: Batch, place: int, batch: Batch) -> None:
    """``map_batch`` would take several times as long."""
    if isinstance(columns, np.ndarray):
        columns[place] = batch
    else:
        for key in columns if isinstance(columns, dict) else range(len(columns)):
            _put(columns[key], place, batch[key])


def _same(first: Batch, second: Batch) -> bool:
    """In the parts that the first has."""
    unequal: list[bool] = []
    map_batch(lambda a, b: unequal.append(not np.array_equal(a, b)), first, second)
    return not any(unequal)


def _most_repeats(space: Space) -> float:
    """How many episodes in a row may be cut on the next one's first observation by chance."""
    if isinstance(space, Discrete):
        return math.inf
    packed = spaces.examples(space, 1)
    return 0 if all(leaf.dtype.kind == "f" for _, leaf in spaces.leaves(space, packed)) else 16


class Recorder:
    """Holds up to ``capacity`` steps, in arrays that it makes once.

    :param seen: The observations that the env last returned
    """

    def __init__(self, env: VecEnv, seen: Batch, settings: Settings) -> None:
        self.view = RawView(env)
        self.n_envs = env.num_envs
        self.limits_end = settings.gamma == 1
        self.keeps_every_info = reads_every_info(settings.metric)
        self.infos: dict[int, dict[str, Any]] = {}
        row_bytes = spaces.row_bytes(env.observation_space)
        self.capacity = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes) // self.n_envs)
        # By step and env. A step's observations are in its own place, and those that followed in the next.
        first = self.view.first(seen)
        declared = spaces.empty(env.observation_space)
        # What is not in its space must be kept as it came, to be refused later.
        self.observations = map_batch(
            lambda part, like: np.empty((self.capacity + 1, *np.shape(part)), np.result_type(part, like)),
            first,
            declared,
        )
        self.actions = np.empty((self.capacity, self.n_envs, *(env.action_space.shape or ())))
        self.rewards = np.empty((self.capacity, self.n_envs))
        self.masks: list[Array] = []
        self.endings: list[tuple[int, Batch, bool]] = []
        self.n_held = self.n_steps = 0
        self.full = False
        self.began_at = np.zeros(self.n_envs, np.int64)
        self.warned: set[str] = set()
        self.monitored = is_monitored(env)
        self.n_repeats, self.most_repeats = 0, _most_repeats(self.view.space)
        # Most envs need nothing done, and ``record`` runs at every step of training.
        self.plain = isinstance(self.observations, np.ndarray) and not self.view.normalizers
        _put(self.observations, 0, first)

    def seen_at(self, place: spaces.Index) -> Batch:
        return self.observations[place] if self.plain else spaces.take(self.observations, place)

    def record(self, step: EnvStep) -> None:
        place = self.n_held
        if self.plain:
            self.observations[place + 1], self.rewards[place] = step.new_observations, step.rewards
        else:
            following = step.new_observations
            if self.view.keys:
                following = self.view.following(self.seen_at(place), following, step.dones)
            _put(self.observations, place + 1, following)
            self.rewards[place] = self.view.rewards(step.rewards)
        if not self.n_steps:
            self.actions = np.empty_like(self.actions, np.result_type(step.actions, np.int64))
        self.actions[place] = step.actions
        self.n_steps += 1
        if True in step.dones.tolist():
            before = self.seen_at(place)
            for env in step.dones.nonzero()[0].tolist():
                self._end_episode(env, before, step.infos[env])
        if self.keeps_every_info:
            self.infos.update(enumerate(map(dict, step.infos), place * self.n_envs))
        if step.action_masks is not None:
            self.masks.append(np.array(step.action_masks, bool).reshape(self.n_envs, -1))
        self.n_held = place + 1
        self.full = self.n_held == self.capacity

    def _end_episode(self, env: int, before: Batch, info: dict[str, Any]) -> None:
        truncated = bool(info.get("TimeLimit.truncated", False))
        self.began_at[env] = self.n_steps
        reset = self.seen_at((self.n_held + 1, env))
        self.infos[self.n_held * self.n_envs + env] = dict(info)
        # After a lost life, the game goes on from the reset.
        if not truncated and ("terminal_observation" not in info or (self.monitored and RECORD not in info)):
            last, clipped = reset, False
        else:
            last, clipped = self.view.terminal(before, info["terminal_observation"], env)
        if truncated and clipped:
            self._warn(_CLIPPED)
        if truncated and not _same(spaces.take(before, env), last):
            self.n_repeats = self.n_repeats + 1 if _same(reset, last) else 0
            if self.n_repeats > self.most_repeats:
                self._warn(_ALIASED)
        self.endings.append((self.n_held * self.n_envs + env, last, truncated))

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def take(self) -> Transitions:
        """The steps since the last call, which must be at least one."""
        n = self.n_held * self.n_envs
        next_observations = map_batch(_rows, self.seen_at(slice(1, self.n_held + 1)))
        terminated, truncated = np.zeros((2, n), bool)
        for row, last, cut in self.endings:
            _put(next_observations, row, last)
            (truncated if cut else terminated)[row] = True
        observations = map_batch(_rows, self.seen_at(slice(self.n_held)))
        try:
            spaces.pack("last", self.view.space, spaces.take(next_observations, terminated))
        except ValueError:
            # Nothing follows a termination, so some envs put a placeholder there that is not in their space.
            map_batch(
                lambda there, here: there.__setitem__(terminated, here[terminated]), next_observations, observations
            )
        infos = np.full(n, {}, object)
        infos[list(self.infos)] = list(self.infos.values())
        transitions = Transitions(
            observations=observations,
            actions=_rows(self.actions[: self.n_held]),
            rewards=_rows(self.rewards[: self.n_held]),
            next_observations=next_observations,
            terminated=terminated,
            truncated=truncated,
            timed_out=truncated.copy() if self.limits_end else None,
            env_indices=np.arange(n) % self.n_envs,
            action_masks=np.concatenate(self.masks) if self.masks else None,
            infos=infos,
        )
        _put(self.observations, 0, self.seen_at(self.n_held))
        self.n_held, self.full, self.masks, self.endings, self.infos = 0, False, [], [], {}
        return transitions
