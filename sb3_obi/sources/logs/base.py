"""The two types that all readers share: an opened ``Log``, and the ``Layout`` that says how to read it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sb3_obi.common.arrays import check_choice
from sb3_obi.common.spaces import Space
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.policies.vocabulary import NUMBERS, Vocabulary

BATCH_ROWS = 2**16
"""The rows that are read at a time: enough that the fixed cost of each pandas call is small beside its work."""
BATCH_BYTES = 2**24
"""The most data that a reader gathers at a time, so that its memory does not grow with the log."""
ColumnNames = Mapping[str, str | Sequence[str]]
REAL, CUT, BANDIT = "real", "cut", "bandit"
ROW = "row number"
"""The key of ``infos`` under which a table's batches give the row that each step came from."""


@dataclass(frozen=True)
class Layout:
    """The options that say how a log is to be read.

    :param renamed: The table's own names for its columns, by role, such as ``{"reward": "payoff"}``
    :param ends: The user's ``ends``. In a table with no end flag it says what each episode's last row is. In any other
        log, ``REAL`` states that no terminated end is a time limit
    :param advice: The column names of each ``Column`` target
    :param reads_advice: Whether the first of those targets' columns become the second part of each observation
    :param vocabulary: The names of the observation's columns, and the words that stand for states and actions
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
    """Recorded transitions, which can be read any number of times.

    :param batches: Reads the log from its beginning, given the observation and action spaces
    :param spaces: The observation and action spaces, if the log records them
    :param n_rows: The number of rows, if it is known without reading them all
    :param time_limit: The most steps that an episode can have, if the log records it
    :param mid_episode: Whether the first rows may be from the middle of an episode
    """

    batches: Callable[[Space, Space], Iterator[Transitions]]
    spaces: tuple[Space, Space] | None = None
    n_rows: int | None = None
    time_limit: int | None = None
    mid_episode: bool = False
