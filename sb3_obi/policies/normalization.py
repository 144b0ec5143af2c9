"""A frozen copy of VecNormalize's observation statistics."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi.arrays import Array
from sb3_obi.spaces import Batch


def part(batch: Batch, key: str | None) -> Batch:
    return batch if key is None else batch[key]


@dataclass(frozen=True)
class Normalizer:
    """``statistics`` maps each key of a Dict observation, or None for a Box, to a mean and a scale."""

    statistics: dict[str | None, tuple[Array, Array]]
    clip: float = np.inf

    @classmethod
    def of(cls, wrapper: VecNormalize | None) -> "Normalizer":
        if wrapper is None or not wrapper.norm_obs:
            return cls({})
        moments: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
        statistics = {key: (m.mean.copy(), np.sqrt(m.var + wrapper.epsilon)) for key, m in moments.items()}
        return cls(statistics, wrapper.clip_obs)

    def __call__(self, observations: Batch, key: str | None = None) -> Batch:
        if isinstance(observations, dict):
            return {name: self(array, name) for name, array in observations.items()}
        if key not in self.statistics:
            return observations
        mean, scale = self.statistics[key]
        # A frame stack outside VecNormalize joins frames on the last axis, and pads with zeros after a reset.
        frames = np.reshape(observations, (len(observations), *mean.shape[:-1], -1, mean.shape[-1]))
        normalized = np.clip((frames - mean[..., None, :]) / scale[..., None, :], -self.clip, self.clip)
        normalized[..., :-1, :] *= np.cumsum(frames[..., :-1, :].any(axis=-1, keepdims=True), axis=-2) > 0
        return normalized.reshape(np.shape(observations)).astype(np.float32)

    def fingerprint(self) -> int:
        return zlib.crc32(b"".join(array.tobytes() for pair in self.statistics.values() for array in pair))
