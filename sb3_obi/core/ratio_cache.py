"""Work out a network's importance ratios once for each batch of steps.

A report reads the same batches for the value, for the return and for a change in the env. For a fixed target, so does
the next report.
"""

import zlib
from collections.abc import Callable

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.stream.transitions import Steps

_MOST_ROWS = 2**19
"""This many ratios take 4 MB, and are several times the steps that are usually stored."""


class RatioCache:
    """Holds one target's ratios, by the contents of the steps. It is emptied whenever the target changes."""

    def __init__(self) -> None:
        self.stamp: int | None = None
        self.ratios: dict[tuple[int, ...], Array] = {}

    def get(self, stamp: int, parts: list[Steps], with_ages: bool, work_out: Callable[[], Array]) -> Array:
        """Give a copy of the ratios of these batches, and call ``work_out`` only if they are new.

        :param with_ages: The policy has memory, so its ratios depend on where the episodes begin
        """
        if stamp != self.stamp or sum(map(len, self.ratios.values())) > _MOST_ROWS:
            self.stamp = stamp
            self.ratios = {}
        key = tuple(checksum for steps in parts for checksum in _checksums(steps, with_ages))
        if key not in self.ratios:
            self.ratios[key] = work_out()
        return self.ratios[key].copy()


def _checksums(steps: Steps, with_ages: bool) -> list[int]:
    """Take a checksum of each column that a ratio depends on."""
    columns = [steps.observations, steps.actions, steps.log_probs, steps.actors, steps.envs, steps.masks]
    columns += [steps.times] if with_ages else []
    return [zlib.crc32(np.ascontiguousarray(column).view(np.uint8).data) for column in columns if column is not None]
