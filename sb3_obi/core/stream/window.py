"""Store the latest steps of a stream, in chunks whose boundaries do not depend on how the steps arrived."""

from collections.abc import Callable, Iterable

from sb3_obi.core.stream.successors import compact_copy, expanded, is_compact, sharing, without_observations
from sb3_obi.core.stream.transitions import Steps

USUAL_STEPS = 65_536
"""The steps that are stored. They are read again at every report, so more would make reports dearer."""
_STEPS_PER_ENV = 2048
"""A large vector stores this many for each env instead, which is one rollout of PPO's by default."""
_CHUNK_BYTES = 2**24
"""A chunk of images is copied once while it is made, so it is kept this small."""


class Window:
    """Holds whole ``chunks``, and then the ``pending`` steps that do not fill one yet. Each image is stored once."""

    def __init__(self, longest_chunk: int, max_bytes: int) -> None:
        self.chunk_length, self.max_bytes = longest_chunk, max_bytes
        self.chunks: list[Steps] = []
        self.pending: list[Steps] = []
        self.n_pending = 0
        self.n_envs = 1

    def __len__(self) -> int:
        return len(self.chunks) * self.chunk_length + self.n_pending

    def add(self, parts: Iterable[Steps], on_chunk: Callable[[Steps], None]) -> None:
        """Store a copy of these steps, dropping the oldest to make room, and pass on each chunk that they complete."""
        n_borrowed = sum(self._borrow(steps, on_chunk) for steps in parts)
        if n_borrowed:
            self.chunks[-n_borrowed:] = [compact_copy([chunk]) for chunk in self.chunks[-n_borrowed:]]

    def _borrow(self, steps: Steps, on_chunk: Callable[[Steps], None]) -> int:
        """Add steps, and count the new chunks. Those may share the caller's memory, as most will soon be dropped."""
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
        """Go back to storing each image once. Files and pickles hold each one twice."""
        for stored in (self.chunks, self.pending):
            for place, steps in enumerate(stored):
                stored[place] = compact_copy([expanded(steps)])

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.compact()

    def share_with(self, other: "Window") -> None:
        """Use the other window's memory for any images that both hold."""
        for own, theirs in ((self.chunks, other.chunks), (self.pending, other.pending)):
            for back in range(1, min(len(own), len(theirs)) + 1):
                own[-back] = sharing(own[-back], theirs[-back])

    def from_a_boundary(self, n_steps: int) -> Steps:
        """Copy about this many of the latest steps. Images begin where a chunk does, so that they can stay shared."""
        if self.chunks and is_compact(self.chunks[-1]) and n_steps > 2 * self.chunk_length:
            n_steps -= (n_steps - self.n_pending) % self.chunk_length
        return self.last(n_steps)

    def unchunked(self) -> list[Steps]:
        """Give the steps after the last whole chunk, as a list of one batch or none."""
        if len(self.pending) > 1:
            self.pending = [compact_copy(self.pending)]
        return self.pending

    def parts(self, n_steps: int, n_left_out: int = 0) -> list[Steps]:
        """Give views of the latest ``n_steps`` steps, less the very latest ``n_left_out``."""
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
        """Copy the latest steps into one batch."""
        return Steps.join([expanded(part) for part in self.parts(n_steps)])

    def outline(self, n_steps: int) -> Steps:
        """Copy the latest steps without their observations, which may be large."""
        return Steps.join([without_observations(part) for part in self.parts(n_steps)])
