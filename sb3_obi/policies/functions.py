"""Use a function, a fitted model's ``predict``, or a pandas series or frame as a policy."""

import copy
import zlib
from collections.abc import Callable
from functools import partial
from itertools import product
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

_N_EXAMPLES = 61
"""The observations on which a function is tried. Their answers make its fingerprint, which saved files hold."""
_DECIMALS = 5
"""The decimals of an answer that a checksum covers. Later ones may vary from call to call in single precision."""
_TOLERANCE: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-4}
"""A network's answers vary a little with the length of the batch. A larger change shows that the function is random."""
_RANDOM = "it gave other results for the same observations. If it draws its actions, return their probabilities instead"


class FunctionPolicy(Policy):
    """A policy whose actions, or probabilities of Discrete actions, come from a function.

    The function may take a batch of observations or just one, as arrays or under a table's column names. Where it has
    no action, it may return None or NaN, or raise KeyError.
    """

    observation_space: Space
    action_space: Space
    examples: Array

    def __init__(self, function: Callable[[Any], Any], vocabulary: Vocabulary = NUMBERS) -> None:
        self.function = function
        self.vocabulary = vocabulary
        owner = getattr(function, "__self__", None)
        self.estimator = owner if hasattr(owner, "n_features_in_") else None
        self.takes_frames = False
        self.takes_batches = True

    def bind(self, observation_space: Space, action_space: Space) -> "FunctionPolicy":
        """Returns the policy in these spaces, having found by trial the form in which the function takes its input."""
        bound = copy.copy(self)
        bound.observation_space, bound.action_space = observation_space, action_space
        bound.examples = spaces.examples(observation_space, _N_EXAMPLES)
        forms = list(product((True, False), (False, True) if self.vocabulary.names else (False,)))
        failures = []
        for bound.takes_batches, bound.takes_frames in forms[:1] if self.estimator else forms:
            try:
                # With two lengths of batch, a function of one observation cannot pass for a function of a batch.
                with global_generators_kept():
                    answers, again = bound._ask(bound.examples), bound._ask(bound.examples[1::2])
                if not np.allclose(answers[1::2], again, **_TOLERANCE):
                    raise ValueError(_RANDOM)
                if isinstance(action_space, Discrete) and not answers.any():
                    raise ValueError("it gave no action")
                return bound
            except Exception as error:
                given = ("a batch" if bound.takes_batches else "one") + " by name" * bound.takes_frames
                failures.append(f"Given {given}, {type(error).__name__}: {str(error)[:300]}.")
        raise ValueError(f"it must turn observations into actions or their probabilities. {' '.join(failures)}")

    def fingerprint(self) -> int:
        return checksum(self._ask(self.examples))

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
        """Returns the results of ``_ask`` for a batch.

        On a finite space each distinct state is asked about once. For a function of one state, that made evaluating
        50,000 rows eight times as fast.
        """
        space = self.observation_space
        packed = spaces.pack("observations", space, observations)
        if len(packed) < _N_EXAMPLES or np.isinf(spaces.size(space)):
            return self._ask(packed)
        _, first, position = np.unique(spaces.to_indices(space, packed), return_index=True, return_inverse=True)
        return np.asarray(self._ask(packed[first])[position])

    def _ask(self, packed: Array) -> Array:
        """Calls the function. Returns the (n, actions) probabilities of Discrete actions, or else the actions."""
        # The function may change what it is given.
        batch = spaces.unpack(self.observation_space, packed.copy())
        vocabulary = self.vocabulary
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
        """Calls the function on one observation, and returns the result as a batch of one."""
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
        """Converts the function's result for a batch into the form that ``_ask`` returns."""
        values = _as_array(result)
        space = self.action_space
        if not values.ndim:
            raise ValueError("it gave one result for many observations")
        if not isinstance(space, Discrete):
            actions = spaces.pack("its actions", space, values.reshape(len(values), *space.shape or ()))
            return np.clip(actions, *spaces.limits(space))
        if values.ndim == 2 and (values.shape[1] > 1 or getattr(self.function, "__name__", "") == "predict_proba"):
            return self._chances(values, getattr(self.estimator, "classes_", getattr(result, "columns", None)))
        values = values.reshape(len(values))
        # NaN is the one value that differs from itself.
        acting = values == values
        if values.dtype == object:
            acting &= values != np.array(None)
        chances = np.zeros((len(values), int(space.n)))
        chances[acting, self._places(values[acting])] = 1
        return chances

    def _chances(self, values: Array, actions: Any) -> Array:
        """Returns checked probabilities, with a column for each action in order.

        :param actions: The action that each column of ``values`` is for, or None if the function does not say
        """
        n_actions = int(spaces.size(self.action_space))
        words = self.vocabulary.actions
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
        """Returns the index of each action, which the function may have given as a word or as a number."""
        words = self.vocabulary.actions
        if words and not (words.are_ordered and actions.dtype.kind in "iuf" and not words.hold_numbers):
            return words.numbers(actions)
        numbers = np.array(actions.tolist()) if actions.dtype == object else actions
        return spaces.to_indices(self.action_space, spaces.pack("its actions", self.action_space, numbers))


def checksum(answers: Array) -> int:
    """Returns a hash of a policy's answers that ignores their last decimals."""
    return zlib.crc32(answers.round(_DECIMALS).tobytes())


def _as_array(result: Any) -> Array:
    return np.asarray(result.detach().cpu() if isinstance(result, torch.Tensor) else result)


def looked_up(table: Any, vocabulary: Vocabulary) -> FunctionPolicy:
    """Returns the policy that looks states up in the index of a series of actions, or a frame of probabilities."""
    levels, names = list(table.index.names), list(vocabulary.names)
    by_name = set(levels) <= set(names)
    if not table.index.is_unique or (names and not by_name and (len(levels) != len(names) or {*levels} & {*names})):
        raise ValueError(f"a pandas policy needs each state once in its index, by the columns {names}; it has {levels}")
    places = [names.index(level) for level in levels] if by_name else range(len(levels))
    return FunctionPolicy(partial(_rows_of, table, list(places), len(names) or len(levels)), vocabulary)


def _rows_of(table: Any, places: list[int], n_components: int, states: Array) -> Any:
    """Returns the table's row for each state. ``places`` gives the state's component for each level of the index."""
    keys = np.reshape(states, (len(states), n_components))[:, places]
    return table.reindex(keys[:, 0] if len(places) == 1 else list(map(tuple, keys)))
