"""Scalar steps, ``θʲ ← θʲ + α_t Wʲ_t (b_t − A_t θʲ)``, with Polyak-Ruppert averaging (Ramprasad et al., 2023)."""

import numpy as np
import torch

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Observations, Rows
from sb3_obi.lsa.path import IteratePath, within_segments
from sb3_obi.lsa.step_sizes import StepSize
from sb3_obi.lsa.weights import NO_SEED, Weights, fill_signs


def padded_columns(weights: Weights) -> int:
    """Return the number of columns of iterates: one more than the replicates, rounded up to whole vector registers."""
    return -(-(weights.n_columns + 1) // 16) * 16 if weights.has_ensemble else 1


class ScalarGain:
    """Keeps the iterates of the estimate and of its replicates, and their averages.

    ``theta`` is (runs, d, columns). Column 0 is unweighted, and columns 1 to B are the replicates, if there are any.
    Extrapolation adds a second run, at twice the step size. With ``lag = Σ (n − 1) Δ_n``, the average of the iterates
    is ``θ − lag / n``, so a step touches only the coordinates that it changes.

    Each step depends on the one before, so a compiled loop takes them on the CPU, whatever the device.
    """

    def __init__(self, first_iterate: Array, step_size: StepSize, weights: Weights) -> None:
        self.step_size, self.weights, self.n_steps = step_size, weights, 0
        first = torch.tensor(first_iterate, dtype=torch.float64, device="cpu")
        self.theta = first[None, :, None].repeat(1 + step_size.extrapolate, 1, padded_columns(weights))
        self.lag = torch.zeros_like(self.theta)
        self.path = IteratePath(len(first), step_size.burn_in) if weights.is_path else None

    def update(self, observations: Observations, blocks: Array) -> None:
        """Take one step for each observation. Steps in the same block share their bootstrap weights."""
        if self.path is None:
            self._step(observations, blocks)
            return
        for part in within_segments(self.n_steps, len(observations)):
            self._step(observations[part], blocks[part])
            self.path.note(self.n_steps, max(self.n_steps - self.step_size.burn_in, 0) * self._average()[:, 0].numpy())

    def _step(self, observations: Observations, blocks: Array) -> None:
        alphas = self.step_size(np.arange(self.n_steps + 1.0, self.n_steps + len(observations) + 1))
        for run, (theta, lag) in enumerate(zip(self.theta.numpy(), self.lag.numpy(), strict=True)):
            weighting = (np.zeros(theta.shape[1]), self.weights.seed, read_only(blocks))
            rates = 2 * alphas if run else alphas
            n_averaged = self.n_steps - self.step_size.burn_in
            _run(theta, lag, *_arrays(observations), rates, n_averaged, *weighting)
        self.n_steps += len(observations)

    def _average(self) -> torch.Tensor:
        averages = self.theta - self.lag / max(self.n_steps - self.step_size.burn_in, 1)
        return 2 * averages[0] - averages[1] if self.step_size.extrapolate else averages[0]

    def ensemble(self) -> Ensemble:
        """Return the averaged iterates. The plug-in interval takes its deviations from the matrix gain instead."""
        average, n_columns = self._average(), self.weights.n_columns
        if self.weights.has_ensemble:
            return Ensemble(average[:, 0], average[:, 1 : n_columns + 1] - average[:, :1])
        deviations = np.zeros((len(average), n_columns)) if self.path is None else self.path.deviations(self.n_steps)
        return Ensemble(average[:, 0], torch.from_numpy(deviations))


def take_steps(thetas: Array, observations: Observations, alphas: Array) -> None:
    """Move each column of ``thetas`` in place, with a constant step size of its own and no bootstrap."""
    ones = np.ones(len(observations))
    blocks = read_only(np.zeros(len(observations), np.int64))
    _run(thetas, np.zeros_like(thetas), *_arrays(observations), ones, 0, alphas - 1, NO_SEED, blocks)


def _arrays(observations: Observations) -> tuple[Arrays, Arrays, Arrays, Arrays, Array, Array]:
    diagonal = np.zeros(0) if observations.diagonal is None else observations.diagonal
    r = read_only(observations.r.astype(np.float64, copy=False))
    return *_unpack(observations.u), *_unpack(observations.v), r, diagonal


def _unpack(side: tuple[Rows, ...]) -> tuple[Arrays, Arrays]:
    no_indices = np.zeros((0, 0), np.int64)
    indices = tuple(no_indices if rows.indices is None else rows.indices for rows in side)
    return tuple(rows.values for rows in side), indices


@compiled
def _run(
    theta: Array,
    lag: Array,
    u_values: Arrays,
    u_indices: Arrays,
    v_values: Arrays,
    v_indices: Arrays,
    r: Array,
    diagonal: Array,
    alphas: Array,
    n_averaged: int,
    signs: Array,
    seed: int,
    blocks: Array,
) -> None:
    """Take the steps in place. Dense rows have empty indices. Under ``NO_SEED``, the weights stay at ``1 + signs``."""
    rank, columns = len(u_values), theta.shape[1]
    errors, weights = np.empty((rank, columns)), 1 + signs
    for t in range(len(r)):
        if seed != NO_SEED and (t == 0 or blocks[t] != blocks[t - 1]):
            fill_signs(seed, blocks[t], signs[1:])
            for j in range(columns):
                weights[j] = 1 + signs[j]
        age = float(max(n_averaged + t, 0))

        # Every error is taken at the old θ, before any coordinate moves.
        for k in range(rank):
            values = v_values[k]
            indices = v_indices[k]
            reward = r[t] if k == 0 else 0.0
            # Taking two entries in each pass saves a tenth of a run on finite spaces. An odd one is paired with zero.
            width = values.shape[1]
            for m in range(0, width, 2):
                n = min(m + 1, width - 1)
                first, second = (indices[t, m], indices[t, n]) if len(indices) else (m, n)
                a, b = values[t, m], values[t, n] if n > m else 0.0
                if m == 0:
                    for j in range(columns):
                        errors[k, j] = reward - a * theta[first, j] - b * theta[second, j]
                else:
                    for j in range(columns):
                        errors[k, j] = errors[k, j] - a * theta[first, j] - b * theta[second, j]

        for i in range(len(diagonal)):
            if diagonal[i] != 0:
                rate = -alphas[t] * diagonal[i]
                for j in range(columns):
                    change = rate * weights[j] * theta[i, j]
                    theta[i, j] += change
                    lag[i, j] += age * change

        for k in range(rank):
            values, indices = u_values[k], u_indices[k]
            for m in range(values.shape[1]):
                i = indices[t, m] if len(indices) else m
                rate = alphas[t] * values[t, m]
                if rate != 0:
                    for j in range(columns):
                        change = rate * weights[j] * errors[k, j]
                        theta[i, j] += change
                        lag[i, j] += age * change
