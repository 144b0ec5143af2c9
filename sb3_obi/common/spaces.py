"""Store a batch from any Gymnasium space as one NumPy array, and number the elements of finite spaces.

Such an array is called *packed*. Dict and Tuple batches become structured arrays, so that slicing, joining and saving
need no special case.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from sb3_obi.common.arrays import Array, finite, whole_numbers

Space = spaces.Space[Any]
Batch = Any
"""Several elements of a space, stacked along a first axis: an array, or a dict or tuple of batches."""
Index = int | slice | Array | list[int] | tuple[int, ...]

MOST_BATCH_ROWS = 4096
"""The rows that are recorded, or passed through a network, at a time. So many hide the overhead of a call."""
_MOST_BATCH_BYTES = 2**22
"""The size of one batch of observations, which limits the memory that images take."""
_LEAVES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)


def map_batch(function: Callable[..., Any], *batches: Batch) -> Batch:
    """Apply a function to the matching arrays of batches that have the same structure."""
    first = batches[0]
    if isinstance(first, dict):
        return {key: map_batch(function, *(batch[key] for batch in batches)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_batch(function, *parts) for parts in zip(*batches, strict=True))
    return function(*batches)


def take(batch: Batch, rows: Index) -> Batch:
    """Return the given rows of a batch."""
    return map_batch(lambda part: part[rows], batch)


def length(batch: Batch) -> int:
    """Return the number of rows in a batch."""
    if isinstance(batch, dict):
        return length(tuple(batch.values()))
    return length(batch[0]) if isinstance(batch, tuple) else len(batch)


def check_supported(name: str, space: object) -> None:
    """Raise unless ``space`` is a Gymnasium space that can be packed."""
    if not isinstance(space, spaces.Space):
        raise TypeError(f"{name} must be a Gymnasium space, got {type(space).__name__}")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for _, part in _parts(space):
            check_supported(name, part)
    elif not isinstance(space, _LEAVES):
        raise ValueError(
            f"{name} holds an unsupported {type(space).__name__} space; "
            "use Discrete, MultiDiscrete, MultiBinary, Box, or a Dict or Tuple of them"
        )


def _parts(space: Any) -> list[tuple[Any, Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def are_alike(first: object, second: object) -> bool:
    """Return whether two spaces are equal, ignoring the dtypes of discrete spaces, which packing does not keep."""
    if isinstance(first, spaces.Dict | spaces.Tuple) and type(first) is type(second):
        ours, theirs = dict(_parts(first)), dict(_parts(second))
        return ours.keys() == theirs.keys() and all(are_alike(ours[key], theirs[key]) for key in ours)
    if isinstance(first, spaces.Discrete | spaces.MultiDiscrete) and type(first) is type(second):
        return np.array_equal(limits(first), limits(second))
    return bool(first == second)


def leaves(space: Space, packed: Array) -> Iterator[tuple[Space, Array]]:
    """Yield each space within ``space`` that is not a Dict or Tuple, with its part of a packed batch."""
    if isinstance(space, _LEAVES):
        yield space, packed
    else:
        for key, part in _parts(space):
            yield from leaves(part, packed[str(key)])


def limits(leaf: Any) -> tuple[Any, Any]:
    """Return the least and the greatest value of each component of a space that is not a Dict or Tuple."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiBinary):
        return 0, 1
    return leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1


def _dtype(space: Space) -> np.dtype[Any]:
    if isinstance(space, _LEAVES):
        return np.dtype((space.dtype if isinstance(space, spaces.Box) else np.int64, space.shape or ()))
    return np.dtype([(str(key), _dtype(part)) for key, part in _parts(space)])


def row_bytes(space: Space) -> int:
    """Return the size of one packed element."""
    return _dtype(space).itemsize


