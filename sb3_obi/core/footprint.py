"""What a policy does where the data are, so that the worst cases of two policies can cancel where they act alike."""

import zlib
from dataclasses import dataclass

import numpy as np

from sb3_obi.common.arrays import Array

COUNTS = "counts"


@dataclass(frozen=True, eq=False)
class Reliance:
    """How a policy's value rests on the counts. Rows are the states that were met, and columns the actions.

    :param chances: π, or 0 in a state that only ever ended an episode
    :param visits: Discounted, by state
    :param tries: The number of samples of each pair
    :param values: By state, over the range of returns
    """

    chances: Array
    visits: Array
    tries: Array
    values: Array

    def unshared(self, other: "Reliance", elsewhere: Array) -> float:
        """Of its worst case. Whatever an untried pair is worth, it is worth that to both policies, so only the share u
        of its visits to such pairs that exceeds the other's counts. But they may also part after it:

            unshared = u + (1 − u) (c · typical + (1 − c) · greatest)

        c is the share of those visits that could be untried by chance, within two standard errors, had this policy
        made the data. They are taken to lead where their states' other actions do, with the ``typical`` gap
        |V − V′| of those states. The rest were avoided for a reason, and may lead to the state with the ``greatest``.

        :param elsewhere: The chance of parting in each of some states that were never met
        """
        own, untried = self.visits[:, None] * self.chances, self.tries == 0
        excess = np.maximum(own - other.visits[:, None] * other.chances, 0) / (own + 1e-300)
        gaps = np.abs(self.values - other.values)
        # The guard against loops is for pairs that were seldom tried.
        shares = [own * doubt / ((own * doubt).sum() + 1e-300) for doubt in (untried, (self.tries + 1) ** -2)]
        u = max((share * excess).sum() for share in shares)
        typical = max(share.sum(axis=1) @ gaps for share in shares) + elsewhere.sum() / max(len(elsewhere), 1)
        greatest = max((gaps + parting(self.chances * untried, other.chances * untried)).max(), *elsewhere, typical)
        missed = (1 - self.chances) ** self.tries.sum(axis=1, keepdims=True)
        by_chance = (own * missed).sum() + 2 * np.sqrt((own**2 * missed * (1 - missed)).sum())
        c = np.minimum(by_chance / ((own * untried).sum() + 1e-300), 1)
        return float(u + (1 - u) * (c * typical + (1 - c) * greatest))


@dataclass(frozen=True, eq=False)
class Footprint:
    """
    :param data: A checksum of the stored steps that were sampled
    :param identity: A checksum of the policy and of all the data, if one can be had
    :param seen: The chance of each action at those steps; no columns if the policy has none
    :param unseen: The same for made-up observations that the data lack; no rows if no episode can stray there
    :param length: Of an episode, discounted
    """

    data: int
    identity: int | None
    seen: Array
    unseen: Array
    length: float
    reliance: Reliance | None = None

    @staticmethod
    def checksum(n_steps: int, *columns: Array) -> int:
        return zlib.crc32(b"".join(np.ascontiguousarray(column).tobytes() for column in columns), n_steps % 2**32)

    def is_copy_of(self, other: "Footprint") -> bool:
        return self.identity is not None and (self.data, self.identity) == (other.data, other.identity)

    def unshared(self, other: "Footprint", missing: float, counted: bool) -> float:
        """The part of this policy's worst case for the unseen that is left in its difference from the other.

        :param missing: The share of its episodes that the data lack
        :param counted: Both fits are from the counts
        """
        shapes = [(each.data, each.seen.shape, each.unseen.shape) for each in (self, other)]
        if shapes[0] != shapes[1] or not self.seen.shape[1]:
            return 1.0
        seen, unseen = parting(self.seen, other.seen), parting(self.unseen, other.unseen)
        if counted and self.reliance and other.reliance and np.array_equal(self.reliance.tries, other.reliance.tries):
            share = self.reliance.unshared(other.reliance, unseen)
        else:
            # An episode in which they act alike adds nothing, seen or not. The sample's own error is allowed for.
            rate = max(
                (seen.sum() + 2 * np.sqrt(seen.sum()) + 3) / max(len(seen), 1), unseen.sum() / max(len(unseen), 1)
            )
            share = self.length * rate / (missing + 1e-300)
        return share if share < 1 else 1.0


def parting(first: Array, second: Array) -> Array:
    """By row, the least chance with which two policies that have these chances take different actions."""
    return np.asarray(np.abs(first - second).sum(axis=1) / 2)
