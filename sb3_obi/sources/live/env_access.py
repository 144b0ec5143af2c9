"""Call a function on each env of a VecEnv, in the process where that env lives.

Worker processes import this module, ``single_env``, ``idling`` and ``copies.freezing``. None of them may import Numba,
which would slow every worker's start.
"""

import pickle
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

import cloudpickle
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_obi.sources.live.single_env import Env

Result = TypeVar("Result")
_RESULT = "sb3_obi_result"


class _CallInWorker:
    """A stand-in for a wrapper class, which calls a function on the env that ``isinstance`` tests against it.

    This is a trick, kept because SubprocVecEnv has no way to call a function on an env. ``env_method`` and ``get_attr``
    reach only what the env already has, and fetching the env itself kills the worker if it cannot be pickled. Only
    ``env_is_wrapped`` passes the env to an object of ours, as ``isinstance(env, wrapper_class)``.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = cloudpickle.dumps(function)

    def __instancecheck__(self, env: Any) -> bool:
        # An error that escaped would end the worker, and the user's training with it.
        try:
            result = cloudpickle.dumps(pickle.loads(self.function)(env))
        except Exception as error:
            result = pickle.dumps(RuntimeError(str(error)))
        setattr(env, _RESULT, result)
        return True


def map_envs(env: VecEnv, function: Callable[[Env], Result], indices: Sequence[int] | None = None) -> list[Result]:
    """Return ``function(single_env)`` for each env of a vector, or for those at ``indices``.

    Envs that cannot be reached are left out. These are the envs of any VecEnv other than SB3's two, and the envs of a
    SubprocVecEnv that have no wrapper.
    """
    core: Any = env.unwrapped
    indices = range(env.num_envs) if indices is None else indices
    if isinstance(core, DummyVecEnv):
        return [function(core.envs[index]) for index in indices]
    if not isinstance(core, SubprocVecEnv):
        return []
    call: Any = _CallInWorker(function)
    reached = list(compress(indices, core.env_is_wrapped(call, indices)))
    pickled = core.get_attr(_RESULT, reached)
    core.env_method("__delattr__", _RESULT, indices=reached)
    results = list(map(pickle.loads, pickled))
    for result in results:
        if isinstance(result, RuntimeError):
            raise result
    return results


def holds_for_all(env: VecEnv, condition: Callable[[Env], object]) -> bool:
    """Return whether every env of a vector can be reached and meets a condition."""
    return sum(map(bool, map_envs(env, condition))) == env.num_envs


def has_attribute(env: VecEnv, name: str) -> bool:
    """Return whether every env of a vector has an attribute. It is False for a VecEnv that cannot tell."""
    try:
        return bool(env.has_attr(name))
    except (NotImplementedError, AttributeError):
        return False


def wrapped_in(env: VecEnv, wrapper: type) -> list[bool]:
    """Return whether each env of a vector has a Gymnasium wrapper. It is False for a VecEnv that cannot tell."""
    try:
        return env.env_is_wrapped(wrapper)
    except (NotImplementedError, AttributeError):
        return [False]
