"""Copy a VecEnv, for rollouts that leave it alone or run elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_obi.common import spaces
from sb3_obi.common.frozen import Frozen
from sb3_obi.policies.sb3.normalization import moments_of
from sb3_obi.sources.live import freezing
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.environments import AnyEnv, statistics_held, vectorized
from sb3_obi.sources.live.raw import WATCH_ONLY, is_stock, wrappers
from sb3_obi.sources.live.single_env import scatter_generators

EnvMaker = Callable[[], VecEnv]
_TRIAL_STEPS = 32


class _OneOf(gym.Wrapper[Any, Any, Any, Any]):
    """Each episode is in one of the envs, all equally likely. Each is thawed when it is first needed."""

    def __init__(self, copies: list[Frozen]) -> None:
        self.copies, self.envs = copies, {0: freezing.thawed(copies[0])}
        self.rng, self.seeded = np.random.default_rng(0), set[int]()
        super().__init__(self.envs[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.rng, self.seeded = np.random.default_rng(seed), set()
        index = int(self.rng.integers(len(self.copies)))
        if index not in self.envs:
            self.envs[index] = freezing.thawed(self.copies[index])
        self.env = self.envs[index]
        seed = None if index in self.seeded else int(self.rng.integers(2**31))
        if seed is not None:
            scatter_generators(seed, self.env)
        self.seeded.add(index)
        return self.env.reset(seed=seed, options=options)

    def close(self) -> None:
        for env in self.envs.values():
            env.close()


def copy_of(name: str, env: VecEnv, tried: bool = True) -> EnvMaker:
    """Something that can be pickled, and that makes a single env like these, as they are now.

    :param name: The argument that asked for it
    :param tried: Make one now, so that a failure shows at once
    """
    layers = _layers(name, env)
    try:
        if not is_stock(env.unwrapped, (DummyVecEnv, SubprocVecEnv)):
            raise TypeError(f"it is a {type(env.unwrapped).__name__}")
        copies = ask(env, freezing.frozen)
        if len(copies) < env.num_envs:
            raise TypeError("it runs in other processes, and cannot be reached there without a Monitor around it")
        if tried:
            freezing.thawed(copies[0]).close()
    except Exception as error:
        raise ValueError(f"{name} cannot copy the env ({error}); pass a function that makes one") from error
    return partial(_made, layers, copies)


def _made(layers: list[Callable[[VecEnv], VecEnv]], copies: list[Frozen]) -> VecEnv:
    return _wrapped(layers, DummyVecEnv([lambda: _OneOf(copies) if copies[1:] else freezing.thawed(copies[0])]))


def made_apart(make: EnvMaker, rng: np.random.Generator) -> VecEnv:
    """An env that shares no draws with the others from ``make``."""
    env = make()
    ask(env, partial(scatter_generators, int(rng.spawn(1)[0].integers(2**31))))
    return env


def maker_of(given: AnyEnv, made: VecEnv) -> EnvMaker:
    """For other processes. ``made`` is what ``given`` gave in this one; it may be stepped."""
    if isinstance(given, str):
        # The id may be registered in this process alone.
        spec = gym.spec(made.get_attr("spec")[0].id)
        return lambda: vectorized("env", gym.make(spec))
    if callable(given):
        return partial(vectorized, "env", given)
    maker = copy_of("n_jobs or executor", made)
    actions = spaces.examples(made.action_space, _TRIAL_STEPS).astype(made.action_space.dtype)
    with statistics_held(made):
        if not all(ask(made, partial(freezing.steps_like_its_copy, actions))):
            raise ValueError(
                "n_jobs or executor cannot copy the env: from one seed, a copy steps otherwise than the original, "
                "so some of its settings are lost; pass a function that makes one"
            )
    return maker


def wrapped_like(training_env: VecEnv, env: VecEnv) -> VecEnv:
    return _wrapped(_layers("eval_env", training_env), env)


def _wrapped(layers: list[Callable[[VecEnv], VecEnv]], env: VecEnv) -> VecEnv:
    for layer in layers:
        env = layer(env)
    return env


def _layers(name: str, env: VecEnv) -> list[Callable[[VecEnv], VecEnv]]:
    """The VecEnv wrappers that shape observations. Policies do their own normalising."""
    layers: list[Callable[[VecEnv], VecEnv]] = []
    normalizer = vec_env.unwrap_vec_normalize(env)
    for wrapper in reversed(list(wrappers(env))):
        if is_stock(wrapper, (vec_env.VecFrameStack,)):
            stack = wrapper.stacked_obs
            layers.append(partial(vec_env.VecFrameStack, n_stack=stack.n_stack, channels_order=_stacking_order(stack)))
        elif is_stock(wrapper, (vec_env.VecTransposeImage,)):
            layers.append(partial(vec_env.VecTransposeImage, skip=wrapper.skip))
        elif is_stock(wrapper, (vec_env.VecExtractDictObs,)):
            layers.append(partial(vec_env.VecExtractDictObs, key=wrapper.key))
        elif not is_stock(wrapper, WATCH_ONLY) or (
            isinstance(wrapper, vec_env.VecNormalize) and wrapper is not normalizer and moments_of(wrapper)
        ):
            raise ValueError(f"{name} cannot add a {type(wrapper).__name__} to an env; give it a VecEnv that has one")
    return layers


def _stacking_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _stacking_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"
