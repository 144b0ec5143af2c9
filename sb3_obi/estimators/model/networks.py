"""The ensemble's networks. Each maps a state and an action to the change in state and the reward."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

N_PAIRS = 3
"""Members m and m + N_PAIRS learn from opposite halves of the data. A pair is one degree of freedom."""
N_MEMBERS = 2 * N_PAIRS
WIDTH = 64
"""The units in each hidden layer, as in SB3's MlpPolicy for PPO. Saved files depend on it."""
_BATCH = 128
"""The rows for each member in an update. It is kept small because training runs inside the user's own training."""
_LEARNING_RATE = 0.01
"""Adam's first step, which falls to zero. It is ten times the usual, since there are only about a thousand updates."""
_RIDGE = 1e-7
"""Keeps the last layer's system solvable where features repeat one another."""


def layer_shapes(n_inputs: int, n_outputs: int) -> list[tuple[int, int, int]]:
    """Return the shape of each layer's weights: (members, in + 1, out)."""
    sizes = (n_inputs, WIDTH), (WIDTH, WIDTH), (WIDTH + n_inputs, n_outputs)
    return [(N_MEMBERS, n_in + 1, n_out) for n_in, n_out in sizes]


@dataclass(frozen=True)
class Networks:
    """One network for each member: two SiLU layers, then a linear layer on their output and the input, called φ.

    The weights are stacked, so that one batched product runs all the members. ``torch.nn.Linear`` cannot do that, and
    would draw its first weights from torch's global generator.

    :param layers: The weights, as in ``layer_shapes``. The last row of each is the bias
    """

    layers: list[Tensor]

    @classmethod
    def random(cls, n_inputs: int, n_outputs: int, rng: np.random.Generator) -> "Networks":
        """Return untrained networks, on the CPU."""
        drawn = [rng.normal(size=shape) / np.sqrt(shape[1] - 1) for shape in layer_shapes(n_inputs, n_outputs)]
        return cls([torch.from_numpy(weights).float() for weights in drawn])

    def to(self, device: str) -> "Networks":
        return Networks([weights.to(device) for weights in self.layers])

    def features(self, inputs: Tensor) -> Tensor:
        """Return φ for inputs of shape (members, rows, n_inputs)."""
        hidden = inputs
        for weights in self.layers[:-1]:
            hidden = silu(_affine(weights, hidden))
        return torch.cat([hidden, inputs], 2)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _affine(self.layers[-1], self.features(inputs))

    def solved(self, inputs: Tensor, outputs: Tensor) -> "Networks":
        """Return the networks with each last layer θ fitted by least squares: ``Σ φ φᵀ θ = Σ φ y``."""
        phi = pad(self.features(inputs), (0, 1), value=1).double()
        gram = phi.mT @ phi
        gram.diagonal(dim1=1, dim2=2).add_(_RIDGE * phi.shape[1])
        return Networks([*self.layers[:-1], torch.linalg.solve(gram, phi.mT @ outputs.double()).float()])

    @torch.inference_mode(False)
    @torch.enable_grad()
    def trained(self, inputs: Tensor, outputs: Tensor, n_updates: int, rng: np.random.Generator) -> "Networks":
        """Return the networks after training all their layers with Adam.

        The loss is the sum of the logs of the outputs' squared errors, so that a noisy output cannot drown the rest.
        """
        learning = Networks([weights.clone().requires_grad_() for weights in self.layers])
        # Before version 2.4, torch fuses Adam only on a GPU.
        optimizer = torch.optim.Adam(learning.layers, _LEARNING_RATE, fused=torch.__version__ >= "2.4")
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_updates)
        for rows in rng.integers(inputs.shape[1], size=(n_updates, _BATCH)):
            errors = learning(inputs[:, rows]) - outputs[:, rows]
            optimizer.zero_grad()
            (errors.square().mean(1) + 1e-6).log().sum().backward()
            optimizer.step()
            schedule.step()
        return Networks([weights.detach() for weights in learning.layers])


def _affine(weights: Tensor, inputs: Tensor) -> Tensor:
    return torch.baddbmm(weights[:, -1:], inputs, weights[:, :-1])
