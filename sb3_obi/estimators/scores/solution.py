"""Solves a life table for a policy's value and its bootstrap replicates, and measures how much the data are worth."""

import math
from functools import cached_property

import numpy as np
import torch

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import Settings
from sb3_obi.estimators.scores import life_table as lt
from sb3_obi.estimators.scores.by_age import ValuesByAge, solve_bidiagonal
from sb3_obi.lsa.ensemble import Ensemble

SCORES = "scores"
TINY = 1e-300
"""Added to a denominator that may be zero."""


class ScoreSolution:
    """The TD solution U, corrected by C, which solves the same system with the control variate as the reward:

        value = U_0 − β C_0,    β = cov(U_0, C_0) / var(C_0) over the replicates, kept within [0, 1]

    ``C_0`` has mean zero whatever the baseline is, so a poor baseline costs width and nothing else. ``target`` is the
    TD system under the importance weights, and ``behavior`` is the system without them. ``errors`` is the right side of
    the replicates' system, as a tensor on the settings' device.

    :param table: It must hold at least one step of age 0
    :param with_control: Whether to use the control variate
    """

    def __init__(self, table: lt.LifeTable, settings: Settings, with_control: bool = False) -> None:
        self.table = table
        self.settings = settings
        n_ages = _n_ages_seen(table.sums)
        self.sums = sums = table.sums[:n_ages]
        self.n_starts = sums[0, lt.N_STEPS]
        self.decay = float(settings.gamma) ** np.arange(n_ages + 1)
        unweighted = sums[:, [lt.N_STEPS, lt.REWARDS, lt.N_STEPS, lt.N_ENDED]] * [1, 1, 0, 1]
        self.behavior = ValuesByAge(unweighted, settings)
        # At an age with no weight left, the behaviour's steps stand in, and the guard for the shortfall allows for it.
        weighted = np.where(sums[:, [lt.WEIGHT]] < TINY, TINY * unweighted, sums[:, : lt.N_SIGNED])
        self.target = target = ValuesByAge(weighted, settings)

        signed = torch.as_tensor(table.signed[:n_ages], device=settings.device)
        self.values = target.values
        self.errors = target.signed_errors(signed, target.values, lt.REWARD)
        if with_control:
            controls = solve_bidiagonal(target.discounts, target.means[:, lt.CONTROL])
            control_errors = target.signed_errors(signed, controls, lt.CONTROL)
            of_value, of_control = self.at_start(self.errors), self.at_start(control_errors)
            beta = float((of_value @ of_control / (of_control @ of_control + TINY)).clamp(0, 1))
            self.values = target.values - beta * controls
            self.errors -= beta * control_errors
        self.value = float(self.values[0])
        self.shift = self.value - float(self.behavior.values[0])
        # The root is Bessel's correction.
        self.errors *= table.weights.scale * math.sqrt(1 + 1 / max(self.n_effective - 1, 1))

    def at_start(self, right: torch.Tensor) -> torch.Tensor:
        """Returns the solution at age 0 for each column of a right side."""
        return right.new_tensor(self.target.occupancy) @ right

    def ensemble(self) -> Ensemble:
        """Returns the value of an episode at each age, with its replicates."""
        return Ensemble(self.errors.new_tensor(self.values), self.target.solve(self.errors))

    @cached_property
    def distances_seen(self) -> tuple[float, float]:
        """How far the lowest and the highest return lie from the value.

        The returns are the behaviour's, so the target's may lie further out by ``shift``, the gap between their values.
        """
        extremes = self.table.extremes[: len(self.sums)]
        completed = extremes[:, 0] + (self.decay * self.target.values)[1:, None]
        returns = np.concatenate([completed, extremes[:, 1]])
        loss = self.value - returns[:, 0].min(initial=self.value) + max(-self.shift, 0)
        gain = returns[:, 1].max(initial=self.value) - self.value + max(self.shift, 0)
        return float(loss), float(gain)

    @property
    def returns_vary(self) -> bool:
        """Whether the returns differ at all. Their extremes show this with less rounding than their squares do."""
        return sum(self.distances_seen) > 1e-12 * abs(self.value) * len(self.sums)

    @cached_property
    def reward_variances(self) -> Array:
        """The variance of the reward at each age, under the behaviour."""
        variances = self.sums[:, lt.SQUARED_REWARDS] / self.sums[:, lt.N_STEPS] - self.behavior.means[:, lt.REWARD] ** 2
        return np.asarray(np.maximum(variances, 0) * self.returns_vary)

    @cached_property
    def _variances(self) -> Array:
        """The variance of ``r + γ (1 − d) U_{t+1}`` at each age over the largest, or all 1 if nothing has varied."""
        reward, ending = self.behavior.means[:, [lt.REWARD, lt.ENDED]].T
        later = self.behavior.gamma * self.behavior.values[1:]
        covariance = self.sums[:, lt.LAST_REWARDS] / self.sums[:, lt.N_STEPS] - reward * ending
        variances = np.maximum(self.reward_variances + later**2 * ending * (1 - ending) - 2 * later * covariance, 0)
        return np.asarray(variances / variances.max() if variances.any() else variances + 1)

    def _episodes_worth(self, counts: Array) -> float:
        """Returns the number of whole episodes that would give the same variance as a count ``n_t`` at each age:

        n = Σ_t a_t / Σ_t (a_t · alive_t / n_t),    a_t = γ^2t · alive_t · variance_t
        """
        alive = self.target.alive[:-1]
        shares = alive * (self.decay[:-1] ** 2 * self._variances + TINY)
        return float(shares.sum() / (shares * alive / counts).sum())

    @cached_property
    def n_effective(self) -> float:
        """The number of whole, unweighted episodes that would do as well as the data.

        At each age, the observed weights give the count ``(Σ w)² / Σ w²`` (Kish, 1965), which is too high until the
        largest weights have occurred. The policies predict ``steps_t / Π_{k≤t} (1 + χ²_k)``, which is too low if the
        largest weights hardly matter. Where the prediction is the smaller, the geometric mean of the two is used.
        """
        n_steps = self.sums[:, lt.N_STEPS]
        observed = np.maximum(self.sums[:, lt.WEIGHT] ** 2 / (self.sums[:, lt.SQUARED_WEIGHT] + TINY), 1)
        predicted = n_steps * np.exp(-np.cumsum(np.log1p(self.sums[:, lt.CHI_SQUARED] / n_steps)))
        # Without the rounding, two episodes might count as slightly fewer, and get no interval.
        return round(self._episodes_worth(np.sqrt(observed * np.clip(predicted, 1, observed))), 6)

    @property
    def n_heaviest(self) -> float:
        """The number of episodes that the total weight would make, if each were as heavy as the heaviest."""
        return self._episodes_worth((self.sums[:, lt.WEIGHT] + TINY) / (self.table.heaviest[: len(self.sums)] + TINY))

    @cached_property
    def shortfall(self) -> float:
        """The share of the target's behaviour that the data lack.

        A product of ratios has mean 1, so this is what its sample mean loses, weighted by how much is still to come:

            m = Σ_t (weight lost at age t) · min(1, γ^t sd(return from t) / sd(return))
        """
        kept = self.sums[:, lt.WEIGHT] / (self.sums[:, lt.EARLIER_WEIGHT] + TINY)
        present = self.target.alive[:-1] * np.cumprod(np.append(1, kept[:-1]))
        to_come = solve_bidiagonal(self.behavior.gamma * self.behavior.discounts, self._variances)
        at_stake = np.minimum(self.decay * np.sqrt(to_come / (to_come[0] + TINY)), 1)
        return float(np.clip(at_stake[:-1] @ (present * (1 - kept)), 0, 1))

    @property
    def diagnostics(self) -> dict[str, float]:
        total = self.decay[:-1] @ self.sums[:, lt.WEIGHT]
        squares = self.decay[:-1] ** 2 @ self.sums[:, lt.SQUARED_WEIGHT]
        return {
            "effective_sample_size": float(total**2 / (squares + TINY)),
            "effective_episodes": self.n_effective,
            "unseen_mass": self.shortfall,
            "extrapolated_share": self.target.tail_share,
            # The TD system is solved exactly, so both measures of its residual are zero.
            "mspbe": 0.0,
            "neu": 0.0,
        }


def seen_enough(n_steps: Array, n_ended: Array) -> tuple[Array, Array]:
    """Returns the chance of reaching each age, and whether at least two episodes were watched for that long.

    The age is the last axis of each array.
    """
    going_on = 1 - n_ended / np.maximum(n_steps, 1)
    alive = np.cumprod(np.insert(going_on[..., :-1], 0, 1, axis=-1), axis=-1)
    return alive, np.logical_and.accumulate((n_steps >= (2 - 1e-9) * alive) & (alive > 0), axis=-1)


def _n_ages_seen(sums: Array) -> int:
    """Returns the number of ages before the tail, which begins where one episode would have to stand for all.

    If there is only one episode, all its ages count, so that there is a value to report.
    """
    n_ages = int(seen_enough(sums[:, lt.N_STEPS], sums[:, lt.N_ENDED])[1].sum())
    return n_ages or int(np.argmin(np.append(sums[:, lt.N_STEPS], 0) > 0))
