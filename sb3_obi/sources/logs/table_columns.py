"""Find which columns of a table play which role in a log, such as the reward, and read them as numbers."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, compress, repeat
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.core.metrics import SUCCESS, SUCCESS_KEY
from sb3_obi.policies.vocabulary import Words
from sb3_obi.sources.logs import table_cells
from sb3_obi.sources.logs.base import BANDIT, CUT, REAL, Layout
from sb3_obi.sources.logs.table_files import FILE, HEAD_ROWS, TableSource, open_table

LABELS = ("group", "episode")
FLAGS = ("terminated", "truncated")
ROLES = ("observation", "action", "next_observation", "reward", *FLAGS, "action_prob", "step", *LABELS)
METRIC = "metric"
"""The role of a column that holds the entry of ``info`` which a metric names."""
ADVICE = "advice"
"""The role of the columns that a ``Column`` target names."""
_VECTORS = ("observation", "action", "next_observation", ADVICE)
_OF_EPISODES = {"next_observation", *FLAGS, "step", "episode"}
_SEQUENTIAL = re.compile(r"done|termin|trunc|timeout|episode|traj|step|next|(^|_)(ends?|ended|last|final|t)($|_)")
_MOST_CATEGORIES = 32
"""A column with more distinct values looks like an id. A category, even the day of the month, seldom has more."""
_NEARLY_UNIQUE = 0.9
"""A column with this many distinct values for each row names the rows themselves, and so not episodes."""
_IN_RUNS = 0.6
"""A column looks like an id if this share of its cells repeat the one above, as in episodes of three steps or more."""


def plain(name: str) -> str:
    """Returns a name in lower case, with one underscore for each run of spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_blank(values: Array) -> Array:
    """Returns whether each row of an array holds a NaN."""
    return np.asarray(np.isnan(values).any(axis=tuple(range(1, values.ndim))))


