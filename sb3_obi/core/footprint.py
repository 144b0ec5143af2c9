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

    def unshared(self, other: "Reliance", elsewhere: float) -> float:
        """Of its worst case. Whatever an untried pair is worth, it is worth that to both policies, so only the
        difference in their visits counts. They may also part after it, as they do from the states of such pairs:

            unshared = u + (1 − u) (mean |V − V′| / range + elsewhere)

        :param elsewhere: The mean chance of parting in the states that were never met
        """
        own = self.visits[:, None] * self.chances
        excess = np.maximum(own - other.visits[:, None] * other.chances, 0)
        untried = self.tries == 0
        # The guard against loops is for pairs that were seldom tried.
        doubts = [own * doubt for doubt in (untried, (self.tries + 1) ** -2)]
        shares = [doubt / (doubt.sum() + 1e-300) for doubt in doubts]
        u = max((share * excess / (own + 1e-300)).sum() for share in shares)
        later = max(share.sum(axis=1) @ np.abs(self.values - other.values) for share in shares)
        return float(u + (1 - u) * (later + elsewhere))


@dataclass(frozen=True, eq=False)
class Footprint:
    """
    :param data: A checksum of the stored steps that were sampled
    :param seen: The policy's answers at those steps, a row for each
    :param unseen: The same for made-up observations that the data lack; none if no episode can stray there
    :param are_chances: A row holds the chance of each action. Otherwise it only tells the policy from any other
    :param length: Of an episode, discounted
    """

    data: int
    seen: Array
    unseen: Array
    are_chances: bool
    length: float
    reliance: Reliance | None = None

    @staticmethod
    def checksum(n_steps: int, *columns: Array) -> int:
        return zlib.crc32(b"".join(np.ascontiguousarray(column).tobytes() for column in columns), n_steps % 2**32)

    def _is_like(self, other: "Footprint") -> bool:
        shapes = [(each.data, each.seen.shape, each.unseen.shape, each.are_chances) for each in (self, other)]
        return shapes[0] == shapes[1]

    def equals(self, other: "Footprint") -> bool:
        return self._is_like(other) and bool((self.seen == other.seen).all() and (self.unseen == other.unseen).all())

    def unshared(self, other: "Footprint", missing: float, counted: bool) -> float:
        """The part of this policy's worst case for the unseen that is left in its difference from the other.

        :param missing: The share of its episodes that the data lack
        :param counted: Both fits are from the counts
        """
        if not (self._is_like(other) and self.are_chances):
            return 1.0
        seen, unseen = parting(self.seen, other.seen), parting(self.unseen, other.unseen)
        elsewhere = unseen.sum() / max(len(unseen), 1)
        if counted and self.reliance and other.reliance and np.array_equal(self.reliance.tries, other.reliance.tries):
            share = self.reliance.unshared(other.reliance, elsewhere)
        else:
            # An episode in which they act alike adds nothing, seen or not. The sample's own error is allowed for.
            rate = max((seen.sum() + 2 * np.sqrt(seen.sum()) + 3) / max(len(seen), 1), elsewhere)
            share = self.length * rate / (missing + 1e-300)
        return share if share < 1 else 1.0


def parting(first: Array, second: Array) -> Array:
    """By row, the least chance with which two policies that have these chances take different actions."""
    return np.asarray(np.abs(first - second).sum(axis=1) / 2)
