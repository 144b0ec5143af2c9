"""Tell when an env's transition table is known to describe all that the agent sees.

Its observations are then Markov, and it is unchanged for as long as the table is. A class of the user's own may do
more in ``step`` than its table says, and no trial can rule that out, so only the classes named here are believed.
"""

import pickle
import zlib
from functools import partial
from typing import Any

import numpy as np
from gymnasium.envs import toy_text
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.raw import WATCH_ONLY, is_stock, wrappers

_MODULES = {kind.__module__ for kind in (toy_text.FrozenLakeEnv, toy_text.CliffWalkingEnv, toy_text.TaxiEnv)}
_MODULES.add("sb3_obi.envs.sepsis")


def table_checksum(env: VecEnv) -> int | None:
    """A number that changes if the table, the starts or the time limit do. None if no one table describes the envs."""
    if not all(is_stock(wrapper, WATCH_ONLY) for wrapper in wrappers(env)):
        return None
    checksums = ask(env, partial(_checksum, {}))
    return checksums[0] if len(checksums) == env.num_envs and len(set(checksums)) == 1 else None


def _checksum(of_tables: dict[tuple[int, ...], int], env: single_env.Env) -> int | None:
    """:param of_tables: Those of the tables so far, by the ids of their rows, which envs may share"""
    core: Any = env.unwrapped
    if not (all(getattr(method, "__module__", None) in _MODULES for method in (core.step, core.reset))):
        return None
    hides_state = len(np.unique(shown := getattr(core, "observation_of_state", ()))) < len(shown)
    # A fickle passenger changes destination outside the table.
    if not single_env.is_plain(env) or getattr(core, "fickle_passenger", False) or hides_state:
        return None
    if (rows := tuple(map(id, core.P.values()))) not in of_tables:
        of_tables[rows] = zlib.crc32(pickle.dumps(core.P))
    return zlib.crc32(pickle.dumps((core.initial_state_distrib, single_env.stated_limit(env))), of_tables[rows])
