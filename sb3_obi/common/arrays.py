"""Array types, and the checks of numeric input. Each check takes the ``name`` by which its errors call the argument."""

import math
import numbers
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = tuple[Array, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

ROUNDING = 1e-5
"""The relative error that is put down to rounding. It is about a hundred times the precision of float32."""


def compiled(function: Function) -> Function:
    """Compile a loop with Numba, keeping its type annotations."""
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:
        # Neither the install nor the user's cache folder can be written.
        return cast(Function, numba.njit(error_model="numpy")(function))


def read_only(array: Array) -> Array:
    """Return a contiguous, read-only view, so that Numba compiles a loop for only one type of array."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


def rows_where(mask: Array) -> Array | slice:
    """Return an index of the rows where ``mask`` is true. If that is every row, it is a slice, which copies nothing."""
    return slice(None) if np.count_nonzero(mask) == len(mask) else mask.nonzero()[0]


def product(left: Any, right: Any, device: str) -> Any:
    """Return ``left @ right``, worked out on the device if both are dense. On the CPU nothing is copied."""
    if not (isinstance(left, np.ndarray) and isinstance(right, np.ndarray)):
        return left @ right
    return (torch.from_numpy(left).to(device) @ torch.from_numpy(right).to(device)).cpu().numpy()


def has_device(device: str) -> bool:
    """Return whether torch can use the device of this name on this machine."""
    if device == "cpu":
        return True
    index = device.removeprefix("cuda:") if device != "cuda" else "0"
    return index in map(str, range(torch.cuda.device_count()))


def check_device(device: object) -> None:
    """Raise unless ``device`` names the CPU or a GPU of this machine."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:1', got {device!r}")
    if not has_device(str(device)):
        raise ValueError(f"device is {str(device)!r}, but torch finds no such GPU; use device='cpu'")


def numeric(name: str, value: object) -> Array:
    """Return ``value`` as an array of real numbers, without copying."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array, but its rows differ in length") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, got {type(value).__name__} of {array.dtype}")
    return array


def finite(name: str, value: object) -> Array:
    """Return ``value`` as an array of real numbers, and raise if any is NaN or infinite."""
    array = numeric(name, value)
    if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise ValueError(f"{name} has NaN or infinity at index {row}; every entry must be finite")
    return array


def whole_numbers(name: str, value: object, low: int | Array, high: int | Array) -> Array:
    """Return ``value`` as int64, and raise unless each entry is a whole number from ``low`` to ``high``."""
    array = finite(name, value)
    if array.dtype.kind == "f" and (array != np.round(array)).any():
        raise ValueError(f"{name} must hold whole numbers, got {array[array != np.round(array)][0]}")
    if np.count_nonzero(outside := (array < low) | (array > high)):
        raise ValueError(f"{name} must lie between {low} and {high}, got {array[outside][0]}")
    return array.astype(np.int64, copy=False)


def distributions(name: str, value: object, may_be_zero: bool = False) -> Array:
    """Return ``value`` as probabilities whose last axis sums to one.

    :param may_be_zero: Whether a row may be all zeros instead
    """
    array = finite(name, value).astype(np.float64)
    if (array < 0).any():
        raise ValueError(f"{name} must not be negative; pass probabilities, not their logarithms")
    totals = array.sum(axis=-1, keepdims=True)
    totals = totals + (may_be_zero & (totals == 0))
    wrong = np.flatnonzero(np.abs(totals - 1) > ROUNDING)
    if wrong.size:
        where = f"row {wrong[0]}" if array.ndim > 1 else "it"
        raise ValueError(f"{name} must sum to one, but {where} sums to {totals.flat[wrong[0]]:.6g}")
    # Rows that sum to one in double precision are left alone, so that a saved policy is loaded bit for bit.
    return np.asarray(array / np.where(np.abs(totals - 1) > 1e-12, totals, 1))


def check_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    """Raise unless ``value`` is an integer from ``least`` to ``most``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")


def check_real(name: str, value: object, accepts: Callable[[float], bool], expected: str) -> None:
    """Raise unless ``value`` is a real number that passes ``accepts``, which ``expected`` puts in words."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number {expected}, got {value!r}")
    if not accepts(float(value)):
        raise ValueError(f"{name} must be {expected}, got {value}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless ``value`` is one of the strings in ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
