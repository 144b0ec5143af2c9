"""Pydantic types for the two things in a saved file that pydantic does not know: arrays and the package's objects.

One declaration serves both directions. To save, a state is validated with a list as the context, which collects the
arrays, and the result is the JSON header. To load, the header is validated twice with a ``Reader`` as the context. The
first pass checks every field and every array's declared shape, and the second reads the arrays and builds the objects.
So a file whose sizes do not agree is refused before anything large is read.
"""

import math
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field, TypeAdapter, WrapValidator
from typing_extensions import TypedDict

from sb3_obi.common.arrays import Array, numeric
from sb3_obi.evaluator.saving.archive import Archive, member_name

Function = Callable[..., Any]
Type = Any
"""Anything that pydantic takes as a type annotation."""

_MOST_ARRAY_BYTES = 2**32
"""No estimator keeps a larger array: the largest, a table of counts, stops at half of this."""
MOST_OTHER_BYTES = 2**28
"""The budget for all the arrays whose size follows from nothing else in the file, such as a policy's own state."""
OTHER = "other arrays"
MISMATCH = "its arrays do not fit together"

# Pydantic would convert a NumPy integer through a float, which rounds a 64-bit hash.
Integer = Annotated[int, BeforeValidator(lambda value: int(value) if isinstance(value, np.integer) else value)]
Count = Annotated[Integer, Field(ge=0, le=2**64)]


def require(condition: object, problem: str) -> None:
    """Raise a ValueError unless the condition holds."""
    if not condition:
        raise ValueError(problem)


