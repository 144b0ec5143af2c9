"""The value of a policy from a life table of weighted episodes, with its guards."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.guards import (
    MOST_UNENDED,
    MOSTLY_UNSEEN,
    NO_VARIATION,
    OWN_EPISODES,
    UNENDED,
    Binomial,
    Fit,
    Guard,
    Pad,
    RareOutcome,
    Unbounded,
)
from sb3_obi.core.returns import RATE
from sb3_obi.core.settings import Settings
from sb3_obi.estimators.scores import life_table as lt
from sb3_obi.estimators.scores.by_age import ValuesByAge, backward_sums
from sb3_obi.estimators.scores.distance import SAME_POLICY
from sb3_obi.inference.testing import SIGNIFICANT
from sb3_obi.lsa.ensemble import Ensemble

SCORES = "scores"
TOO_FEW = (
    "Too few episodes have been seen from start to end. Give it more steps; in training, eval_env='auto' adds some."
)
TOO_FAR = f"The data come from policies too far from this one to speak for it. {OWN_EPISODES}"
_AMPLE_EPISODES = 100
"""With this many effective episodes, half of a shortfall that is within its own noise is put down to noise."""
_VANISHING = 1e-300


class ScoreSolution:
    """Under the products of ratios ``w``, with ``C`` the life table's value of the control variate:

        value = U_0 − β C_0,    β = cov(U_0, C_0) / var(C_0) over the replicates, kept within [0, 1]

    ``C_0`` has mean zero whatever the baseline is, so a poor one costs width and nothing else.

    :param table: With at least one step of age 0
    """

    def __init__(self, table: lt.LifeTable, settings: Settings, with_control: bool = True) -> None:
        self.table, self.settings = table, settings
        n_ages = _n_ages_seen(table.sums)
        self.sums = sums = table.sums[:n_ages]
        self.decay = float(settings.gamma) ** np.arange(n_ages + 1)
        unweighted = sums[:, [lt.N_STEPS, lt.REWARDS, lt.N_STEPS, lt.N_ENDED]] * [1, 1, 0, 1]
        self.behavior = ValuesByAge(unweighted, settings)
        # Where no weight is left, the behaviour's steps give the guess, and the shortfall allows for it.
        weighted = np.where(sums[:, [lt.WEIGHT]] < _VANISHING, _VANISHING * unweighted, sums[:, : lt.N_SIGNED])
        self.target = target = ValuesByAge(weighted, settings)

        signed, controls = table.signed[:n_ages], target.controls()
        noise = target.noise(signed, target.values, lt.REWARD)
        control_noise = target.noise(signed, controls, lt.CONTROL)
        errors, control_errors = target.occupancy @ noise, target.occupancy @ control_noise
        beta = np.clip(errors @ control_errors / (control_errors @ control_errors + _VANISHING), 0, with_control)
        self.values = target.values - beta * controls
        self.value = float(self.values[0])
        # The mean absorbs one episode's worth of the spread.
        self.noise = (
            (noise - beta * control_noise) * table.weights.scale * math.sqrt(1 + 1 / max(self.n_effective - 1, 1))
        )

    @cached_property
    def _returns_vary(self) -> bool:
        """By their extremes, which rounding spoils less than it does their squares."""
        return sum(self._distances_to_those_seen) > 1e-12 * abs(self.value) * len(self.sums)

    @cached_property
    def reward_variances(self) -> Array:
        """At each age, under the behaviour."""
        squares = self.behavior.means[:, lt.REWARD] ** 2
        variances = self.sums[:, lt.SQUARED_REWARDS] / self.sums[:, lt.N_STEPS] - squares
        return np.asarray(np.maximum(variances, 0) * self._returns_vary)

    @cached_property
    def variances(self) -> Array:
        """Likewise, of ``r + γ (1 − d) U_{t+1}``."""
        reward, ending = self.behavior.means[:, [lt.REWARD, lt.ENDED]].T
        later = self.behavior.gamma * self.behavior.values[1:]
        covariance = self.sums[:, lt.LAST_REWARDS] / self.sums[:, lt.N_STEPS] - reward * ending
        return np.asarray(
            np.maximum(self.reward_variances + later**2 * ending * (1 - ending) - 2 * later * covariance, 0)
        )

    @cached_property
    def _stakes(self) -> Array:
        """How much each age matters to the spread of returns. If nothing has varied, all matter alike."""
        return self.variances / self.variances.max() if self.variances.any() else np.ones(len(self.sums))

    @cached_property
    def _shares(self) -> Array:
        alive = self.target.alive[:-1]
        return np.asarray(self.decay[:-1] ** 2 * alive * self._stakes + _VANISHING * alive)

    @cached_property
    def n_effective(self) -> float:
        """The number of whole, unweighted episodes that would do as well:

            n = Σ_t share_t / Σ_t (share_t · alive_t / n_t),    share_t = γ^2t · alive_t · variance_t

        At each age the weights that were drawn give ``n_t = (Σ w)² / Σ w²`` (Kish, 1965), which is too many until the
        largest have come up. The policies themselves give ``steps_t / Π_{k≤t} (1 + χ²_k)``, which is too few where the
        largest hardly matter. If that is the smaller, n_t is the geometric mean of the two.
        """
        n_steps, alive = self.sums[:, lt.N_STEPS], self.target.alive[:-1]
        drawn = np.maximum(self.sums[:, lt.WEIGHT] ** 2 / (self.sums[:, lt.SQUARED_WEIGHT] + _VANISHING), 1)
        expected = n_steps * np.exp(-np.cumsum(np.log1p(self.sums[:, lt.CHI_SQUARED] / n_steps)))
        by_age = np.sqrt(drawn * np.clip(expected, 1, drawn))
        shares = self._shares
        # Rounding must not take two episodes for fewer.
        return float(np.round(shares.sum() / (shares * alive / by_age).sum(), 6))

    @cached_property
    def shortfall(self) -> float:
        """The product of ratios has mean 1. Whatever its sample mean loses is target behaviour that the data lack:

        m = Σ_t (weight lost at age t) · min(1, γ^t sd(return from t) / sd(return))
        """
        kept = self.sums[:, lt.WEIGHT] / (self.sums[:, lt.EARLIER_WEIGHT] + _VANISHING)
        present = self.target.alive[:-1] * np.cumprod(np.append(1, kept[:-1]))
        to_come = backward_sums(self._stakes, self.behavior.gamma * self.behavior.discounts, 0.0)
        at_stake = np.minimum(self.decay * np.sqrt(to_come / (to_come[0] + _VANISHING)), 1)
        return float(np.clip(at_stake[:-1] @ (present * (1 - kept)), 0, 1))

    @property
    def shift(self) -> float:
        """From the behaviour's own value."""
        return self.value - float(self.behavior.values[0])

    @cached_property
    def _distances_to_extremes(self) -> tuple[float, float]:
        """A stated range caps them, and stands in for them until returns vary."""
        loss, gain = self._distances_to_those_seen
        if self.settings.finite_range and not self._returns_vary:
            loss = gain = math.inf
        low, high = self.settings.return_range or (-math.inf, math.inf)
        return min(loss, self.value - low), min(gain, high - self.value)

    @cached_property
    def _distances_to_those_seen(self) -> tuple[float, float]:
        """The returns seen are the behaviour's, so the target's may lie further out by the shift."""
        extremes = self.table.extremes[: len(self.sums)]
        completed = extremes[:, 0] + (self.decay * self.target.values)[1:, None]
        returns = np.concatenate([completed, extremes[:, 1]])
        loss = self.value - returns[:, 0].min(initial=self.value) + max(-self.shift, 0)
        gain = returns[:, 1].max(initial=self.value) - self.value + max(self.shift, 0)
        return float(loss), float(gain)

    def _is_binomial(self, mismatch: float) -> bool:
        """Whether the target played these episodes, and each gave 0 or 1."""
        rewards, squares = self.sums[:, [lt.REWARDS, lt.SQUARED_REWARDS]].T
        extremes = self.table.extremes[np.isfinite(self.table.extremes)]
        is_binary = np.array_equal(rewards, squares) and np.isin(extremes, (0, 1)).all() and 0 <= self.value <= 1 + 1e-9
        on_policy = mismatch < SAME_POLICY and self.settings.gamma == 1
        return bool(on_policy and is_binary and (rewards.any() or self.settings.is_rate))

    def _refusal(self, mismatch: float) -> str | None:
        n_starts = self.sums[0, lt.N_STEPS]
        unfinished = self.target.occupancy[-1] > 0.5 and self.target.n_left and not self.sums[:, lt.N_TRUNCATED].any()
        if n_starts < 2 or unfinished:
            return TOO_FEW
        if self.settings.is_open_ended and self.target.alive[-1] * self.target.tail.outlasting > MOST_UNENDED:
            return UNENDED
        if not (self.sums[:, lt.SQUARED_REWARDS].any() or self.settings.finite_range or self._is_binomial(mismatch)):
            return NO_VARIATION
        if self.shortfall > MOSTLY_UNSEEN:
            return f"The target takes actions that the data never do. {TOO_FAR}"
        # Importance sampling needs e^KL episodes (Chatterjee and Diaconis, 2018), and KL is at least mismatch / 4.
        return TOO_FAR if self.n_effective < 2 or mismatch / 4 > math.log(n_starts) else None

    def _rare_outcomes(self) -> list[Guard]:
        rare: list[Guard] = [RareOutcome(self.value, self.n_effective, *self._distances_to_extremes), self._heavy()]
        if (self.reward_variances <= 1e-13 * self.behavior.means[:, lt.REWARD] ** 2).all():
            # Only its end can set an episode apart, and those that have shown none might meet one at any step.
            n_chances = self.n_effective * len(self.sums) / self.target.occupancy[:-1].sum()
            unended = float(self.target.alive[-1 if self.target.n_left else -2]) if self._returns_vary else 1.0
            rare.append(RareOutcome(self.value, n_chances, self.value, -self.value, unended))
        return rare

    def _heavy(self) -> Guard:
        """The heaviest episode is a count of one, so two more like it may be missing, and may end at either extreme.

        That is half of the rule of three, over as many chances as its share of the weight stands for.
        """
        by_age = self.table.heaviest[: len(self.sums)] / (self.sums[:, lt.WEIGHT] + _VANISHING)
        share = (self._shares * self.target.alive[:-1]) @ by_age / self._shares.sum()
        note = "Widened because the estimate leans on a few episodes that the behaviour seldom plays."
        return RareOutcome(self.value, 1 / (share + _VANISHING), *self._distances_to_extremes, 0.5, note)

    def _missing_weight(self) -> Guard:
        """``pad = (m − waived) · distance to the extreme return``

        The bootstrap sees the weights' own noise, ``s = √(1/n − 1/N)``. So up to 2s of the shortfall m is waived, as
        far as there are enough episodes to trust it, and less once noise cannot explain m:

            waived = min(m · n / (n + _AMPLE_EPISODES), 2s, max(4s − m, 0))
        """
        n, shortfall = self.n_effective, self.shortfall
        noise = math.sqrt(max(1 / n - 1 / self.sums[0, lt.N_STEPS], 0))
        missing = shortfall - min(
            shortfall * n / (n + _AMPLE_EPISODES), 2 * noise, max(SIGNIFICANT * noise - shortfall, 0)
        )
        loss, gain = self._distances_to_extremes
        note = f"Widened because {shortfall:.1%} of the target's episodes are of kinds that the data lack."
        return Pad(missing * loss, missing * gain, note, for_unseen=True)

    def left_out(self, n_episodes: int) -> Guard:
        """Allow for so many more episodes that have no ratios, in which the target might have got any return seen."""
        share = n_episodes / (n_episodes + self.sums[0, lt.N_STEPS])
        loss, gain = self._distances_to_extremes
        note = (
            f"Widened because {share:.1%} of the episodes lack the chances of their actions (action_prob). "
            "If those episodes are like the rest, pass stationary=True."
        )
        return Pad(share * loss, share * gain, note, for_unseen=True)

    def _tail(self) -> Guard:
        target = self.target
        below = above = target.tail_doubt
        if not self._returns_vary:
            # Nothing tells such a task from one that ends just after the longest episode.
            beyond = float(target.occupancy[-1] * target.tail.value)
            below, above = max(below, beyond), max(above, -beyond)
        advice = (
            "gamma=1 gives the return within the time limit" if self.settings.gamma < 1 else "longer ones would help"
        )
        return Pad(
            below,
            above,
            f"Widened because {target.tail_share:.1%} of the discounted steps lie past the longest episodes; {advice}.",
        )

    def _guards(self, mismatch: float) -> tuple[Guard, ...]:
        if refusal := self._refusal(mismatch):
            return (Unbounded(refusal),)
        below, above = (self.table.known_bias / self.sums[0, lt.WEIGHT]).tolist()
        inherited = Pad(below, above, "Widened for the bias of an older release's sums; evaluate the data again.")
        if self._is_binomial(mismatch):
            return Binomial(self.value, self.n_effective), self._tail(), inherited, RATE
        return *self._rare_outcomes(), self._missing_weight(), self._tail(), inherited

    def _diagnostics(self) -> dict[str, float]:
        target = self.target
        weights = self.decay[:-1] * self.sums[:, lt.WEIGHT]
        errors = target.means[:, lt.REWARD] + target.discounts * target.values[1:] - target.values[:-1]
        frequencies = weights / (weights.sum() + _VANISHING)
        squared_weight = self.decay[:-1] ** 2 @ self.sums[:, lt.SQUARED_WEIGHT]
        return {
            "effective_sample_size": float(weights.sum() ** 2 / (squared_weight + _VANISHING)),
            "effective_episodes": self.n_effective,
            "unseen_mass": self.shortfall,
            "extrapolated_share": target.tail_share,
            "mspbe": float(frequencies @ errors**2),
            "neu": float(frequencies**2 @ errors**2),
        }

    def fit(self, divergence: float) -> Fit:
        """:param divergence: The mean of the steps' ``divergences``"""
        mismatch = divergence * float(self.behavior.occupancy[:-1].sum())
        deviations, diagnostics = self.target.occupancy @ self.noise, self._diagnostics() | {"mismatch": mismatch}
        return Fit(self.value, deviations, self.n_effective, self._guards(mismatch), diagnostics, estimator=SCORES)

    def ensemble(self) -> Ensemble:
        """θ is the value of an episode at each age."""
        return Ensemble.of(self.values, backward_sums(self.noise[:-1], self.target.discounts, self.noise[-1]))


class Scored(NamedTuple):
    """
    :param n_steps: How far back in the stream its data reach
    :param is_played: The target itself is known to have played some of the episodes
    """

    solution: ScoreSolution
    fit: Fit
    n_steps: int
    is_played: bool = False


def seen_enough(n_steps: Array, n_ended: Array) -> tuple[Array, Array]:
    """By age, on the last axis: the chance of reaching it, and whether two episodes were watched for that long."""
    going_on = 1 - n_ended / np.maximum(n_steps, 1)
    alive = np.cumprod(np.concatenate([np.ones_like(going_on[..., :1]), going_on[..., :-1]], axis=-1), axis=-1)
    return alive, np.logical_and.accumulate((n_steps >= (2 - 1e-9) * alive) & (alive > 0), axis=-1)


def _n_ages_seen(sums: Array) -> int:
    """The tail begins where one episode would have to stand for all. A lone episode still gives a guess."""
    n_ages = int(seen_enough(sums[:, lt.N_STEPS], sums[:, lt.N_ENDED])[1].sum())
    return n_ages or int(np.argmin(np.append(sums[:, lt.N_STEPS], 0) > 0))
