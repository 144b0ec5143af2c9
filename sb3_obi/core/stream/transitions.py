"""Transitions as users give them, and as the evaluator keeps them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from numpy.typing import ArrayLike

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, Arrays, finite, read_only, whole_numbers
from sb3_obi.common.spaces import Batch, Space

MAX_ENVS = 2**20
"""Some state is kept for every index up to the highest, so ids in place of indices would exhaust the memory."""
GROUPED = 2**62
"""Blocks from this number up are the user's groups."""
WHOLE = ("one_flag", "from_a_file", "remarks")
"""The fields of ``Transitions`` that are no columns."""


@dataclass(frozen=True)
class Transitions:
    """Steps in time order, one row each.

    :param next_observations: At the end of an episode, its last observation, not the first of the next
    :param terminated: The episode really ended, and no more reward can follow
    :param truncated: The episode was cut short, by a time limit say
    :param behavior_log_probs: The log-probability, or log-density, with which each action was chosen.
        Finite spaces need none. Mask the unknown entries of a masked array
    :param env_indices: Which env each row came from, where several are interleaved
    :param episode_ids: Numbers or text. A change of id within an env is a truncation
    :param groups: Numbers or text. Episodes of one group, such as one patient's, are resampled together
    :param next_unknown: Marks truncated rows whose next observation was not recorded; repeat the observation there
    :param one_flag: ``terminated`` is an old ``done`` flag, which is true at time limits too
    :param action_masks: The actions that were allowed, laid out as for MaskablePPO
    :param timed_out: With ``gamma=1``, marks the truncated rows at which the env itself ended the episode
    :param infos: For a ``metric``: an array of each step's info, or a dict of columns by key
    :param from_a_file: Nobody has vouched for the flags, so ends that look like a time limit are not believed
    :param remarks: Caveats from whatever read the log
    """

    observations: Batch
    actions: ArrayLike
    rewards: ArrayLike
    next_observations: Batch
    terminated: ArrayLike
    truncated: ArrayLike
    behavior_log_probs: ArrayLike | None = None
    env_indices: ArrayLike | None = None
    episode_ids: ArrayLike | None = None
    action_masks: ArrayLike | None = None
    groups: ArrayLike | None = None
    next_unknown: ArrayLike | None = None
    one_flag: bool = False
    timed_out: ArrayLike | None = None
    infos: Batch = None
    from_a_file: bool = False
    remarks: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(np.asarray(self.rewards))

    def __getitem__(self, rows: Array | slice) -> "Transitions":
        return replace(
            self, **{name: spaces.map_batch(lambda c: np.asanyarray(c)[rows], c) for name, c in self._columns.items()}
        )

    @property
    def _columns(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if column is not None and name not in WHOLE}

    @staticmethod
    def join(parts: Sequence["Transitions"]) -> "Transitions":
        """Join batches of one log. The last batch must have all the remarks."""

        def joined(*arrays: Array) -> Any:
            return (np.ma.concatenate if any(map(np.ma.isMaskedArray, arrays)) else np.concatenate)(arrays)

        names = parts[-1]._columns
        return replace(
            parts[-1], **{name: spaces.map_batch(joined, *(getattr(p, name) for p in parts)) for name in names}
        )

    def checked(self, observation_space: Space, action_space: Space) -> "Steps":
        """Check every column, and give the steps without a copy. An error names the column at fault."""
        observations = spaces.pack("observations", observation_space, self.observations)
        n = len(observations)

        def column(name: str, array: Array, shape: tuple[int, ...] = ()) -> Array:
            array = array[:, 0] if array.shape == (n, 1) and not shape else array
            if array.shape != (n, *shape):
                raise ValueError(f"{name} must have shape {(n, *shape)}, a row per observation, got {array.shape}")
            return array

        def packed(name: str, space: Space) -> Array:
            array = spaces.pack(name, space, getattr(self, name))
            return column(name, array, array.shape[1:])

        def flags(name: str, shape: tuple[int, ...] = ()) -> Array:
            array = column(name, finite(name, getattr(self, name)), shape)
            return array if array.dtype == bool else whole_numbers(name, array, 0, 1).astype(bool)

        log_probs, envs, ids = _constant(np.nan, n), _constant(0, n), _constant(0, n)
        if self.behavior_log_probs is not None:
            log_probs = column("behavior_log_probs", _log_probs(self.behavior_log_probs, action_space))
        if self.env_indices is not None:
            envs = column("env_indices", whole_numbers("env_indices", self.env_indices, 0, MAX_ENVS - 1))
        if self.episode_ids is not None:
            ids = column("episode_ids", _numbered("episode_ids", self.episode_ids))
        blocks = _constant(0, n)
        if self.groups is not None:
            blocks = column("groups", _numbered("groups", self.groups)) % GROUPED + GROUPED
        if not isinstance(self.one_flag, bool):
            raise TypeError(f"one_flag must be True or False, got {type(self.one_flag).__name__}")
        terminated, truncated = flags("terminated"), flags("truncated")
        timed_out = _constant(False, n) if self.timed_out is None else flags("timed_out") & truncated & ~terminated
        return Steps(
            observations=observations,
            actions=packed("actions", action_space),
            rewards=column("rewards", finite("rewards", self.rewards)).astype(np.float64, copy=False),
            next_observations=packed("next_observations", observation_space),
            terminated=terminated if self.timed_out is None else terminated | timed_out,
            truncated=truncated,
            timed_out=timed_out,
            next_unknown=_constant(False, n) if self.next_unknown is None else flags("next_unknown") & ~terminated,
            one_flag=_constant(self.one_flag, n),
            log_probs=log_probs,
            envs=envs,
            episode_ids=ids,
            masks=None if self.action_masks is None else flags("action_masks", (mask_width(action_space),)),
            actors=_constant(-1, n),
            times=_constant(-1, n),
            blocks=blocks,
        )


