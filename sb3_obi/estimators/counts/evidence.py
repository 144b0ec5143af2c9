"""Tests of what the counts assume: that the outcome of a state and action owes nothing to the past, or to the date."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.core.episodes import episode_numbers, previous_rows, sums_before
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import GROUPED, Steps
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.tabular import TabularSolution
from sb3_obi.inference.testing import SIGNIFICANT, change_point

SURPRISE, REWARD, LAST_STEP, AGE, ACTIONS, PROPENSITY = range(6)
N_SUMS = 6
_ENOUGH_TRIES = 5
_FAR_BETTER = 3


@dataclass(frozen=True)
class Evidence:
    """Sums that add up over streams.

    :param sums: (N_SUMS, 2). Four rows hold the sum of each step's error times something from its past, and of the
        squares; the first over the root of the second is standard normal if the observations are Markov. SURPRISE and
        REWARD set an error of that kind against the episode's earlier ones. AGE sets the target's TD error against t,
        and ACTIONS against ``Σ_{k<t} (ρ_k − 1)``, which gives the counts' bias to first order.
        LAST_STEP holds χ² and its degrees of freedom, for TD errors that depend on the pair before.
        PROPENSITY holds ``Σ ρ u²`` and ``Σ ρ``, with u the step's ``1/μ`` over its pair's mean of that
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
        z = self.sums[:PROPENSITY, 0] / np.sqrt(self.sums[:PROPENSITY, 1] + 1e-300)
        chi_squared, freedom = self.sums[LAST_STEP]
        z[LAST_STEP] = -special.ndtri(max(special.chdtrc(freedom, chi_squared), 1e-300)) if freedom else 0
        # Centring within a pair makes errors look slightly anticorrelated, so only persistence counts.
        return np.append(z[:AGE], np.abs(z[AGE:]))

    @property
    def hides_state(self) -> bool:
        return bool(self.z.max() > SIGNIFICANT)

    @property
    def propensity_cost(self) -> float:
        """The factor in variance that heeding probabilities which vary within a pair would cost the counts.

        Such a behaviour may have seen more than the observation, which biases the counts by more than a test can find.
        """
        squares, total = self.sums[PROPENSITY]
        return float(squares / total) if total else 1.0


