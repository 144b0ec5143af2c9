"""Make, copy and describe the envs that policies are rolled out in."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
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
_TRIAL_STEPS = 1000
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


def close_if_made(given: AnyEnv, env: VecEnv) -> None:
    """Close what ``vectorized`` made, but not the user's own."""
    if isinstance(given, str) or callable(given):
        env.close()


def _attribute(env: VecEnv, name: str) -> list[Any]:
    """By env; empty if they lack it, or are not Gymnasium envs."""
    try:
        return env.get_attr(name) if env.has_attr(name) else []
    except NotImplementedError:
        return []


def time_limit(env: VecEnv) -> int | None:
    limits = _attribute(env, sb3_internals.TIME_LIMIT_ATTRIBUTE)
    return int(max(limits)) if limits else None


def table_of(env: VecEnv, rng: np.random.Generator) -> TransitionTable | None:
    """Only if the table describes what the agent sees: nothing hidden, no wrapper, and no step that it lacks."""
    if not isinstance(env, DummyVecEnv) or not all(re.fullmatch(_PLAIN, str(single)) for single in env.envs):
        return None
    core, *others = (single.unwrapped for single in env.envs)
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        return None
    table = TransitionTable.of(core)
    alike = all(getattr(other, "P", None) == core.P for other in others)
    return table if alike and not table.hides_state and _follows(env.envs[0], table, rng) else None


def _follows(env: Env, table: TransitionTable, rng: np.random.Generator) -> bool:
    """Some envs do more in ``step`` than their table says. Half of these steps are good ones, to get far enough."""
    known = set(zip(table.pair.tolist(), table.next_state.tolist(), table.reward.tolist(), strict=True))
    greedy, (state, _) = table.optimal_q(0.95).argmax(axis=1), env.reset(seed=int(rng.integers(2**31)))
    for draw in rng.integers(2 * table.n_actions, size=_TRIAL_STEPS).tolist():
        action = draw if draw < table.n_actions else int(greedy[state])
        next_state, reward, terminated, truncated, _ = env.step(action)
        if (state * table.n_actions + action, next_state, float(reward)) not in known:
            return False
        state = env.reset()[0] if terminated or truncated else next_state
    return True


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
