"""The baseline of the scores' control variate: an estimate of how much better a state is than the mean for its age."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, rows_where
from sb3_obi.core.methods import Sample, td
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.target import Target
from sb3_obi.estimators.features import FeatureMap
from sb3_obi.estimators.scores.by_age import solve_bidiagonal
from sb3_obi.estimators.scores.life_table import n_ages_kept
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.systems import DenseSystem, SparseSystem

_RIDGE = 3.0
"""The ridge penalty, in steps. A feature must be seen a few times before its coefficient moves far from zero."""
N_FITTED_STEPS = 16_384
"""The number of latest steps that a baseline is fitted to. It bounds the cost, and a poor baseline costs only width."""
_AGE_RATES = np.array([0, 1 / 3, 1, 3])
"""The rates of the exponentials of the age that serve as features: a constant, and three scales around the mean age."""


@dataclass(frozen=True)
class Baseline:
    """The function ``v(s) = θᵀφ(s)``, fitted by off-policy TD with ``r + γ (1 − d) U_{t+1} − U_t`` as the reward.

    On finite spaces, φ is one-hot over the ``states`` that were seen. Otherwise it is a few decaying exponentials of
    the age divided by ``age_scale``, followed by the ``feature_map``'s features.
    """

    theta: Array
    states: Array | None
    feature_map: FeatureMap | None
    age_scale: float

    @classmethod
    def fitted(cls, target: Target, parts: list[Steps]) -> "Baseline | None":
        """Returns the baseline for these consecutive batches of steps, or None if no step has a positive ratio."""
        if not parts:
            return None
        ratios = target.ratios_of_parts(parts)
        steps = Steps.join([_summarized(target, part) for part in parts])
        usable = np.isfinite(ratios) & (ratios > 0) & (steps.times >= 0) & (steps.times < n_ages_kept(target))
        if not usable.any():
            return None
        rows = rows_where(usable)
        steps, ratios = steps[rows], ratios[rows]
        times = steps.times
        discounts = target.discounts(steps)
        n_by_age = np.maximum(np.bincount(times), 1)
        by_age = solve_bidiagonal(
            np.bincount(times, discounts) / n_by_age, np.bincount(times, steps.rewards) / n_by_age
        )
        residuals = steps.rewards + discounts * by_age[times + 1] - by_age[times]
        weights = ratios * (float(target.settings.gamma) ** np.arange(len(n_by_age)))[times - times.min()]
        weights /= weights.mean()

        if target.countable:
            states = np.flatnonzero(np.bincount(spaces.to_indices(target.observation_space, steps.observations)))
            unfitted = cls(np.zeros(0), states, None, 1.0)
        else:
            feature_map = FeatureMap.fitted(target, steps.observations)
            unfitted = cls(np.zeros(0), None, feature_map, max(float(np.mean(weights * times)), 1.0))
        phi = unfitted._features(target, steps.observations, times)
        next_phi = unfitted._features(target, steps.next_observations, times + 1)
        observations = td(Sample(phi, next_phi, residuals, discounts, weights))
        matrix = observations.matrix(target.settings.device)
        if sparse.issparse(matrix):
            system: SparseSystem | DenseSystem = SparseSystem(matrix + _RIDGE * sparse.eye_array(phi.dim))
        else:
            system = DenseSystem(matrix + _RIDGE * np.eye(phi.dim), target.settings.device)
        return replace(unfitted, theta=np.nan_to_num(system.solve(observations.vector()), posinf=0, neginf=0))

    def __call__(self, target: Target, observations: Array, times: Array) -> Array:
        if self.states is not None:
            return np.asarray(np.append(self.theta, 0)[self._places(target, observations)])
        return (self._features(target, FeatureMap.inputs(target, observations), times) @ self.theta).astype(np.float64)

    def _places(self, target: Target, observations: Array) -> Array:
        """Returns each observation's index in ``states``, or −1 if it is not there."""
        assert self.states is not None
        states = spaces.to_indices(target.observation_space, observations)
        places = np.full(max(self.states[-1], states.max()) + 1, -1)
        places[self.states] = np.arange(len(self.states))
        return np.asarray(places[states])

    def _features(self, target: Target, inputs: Array, times: Array) -> Rows:
        if self.states is not None:
            places = self._places(target, inputs)
            return Rows.one_hot(np.maximum(places, 0), len(self.states)) * (places >= 0)
        assert self.feature_map is not None
        # Rounding keeps out denormal numbers, which are slow.
        of_age = np.exp(-np.outer(np.arange(times.max() + 1) / self.age_scale, _AGE_RATES)).round(9)
        features = self.feature_map(inputs, of_age.take(times, axis=0))
        return Rows(features, None, features.shape[1])


def _summarized(target: Target, steps: Steps) -> Steps:
    """Returns the steps with their observations reduced to the features' inputs, so that images are never joined."""
    if target.countable:
        return steps
    here, there = (FeatureMap.inputs(target, each) for each in (steps.observations, steps.next_observations))
    return replace(steps, observations=here, next_observations=there)
