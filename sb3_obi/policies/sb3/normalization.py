"""A frozen copy of VecNormalize's observation statistics."""

import zlib
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space


def part(batch: Batch, key: str | None) -> Batch:
    return batch if key is None else batch[key]


def moments_of(wrapper: VecNormalize | None) -> dict[str | None, RunningMeanStd]:
    """Its running moments, by the key of a Dict observation, or None for a Box."""
    if wrapper is None or not wrapper.norm_obs:
        return {}
    return dict(wrapper.obs_rms.items()) if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}


@dataclass(frozen=True)
class Normalizer:
    """``statistics`` maps each key of a Dict observation, or None for a Box, to a mean and a scale."""

    statistics: dict[str | None, tuple[Array, Array]]
    clip: float = np.inf

    @classmethod
    def of(cls, wrapper: VecNormalize | None) -> "Normalizer":
        if wrapper is None or not wrapper.norm_obs:
            return cls({})
        moments = moments_of(wrapper)
        statistics = {key: (m.mean.copy(), np.sqrt(m.var + wrapper.epsilon)) for key, m in moments.items()}
        return cls(statistics, wrapper.clip_obs)

    def __call__(self, observations: Batch, ages: Array | None = None, key: str | None = None) -> Batch:
        """A frame stack outside VecNormalize joins frames on the last axis, and pads with zeros after a reset.

        :param ages: The steps since each row's episode began. Where unknown, leading zero frames are taken for padding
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
        return any(part(space, key).shape != mean.shape for key, (mean, _) in self.statistics.items())

    def fingerprint(self) -> int:
        return zlib.crc32(b"".join(array.tobytes() for pair in self.statistics.values() for array in pair))
