"""Record a VecEnv's steps, and hand them over in batches."""

import math
import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch, Space, map_batch, take
from sb3_obi.core.metrics import reads_every_info
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.sources.live.monitored import is_monitored
from sb3_obi.sources.live.raw import RawView
from sb3_obi.sources.live.single_env import RECORD

_CLIPPED = (
    "VecNormalize clipped an episode's last observation, so its true value is lost; a larger clip_obs avoids this"
)
_ALIASED = (
    "An episode's last observation equals the first of the next. If the env reuses one array, make it return a "
    "copy: the last observation is being overwritten. If episodes do end where they begin, all is well"
)


class Recorder:
    """Keeps copies of a VecEnv's steps, with the observations and rewards from beneath any VecNormalize.

    Call ``take`` when it is ``full``, or sooner. Each step gives one row for each env.

    :param seen: The observations that the env last returned
    """

    def __init__(self, env: VecEnv, seen: Batch, settings: Settings) -> None:
        self.env = env
        self.view = RawView(env)
        self.settings = settings
        self.keeps_every_info = reads_every_info(settings.metric)
        self.monitored = is_monitored(env)
        self.capacity = max(1, spaces.rows_per_batch(env.observation_space) // env.num_envs)
        self.n_repeats = 0
        self.most_repeats = _most_repeats(self.view.space)
        self.warned: set[str] = set()
        self._begin_batch(self.view.first(seen))

    def _begin_batch(self, observations: Batch) -> None:
        # These are by step. The observations that followed a step are the next in their list.
        self.observations = [observations]
        self.actions: list[Array] = []
        self.rewards: list[Array] = []
        self.masks: list[Array] = []
        # These are by row. An ending is an episode's last observation, and whether the episode was truncated.
        self.endings: dict[int, tuple[Batch, bool]] = {}
        self.infos: dict[int, dict[str, Any]] = {}
        self.n_held = 0
        self.full = False

    def record(self, step: EnvStep) -> None:
        """Keep a copy of a step. This runs at every step of training, so it does little."""
        first_row = self.n_held * self.env.num_envs
        self.observations.append(self.view.following(self.observations[-1], step.new_observations, step.dones))
        self.actions.append(np.array(step.actions))
        self.rewards.append(np.array(self.view.rewards(step.rewards), float))
        if True in step.dones.tolist():
            for env in step.dones.nonzero()[0].tolist():
                self.infos[first_row + env] = dict(step.infos[env])
                self.endings[first_row + env] = self._ending(env, step.infos[env])
        if self.keeps_every_info:
            self.infos.update(enumerate(map(dict, step.infos), first_row))
        if step.action_masks is not None:
            self.masks.append(np.array(step.action_masks, bool))
        self.n_held += 1
        self.full = self.n_held >= self.capacity

    def _ending(self, env: int, info: dict[str, Any]) -> tuple[Batch, bool]:
        """Return the last observation of an env's episode, and whether it was truncated. Warn if it looks wrong."""
        truncated = bool(info.get("TimeLimit.truncated", False))
        before, reset = self.observations[-2], take(self.observations[-1], env)
        # If the Monitor has recorded nothing, only a life was lost, and the game goes on from the reset.
        if not truncated and ("terminal_observation" not in info or (self.monitored and RECORD not in info)):
            return reset, False
        last, clipped = self.view.terminal(before, info["terminal_observation"], env)
        if truncated and clipped:
            self._warn(_CLIPPED)
        if truncated and not _same(take(before, env), last):
            self.n_repeats = self.n_repeats + 1 if _same(reset, last) else 0
            if self.n_repeats > self.most_repeats:
                self._warn(_ALIASED)
        return last, truncated

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def take(self) -> Transitions:
        """Return the steps since the last call, of which there must be at least one."""
        n_envs = self.env.num_envs
        n_rows = self.n_held * n_envs
        joined = map_batch(_joined, spaces.empty(self.env.observation_space), *self.observations)
        observations = take(joined, slice(n_rows))
        next_observations = map_batch(lambda part: part[n_envs:].copy(), joined)
        terminated, truncated = np.zeros((2, n_rows), bool)
        for row, (last, is_truncated) in self.endings.items():
            _put(next_observations, row, last)
            (truncated if is_truncated else terminated)[row] = True
        try:
            spaces.pack("last", self.view.space, take(next_observations, terminated))
        except ValueError:
            # Nothing follows a termination, so some envs put a placeholder there that is not in their space.
            _put(next_observations, terminated, take(observations, terminated))
        infos = np.full(n_rows, {}, object)
        infos[list(self.infos)] = list(self.infos.values())
        transitions = Transitions(
            observations=observations,
            actions=np.reshape(self.actions, (n_rows, *(self.env.action_space.shape or ()))),
            rewards=np.reshape(self.rewards, n_rows),
            next_observations=next_observations,
            terminated=terminated,
            truncated=truncated,
            timed_out=truncated.copy() if self.settings.gamma == 1 else None,
            env_indices=np.arange(n_rows) % n_envs,
            action_masks=np.reshape(self.masks, (n_rows, -1)) if self.masks else None,
            infos=infos,
        )
        self._begin_batch(self.observations[-1])
        return transitions


def _joined(declared: Array, *by_step: Array) -> Array:
    """Join observations. Values that the space's dtype cannot hold are kept, so that they are refused later."""
    joined = np.concatenate(by_step)
    return joined.astype(np.result_type(joined, declared), copy=False)


def _put(batch: Batch, rows: spaces.Index, values: Batch) -> None:
    map_batch(lambda part, new: part.__setitem__(rows, new), batch, values)


def _same(first: Batch, second: Batch) -> bool:
    """Return whether two observations are equal, ignoring any keys that only the second has."""
    equal: list[bool] = []
    map_batch(lambda a, b: equal.append(np.array_equal(a, b)), first, second)
    return all(equal)


def _most_repeats(space: Space) -> float:
    """Return how many episodes in a row may, by chance, be truncated at the first observation of the next."""
    if isinstance(space, Discrete):
        return math.inf
    packed = spaces.examples(space, 1)
    return 0 if all(leaf.dtype.kind == "f" for _, leaf in spaces.leaves(space, packed)) else 16
