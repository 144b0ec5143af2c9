"""Inspect a VecEnv's wrappers, and recover the raw observations and rewards from beneath VecNormalize."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space, map_batch
from sb3_obi.policies.sb3.normalization import Normalizer, part

STOCK_VECTORS = (vec_env.DummyVecEnv, vec_env.SubprocVecEnv)
PASS_THROUGH = (VecNormalize, vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
"""The wrappers that leave observations as they are, apart from the scaling that policies do for themselves."""
_CHANGED = (
    "{} changes the observations after VecNormalize has scaled them, so the raw ones cannot be recovered; "
    "make VecNormalize the outer wrapper"
)


def is_stock(env: VecEnv, kinds: tuple[type, ...]) -> bool:
    """Return whether a VecEnv or wrapper is one of these kinds, and overrides none of their methods for stepping."""
    methods = ("reset", "step", "step_async", "step_wait")
    return any(
        isinstance(env, kind) and all(getattr(type(env), name) is getattr(kind, name) for name in methods)
        for kind in kinds
    )


def is_all_stock(env: VecEnv, also: tuple[type, ...]) -> bool:
    """Return whether a VecEnv is one of SB3's, and its wrappers only rearrange observations or are in ``also``."""
    kinds = *also, VecFrameStack, vec_env.VecTransposeImage, vec_env.VecExtractDictObs
    return is_stock(env.unwrapped, STOCK_VECTORS) and all(is_stock(wrapper, kinds) for wrapper in wrappers(env))


def observation_space(env: VecEnv) -> Space:
    """Return a VecEnv's observation space, with its integer bounds widened if it stacks frames.

    VecFrameStack lists its bounds in the wrong order, and they leave out the zeros that it pads with.
    """
    stacked = any(isinstance(wrapper, VecFrameStack) for wrapper in wrappers(env))
    return _widened(env.observation_space) if stacked else env.observation_space


def _widened(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _widened(each)) for key, each in space.items()])
    if not isinstance(space, spaces.Box) or space.dtype.kind == "f":
        return space
    return spaces.Box(min(space.low.min(), 0), max(space.high.max(), 0), space.shape, space.dtype.type)


def wrappers(env: VecEnv) -> Iterator[VecEnvWrapper]:
    """Yield a VecEnv's wrappers, from the outermost in."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


class RawView:
    """Gives copies of a VecEnv's observations and rewards as they would be without VecNormalize.

    If a VecFrameStack is outside the VecNormalize, its stacks are rebuilt from raw frames. In the methods, ``seen`` is
    what the env returned, and ``before`` is the raw observations before the step.
    """

    def __init__(self, env: VecEnv) -> None:
        self.normalizers = [wrapper for wrapper in wrappers(env) if isinstance(wrapper, VecNormalize)]
        outermost = self.normalizers[0] if self.normalizers else None
        self.keys = list(Normalizer.of(outermost).statistics)
        self.space = observation_space(env)
        self.unknown: list[str] = []
        for wrapper in takewhile(lambda wrapper: self.keys and wrapper is not outermost, wrappers(env)):
            if any(_reshapes(wrapper, key) for key in self.keys):
                raise ValueError(_CHANGED.format(type(wrapper).__name__))
            if not is_stock(wrapper, (*PASS_THROUGH, VecFrameStack, vec_env.VecTransposeImage)):
                self.unknown.append(type(wrapper).__name__)

    def check(self, seen: Batch) -> None:
        """Raise if a wrapper of the user's has changed the observations since VecNormalize scaled them."""
        if not self.unknown:
            return
        scaled = self.normalizers[0].normalize_obs(self.normalizers[0].get_original_obs())
        for key in self.keys:
            frame = part(scaled, key)
            if not np.allclose(part(seen, key)[..., -frame.shape[-1] :], frame, atol=1e-6, equal_nan=True):
                raise ValueError(_CHANGED.format(" or ".join(self.unknown)))

    def rewards(self, seen: Array) -> Array:
        return self.normalizers[-1].get_original_reward() if self.normalizers else seen

    def first(self, seen: Batch) -> Batch:
        """Return the raw observations when no earlier ones are known. Older frames of a stack are unscaled."""
        if not self.keys:
            return map_batch(np.array, seen)
        statistics = Normalizer.of(self.normalizers[0]).statistics
        originals = self.normalizers[0].get_original_obs()

        def unstacked(key: str | None) -> Array:
            (mean, scale), stack = statistics[key], part(seen, key)
            n_frames = stack.shape[-1] // mean.shape[-1]
            older = np.where(stack == 0, 0, stack * np.tile(scale, n_frames) + np.tile(mean, n_frames))
            return np.concatenate([older[..., : -mean.shape[-1]], part(originals, key)], axis=-1)

        return self._replaced(seen, {key: unstacked(key) for key in self.keys})

    def following(self, before: Batch, seen: Batch, dones: Array) -> Batch:
        """Return the raw observations after a step."""
        if not self.keys:
            return map_batch(np.array, seen)
        self.check(seen)
        originals = self.normalizers[0].get_original_obs()
        stacks = {key: _pushed(part(before, key), part(originals, key)) for key in self.keys}
        for key, stack in stacks.items():
            stack[dones, ..., : -part(originals, key).shape[-1]] = 0
        return self._replaced(seen, stacks)

    def terminal(self, before: Batch, seen: Batch, env: int) -> tuple[Batch, bool]:
        """Return the raw last observation of one env's episode, and whether VecNormalize's clipping lost some of it."""
        if not self.keys:
            return map_batch(np.array, seen), False
        normalizer = Normalizer.of(self.normalizers[0])
        stacks = {}
        clipped = False
        for key, (mean, scale) in normalizer.statistics.items():
            frame = part(seen, key)[..., -mean.shape[-1] :]
            clipped |= bool((np.abs(frame) >= normalizer.clip).any())
            stacks[key] = _pushed(part(before, key)[env], frame * scale + mean)
        return self._replaced(seen, stacks), clipped

    def _replaced(self, seen: Batch, raw: dict[str | None, Array]) -> Batch:
        """Return a copy of ``seen`` with its normalised parts replaced by these, in the space's own dtypes."""
        for key, array in raw.items():
            dtype = part(self.space, key).dtype
            raw[key] = (array if dtype.kind == "f" else np.round(array)).astype(dtype)
        return raw[None] if None in raw else {key: raw[key] if key in raw else np.array(seen[key]) for key in seen}


def _pushed(stack: Array, frame: Array) -> Array:
    """Return a stack of frames with the oldest dropped and this one added."""
    return np.concatenate([stack[..., frame.shape[-1] :], frame], axis=-1)


def _reshapes(wrapper: VecEnvWrapper, key: str | None) -> bool:
    """Return whether a wrapper changes one part of the observations, other than by stacking along the last axis."""
    space = wrapper.observation_space
    if key is not None and not (isinstance(space, spaces.Dict) and key in space.spaces):
        return True
    inner, outer = part(wrapper.venv.observation_space, key), part(space, key)
    if isinstance(wrapper, VecFrameStack):
        return bool(inner.shape[:-1] != outer.shape[:-1])
    return bool(inner != outer)