@lru_cache(maxsize=32, typed=True)
def _constant(value: float, n: int) -> Array:
    """Give a read-only column of one value. Broadcasting saves memory but is slow to set up, so batches share it."""
    return np.broadcast_to(value, n)


def mask_width(action_space: Space) -> int:
    """Give the length of one step's action mask, as MaskablePPO lays it out."""
    if isinstance(action_space, Box):
        raise ValueError("action_masks need discrete actions")
    if isinstance(action_space, Discrete | MultiDiscrete):
        return int(np.sum(action_space.n if isinstance(action_space, Discrete) else action_space.nvec))
    return 2 * int(np.prod(action_space.shape or ()))


def _log_probs(given: Any, action_space: Space) -> Array:
    masked = isinstance(given, np.ma.MaskedArray)
    known = finite("behavior_log_probs", np.ma.filled(given, 0) if masked else given).astype(np.float64, copy=False)
    if not isinstance(action_space, Box) and known.max(initial=0) > 1e-6:
        raise ValueError(
            f"behavior_log_probs must not exceed 0 for discrete actions, got {known.max():.6g}; "
            "pass the logarithms of the probabilities"
        )
    return np.where(np.ma.getmaskarray(given), np.nan, known) if masked else known


def log_of_probabilities(probabilities: Array, action_space: Space) -> Array:
    """Check a log's ``action_prob``, and take its logarithm. NaN means unknown, and a density may exceed 1."""
    most = np.inf if isinstance(action_space, Box) else 1 + 1e-6
    wrong = (probabilities <= 0) | (probabilities > most) | np.isinf(probabilities)
    if wrong.any():
        raise ValueError(
            f"action_prob must be above 0{'' if np.isinf(most) else ' and at most 1'}, "
            f"got {probabilities[wrong][0]:g}; give the probability of the action taken, not its logarithm"
        )
    return np.ma.masked_invalid(np.log(probabilities))


def _numbered(name: str, given: ArrayLike) -> Array:
    """Turn ids into integers. Text gets the same number in every batch and process."""
    ids = np.asarray(given)
    if ids.dtype.kind in "biu":
        return ids.astype(np.int64, copy=False)
    if ids.dtype.kind == "f":
        return whole_numbers(name, ids, -(2**62), 2**62)
    distinct, position = np.unique(ids.astype(str), return_inverse=True)
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in distinct)
    return np.frombuffer(digests, np.int64)[position]


@dataclass(frozen=True)
class Steps:
    """Checked transitions, with observations and actions packed into arrays.

    :param timed_out: On a terminated row, it was the env's time limit that ended the return
    :param next_unknown: On a terminated row, even whether it ended is unknown
    :param log_probs: NaN where unknown
    :param actors: The stamp of the target that itself chose the action, else −1
    :param times: The steps since the episode began; −1 if its beginning was not seen
    :param blocks: Steps with the same number share their bootstrap weights
    """

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminated: Array
    truncated: Array
    timed_out: Array
    next_unknown: Array
    one_flag: Array
    log_probs: Array
    envs: Array
    episode_ids: Array
    masks: Array | None
    actors: Array
    times: Array
    blocks: Array

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: Array | slice) -> "Steps":
        columns: dict[str, Any] = {name: None if array is None else array[rows] for name, array in vars(self).items()}
        return Steps(**columns)

    def indices(self, observation_space: Space, action_space: Space) -> Arrays:
        """Give the indices of each step's state, action and next state, and whether it really ended its episode."""
        states, next_states = (
            spaces.to_indices(observation_space, x) for x in (self.observations, self.next_observations)
        )
        if np.count_nonzero(self.next_unknown):
            next_states = np.where(self.next_unknown, int(spaces.size(observation_space)), next_states)
        actions = spaces.to_indices(action_space, self.actions)
        return tuple(map(read_only, (states, actions, next_states, self.terminated & ~self.timed_out)))

    @property
    def row_bytes(self) -> int:
        return sum(array[:1].nbytes for array in vars(self).values() if array is not None)

    @staticmethod
    def join(parts: Sequence["Steps"]) -> "Steps":
        """Join batches into a copy that shares no memory with them."""
        names = vars(parts[0]).keys() - {"masks"}
        columns = {name: _joined([getattr(part, name) for part in parts]) for name in names}
        width = next((part.masks.shape[1] for part in parts if part.masks is not None), None)
        if width is None:
            return Steps(**columns, masks=None)
        masks = [np.ones((len(part), width), bool) if part.masks is None else part.masks for part in parts]
        return Steps(**columns, masks=np.concatenate(masks))


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0].copy()
