"""Find out whether episodes go on from one table of a log into another.

The rest of an episode must not be taken for the start of a new one. Ids alone do not tell, because each table may
number its episodes afresh, so the steps, the end flags and the observations are compared too.
"""

from collections import deque
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.table_columns import FLAGS, Columns, is_blank, row_hashes
from sb3_obi.sources.logs.table_files import TableSource

_FEW = 0.1
"""The share of repeated ids that may seem to go on by accident, since a table may stop in the middle of an episode."""
_BY_EPISODE = {"first": "min", "last": "max", "ended": "any", "entry": "first", "exit": "last"}


def share_episodes(sources: Sequence[TableSource], layout: Layout) -> bool:
    """Returns whether an id that is in several tables stands for one episode, as when a log is split by date.

    Raises ValueError if nothing shows that, or if the tables must be in time order and are not.
    """
    tables = [Columns(source, layout) for source in sources]
    roles = set.intersection(*(set(columns.names) for columns in tables))
    if "episode" not in roles:
        return False
    spans = [
        _summaries(columns, piece).assign(table=number).groupby(["key", "table"]).agg(_BY_EPISODE)
        for number, columns in enumerate(tables)
        for piece in columns.pieces()
    ]
    if not spans:
        return False
    parts = pd.concat(spans).groupby(["key", "table"]).agg(_BY_EPISODE).reset_index().sort_values(["key", "last"])
    # Each row of ``old`` is an id's part in one table, and the same row of ``new`` is its next part.
    old = parts[parts.duplicated("key", keep="last")].reset_index()
    new = parts[parts.duplicated("key")].reset_index()
    if old.empty:
        return False
    if "step" in roles:
        # Parts that overlap count as going on, so that reading the tables as one names the repeated rows.
        return bool((~old.ended & (old["first"] != new["first"])).mean() > _FEW)
    if not roles & {"next_observation", "terminated"}:
        raise ValueError(
            f"{tables[0].table.name} and the other tables share episode ids, and nothing shows whether those are the "
            "same episodes; name a 'step' column, such as a date, or give each episode its own id"
        )
    if "next_observation" in roles:
        forwards = (old.exit == new.entry) & ~old.ended
        backwards = (new.exit == old.entry) & ~forwards
    else:
        # If no episode ever ends, nothing shows that the ids are those of the same episodes.
        forwards = pd.Series(bool(parts.ended.any()), old.index)
        backwards = old.ended
    if (backwards & ~new.ended).mean() > 1 - _FEW:
        raise ValueError("episodes end in one table and begin in a later one; list the tables in time order")
    return bool((forwards & ~old.ended).mean() > 0.5)


def runs_on(earlier: TableSource, later: TableSource, layout: Layout) -> bool:
    """Returns whether the later table's first row goes on from the earlier one's last. Raises if any other row does."""
    old, new = Columns(earlier, layout), Columns(later, layout)
    pieces = [*deque(old.pieces(), maxlen=1), *islice(new.pieces(), 1)]
    if len(pieces) < 2 or new.is_bandit:
        return False
    tail, head = _summaries(old, pieces[0]), _summaries(new, pieces[1])
    pairs = tail.drop_duplicates("key", keep="last").merge(head.drop_duplicates("key"), on="key")
    at_seam = (pairs.row_x == tail.row.iloc[-1]) & (pairs.row_y == head.row.iloc[0])
    # Away from the seam, an episode can go on only if the earlier table interleaves its episodes.
    interleaved = np.count_nonzero(np.diff(tail.key)) >= tail.key.nunique()
    goes_on = (at_seam | interleaved) & ~pairs.ended_x
    goes_on &= (pairs.exit_x == pairs.entry_y) | (pairs.exit_x == 0) | (pairs.entry_y == 0)
    if old.has_steps and new.has_steps:
        goes_on &= pairs.first_y > pairs.last_x
    new.refuse(
        pairs.row_y[goes_on & ~at_seam].tolist(),
        f"this episode began in the table before, {old.table.name}, among others; give each file whole episodes, or "
        "join the files",
    )
    return bool(goes_on.any())


def _summaries(columns: Columns, piece: pd.DataFrame) -> pd.DataFrame:
    """Returns, for each row of a piece, what is needed to link it to a row of another table.

    "first" and "last" are both its step. "entry" and "exit" are hashes of its observation and next observation. They
    are 0 where those are blank, or if the table has no next observations.
    """

    def hashes(role: str) -> Array | int:
        if "next_observation" not in columns.names:
            return 0
        values = columns.numbers(piece, role, may_be_blank=True)
        return np.where(is_blank(values), 0, row_hashes(values))

    steps = columns.steps(piece)
    flags = [columns.numbers(piece, role, may_be_blank=True) == 1 for role in FLAGS if role in columns.names]
    return pd.DataFrame(
        {
            "row": piece.index,
            "key": columns.keys(piece),
            "first": steps,
            "last": steps,
            "ended": np.any(flags, axis=0),
            "entry": hashes("observation"),
            "exit": hashes("next_observation"),
        }
    )
