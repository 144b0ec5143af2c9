"""Tell a log from an env, and open it.

The modules that read tables are imported only where they are needed, so that other jobs do not wait for pandas to load.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_obi.common.spaces import Space
from sb3_obi.core.stream.reset_rows import DROPPED, reset_steps
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.sources.logs.base import REAL, ColumnNames, Layout, Log
from sb3_obi.sources.logs.minari_dataset import minari_log
from sb3_obi.sources.logs.replay_buffer import replay_buffer_log

if TYPE_CHECKING:
    import pandas as pd
    from minari import MinariDataset

AnyLog: TypeAlias = "pd.DataFrame | AnyPath | ReplayBuffer | MinariDataset | Transitions"
_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".pq"}


def _is_a(value: object, module: str, name: str) -> bool:
    """Returns whether a value is of the named class, without importing the class's module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_table(source: object) -> bool:
    """Returns whether a log is a frame, a path or an opened table."""
    return (
        is_path(source) or _is_a(source, "pandas", "DataFrame") or _is_a(source, f"{__package__}.table_files", "Table")
    )


def is_log(source: object) -> bool:
    """Returns whether a source is a log rather than an env, without opening it."""
    if isinstance(source, str):
        return bool(_SUFFIXES.intersection(Path(source.lower()).suffixes)) or os.path.isfile(source)
    return (
        is_table(source)
        or isinstance(source, ReplayBuffer | Transitions | Log)
        or _is_a(source, "minari", "MinariDataset")
    )


def with_vocabulary(sources: Sequence[Any], layout: Layout) -> Layout:
    """Returns the layout with the names and words of those logs that are tables."""
    if not (tables := list(filter(is_table, sources))):
        return layout
    from sb3_obi.sources.logs.survey import vocabulary_of

    return replace(layout, vocabulary=vocabulary_of(tables, layout))


def as_one_table(sources: Sequence[Any], layout: Layout, always: bool) -> Any:
    """Returns the logs joined into one table if they share episodes, and None if they can be read separately.

    :param always: Whether to join them even if they share no episodes. They must then all be tables
    """
    if not all(map(is_table, sources)):
        if always:
            raise ValueError("a Column, propensity_model and evaluate_learner need one log, or a list of tables")
        return None
    from sb3_obi.sources.logs.table_files import joined, open_table
    from sb3_obi.sources.logs.table_seams import share_episodes

    tables = list(map(open_table, sources))
    shared = len(tables) > 1 and share_episodes(tables, layout)
    return joined(tables, apart=not shared) if shared or always else None


def open_part(source: Any, before: Any, layout: Layout) -> Log:
    """Opens one of several logs, which may share their groups.

    :param before: The log before it, or None. If both are tables, an episode may go on from that one into this
    """
    if not is_table(source):
        return open_log(source, layout)
    from sb3_obi.sources.logs.table import table_log
    from sb3_obi.sources.logs.table_seams import runs_on

    log = table_log(source, layout, is_part=True)
    return replace(log, mid_episode=is_table(before) and runs_on(before, source, layout))


def open_log(source: Any, layout: Layout) -> Log:
    """Opens a log of any kind."""
    if is_table(source):
        from sb3_obi.sources.logs.table import table_log

        return table_log(source, layout)
    if not is_log(source):
        raise TypeError(
            f"a log must be a frame, a path, a replay buffer or a Minari dataset, got {type(source).__name__}"
        )
    if layout.renamed or layout.advice or layout.ends not in (None, REAL):
        raise ValueError(
            "columns, a Column, and ends other than 'real' apply only to a frame, or a CSV or Parquet file"
        )
    if isinstance(source, Transitions):
        log = Log(lambda *both: iter([_without_reset_rows(source, *both)]), n_rows=len(source))
    elif isinstance(source, ReplayBuffer):
        log = replay_buffer_log(source)
    else:
        log = source if isinstance(source, Log) else minari_log(source)
    if layout.ends != REAL:
        return log
    return replace(
        log, batches=lambda *both: (replace(b, one_flag=False, from_a_file=False) for b in log.batches(*both))
    )


def _without_reset_rows(transitions: Transitions, observation_space: Space, action_space: Space) -> Transitions:
    """Returns the transitions without the dummy steps that only reset a vector env."""
    found = reset_steps(transitions.checked(observation_space, action_space))
    return replace(transitions[~found], remarks=(*transitions.remarks, DROPPED)) if found.any() else transitions


def read_log(
    source: AnyLog,
    observation_space: Space,
    action_space: Space,
    columns: ColumnNames | None = None,
    ends: str | None = None,
) -> Iterator[Transitions]:
    """Reads a frame, CSV or Parquet file, replay buffer or Minari dataset as batches for ``Evaluator.update``.

    A replay buffer that has wrapped around begins in mid-episode: call ``restart(mid_episode=True)`` first.
    Words must be in categorical columns, and are numbered as their categories are.
    """
    layout = with_vocabulary([source], Layout(columns or {}, ends))
    layout.vocabulary.check_numbered("read_log")
    return open_log(source, layout).batches(observation_space, action_space)
