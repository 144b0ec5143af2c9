"""Tests of whether the outcome of a state and action owes anything to the past.

To pass them earns nothing. They catch hidden state where no width can allow for it: in a log without the chances of its
actions, for the optimal value, for a chosen start, and where the user has stated that there is none.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array, compiled
from sb3_obi.core.episodes import episode_numbers, previous_rows, sums_before
from sb3_obi.core.numbering import Numbering
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import GROUPED, Steps
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.table import triple_keys
from sb3_obi.estimators.counts.tabular import TabularSolution
from sb3_obi.inference.testing import SIGNIFICANT

SURPRISE, REWARD, LAST_STEP, AGE = range(4)
N_SUMS = 4
_ENOUGH_TRIES = 5
_FAR_BETTER = 3


@dataclass(frozen=True)
class Evidence:
    """Sums that add up over streams.

    :param sums: (N_SUMS, 2). Three rows hold the sum of each step's error times something from its past, and of the
        squares; the first over the root of the second is standard normal if the observations are Markov. SURPRISE and
        REWARD set an error of that kind against the episode's earlier ones. AGE sets the target's TD error against t.
        LAST_STEP holds χ² and its degrees of freedom, for TD errors that depend on the pair before.
    :param n_tested: The steps whose pair was tried often enough, in their own stream, for an error to show
    """

    sums: Array
    n_tested: float

    @classmethod
    def none(cls) -> "Evidence":
        return cls(np.zeros((N_SUMS, 2)), 0.0)

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.sums + other.sums, self.n_tested + other.n_tested)

    def is_scant(self, model: FittedModel, n_stored: int) -> bool:
        """Whether one stream with all of the model's steps, and room for ``n_stored``, would be far better tested."""
        return bool(
            _FAR_BETTER * self.n_tested < min(model.pair_count[model.pair_count >= _ENOUGH_TRIES].sum(), n_stored)
        )

    @property
    def z(self) -> Array:
        z = self.sums[:, 0] / np.sqrt(self.sums[:, 1] + 1e-300)
        chi_squared, freedom = self.sums[LAST_STEP]
        z[LAST_STEP] = -special.ndtri(max(special.chdtrc(freedom, chi_squared), 1e-300)) if freedom else 0
        # Centring within a pair makes errors look slightly anticorrelated, so only persistence counts.
        return np.append(z[:AGE], np.abs(z[AGE:]))

    @property
    def hides_state(self) -> bool:
        return bool(self.z.max() > SIGNIFICANT)


