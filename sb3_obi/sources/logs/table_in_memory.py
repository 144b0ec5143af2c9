"""A table as a frame, for the user's own code to learn from."""

from dataclasses import replace

import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.table_columns import Columns
from sb3_obi.sources.logs.table_files import FILE, Table, TableSource, open_table


def loaded(source: TableSource) -> tuple[pd.DataFrame, Table]:
    """The frame, and a table whose row numbers are places in it."""
    table = open_table(source)
    if isinstance(source, pd.DataFrame):
        return source, table
    frame = pd.concat(table.pieces([], None)).iloc[:, : len(table.header)].set_axis(table.header, axis=1)
    frame = frame.dropna(how="all", subset=[name for name in table.header if name != FILE], ignore_index=True)
    return frame.drop(columns=FILE, errors="ignore"), replace(open_table(frame), delimiter=table.delimiter)


def by_row(table: Table, layout: Layout, step_rows: Array, of_steps: Array) -> Array:
    """A row that is no step, such as one with only an outcome, is as its episode's are. NaN if that has none."""
    columns = Columns(table, layout)
    keys = pd.concat(pd.Series(columns.episode_keys(piece), piece.index) for piece in columns.pieces())
    values = pd.Series(of_steps, step_rows).reindex(keys.index).groupby(keys).ffill().groupby(keys).bfill()
    return values.reindex(range(table.n_rows or 0)).to_numpy()
