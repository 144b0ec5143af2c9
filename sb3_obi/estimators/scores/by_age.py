"""TD with an episode's age as its only feature.

With ``r̄_t`` and ``d̄_t`` the mean reward and the share that end among the episodes seen at age t:

    U_t = r̄_t + γ (1 − d̄_t) U_{t+1}

``U_0`` is the mean return. An episode that was cut short counts at the ages that it was seen at, and the others stand
in for the rest of it, as in a life table (Kaplan and Meier, 1958). If none was cut, it is the plain mean.
"""

import math

import numpy as np

from sb3_obi.common.arrays import Array, compiled
from sb3_obi.core.settings import Settings
from sb3_obi.estimators.scores.life_table import CONTROL, ENDED, N_SIGNED, REWARD, WEIGHT

_TAIL_PARTS = 4
"""The tail is read from the last quarter of the ages, and checked against the quarter before."""


def backward_sums(terms: Array, discounts: Array, last: Array | float) -> Array:
    """``U_t = terms_t + discounts_t · U_{t+1}`` from ``U_T = last``: (T + 1, ...)."""
    sums = np.empty((len(terms) + 1, *terms.shape[1:]))
    sums[:-1], sums[-1] = terms, last
    _add_later_rows(sums.reshape(len(sums), -1), np.array(discounts, np.float64))
    return sums


@compiled
def _add_later_rows(sums: Array, discounts: Array) -> None:
    for t in range(len(discounts) - 1, -1, -1):
        for j in range(sums.shape[1]):
            sums[t, j] += discounts[t] * sums[t + 1, j]


class Tail:
    """The value of going on for ``n_left`` more steps, at a steady reward ``r̄`` and chance of ending ``d̄``:

        R = r̄ · length,    length = Σ_{k < n_left} g^k,    g = γ (1 − d̄)

    :param sums: (N_SIGNED,), over the ages that set the pace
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
        # The derivatives of R by each of the sums.
        self.gradient = np.zeros(N_SIGNED)
        self.gradient[REWARD] = self.length / sums[WEIGHT]
        self.gradient[ENDED] = -gamma * reward * slope / sums[WEIGHT]
        self.gradient[WEIGHT] = -reward * self.gradient[REWARD] - ending * self.gradient[ENDED]


class ValuesByAge:
    """
    ``values`` is U, ``alive`` the chance of reaching each age, and ``occupancy`` that times ``γ^t``. Each is (T + 1,).

    :param sums: (T, N_SIGNED), with a positive weight at every age
    """

    def __init__(self, sums: Array, settings: Settings) -> None:
        self.sums = sums
        self.gamma = float(settings.gamma)
        n_ages = len(sums)
        self.means = sums / sums[:, [WEIGHT]]
        self.discounts = self.gamma * (1 - self.means[:, ENDED])
        self.alive = np.cumprod(np.append(1, 1 - self.means[:, ENDED]))
        self.occupancy = np.cumprod(np.append(1, self.discounts))

        self.n_last = max(n_ages // _TAIL_PARTS, 1)
        self.n_left = max((settings.return_horizon or math.inf) - n_ages, 0)
        self.tail = Tail(sums[-self.n_last :].sum(axis=0), self.gamma, self.n_left)
        self.values = backward_sums(self.means[:, REWARD], self.discounts, self.tail.value)

    @property
    def tail_share(self) -> float:
        """Of an episode's discounted length."""
        beyond = self.occupancy[-1] * self.tail.length
        return float(beyond / (self.occupancy[:-1].sum() + beyond))

    @property
    def tail_doubt(self) -> float:
        """How far the tail is off if its pace goes on drifting as it did from as many ages before, whose value is R′:

        γ^T alive_T · |R − R′| · (½ + length / n_last)
        """
        before = self.sums[-2 * self.n_last :][: self.n_last].sum(axis=0)
        drift = abs(self.tail.value - Tail(before, self.gamma, self.n_left).value)
        return float(self.occupancy[-1] * drift * (0.5 + self.tail.length / self.n_last))

    def controls(self) -> Array:
        """U with the control variate in the place of the reward."""
        return backward_sums(self.means[:, CONTROL], self.discounts, 0.0)

    def noise(self, signed: Array, values: Array, kind: int) -> Array:
        """``Σ (W − 1) w (r + γ (1 − d) U_{t+1} − U_t) / Σ w`` at each age, and last the tail's: (T + 1, columns).

        :param kind: REWARD, or CONTROL with its own ``values``
        """
        factors = np.zeros_like(self.sums)
        factors[:, kind] = 1
        factors[:, WEIGHT] = self.gamma * values[1:] - values[:-1]
        factors[:, ENDED] = -self.gamma * values[1:]
        by_age = (factors[:, None] @ signed)[:, 0] / self.sums[:, [WEIGHT]]
        return np.vstack([by_age, (kind == REWARD) * self.tail.gradient @ signed[-self.n_last :].sum(axis=0)])
