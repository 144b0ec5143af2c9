"""Features of observations: the user's own, or default ones that need no tuning."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, compiled, numeric, read_only
from sb3_obi.common.spaces import Space
from sb3_obi.core.target import Target

MAX_FEATURES = 2048
"""The most dense features, and the most columns for one part of an observation. TD inverts a matrix of this size."""
N_WAVES = 64
"""The number of random Fourier features. More would fit finer detail, and each step would cost more."""
_FREQUENCY = 1.4
"""The waves' typical frequency, in radians per standard deviation of the inputs."""
_LARGEST_INPUT = 20.0
"""Standardised inputs are clipped here, so that one which barely moved at first cannot swamp the rest when it does."""
_MAX_INPUTS = 128
"""A larger Box is pooled. An observation with over twice as many columns is projected onto this many."""
_MAX_CODES = 64
"""The most one-hot codes for one discrete entry of an observation. Beyond that, neighbouring values share a code."""
_IMAGE_SIDE = 8
"""Images are pooled to this many cells along each axis."""
_RIDGE = 0.01
"""The penalty, for each sample, that keeps the fit of one map's waves by another's well conditioned."""


def user_features(target: Target, observations: Array) -> Array:
    """Return the user's features of packed observations, (n, d). A wrong shape or type raises an error."""
    assert target.settings.features is not None
    # The stored successors of images are lazy, and must be looked up first.
    observations = np.asarray(observations)
    result = target.settings.features(spaces.unpack(target.observation_space, observations))
    values = numeric("features", result)
    if values.ndim != 2 or len(values) != len(observations) or not 0 < values.shape[1] <= MAX_FEATURES:
        raise ValueError(
            f"features must map {len(observations)} observations to shape ({len(observations)}, d), with d "
            f"from 1 to {MAX_FEATURES}, got {values.shape}"
        )
    return values


def _has_few_states(space: Space) -> bool:
    """Return whether each whole state can have its own one-hot code, without the codes being projected."""
    return spaces.size(space) <= 2 * _MAX_INPUTS


def summarize(space: Space, observations: Array) -> Array:
    """Return observations as a modest number of columns: one-hot codes, pooled images and plain numbers."""
    if _has_few_states(space):
        return np.eye(int(spaces.size(space)))[spaces.to_indices(space, observations)]
    return np.hstack([_summarize_leaf(leaf, array) for leaf, array in spaces.leaves(space, observations)])


def _summarize_leaf(leaf: Space, array: Array) -> Array:
    flat = _flattened(array)
    if not isinstance(leaf, Box):
        low, high = (np.broadcast_to(limit, array.shape[1:]).ravel() for limit in spaces.limits(leaf))
        n_codes = np.minimum(high - low + 1, _MAX_CODES)
        if n_codes.sum() > MAX_FEATURES:
            return flat
        codes = ((flat - low) / (high - low + 1) * n_codes + 1e-9).astype(np.int64) + np.cumsum(n_codes) - n_codes
        one_hot = np.zeros((len(flat), n_codes.sum()), np.float32)
        np.put_along_axis(one_hot, codes, 1, axis=1)
        return one_hot
    for axis, length in enumerate(array.shape[1:] if flat.shape[1] > _MAX_INPUTS else (), start=1):
        n_cells = _IMAGE_SIDE if array.ndim > 2 else MAX_FEATURES
        if length > n_cells:
            cells = np.array_split(array, n_cells, axis=axis)
            array = np.stack([cell.sum(axis=axis, dtype=np.float32) for cell in cells], axis=axis)
    return _flattened(array)


def _flattened(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))


