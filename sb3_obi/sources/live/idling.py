"""Make an env idle between the episodes that it is given seeds for.

A VecEnv resets an env as soon as its episode ends, and steps it until all the others have finished too. Those extra
episodes would go into the Monitor's log, and an env that walks through a list of scenarios would skip some of them.
"""

import math
from typing import Any

from gymnasium.vector.utils import batch_space, create_empty_array, iterate
from stable_baselines3.common.monitor import Monitor

from sb3_obi.sources.live.single_env import GAME_OVER, RECORD, Env, end_game, layers

_IDLER = "sb3_obi_idler"


class _Idler:
    """Replaces an env's ``reset`` and ``step`` by versions that do nothing between its seeded episodes.

    Replacing methods is a trick, kept because a ``gym.Wrapper`` cannot do the job: a SubprocVecEnv's worker holds its
    env in a local variable, so no wrapper can be put around it. One put inside would not stop the Monitor.
    """

    def __init__(self, env: Env) -> None:
        self.env = env
        self.own_methods = {name: vars(env)[name] for name in ("reset", "step") if name in vars(env)}
        self.own_reset = env.reset
        self.own_step = env.step
        self.blank = next(iterate(batch_space(env.observation_space, 1), create_empty_array(env.observation_space)))
        self.first_unwanted_seed = math.inf
        self.is_playing = False
        self.has_ended = False

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.is_playing = seed < self.first_unwanted_seed
        if not self.is_playing:
            return self.blank, {}
        self.has_ended = False
        return self.own_reset(seed=seed, **options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not self.is_playing:
            return self.blank, 0.0, False, False, {}
        _, _, terminated, truncated, info = result = self.own_step(action)
        if (terminated or truncated) and self._game_is_over(info):
            self.is_playing = False
            self.has_ended = True
        return result

    def _game_is_over(self, info: dict[str, Any]) -> bool:
        """Return whether an episode's end is final. The loss of a life is not."""
        if any(isinstance(layer, Monitor) for layer in layers(self.env)):
            return RECORD in info
        return all(vars(layer).get(GAME_OVER, True) for layer in layers(self.env))


def install(env: Env) -> None:
    """Make an env idle, until it is reset with a seed."""
    idler = _Idler(env)
    vars(env).update({_IDLER: idler, "reset": idler.reset, "step": idler.step})


def allow_seeds_below(limit: int, env: Env) -> None:
    """Let an env play an episode at its next reset, unless that has a seed of ``limit`` or more."""
    end_game(env)
    vars(env)[_IDLER].first_unwanted_seed = limit


def remove(env: Env) -> None:
    """Give an env its own methods back, and leave it ready to step, as a VecEnv would."""
    idler = vars(env).pop(_IDLER)
    del vars(env)["reset"], vars(env)["step"]
    vars(env).update(idler.own_methods)
    if idler.has_ended:
        env.reset()
