"""Copy a VecEnv, for rollouts that leave it alone or run elsewhere."""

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
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_obi.common import spaces
from sb3_obi.common.frozen import Frozen
from sb3_obi.policies.sb3.normalization import moments_of
from sb3_obi.sources.live import freezing, repeats, single_env
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.environments import AnyEnv, statistics_held, vectorized
from sb3_obi.sources.live.raw import WATCH_ONLY, has_stock_wrappers, is_stock, wrappers
from sb3_obi.sources.live.single_env import scatter_generators

EnvMaker = Callable[[], VecEnv]
_TRIAL_STEPS = 32
_BACKGROUND = "background=True"
_USUAL_ADVICE = "pass a function that makes one"
_ADVICE = {_BACKGROUND: "leave that out"}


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


@dataclass(frozen=True)
class Copies:
    """Some envs of a vector as they were at one time, and the wrappers that shape its observations."""

    layers: list[Callable[[VecEnv], VecEnv]]
    envs: list[Frozen]

    @classmethod
    def of(cls, name: str, env: VecEnv, indices: Sequence[int], tried: bool = False) -> "Copies":
        """
        :param name: The argument that asked for them
        :param tried: Make one now, so that a failure shows at once
        """
        return cls(_layers(name, env), _frozen_envs(name, env, indices, tried))

    def in_one(self) -> VecEnv:
        """A single env, each of whose episodes is in any of them."""
        envs = self.envs
        return _wrapped(self.layers, DummyVecEnv([lambda: _OneOf(envs) if envs[1:] else freezing.thawed(envs[0])]))

    def side_by_side(self, n_envs: int) -> VecEnv:
        copies = islice(cycle(self.envs), n_envs)
        return _wrapped(self.layers, DummyVecEnv([partial(_playing_copy, *each) for each in enumerate(copies)]))


def _playing_copy(index: int, copy: Frozen) -> single_env.Env:
    env = freezing.thawed(copy)
    # Some envs draw from their spaces, whose generators ``reset`` does not seed.
    env.unwrapped.action_space.seed(2 * index)
    env.unwrapped.observation_space.seed(2 * index + 1)
    # While it may be rendered, LunarLander simulates its exhaust too, which can take seven times as long.
    if not any(isinstance(layer, gym.wrappers.AddRenderObservation) for layer in single_env.layers(env)):
        env.unwrapped.render_mode = None
    return env


def _frozen_envs(name: str, env: VecEnv, indices: Sequence[int], tried: bool) -> list[Frozen]:
    try:
        if not is_stock(env.unwrapped, (DummyVecEnv, SubprocVecEnv)):
            raise TypeError(f"it is a {type(env.unwrapped).__name__}")
        copies = ask(env, freezing.frozen, indices)
        if len(copies) < len(indices):
            raise TypeError("it runs in other processes, and cannot be reached there without a Monitor around it")
        if tried:
            freezing.thawed(copies[0]).close()
    except Exception as error:
        raise ValueError(f"{name} cannot copy the env ({error}); {_ADVICE.get(name, _USUAL_ADVICE)}") from error
    return copies


def copy_of(name: str, env: VecEnv, tried: bool = True) -> EnvMaker:
    """Something that can be pickled, and that makes a single env like these, as they are now."""
    return Copies.of(name, env, range(env.num_envs), tried).in_one


def is_safe_to_copy(env: VecEnv) -> bool:
    """Whether stepping copies of it is certain to touch nothing else. An env of the user's own may drive anything."""
    is_plain = is_stock(env.unwrapped, (DummyVecEnv, SubprocVecEnv)) and has_stock_wrappers(env, WATCH_ONLY)
    return is_plain and sum(ask(env, single_env.is_known)) == env.num_envs


def gains_by_copies(env: VecEnv) -> bool:
    """Whether copies could play in its place unnoticed: it is safe to copy, runs here, and writes and shows nothing."""
    writers = (
        getattr(each, "results_writer", None) or isinstance(each, vec_env.VecVideoRecorder) for each in wrappers(env)
    )
    is_here = isinstance(env.unwrapped, DummyVecEnv) and not any(vars(env.unwrapped)["_options"])
    return is_here and is_safe_to_copy(env) and not any(writers) and not any(ask(env, freezing.has_output))


def widened_copy(env: VecEnv, n_envs: int) -> EnvMaker:
    """Each of its envs equally often, and about so many in all. The agent sees in them just what it would in these."""
    copies = Copies(_layers("eval_env", env, as_seen=True), _frozen_envs("eval_env", env, range(env.num_envs), False))
    return partial(copies.side_by_side, max(n_envs // env.num_envs, 1) * env.num_envs)


def _normalized(pickled: bytes, env: VecEnv) -> VecEnv:
    normalizer: vec_env.VecNormalize = pickle.loads(pickled)
    normalizer.set_venv(env)
    return normalizer


def whole_copy(env: VecEnv) -> EnvMaker:
    """As many envs, inside the same wrappers with all their state, but for those that write files."""
    envs = _frozen_envs(_BACKGROUND, env, range(env.num_envs), tried=False)
    kept = [wrapper for wrapper in wrappers(env) if not isinstance(wrapper, vec_env.VecVideoRecorder)]
    try:
        left_out = {"venv": None, "results_writer": None, "class_attributes": None}
        states = Frozen([(type(each), vars(each) | left_out) for each in kept], _as_usual)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise ValueError(f"{_BACKGROUND} cannot copy the env's wrappers ({error}); {_ADVICE[_BACKGROUND]}") from error
    return partial(_made_whole, envs, states)


def check_background_copy(env: VecEnv) -> None:
    """Raise unless a new copy of this env for each job would play as the env itself does."""
    make = whole_copy(env)
    make().close()
    if repeats.copies_repeat(env, make):
        raise ValueError(
            f"{_BACKGROUND} plays in a new copy of eval_env each time, and this env ignores its seed, "
            f"so every copy would play the same episodes; {_ADVICE[_BACKGROUND]}"
        )


def _as_usual(item: object) -> None:
    return None


def _made_whole(envs: list[Frozen], states: Frozen) -> VecEnv:
    env: VecEnv = DummyVecEnv([partial(freezing.thawed, each) for each in envs])
    for kind, state in reversed(states.thawed()):
        wrapper = object.__new__(kind)
        vars(wrapper).update(state, venv=env, class_attributes=dict(inspect.getmembers(kind)))
        env = wrapper
    return env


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


def _layers(name: str, env: VecEnv, as_seen: bool = False) -> list[Callable[[VecEnv], VecEnv]]:
    """The VecEnv wrappers that shape observations.

    :param as_seen: Also VecNormalize and VecMonitor. Otherwise policies do their own normalising
    """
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
        elif as_seen and isinstance(wrapper, vec_env.VecNormalize):
            layers.append(partial(_normalized, pickle.dumps(wrapper)))
        elif as_seen and isinstance(wrapper, vec_env.VecMonitor):
            layers.append(vec_env.VecMonitor)
        elif not is_stock(wrapper, WATCH_ONLY) or (
            isinstance(wrapper, vec_env.VecNormalize) and wrapper is not normalizer and moments_of(wrapper)
        ):
            raise ValueError(f"{name} cannot add a {type(wrapper).__name__} to an env; give it a VecEnv that has one")
    return layers


def _stacking_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _stacking_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"
