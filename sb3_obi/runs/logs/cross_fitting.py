"""Split a log into folds, and estimate its propensities in each fold with a classifier fitted to the others."""

import copy
from typing import Any

import numpy as np
import scipy
from gymnasium.spaces import Discrete

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.common.spaces import Space
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.episodes import Episodes, episode_numbers
from sb3_obi.core.stream.transitions import Steps, Transitions
from sb3_obi.inference.testing import SIGNIFICANT
from sb3_obi.runs.logs.feed import LogFeed

N_FOLDS = 5
"""The usual number in cross-validation: each fit sees most of the log, and there are few fits to make."""
_MISCALIBRATION = 0.1
"""A classifier may be too sure or unsure by this share. No fit is exact, and isotonic regression mends small errors."""


def whole_log(feed: LogFeed, observation_space: Space, action_space: Space) -> tuple[Transitions, Steps]:
    """Returns the whole log in memory, as it was read and as checked steps."""
    transitions = Transitions.join(list(feed.batches(observation_space, action_space)))
    return transitions, transitions.checked(observation_space, action_space)


def folds_of(transitions: Transitions, steps: Steps, n_folds: int, seed: int | None) -> Array:
    """Returns each step's fold. A group, or an episode if there are no groups, lies in one fold."""
    if transitions.groups is None:
        units = episode_numbers(steps.envs, Episodes().follow(steps, Settings()).times)
    else:
        units = steps.blocks
    distinct, position = np.unique(units, return_inverse=True)
    if len(distinct) < n_folds:
        raise ValueError(f"{n_folds} folds need as many episodes or groups, and the log has {len(distinct)}")
    return np.asarray((np.random.default_rng(seed).permutation(len(distinct)) % n_folds)[position])


def estimated_log_probs(classifier: Any, feed: LogFeed, both: tuple[Space, Space], seed: int | None) -> Array:
    """Returns the log-probability of each action taken, from a copy of the classifier fitted to the other folds."""
    if not (hasattr(classifier, "fit") and hasattr(classifier, "predict_proba")):
        raise TypeError(
            f"propensity_model must be a classifier with fit and predict_proba, got {type(classifier).__name__}"
        )
    if not isinstance(both[1], Discrete) or both[0].shape is None:
        raise ValueError(f"propensity_model needs Discrete actions, and observations that are arrays; got {both}")
    transitions, steps = whole_log(feed, *both)
    folds = folds_of(transitions, steps, N_FOLDS, seed)
    vocabulary = feed.layout.vocabulary
    # A frame keeps its names and words, for a pipeline that picks out columns.
    rows = vocabulary.frame(steps.observations) if vocabulary.names else steps.observations.reshape(len(steps), -1)
    actions = spaces.to_indices(both[1], steps.actions)
    chances = np.zeros((len(steps), int(both[1].n)))
    for fold in range(N_FOLDS):
        held = folds == fold
        fitted = copy.deepcopy(classifier)
        with global_generators_kept(seed):
            fitted.fit(rows[~held], actions[~held])
            chances[np.ix_(held, np.asarray(fitted.classes_))] = fitted.predict_proba(rows[held])
    _check_calibrated(chances[np.arange(len(steps)), actions], chances)
    taken = np.empty(len(steps))
    for action in np.unique(actions):
        is_taken = actions == action
        taken[is_taken] = _frequencies(chances[:, action], is_taken)[is_taken]
    return np.asarray(np.log(taken))


def _frequencies(chances: Array, is_taken: Array) -> Array:
    """Returns an action's probabilities, calibrated by isotonic regression on whether it was taken.

    A smooth classifier blurs a region where the action is never taken. Calibration brings that region back to 0.
    """
    _, position, counts = np.unique(chances, return_inverse=True, return_counts=True)
    return np.asarray(
        scipy.optimize.isotonic_regression(np.bincount(position, is_taken) / counts, weights=counts).x[position]
    )


def _check_calibrated(taken: Array, chances: Array) -> None:
    """Raises if the classifier is clearly too sure or too unsure of the actions.

    With right probabilities, that of the action taken has the same mean as the sum of their squares.
    """
    errors = taken - (chances**2).sum(axis=1)
    if abs(errors.sum()) > SIGNIFICANT * np.sqrt(errors @ errors) + _MISCALIBRATION * taken.sum():
        raise ValueError(
            f"propensity_model is too {'sure' if errors.sum() < 0 else 'unsure'} of the actions: held out, "
            f"those taken get a mean chance of {taken.mean():.3f}, and it expects {(taken - errors).mean():.3f}. "
            "Change its regularisation, or wrap it in scikit-learn's CalibratedClassifierCV"
        )
