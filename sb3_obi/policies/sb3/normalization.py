"""Normalise observations with a fixed copy of VecNormalize's statistics."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space


def part(batch: Batch, key: str | None) -> Batch:
    """Return one part of a Dict observation or space, or the whole of any other if ``key`` is None."""
    return batch if key is None else batch[key]


def parts(batch: Batch) -> dict[str | None, Batch]:
    """Return the parts of a Dict observation by key, or any other observation under the key None."""
    return dict(batch) if isinstance(batch, Mapping) else {None: batch}


def moments_of(wrapper: VecNormalize | None) -> dict[str | None, RunningMeanStd]:
    """Return a VecNormalize's running moments of the observations, keyed as by ``parts``."""
    return parts(wrapper.obs_rms) if wrapper is not None and wrapper.norm_obs else {}


@dataclass(frozen=True)
class Normalizer:
    """A function that scales observations as a VecNormalize did at one time.

    :param statistics: The mean and the scale of each normalised part, keyed as by ``parts``
    """

    statistics: dict[str | None, tuple[Array, Array]]
    clip: float = np.inf

    @classmethod
    def of(cls, wrapper: VecNormalize | None) -> "Normalizer":
        if wrapper is None:
            return cls({})
        statistics = {key: (m.mean.copy(), np.sqrt(m.var + wrapper.epsilon)) for key, m in moments_of(wrapper).items()}
        return cls(statistics, wrapper.clip_obs)

    def __call__(self, observations: Batch, ages: Array | None = None, key: str | None = None) -> Batch:
        """Return the normalised observations.

        If a VecFrameStack is outside the VecNormalize, each frame is scaled alone, and the zeros that pad the stack
        after a reset stay zeros.

        :param ages: The steps since each row's episode began. Where unknown, leading zero frames count as padding
        """
        if isinstance(observations, dict):
            return {name: self(array, ages, name) for name, array in observations.items()}
        if key not in self.statistics:
            return observations
        mean, scale = self.statistics[key]
        frames = np.reshape(observations, (len(observations), *mean.shape[:-1], -1, mean.shape[-1]))
        normalized = np.clip((frames - mean[..., None, :]) / scale[..., None, :], -self.clip, self.clip)
        if n_older := frames.shape[-2] - 1:
            real = np.cumsum(frames[..., :-1, :].any(axis=-1, keepdims=True), axis=-2) > 0
            if ages is not None:
                by_row = ages.reshape(-1, *[1] * (frames.ndim - 1))
                real = np.where(by_row < 0, real, by_row >= np.arange(n_older, 0, -1)[:, None])
            normalized[..., :-1, :] *= real
        return normalized.reshape(np.shape(observations)).astype(np.float32)

    def precedes_stack(self, space: Space) -> bool:
        """Return whether observations of this space are stacks of frames that were normalised one by one."""
        return any(part(space, key).shape != mean.shape for key, (mean, _) in self.statistics.items())

    def fingerprint(self) -> int:
        return zlib.crc32(b"".join(array.tobytes() for pair in self.statistics.values() for array in pair))
