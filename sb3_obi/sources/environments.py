"""Make, copy and describe the envs that policies are rolled out in."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_obi import sb3_internals
from sb3_obi.sources.raw import wrappers

Env = gym.Env[Any, Any]
AnyEnv = str | Env | VecEnv

_WATCH_ONLY = (vec_env.VecNormalize, vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)


def make(env_id: str) -> Env:
    try:
        return gym.make(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"env {env_id!r} cannot be made: {error}") from error


def vectorized(name: str, env: AnyEnv, n_copies: int = 1) -> VecEnv:
    """An id is made ``n_copies`` times; an env is used as it is."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, str):
        return DummyVecEnv([lambda: make(env)] * n_copies)
    if not isinstance(env, gym.Env):
        raise TypeError(f"{name} must be an env id, a Gymnasium Env or an SB3 VecEnv, got {type(env).__name__}")
    return DummyVecEnv([lambda: env])


def _attribute(env: VecEnv, name: str) -> list[Any]:
    """By env; empty if they lack it, or are not Gymnasium envs."""
    try:
        return env.get_attr(name) if env.has_attr(name) else []
    except NotImplementedError:
        return []


def time_limit(env: VecEnv) -> int | None:
    limits = _attribute(env, sb3_internals.TIME_LIMIT_ATTRIBUTE)
    return int(max(limits)) if limits else None


def _recipes(env: VecEnv) -> list[EnvSpec]:
    """Specs from which Gymnasium can make each env again, wrappers and all; empty if any is incomplete."""
    recipes = []
    for spec in _attribute(env, "spec"):
        layers = () if spec is None else tuple(w for w in spec.additional_wrappers if w.name != "Monitor")
        if spec is None or any(layer.kwargs is None for layer in layers):
            return []
        recipes.append(dataclasses.replace(spec, additional_wrappers=layers))
    return recipes


def is_same_task(env: VecEnv, other: VecEnv) -> bool:
    """Whether data from one can be relied on to describe the other."""

    def description(of: VecEnv) -> tuple[set[str], list[type]]:
        layers = [type(wrapper) for wrapper in wrappers(of) if not isinstance(wrapper, _WATCH_ONLY)]
        return set(map(repr, _recipes(of))), list(layers)

    return env is other or (bool(_recipes(env)) and description(env) == description(other))


def shares_envs(env: VecEnv, other: VecEnv) -> bool:
    def cores(of: VecEnv) -> set[int]:
        return {id(of.unwrapped), *(id(single.unwrapped) for single in getattr(of.unwrapped, "envs", ()))}

    return bool(cores(env) & cores(other))


def copy_of(training_env: VecEnv) -> VecEnv:
    factory: Callable[[], Env] | None = None
    if isinstance(training_env.unwrapped, DummyVecEnv):
        original = training_env.unwrapped.envs[0]
        factory = lambda: _deep_copy(original)  # noqa: E731
    elif recipes := _recipes(training_env):
        factory = lambda: gym.make(recipes[0], render_mode=None)  # noqa: E731
    try:
        if factory is None:
            raise TypeError("it runs in other processes, and has no full Gymnasium spec")
        return wrapped_like(training_env, DummyVecEnv([factory]))
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(f"eval_env='auto' cannot copy the training env ({error}); pass an env") from error


def _deep_copy(env: Env) -> Env:
    # The copy must not write to the training run's monitor file.
    left_out: dict[int, Any] = {}
    layer = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, Monitor):
            left_out[id(layer.results_writer)] = None
        layer = layer.env
    return copy.deepcopy(env, left_out)


def wrapped_like(training_env: VecEnv, env: VecEnv) -> VecEnv:
    """Add the VecEnv wrappers that shape observations. Policies do their own normalising."""
    for wrapper in reversed(list(wrappers(training_env))):
        if isinstance(wrapper, vec_env.VecFrameStack):
            env = vec_env.VecFrameStack(env, wrapper.stacked_obs.n_stack, _stacking_order(wrapper.stacked_obs))
        elif isinstance(wrapper, vec_env.VecTransposeImage):
            env = vec_env.VecTransposeImage(env, wrapper.skip)
        elif not isinstance(wrapper, _WATCH_ONLY):
            raise ValueError(f"eval_env cannot be given a {type(wrapper).__name__}; pass a VecEnv that has one")
    return env


def _stacking_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _stacking_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"


def reward_caveat(env: VecEnv) -> str | None:
    """What is measured, where wrappers put the env's own rewards out of reach."""
    changes: dict[Any, str] = {
        ClipRewardEnv: "clipped to their signs",
        gym.wrappers.ClipReward: "clipped",
        gym.wrappers.NormalizeReward: "rescaled by NormalizeReward, whose scale drifts",
        EpisodicLifeEnv: "summed over one life, not a whole game",
    }
    try:
        found = [change for wrapper, change in changes.items() if any(env.env_is_wrapped(wrapper))]
    except NotImplementedError:
        return None
    return f"The rewards are {' and '.join(found)}." if found else None
