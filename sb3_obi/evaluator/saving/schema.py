"""The kinds of field that a file format is declared with.

Loading has two passes. ``check`` goes over the header and the arrays' declared shapes, and returns a function that
builds the value. So a file that does not add up is refused before anything large is read.
"""

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sb3_obi.common.arrays import Array
from sb3_obi.evaluator.saving.archive import Archive

Build = Callable[[], Any]
_MOST_BYTES = 2**32


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


class Scope:
    """What the fields so far have settled: the lengths of named axes, shared values, and the bytes left in budgets."""

    def __init__(self, archive: Archive, budgets: Mapping[str, int]) -> None:
        self.archive = archive
        self.known: ChainMap[str, Any] = ChainMap()
        self.budgets = dict(budgets)

    def spend(self, budget: str, n_bytes: int) -> None:
        self.budgets[budget] -= n_bytes
        require(self.budgets[budget] >= 0, f"its {budget} take more room than they can")


class Field(ABC):
    @abstractmethod
    def encode(self, value: Any, arrays: list[Array]) -> Any:
        """As JSON, with any arrays appended to the list."""

    @abstractmethod
    def check(self, data: Any, scope: Scope) -> Build: ...


@dataclass
class Scalar(Field):
    kind: type
    least: float = -math.inf
    most: float = math.inf

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        return self.kind(value)

    def check(self, data: Any, scope: Scope) -> Build:
        require(
            type(data) is self.kind or (self.kind, type(data)) == (float, int), f"a {self.kind.__name__} is missing"
        )
        require(self.kind is not int or self.least <= data <= self.most, "a number is out of range")
        return lambda: self.kind(data)


TEXT, FLAG, REAL, INTEGER, COUNT = Scalar(str), Scalar(bool), Scalar(float), Scalar(int), Scalar(int, 0, 2**64)


@dataclass
class Numbers(Field):
    """An array.

    :param dtype: None for any real numbers
    :param shape: A name stands for a length that is the same wherever it comes; None for any length
    :param most: The limit on each length that has no name, or whose name is new
    :param valid: A test of the values
    :param budget: What its bytes count against
    """

    dtype: Any
    shape: tuple[int | str | None, ...]
    most: float = math.inf
    tensor: bool = False
    valid: Callable[[Array], Any] | None = None
    budget: str | None = None

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        arrays.append(value.cpu().numpy() if self.tensor else np.asarray(value, self.dtype))
        return {"array": len(arrays) - 1}

    def check(self, data: Any, scope: Scope) -> Build:
        shape, dtype = scope.archive.claim(data["array"])
        self.check_layout(shape, dtype, scope)
        n_bytes = math.prod(shape) * dtype.itemsize
        require(n_bytes <= _MOST_BYTES, "an array is too large")
        if self.budget:
            scope.spend(self.budget, n_bytes)

        def build() -> Array | torch.Tensor:
            array = scope.archive.read(data["array"])
            require(self.valid is None or self.valid(array), "an array holds impossible values")
            return torch.from_numpy(array) if self.tensor else array

        return build

    def check_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any], scope: Scope) -> None:
        require(dtype.kind in "biuf" if self.dtype is None else dtype == self.dtype, "an array has the wrong type")
        for length, wanted in zip(shape, self.shape, strict=True):
            if wanted is None or (isinstance(wanted, str) and wanted not in scope.known):
                require(length <= self.most, "an array is too large")
            if isinstance(wanted, str):
                wanted = scope.known.setdefault(wanted, length)
            require(wanted in (None, length), "its arrays do not fit together")


@dataclass
class Maybe(Field):
    inner: Field

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        return None if value is None else self.inner.encode(value, arrays)

    def check(self, data: Any, scope: Scope) -> Build:
        return (lambda: None) if data is None else self.inner.check(data, scope)


@dataclass
class Items(Field):
    inner: Field
    container: Callable[[Any], Any] = list

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        return [self.inner.encode(item, arrays) for item in value]

    def check(self, data: Any, scope: Scope) -> Build:
        require(isinstance(data, list), "a list is missing")
        builds = [self.inner.check(item, scope) for item in data]
        return lambda: self.container([build() for build in builds])


