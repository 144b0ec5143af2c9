"""Load a whole table as a frame, for the user's own code to learn from."""

from dataclasses import replace

import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.table_columns import Columns
from sb3_obi.sources.logs.table_files import FILE, Table, TableSource, open_table


def loaded(source: TableSource) -> tuple[pd.DataFrame, Table]:
    """Returns a table's rows as a frame, and as a table whose row numbers are positions in that frame."""
    table = open_table(source)
    if isinstance(source, pd.DataFrame):
        return source, table
    frame = pd.concat(list(table.pieces()) or [pd.DataFrame(columns=table.header)], ignore_index=True)
    return frame.drop(columns=FILE, errors="ignore"), replace(open_table(frame), delimiter=table.delimiter)


def by_row(table: Table, layout: Layout, step_rows: Array, values: Array) -> Array:
    """Returns a value for each row of a loaded table, given those of the rows that are steps.

    Any other row, such as one with only an outcome, takes the value of its episode, or NaN if that has no steps.
    """
    columns = Columns(table, layout)
    keys = pd.concat(pd.Series(columns.keys(piece), piece.index) for piece in columns.pieces())
    filled = pd.Series(values, step_rows).reindex(keys.index).groupby(keys).ffill().groupby(keys).bfill()
    return filled.reindex(range(table.n_rows or 0)).to_numpy()
