"""Tests of whether the outcome of a state and action owes anything to the past.

Passing them never narrows an interval. They catch hidden state where no width can allow for it: in a log without the
chances of its actions, for the optimal value, for a chosen start, and where the user has stated that there is none.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.episodes import episode_numbers, previous_rows, sums_before
from sb3_obi.core.stream.transitions import GROUPED, Steps
from sb3_obi.core.target import Target
from sb3_obi.estimators.counts.fitted_model import ROUNDING, FittedModel
from sb3_obi.estimators.counts.table import triple_keys
from sb3_obi.estimators.counts.tabular import TabularSolution
from sb3_obi.inference.testing import SIGNIFICANT

SURPRISE, REWARD, LAST_STEP, AGE = range(4)
N_SUMS = 4
_ENOUGH_TRIES = 5
"""A pair with fewer samples fits its own errors so closely that they can hardly show hidden state."""
_FAR_BETTER = 3
"""Merged streams count as untested if one stream with all their steps would have tested this many times as many."""


@dataclass(frozen=True)
class Evidence:
    """The sums behind four tests for hidden state. Those of separate streams can be added.

    - SURPRISE: whether an episode's earlier unlikely successors predict the next.
    - REWARD: whether its earlier errors in the reward predict the next.
    - LAST_STEP: whether the target's TD error depends on the state and action before.
    - AGE: whether that TD error depends on the age of the episode.

    :param sums: A row for each test. That of LAST_STEP holds χ² and its degrees of freedom. The others hold the sum of
        each step's error times its predictor, and the sum of the squares. If the observations are Markov, the first
        over the root of the second is standard normal
    :param n_tested: The number of steps whose pair was tried often enough, in their own stream, for an error to show
    """

    sums: Array
    n_tested: float

    @classmethod
    def none(cls) -> "Evidence":
        return cls(np.zeros((N_SUMS, 2)), 0.0)

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.sums + other.sums, self.n_tested + other.n_tested)

    def is_scant(self, model: FittedModel, n_stored: int) -> bool:
        """Return whether one stream with all of the model's steps, and room for ``n_stored``, would test far more."""
        return bool(
            _FAR_BETTER * self.n_tested < min(model.pair_count[model.pair_count >= _ENOUGH_TRIES].sum(), n_stored)
        )

    @property
    def z(self) -> Array:
        """How well the past predicts a step's error, by each test, in standard errors. Over 4 means hidden state."""
        z = self.sums[:, 0] / np.sqrt(self.sums[:, 1] + 1e-300)
        chi_squared, freedom = self.sums[LAST_STEP]
        z[LAST_STEP] = -special.ndtri(max(special.chdtrc(freedom, chi_squared), 1e-300)) if freedom else 0
        # Centring within a pair makes errors look slightly anticorrelated, so only persistence counts.
        return np.append(z[:AGE], np.abs(z[AGE:]))

    @property
    def hides_state(self) -> bool:
        return bool(self.z.max() > SIGNIFICANT)


