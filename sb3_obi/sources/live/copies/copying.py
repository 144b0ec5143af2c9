"""Copy a VecEnv, so that policies can play without disturbing it, or in another process.

A function's ``name`` is the user's argument that asked for the copy, which its errors quote.
"""

import inspect
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_obi.common import spaces
from sb3_obi.common.frozen import Frozen
from sb3_obi.policies.sb3.normalization import moments_of
from sb3_obi.policies.sb3.zoo import wrapped
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.copies import freezing, repeats
from sb3_obi.sources.live.env_access import holds_for_all, map_envs
from sb3_obi.sources.live.environments import AnyEnv, statistics_held, vectorized
from sb3_obi.sources.live.raw import PASS_THROUGH, STOCK_VECTORS, is_all_stock, is_stock, wrappers
from sb3_obi.sources.live.single_env import reseed_generators

EnvMaker = Callable[[], VecEnv]
_Layers = list[Callable[[VecEnv], VecEnv]]
_TRIAL_STEPS = 32
"""The steps on which a worker's copy is compared with the original. They are few because the env may be slow."""
_BACKGROUND = "background=True"


class _OneOf(gym.Wrapper[Any, Any, Any, Any]):
    """An env that plays each episode in one of several envs, chosen at random. Each is made when first needed."""

    def __init__(self, copies: list[Frozen]) -> None:
        self.copies = copies
        self.envs = {0: freezing.thawed(copies[0])}
        self.rng = np.random.default_rng(0)
        self.seeded: set[int] = set()
        super().__init__(self.envs[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
            self.seeded = set()
        index = int(self.rng.integers(len(self.copies)))
        if index not in self.envs:
            self.envs[index] = freezing.thawed(self.copies[index])
        self.env = self.envs[index]
        seed = None
        if index not in self.seeded:
            seed = int(self.rng.integers(2**31))
            reseed_generators(seed, self.env)
            self.seeded.add(index)
        return self.env.reset(seed=seed, options=options)

    def close(self) -> None:
        for env in self.envs.values():
            env.close()


@dataclass(frozen=True)
class Copies:
    """Some envs of a vector as they were at one time, and the wrappers that shape the vector's observations."""

    layers: _Layers
    envs: list[Frozen]

    @classmethod
    def of(cls, name: str, env: VecEnv, indices: Sequence[int], tried: bool = False) -> "Copies":
        """Freeze the envs at these indices.

        :param tried: Make one copy now, so that a failure shows at once
        """
        return cls(_layers(name, env), _frozen_envs(name, env, indices, tried))

    def in_one(self) -> VecEnv:
        """Return a vector of one env, which plays each episode in a randomly chosen copy."""
        make = partial(_OneOf, self.envs) if self.envs[1:] else partial(freezing.thawed, self.envs[0])
        return wrapped(DummyVecEnv([make]), self.layers)

    def side_by_side(self, n_envs: int) -> VecEnv:
        """Return a vector of ``n_envs`` copies, which takes the frozen envs in turn."""
        copies = islice(cycle(self.envs), n_envs)
        return wrapped(DummyVecEnv([partial(_playing_copy, *each) for each in enumerate(copies)]), self.layers)


def _playing_copy(index: int, copy: Frozen) -> single_env.Env:
    """Return the copy at this index of a vector. It has no render mode, unless its observations need one."""
    env = freezing.thawed(copy)
    # Some envs draw from their spaces, whose generators ``reset`` does not seed.
    env.unwrapped.action_space.seed(2 * index)
    env.unwrapped.observation_space.seed(2 * index + 1)
    # With a render mode, LunarLander simulates its exhaust too, which can take seven times as long.
    if not any(isinstance(layer, gym.wrappers.AddRenderObservation) for layer in single_env.layers(env)):
        env.unwrapped.render_mode = None
    return env


def _frozen_envs(name: str, env: VecEnv, indices: Sequence[int], tried: bool) -> list[Frozen]:
    try:
        if not is_stock(env.unwrapped, STOCK_VECTORS):
            raise TypeError(f"it is a {type(env.unwrapped).__name__}")
        copies = map_envs(env, freezing.frozen, indices)
        if len(copies) < len(indices):
            raise TypeError("it runs in other processes, and cannot be reached there without a Monitor around it")
        if tried:
            freezing.thawed(copies[0]).close()
    except Exception as error:
        advice = "leave that out" if name == _BACKGROUND else "pass a function that makes one"
        raise ValueError(f"{name} cannot copy the env ({error}); {advice}") from error
    return copies


def copy_of(name: str, env: VecEnv, tried: bool = True) -> EnvMaker:
    """Return a function that makes a single env like those of this vector, as they are now. It can be pickled."""
    return Copies.of(name, env, range(env.num_envs), tried).in_one


def is_safe_to_copy(env: VecEnv) -> bool:
    """Return whether stepping a copy is sure to affect nothing else. A user's own env might drive real hardware."""
    return is_all_stock(env, PASS_THROUGH) and holds_for_all(env, single_env.is_known)


def gains_by_copies(env: VecEnv) -> bool:
    """Return whether copies could replace an env unnoticed: it is safe to copy, runs here, and has no output."""
    writers = (
        getattr(each, "results_writer", None) or isinstance(each, vec_env.VecVideoRecorder) for each in wrappers(env)
    )
    # Options that are set for the next reset would not reach the copies.
    is_here = isinstance(env.unwrapped, DummyVecEnv) and not any(vars(env.unwrapped)["_options"])
    return is_here and is_safe_to_copy(env) and not any(writers) and not any(map_envs(env, freezing.has_output))


def widened_copy(env: VecEnv, n_envs: int) -> EnvMaker:
    """Return a function that makes a vector of about ``n_envs`` copies, equally many of each env.

    The agent sees in it just what it would see in the original, VecNormalize included.
    """
    copies = Copies(_layers("eval_env", env, whole=True), _frozen_envs("eval_env", env, range(env.num_envs), False))
    return partial(copies.side_by_side, max(n_envs // env.num_envs, 1) * env.num_envs)


def _normalized(pickled: bytes, env: VecEnv) -> VecEnv:
    normalizer: vec_env.VecNormalize = pickle.loads(pickled)
    normalizer.set_venv(env)
    return normalizer


def whole_copy(env: VecEnv) -> EnvMaker:
    """Return a function that makes a copy of the whole vector, with all its wrappers but those that write files."""
    envs = _frozen_envs(_BACKGROUND, env, range(env.num_envs), tried=False)
    kept = [wrapper for wrapper in wrappers(env) if not isinstance(wrapper, vec_env.VecVideoRecorder)]
    left_out = {"venv": None, "results_writer": None, "class_attributes": None}
    try:
        states = Frozen([(type(each), vars(each) | left_out) for each in kept])
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise ValueError(f"{_BACKGROUND} cannot copy the env's wrappers ({error}); leave that out") from error
    return partial(_made_whole, envs, states)


def check_background_copy(env: VecEnv) -> None:
    """Raise unless a new copy of this env for each job would play as the env itself does."""
    make = whole_copy(env)
    make().close()
    if repeats.copies_repeat(env, make):
        raise ValueError(
            f"{_BACKGROUND} plays in a new copy of eval_env each time, and this env ignores its seed, "
            "so every copy would play the same episodes; leave that out"
        )


def _made_whole(envs: list[Frozen], states: Frozen) -> VecEnv:
    env: VecEnv = DummyVecEnv([partial(freezing.thawed, each) for each in envs])
    for kind, state in reversed(states.thawed()):
        wrapper = object.__new__(kind)
        vars(wrapper).update(state, venv=env, class_attributes=dict(inspect.getmembers(kind)))
        env = wrapper
    return env


def made_apart(make: EnvMaker, rng: np.random.Generator) -> VecEnv:
    """Make an env, and reseed its generators so that it shares no draws with the others from ``make``."""
    env = make()
    map_envs(env, partial(reseed_generators, int(rng.spawn(1)[0].integers(2**31))))
    return env


def maker_of(given: AnyEnv, made: VecEnv) -> EnvMaker:
    """Return a function that makes the user's env in another process, or raise if a copy would differ.

    :param made: The env that ``given`` gave in this process. It may be reset and stepped
    """
    if isinstance(given, str):
        # The id may be registered in this process alone.
        spec = gym.spec(made.get_attr("spec")[0].id)
        return lambda: vectorized("env", gym.make(spec))
    if callable(given):
        return partial(vectorized, "env", given)
    maker = copy_of("n_jobs or executor", made)
    actions = spaces.examples(made.action_space, _TRIAL_STEPS).astype(made.action_space.dtype)
    with statistics_held(made):
        if not all(map_envs(made, partial(freezing.steps_like_its_copy, actions))):
            raise ValueError(
                "n_jobs or executor cannot copy the env: from one seed, a copy steps otherwise than the original, "
                "so some of its settings are lost; pass a function that makes one"
            )
    return maker


def wrapped_like(training_env: VecEnv, env: VecEnv) -> VecEnv:
    """Return ``env`` inside the wrappers that shape the training env's observations."""
    return wrapped(env, _layers("eval_env", training_env))


def _layers(name: str, env: VecEnv, whole: bool = False) -> _Layers:
    """Return a function that adds each of the wrappers that shape a VecEnv's observations, from the innermost out.

    :param whole: Include VecNormalize and VecMonitor. Otherwise policies do their own normalising
    """
    layers: _Layers = []
    normalizer = vec_env.unwrap_vec_normalize(env)
    for wrapper in reversed(list(wrappers(env))):
        if is_stock(wrapper, (vec_env.VecFrameStack,)):
            stack = wrapper.stacked_obs
            layers.append(partial(vec_env.VecFrameStack, n_stack=stack.n_stack, channels_order=_stacking_order(stack)))
        elif is_stock(wrapper, (vec_env.VecTransposeImage,)):
            layers.append(partial(vec_env.VecTransposeImage, skip=wrapper.skip))
        elif is_stock(wrapper, (vec_env.VecExtractDictObs,)):
            layers.append(partial(vec_env.VecExtractDictObs, key=wrapper.key))
        elif whole and isinstance(wrapper, vec_env.VecNormalize):
            layers.append(partial(_normalized, pickle.dumps(wrapper)))
        elif whole and isinstance(wrapper, vec_env.VecMonitor):
            layers.append(vec_env.VecMonitor)
        elif not is_stock(wrapper, PASS_THROUGH) or (
            isinstance(wrapper, vec_env.VecNormalize) and wrapper is not normalizer and moments_of(wrapper)
        ):
            raise ValueError(f"{name} cannot add a {type(wrapper).__name__} to an env; give it a VecEnv that has one")
    return layers


def _stacking_order(stack: Any) -> Any:
    """Return the ``channels_order`` that a VecFrameStack was made with."""
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _stacking_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"
