"""A small network for each member of the ensemble, from a state and action to the change in state and the reward."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

N_MEMBERS, WIDTH = 6, 64
_BATCH, _LEARNING_RATE, _RIDGE = 128, 0.01, 1e-7


def layer_shapes(n_inputs: int, n_outputs: int) -> list[tuple[int, int, int]]:
    """Return the shape of each layer's weights: (members, in + 1, out)."""
    return [
        (N_MEMBERS, n_inputs + 1, WIDTH),
        (N_MEMBERS, WIDTH + 1, WIDTH),
        (N_MEMBERS, WIDTH + n_inputs + 1, n_outputs),
    ]


@dataclass(frozen=True)
class Networks:
    """Two SiLU layers make the features φ, which also hold the input. Each tensor's first axis is the member.

    :param layers: Weights (members, in + 1, out), whose last row is the bias. The last layer's are θ
    """

    layers: list[Tensor]

    @classmethod
    def random(cls, n_inputs: int, n_outputs: int, rng: np.random.Generator) -> "Networks":
        drawn = [rng.normal(size=shape) / np.sqrt(shape[1] - 1) for shape in layer_shapes(n_inputs, n_outputs)]
        return cls([torch.tensor(weights, dtype=torch.float32, device="cpu") for weights in drawn])

    def to(self, device: str) -> "Networks":
        return Networks([weights.to(device) for weights in self.layers])

    def features(self, inputs: Tensor) -> Tensor:
        """:param inputs: (members, rows, n_inputs)"""
        hidden = inputs
        for weights in self.layers[:-1]:
            hidden = silu(_affine(weights, hidden))
        return torch.cat([hidden, inputs], 2)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _affine(self.layers[-1], self.features(inputs))

    def solved(self, inputs: Tensor, outputs: Tensor) -> "Networks":
        """With the last layer's least squares, the linear system ``Σ φ φᵀ θ = Σ φ y`` over each member's rows."""
        phi = torch.nn.functional.pad(self.features(inputs), (0, 1), value=1).double()
        gram = phi.mT @ phi + _RIDGE * phi.shape[1] * torch.eye(phi.shape[2], dtype=phi.dtype, device=phi.device)
        return Networks([*self.layers[:-1], torch.linalg.solve(gram, phi.mT @ outputs.double()).float()])

    def trained(self, inputs: Tensor, outputs: Tensor, n_steps: int, rng: np.random.Generator) -> "Networks":
        """By Adam on the sum of the outputs' log squared errors, so that no easy one is traded for a hard one."""
        members = torch.arange(N_MEMBERS, device=inputs.device)[:, None]
        batches = torch.from_numpy(rng.integers(inputs.shape[1], size=(n_steps, 1, _BATCH))).to(inputs.device)
        with torch.inference_mode(False), torch.enable_grad():
            learning = Networks([weights.clone().requires_grad_() for weights in self.layers])
            # Earlier versions fuse it only on a GPU.
            optimizer = torch.optim.Adam(learning.layers, fused=torch.__version__ >= "2.4")
            for step, rows in enumerate(batches):
                optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 20, 1 - step / n_steps)
                errors = learning(inputs[members, rows]) - outputs[members, rows]
                optimizer.zero_grad()
                (errors.square().mean(1) + 1e-6).log().sum().backward()
                optimizer.step()
        return Networks([weights.detach() for weights in learning.layers])


def _affine(weights: Tensor, inputs: Tensor) -> Tensor:
    return torch.baddbmm(weights[:, -1:], inputs, weights[:, :-1])
