"""Translate between a table's own column names and words, and the numbers on which the estimators work."""

import reprlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_obi.common.arrays import Array

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Words:
    """The labels that a column holds. Each is numbered by its position in ``words``.

    :param are_ordered: Whether the user chose that order, by making the column categorical
    """

    words: tuple[str, ...]
    are_ordered: bool

    @property
    def hold_numbers(self) -> bool:
        """Whether some word is a number, such as a dose, which could be mistaken for a position."""
        return any(word.lstrip("-").replace(".", "").isdigit() for word in self.words)

    def numbers(self, given: Any) -> Array:
        """Returns the number of each given word. Raises ValueError at a word that is not among these."""
        places = {word: place for place, word in enumerate(self.words)}
        # An id or a dose may come back as a float.
        places |= {word.removesuffix(".0") if "." in word else f"{word}.0": place for word, place in places.items()}
        distinct, position = np.unique(np.asarray(given, str), return_inverse=True)
        try:
            return np.array([places[word.strip()] for word in distinct.tolist()], np.int64)[position]
        except KeyError as error:
            raise ValueError(
                f"{reprlib.repr(error.args[0])} is not among the log's {reprlib.repr(self.words)}; "
                "if it is only missing there, make the column a categorical that lists it"
            ) from None

    def spelled(self, numbers: Array) -> Array:
        """Returns the word for each number."""
        return np.array(self.words, object).take(np.round(numbers).astype(np.int64), mode="clip")


@dataclass(frozen=True)
class Vocabulary:
    """The names and words in which a table gives its observations and actions.

    :param names: The names of the observation's columns
    :param observations: The words of each of those columns, or None if it holds numbers
    :param actions: The words of the action's column, or None if it holds numbers
    """

    names: tuple[str, ...] = ()
    observations: tuple[Words | None, ...] = ()
    actions: Words | None = None

    def check_numbered(self, what: str) -> None:
        """Raises if the user has not chosen the numbers of some words. ``what`` names the thing that needs them."""
        for words in (*self.observations, self.actions):
            if words is None or words.are_ordered:
                continue
            raise ValueError(
                f"{what} works on numbers, and nothing says which number {reprlib.repr(words.words[0])} has. Make its "
                "column a pandas Categorical, in that order; or give a policy that knows the words: a "
                "function, a classifier, a Column, or a pandas series or frame with the states as its index"
            )

    def frame(self, observations: Array) -> "pd.DataFrame":
        """Returns observations as a frame with the table's column names and words."""
        import pandas as pd

        columns = zip(self.observations, np.reshape(observations, (len(observations), -1)).T, strict=True)
        spelled = [column if words is None else words.spelled(column) for words, column in columns]
        return pd.DataFrame(dict(zip(self.names, spelled, strict=True)))

    def array(self, observations: Array) -> Array:
        """Returns observations as an array of the same shape, with the table's words."""
        if not any(self.observations):
            return observations
        return self.frame(observations).to_numpy().reshape(np.shape(observations))

    def for_estimator(self, estimator: Any, observations: Array) -> Any:
        """Returns observations as a scikit-learn estimator takes them: as rows, under any names it was fitted with."""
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
"""The vocabulary of an env, or of a log that has neither column names nor words."""
