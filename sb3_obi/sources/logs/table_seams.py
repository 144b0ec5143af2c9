"""Where one table of a log ends and the next begins. The rest of an episode must not be taken for a start."""

from collections import deque
from itertools import islice

import numpy as np

from sb3_obi.sources.logs.table import filled_pieces, read_rows
from sb3_obi.sources.logs.table_columns import ColumnNames, Columns
from sb3_obi.sources.logs.table_files import TableSource, open_table


def runs_on(earlier: TableSource, later: TableSource, renamed: ColumnNames) -> bool:
    """Whether the later table's first row carries on from the earlier one's last. Raises if other episodes do."""
    old, new = (Columns(open_table(source), renamed) for source in (earlier, later))
    pieces = [*deque(filled_pieces(old), maxlen=1), *islice(filled_pieces(new), 1)]
    if len(pieces) < 2:
        return False
    tail, head = read_rows(old, pieces[0], None), read_rows(new, pieces[1], None)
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
    follows &= (tail["terminated"][last] == 0) & (tail["truncated"][last] == 0)
    if (follows & ~at_seam).any():
        new.refuse(
            head["row"][first[follows & ~at_seam][0]],
            f"this episode began in {old.table.name}, among others; give each file whole episodes, or join the files",
        )
    return bool(follows.any())
