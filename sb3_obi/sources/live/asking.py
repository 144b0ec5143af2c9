"""Run a function on each env of a VecEnv, in the process where it lives.

Worker processes import this module, ``single_env`` and ``freezing``, so none of them may import Numba.
"""

import pickle
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

import cloudpickle
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_obi.sources.live.single_env import Env

Answer = TypeVar("Answer")
_NOTE = "sb3_obi_answer"


class _Visit:
    """``env_is_wrapped`` hands each env to ``isinstance``. No other method of a VecEnv passes the env itself."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = cloudpickle.dumps(function)

    def __instancecheck__(self, env: Any) -> bool:
        # An error here would end the worker, and the user's training with it.
        try:
            answer = cloudpickle.dumps((pickle.loads(self.function)(env), None))
        except Exception as error:
            answer = cloudpickle.dumps((None, str(error)))
        setattr(env, _NOTE, answer)
        return True


def ask(env: VecEnv, function: Callable[[Env], Answer], indices: Sequence[int] | None = None) -> list[Answer]:
    """By env. It leaves out those that are out of reach: of other kinds of VecEnv, or bare ones in other processes."""
    core: Any = env.unwrapped
    indices = range(env.num_envs) if indices is None else indices
    if isinstance(core, DummyVecEnv):
        return [function(core.envs[index]) for index in indices]
    if not isinstance(core, SubprocVecEnv):
        return []
    visit: Any = _Visit(function)
    reached = list(compress(indices, core.env_is_wrapped(visit, indices)))
    notes = core.get_attr(_NOTE, reached)
    core.env_method("__delattr__", _NOTE, indices=reached)
    answers = [pickle.loads(note) for note in notes]
    for _, error in answers:
        if error is not None:
            raise RuntimeError(error)
    return [answer for answer, _ in answers]


def has_attribute(env: VecEnv, name: str) -> bool:
    """Not every VecEnv can say."""
    try:
        return bool(env.has_attr(name))
    except (NotImplementedError, AttributeError):
        return False