class StoredSteps:
    """The window's steps as triples of the fitted model. It serves every target."""

    def __init__(self, steps: Steps, model: FittedModel, target: Target) -> None:
        # Under one flag, whether a step at the time limit also ended is unknown.
        unknown = steps.terminated & steps.next_unknown
        self.steps = steps[~unknown] if unknown.any() else steps
        self.model = model
        self.triples = model.triples_of(triple_keys(self.steps, target.observation_space, target.action_space)[0])
        self.pairs = model.pair[self.triples]
        self.episodes = episode_numbers(self.steps.envs, self.steps.times) + 1
        self.is_grouped = self.steps.blocks.max() >= GROUPED
        self.surprises = model.completed(-np.log(model.chance * np.maximum(model.weight, model.blind)))

    def _errors(self, of_triples: Array, with_rewards: bool) -> Array:
        """Each step's, from the mean of its pair."""
        model = self.model
        errors = (of_triples - model.by_pair(of_triples)[model.pair]).take(self.triples)
        if with_rewards and len(model.counts.reward_signs):
            errors += self._reward_errors
        # Rounding is no evidence.
        errors *= np.abs(errors) > 1e-9 * np.abs(of_triples).max()
        return np.asarray(errors)

    @cached_property
    def _reward_errors(self) -> Array:
        return np.asarray(self.steps.rewards - self.model.reward[self.triples])

    @cached_property
    def _surprise_errors(self) -> Array:
        return self._errors(self.surprises, False)

    def _pair_means(self, of_steps: Array) -> Array:
        return np.asarray(_sums_by(self.pairs, of_steps, len(self._n_by_pair)) / np.maximum(self._n_by_pair, 1))

    def _centred(self, of_steps: Array) -> Array:
        return np.asarray(of_steps - self._pair_means(of_steps).take(self.pairs))

    @cached_property
    def _n_by_pair(self) -> Array:
        return np.bincount(self.pairs, minlength=len(self.model.pair_count))

    @cached_property
    def _groups(self) -> Array:
        return Numbering()(self.steps.blocks)[0]

    def _sums(self, products: Array) -> tuple[float, float]:
        if self.is_grouped:
            products = np.bincount(self._groups, products)
        return float(products.sum()), float(products @ products)

    @cached_property
    def _persistence(self) -> list[tuple[float, float]]:
        """Whether an episode's earlier errors predict its next."""
        scale = 1 / np.sqrt(sums_before(np.ones(len(self.steps)), self._runs) + 1)
        kinds = self._surprise_errors, self._errors(self.model.reward, True)
        return [self._sums(errors * sums_before(errors, self._runs) * scale) for errors in kinds]

    @cached_property
    def _runs(self) -> Array:
        """Episodes, or stretches of long ones, numbered as they begin."""
        return self.episodes if self.is_grouped else np.asarray(self.steps.blocks - self.steps.blocks.min())

    @cached_property
    def begins_block(self) -> Array:
        """Whether each step begins an episode, or a part of a long one that has its own bootstrap weight."""
        return np.asarray(self.steps.blocks > np.maximum.accumulate(np.append(-1, self.steps.blocks[:-1])))

    @cached_property
    def _contexts(self) -> tuple[Array, Array, Array]:
        """Steps have the same number if they have the same pair, and so had the steps before them.

        With it, the pair and the number of steps of each such context.
        """
        before = previous_rows(self.steps.envs, self.steps.times)
        earlier = np.append(self.pairs + 1, 0).take(before)
        contexts, firsts = Numbering()(earlier * len(self.model.pair_count) + self.pairs)
        return contexts, self.pairs[firsts], np.bincount(contexts)

    def _by_context(self, errors: Array) -> tuple[float, float]:
        """Each context's variance is its pair's, or its own if a rare outcome makes that the larger."""
        (contexts, pairs, n_steps), errors = self._contexts, self._centred(errors)
        sums, own = (_sums_by(contexts, x, len(pairs)) for x in (errors, errors**2))
        usual = n_steps * np.bincount(pairs, own)[pairs] / self._n_by_pair[pairs]
        if self.is_grouped:
            cells, firsts = Numbering()(self._groups * len(pairs) + contexts)
            own = np.bincount(contexts[firsts], np.bincount(cells, errors) ** 2)
        varies = usual > 1e-18 * usual.max()
        chi_squared = (sums[varies] ** 2 / np.maximum(own, usual)[varies]).sum()
        return float(chi_squared), float(varies.sum() - np.count_nonzero(np.bincount(pairs, varies)))

    @cached_property
    def _centred_ages(self) -> Array:
        return self._centred(self.steps.times.astype(np.float64))

    def evidence(self, solution: TabularSolution | None) -> Evidence:
        model, sums = self.model, Evidence.none().sums
        sums[:LAST_STEP] = self._persistence
        if solution is not None:
            by_pair = solution.share / model.pair_count * model.visits[model.pair_state]
            ratios, errors = by_pair.take(self.pairs), self._errors(solution.outcomes(solution.next_values), True)
            sums[LAST_STEP] = self._by_context(errors)
            errors *= ratios
            errors *= self.episodes > 0
            sums[AGE] = self._sums(errors * self._centred_ages)
        return Evidence(sums, float(self._n_by_pair @ (model.pair_count >= _ENOUGH_TRIES)))


@compiled
def _sums_by(groups: Array, values: Array, n_groups: int) -> Array:
    """``np.bincount``, without its search for the largest group."""
    sums = np.zeros(n_groups)
    for i in range(len(groups)):
        sums[np.uint32(groups[i])] += values[i]
    return sums
