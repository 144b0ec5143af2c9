"""Tell a log from an env, and open it."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_obi.common.spaces import Space
from sb3_obi.core.metrics import Metric, key_of
from sb3_obi.core.transitions import Transitions
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.sources.logs.base import Log
from sb3_obi.sources.logs.minari_dataset import minari_log
from sb3_obi.sources.logs.replay_buffer import replay_buffer_log

if TYPE_CHECKING:
    import pandas as pd
    from minari import MinariDataset

    from sb3_obi.sources.logs.table_columns import ColumnNames

AnyLog: TypeAlias = "pd.DataFrame | AnyPath | ReplayBuffer | MinariDataset | Transitions"
_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing is of its classes."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_table(source: object) -> bool:
    return is_path(source) or _is_a(source, "pandas", "DataFrame")


def with_metric(columns: "ColumnNames | None", metric: Metric, *sources: object) -> "ColumnNames | None":
    """In a table, a metric's key names a column."""
    key = key_of(metric)
    if key is None or not all(is_log(source) and _is_table(source) for source in sources):
        return columns
    return {**(columns or {}), "metric": key}


def open_as_one(sources: Sequence[Any], columns: "ColumnNames | None") -> Log | None:
    """Tables that share episodes cannot be read apart. None for any other list of logs."""
    if len(sources) < 2 or not all(map(_is_table, sources)):
        return None
    from sb3_obi.sources.logs.table import table_log
    from sb3_obi.sources.logs.table_files import joined, open_table
    from sb3_obi.sources.logs.table_seams import share_episodes

    tables = list(map(open_table, sources))
    return table_log(joined(tables), columns) if share_episodes(tables, columns or {}) else None


def open_part(source: Any, before: Any, columns: "ColumnNames | None") -> Log:
    """One of several logs, which share their groups. An episode may run on from the table ``before``."""
    if not _is_table(source):
        return _required(open_log(source, columns), source)
    from sb3_obi.sources.logs.table import table_log
    from sb3_obi.sources.logs.table_seams import runs_on

    log = table_log(source, columns, is_part=True)
    return replace(log, mid_episode=_is_table(before) and runs_on(before, source, columns or {}))


def _required(log: Log | None, source: object) -> Log:
    if log is None:
        raise TypeError(
            f"a log must be a frame, a path, a replay buffer or a Minari dataset, got {type(source).__name__}"
        )
    return log


def is_log(source: object) -> bool:
    """Without opening it."""
    if isinstance(source, str):
        return Path(source).suffix.lower() in _SUFFIXES or os.path.isfile(source)
    return (
        _is_table(source) or isinstance(source, ReplayBuffer | Transitions) or _is_a(source, "minari", "MinariDataset")
    )


def open_log(source: Any, columns: "ColumnNames | None" = None) -> Log | None:
    """None if ``source`` is no log."""
    if is_log(source) and _is_table(source):
        # Importing pandas takes a while, and training has no use for it.
        from sb3_obi.sources.logs.table import table_log

        return table_log(source, columns)
    if columns is not None:
        raise ValueError("columns applies only to a frame, or a CSV or Parquet file")
    if isinstance(source, ReplayBuffer):
        return replay_buffer_log(source)
    if isinstance(source, Transitions):
        return Log(lambda observation_space, action_space: iter([source]), n_rows=len(source))
    return minari_log(source) if _is_a(source, "minari", "MinariDataset") else None


def read_log(
    source: AnyLog, observation_space: Space, action_space: Space, columns: "ColumnNames | None" = None
) -> Iterator[Transitions]:
    """A frame, CSV or Parquet file, replay buffer or Minari dataset, as batches for ``Evaluator.update``.

    A replay buffer that has wrapped around begins in mid-episode: call ``restart(mid_episode=True)`` first.
    """
    log = open_log(Path(source) if isinstance(source, str) else source, columns)
    return _required(log, source).batches(observation_space, action_space)