def rows_per_batch(space: Space) -> int:
    """Return how many elements of a space to handle at a time."""
    return max(1, min(MOST_BATCH_ROWS, _MOST_BATCH_BYTES // row_bytes(space)))


def _is_countable(leaf: Space) -> bool:
    """Return whether a space counts as finite. A Box of up to 32 integers does, and an image does not."""
    return not isinstance(leaf, spaces.Box) or (leaf.dtype.kind != "f" and math.prod(leaf.shape) <= 32)


def pack(name: str, space: Space, batch: Batch) -> Array:
    """Check a batch against its space, and return it as one array, which may share its memory."""
    if isinstance(space, _LEAVES):
        array, shape = finite(name, batch), space.shape or ()
        if array.shape == (0,):
            array = array.reshape(0, *shape)
        if array.shape[1:] == (1,) and not shape:
            array = array[:, 0]
        if array.ndim == 0 or array.shape[1:] != shape:
            expected = ", ".join(["n", *map(str, shape)])
            raise ValueError(f"{name} must have shape ({expected}) to match {space}, got {array.shape}")
        if _is_countable(space):
            array = whole_numbers(name, array, *limits(space))
        return array.astype(space.dtype, copy=False) if isinstance(space, spaces.Box) else array

    keys = [key for key, _ in _parts(space)]
    if isinstance(space, spaces.Dict) and not (isinstance(batch, Mapping) and set(batch) == set(keys)):
        raise ValueError(f"{name} must be a dict of arrays with the keys {keys}")
    if isinstance(space, spaces.Tuple):
        # A tuple holds one array for each component; a list or an array holds one row for each step.
        batch = batch if isinstance(batch, tuple) else tuple(zip(*batch, strict=True))
        if len(batch) != len(keys):
            raise ValueError(f"{name} must have {len(keys)} components to match {space}, got {len(batch)}")
    columns = {str(key): pack(f"{name}[{key!r}]", part, batch[key]) for key, part in _parts(space)}
    lengths = {len(column) for column in columns.values()}
    if len(lengths) != 1:
        raise ValueError(f"the parts of {name} must have one length, got {sorted(lengths)}")
    packed = np.empty(lengths.pop(), _dtype(space))
    for key, column in columns.items():
        packed[key] = column
    return packed


def unpack(space: Space, packed: Array) -> Batch:
    """Return a packed batch in the form that Gymnasium uses."""
    if isinstance(space, _LEAVES):
        return packed
    parts = {key: unpack(part, np.ascontiguousarray(packed[str(key)])) for key, part in _parts(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def empty(space: Space) -> Batch:
    """Return a batch with no rows."""
    return unpack(space, np.empty(0, _dtype(space)))


def examples(space: Space, n: int) -> Array:
    """Return a packed batch of ``n`` random elements, the same at every call. The space's own generator is not used."""
    batched = batch_space(_modest(space), n)
    batched.seed(0)
    return pack("examples", space, batched.sample())


def _modest(space: Space) -> Space:
    """Return a copy of a space in which each huge range of a Box is cut down to the part nearest zero.

    Some envs give the largest float as a bound, and such inputs would make a network overflow.
    """
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _modest(part)) for key, part in _parts(space)])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_modest(part) for _, part in _parts(space)])
    if not isinstance(space, spaces.Box):
        return copy.deepcopy(space)
    low, high = space.low.astype(float), space.high.astype(float)
    wide = high / 2 - low / 2 > 1e6
    centre = np.clip(0, low, high)
    low, high = (np.where(wide, np.clip(centre + step, low, high), end) for step, end in ((-3, low), (3, high)))
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), space.shape, space.dtype.type)


def _digits(space: Space, packed: Array) -> Iterator[tuple[Array, int, int]]:
    """Yield each integer component as a view into ``packed``, with its least value and its number of values."""
    for leaf, array in leaves(space, packed):
        low, high = (np.broadcast_to(limit, array.shape[1:]) for limit in limits(leaf))
        for place in np.ndindex(low.shape):
            yield array[(slice(None), *place)], int(low[place]), int(high[place]) - int(low[place]) + 1


def size(space: Space) -> float:
    """Return the number of elements in a space. It is infinite for a Box of real numbers, and from 2⁵³ on."""
    if isinstance(space, spaces.Discrete) and space.n < 2**53:
        return int(space.n)
    packed = np.empty(0, _dtype(space))
    if not all(_is_countable(leaf) for leaf, _ in leaves(space, packed)):
        return math.inf
    total = 1
    for _, _, n_values in _digits(space, packed):
        total *= n_values
        if total >= 2**53:
            return math.inf
    return total


def to_indices(space: Space, packed: Array) -> Array:
    """Return the number of each element of a finite space, counting in row-major order."""
    if isinstance(space, spaces.Discrete):
        return packed - space.start if space.start else packed
    indices = np.zeros(len(packed), np.int64)
    for digit, low, n in _digits(space, packed):
        indices = indices * n + (digit.astype(np.int64) - low)
    return indices


def from_indices(space: Space, indices: Array) -> Array:
    """Return the packed elements that have these numbers. This is the inverse of ``to_indices``."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(indices + space.start)
    packed = np.empty(len(indices), _dtype(space))
    for digit, low, n in reversed(list(_digits(space, packed))):
        indices, remainder = np.divmod(indices, n)
        digit[:] = remainder + low
    return packed
