"""A function, or a fitted model with a ``predict``, as a policy."""

import copy
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, distributions
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import Categorical
from sb3_obi.policies.tabular import allowed, check_acts
from sb3_obi.policies.vocabulary import NUMBERS, Vocabulary

_N_TRIED, _N_AGAIN = 61, 23
"""Two lengths of batch. The result for one observation cannot happen to have both."""
_UNSTEADY = (
    "it gave other results for the same observations. If it draws its actions, return their probabilities instead"
)


class FunctionPolicy(Policy):
    """The function may take a batch of observations or just one, as arrays or under a table's names.

    It returns actions, or for Discrete actions their probabilities. None, NaN or a KeyError means that it has none.
    """

    observation_space: Space
    action_space: Space
    examples: Array

    def __init__(self, function: Callable[[Any], Any], vocabulary: Vocabulary = NUMBERS) -> None:
        self.function, self.vocabulary = function, vocabulary
        owner = getattr(function, "__self__", None)
        self.estimator = owner if hasattr(owner, "n_features_in_") else None
        self.takes_frames, self.takes_batches = False, True

    def bind(self, observation_space: Space, action_space: Space) -> "FunctionPolicy":
        bound, failures = copy.copy(self), []
        bound.observation_space, bound.action_space = observation_space, action_space
        bound.examples = examples = spaces.examples(observation_space, _N_TRIED)
        forms = [
            (batches, frames)
            for batches in (True, False)
            for frames in (False, True)[: 1 + bool(self.vocabulary.names)]
        ]
        for bound.takes_batches, bound.takes_frames in forms[: 1 if self.estimator else None]:
            try:
                with global_generators_kept():
                    answers, again = bound._ask(examples), bound._ask(examples[-_N_AGAIN:])
                if not np.allclose(answers[-_N_AGAIN:], again, 1e-3, 1e-4):
                    raise ValueError(_UNSTEADY)
                if isinstance(action_space, Discrete) and not answers.any():
                    raise ValueError("it gave no action")
                return bound
            except Exception as error:
                given = ("a batch" if bound.takes_batches else "one") + " by name" * bound.takes_frames
                failures.append(f"Given {given}, {type(error).__name__}: {str(error)[:300]}.")
        raise ValueError(f"it must turn observations into actions or their probabilities. {' '.join(failures)}")

    def fingerprint(self) -> int:
        return zlib.crc32(self._ask(self.examples).round(5).tobytes())

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        answers = self._answers(observations)
        if not isinstance(self.action_space, Discrete):
            return answers
        check_acts(answers)
        chosen = Categorical([allowed(answers, context.action_masks)]).sample(rng)[:, 0]
        return spaces.from_indices(self.action_space, chosen)

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        if isinstance(self.action_space, Box):
            return np.full(len(actions), np.nan)
        answers = self._answers(observations)
        if not isinstance(self.action_space, Discrete):
            return np.where((answers == actions).reshape(len(answers), -1).all(axis=1), 0.0, -np.inf)
        chosen = spaces.to_indices(self.action_space, np.reshape(actions, (-1, 1)))
        return Categorical([allowed(answers, context.action_masks)]).log_prob(chosen)

    def probabilities_of_all(self, observations: Batch, action_space: Space, masks: Array | None = None) -> Array:
        if isinstance(action_space, Discrete):
            return allowed(self._answers(observations), masks)
        return super().probabilities_of_all(observations, action_space, masks)

    def _answers(self, observations: Batch) -> Array:
        space = self.observation_space
        packed = spaces.pack("observations", space, observations)
        if len(packed) < _N_TRIED or np.isinf(spaces.size(space)):
            return self._ask(packed)
        _, first, position = np.unique(spaces.to_indices(space, packed), return_index=True, return_inverse=True)
        return np.asarray(self._ask(packed[first])[position])

    def _ask(self, packed: Array) -> Array:
        """For Discrete actions, (n, actions) probabilities; otherwise the actions."""
        # The function may change what it is given.
        batch, vocabulary = spaces.unpack(self.observation_space, packed.copy()), self.vocabulary
        if self.estimator is not None:
            given = vocabulary.for_estimator(self.estimator, batch)
        else:
            given = vocabulary.frame(batch) if self.takes_frames else vocabulary.array(batch)
        if self.takes_batches:
            answers = self._read(self.function(given))
        else:
            rows = (given.iloc[row] if self.takes_frames else spaces.take(given, row) for row in range(len(packed)))
            answers = np.concatenate(list(map(self._ask_one, rows)))
        if len(answers) != len(packed):
            raise ValueError(f"it gave {len(answers)} results for {len(packed)} observations")
        return answers

    def _ask_one(self, observation: Any) -> Array:
        try:
            result = self.function(observation)
        except KeyError:
            result = None
        if isinstance(result, dict):
            return self._chances(np.array([list(result.values())]), list(result))
        if hasattr(result, "to_frame"):
            return self._read(result.to_frame().T)
        return self._read(_as_array(result)[None])

    def _read(self, result: Any) -> Array:
        values, space = _as_array(result), self.action_space
        if not values.ndim:
            raise ValueError("it gave one result for many observations")
        if not isinstance(space, Discrete):
            actions = spaces.pack("its actions", space, values.reshape(len(values), *space.shape or ()))
            return np.clip(actions, *spaces.limits(space))
        if values.ndim == 2 and (values.shape[1] > 1 or getattr(self.function, "__name__", "") == "predict_proba"):
            return self._chances(values, getattr(self.estimator, "classes_", getattr(result, "columns", None)))
        values = values.reshape(len(values))
        has_action = (
            np.array([each is not None and each == each for each in values])
            if values.dtype.kind in "Of"
            else slice(None)
        )
        chances = np.zeros((len(values), int(space.n)))
        chances[np.arange(len(values))[has_action], self._places(values[has_action])] = 1
        return chances

    def _chances(self, values: Array, actions: Any) -> Array:
        """:param actions: What the columns stand for, if they say"""
        n_actions, words = int(spaces.size(self.action_space)), self.vocabulary.actions
        values = distributions("its probabilities", np.nan_to_num(values.astype(float)), may_be_zero=True)
        if actions is not None:
            chances = np.zeros((len(values), n_actions))
            chances[:, self._places(np.asarray(actions))] = values
            return chances
        # A classifier's columns are in alphabetical order, and a categorical's may not be.
        if words and not (words.are_ordered and list(words.words) == sorted(words.words)):
            raise ValueError("its probabilities do not say which action each is for; return a frame or a dict")
        if values.shape[1] != n_actions:
            raise ValueError(f"it gave {values.shape[1]} probabilities, for the action_space {self.action_space}")
        return values

    def _places(self, actions: Array) -> Array:
        words = self.vocabulary.actions
        if words and not (words.are_ordered and actions.dtype.kind in "iuf" and not words.hold_numbers):
            return words.numbers(actions)
        numbers = np.array(actions.tolist()) if actions.dtype == object else actions
        return spaces.to_indices(self.action_space, spaces.pack("its actions", self.action_space, numbers))


def _as_array(result: Any) -> Array:
    return np.asarray(result.detach().cpu() if isinstance(result, torch.Tensor) else result)


def looked_up(table: Any, vocabulary: Vocabulary) -> FunctionPolicy:
    """A pandas series of actions, or frame of probabilities, whose index holds the states."""
    levels, names = list(table.index.names), list(vocabulary.names)
    by_name = set(levels) <= set(names)
    if not table.index.is_unique or (names and not by_name and (len(levels) != len(names) or {*levels} & {*names})):
        raise ValueError(f"a pandas policy needs each state once in its index, by the columns {names}; it has {levels}")
    places = [names.index(level) for level in levels] if by_name else range(len(levels))
    return FunctionPolicy(partial(_rows_of, table, list(places), len(names) or len(levels)), vocabulary)


def _rows_of(table: Any, places: list[int], n_components: int, states: Array) -> Any:
    keys = np.reshape(states, (len(states), n_components))[:, places]
    return table.reindex(keys[:, 0] if len(places) == 1 else list(map(tuple, keys)))
