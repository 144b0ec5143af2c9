"""Inspect or adjust one Gymnasium env and its wrappers. Use ``map_envs`` to apply these functions to a VecEnv."""

import copy
import dataclasses
import pickle
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.monitor import Monitor

Env = gym.Env[Any, Any]

LIMIT = "_max_episode_steps"
"""The attribute of TimeLimit that holds the limit. An env's spec has it too, but only if it was made from an id."""
GAME_OVER = "was_real_done"
"""The attribute of EpisodicLifeEnv and its imitations that says the game is over. If false, ``reset`` plays on."""
RECORD = "episode"
"""The key of Monitor's entry in an episode's last info, which holds the return as "r" and the length as "l"."""
_KNOWN_PACKAGES = ("gymnasium", "ale_py", "stable_baselines3", "sb3_contrib", "rl_zoo3", "sb3_obi")
_PLAIN = (Monitor, wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


def layers(env: Env) -> Iterator[Any]:
    """Yield an env's wrappers from the outermost in, and then the env itself."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def is_plain(env: Env) -> bool:
    """Return whether none of an env's wrappers changes its observations, actions or rewards."""
    return all(type(layer) in _PLAIN for layer in layers(env) if layer is not env.unwrapped)


def module(env: Env) -> str:
    """Return the name of the module that defines an env."""
    return type(env.unwrapped).__module__


def is_known(env: Env) -> bool:
    """Return whether an env and all its wrappers come from libraries whose simulators obey their seeds."""
    return all(
        type(layer).__module__.split(".")[0] in _KNOWN_PACKAGES and not vars(layer).keys() & {"step", "reset"}
        for layer in layers(env)
    ) and not _calls_the_users_code(env)


def _calls_the_users_code(env: Env) -> bool:
    """Return whether a wrapper such as TransformReward holds a function of the user's, which may do anything."""
    # RecordVideo's triggers do not count, as copies leave that wrapper out.
    kept = (layer for layer in layers(env) if not isinstance(layer, wrappers.RecordVideo))
    functions = (value for layer in kept for value in vars(layer).values() if callable(value))
    packages = {str(getattr(function, "__module__", None)).split(".")[0] for function in functions}
    return not packages <= {*_KNOWN_PACKAGES, "numpy", "builtins"}


def is_monitor(env: Env) -> bool:
    return isinstance(env, Monitor)


def stated_limit(env: Env) -> int | None:
    """Return an env's time limit, if it has one. Episodes may differ from it if a wrapper skips or splits steps."""
    return min(filter(None, (vars(layer).get(LIMIT) for layer in layers(env))), default=None)


def end_game(env: Env) -> None:
    """Make an env's next reset start a new game, and not just a new life."""
    for layer in layers(env):
        if GAME_OVER in vars(layer):
            setattr(layer, GAME_OVER, True)


def trial(env: Env, actions: Any) -> list[Any]:
    """Play these actions from the seed 0, for at most one episode, and return all that the env showed."""
    end_game(env)
    seen = [copy.deepcopy(env.reset(seed=0)[0])]
    for action in copy.deepcopy(actions):
        observation, reward, terminated, truncated, _ = env.step(action)
        seen.append((copy.deepcopy(observation), float(reward), bool(terminated), bool(truncated)))
        if terminated or truncated:
            break
    return seen


def _generators(env: Env) -> Iterator[np.random.Generator | np.random.RandomState | random.Random]:
    values = (value for layer in layers(env) for value in vars(layer).values())
    return (value for value in values if isinstance(value, np.random.Generator | np.random.RandomState | random.Random))


def generator_states(env: Env) -> list[bytes]:
    """Return the states of an env's own generators, which ``reset`` does not seed."""
    seeded = vars(env.unwrapped).get("_np_random")
    return [pickle.dumps(generator) for generator in _generators(env) if generator is not seeded]


def reseed_generators(seed: int, env: Env) -> None:
    """Reseed an env's generators. Any that it made for itself ignore ``reset``'s seed, so copies would draw alike."""
    for value in _generators(env):
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)([seed, int(value.integers(2**31))]).state
        else:
            value.seed(seed ^ int(value.random() * 2**31))


def _normalizers(env: Env) -> list[Any]:
    return [layer for layer in layers(env) if isinstance(layer, wrappers.NormalizeObservation)]


def observation_moments(env: Env) -> list[RunningMeanStd]:
    """Return the running statistics of an env's NormalizeObservation wrappers."""
    return [layer.obs_rms for layer in _normalizers(env)]


def set_observation_moments(moments: list[RunningMeanStd], env: Env) -> None:
    """Give an env's NormalizeObservation wrappers copies of these statistics."""
    for layer, given in zip(_normalizers(env), moments, strict=True):
        layer.obs_rms = copy.deepcopy(given)


def hold_moments(env: Env) -> None:
    """Stop an env's running statistics until ``release_moments``, unless they have seen only a first observation."""
    for layer in layers(env):
        moments = vars(layer).get("obs_rms", vars(layer).get("return_rms"))
        if getattr(layer, "update_running_mean", False) and getattr(moments, "count", 0) >= 2:
            layer.update_running_mean, layer.held_by_sb3_obi = False, True


def release_moments(env: Env) -> None:
    for layer in layers(env):
        if vars(layer).pop("held_by_sb3_obi", False):
            layer.update_running_mean = True


def description(env: Env) -> tuple[str, bool] | None:
    """Return an env's id, arguments and wrappers as text, and whether that text is complete; or None if it has no spec.

    The text is not complete if an argument is a function or an object without a repr, since only its name is kept.
    """
    spec, code = env.spec, []
    added = () if spec is None else [wrapper for wrapper in spec.additional_wrappers if wrapper.name != "Monitor"]
    if spec is None or any(wrapper.kwargs is None for wrapper in added):
        return None

    def plain(value: Any) -> Any:
        if type(value) in (dict, list, tuple):
            return {k: plain(v) for k, v in value.items()} if type(value) is dict else type(value)(map(plain, value))
        if callable(value) or repr(value) == object.__repr__(value):
            code.append(value)
            return getattr(value, "__qualname__", type(value).__qualname__)
        return value

    # The render mode is no part of the task.
    keywords = sorted(plain(spec.kwargs | {"render_mode": None}).items())
    described = tuple(dataclasses.replace(wrapper, kwargs=plain(wrapper.kwargs)) for wrapper in added)
    return repr((spec.id, keywords, spec.max_episode_steps, described)), not code
