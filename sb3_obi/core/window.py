"""The most recent steps, in chunks whose boundaries do not depend on how they arrived."""

from collections.abc import Callable, Iterable

from sb3_obi.core.successors import compact_copy, expanded, is_compact, sharing, without_observations
from sb3_obi.core.transitions import Steps

USUAL_STEPS, _STEPS_PER_ENV = 65_536, 2048
_CHUNK_BYTES = 2**24


class Window:
    """Chunks and parts are as ``compact_copy`` makes them."""

    def __init__(self, longest_chunk: int, max_bytes: int) -> None:
        self.chunk_length, self.max_bytes = longest_chunk, max_bytes
        self.chunks: list[Steps] = []
        self.pending: list[Steps] = []
        self.n_pending = 0
        self.n_envs = 1

    def __len__(self) -> int:
        return len(self.chunks) * self.chunk_length + self.n_pending

    def add(self, parts: Iterable[Steps], on_chunk: Callable[[Steps], None]) -> None:
        """Keep a copy of what fits, and pass on each chunk that the steps complete."""
        n_borrowed = sum(self._borrow(steps, on_chunk) for steps in parts)
        if n_borrowed:
            self.chunks[-n_borrowed:] = [compact_copy([chunk]) for chunk in self.chunks[-n_borrowed:]]

    def _borrow(self, steps: Steps, on_chunk: Callable[[Steps], None]) -> int:
        """Returns the number of new chunks. They may share the caller's memory, as most will soon be dropped."""
        if not len(self):
            n_fitting = min(self.max_bytes // 8, _CHUNK_BYTES) // steps.row_bytes
            self.chunk_length = max(1, min(self.chunk_length, n_fitting))
        first, n_chunks = 0, 0
        while len(steps) - first + self.n_pending >= self.chunk_length:
            last = first + self.chunk_length - self.n_pending
            chunk = compact_copy([*self.pending, steps[first:last]]) if self.pending else steps[first:last]
            first, self.pending, self.n_pending = last, [], 0
            self.chunks.append(chunk)
            self.n_envs = max(self.n_envs, int(chunk.envs.max()) + 1)
            # One chunk's room is left for the steps that are pending.
            room = min(
                max(USUAL_STEPS, _STEPS_PER_ENV * self.n_envs), self.max_bytes // chunk.row_bytes - self.chunk_length
            )
            del self.chunks[: -max(room // self.chunk_length, 1)]
            n_chunks += 1
            on_chunk(chunk)
        if first < len(steps):
            self.pending.append(compact_copy([steps[first:] if first else steps]))
            self.n_pending += len(steps) - first
        return n_chunks

    def compact(self) -> None:
        """Store each image once again, as files and pickles hold it twice."""
        for stored in (self.chunks, self.pending):
            for place, steps in enumerate(stored):
                stored[place] = compact_copy([expanded(steps)])

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.compact()

    def share_with(self, other: "Window") -> None:
        """Where it has taken the same images, keep them only once."""
        for own, theirs in ((self.chunks, other.chunks), (self.pending, other.pending)):
            for back in range(1, min(len(own), len(theirs)) + 1):
                own[-back] = sharing(own[-back], theirs[-back])

    def from_a_boundary(self, n_steps: int) -> Steps:
        """As ``last``; but images begin where a chunk does, so that another window can go on sharing them."""
        if self.chunks and is_compact(self.chunks[-1]) and n_steps > 2 * self.chunk_length:
            n_steps -= (n_steps - self.n_pending) % self.chunk_length
        return self.last(n_steps)

    def unchunked(self) -> list[Steps]:
        """The steps after the last whole chunk, as one batch or none."""
        if len(self.pending) > 1:
            self.pending = [compact_copy(self.pending)]
        return self.pending

    def parts(self, n_steps: int, n_left_out: int = 0) -> list[Steps]:
        """The latest steps but for the very latest, without a copy."""
        n_chunks = max(0, -(-(n_steps - self.n_pending) // self.chunk_length))
        stored = self.chunks[max(len(self.chunks) - n_chunks, 0) :] + self.unchunked()
        parts, steps_ago = [], sum(map(len, stored))
        for part in stored:
            first, last = max(steps_ago - n_steps, 0), min(steps_ago - n_left_out, len(part))
            if first < last:
                parts.append(part if last - first == len(part) else part[first:last])
            steps_ago -= len(part)
        return parts

    def last(self, n_steps: int) -> Steps:
        return Steps.join([expanded(part) for part in self.parts(n_steps)])

    def outline(self, n_steps: int) -> Steps:
        """As ``last``, without the observations, which may be images."""
        return Steps.join([without_observations(part) for part in self.parts(n_steps)])
