"""Recognise the envs whose transition tables are known to describe all that the agent sees.

Such an env's observations are Markov, and it is unchanged for as long as its table is. A class of the user's may do
more in ``step`` than its table says, and no trial can rule that out, so only the envs in the modules named here count.
"""

import pickle
import zlib
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.env_access import map_envs
from sb3_obi.sources.live.raw import PASS_THROUGH, is_stock, wrappers

_MODULES = {
    "sb3_obi.envs.sepsis",
    *(f"gymnasium.envs.toy_text.{name}" for name in ("frozen_lake", "cliffwalking", "taxi")),
}


def table_checksum(env: VecEnv) -> int | None:
    """Return a checksum of the table, the starts and the time limit, or None if no one table fits all the envs."""
    if not all(is_stock(wrapper, PASS_THROUGH) for wrapper in wrappers(env)):
        return None
    checksums = map_envs(env, partial(_checksum, {}))
    return checksums[0] if len(checksums) == env.num_envs and len(set(checksums)) == 1 else None


def _checksum(of_tables: dict[tuple[int, ...], int], env: single_env.Env) -> int | None:
    """Return one env's checksum, or None if its table is not known to describe it.

    :param of_tables: A cache of the tables' checksums by the ids of their rows, since envs may share a table
    """
    core: Any = env.unwrapped
    if not (all(getattr(method, "__module__", None) in _MODULES for method in (core.step, core.reset))):
        return None
    hides_state = len(np.unique(shown := getattr(core, "observation_of_state", ()))) < len(shown)
    # Taxi's fickle passenger changes destination, which its table does not show.
    if not single_env.is_plain(env) or getattr(core, "fickle_passenger", False) or hides_state:
        return None
    if (rows := tuple(map(id, core.P.values()))) not in of_tables:
        of_tables[rows] = zlib.crc32(pickle.dumps(core.P))
    return zlib.crc32(pickle.dumps((core.initial_state_distrib, single_env.stated_limit(env))), of_tables[rows])
