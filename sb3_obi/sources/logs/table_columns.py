"""Find a log's columns in a table."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from sb3_obi.common.arrays import Array
from sb3_obi.core.metrics import SUCCESS, SUCCESS_KEY
from sb3_obi.policies.vocabulary import Words
from sb3_obi.sources.logs import table_cells
from sb3_obi.sources.logs.base import BANDIT, CUT, REAL, Layout
from sb3_obi.sources.logs.table_files import FILE, Table

LABELS, FLAGS = ("group", "episode"), ("terminated", "truncated")
COLUMNS = ("observation", "action", "next_observation", "reward", *FLAGS, "action_prob", "step", *LABELS)
METRIC, ADVICE = "metric", "advice"
"""For a column that stands in for an entry of ``info``, which is named by its key; and for a target's."""
_VECTORS = ("observation", "action", "next_observation", ADVICE)
_OF_EPISODES = {"next_observation", *FLAGS, "step", "episode"}
_SEQUENTIAL = re.compile(r"done|termin|trunc|timeout|episode|traj|step|next|(^|_)(ends?|ended|last|final|t)($|_)")
_MOST_KINDS = 32
KEY = "key"
"""A column in which a piece may keep its episodes' keys."""


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Columns:
    """``positions`` maps each of ``COLUMNS`` that the table has to one position, or to several for a vector or key."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table, self.layout, renamed = table, layout, layout.renamed
        self.key = renamed.get(METRIC)
        for name in renamed.keys() - {*COLUMNS, METRIC}:
            raise ValueError(f"columns maps {name!r}, but its keys must be among {', '.join(COLUMNS)}")
        self.positions = {name: found for name in COLUMNS if (found := self._find(name, renamed.get(name)))}
        if self.key is not None:
            plain_name = self._find(SUCCESS, None) if self.key == SUCCESS_KEY else []
            self.positions[METRIC] = plain_name or self._find(METRIC, self.key)
        self.advice = [self._find(ADVICE, names) for names in layout.advice]
        if layout.reads_advice:
            self.positions[ADVICE] = self.advice[0]
        if FILE in table.header and "episode" in self.positions:
            self.positions["episode"].append(table.header.index(FILE))
        self.is_bandit = not _OF_EPISODES & self.positions.keys()
        for name in ("observation", "action", "reward"):
            if name not in self.positions:
                self._lacks(name, "")
        self._check_ends()

    def _lacks(self, name: str, otherwise: str) -> NoReturn:
        raise ValueError(
            f"{self.table.name} has no column {name!r}. Its columns are {self.table.header[:30]}; "
            f"map another name with columns={{{name!r}: ...}}, or --column {name}=... {otherwise}".strip()
        )

    def _check_ends(self) -> None:
        ends = self.layout.ends
        if ends == BANDIT and not self.is_bandit:
            found = sorted(_OF_EPISODES & self.positions.keys())
            raise ValueError(f"ends='bandit' is for rows that are whole episodes, but {self.table.name} has {found}")
        if "terminated" in self.positions or self.is_bandit:
            if ends == CUT:
                raise ValueError(f"ends='cut' is for a table with episodes and no end flag, unlike {self.table.name}")
        elif "episode" not in self.positions:
            self._lacks("terminated", "Or name the column that says which episode a row is from, as 'episode'.")
        elif ends is None:
            self._lacks(
                "terminated",
                "Or say what each episode's last row is: ends='real' if it really ended there, or ends='cut' if only "
                "the recording did (--ends).",
            )
        if self.is_bandit and ends != BANDIT and (name := self._sign_of_episodes()):
            self._lacks(
                "terminated",
                f"Its column {name!r} may be an end flag or an 'episode'. If each row is a whole episode, as in a "
                "bandit's log, pass ends='bandit' or --ends bandit.",
            )

    @property
    def unused(self) -> list[int]:
        used = {position for positions in (*self.positions.values(), *self.advice) for position in positions}
        return [position for position in range(len(self.table.header)) if position not in used]

    def _sign_of_episodes(self) -> str | None:
        """An unused column that is named like a flag, or whose values repeat as ids do: many of them, or in runs."""
        for position in self.unused:
            name = self.table.header[position]
            cells = self.head[position].dropna()
            if pd.api.types.is_float_dtype(cells) and (cells % 1).any():
                continue
            codes = pd.factorize(cells.astype(str))[0]
            n_kinds = codes.max(initial=0) + 1
            in_runs = n_kinds > 2 and np.mean(np.diff(codes) == 0) > 0.6
            if _SEQUENTIAL.search(plain(name)) or in_runs or _MOST_KINDS < n_kinds < 0.9 * len(codes):
                return name
        return None

    def _find(self, name: str, given: str | Sequence[str] | None) -> list[int]:
        if given is not None and not isinstance(given, str):
            if name not in (*_VECTORS, *LABELS) and len(given) != 1:
                raise ValueError(f"columns must map {name!r} to one column, got {list(given)}")
            return [position for single in given for position in self._find(name, str(single))]
        header = [plain(column) for column in self.table.header]
        wanted = plain(given or name)
        numbered = [re.fullmatch(rf"{re.escape(wanted)}_(\d+)", column) for column in header]
        components = sorted((int(match[1]), position) for position, match in enumerate(numbered) if match)
        whole = [position for position, column in enumerate(header) if column == wanted]
        numbers = [number for number, _ in components] if name in _VECTORS else []
        if len(whole) > 1 or (whole and numbers):
            raise ValueError(f"{self.table.name} has more than one column that could be {wanted!r}; keep one")
        if numbers and numbers != list(range(min(numbers[0], 1), min(numbers[0], 1) + len(numbers))):
            raise ValueError(f"{self.table.name} must number the {wanted}_ columns without gaps, got {numbers}")
        found = [position for _, position in components] if numbers else whole
        if given is not None and not found:
            raise ValueError(f"{self.table.name} has no column {given!r}. Its columns are {self.table.header[:30]}")
        return found

    @cached_property
    def head(self) -> pd.DataFrame:
        return next(self.table.pieces([], 2000), pd.DataFrame(columns=range(len(self.table.header))))

    def pieces(self) -> Iterator[pd.DataFrame]:
        """Without the rows that are all blank."""
        vocabulary = self.layout.vocabulary
        texts = [position for name in LABELS for position in self.positions.get(name, ())]
        texts += [
            p
            for name, found in self.positions.items()
            for p, words in zip(found, self._words(name), strict=False)
            if words
        ]
        for piece in self.table.pieces(
            texts + [p for p, *rest in self.advice if vocabulary.actions and not rest], None
        ):
            if piece[self.positions["reward"][0]].isna().any():
                piece = piece.dropna(how="all", subset=[p for p, name in enumerate(self.table.header) if name != FILE])
            if len(piece):
                yield piece

    @property
    def has_one_flag(self) -> bool:
        """For both real ends and time limits."""
        flag = self.positions.get("terminated")
        return flag is not None and self.layout.ends != REAL and self.positions.get("truncated") in (None, flag)

    @property
    def has_steps(self) -> bool:
        return {"step", "episode"} <= self.positions.keys()

    def ends(self, piece: pd.DataFrame) -> Array:
        flags = [self.numbers(piece, name, may_be_blank=True) == 1 for name in FLAGS if name in self.positions]
        return np.asarray(np.any([np.zeros(len(piece), bool), *flags], axis=0))

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise ValueError(f"{self.table.name}, row {row}: {problem}")

    def hashed(self, piece: pd.DataFrame, name: str) -> Array:
        """A number for each row's label, which may span several columns."""
        hashes = np.zeros(len(piece), np.uint64)
        for position in self.positions.get(name, ()):
            codes, distinct = pd.factorize(piece[position])
            if codes.min() < 0:
                self.refuse(piece.index[codes < 0][0], f"{name} is blank")
            labels = distinct.astype(str).str.replace(r"\s+", " ", regex=True).str.strip()
            # A blank anywhere in a file turns its whole numbers into floats.
            labels = labels.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
            hashes = (
                hashes * np.uint64(1_000_003) + pd.util.hash_array(labels.to_numpy(object), categorize=False)[codes]
            )
        return hashes

    def episode_keys(self, piece: pd.DataFrame) -> Array:
        """Episodes may be numbered afresh in each group."""
        if KEY in piece:
            return piece[KEY].to_numpy()
        return np.asarray(self.hashed(piece, "group") * np.uint64(2**31 - 1) + self.hashed(piece, "episode"))

    def numbers(self, piece: pd.DataFrame, name: str, may_be_blank: Array | bool = False) -> Array:
        """(n,), or (n, components). A blank is NaN."""
        words = self._words(name)
        parts = [
            self.read(piece[p], name, words[i] if i < len(words) else None) for i, p in enumerate(self.positions[name])
        ]
        values = parts[0] if len(parts) == 1 else np.column_stack(parts)
        blank = np.isnan(values).reshape(len(values), -1).any(axis=1) & ~np.asarray(may_be_blank)
        if blank.any():
            self.refuse(piece.index[blank][0], f"{name} is blank or NaN")
        return values

    def _words(self, name: str) -> tuple[Words | None, ...]:
        if name in ("action", ADVICE):
            return (self.layout.vocabulary.actions,) * (len(self.positions[name]) == 1)
        return self.layout.vocabulary.observations if name in _VECTORS else ()

    def read(self, cells: "pd.Series[Any]", name: str, words: Words | None) -> Array:
        header = self.table.header[cells.name]  # type: ignore[call-overload]
        if words and not any(isinstance(cell, list | tuple | np.ndarray) for cell in cells[:1]):
            return table_cells.places(cells, header, words, self.refuse)
        if name == "step" and table_cells.are_dates(cells[:100]):
            return table_cells.seconds(cells, header, self.refuse)
        return table_cells.numbers(cells, header, self.table.delimiter, self.refuse, name in FLAGS)
