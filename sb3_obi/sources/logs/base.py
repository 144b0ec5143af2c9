"""Transitions that were recorded earlier."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sb3_obi.common.spaces import Space
from sb3_obi.core.transitions import Transitions

BATCH_ROWS = 2**16


@dataclass(frozen=True)
class Log:
    """
    :param batches: Reads the log from its beginning, given the observation and action spaces
    :param spaces: Those spaces, if the log knows them
    :param n_rows: If known without reading it all
    :param mid_episode: Whether its first rows may be from the middle of an episode
    :param remarks: More caveats, which are added as it is read
    """

    batches: Callable[[Space, Space], Iterator[Transitions]]
    spaces: tuple[Space, Space] | None = None
    n_rows: int | None = None
    time_limit: int | None = None
    mid_episode: bool = False
    caveat: str | None = None
    remarks: set[str] = field(default_factory=set)