@dataclass(frozen=True)
class FeatureMap:
    """Standardises its inputs, and by default adds *waves*: random Fourier features (Rahimi and Recht, 2007).

    The inputs are the user's features, or a summary of the observation. Standardising them makes the result the same in
    any units.
    """

    mean: Array
    inverse_scale: Array
    projection: Array | None
    frequencies: Array
    phases: Array

    @staticmethod
    def inputs(target: Target, observations: Array) -> Array:
        """Return the map's inputs for packed observations."""
        if target.settings.features is not None:
            return user_features(target, observations)
        return summarize(target.observation_space, np.asarray(observations))

    @classmethod
    def fitted(cls, target: Target, inputs: Array) -> "FeatureMap":
        """Return a map that standardises by the mean and spread of these inputs."""
        mean = inputs.mean(axis=0, dtype=np.float64)
        scale = inputs.std(axis=0, dtype=np.float64)
        varies = scale > np.finfo(np.float32).eps * np.abs(mean)
        default = target.settings.features is None
        # The features are the same for every seed, so that the user's seed changes only the bootstrap.
        rng = np.random.default_rng(0)
        n_inputs = len(mean)
        n_varying = max(varies.sum(), 1)
        projection = None
        if default and n_inputs > 2 * _MAX_INPUTS:
            projection = rng.normal(size=(n_inputs, _MAX_INPUTS)) / np.sqrt(n_varying)
            n_inputs = n_varying = _MAX_INPUTS
        # One-hot codes of whole states already span every function of them.
        n_waves = N_WAVES * (default and not _has_few_states(target.observation_space))
        frequencies = rng.normal(size=(n_inputs, n_waves)) * _FREQUENCY / np.sqrt(n_varying)
        phases = rng.uniform(0, 2 * np.pi, n_waves)
        return cls(mean, varies / np.where(varies, scale, 1), projection, frequencies, phases)

    @property
    def dim(self) -> int:
        return sum(self.frequencies.shape)

    def __call__(self, inputs: Array, leading: Array) -> Array:
        """Return the ``leading`` columns and then the features, in single precision."""
        if inputs.shape[1] != len(self.mean):
            raise ValueError(f"features must always give {len(self.mean)} columns, as at first, got {inputs.shape[1]}")
        n_leading, n_waves = leading.shape[1], len(self.phases)
        inputs = read_only(inputs if inputs.dtype == np.float32 else inputs.astype(np.float64, copy=False))
        features = np.empty((len(inputs), n_leading + self.dim), np.float32)
        features[:, :n_leading] = leading
        plain = features[:, n_leading : features.shape[1] - n_waves]
        scaling = self.mean, self.inverse_scale, _LARGEST_INPUT if n_waves else np.inf
        if self.projection is None:
            _standardize(inputs, *scaling, features, n_leading)
        else:
            _standardize(inputs, *scaling, wide := np.empty(inputs.shape, np.float32), 0)
            plain[:] = wide @ self.projection.astype(np.float32)
        angles = plain @ self.frequencies.astype(np.float32)
        angles += self.phases.astype(np.float32)
        np.cos(angles, out=features[:, features.shape[1] - n_waves :])
        return features

    def basis_from(self, other: "FeatureMap") -> Array:
        """Return the matrix that turns another map's features into these. Both must lead with one constant column.

        The maps differ only in how they standardise. The result is exact for the inputs, and a least-squares fit for
        the waves. Whatever that fit misses, it still gives a valid feature of the observation.
        """
        n_plain, n_waves = self.frequencies.shape
        scale = np.divide(1, other.inverse_scale, out=np.zeros(len(other.mean)), where=other.inverse_scale > 0)
        basis = np.eye(1 + self.dim)
        n_exact = 1
        if self.projection is None:
            n_exact += n_plain
            plain = np.arange(1, n_exact)
            basis[plain, plain] = scale * self.inverse_scale
            basis[plain, 0] = (other.mean - self.mean) * self.inverse_scale
        if n_waves:
            inputs = other.mean + scale * np.random.default_rng(0).normal(size=(4 * self.dim, len(scale)))
            constant = np.ones((len(inputs), 1))
            theirs = other(inputs, constant).astype(np.float64)
            gaps = (self(inputs, constant) - theirs)[:, n_exact:]
            gram = theirs.T @ theirs + _RIDGE * len(inputs) * np.eye(len(basis))
            basis[n_exact:] += np.linalg.solve(gram, theirs.T @ gaps).T
        return basis


@compiled
def _standardize(inputs: Array, mean: Array, inverse_scale: Array, limit: float, out: Array, first: int) -> None:
    """Write the standardised inputs, clipped at ``limit``, into the columns of ``out`` from ``first`` on.

    NumPy's temporary arrays would slow a whole evaluation by over a tenth, given 64 inputs or more.
    """
    for i in range(len(inputs)):
        row = out[i, first:]
        for j in range(len(mean)):
            value = (inputs[i, j] - mean[j]) * inverse_scale[j]
            row[j] = limit if value > limit else -limit if value < -limit else value
