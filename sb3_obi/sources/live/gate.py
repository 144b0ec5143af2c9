"""Make an env play only the episodes that it is given seeds for.

A VecEnv resets an env as soon as it ends. With the seeded reset that follows, an env that steps through a list of
scenarios would skip every other one. Worker processes import this module, so it may not import Numba.
"""

import math
from typing import Any

from gymnasium.vector.utils import batch_space, create_empty_array, iterate
from stable_baselines3.common.monitor import Monitor

from sb3_obi.sources.live.single_env import GAME_OVER, RECORD, Env, end_game, layers

_GATE = "sb3_obi_gate"


class _Gate:
    """It stands in for the env's own ``reset`` and ``step``. Between episodes the env is left alone."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.own_methods = {name: vars(env)[name] for name in ("reset", "step") if name in vars(env)}
        self.own_reset, self.own_step = env.reset, env.step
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
        result = self.own_step(action)
        if (result[2] or result[3]) and self._game_is_over(result[4]):
            self.is_playing, self.has_ended = False, True
        return result

    def _game_is_over(self, info: dict[str, Any]) -> bool:
        if any(isinstance(layer, Monitor) for layer in layers(self.env)):
            return RECORD in info
        return all(vars(layer).get(GAME_OVER, True) for layer in layers(self.env))


def install(env: Env) -> None:
    gate = _Gate(env)
    vars(env).update({_GATE: gate, "reset": gate.reset, "step": gate.step})


def admit(first_unwanted_seed: int, env: Env) -> None:
    end_game(env)
    vars(env)[_GATE].first_unwanted_seed = first_unwanted_seed


def remove(env: Env) -> None:
    """It leaves the env ready to step, as a VecEnv does."""
    gate = vars(env).pop(_GATE)
    del vars(env)["reset"], vars(env)["step"]
    vars(env).update(gate.own_methods)
    if gate.has_ended:
        env.reset()
