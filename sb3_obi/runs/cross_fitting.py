"""Fit on some of a log's episodes, to be used on the rest."""

import copy
from typing import Any

import numpy as np
import scipy
from gymnasium.spaces import Discrete

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.common.spaces import Space
from sb3_obi.core.episodes import Episodes, episode_numbers
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Steps, Transitions
from sb3_obi.inference.testing import SIGNIFICANT
from sb3_obi.runs.log_feed import LogFeed

N_FOLDS = 5


def whole_log(feed: LogFeed, observation_space: Space, action_space: Space) -> tuple[Transitions, Steps]:
    transitions = Transitions.join(list(feed.batches(observation_space, action_space)))
    return transitions, transitions.checked(observation_space, action_space)


def folds_of(transitions: Transitions, steps: Steps, n_folds: int, seed: int | None) -> Array:
    """Each step's. A group, or an episode where there are none, is all in one fold."""
    if transitions.groups is None:
        units = episode_numbers(steps.envs, Episodes().follow(steps, Settings()).times)
    else:
        units = steps.blocks
    distinct, position = np.unique(units, return_inverse=True)
    if len(distinct) < n_folds:
        raise ValueError(f"{n_folds} folds need as many episodes or groups, and the log has {len(distinct)}")
    return np.asarray((np.random.default_rng(seed).permutation(len(distinct)) % n_folds)[position])


def estimated_log_probs(classifier: Any, feed: LogFeed, both: tuple[Space, Space], seed: int | None) -> Array:
    """Of the action taken at each step, by a copy of the classifier that was fitted to the other folds."""
    if not (hasattr(classifier, "fit") and hasattr(classifier, "predict_proba")):
        raise TypeError(
            f"propensity_model must be a classifier with fit and predict_proba, got {type(classifier).__name__}"
        )
    if not isinstance(both[1], Discrete) or both[0].shape is None:
        raise ValueError(f"propensity_model needs Discrete actions, and observations that are arrays; got {both}")
    transitions, steps = whole_log(feed, *both)
    folds, vocabulary = folds_of(transitions, steps, N_FOLDS, seed), feed.layout.vocabulary
    # A frame keeps its names and words, for a pipeline that picks out columns.
    rows = vocabulary.frame(steps.observations) if vocabulary.names else steps.observations.reshape(len(steps), -1)
    actions = spaces.to_indices(both[1], steps.actions)
    chances = np.zeros((len(steps), int(both[1].n)))
    for fold in range(N_FOLDS):
        held, fitted = folds == fold, copy.deepcopy(classifier)
        with global_generators_kept(seed):
            fitted.fit(rows[~held], actions[~held])
            chances[np.ix_(held, np.asarray(fitted.classes_))] = fitted.predict_proba(rows[held])
    _check_calibrated(chances[np.arange(len(steps)), actions], chances)
    taken = np.empty(len(steps))
    for action in np.unique(actions):
        taken[actions == action] = _frequencies(chances[:, action], actions == action)[actions == action]
    return np.asarray(np.log(taken))


def _frequencies(chances: Array, is_taken: Array) -> Array:
    """By isotonic regression. A smooth classifier blurs a region where the action is never taken, and this shows it."""
    _, position, counts = np.unique(chances, return_inverse=True, return_counts=True)
    return np.asarray(
        scipy.optimize.isotonic_regression(np.bincount(position, is_taken) / counts, weights=counts).x[position]
    )


def _check_calibrated(taken: Array, chances: Array) -> None:
    """If the chances are right, that of the action taken averages the sum of their squares."""
    errors = taken - (chances**2).sum(axis=1)
    if abs(errors.sum()) > SIGNIFICANT * np.sqrt(errors @ errors) + 0.1 * taken.sum():
        raise ValueError(
            f"propensity_model is too {'sure' if errors.sum() < 0 else 'unsure'} of the actions: held out, "
            f"those taken get a mean chance of {taken.mean():.3f}, and it expects {(taken - errors).mean():.3f}. "
            "Change its regularisation, or wrap it in scikit-learn's CalibratedClassifierCV"
        )
