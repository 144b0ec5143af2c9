"""The dynamics of the sepsis simulator of Oberst and Sontag (ICML 2019), as exact probabilities.

Given the action and diabetes, the four vital signs move independently. So each has a small matrix of
level changes, and their joint law is the Kronecker product.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from sb3_obi.common.arrays import Array

LOW, NORMAL, HIGH = 0, 1, 2
LEVELS = (3, 3, 2, 5, 2, 2, 2)
NORMAL_VITALS = (1, 1, 1, 2)
N_STATES, N_ACTIONS = 720, 8


class Treatment(NamedTuple):
    """Which treatments are on, in the order of a state's last three digits."""

    antibiotics: bool
    vasopressors: bool
    ventilation: bool

    @classmethod
    def from_action(cls, action: int) -> "Treatment":
        return cls(antibiotics=bool(action & 4), ventilation=bool(action & 2), vasopressors=bool(action & 1))


def _moves(n_levels: int, *moves: tuple[int, int, float]) -> Array:
    """Return the transition matrix with these (from, to, chance) moves. Otherwise the level stays the same."""
    matrix = np.eye(n_levels)
    for source, target, chance in moves:
        matrix[source, source] -= chance
        matrix[source, target] += chance
    return matrix


def _shift(n_levels: int, down: float = 0.0, up: float = 0.0) -> Array:
    """Return the transition matrix with these chances of falling and of rising by one level."""
    moves = down * np.eye(n_levels, k=-1) + up * np.eye(n_levels, k=1)
    return np.asarray(moves + np.diag(1 - moves.sum(axis=1)))


def _antibiotics(was_on: bool, given: bool) -> Array | None:
    """Return the effect on heart rate and on blood pressure, or None if there is none."""
    if given:
        return _moves(3, (HIGH, NORMAL, 0.5))
    return _moves(3, (NORMAL, HIGH, 0.1)) if was_on else None


def _ventilation(was_on: bool, given: bool) -> Array | None:
    """Return the effect on oxygen, or None if there is none."""
    if given:
        return _shift(2, up=0.7)
    return _shift(2, down=0.1) if was_on else None


def _vasopressors(was_on: bool, given: bool, diabetic: bool) -> Array | None:
    """Return the effect on blood pressure, or None if there is none."""
    if given and diabetic:
        return _moves(3, (NORMAL, HIGH, 0.9), (LOW, NORMAL, 0.5), (LOW, HIGH, 0.4))
    if given:
        return _shift(3, up=0.7)
    return _shift(3, down=0.05 if diabetic else 0.1) if was_on else None


def _glucose(vasopressors: bool, diabetic: bool, corrected: bool) -> Array:
    """Return the transition matrix of glucose."""
    if vasopressors:
        return _shift(5, up=0.5 * diabetic)
    if diabetic or corrected:
        return _shift(5, 0.3, 0.3) if diabetic else _shift(5, 0.1, 0.1)
    # As published, an upward drift leads to min(1, level + 1), which is always level 1.
    return np.asarray(_shift(5, down=0.1) + 0.1 * (np.eye(5)[1] - np.eye(5)))


def _treated_or_drifting(n_levels: int, *effects: Array | None) -> Array:
    """Return the treatments' effects in turn. A vital sign that no treatment acts on drifts at random."""
    acting = [effect for effect in effects if effect is not None]
    return reduce(np.matmul, acting) if acting else _shift(n_levels, 0.1, 0.1)


def transition_probabilities(diabetic: bool, corrected_glucose: bool) -> Array:
    """Return the chances by (state, action, next state), as if no state ended the episode."""
    table = np.zeros((90, 2, 2, 2, N_ACTIONS, 90, 2, 2, 2))
    for *flags, action in np.ndindex(2, 2, 2, N_ACTIONS):
        before = Treatment(*map(bool, flags))
        now = Treatment.from_action(action)
        antibiotics = _antibiotics(before.antibiotics, now.antibiotics)
        vitals = [
            _treated_or_drifting(3, antibiotics),
            _treated_or_drifting(3, antibiotics, _vasopressors(before.vasopressors, now.vasopressors, diabetic)),
            _treated_or_drifting(2, _ventilation(before.ventilation, now.ventilation)),
            _glucose(now.vasopressors, diabetic, corrected_glucose),
        ]
        table[(slice(None), *flags, action, slice(None), *map(int, now))] = reduce(np.kron, vitals)
    return table.reshape(N_STATES, N_ACTIONS, N_STATES)


def arrival_rewards() -> Array:
    """Return the reward for reaching each state: −1 for death and +1 for discharge, which both end the episode."""
    levels = np.indices(LEVELS).reshape(len(LEVELS), -1).T
    n_abnormal = (levels[:, :4] != NORMAL_VITALS).sum(axis=1)
    discharged = (n_abnormal == 0) & ~levels[:, 4:].any(axis=1)
    return np.asarray(discharged * 1.0 - (n_abnormal >= 3))


def start_probabilities(diabetic: bool) -> Array:
    """Return the chance of starting in each state. A patient starts untreated, and neither dead nor cured."""
    glucose = [0.01, 0.05, 0.15, 0.6, 0.19] if diabetic else [0.05, 0.15, 0.6, 0.15, 0.05]
    parts = [[0.25, 0.5, 0.25], [0.25, 0.5, 0.25], [0.2, 0.8], glucose, [1, 0], [1, 0], [1, 0]]
    chances = reduce(np.kron, map(np.array, parts)) * (arrival_rewards() == 0)
    return np.asarray(chances / chances.sum())