@dataclass
class Keyed(Field):
    inner: Field
    key: Callable[[Any], Any] = str

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        return {str(key): self.inner.encode(item, arrays) for key, item in value.items()}

    def check(self, data: Any, scope: Scope) -> Build:
        builds = {self.key(key): self.inner.check(item, scope) for key, item in data.items()}
        return lambda: {key: build() for key, build in builds.items()}


@dataclass
class Record(Field):
    """The axes that are first named within a record are its own.

    :param kind: The class, or dict
    :param fields: By their names in the file, which never change within a format
    :param attributes: The attribute that a field goes to, where the code has another name for it
    :param shared: Attributes that are not stored, but take the value of the ``Shared`` field of that name
    :param construct: Makes the object from its attributes, in place of setting them on a bare one
    :param finish: Given the object, works out what is not stored, and tests what shapes cannot
    """

    kind: type
    fields: Mapping[str, Field]
    attributes: Mapping[str, str] = field(default_factory=dict)
    shared: tuple[str, ...] = ()
    construct: Callable[..., Any] | None = None
    finish: Callable[[Any], None] | None = None

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        get = value.__getitem__ if self.kind is dict else value.__getattribute__
        return {name: kind.encode(get(self.attributes.get(name, name)), arrays) for name, kind in self.fields.items()}

    def check(self, data: Any, scope: Scope) -> Build:
        scope.known = scope.known.new_child()
        builds = {self.attributes.get(name, name): kind.check(data[name], scope) for name, kind in self.fields.items()}
        shared = {name: scope.known[name] for name in self.shared}
        scope.known = scope.known.parents

        def build() -> Any:
            values = {name: each() for name, each in builds.items()} | shared
            if self.kind is dict or self.construct:
                return (self.construct or dict)(**values)
            instance: Any = object.__new__(self.kind)
            vars(instance).update(values)
            if self.finish:
                self.finish(instance)
            return instance

        return build


@dataclass
class OneOf(Field):
    """Records by their names in the file. It may be filled in later, for a type that holds itself."""

    options: dict[str, Record] = field(default_factory=dict)

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        for name, record in self.options.items():
            if isinstance(value, record.kind):
                return {"type": name, **record.encode(value, arrays)}
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def check(self, data: Any, scope: Scope) -> Build:
        return self.options[data["type"]].check(data, scope)


@dataclass
class Shared(Field):
    """A small value that is built at once, since the fields after it depend on it.

    :param note: Records in the scope what follows from it
    """

    inner: Field
    note: Callable[[Any, Scope], None]

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        return self.inner.encode(value, arrays)

    def check(self, data: Any, scope: Scope) -> Build:
        value = self.inner.check(data, scope)()
        self.note(value, scope)
        return lambda: value


@dataclass
class AnyShape(Numbers):
    def check_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any], scope: Scope) -> None:
        require(dtype.kind in "biuf", "an array has the wrong type")


@dataclass
class Plain(Field):
    """Numbers, text, arrays and tensors in any lists, tuples and dicts: what a user's policy keeps between steps."""

    budget: str

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray | torch.Tensor):
            tensor = isinstance(value, torch.Tensor)
            return {"tensor" if tensor else "array": AnyShape(None, (), tensor=tensor).encode(value, arrays)["array"]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [self.encode(item, arrays) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[key, self.encode(item, arrays)] for key, item in value.items()]}
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def check(self, data: Any, scope: Scope) -> Build:
        if not isinstance(data, dict):
            return lambda: data
        ((tag, content),) = data.items()
        if tag in ("array", "tensor"):
            return AnyShape(None, (), tensor=tag == "tensor", budget=self.budget).check({"array": content}, scope)
        if tag == "dict":
            return Keyed(self, key=lambda key: key).check(dict(content), scope)
        return Items(self, {"list": list, "tuple": tuple}[tag]).check(content, scope)
