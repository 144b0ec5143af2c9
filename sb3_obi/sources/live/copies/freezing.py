"""Copy one env as it is now, with all that was set on it, but without the wrappers that write files."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from operator import attrgetter
from pickle import PicklingError
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence
from numpy.lib.array_utils import byte_bounds
from stable_baselines3.common.monitor import Monitor

from sb3_obi.common.frozen import Frozen
from sb3_obi.sources.live.single_env import Env, end_game, hold_moments, layers, trial

_RECORDERS = (wrappers.RecordVideo, wrappers.HumanRendering, wrappers.RenderCollection)


class _UntrustedError(Exception):
    """A copy would still depend on the original."""


def frozen(env: Env) -> Frozen:
    """Return a pickled env, from which ``thawed`` makes copies."""
    return Frozen(env, _Reducer(env.unwrapped))


def thawed(copy: Frozen) -> Env:
    """Return a new copy of a frozen env. It opens no window, and its running statistics stay as they are."""
    env: Env = copy.thawed()
    if env.unwrapped.render_mode == "human":
        env.unwrapped.render_mode = None
    end_game(env)
    hold_moments(env)
    return env


def has_output(env: Env) -> bool:
    """Return whether an env writes a file or shows a window, which a copy would not."""
    writes = (isinstance(layer, _RECORDERS) or vars(layer).get("results_writer") for layer in layers(env))
    return any(writes) or env.unwrapped.render_mode == "human"


def steps_like_its_copy(actions: Any, env: Env) -> bool:
    """Return whether an env and its copy respond alike to these actions. This resets and steps the env.

    An env that does not even repeat itself from one seed cannot be checked, and passes.
    """
    with closing(thawed(frozen(env))) as copy:
        first = trial(env, actions)
        return data_equivalence(first, trial(copy, actions)) or not data_equivalence(first, trial(env, actions))


class _Reducer:
    """Says how to pickle the parts of an env for which plain pickling would fail or give a wrong copy."""

    def __init__(self, core: Env) -> None:
        self.core = core

    def __call__(self, item: Any) -> Any:
        package = getattr(type(item), "__module__", "").split(".")[0]
        if isinstance(item, _RECORDERS) or (package, type(item).__name__) == ("minari", "DataCollector"):
            return _itself, (item.env,)
        if package == "pygame":
            # Gymnasium's envs make their screens and clocks again when they next render.
            return _itself, (None,)
        if isinstance(item, Monitor):
            return object.__new__, (type(item),), vars(item) | {"results_writer": None, "allow_early_resets": True}
        if isinstance(item, EzPickle):
            return _constructed, (type(item), item.__getstate__()), self._settings(item), None, None, _set_attributes
        if package == "mujoco" and type(item).__name__.endswith("Views"):
            raise _UntrustedError(f"it keeps a {type(item).__name__}, which would point into the original")
        return self._view(item) if type(item) is np.ndarray and item.base is not None and item.size else None

    def _settings(self, env: Any) -> dict[str, Any]:
        """Return the attributes of an EzPickle env that can be copied.

        EzPickle only calls the constructor again, which loses whatever was set since. The attributes that cannot be
        copied, such as a simulator's handles, keep the values that the constructor gives them.
        """

        def can_be_copied(value: Any) -> bool:
            try:
                Frozen(value, lambda item: (tuple, ()) if item is env else self(item))
            except (TypeError, ValueError, RuntimeError, AttributeError, PicklingError):
                return False
            return True

        return {name: value for name, value in vars(env).items() if can_be_copied(value)}

    def _view(self, array: Any) -> Any:
        """Say how to rebuild a view of MuJoCo's memory, or of one of the env's arrays, as the same view in the copy.

        Pickle would turn the view into an array of its own, so a wrapper that keeps ``data.qpos[1:2]`` would silently
        stop following the simulator. Comparing addresses is a trick, kept because NumPy has no other way to tell which
        array a view looks into, or where. The addresses are only compared, and NumPy checks the new view against its
        buffer.
        """
        first, last = byte_bounds(array)
        for owner, name, (start, end) in self._arrays:
            if start <= first and last <= end and array is not owner:
                offset = array.__array_interface__["data"][0] - start
                return _viewed, (owner, name, array.shape, array.dtype, offset, array.strides)
        return None

    @cached_property
    def _arrays(self) -> list[tuple[Any, str, tuple[int, int]]]:
        """The arrays that a view may look into: each one's owner, its attribute name there, and its addresses."""
        found = []
        for value in vars(self.core).values():
            if type(value) is np.ndarray and value.flags.owndata and value.flags.c_contiguous:
                found.append((value, "", byte_bounds(value)))
            elif type(value).__name__ in ("MjModel", "MjData"):
                found += [(value, name, byte_bounds(array)) for name, array in _fields(value)]
        return found


def _fields(struct: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each array in a MuJoCo struct."""
    for name in dir(struct):
        value = getattr(struct, name) if isinstance(getattr(type(struct), name, None), property) else None
        if isinstance(value, np.ndarray) and value.flags.c_contiguous:
            yield name, value
        elif name == "opt":
            yield from ((f"opt.{inner}", array) for inner, array in _fields(value))


def _itself(value: Any) -> Any:
    return value


def _constructed(kind: type, arguments: Any) -> Any:
    env: Any = object.__new__(kind)
    # ALE opens its window in its constructor, so the render mode must be changed before that.
    with _mujoco_silenced():
        env.__setstate__(_without_a_window(arguments))
    return env


@contextmanager
def _mujoco_silenced() -> Iterator[None]:
    """Drop MuJoCo's warnings within the block. It would repeat them for each copy, and write them to a file too."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        yield
        return
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)


def _without_a_window(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return EzPickle's saved arguments with the render mode "human" replaced by None."""

    def quiet(value: Any) -> Any:
        return None if isinstance(value, str) and value == "human" else value

    if "_ezpickle_args" not in arguments:
        return arguments
    keywords = {name: quiet(value) for name, value in arguments["_ezpickle_kwargs"].items()}
    return arguments | {"_ezpickle_args": tuple(map(quiet, arguments["_ezpickle_args"])), "_ezpickle_kwargs": keywords}


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


def _viewed(owner: Any, name: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, attrgetter(name)(owner) if name else owner, offset, strides)
