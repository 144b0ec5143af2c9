"""Transitions that were recorded earlier, and what the user says of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sb3_obi.common.arrays import check_choice
from sb3_obi.common.spaces import Space
from sb3_obi.core.transitions import Transitions
from sb3_obi.policies.vocabulary import NUMBERS, Vocabulary

BATCH_ROWS = 2**16
ColumnNames = Mapping[str, str | Sequence[str]]
REAL, CUT, BANDIT = "real", "cut", "bandit"
ROW = "row number"
"""The key of ``infos`` under which a table's batches say which of its rows they hold."""


@dataclass(frozen=True)
class Layout:
    """
    :param renamed: A table's own names for its columns
    :param ends: REAL vouches for the flags. In a table that has none, it says what each episode's last row is
    :param advice: The columns of each target that the table gives itself
    :param reads_advice: The first of those is made the second part of each observation
    """

    renamed: ColumnNames = field(default_factory=dict)
    ends: str | None = None
    advice: tuple[tuple[str, ...], ...] = ()
    reads_advice: bool = False
    vocabulary: Vocabulary = NUMBERS

    def __post_init__(self) -> None:
        if self.ends is not None:
            check_choice("ends", self.ends, (REAL, CUT, BANDIT))


@dataclass(frozen=True)
class Log:
    """
    :param batches: Reads the log from its beginning, given the observation and action spaces
    :param spaces: Those spaces, if the log knows them
    :param n_rows: If known without reading it all
    :param mid_episode: Whether its first rows may be from the middle of an episode
    """

    batches: Callable[[Space, Space], Iterator[Transitions]]
    spaces: tuple[Space, Space] | None = None
    n_rows: int | None = None
    time_limit: int | None = None
    mid_episode: bool = False
