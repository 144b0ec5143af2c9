"""Make, seed and describe the envs that policies play in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_obi.core.metrics import RETURN, REWARD, Metric
from sb3_obi.envs.tables import TransitionTable
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.env_access import has_attribute, map_envs, wrapped_in
from sb3_obi.sources.live.gymnasium_vectors import GymnasiumVector
from sb3_obi.sources.live.monitored import is_monitored
from sb3_obi.sources.live.raw import PASS_THROUGH, wrappers
from sb3_obi.sources.live.single_env import Env

_Made = Env | VecEnv | VectorEnv[Any, Any, Any]
AnyEnv = str | _Made | Callable[[], _Made]

_TRIAL_STEPS = 1000
"""The steps of an env that are checked against its transition table. Envs that have one step quickly."""


def make(env_id: str) -> Env:
    """Make the env with this id, or raise ValueError."""
    try:
        return gym.make(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"env {env_id!r} cannot be made: {error}") from error


def vectorized(name: str, env: AnyEnv, n_copies: int = 1) -> VecEnv:
    """Return any kind of env as a VecEnv.

    An id is made ``n_copies`` times, a function is called once, and an env is used as it is.

    :param name: The name by which errors call the argument
    """
    if isinstance(env, str):
        return DummyVecEnv([partial(make, env)] * n_copies)
    env = env() if callable(env) else env
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, VectorEnv):
        return GymnasiumVector(env)
    if not isinstance(env, gym.Env):
        raise TypeError(
            f"{name} must be an env id, a Gymnasium Env or VectorEnv, an SB3 VecEnv or a function that makes one, "
            f"got {type(env).__name__}"
        )
    return DummyVecEnv([lambda: env])


def close_if_made(given: AnyEnv, env: VecEnv) -> None:
    """Close an env if ``vectorized`` made it from ``given``. An env object of the user's is left open."""
    if isinstance(given, str) or callable(given):
        env.close()


def seed(env: VecEnv, first_seed: int) -> None:
    """Seed a VecEnv's next reset, if it can be seeded. Some, such as SuperSuit's, cannot."""
    with suppress(AttributeError, NotImplementedError):
        env.seed(first_seed)


def time_limit(env: VecEnv) -> int | None:
    """Return the longest time limit that any env of a vector states, or None if none does."""
    limits = map_envs(env, single_env.stated_limit)
    if not limits and has_attribute(env, single_env.LIMIT):
        limits = env.get_attr(single_env.LIMIT)
    return max(map(int, filter(None, limits)), default=None)


@contextmanager
def statistics_held(env: VecEnv) -> Iterator[None]:
    """Stop an env's running statistics within the block.

    Otherwise a policy would drift while it is evaluated, and the user's statistics would learn from our episodes.
    """
    learning = [wrapper for wrapper in wrappers(env) if isinstance(wrapper, VecNormalize) and wrapper.training]
    for wrapper in learning:
        wrapper.training = False
    map_envs(env, single_env.hold_moments)
    try:
        yield
    finally:
        for wrapper in learning:
            wrapper.training = True
        map_envs(env, single_env.release_moments)


def table_of(env: VecEnv, rng: np.random.Generator) -> TransitionTable | None:
    """Return the env's transition table, or None if it has none that describes what the agent sees.

    A wrapper, hidden state or a trial step that the table lacks rules it out. The trial resets and steps the env.
    """
    if not isinstance(env, DummyVecEnv) or not all(map(single_env.is_plain, env.envs)):
        return None
    core, *others = (single.unwrapped for single in env.envs)
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        return None
    table = TransitionTable.of(core)
    alike = all(getattr(other, "P", None) == core.P for other in others)
    return table if alike and not table.hides_state and _follows(env.envs[0], table, rng) else None


def _follows(env: Env, table: TransitionTable, rng: np.random.Generator) -> bool:
    """Return whether the table holds every step of a trial. Half of the actions are optimal, so that it gets far."""
    known = set(zip(table.pair.tolist(), table.next_state.tolist(), table.reward.tolist(), strict=True))
    greedy = table.optimal_q(0.95).argmax(axis=1)
    state, _ = env.reset(seed=int(rng.integers(2**31)))
    for draw in rng.integers(2 * table.n_actions, size=_TRIAL_STEPS).tolist():
        action = draw if draw < table.n_actions else int(greedy[state])
        next_state, reward, terminated, truncated, _ = env.step(action)
        if (state * table.n_actions + action, next_state, float(reward)) not in known:
            return False
        state = env.reset()[0] if terminated or truncated else next_state
    return True


class Task(NamedTuple):
    """A description of an env, which shows whether data from another env apply to it.

    They do not if the two ``text`` differ. They do if those are equal and ``complete``.
    """

    text: str | None
    complete: bool


def task_of(env: VecEnv) -> Task:
    """Return the description of a VecEnv, from its envs' specs and its wrappers."""
    described = list(filter(None, map_envs(env, single_env.description)))
    if len(described) < env.num_envs:
        return Task(None, False)
    layers = [type(wrapper).__name__ for wrapper in wrappers(env) if not isinstance(wrapper, PASS_THROUGH)]
    return Task(" ".join(sorted({text for text, _ in described}) + layers), all(whole for _, whole in described))


def shares_envs(env: VecEnv, other: VecEnv) -> bool:
    """Return whether stepping one VecEnv would step any env of the other."""

    def cores(of: VecEnv) -> set[int]:
        return {id(of.unwrapped), *(id(single.unwrapped) for single in getattr(of.unwrapped, "envs", ()))}

    return bool(cores(env) & cores(other))


def reward_caveat(env: VecEnv, metric: Metric) -> str | None:
    """Return a remark on how wrappers have changed the rewards or episodes that this metric measures, if any have."""
    if metric == RETURN and is_monitored(env):
        return None
    changes: dict[type, str] = {
        ClipRewardEnv: "clipped to their signs",
        gym.wrappers.ClipReward: "clipped",
        gym.wrappers.NormalizeReward: "rescaled by NormalizeReward, whose scale drifts",
        EpisodicLifeEnv: "summed over one life, not a whole game",
    }
    if metric not in (REWARD, RETURN):
        changes = {EpisodicLifeEnv: changes[EpisodicLifeEnv]}
    found = [change for wrapper, change in changes.items() if any(wrapped_in(env, wrapper))]
    return f"The rewards are {' and '.join(found)}." if found else None
