"""Detect an env whose copies would play the same episodes as one another, whatever their seeds.

An env that has its own generator, or that walks through a list of scenarios, ignores ``reset``'s seed. Each new copy of
it begins at the same place, so the copies' episodes are not independent.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common import spaces
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.env_access import map_envs

_TRIAL_STEPS = 200
"""The most steps of one trial episode, which limits the cost in a slow or endless env."""
_TRIAL_EPISODES = 3
"""Two episodes would not be enough, because neighbours in a list of scenarios may happen to be alike."""


def copies_repeat(env: VecEnv, make: Callable[[], VecEnv]) -> bool:
    """Return whether the envs that ``make`` gives would repeat one another's episodes.

    Two new envs each play a few episodes, all from one seed. If an env's episodes differ, it ignores the seed. If the
    two envs still agree, they repeat each other. Envs that draw from a global generator, or are seeded apart, do not
    agree.

    :param env: An env from ``make``. It is not stepped
    """
    if all(map_envs(env, single_env.is_known)):
        return False
    with global_generators_kept():
        first, second = (_trials(make) for _ in range(2))
    if first is None or second is None:
        return False
    carries_state = not all(data_equivalence(first[0], later, exact=True) for later in first[1:])
    return carries_state and data_equivalence(first, second, exact=True)


def seed_apart(env: VecEnv) -> None:
    """Reseed the envs' own generators, if two envs of a vector are about to draw the same numbers."""
    states = [tuple(states) for states in map_envs(env, single_env.generator_states) if states]
    if len(set(states)) < len(states):
        for index in range(env.num_envs):
            map_envs(env, partial(single_env.reseed_generators, index), [index])


def _trials(make: Callable[[], VecEnv]) -> list[Any] | None:
    with closing(make()) as env:
        actions = spaces.examples(env.action_space, _TRIAL_STEPS).astype(env.action_space.dtype)
        return next(iter(map_envs(env, partial(_episodes, actions))), None)


def _episodes(actions: Any, env: single_env.Env) -> list[Any]:
    """Return what each trial episode showed, with the env's generator states, since a rare draw may not show."""
    episodes: list[Any] = []
    for _ in range(_TRIAL_EPISODES):
        try:
            seen = single_env.trial(env, actions)
        except Exception:
            # An env may refuse actions that no policy would take.
            seen = []
        episodes.append((seen, single_env.generator_states(env)))
    return episodes