class Columns:
    """A table, with the role of each of its columns. Raises ValueError if the table cannot be read as a log.

    ``names`` maps each role that the table has to its column names: one, or several for a vector or an id.
    ``advice`` holds the column names of each ``Column`` target.
    """

    def __init__(self, source: TableSource, layout: Layout) -> None:
        self.table = open_table(source)
        self.layout = layout
        for role in layout.renamed.keys() - {*ROLES, METRIC}:
            raise ValueError(f"columns maps {role!r}, but its keys must be among {', '.join(ROLES)}")
        self.names = {role: found for role in ROLES if (found := self._find(role, layout.renamed.get(role)))}
        self.metric_key = layout.renamed.get(METRIC)
        if self.metric_key is not None:
            success = self._find(SUCCESS, None) if self.metric_key == SUCCESS_KEY else []
            self.names[METRIC] = success or self._find(METRIC, self.metric_key)
        self.advice = [self._find(ADVICE, names) for names in layout.advice]
        if layout.reads_advice:
            self.names[ADVICE] = self.advice[0]
        if FILE in self.table.header and "episode" in self.names:
            self.names["episode"].append(FILE)
        self.is_bandit = not _OF_EPISODES & self.names.keys()
        self.has_steps = {"step", "episode"} <= self.names.keys()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._check_roles()

    def _find(self, role: str, given: str | Sequence[str] | None) -> list[str]:
        """Returns the columns that ``given``, or else the role, names: a single one, or numbered ones for a vector."""
        if not isinstance(given, str | None):
            if role not in (*_VECTORS, *LABELS) and len(given) != 1:
                raise ValueError(f"columns must map {role!r} to one column, got {list(given)}")
            return [name for single in given for name in self._find(role, str(single))]
        wanted = plain(given or role)
        pattern = re.escape(wanted) + r"(?:_(\d+))?" * (role in _VECTORS)
        found = [name for name in self.table.header if re.fullmatch(pattern, plain(name))]
        if given is not None and not found:
            raise ValueError(f"{self.table.name} has no column {given!r}. Its columns are {self.table.header[:30]}")
        if wanted in map(plain, found):
            if len(found) > 1:
                raise ValueError(f"{self.table.name} has more than one column that could be {wanted!r}; keep one")
            return found
        numbers = [int(plain(name).rpartition("_")[2]) for name in found]
        if sorted(numbers) not in (list(range(len(found))), list(range(1, len(found) + 1))):
            raise ValueError(f"{self.table.name} must number the {wanted}_ columns without gaps, got {sorted(numbers)}")
        return [found[place] for place in np.argsort(numbers)]

    def _check_roles(self) -> None:
        """Raises if a required column is missing, or if the table and ``ends`` do not settle where episodes end."""
        for role in ("observation", "action", "reward"):
            if role not in self.names:
                self._refuse_missing(role)
        ends = self.layout.ends
        if ends == BANDIT and not self.is_bandit:
            found = sorted(_OF_EPISODES & self.names.keys())
            raise ValueError(f"ends='bandit' is for rows that are whole episodes, but {self.table.name} has {found}")
        if "terminated" in self.names or self.is_bandit:
            if ends == CUT:
                raise ValueError(f"ends='cut' is for a table with episodes and no end flag, unlike {self.table.name}")
        elif "episode" not in self.names:
            self._refuse_missing(
                "terminated", "Or name the column that says which episode a row is from, as 'episode'."
            )
        elif ends is None:
            self._refuse_missing(
                "terminated",
                "Or say what each episode's last row is: ends='real' if it really ended there, or ends='cut' if only "
                "the recording did (--ends).",
            )
        if self.is_bandit and ends != BANDIT:
            for name, cells in self.unused.items():
                if _suggests_episodes(cells.dropna()):
                    self._refuse_missing(
                        "terminated",
                        f"Its column {name!r} may be an end flag or an 'episode'. If each row is a whole episode, as "
                        "in a bandit's log, pass ends='bandit' or --ends bandit.",
                    )

    def _refuse_missing(self, role: str, alternative: str = "") -> NoReturn:
        raise ValueError(
            f"{self.table.name} has no column {role!r}. Its columns are {self.table.header[:30]}; "
            f"map another name with columns={{{role!r}: ...}}, or --column {role}=... {alternative}".strip()
        )

    def refuse(self, rows: Any, problem: str) -> None:
        """Raises a ValueError about the first of these row numbers. It does nothing if there are none."""
        if len(rows):
            raise ValueError(f"{self.table.name}, row {rows[0]}: {problem}")

    @cached_property
    def head(self) -> pd.DataFrame:
        """The table's first rows."""
        return next(self.table.pieces(length=HEAD_ROWS), pd.DataFrame(columns=self.table.header))

    @property
    def unused(self) -> pd.DataFrame:
        """The first rows of the columns that have no role."""
        return self.head.drop(columns=list(chain(*self.names.values(), *self.advice)))

    @property
    def has_one_flag(self) -> bool:
        """Whether one column may mark both real ends and time limits, as an old ``done`` does."""
        flag = self.names.get("terminated")
        return flag is not None and self.layout.ends != REAL and self.names.get("truncated", flag) == flag

    @property
    def sharing_words(self) -> list[list[str]]:
        """The sets of columns that use the same words: first the action's, then those of each observed variable."""
        actions = self.names["action"] + [names[0] for names in self.advice if len(names) == 1]
        following = self.names.get("next_observation", [])
        states = [[name, *following[place : place + 1]] for place, name in enumerate(self.names["observation"])]
        return [actions if len(self.names["action"]) == 1 else [], *states]

    def pieces(self) -> Iterator[pd.DataFrame]:
        """Yields the table's pieces, with ids and words kept as text."""
        vocabulary = self.layout.vocabulary
        worded = compress(self.sharing_words, (vocabulary.actions, *vocabulary.observations))
        return self.table.pieces(set(chain(*worded, *(self.names.get(role, ()) for role in LABELS))))

    def keys(self, piece: pd.DataFrame, roles: Sequence[str] = LABELS) -> Array:
        """Returns a hash of each row's ids. By default it identifies the episode within its group."""
        names = [name for role in roles for name in self.names.get(role, ())]
        if not names:
            return np.zeros(len(piece), np.int64)
        return row_hashes(np.column_stack([table_cells.label_hashes(piece[name], self.refuse) for name in names]))

    def steps(self, piece: pd.DataFrame) -> Array:
        """Returns what orders the rows within an episode: the ``step`` column, or zeros to keep them as they come."""
        return self.numbers(piece, "step") if self.has_steps else np.zeros(len(piece))

    def numbers(self, piece: pd.DataFrame, role: str, may_be_blank: Array | bool = False) -> Array:
        """Returns the columns of a role as an array of shape (n,) or (n, components), with NaN for a blank.

        :param may_be_blank: Whether blanks are allowed, in all rows or in each. Any other blank is refused
        """
        values = self.read(piece, role, self.names[role])
        blank = is_blank(values)
        self.refuse(piece.index[blank & ~np.asarray(may_be_blank)], f"{role} is blank or NaN")
        kind = role.removeprefix("next_")
        shape = self._shapes.setdefault(kind, values.shape[1:])
        if values.shape[1:] == shape:
            return values
        self.refuse(piece.index[~blank], f"{role} has the shape {values.shape[1:]}, but the first {kind} has {shape}")
        # A column of lists does not show its shape in a piece where it is all blank.
        return np.full((len(piece), *shape), np.nan)

    def read(self, piece: pd.DataFrame, role: str, names: list[str]) -> Array:
        """Returns these columns side by side, read as the role requires. Unlike ``numbers``, it allows any blank."""
        vocabulary = self.layout.vocabulary
        words = vocabulary.observations if role.endswith("observation") else ()
        if role in ("action", ADVICE) and len(names) == 1:
            words = (vocabulary.actions,)
        parts = list(map(self._read_column, (piece[name] for name in names), repeat(role), chain(words, repeat(None))))
        return parts[0] if len(parts) == 1 else np.column_stack(parts)

    def _read_column(self, cells: table_cells.Cells, role: str, words: Words | None) -> Array:
        if table_cells.holds_lists(cells):
            return table_cells.vectors(cells, self.refuse)
        if words:
            return table_cells.places(cells, words, self.refuse)
        if role == "step" and table_cells.holds_dates(cells):
            return table_cells.dates(cells, self.refuse)
        return table_cells.numbers(cells, self.table.delimiter, self.refuse, role in FLAGS)


def row_hashes(values: Array) -> Array:
    """Returns a 64-bit hash of each row of an array."""
    frame = pd.DataFrame(values.reshape(len(values), -1))
    return pd.util.hash_pandas_object(frame, index=False).to_numpy().view(np.int64)


def _suggests_episodes(cells: table_cells.Cells) -> bool:
    """Returns whether a column is named like an end flag, or has values that repeat as ids do: many, or in runs."""
    if pd.api.types.is_float_dtype(cells) and (cells % 1).any():
        return False
    codes, distinct = pd.factorize(cells.astype(str))
    in_runs = len(distinct) > 2 and np.mean(np.diff(codes) == 0) > _IN_RUNS
    are_many = _MOST_CATEGORIES < len(distinct) < _NEARLY_UNIQUE * len(codes)
    return bool(_SEQUENTIAL.search(plain(str(cells.name))) or in_runs or are_many)
