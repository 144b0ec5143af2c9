"""The estimator for finite spaces: TD's matrix gain on counts, with ratios against observed frequencies."""

import math
from functools import cached_property

import numpy as np

from sb3_obi import spaces
from sb3_obi.arrays import Array
from sb3_obi.evaluation.episodes import Episodes
from sb3_obi.evaluation.fitted_model import Chain, FittedModel
from sb3_obi.evaluation.guards import (
    NO_START,
    NO_VARIATION,
    Fit,
    Guard,
    Include,
    Pad,
    RareOutcomes,
    Start,
    Unbounded,
)
from sb3_obi.evaluation.target import Target
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.policies.base import Context

_MOSTLY_UNSEEN = 0.9


def pair_probabilities(model: FittedModel, target: Target) -> Array:
    """π(a|s) for each tried pair."""
    states, masks = model.states[model.pair_state], model.counts.masks
    context = Context()
    if masks:
        allow_all = np.ones_like(next(iter(masks.values())))
        context = Context(action_masks=np.array([masks.get(state, allow_all) for state in states.tolist()]))
    observations = spaces.from_indices(target.observation_space, states)
    return np.exp(
        target.log_probs(observations, spaces.from_indices(target.action_space, model.pair_action), context)
    )


class TabularSolution:
    """A target's values, with its probabilities rescaled over the actions tried in each state."""

    def __init__(self, model: FittedModel, probabilities: Array, target: Target, episodes: Episodes) -> None:
        self.model, self.probabilities, self.target = model, probabilities, target
        self.n_blocks = episodes.n_blocks
        gamma = target.settings.gamma
        horizon = target.settings.horizon if gamma == 1 else None
        self.discount = gamma * model.continues

        tried = model.by_state(probabilities)
        self.share = probabilities / np.where(tried > 0, tried, 1)[model.pair_state]
        self.chain = Chain(model, self.share, gamma, horizon)
        all_tried = ((tried == 0) | (tried > 1 - 1e-9)).all()
        self.literal_chain = self.chain if all_tried else Chain(model, probabilities, gamma, horizon)

        # Where the data end, guess the average value of the states that they do cover.
        covered = model.visits @ (1 - self.chain.leaked[0])
        self.guess = float(model.visits @ self.chain.known[0] / covered) if covered > 1e-6 else 0.0
        self.values = self.chain.known + self.guess * self.chain.leaked
        outcomes = self.outcomes(self.values[min(1, len(self.values) - 1)])
        self.lowest = min(
            float(outcomes.min()),
            float(self.values[0].min(initial=np.inf, where=tried > 0)),
            episodes.lowest_return,
        )
        self.highest = max(
            float(outcomes.max()),
            float(self.values[0].max(initial=-np.inf, where=tried > 0)),
            episodes.highest_return,
        )

    def outcomes(self, next_values: Array) -> Array:
        """``r + γV(s′)`` for each triple."""
        return np.asarray(self.model.reward + self.discount * next_values[self.model.successor])

    @cached_property
    def _scale(self) -> Array:
        """A step's weight in its state's equation. A pair's own mean hides one of its n deviations."""
        n = self.model.pair_count
        return np.asarray((self.share / np.sqrt(n * np.maximum(n - 1, 1)))[self.model.pair])

    def fit(self, start: Start | None) -> Fit:
        model, n_bootstrap = self.model, self.target.weights.n_bootstrap
        n_starts = model.start_count.sum()
        if start is None and not n_starts:
            return Fit.unbounded(NO_START, n_bootstrap, self.guess)
        c, never_met = self._start_vector(start)
        value = float(c @ self.values[0] + never_met * self.guess)

        visits, total_outcome = np.zeros(len(c)), np.zeros(len(model.pair))
        for present, later in self.chain.visits(c, self.values):
            visits += present
            total_outcome += present[model.source] * self.outcomes(later)
        total_q = model.by_pair(total_outcome)
        start_errors = (self.values[0, model.start_state] - value) * (start is None) / max(n_starts, 1)
        residuals = self._scale * (total_outcome - total_q[model.pair])
        deviations = model.signed_sums(
            0 * model.pair, residuals, self._scale * visits[model.source], start_errors
        )[0]

        exposure = np.maximum(visits[model.pair_state], 0) * self.share
        q = total_q / np.where(exposure > 0, visits[model.pair_state], 1)
        counts = model.pair_count
        rare: list[Guard] = [RareOutcomes(value, counts, exposure, q - self.lowest, self.highest - q)]
        if start is None:
            values = self.values[0, model.visits > 0]
            rare.append(
                RareOutcomes(value, n_starts[None], np.ones(1), value - values.min(), values.max() - value)
            )
        unseen = float(c @ self.literal_chain.leaked[0] + never_met)
        diagnostics = {
            "effective_sample_size": float(exposure.sum() ** 2 / max((exposure**2 / counts).sum(), 1e-300)),
            "unseen_mass": unseen,
            "mspbe": self._mspbe(self.values[0], self.values[min(1, len(self.values) - 1)]),
        }
        guards = (*self._unseen_guards(c, never_met, unseen), *rare)
        return Fit(value, deviations, self.n_blocks, guards, diagnostics)

    def _start_vector(self, start: Start | None) -> tuple[Array, float]:
        """The chance of starting in each state met, and of starting in any other."""
        model = self.model
        if start is None:
            return np.bincount(
                model.start_state, model.start_count / model.start_count.sum(), len(model.states)
            ), 0.0
        states = spaces.to_indices(self.target.observation_space, start.observations)
        met = np.isin(states, model.states)
        c = np.bincount(
            np.searchsorted(model.states, states[met]), start.probabilities[met], len(model.states)
        )
        return c.astype(np.float64), float(start.probabilities[~met].sum())

    def _unseen_guards(self, c: Array, never_met: float, unseen: float) -> list[Guard]:
        low, high = self.lowest, self.highest
        stranded = float(c @ self.chain.leaked[0] + never_met)
        if stranded > _MOSTLY_UNSEEN:
            return [Unbounded("The target soon reaches states where the data hold none of its actions.")]
        if high - low <= 1e-9 * max(abs(low), abs(high)) or not self.model.reward.any():
            return [Unbounded(NO_VARIATION)]
        known = float(c @ self.literal_chain.known[0])
        return [
            Pad(
                stranded * (self.guess - low),
                stranded * (high - self.guess),
                f"Widened for the {stranded:.2%} chance of reaching a state where the data hold none of the "
                "target's actions.",
            ),
            Include(
                Interval(known + unseen * low, known + unseen * high),
                f"Widened for the {unseen:.2%} chance of taking an action that the data never tried there.",
            ),
        ]

    def ensemble(self) -> Ensemble:
        """The value of every state at the start of an episode. States never met get the guess."""
        model, chain = self.model, self.chain

        def noise(next_values: Array) -> Array:
            outcomes = self.outcomes(next_values)
            residuals = self._scale * (outcomes - model.by_pair(outcomes)[model.pair])
            sums = model.signed_sums(model.source, residuals, self._scale, np.zeros(len(model.start_state)))
            return np.pad(sums, ((0, len(model.states) - len(sums)), (0, 0)))

        met = np.zeros((len(model.states), self.target.weights.n_bootstrap))
        if chain.horizon is None:
            met = chain.system.solve(noise(self.values[0]))
        for later in self.values[:0:-1]:
            met = noise(later) + met - chain.matrix @ met
        theta = np.full(model.counts.n_states, self.guess)
        deviations = np.zeros((len(theta), met.shape[1]))
        theta[model.states], deviations[model.states] = (
            np.where(model.visits > 0, self.values[0], self.guess),
            met,
        )
        return Ensemble.of(theta, deviations)

    def mspbe(self, theta: Array) -> float:
        if len(theta) != self.model.counts.n_states:
            return math.nan
        return self._mspbe(theta[self.model.states], theta[self.model.states])

    def _mspbe(self, values: Array, next_values: Array) -> float:
        model = self.model
        errors = model.by_state(
            self.share * (model.by_pair(self.outcomes(next_values)) - values[model.pair_state])
        )
        return float(np.average(errors**2, weights=model.visits))
