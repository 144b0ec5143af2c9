"""Pickle an object now, and make deep copies of it later, in this process or another."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

Reducer = Callable[[Any], Any]
"""A function that says how to pickle an object, as ``__reduce__`` does, or returns None for the usual way."""


class Frozen:
    """A pickled object, from which ``thawed`` makes copies.

    Classes are kept as references beside the bytes. If cloudpickle loaded a class from the user's script by value, it
    would replace the methods of the original class.
    """

    def __init__(self, value: object, reducer: Reducer = lambda item: None) -> None:
        places: dict[type, int] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, item: object) -> int | None:
                return places.setdefault(item, len(places)) if isinstance(item, type) else None

            def reducer_override(self, item: Any) -> Any:
                return reducer(item) or super().reducer_override(item)

        buffer = io.BytesIO()
        Pickler(buffer).dump(value)
        self.data, self.classes = buffer.getvalue(), list(places)

    def __getstate__(self) -> tuple[bytes, list[tuple[str, bytes]]]:
        return self.data, [(f"{kind.__module__}:{kind.__qualname__}", cloudpickle.dumps(kind)) for kind in self.classes]

    def __setstate__(self, state: tuple[bytes, list[tuple[str, bytes]]]) -> None:
        self.data = state[0]
        self.classes = [_known(name) or pickle.loads(data) for name, data in state[1]]

    def thawed(self) -> Any:
        """Return a new copy of the object as it was when it was frozen."""
        classes = self.classes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> type:
                return classes[place]

        return Unpickler(io.BytesIO(self.data)).load()


def _known(name: str) -> type | None:
    """Return the class of this name in the running script, if there is one.

    Worker processes know the script as ``__mp_main__``.
    """
    module, _, path = name.partition(":")
    found = getattr(sys.modules["__main__"], path, None) if module in ("__main__", "__mp_main__") else None
    return found if isinstance(found, type) else None
