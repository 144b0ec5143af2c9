"""Defaults that keep the callback's time and memory small where its work is heavy."""

import math

from sb3_obi.common import spaces
from sb3_obi.common.spaces import Space

_LEAST_GAP, _TARGETS_PER_GAP, _GAPS_FOR_IMAGES = 2048, 3, 8
_IMAGE_BYTES = 2**13


def holds_images(space: Space) -> bool:
    return spaces.row_bytes(space) >= _IMAGE_BYTES


def history_bytes_of_return(space: Space, of_value: int) -> int:
    """Images are shared with the value's window, and so cost nothing more."""
    return of_value if holds_images(space) else max(of_value // 4, 2**20)


def least_gap(space: Space, n_targets: int) -> int:
    """The timesteps between reports. Each solves every target, and runs its network on the latest steps again."""
    return _LEAST_GAP * math.ceil(n_targets / _TARGETS_PER_GAP) * (_GAPS_FOR_IMAGES if holds_images(space) else 1)
