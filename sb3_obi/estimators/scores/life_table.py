"""The sums of the TD observations by the age of each step, with the statistics that the guards read."""

import math

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.target import Target
from sb3_obi.estimators.scores.products import EpisodeSoFar
from sb3_obi.lsa.weights import Weights

# The columns of the sums. Here w is the product of the episode's ratios up to and including the step, w₋ is that
# product before the step, d is the flag for a real end, and v is the baseline.
# The first four make up the TD system, and are also summed under each replicate's weights.
WEIGHT, REWARD, CONTROL, ENDED = range(4)  # Σ w, Σ w r, Σ (w − w₋) v(s), Σ w d
EARLIER_WEIGHT, SQUARED_WEIGHT, CHI_SQUARED = range(4, 7)  # Σ w₋, Σ w², Σ (ρ − 1)²
# The rest have no importance weights, so they describe the behaviour.
N_STEPS, N_ENDED, N_TRUNCATED = range(7, 10)
REWARDS, SQUARED_REWARDS, LAST_REWARDS = range(10, 13)  # Σ r, Σ r², Σ d r
N_SIGNED, N_SUMS = 4, 13

_MAX_BYTES = 2**30
"""The memory that the replicates' sums of all targets may take together."""
_LEAST_DISCOUNT = 1e-9
"""Ages at which ``γ^t`` is below this are not stored, since they cannot move the estimate."""


def n_ages_kept(target: Target) -> int:
    """Returns the number of ages to store. Later ones count for nothing or would not fit, and the tail covers them."""
    settings = target.settings
    fitting = _MAX_BYTES // (8 * N_SIGNED * target.weights.n_columns * target.n_targets)
    counted = settings.last_counted_step if settings.gamma == 1 else 1 - math.log(_LEAST_DISCOUNT) * settings.time_scale
    return int(min(counted, fitting))


def usable_steps(target: Target, steps: Steps, so_far: EpisodeSoFar) -> Array:
    """Returns whether each step can enter a life table, which needs its product of ratios and an age that is kept."""
    return np.asarray(~np.isnan(so_far.weights) & (steps.times < n_ages_kept(target)))


class LifeTable:
    """Sums over steps, with a row for each age. The tables of different batches or sites add up.

    - ``sums`` is (ages, N_SUMS).
    - ``signed`` is (ages, N_SIGNED, columns): the first sums again, under each replicate's weights ``Wʲ − 1``. A
      solve moves it to the device. It is filled on the CPU, by a compiled loop that is from 2 to 70 times as fast as
      torch is there, for episodes of 200 to 2 steps.
    - ``extremes`` is (ages, 2, 2): the lowest and highest return of the episodes that were truncated at each age, and
      then of those that ended there.
    - ``heaviest`` is the largest w at each age.
    - ``known_bias`` bounds the bias of ``Σ w r`` below and above, for sums that came from a file of format 1.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.sums = np.zeros((0, N_SUMS))
        self.signed = np.zeros((0, N_SIGNED, weights.n_columns))
        self.extremes = np.zeros((0, 2, 2))
        self.heaviest = np.zeros(0)
        self.known_bias = np.zeros(2)

    def _grow(self, n_ages: int) -> None:
        if (missing := n_ages - len(self.sums)) > 0:
            self.sums = np.concatenate([self.sums, np.zeros((missing, N_SUMS))])
            self.signed = np.concatenate([self.signed, np.zeros((missing, *self.signed.shape[1:]))])
            self.extremes = np.concatenate([self.extremes, np.tile([np.inf, -np.inf], (missing, 2, 1))])
            self.heaviest = np.append(self.heaviest, np.zeros(missing))

    def add(self, steps: Steps, so_far: EpisodeSoFar, ratios: Array, baselines: Array, wanted: Array) -> None:
        """Adds the steps for which ``wanted`` is true."""
        self._grow(int(steps.times.max(where=wanted, initial=-1)) + 1)
        flags = tuple(map(read_only, (wanted, steps.terminated, steps.truncated)))
        numbers = tuple(map(read_only, (steps.rewards, ratios, baselines, so_far.weights, so_far.returns)))
        tables = self.sums, self.extremes, self.heaviest
        terms = _add(tables, flags, numbers, read_only(steps.times), read_only(so_far.blocks))
        signed = self.signed.reshape(-1, self.weights.n_columns)
        self.weights.add_signed(signed, *terms)
        self.signed = signed.reshape(self.signed.shape)

    def absorb(self, other: "LifeTable") -> None:
        self.known_bias += other.known_bias
        if not len(other.sums):
            return
        self._grow(len(other.sums))
        ages = slice(len(other.sums))
        self.sums[ages] += other.sums
        self.signed[ages] += other.signed
        self.heaviest[ages] = np.maximum(self.heaviest[ages], other.heaviest)
        self.extremes[ages, :, 0] = np.minimum(self.extremes[ages, :, 0], other.extremes[..., 0])
        self.extremes[ages, :, 1] = np.maximum(self.extremes[ages, :, 1], other.extremes[..., 1])


@compiled
def _add(tables: Arrays, flags: Arrays, numbers: Arrays, times: Array, blocks: Array) -> Arrays:
    """Adds the steps to the tables, and returns the row, value and block of each nonzero term of the signed sums."""
    sums, extremes, heaviest = tables
    wanted, terminated, truncated = flags
    rewards, ratios, baselines, earlier_weights, returns = numbers
    room = N_SIGNED * len(times)
    n = np.uint64(0)
    rows, terms, term_blocks = np.empty(room, np.int64), np.empty(room), np.empty(room, np.int64)
    for i in range(len(times)):
        if not wanted[i]:
            continue
        t = np.uint64(times[i])
        r = rewards[i]
        d = 1.0 * terminated[i]
        earlier = earlier_weights[i]
        sums[t, N_STEPS] += 1
        sums[t, REWARDS] += r
        sums[t, CHI_SQUARED] += (ratios[i] - 1) ** 2
        sums[t, SQUARED_REWARDS] += r * r
        if terminated[i] or truncated[i]:
            sums[t, N_ENDED] += d
            sums[t, N_TRUNCATED] += 1 - d
            sums[t, LAST_REWARDS] += d * r
            if not np.isnan(returns[i]):
                extremes[t, int(d), 0] = min(extremes[t, int(d), 0], returns[i])
                extremes[t, int(d), 1] = max(extremes[t, int(d), 1], returns[i])
        if earlier == 0:
            continue
        w = earlier * ratios[i]
        sums[t, EARLIER_WEIGHT] += earlier
        sums[t, SQUARED_WEIGHT] += w * w
        heaviest[t] = max(heaviest[t], w)
        for k, term in enumerate((w, w * r, (w - earlier) * baselines[i], w * d)):
            if term != 0:
                sums[t, k] += term
                rows[n], terms[n], term_blocks[n] = N_SIGNED * times[i] + k, term, blocks[i]
                n += np.uint64(1)
    return rows[:n], terms[:n], term_blocks[:n]
