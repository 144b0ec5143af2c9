"""Where one table of a log ends and the next begins. The rest of an episode must not be taken for a start."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.table_columns import Columns
from sb3_obi.sources.logs.table_files import TableSource, open_table
from sb3_obi.sources.logs.table_order import steps_of
from sb3_obi.sources.logs.table_rows import read_rows

_FEW = 0.1
_SPAN = {"first": "min", "last": "max", "ended": "any", "entry": "first", "exit": "last"}


def share_episodes(sources: Sequence[TableSource], layout: Layout) -> bool:
    """Whether episodes go on from one table in another, as when a log is split by date.

    Tables may also number their episodes afresh. Then an id's steps come twice, or it comes again after it has ended.
    """
    tables = [Columns(open_table(source), layout) for source in sources]
    if not all("episode" in columns.positions for columns in tables):
        return False
    spans = [_spans(columns, piece, number) for number, columns in enumerate(tables) for piece in columns.pieces()]
    if not spans:
        return False
    parts = pd.concat(spans).groupby(["key", "table"]).agg(_SPAN).reset_index().sort_values(["key", "last", "table"])
    earlier, later = parts[parts.duplicated("key", keep="last")], parts[parts.duplicated("key")]
    if earlier.empty:
        return False
    old, new = earlier.reset_index(), later.reset_index()
    # Ids that only seem to clash are let through: reading the tables as one names their rows.
    if all(columns.has_steps for columns in tables):
        return bool((~old.ended & (old["first"] != new["first"])).mean() > _FEW)
    has_links = all("next_observation" in columns.positions for columns in tables)
    if not (has_links or all("terminated" in columns.positions for columns in tables)):
        raise ValueError(
            f"{tables[0].table.name} and the other tables share episode ids, and nothing shows whether those are the "
            "same episodes; name a 'step' column, such as a date, or give each episode its own id"
        )
    if (~new.ended & (new.exit == old.entry) & (old.exit != new.entry if has_links else old.ended)).mean() > 1 - _FEW:
        raise ValueError("episodes end in one table and begin in a later one; list the tables in time order")
    # Where no episode ever ends, nothing shows that the ids are the same episodes'.
    return bool((~old.ended & (old.exit == new.entry)).mean() > 0.5 and (has_links or parts.ended.any()))


def _spans(columns: Columns, piece: pd.DataFrame, table: int) -> pd.DataFrame:
    def hashed(name: str) -> Array | int:
        if "next_observation" not in columns.positions:
            return 0
        values = columns.numbers(piece, name, may_be_blank=True).reshape(len(piece), -1)
        return pd.util.hash_pandas_object(pd.DataFrame(values), index=False).to_numpy()

    steps = steps_of(columns, piece)
    rows = {"key": columns.episode_keys(piece), "table": table, "first": steps, "last": steps}
    rows |= {"ended": columns.ends(piece), "entry": hashed("observation"), "exit": hashed("next_observation")}
    return pd.DataFrame(rows).groupby(["key", "table"]).agg(_SPAN).reset_index()


def runs_on(earlier: TableSource, later: TableSource, layout: Layout) -> bool:
    """Whether the later table's first row carries on from the earlier one's last. Raises if other episodes do."""
    old, new = (Columns(open_table(source), layout) for source in (earlier, later))
    pieces = [*deque(old.pieces(), maxlen=1), *islice(new.pieces(), 1)]
    if len(pieces) < 2 or new.is_bandit:
        return False
    tail, head = read_rows(old, pieces[0]), read_rows(new, pieces[1])
    old_keys, from_end = np.unique(tail["key"][::-1], return_index=True)
    new_keys, first = np.unique(head["key"], return_index=True)
    _, in_old, in_new = np.intersect1d(old_keys, new_keys, return_indices=True)
    last = len(tail["key"]) - 1 - from_end[in_old]
    first = first[in_new]
    at_seam = (from_end[in_old] == 0) & (first == 0)

    # Tables may also number their episodes afresh, so without observations to match, an id alone proves little.
    interleaved = np.count_nonzero(np.diff(tail["key"])) >= len(old_keys)
    follows = at_seam | interleaved
    if "next_observation" in tail and len(last):
        there, here = (x.reshape(len(last), -1) for x in (tail["next_observation"][last], head["observation"][first]))
        follows &= there.shape == here.shape and ((there == here) | np.isnan(there)).all(axis=1)
    if old.has_steps and new.has_steps:
        follows &= steps_of(new, pieces[1])[first] > steps_of(old, pieces[0])[last]
    follows &= (tail["terminated"][last] == 0) & (tail["truncated"][last] == 0)
    if (follows & ~at_seam).any():
        new.refuse(
            head["row"][first[follows & ~at_seam][0]],
            f"this episode began in the table before, {old.table.name}, among others; give each "
            "file whole episodes, or join the files",
        )
    return bool(follows.any())