class StoredSteps:
    """The window's steps as triples of the fitted model. It serves every target."""

    def __init__(self, steps: Steps, model: FittedModel, target: Target) -> None:
        # Under one flag, whether a step at the time limit also ended is unknown.
        unknown = steps.terminated & steps.next_unknown
        self.steps = steps[~unknown] if unknown.any() else steps
        self.model = model
        rows = model.counts.rows(self.steps, target.observation_space, target.action_space)
        self.triples = (np.cumsum(model.is_move) - 1)[rows]
        self.pairs = model.pair[self.triples]
        self.episodes = episode_numbers(self.steps.envs, self.steps.times) + 1
        self.surprises = model.completed(-np.log(model.chance * np.maximum(model.weight, model.blind)))

    def _errors(self, of_triples: Array, with_rewards: bool) -> Array:
        """Each step's, from the mean of its pair."""
        model = self.model
        errors = (of_triples - model.by_pair(of_triples)[model.pair])[self.triples]
        if with_rewards and len(model.counts.reward_signs):
            errors += self.steps.rewards - model.reward[self.triples]
        # Rounding is no evidence.
        return np.where(np.abs(errors) > 1e-9 * np.abs(of_triples).max(), errors, 0)

    def _pair_means(self, of_steps: Array) -> Array:
        return np.asarray((np.bincount(self.pairs, of_steps) / np.maximum(self._n_by_pair, 1))[self.pairs])

    @cached_property
    def _n_by_pair(self) -> Array:
        return np.bincount(self.pairs)

    def _sums(self, products: Array) -> tuple[float, float]:
        if self.steps.blocks.max() >= GROUPED:
            products = np.bincount(np.unique(self.steps.blocks, return_inverse=True)[1], products)
        return float(products.sum()), float(products @ products)

    @cached_property
    def _persistence(self) -> list[tuple[float, float]]:
        """Whether an episode's earlier errors predict its next."""
        scale = 1 / np.sqrt(sums_before(np.ones(len(self.steps)), self._runs) + 1)
        kinds = self._errors(self.surprises, False), self._errors(self.model.reward, True)
        return [self._sums(errors * sums_before(errors, self._runs) * scale) for errors in kinds]

    @cached_property
    def _runs(self) -> Array:
        """Episodes, or stretches of long ones, numbered as they begin."""
        blocks = self.steps.blocks
        return self.episodes if blocks.max() >= GROUPED else np.asarray(blocks - blocks.min())

    @cached_property
    def _contexts(self) -> Array:
        """Steps have the same number if they have the same pair, and so had the steps before them."""
        before = previous_rows(self.steps.envs, self.steps.times)
        earlier = np.where(before >= 0, self.pairs[before] + 1, 0)
        return np.unique(earlier * len(self.model.pair_count) + self.pairs, return_inverse=True)[1]

    def _by_context(self, errors: Array) -> tuple[float, float]:
        """Each context's variance is its pair's, or its own if a rare outcome makes that the larger."""
        errors = errors - self._pair_means(errors)
        sums, own, usual = (np.bincount(self._contexts, x) for x in (errors, errors**2, self._pair_means(errors**2)))
        if self.steps.blocks.max() >= GROUPED:
            groups = np.unique(self.steps.blocks, return_inverse=True)[1]
            cells, of_steps = np.unique(groups * len(sums) + self._contexts, return_inverse=True)
            own = np.bincount(cells % len(sums), np.bincount(of_steps, errors) ** 2)
        varies = usual > 1e-18 * usual.max()
        chi_squared = (sums[varies] ** 2 / np.maximum(own, usual)[varies]).sum()
        n_pairs = np.count_nonzero(np.bincount(self.pairs, varies[self._contexts]))
        return float(chi_squared), float(varies.sum() - n_pairs)

    def evidence(self, solution: TabularSolution | None, trained: bool) -> Evidence:
        """:param trained: The target's ratios then go with the errors by luck, so they test nothing"""
        model, steps, sums = self.model, self.steps, Evidence.none().sums
        sums[:LAST_STEP] = self._persistence
        if solution is not None:
            ratios = (solution.share / model.pair_count * model.visits[model.pair_state])[self.pairs]
            errors = self._errors(solution.outcomes(solution.next_values), True)
            sums[LAST_STEP] = self._by_context(errors)
            errors *= ratios * (self.episodes > 0)
            sums[AGE] = self._sums(errors * (steps.times - self._pair_means(steps.times)))
        if solution is not None and not trained:
            earlier = sums_before(ratios - 1, self.episodes)
            sums[ACTIONS] = self._sums(errors * (earlier - self._pair_means(earlier)))
            inverses = np.exp(-np.nan_to_num(steps.log_probs))
            counted = ratios * ~np.isnan(steps.log_probs)
            sums[PROPENSITY] = counted @ (inverses / self._pair_means(inverses)) ** 2, counted.sum()
        return Evidence(sums, float(np.count_nonzero((model.pair_count >= _ENOUGH_TRIES)[self.pairs])))

    def n_since_change(self, solution: TabularSolution | None) -> int | None:
        """How many of the latest steps have clearly other outcomes, rewards or starts than the rest, if any do."""
        model, found = self.model, []
        _, begins, runs = np.unique(self._runs, return_index=True, return_inverse=True)
        kinds = [(self.surprises, False)]
        if solution is not None:
            kinds.append((solution.outcomes(solution.next_values), True))
        for of_triples, with_rewards in kinds:
            variances = (of_triples - model.by_pair(of_triples)[model.pair]) ** 2 + with_rewards * model.reward_variance
            by_step = self._errors(of_triples, with_rewards), model.by_pair(variances)[self.pairs]
            place = change_point(*(np.bincount(runs, each) for each in by_step))
            found.append(None if place is None else int(begins[place]))
        first = np.flatnonzero(self.steps.times == 0)
        if solution is not None and len(first):
            values = solution.values[0]
            chances = model.start_count / model.start_count.sum()
            errors = values - chances @ values[model.start_state]
            variance = chances @ errors[model.start_state] ** 2 + (1e-9 * np.abs(values).max()) ** 2
            place = change_point(errors[model.source[self.triples[first]]], np.full(len(first), variance))
            found.append(None if place is None else int(first[place]))
        places = [place for place in found if place is not None]
        return len(self.steps) - max(places) if places else None