@cache
def _adapter(kind: Type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def convert(kind: Type, value: Any, context: "Reader | list[Array]") -> Any:
    """Validate a value as this type. That saves it if the context is a list, and loads it if it is a ``Reader``."""
    return _adapter(kind).validate_python(value, context=context, by_name=True)


@dataclass
class Reader:
    """The state of one pass over a header.

    :param known: What earlier fields have fixed, by name: the lengths of axes, and values such as the settings
    :param budgets: The bytes that each group of arrays may still take
    :param used: The arrays met so far. None may be used twice, or a small file could fill the memory with copies
    :param builds: Whether arrays are read and objects are built, as in the second pass
    """

    archive: Archive
    known: ChainMap[str, Any]
    budgets: dict[str, int]
    used: set[str]
    builds: bool


def load(kind: Type, data: Any, archive: Archive, known: dict[str, Any]) -> Any:
    """Check part of a header, then build its value.

    :param known: As for ``Reader``. Whatever the data fix for the whole file is added to it
    """
    for builds in (False, True):
        value = convert(kind, data, Reader(archive, ChainMap(known), {OTHER: MOST_OTHER_BYTES}, set(), builds))
    return value


def custom(save: Function, read: Function, inner: Type = Any) -> Type:
    """Return a type that is saved by ``save(value, arrays, handler)`` and loaded by ``read(data, reader, handler)``.

    :param inner: The type that ``handler`` validates its argument as
    """

    def validate(value: Any, handler: Function, info: Any) -> Any:
        if not isinstance(info.context, Reader):
            return save(value, info.context, handler)
        try:
            return read(value, info.context, handler)
        except ValueError as error:
            # After a ValueError pydantic goes on to collect the others, and a hostile header can hold millions.
            raise RuntimeError("a field is invalid") from error

    return Annotated[inner, WrapValidator(validate)]


@dataclass
class ArrayRule:
    """What an array must be. The header holds ``{"array": its number}``, or after a migration the array itself.

    :param dtype: None for any real numbers
    :param shape: Each axis is a length, a name for a length that must be the same wherever it comes, or None for any
        length. With no axes given, any shape will do
    :param most: The limit on each length that is None, or whose name is new
    :param tensor: Whether it is loaded as a torch tensor
    :param valid: A test of the values
    :param budget: The budget that its bytes count against
    :param may_be_empty: Whether it may have no rows at all, whatever its first axis should be
    """

    dtype: Any = None
    shape: tuple[int | str | None, ...] = ()
    most: float = math.inf
    tensor: bool = False
    valid: Function | None = None
    budget: str | None = None
    may_be_empty: bool = False

    def save(self, value: Any, arrays: list[Array], handler: object = None) -> dict[str, int]:
        arrays.append(np.asarray(value.numpy(force=True) if self.tensor else value, self.dtype))
        return {"array": len(arrays) - 1}

    def read(self, data: Any, reader: Reader, handler: object = None) -> Any:
        if isinstance(data, np.ndarray):
            self._check(data.shape, data.dtype, reader)
        else:
            name = member_name(data)
            require(name not in reader.used, "an array is used twice")
            reader.used.add(name)
            self._check(*reader.archive.layout(name), reader)
        if not reader.builds:
            return None
        values = data if isinstance(data, np.ndarray) else reader.archive.array(name)
        require(self.valid is None or self.valid(values), "an array holds impossible values")
        return torch.from_numpy(values) if self.tensor else values

    def _check(self, shape: tuple[int, ...], dtype: np.dtype[Any], reader: Reader) -> None:
        # ``str`` leaves out the names within a structured dtype, some of which NumPy's reader of headers garbles.
        is_right = dtype.kind in "biuf" if self.dtype is None else dtype.str == np.dtype(self.dtype).str
        require(is_right, "an array has the wrong type")
        axes = list(self.shape or [None] * len(shape))
        if self.may_be_empty and not shape[0]:
            axes[0] = 0
        for length, wanted in zip(shape, axes, strict=True):
            if isinstance(wanted, int) or wanted in reader.known:
                require(length == reader.known.get(wanted, wanted), MISMATCH)  # type: ignore[arg-type]
            else:
                require(length <= self.most, "an array is too large")
                if wanted:
                    reader.known[wanted] = length
        n_bytes = math.prod(shape) * dtype.itemsize
        require(n_bytes <= _MOST_ARRAY_BYTES, "an array is too large")
        if self.budget:
            reader.budgets[self.budget] -= n_bytes
            require(reader.budgets[self.budget] >= 0, f"its {self.budget} take more room than they can")


def array(*shape: int | str | None, dtype: Any = np.float64, **options: Any) -> Type:
    """Return the type of an array, with the options of ``ArrayRule``."""
    rule = ArrayRule(dtype, shape, **options)
    return custom(rule.save, rule.read)


def record(kind: type, build: Function | None = None, /, **fields: Type) -> Type:
    """Return the type of an object, or of a dict, that is saved as these attributes or keys.

    An axis that is first named within a record is local to that record.

    :param build: Makes the object from the fields as keywords. By default ``kind`` itself
    """

    def save(value: Any, arrays: list[Array], handler: Function) -> Any:
        return handler(value if kind is dict else {name: getattr(value, name) for name in fields})

    def read(data: Any, reader: Reader, handler: Function) -> Any:
        reader.known = reader.known.new_child()
        values = handler(data)
        reader.known = reader.known.parents
        return (build or kind)(**values) if reader.builds else values

    return Annotated[custom(save, read, TypedDict(kind.__name__, fields)), kind]  # type: ignore[operator]


def attributes(kind: type, finish: Function | None = None, /, **fields: Type) -> Type:
    """Return a ``record`` that is loaded as pickle would load it: by setting attributes, without ``__init__``.

    :param finish: Called with the new object, to test what shapes cannot and to work out what is not saved
    """

    def build(**values: Any) -> Any:
        instance: Any = object.__new__(kind)
        vars(instance).update(values)
        if finish:
            finish(instance)
        return instance

    return record(kind, build, **fields)


def one_of(options: dict[str, Type]) -> Type:
    """Return the union of some records, told apart by their keys here. A recursive type may fill them in later."""

    def save(value: Any, arrays: list[Array], handler: Function) -> Any:
        for name, option in options.items():
            if isinstance(value, option.__metadata__[-1]):
                return {"type": name} | convert(option, value, arrays)
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    return custom(save, lambda data, reader, _: convert(options[data["type"]], data, reader))


def needed_early(kind: Type, note: Callable[[Any, Reader], None]) -> Type:
    """Return the type of a small value that is built in the first pass too, since later fields depend on it.

    :param note: Adds to the reader what follows from the value
    """

    def read(data: Any, reader: Reader, handler: Function) -> Any:
        value = convert(kind, data, replace(reader, builds=True))
        note(value, reader)
        return value

    return custom(lambda value, arrays, _: convert(kind, value, arrays), read)


def shared(name: str) -> Type:
    """Return the type of a field that is not saved, but is loaded as the value that the reader knows by this name."""
    kind = custom(lambda *_: None, lambda _, reader, __: reader.known[name])
    return Annotated[kind, Field(default=None, validate_default=True)]


def _save_plain(value: Any, arrays: list[Array], handler: object = None) -> Any:
    match value:
        case np.generic():
            return value.item()
        case None | int() | float() | str():
            return value
        case np.ndarray() | torch.Tensor():
            arrays.append(numeric("a policy's state", value))
            return {"tensor" if torch.is_tensor(value) else "array": len(arrays) - 1}
        case list() | tuple():
            return {"list" if isinstance(value, list) else "tuple": [_save_plain(item, arrays) for item in value]}
        case dict():
            return {"dict": [[key, _save_plain(item, arrays)] for key, item in value.items()]}
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def _read_plain(data: Any, reader: Reader, handler: object = None) -> Any:
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in ("array", "tensor"):
        return ArrayRule(tensor=tag == "tensor", budget=OTHER).read({"array": content}, reader)
    if tag == "dict":
        return {key: _read_plain(item, reader) for key, item in content}
    return {"list": list, "tuple": tuple}[tag](_read_plain(item, reader) for item in content)


PLAIN = custom(_save_plain, _read_plain)
"""Numbers, text, arrays and tensors in any lists, tuples and dicts, such as a user's policy keeps between steps."""
