"""The names and words in which a table gives its observations and actions. Everything else works on their numbers."""

import reprlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_obi.common.arrays import Array

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Words:
    """A word's number is its place. ``are_ordered``: the user chose those places, as a categorical's."""

    words: tuple[str, ...]
    are_ordered: bool

    @property
    def hold_numbers(self) -> bool:
        return any(word.lstrip("-").replace(".", "").isdigit() for word in self.words)

    def numbers(self, given: Any) -> Array:
        places = {word: place for place, word in enumerate(self.words)}
        # An id or a dose may come back as a float.
        places |= {word.removesuffix(".0") if "." in word else f"{word}.0": place for word, place in places.items()}
        distinct, position = np.unique(np.asarray(given, str), return_inverse=True)
        for word in (word for word in distinct.tolist() if word.strip() not in places):
            raise ValueError(
                f"{reprlib.repr(word)} is not among the log's {reprlib.repr(self.words)}; "
                "if it is only missing there, make the column a categorical that lists it"
            )
        return np.array([places[word.strip()] for word in distinct.tolist()], np.int64)[position]

    def spelled(self, numbers: Array) -> Array:
        return np.array(self.words, object).take(np.round(numbers).astype(np.int64), mode="clip")


@dataclass(frozen=True)
class Vocabulary:
    """
    :param names: Of the observation's columns
    :param observations: For each of those columns its words, or None if it holds numbers
    """

    names: tuple[str, ...] = ()
    observations: tuple[Words | None, ...] = ()
    actions: Words | None = None

    @property
    def words(self) -> list[Words]:
        return list(filter(None, (*self.observations, self.actions)))

    def check_numbered(self, what: str) -> None:
        for words in (words for words in self.words if not words.are_ordered):
            raise ValueError(
                f"{what} works on numbers, and nothing says which number {words.words[0][:40]!r} has. Make its "
                "column a pandas Categorical, in that order; or give a policy that knows the words: a "
                "function, a classifier, a Column, or a pandas series or frame with the states as its index"
            )

    def frame(self, observations: Array) -> "pd.DataFrame":
        import pandas as pd

        columns = zip(self.observations, np.reshape(observations, (len(observations), -1)).T, strict=True)
        spelled = [column if words is None else words.spelled(column) for words, column in columns]
        return pd.DataFrame(dict(zip(self.names, spelled, strict=True)))

    def array(self, observations: Array) -> Array:
        return (
            self.frame(observations).to_numpy().reshape(np.shape(observations))
            if any(self.observations)
            else observations
        )

    def for_estimator(self, estimator: Any, observations: Array) -> Any:
        """As scikit-learn wants them: a row of features for each, under the names that it was fitted with."""
        rows = np.reshape(self.array(observations), (len(observations), -1))
        names = list(getattr(estimator, "feature_names_in_", ()))
        if not names:
            return rows
        if set(names) <= set(self.names):
            return self.frame(observations)[names]
        if set(names) & set(self.names):
            raise ValueError(f"it was fitted on the columns {names}, but the observation's are {list(self.names)}")
        import pandas as pd

        return pd.DataFrame(rows, columns=names)


NUMBERS = Vocabulary()
