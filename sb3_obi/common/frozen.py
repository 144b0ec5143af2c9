"""A deep copy that can wait, and can be sent to another process."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

Reducer = Callable[[Any], Any]
"""Gives what ``__reduce__`` would for an object that needs its own rule, and otherwise None."""


class Frozen:
    """Classes are kept beside the bytes, since loading one by value would replace the methods of the original."""

    def __init__(self, value: object, reducer: Reducer) -> None:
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
        classes = self.classes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> type:
                return classes[place]

        return Unpickler(io.BytesIO(self.data)).load()


def _known(name: str) -> type | None:
    """The class of this name in the running script, which is ``__mp_main__`` to its worker processes."""
    module, _, path = name.partition(":")
    found = getattr(sys.modules["__main__"], path, None) if module in ("__main__", "__mp_main__") else None
    return found if isinstance(found, type) else None
