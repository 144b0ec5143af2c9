"""TD with one feature for each age of an episode, which is per-decision importance sampling.

A step at age t has the features ``φ = e_t`` and ``φ′ = e_{t+1}``. With w the product of its episode's ratios so far,
and d the flag for a real end, its TD observation is ``A = w φ (φ − γ (1 − d) φ′)ᵀ`` and ``b = w r φ``. These touch only
row t, so the summed system ``A U = b`` is bidiagonal. With each Σ over the steps at age t, row t reads

    U_t · Σ w − U_{t+1} · γ Σ w (1 − d) = Σ w r

``U_t`` is the value of an episode at age t, so ``U_0`` is the mean return. A last row sets U beyond the oldest age to
the value of a ``Tail``. The bootstrap replicates solve the same system, with the signed TD errors on the right:

    A (Uʲ − U) = Σ (Wʲ − 1) w (r + γ (1 − d) U_{t+1} − U_t)

An episode that was cut short counts at the ages at which it was seen, as in a life table (Kaplan and Meier, 1958).
"""

import math

import numpy as np
import torch
from scipy import linalg

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import Settings
from sb3_obi.estimators.scores.life_table import ENDED, N_SIGNED, REWARD, WEIGHT

_TAIL_PARTS = 4
"""The tail's rates come from the last quarter of the ages, which leaves the quarter before to show their drift."""


def solve_bidiagonal(discounts: Array, right: Array, last: float = 0.0) -> Array:
    """Solves ``x_t − discounts_t · x_{t+1} = right_t`` with ``x_T = last``, and returns x as (T + 1,)."""
    bands = np.ones((2, len(right) + 1))
    bands[0, 1:] = -discounts
    return np.asarray(linalg.solve_banded((0, 1), bands, np.append(right, last), check_finite=False))


class Tail:
    """The value R of going on for ``n_left`` more steps, at a steady reward ``r̄`` and chance of ending ``d̄``:

        R = r̄ · length,    length = Σ_{k < n_left} g^k,    g = γ (1 − d̄)

    ``gradient`` holds the derivative of R by each of the sums, and ``outlasting`` is ``g^n_left``.

    :param sums: (N_SIGNED,), over the ages that give ``r̄`` and ``d̄``
    """

    def __init__(self, sums: Array, gamma: float, n_left: float) -> None:
        reward, ending = sums[[REWARD, ENDED]] / sums[WEIGHT]
        going_on = gamma * (1 - ending)
        if math.isinf(n_left):
            self.length = 1 / (1 - going_on)
            slope = self.length**2
        else:
            powers = going_on ** np.arange(n_left)
            self.length = powers.sum()
            slope = np.arange(1, n_left) @ powers[:-1]
        self.value = float(reward * self.length)
        self.outlasting = float(going_on**n_left)
        by_ending = -gamma * reward * slope
        self.gradient = np.zeros(N_SIGNED)
        self.gradient[[REWARD, ENDED, WEIGHT]] = self.length, by_ending, -self.value - ending * by_ending
        self.gradient /= sums[WEIGHT]


class ValuesByAge:
    """The TD system, with each row divided by its ``Σ w``, and its solution.

    ``values`` is U. ``alive`` is the chance of reaching each age. ``occupancy`` is that times ``γ^t``, which is also
    the first row of ``A⁻¹``, so ``occupancy @ right`` is the solution at age 0 for any right side. Each is (T + 1,).

    :param sums: (T, N_SIGNED), with a positive weight at every age
    """

    def __init__(self, sums: Array, settings: Settings) -> None:
        self.sums = sums
        self.gamma = float(settings.gamma)
        self.means = sums / sums[:, [WEIGHT]]
        going_on = 1 - self.means[:, ENDED]
        self.discounts = self.gamma * going_on
        self.alive = np.cumprod(np.append(1, going_on))
        self.occupancy = np.cumprod(np.append(1, self.discounts))

        self.n_last = max(len(sums) // _TAIL_PARTS, 1)
        self.n_left = max((settings.return_horizon or math.inf) - len(sums), 0)
        self.tail = Tail(sums[-self.n_last :].sum(axis=0), self.gamma, self.n_left)
        self.values = solve_bidiagonal(self.discounts, self.means[:, REWARD], self.tail.value)

    @property
    def tail_share(self) -> float:
        """The tail's share of an episode's discounted length."""
        beyond = self.occupancy[-1] * self.tail.length
        return float(beyond / (self.occupancy[:-1].sum() + beyond))

    @property
    def tail_drift(self) -> float:
        """The error in ``U_0`` if the tail's rates go on drifting. With R′ the tail's value from the ages before:

        γ^T alive_T · |R − R′| · (½ + length / n_last)
        """
        before = self.sums[-2 * self.n_last :][: self.n_last].sum(axis=0)
        drift = abs(self.tail.value - Tail(before, self.gamma, self.n_left).value)
        return float(self.occupancy[-1] * drift * (0.5 + self.tail.length / self.n_last))

    def signed_errors(self, signed: torch.Tensor, values: Array, kind: int) -> torch.Tensor:
        """Returns the right side of the replicates' system as (T + 1, columns), on the device of ``signed``.

        :param signed: (T, N_SIGNED, columns), the sums under the weights ``Wʲ − 1``
        :param values: The solution at which to take the TD errors
        :param kind: The sum that serves as the reward, REWARD or CONTROL. Only the real reward has a tail
        """
        factors = np.zeros_like(self.sums)
        factors[:, kind] = 1
        factors[:, WEIGHT] = self.gamma * values[1:] - values[:-1]
        factors[:, ENDED] = -self.gamma * values[1:]
        by_age = signed.new_tensor(factors / self.sums[:, [WEIGHT]])[:, None] @ signed
        of_tail = signed.new_tensor((kind == REWARD) * self.tail.gradient) @ signed[-self.n_last :].sum(dim=0)
        return torch.vstack([by_age[:, 0], of_tail])

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        """Returns ``A⁻¹ right`` for a right side of (T + 1, columns), on the device of that tensor.

        Torch has no banded solver. Each pass here doubles the number of later rows that a row has taken in, so it needs
        only log T passes (recursive doubling).
        """
        solution = right.clone()
        discounts = right.new_tensor(self.discounts)[:, None]
        span = 1
        while len(discounts):
            solution[:-span] += discounts * solution[span:]
            discounts = discounts[:-span] * discounts[span:]
            span *= 2
        return solution
