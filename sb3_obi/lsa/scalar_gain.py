"""``θʲ ← θʲ + α_t W_tʲ (b_t − A_t θʲ)`` with Polyak-Ruppert averaging (Ramprasad et al., 2023)."""

import numpy as np
import torch

from sb3_obi.arrays import Array, Arrays, compiled
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.observations import Observations, Rows
from sb3_obi.lsa.step_sizes import StepSize
from sb3_obi.lsa.weights import Weights, fill_signs


class ScalarGain:
    """Column 0 of the state is the unweighted run, and columns 1 to B are the replicates.

    With ``lag = Σ (n − 1) Δ_n`` the average of the iterates is ``θ − lag / n``, so a step touches only
    the coordinates that it changes.
    """

    def __init__(self, first_iterate: Array, step_size: StepSize, weights: Weights) -> None:
        self.step_size, self.weights = step_size, weights
        # Whole vector registers spare the compiled loop its scalar remainder.
        columns = -(-(weights.n_bootstrap + 1) // 16) * 16
        self.theta = torch.tensor(first_iterate, dtype=torch.float64)[:, None].repeat(1, columns)
        self.lag = torch.zeros_like(self.theta)
        self.n_steps = 0

    def update(self, observations: Observations, blocks: Array) -> None:
        t = np.arange(self.n_steps + 1.0, self.n_steps + len(observations) + 1)
        _run(
            self.theta.numpy(),
            self.lag.numpy(),
            *_unpack(observations.u),
            *_unpack(observations.v),
            np.ascontiguousarray(observations.r, dtype=np.float64),
            np.zeros(0) if observations.diagonal is None else observations.diagonal,
            self.step_size(t),
            self.n_steps - self.step_size.burn_in,
            self.weights.seed,
            blocks,
        )
        self.n_steps += len(observations)

    def ensemble(self) -> Ensemble:
        average = self.theta - self.lag / max(self.n_steps - self.step_size.burn_in, 1)
        return Ensemble(average[:, 0], average[:, 1 : self.weights.n_bootstrap + 1] - average[:, :1])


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
    seed: int,
    blocks: Array,
) -> None:
    rank, columns = len(u_values), theta.shape[1]
    signs, errors = np.zeros(columns), np.empty((rank, columns))
    for t in range(len(r)):
        if t == 0 or blocks[t] != blocks[t - 1]:
            fill_signs(seed, blocks[t], signs[1:])
        age = float(max(n_averaged + t, 0))

        # Every error is taken at the old θ, before any coordinate moves.
        for k in range(rank):
            values, indices = v_values[k], v_indices[k]
            errors[k] = r[t] if k == 0 else 0.0
            for m in range(values.shape[1]):
                i, value = indices[t, m] if len(indices) else m, values[t, m]
                for j in range(columns):
                    errors[k, j] -= value * theta[i, j]

        for i in range(len(diagonal)):
            if diagonal[i] != 0:
                rate = -alphas[t] * diagonal[i]
                for j in range(columns):
                    change = rate * (1 + signs[j]) * theta[i, j]
                    theta[i, j] += change
                    lag[i, j] += age * change

        for k in range(rank):
            values, indices = u_values[k], u_indices[k]
            for m in range(values.shape[1]):
                i, rate = indices[t, m] if len(indices) else m, alphas[t] * values[t, m]
                if rate != 0:
                    for j in range(columns):
                        change = rate * (1 + signs[j]) * errors[k, j]
                        theta[i, j] += change
                        lag[i, j] += age * change
