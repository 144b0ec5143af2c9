"""Features of observations: the user's own, or defaults that need no tuning."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, compiled, numeric, read_only
from sb3_obi.common.spaces import Space
from sb3_obi.core.target import Target

MAX_FEATURES = 2048
N_WAVES = 64
_CACHED_ROWS = 512
_MAX_INPUTS, _MAX_ONE_HOT, _IMAGE_SIDE = 128, 64, 8


def user_features(target: Target, observations: Array) -> Array:
    assert target.settings.features is not None
    # The window may hand out successors that it has yet to look up.
    observations = np.asarray(observations)
    result = target.settings.features(spaces.unpack(target.observation_space, observations))
    values = numeric("features", result.detach().cpu() if isinstance(result, torch.Tensor) else result)
    if values.ndim != 2 or len(values) != len(observations) or not 0 < values.shape[1] <= MAX_FEATURES:
        raise ValueError(
            f"features must map {len(observations)} observations to shape ({len(observations)}, d), with d "
            f"from 1 to {MAX_FEATURES}, got {values.shape}"
        )
    return values


def summarize(space: Space, observations: Array) -> Array:
    """Observations as a modest number of columns: one-hot codes, pooled images and plain numbers."""
    if spaces.size(space) <= 4 * _MAX_ONE_HOT:
        return np.eye(int(spaces.size(space)))[spaces.to_indices(space, observations)]
    return np.hstack([_summarize_leaf(leaf, array) for leaf, array in spaces.leaves(space, observations)])


def _summarize_leaf(leaf: Space, array: Array) -> Array:
    flat = _flattened(array)
    if not isinstance(leaf, Box):
        low, high = (np.broadcast_to(limit, array.shape[1:]).ravel() for limit in spaces.limits(leaf))
        n_codes = np.minimum(high - low + 1, _MAX_ONE_HOT)
        if n_codes.sum() > 16 * _MAX_INPUTS:
            return flat
        # Past the limit, neighbouring values share a code.
        codes = ((flat - low) / (high - low + 1) * n_codes + 1e-9).astype(np.int64) + np.cumsum(n_codes) - n_codes
        one_hot = np.zeros((len(flat), n_codes.sum()), np.float32)
        np.put_along_axis(one_hot, codes, 1, axis=1)
        return one_hot
    for axis, length in enumerate(array.shape[1:] if flat.shape[1] > _MAX_INPUTS else (), start=1):
        n_cells = _IMAGE_SIDE if array.ndim > 2 else 16 * _MAX_INPUTS
        if length > n_cells:
            cells = np.array_split(array, n_cells, axis=axis)
            array = np.stack([cell.sum(axis=axis, dtype=np.float32) for cell in cells], axis=axis)
    return _flattened(array)


def _flattened(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))


@dataclass(frozen=True)
class FeatureMap:
    """Standardised inputs; by default also random Fourier features of them (Rahimi and Recht, 2007).

    The inputs are the user's features, or a summary of the observation. Standardising them makes the
    result the same in any units.
    """

    mean: Array
    inverse_scale: Array
    projection: Array | None
    frequencies: Array
    phases: Array

    @staticmethod
    def inputs(target: Target, observations: Array) -> Array:
        if target.settings.features is not None:
            return user_features(target, observations)
        return summarize(target.observation_space, np.asarray(observations))

    @classmethod
    def fitted(cls, target: Target, inputs: Array) -> "FeatureMap":
        mean = inputs.mean(axis=0, dtype=np.float64)
        scale = inputs.std(axis=0, dtype=np.float64)
        varies = scale > 1e-7 * np.abs(mean)
        default = target.settings.features is None
        # The same features under every seed: the seed should move only the bootstrap.
        rng = np.random.default_rng(0)
        n_inputs = len(mean)
        n_varying = max(varies.sum(), 1)
        projection = None
        if default and n_inputs > 2 * _MAX_INPUTS:
            projection = rng.normal(size=(n_inputs, _MAX_INPUTS)) / np.sqrt(n_varying)
            n_inputs = n_varying = _MAX_INPUTS
        # One-hot codes of whole states already span every function of them.
        n_waves = N_WAVES * (default and spaces.size(target.observation_space) > 4 * _MAX_ONE_HOT)
        frequencies = rng.normal(size=(n_inputs, n_waves)) * 1.4 / np.sqrt(n_varying)
        phases = rng.uniform(0, 2 * np.pi, n_waves)
        return cls(mean, varies / np.where(varies, scale, 1), projection, frequencies, phases)

    @property
    def dim(self) -> int:
        return sum(self.frequencies.shape)

    def __call__(self, inputs: Array, leading: Array) -> Array:
        """The features, after the ``leading`` columns. Single precision loses nothing: any features will do."""
        if inputs.shape[1] != len(self.mean):
            raise ValueError(f"features must always give {len(self.mean)} columns, as at first, got {inputs.shape[1]}")
        features = np.empty((len(inputs), leading.shape[1] + self.dim), np.float32)
        inputs = read_only(inputs if inputs.dtype == np.float32 else inputs.astype(np.float64, copy=False))
        n_leading, n_waves = leading.shape[1], len(self.phases)
        features[:, :n_leading] = leading
        # An input that barely moved at first must not swamp the rest when it does.
        scaling = self.mean, self.inverse_scale, 20.0 if n_waves else np.inf
        plain = slice(n_leading, features.shape[1] - n_waves)
        if self.projection is None:
            _standardize(inputs, *scaling, features, n_leading)
        else:
            _standardize(inputs, *scaling, wide := np.empty(inputs.shape, np.float32), 0)
            features[:, plain] = wide @ self.projection.astype(np.float32)
        frequencies, phases = self.frequencies.astype(np.float32), self.phases.astype(np.float32)
        for first in range(0, len(features) if n_waves else 0, _CACHED_ROWS):
            rows = features[first : first + _CACHED_ROWS]
            rows[:, -n_waves:] = np.cos(rows[:, plain] @ frequencies + phases)
        return features

    def basis_from(self, other: "FeatureMap", n_leading: int) -> Array:
        """A matrix that turns another map's features into these. The first leading column must be the constant.

        The maps differ in how they standardised. That is exact for the inputs themselves, and a least-squares fit for
        their waves; whatever the fit misses, the result is still a feature of the observation.
        """
        n_plain, n_waves = self.frequencies.shape
        scale = np.divide(1, other.inverse_scale, out=np.zeros(len(other.mean)), where=other.inverse_scale > 0)
        basis, fitted = np.eye(n_leading + self.dim), n_leading
        if self.projection is None:
            plain = np.arange(n_leading, fitted := n_leading + n_plain)
            basis[plain, plain] = scale * self.inverse_scale
            basis[plain, 0] = (other.mean - self.mean) * self.inverse_scale
        if n_waves:
            inputs = other.mean + scale * np.random.default_rng(0).normal(size=(4 * self.dim, len(scale)))
            leading = np.eye(1, n_leading).repeat(len(inputs), axis=0)
            theirs = other(inputs, leading).astype(np.float64)
            gaps = (self(inputs, leading) - theirs)[:, fitted:]
            gram = theirs.T @ theirs + 0.01 * len(inputs) * np.eye(len(basis))
            basis[fitted:] += np.linalg.solve(gram, theirs.T @ gaps).T
        return basis


@compiled
def _standardize(inputs: Array, mean: Array, inverse_scale: Array, limit: float, out: Array, first: int) -> None:
    """Into the columns of ``out`` from ``first`` on."""
    for i in range(len(inputs)):
        row = out[i, first:]
        for j in range(len(mean)):
            value = (inputs[i, j] - mean[j]) * inverse_scale[j]
            row[j] = limit if value > limit else -limit if value < -limit else value
