"""Copy a training env, for rollouts that leave it alone."""

import contextlib
import copy
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_obi.sources.environments import WATCH_ONLY, Env, recipes
from sb3_obi.sources.raw import wrappers


class _OneOf(gym.Wrapper[Any, Any, Any, Any]):
    """Each episode is in one of the envs, chosen at random. The training envs need not be alike."""

    def __init__(self, envs: list[Env]) -> None:
        super().__init__(envs[0])
        self.envs = envs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.rng = gym.utils.seeding.np_random(seed)[0]
        self.env = self.envs[self.rng.integers(len(self.envs))]
        return self.env.reset(seed=int(self.rng.integers(2**31)), options=options)


def copy_of(training_env: VecEnv) -> VecEnv:
    try:
        if isinstance(training_env.unwrapped, DummyVecEnv):
            envs = [_deep_copy(env) for env in training_env.unwrapped.envs]
        else:
            envs = [gym.make(recipe, render_mode=None) for recipe in recipes(training_env)]
        if not envs:
            raise TypeError("it runs in other processes, and is more than a registered id")
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(f"eval_env='auto' cannot copy the training env ({error}); pass an env") from error
    return wrapped_like(training_env, DummyVecEnv([lambda: envs[0] if len(envs) == 1 else _OneOf(envs)]))


def _deep_copy(env: Env) -> Env:
    # The copy must not write to the training run's monitor file.
    left_out: dict[int, Any] = {}
    layer = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, Monitor):
            left_out[id(layer.results_writer)] = None
        layer = layer.env
    duplicate = copy.deepcopy(env, left_out)
    # Such an env is copied by calling its constructor again, which loses whatever was set on it since.
    for name, value in vars(layer).items() if isinstance(layer, EzPickle) else ():
        with contextlib.suppress(TypeError, RuntimeError, copy.Error):
            vars(duplicate.unwrapped)[name] = copy.deepcopy(value, {id(layer): duplicate.unwrapped})
    return duplicate


def wrapped_like(training_env: VecEnv, env: VecEnv) -> VecEnv:
    """Add the VecEnv wrappers that shape observations. Policies do their own normalising."""
    for wrapper in reversed(list(wrappers(training_env))):
        if isinstance(wrapper, vec_env.VecFrameStack):
            env = vec_env.VecFrameStack(env, wrapper.stacked_obs.n_stack, _stacking_order(wrapper.stacked_obs))
        elif isinstance(wrapper, vec_env.VecTransposeImage):
            env = vec_env.VecTransposeImage(env, wrapper.skip)
        elif not isinstance(wrapper, WATCH_ONLY):
            raise ValueError(f"eval_env cannot be given a {type(wrapper).__name__}; pass a VecEnv that has one")
    return env


def _stacking_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _stacking_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"
