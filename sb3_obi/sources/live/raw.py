"""See through VecNormalize to a VecEnv's own observations and rewards."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space, map_batch
from sb3_obi.policies.sb3.normalization import Normalizer, part

WATCH_ONLY = (VecNormalize, vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
_CHANGED = (
    "{} changes the observations after VecNormalize has scaled them, so the raw ones cannot be recovered; "
    "make VecNormalize the outer wrapper"
)


def is_stock(env: VecEnv, kinds: tuple[type, ...]) -> bool:
    """Whether it is one of these, and steps as they do."""
    methods = ("reset", "step", "step_async", "step_wait")
    return any(
        isinstance(env, kind) and all(getattr(type(env), name) is getattr(kind, name) for name in methods)
        for kind in kinds
    )


def has_stock_wrappers(env: VecEnv, also: tuple[type, ...]) -> bool:
    """Whether each of its wrappers is one of these, or one of SB3's that only rearranges observations."""
    kinds = *also, VecFrameStack, vec_env.VecTransposeImage, vec_env.VecExtractDictObs
    return all(is_stock(wrapper, kinds) for wrapper in wrappers(env))


def observation_space(env: VecEnv) -> Space:
    """VecFrameStack's bounds are in the wrong order, and leave out the zeros that it pads with."""
    stacked = any(isinstance(wrapper, VecFrameStack) for wrapper in wrappers(env))
    return _widened(env.observation_space) if stacked else env.observation_space


def _widened(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _widened(each)) for key, each in space.items()])
    if not isinstance(space, spaces.Box) or space.dtype.kind == "f":
        return space
    return spaces.Box(min(space.low.min(), 0), max(space.high.max(), 0), space.shape, space.dtype.type)


def wrappers(env: VecEnv) -> Iterator[VecEnvWrapper]:
    """From the outermost in."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


class RawView:
    """A frame stack outside VecNormalize is rebuilt from raw frames."""

    def __init__(self, env: VecEnv) -> None:
        self.normalizers = [wrapper for wrapper in wrappers(env) if isinstance(wrapper, VecNormalize)]
        outermost = self.normalizers[0] if self.normalizers else None
        self.keys = list(Normalizer.of(outermost).statistics)
        self.space = observation_space(env)
        self.unknown: list[str] = []
        for wrapper in wrappers(env) if self.keys else ():
            if wrapper is outermost:
                break
            if any(_reshapes(wrapper, key) for key in self.keys):
                raise ValueError(_CHANGED.format(type(wrapper).__name__))
            if not is_stock(wrapper, (*WATCH_ONLY, VecFrameStack, vec_env.VecTransposeImage)):
                self.unknown.append(type(wrapper).__name__)

    def check(self, seen: Batch) -> None:
        """Raises unless the observations that the env last returned are as VecNormalize left them."""
        scaled = self.normalizers[0].normalize_obs(self.normalizers[0].get_original_obs()) if self.unknown else None
        for key in self.keys if self.unknown else ():
            frame = part(scaled, key)
            if not np.allclose(part(seen, key)[..., -frame.shape[-1] :], frame, atol=1e-6, equal_nan=True):
                raise ValueError(_CHANGED.format(" or ".join(self.unknown)))

    def rewards(self, seen: Array) -> Array:
        return self.normalizers[-1].get_original_reward() if self.normalizers else seen

    def first(self, seen: Batch) -> Batch:
        """The observations that the env last returned, with nothing known of earlier ones."""
        if not self.keys:
            return seen
        statistics = Normalizer.of(self.normalizers[0]).statistics
        originals = self.normalizers[0].get_original_obs()

        def unstacked(key: str | None) -> Array:
            (mean, scale), stack = statistics[key], part(seen, key)
            n_frames = stack.shape[-1] // mean.shape[-1]
            older = np.where(stack == 0, 0, stack * np.tile(scale, n_frames) + np.tile(mean, n_frames))
            return np.concatenate([older[..., : -mean.shape[-1]], part(originals, key)], axis=-1)

        return self._replaced(seen, {key: unstacked(key) for key in self.keys})

    def following(self, before: Batch, seen: Batch, dones: Array) -> Batch:
        """The observations that a step returned, where some are normalised."""
        self.check(seen)
        originals = self.normalizers[0].get_original_obs()
        stacks = {key: _pushed(part(before, key), part(originals, key)) for key in self.keys}
        for key, stack in stacks.items():
            stack[dones, ..., : -part(originals, key).shape[-1]] = 0
        return self._replaced(seen, stacks)

    def terminal(self, before: Batch, seen: Batch, env: int) -> tuple[Batch, bool]:
        """One env's last observation of an episode, and whether clipping lost some of it."""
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
        for key, array in raw.items():
            dtype = part(self.space, key).dtype
            raw[key] = (array if dtype.kind == "f" else np.round(array)).astype(dtype)
        return raw[None] if None in raw else {key: raw[key] if key in raw else np.array(seen[key]) for key in seen}


def _pushed(stack: Array, frame: Array) -> Array:
    return np.concatenate([stack[..., frame.shape[-1] :], frame], axis=-1)


def _reshapes(wrapper: VecEnvWrapper, key: str | None) -> bool:
    space = wrapper.observation_space
    if key is not None and not (isinstance(space, spaces.Dict) and key in space.spaces):
        return True
    inner, outer = part(wrapper.venv.observation_space, key), part(space, key)
    if isinstance(wrapper, VecFrameStack):
        return bool(inner.shape[:-1] != outer.shape[:-1])
    return bool(inner != outer)
