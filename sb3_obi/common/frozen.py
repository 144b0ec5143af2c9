"""A deep copy that can wait, and can be sent to another process."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

Reducer = Callable[[Any], Any]
"""Gives what ``__reduce__`` would for an object that needs its own rule, and otherwise None."""


class Frozen:
    """Classes are kept beside the bytes, since loading one by value would replace the methods of the original."""

    def __init__(self, value: Any, reducer: Reducer) -> None:
        places: dict[type, int] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, item: Any) -> int | None:
                return places.setdefault(item, len(places)) if isinstance(item, type) else None

            def reducer_override(self, item: Any) -> Any:
                return reducer(item) or super().reducer_override(item)

        buffer = io.BytesIO()
        Pickler(buffer).dump(value)
        self.data, self.classes = buffer.getvalue(), list(places)

    def thawed(self) -> Any:
        classes = self.classes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> type:
                return classes[place]

        return Unpickler(io.BytesIO(self.data)).load()
