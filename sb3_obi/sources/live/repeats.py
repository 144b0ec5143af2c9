"""Notice an env whose copies would play the same episodes as one another, whatever their seeds.

An env with a generator of its own, or one that walks through a list of scenarios, takes no notice of ``reset``'s seed.
Each new copy of it begins at the same place, so the copies' episodes are not independent.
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
from sb3_obi.sources.live.asking import ask

_TRIAL_STEPS = 200
_TRIAL_EPISODES = 3
"""Two neighbours in a list of scenarios may happen to be alike."""


def copies_repeat(env: VecEnv, make: Callable[[], VecEnv]) -> bool:
    """Whether an env from ``make`` carries something from one episode to the next that a second one starts with too.

    Two new envs each play a few episodes from one seed. An env that obeys the seed plays the same episode each time.
    One that draws from a global generator, or has had its generators seeded apart, differs from the other env.

    :param env: One from ``make``. It is not stepped
    """
    if all(ask(env, single_env.is_known)):
        return False
    with global_generators_kept():
        first, second = (_trials(make) for _ in range(2))
    if first is None or second is None:
        return False
    carries_state = not all(data_equivalence(first[0], later, exact=True) for later in first[1:])
    return carries_state and data_equivalence(first, second, exact=True)


def seed_apart(env: VecEnv) -> None:
    """Reseed any generators of the envs' own that are about to draw the same numbers as another env's."""
    states = [tuple(states) for states in ask(env, single_env.generator_states) if states]
    for index in range(env.num_envs) if len(set(states)) < len(states) else ():
        ask(env, partial(single_env.scatter_generators, index), [index])


def _trials(make: Callable[[], VecEnv]) -> list[Any] | None:
    with closing(make()) as env:
        actions = spaces.examples(env.action_space, _TRIAL_STEPS).astype(env.action_space.dtype)
        return next(iter(ask(env, partial(_episodes, actions))), None)


def _episodes(actions: Any, env: single_env.Env) -> list[Any]:
    """What each episode showed. Its own generators' states are part of that, as a rare draw may show in no trial."""
    episodes: list[Any] = []
    for _ in range(_TRIAL_EPISODES):
        try:
            seen = single_env.trial(env, actions)
        except Exception:
            # An env may refuse actions that no policy would take.
            seen = []
        episodes.append((seen, single_env.generator_states(env)))
    return episodes
