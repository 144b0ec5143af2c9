"""Copy an env, for rollouts that leave it alone or run elsewhere."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_obi.sources.environments import WATCH_ONLY, AnyEnv, Env, recipes, vectorized
from sb3_obi.sources.raw import wrappers

EnvMaker = Callable[[], VecEnv]


class _OneOf(gym.Wrapper[Any, Any, Any, Any]):
    """Each episode is in one of the envs, chosen at random. The training envs need not be alike."""

    def __init__(self, envs: list[Env]) -> None:
        super().__init__(envs[0])
        self.envs = envs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.rng = gym.utils.seeding.np_random(seed)[0]
        self.env = self.envs[self.rng.integers(len(self.envs))]
        return self.env.reset(seed=int(self.rng.integers(2**31)), options=options)


def copy_of(name: str, env: VecEnv) -> EnvMaker:
    """Something that can be pickled, and that makes a single env like these.

    :param name: The argument that asked for it
    """
    try:
        if isinstance(env.unwrapped, DummyVecEnv):
            envs = [_deep_copy(single) for single in env.unwrapped.envs]
        else:
            envs = [gym.make(recipe, render_mode=None) for recipe in recipes(env)]
        if not envs:
            raise TypeError("it runs in other processes, and is more than a registered id")
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(f"{name} cannot copy the env ({error}); pass an env as a function") from error
    layers = _layers(name, env)

    def make() -> Env:
        return _deep_copy(envs[0]) if len(envs) == 1 else _OneOf([_deep_copy(single) for single in envs])

    return lambda: _wrapped(layers, DummyVecEnv([make]))


def maker_of(given: AnyEnv, made: VecEnv) -> EnvMaker:
    """For other processes. ``made`` is what ``given`` gave in this one."""
    if isinstance(given, str):
        # The id may be registered in this process alone.
        spec = gym.spec(made.get_attr("spec")[0].id)
        return lambda: vectorized("env", gym.make(spec))
    return partial(vectorized, "env", given) if callable(given) else copy_of("n_jobs or executor", made)


def _deep_copy(env: Env) -> Env:
    # The copy must not write to the training run's monitor file.
    left_out: dict[int, Any] = {}
    layer = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, Monitor):
            left_out[id(layer.results_writer)] = None
        layer = layer.env
    duplicate = copy.deepcopy(env, left_out)
    # Such an env is copied by calling its constructor again, which loses whatever was set on it since.
    for name, value in vars(layer).items() if isinstance(layer, EzPickle) else ():
        with contextlib.suppress(TypeError, RuntimeError, copy.Error):
            vars(duplicate.unwrapped)[name] = copy.deepcopy(value, {id(layer): duplicate.unwrapped})
    return duplicate


def wrapped_like(training_env: VecEnv, env: VecEnv) -> VecEnv:
    return _wrapped(_layers("eval_env", training_env), env)


def _wrapped(layers: list[Callable[[VecEnv], VecEnv]], env: VecEnv) -> VecEnv:
    for layer in layers:
        env = layer(env)
    return env


def _layers(name: str, env: VecEnv) -> list[Callable[[VecEnv], VecEnv]]:
    """The VecEnv wrappers that shape observations. Policies do their own normalising."""
    layers: list[Callable[[VecEnv], VecEnv]] = []
    for wrapper in reversed(list(wrappers(env))):
        if isinstance(wrapper, vec_env.VecFrameStack):
            stack = wrapper.stacked_obs
            layers.append(partial(vec_env.VecFrameStack, n_stack=stack.n_stack, channels_order=_stacking_order(stack)))
        elif isinstance(wrapper, vec_env.VecTransposeImage):
            layers.append(partial(vec_env.VecTransposeImage, skip=wrapper.skip))
        elif not isinstance(wrapper, WATCH_ONLY):
            raise ValueError(f"{name} cannot add a {type(wrapper).__name__} to an env; give it a VecEnv that has one")
    return layers


def _stacking_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _stacking_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"
