"""Make, copy and describe the envs that policies are rolled out in."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_obi import sb3_internals
from sb3_obi.envs.tables import TransitionTable
from sb3_obi.sources.raw import wrappers

Env = gym.Env[Any, Any]
AnyEnv = str | Env | VecEnv | Callable[[], Env | VecEnv]

# How an env prints when only the usual wrappers are on it. The group is its id.
_PLAIN = r"(?:<(?:Monitor|TimeLimit|OrderEnforcing|PassiveEnvChecker))*<\w+(?:<([^<>]+)| instance)>+"
WATCH_ONLY = (vec_env.VecNormalize, vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)


def make(env_id: str) -> Env:
    try:
        return gym.make(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"env {env_id!r} cannot be made: {error}") from error


def vectorized(name: str, env: AnyEnv, n_copies: int = 1) -> VecEnv:
    """An id is made ``n_copies`` times, and a function called once; an env is used as it is."""
    if isinstance(env, str):
        return DummyVecEnv([partial(make, env)] * n_copies)
    env = env() if callable(env) else env
    if isinstance(env, VecEnv):
        return env
    if not isinstance(env, gym.Env):
        raise TypeError(
            f"{name} must be an env id, a Gymnasium Env, an SB3 VecEnv or a function that makes one, "
            f"got {type(env).__name__}"
        )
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


def table_of(env: VecEnv) -> TransitionTable | None:
    """Only if the table describes what the agent sees: nothing hidden, and no wrapper that could change it."""
    if not isinstance(env, DummyVecEnv) or not re.fullmatch(_PLAIN, str(env.envs[0])):
        return None
    core = env.envs[0].unwrapped
    table = TransitionTable.of(core) if hasattr(core, "P") and hasattr(core, "initial_state_distrib") else None
    return None if table is None or table.hides_state else table


def recipes(env: VecEnv) -> list[EnvSpec]:
    """Specs from which Gymnasium can make each env again, wrappers and all; empty if any is incomplete."""
    if not isinstance(env.unwrapped, DummyVecEnv) and not _is_plain(env):
        return []
    found = []
    for spec in _attribute(env, "spec"):
        layers = () if spec is None else tuple(w for w in spec.additional_wrappers if w.name != "Monitor")
        if spec is None or any(layer.kwargs is None for layer in layers):
            return []
        found.append(dataclasses.replace(spec, additional_wrappers=layers))
    return found


def _is_plain(env: VecEnv) -> bool:
    """Asking a worker process for a spec that holds a lambda would kill it, so go by the wrappers' names first."""
    if not isinstance(env.unwrapped, SubprocVecEnv):
        return False
    matches = [re.fullmatch(_PLAIN, text) for text in env.env_method("__str__")]
    specs = [gym.registry.get(match[1] or "") if match else None for match in matches]
    return all(spec is not None and "<lambda>" not in repr(spec) and "<locals>" not in repr(spec) for spec in specs)


def task_description(env: VecEnv) -> str | None:
    """Equal for envs whose data describe each other; None where that cannot be told."""
    # The render mode is no part of the task.
    specs = [dataclasses.replace(spec, kwargs=spec.kwargs | {"render_mode": None}) for spec in recipes(env)]
    parts = {repr((s.id, sorted(s.kwargs.items()), s.max_episode_steps, s.additional_wrappers)) for s in specs}
    layers = [type(wrapper).__name__ for wrapper in wrappers(env) if not isinstance(wrapper, WATCH_ONLY)]
    return " ".join(sorted(parts) + layers) if parts else None


def shares_envs(env: VecEnv, other: VecEnv) -> bool:
    def cores(of: VecEnv) -> set[int]:
        return {id(of.unwrapped), *(id(single.unwrapped) for single in getattr(of.unwrapped, "envs", ()))}

    return bool(cores(env) & cores(other))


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
