"""Look for a vector env's reset rows in the first steps of a stream. A stream that has them gets no interval."""

import numpy as np

from sb3_obi.core.stream.episodes import Episodes
from sb3_obi.core.stream.reset_rows import reset_steps
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window

_MOST_STEPS = 4096
"""Such rows follow every end, so the first few episodes show them."""
_MOST_BYTES = 2**22
"""Fewer steps are read where the observations are images, to keep the search quick."""


def look_for_reset_rows(steps: Steps, window: Window, episodes: Episodes) -> None:
    """Note in ``episodes`` whether the stream has reset rows. Call it before these steps are stored.

    It reads up to the end of an episode, so that how the stream is cut into batches makes no difference.
    """
    n_before = episodes.n_steps
    if n_before >= _MOST_STEPS or n_before != len(window) or episodes.status_of_new_envs:
        return
    room = max(min(_MOST_STEPS, _MOST_BYTES // steps.observations[:1].nbytes) - n_before, 0)
    for last in np.flatnonzero(steps.terminated[:room] | steps.truncated[:room])[-1:]:
        head = Steps.join([window.last(n_before), steps[: last + 1]]) if n_before else steps[: last + 1]
        episodes.endings.has_reset_rows = bool(reset_steps(head).any())