class StoredSteps:
    """The stored steps, as triples of the fitted model. What does not depend on the target is worked out once."""

    def __init__(self, steps: Steps, model: FittedModel, target: Target) -> None:
        # In a log with one flag for both kinds of end, it is unknown whether a step at the time limit really ended.
        unknown = steps.terminated & steps.next_unknown
        self.steps = steps[~unknown] if unknown.any() else steps
        self.model = model
        self.triples = model.triples_of(triple_keys(self.steps, target.observation_space, target.action_space)[0])
        self.pairs = model.pair[self.triples]
        self.pair_counts = np.bincount(self.pairs, minlength=len(model.pair_count))
        self.episodes = episode_numbers(self.steps.envs, self.steps.times) + 1
        self.blocks = pd.factorize(self.steps.blocks)[0]
        self.is_grouped = self.steps.blocks.max() >= GROUPED

    @property
    def begins_block(self) -> Array:
        """Whether each step begins an episode, or a part of a long one that has its own bootstrap weight."""
        return np.asarray(self.steps.blocks > np.maximum.accumulate(np.append(-1, self.steps.blocks[:-1])))

    def evidence(self, solution: TabularSolution | None) -> Evidence:
        """Return the sums of all four tests; or without a target's solution, of the two that need none."""
        model, sums = self.model, Evidence.none().sums
        sums[:LAST_STEP] = self._persistence
        if solution is not None:
            errors = self._errors(solution.outcomes, with_rewards=True)
            ratios = (solution.share / model.frequency)[self.pairs]
            sums[LAST_STEP] = self._by_context(errors)
            sums[AGE] = self._sums(errors * ratios * (self.episodes > 0) * self._centred(self.steps.times))
        return Evidence(sums, float(self.pair_counts @ (model.pair_count >= _ENOUGH_TRIES)))

    def _errors(self, of_triples: Array, with_rewards: bool) -> Array:
        """Return each step's number less the mean of its pair, and if asked, plus the noise in its own reward."""
        errors = self.model.centred(of_triples)[self.triples]
        if with_rewards and self.model.counts.rewards_vary:
            errors += self.steps.rewards - self.model.reward[self.triples]
        return np.asarray(errors * (np.abs(errors) > ROUNDING * np.abs(of_triples).max()))

    def _centred(self, of_steps: Array) -> Array:
        """Return each step's number less the mean over the stored steps of its pair."""
        means = np.bincount(self.pairs, of_steps, len(self.pair_counts)) / np.maximum(self.pair_counts, 1)
        return np.asarray(of_steps - means[self.pairs])

    def _sums(self, products: Array) -> tuple[float, float]:
        """Return the sum of the products and of their squares. The steps of one of the user's groups count as one."""
        if self.is_grouped:
            products = np.bincount(self.blocks, products)
        return float(products.sum()), float(products @ products)

    @cached_property
    def _persistence(self) -> list[tuple[float, float]]:
        """The sums of the tests SURPRISE and REWARD."""
        model = self.model
        runs = self.episodes if self.is_grouped else self.blocks
        scale = 1 / np.sqrt(sums_before(np.ones(len(runs)), runs) + 1)
        surprises = model.completed(-np.log(model.chance * np.maximum(model.weight, model.blind)))
        kinds = self._errors(surprises, with_rewards=False), self._errors(model.reward, with_rewards=True)
        return [self._sums(errors * sums_before(errors, runs) * scale) for errors in kinds]

    @cached_property
    def _contexts(self) -> tuple[Array, Array]:
        """The number of each step's *context*, which is its pair and the pair before; and the pair of each context."""
        earlier = np.append(self.pairs + 1, 0)[previous_rows(self.steps.envs, self.steps.times)]
        contexts, keys = pd.factorize(earlier * len(self.pair_counts) + self.pairs)
        return contexts, keys % len(self.pair_counts)

    def _by_context(self, errors: Array) -> tuple[float, float]:
        """Return χ² and its degrees of freedom, for a difference between the mean errors of a pair's contexts.

        A context's variance is taken to be its pair's, or its own if a rare outcome makes that the larger.
        """
        contexts, pairs = self._contexts
        errors = self._centred(errors)
        sums, own = np.bincount(contexts, errors), np.bincount(contexts, errors**2)
        usual = np.bincount(contexts) * np.bincount(pairs, own)[pairs] / self.pair_counts[pairs]
        if self.is_grouped:
            cells, keys = pd.factorize(self.blocks * len(pairs) + contexts)
            own = np.bincount(keys % len(pairs), np.bincount(cells, errors) ** 2)
        varies = usual > ROUNDING**2 * usual.max()
        chi_squared = (sums[varies] ** 2 / np.maximum(own, usual)[varies]).sum()
        return float(chi_squared), float(varies.sum() - np.count_nonzero(np.bincount(pairs, varies)))
