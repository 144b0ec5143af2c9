"""Measure how far two policies act alike on the same data.

An interval includes a worst case for what its policy does and the data lack. Where two policies do the same thing, that
worst case is the same for both, so it cancels in their difference.
"""

from dataclasses import dataclass

import numpy as np

from sb3_obi.common.arrays import Array

COUNTS = "counts"
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Occupancy:
    """Where a policy goes in the model that the counts give. Rows are the states in the data, and columns the actions.

    :param probabilities: The policy's π, or 0 in a state that only ever ended an episode
    :param visits: The discounted number of visits to each state
    :param tries: The number of samples of each state and action
    :param values: The value of each state, as a share of the range of returns
    """

    probabilities: Array
    visits: Array
    tries: Array
    values: Array

    def unshared(self, other: "Occupancy", elsewhere: Array) -> float:
        """Return the share of this policy's worst case that is left in its difference from the other.

        An untried action is worth the same to both policies. So only the share u of this one's visits to such actions
        that exceeds the other's counts in full. After the rest, the two may still go different ways:

            unshared = u + (1 − u) (c · typical + (1 − c) · greatest)

        c is the share of those visits that could be untried by chance, within two standard errors, had this policy
        made the data. They are taken to lead where their states' other actions do, with the ``typical`` gap
        |V − V′| of those states. The rest were avoided for a reason, and may lead to the state with the ``greatest``.

        :param elsewhere: The total variation distance between the policies in some states that the data lack
        """
        own = self.visits[:, None] * self.probabilities
        untried = self.tries == 0
        excess = np.maximum(own - other.visits[:, None] * other.probabilities, 0) / (own + _TINY)
        gaps = np.abs(self.values - other.values)
        # One worst case is for actions that were never tried, and another for loops through those seldom tried.
        shares = [own * doubt / ((own * doubt).sum() + _TINY) for doubt in (untried, (self.tries + 1) ** -2)]
        u = max((share * excess).sum() for share in shares)
        typical = max(share.sum(axis=1) @ gaps for share in shares) + _mean(elsewhere)
        distances = total_variation(self.probabilities * untried, other.probabilities * untried)
        greatest = max((gaps + distances).max(), *elsewhere, typical)
        missed = (1 - self.probabilities) ** self.tries.sum(axis=1, keepdims=True)
        by_chance = (own * missed).sum() + 2 * np.sqrt((own**2 * missed * (1 - missed)).sum())
        c = min(by_chance / ((own * untried).sum() + _TINY), 1)
        return float(u + (1 - u) * (c * typical + (1 - c) * greatest))


@dataclass(frozen=True, eq=False)
class PolicyOnData:
    """A policy's action probabilities on a sample of the data, which an estimate keeps for ``compare``.

    :param data: A checksum of the sample
    :param identity: A checksum of the policy and of all the data, if the policy has one
    :param seen: The probability of each action at each sampled step. It has no columns if the policy gives none
    :param unseen: The same at made-up observations that the data lack. It has no rows if no episode can get there
    :param length: The discounted length of an episode
    :param occupancy: Where the policy goes, if the spaces are finite
    """

    data: int
    identity: int | None
    seen: Array
    unseen: Array
    length: float
    occupancy: Occupancy | None

    def is_copy_of(self, other: "PolicyOnData") -> bool:
        """Return whether both are the same policy on the same data."""
        return self.identity is not None and (self.data, self.identity) == (other.data, other.identity)

    def unshared(self, other: "PolicyOnData", missing: float, counted: bool) -> float:
        """Return the share of this policy's worst case that is left in its difference from the other.

        :param missing: The share of its episodes that the data lack
        :param counted: Whether both estimates are from the counts
        """
        ours, theirs = ((each.data, each.seen.shape, each.unseen.shape) for each in (self, other))
        if ours != theirs or not self.seen.shape[1]:
            return 1.0
        elsewhere = total_variation(self.unseen, other.unseen)
        if (
            counted
            and self.occupancy
            and other.occupancy
            and np.array_equal(self.occupancy.tries, other.occupancy.tries)
        ):
            share = self.occupancy.unshared(other.occupancy, elsewhere)
        else:
            # An episode in which the policies act alike adds nothing to their difference, whether it was seen or not.
            # The count of steps at which they differ is raised by two standard errors and by the rule of three.
            n_differing = total_variation(self.seen, other.seen).sum()
            rate = (n_differing + 2 * np.sqrt(n_differing) + 3) / max(len(self.seen), 1)
            share = self.length * max(rate, _mean(elsewhere)) / (missing + _TINY)
        return share if share < 1 else 1.0


def total_variation(first: Array, second: Array) -> Array:
    """Return the total variation distance between each row of two tables of probabilities."""
    return np.asarray(np.abs(first - second).sum(axis=1) / 2)


def _mean(numbers: Array) -> float:
    return float(numbers.mean()) if len(numbers) else 0
