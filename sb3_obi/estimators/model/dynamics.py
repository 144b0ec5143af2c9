"""An ensemble of dynamics models. Each member is fitted to half of the episodes, and tested on the rest."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy
import torch

from sb3_obi.common.arrays import Array
from sb3_obi.core.target import Target
from sb3_obi.estimators.model.networks import N_MEMBERS, N_PAIRS, Networks
from sb3_obi.estimators.model.sample import N_SAMPLED_ROWS, Projection, Sample, Scale
from sb3_obi.estimators.model.termination import Termination

_TRAINING_ROWS = 16_384
"""The most rows that a member trains on, or that are searched for the nearest real step. It bounds a report's cost."""
_SOLVED_ROWS = 4096
"""The rows on which a last layer is solved at every report. That is over 30 for each of its weights."""
_FIRST_UPDATES = 1200
"""The Adam updates that start from random weights. More would fit better, but would hold up the user's training."""
_LATER_UPDATES = 600
"""The updates in each later training, which starts from trained weights and so needs fewer."""
_LARGEST_NOISE = 4
"""Residuals are cut to this many times the median before they serve as noise, since the largest are misfit."""
_NOISE_SIZES = (0.75, 1.25)
"""One member of a pair gets less noise than the residuals show and one more, so their gap shows how much it matters."""


@dataclass(frozen=True)
class Learned:
    """The networks and the scales of their inputs and outputs, which are carried from one report to the next.

    :param n_steps: The length of the stream when the hidden layers were last trained, or found not worth training
    :param error: The median held-out error at that time
    """

    networks: Networks
    inputs: Scale
    outputs: Scale
    n_steps: int = 0
    error: float = 0.0
    is_trained: bool = False

    @classmethod
    def untrained(cls, sample: Sample, rng: np.random.Generator) -> "Learned":
        """Return random networks that are scaled for this sample."""
        networks = Networks.random(sample.inputs.shape[1], sample.outputs.shape[1], rng)
        return cls(networks, Scale.of(sample.inputs), Scale.of(sample.outputs[sample.regular]))

    def tensors(self, sample: Sample, rows: Array, device: str) -> list[torch.Tensor]:
        """Return the standardised inputs and outputs of these rows."""
        both = self.inputs(sample.inputs[rows]), self.outputs(sample.outputs[rows])
        return [torch.as_tensor(each, device=device) for each in both]

    def trained(self, sample: Sample, device: str, rng: np.random.Generator) -> "Learned":
        """Return a copy whose networks have been trained further on the sample."""
        inputs, outputs = self.tensors(sample, sample.rows(_TRAINING_ROWS, rng), device)
        n_updates = _LATER_UPDATES if self.is_trained else _FIRST_UPDATES
        networks = self.networks.to(device).trained(inputs, outputs, n_updates, rng)
        return replace(self, networks=networks.to("cpu"), is_trained=True)


class Dynamics:
    """A simulator made of the networks, with their last layers solved on the sample as it is now.

    ``tested`` is (members, rows) of held-out steps. ``residuals`` are each member's errors on those, ``errors`` their
    root mean squares over the outputs' ``spread``, and ``error`` the median of these.
    """

    def __init__(self, learned: Learned, sample: Sample, target: Target, rng: np.random.Generator) -> None:
        self.learned = learned
        self.sample = sample
        self.device = target.settings.device
        self.rng = rng
        self.project = Projection(sample.states, target)
        self.state_scale = Scale.of(sample.states)
        data = learned.tensors(sample, sample.rows(_SOLVED_ROWS, rng), self.device)
        self.networks = learned.networks.to(self.device).solved(*data)
        self.tested = sample.rows(N_SAMPLED_ROWS, rng, held_out=True)
        self.spread = Scale.of(sample.outputs[sample.regular]).spread
        self.residuals = self.residuals_at(self.tested)
        self.errors = np.sqrt(np.mean((self.residuals / self.spread) ** 2, axis=2))
        self.error = float(np.median(self.errors))

    def predict(self, inputs: Array) -> Array:
        """Return each member's outputs, (members, rows, outputs). Inputs with no axis for the members go to all."""
        scaled = torch.as_tensor(self.learned.inputs(inputs), device=self.device).expand(N_MEMBERS, -1, -1)
        outputs = self.learned.outputs
        return np.asarray(self.networks(scaled).cpu().numpy() * outputs.spread + outputs.mean)

    def residuals_at(self, rows: Array) -> Array:
        """Return each member's predictions less the real outputs, for these rows of the sample."""
        return np.asarray(self.predict(self.sample.inputs[rows]) - self.sample.outputs[rows])

    def search_tree(self, rows: Array | slice) -> "scipy.spatial.KDTree":
        """Return a tree for finding the nearest of these rows to a standardised input."""
        return scipy.spatial.KDTree(self.learned.inputs(self.sample.inputs[rows]))

    @cached_property
    def next_states(self) -> Array:
        """Every step's standardised successor. It is predicted for an end at which the log repeats the state."""
        sample = self.sample
        changes = sample.outputs[:, :-1].copy()
        lacking = sample.ends & ~changes.any(axis=1)
        changes[lacking] = self.predict(sample.inputs[lacking]).mean(axis=0)[:, :-1]
        return self.state_scale(sample.states + changes)

    @cached_property
    def end_rewards(self) -> Array:
        """What each real end paid beyond the reward that the networks predict."""
        return np.asarray(-self.residuals_at(self.sample.ends).mean(axis=0)[:, -1])

    @cached_property
    def end_tree(self) -> "scipy.spatial.KDTree":
        """A tree for finding the real end that is nearest to a standardised state."""
        return scipy.spatial.KDTree(self.next_states[self.sample.ends])

    @cached_property
    def terminations(self) -> list[Termination]:
        """Each member's rule for ends, learnt from its own half."""
        known = self.sample.halves & ~self.sample.steps.next_unknown
        return [Termination(self.next_states[rows].astype(float), self.sample.ends[rows], self.rng) for rows in known]

    def step(
        self, inputs: Array, rng: np.random.Generator | None = None, is_corrected: bool = False
    ) -> tuple[Array, Array, Array]:
        """Simulate one step. Returns the next states, the rewards and the ends, each (members, rows, ...).

        :param rng: If given, held-out residuals are drawn and added, since they may be the env's own noise
        :param is_corrected: Take off each prediction the member's error on the nearest real step
        """
        predicted = self.predict(inputs)
        if is_corrected:
            tree, residuals = self._real_steps
            _, nearest = tree.query(np.nan_to_num(self.learned.inputs(inputs)), eps=1)
            predicted -= np.take_along_axis(residuals, nearest[..., None], axis=1)
        changes, rewards = predicted[..., :-1], predicted[..., -1]
        if rng is not None:
            changes += rng.choice(self._noise, inputs.shape[1], axis=1)
        states = self.project(inputs[..., : changes.shape[2]] + changes)
        scaled = self.state_scale(states)
        ends = np.array([ends_at(each) for ends_at, each in zip(self.terminations, scaled, strict=True)])
        if ends.any():
            # Where all ends pay alike, a search at every step would be wasted.
            pay_alike = np.ptp(self.end_rewards) <= 1e-3 * self.spread[-1]
            rewards[ends] += self.end_rewards[0 if pay_alike else self.end_tree.query(np.nan_to_num(scaled[ends]))[1]]
        return states, rewards, ends

    @cached_property
    def _noise(self) -> Array:
        """The changes in state that ``step`` draws its noise from: (members, rows, dimensions)."""
        shrinkage = np.minimum(1, _LARGEST_NOISE * self.error / (self.errors + 1e-30))
        sizes = np.repeat(_NOISE_SIZES, N_PAIRS)[:, None] * shrinkage
        return np.asarray(-self.residuals[..., :-1] * sizes[..., None])

    @cached_property
    def _real_steps(self) -> tuple["scipy.spatial.KDTree", Array]:
        """A search tree of the latest regular steps, and each member's residuals on them."""
        rows = np.flatnonzero(self.sample.regular)[-_TRAINING_ROWS:]
        return self.search_tree(rows), self.residuals_at(rows)

    @cached_property
    def mistaken_ends(self) -> Array:
        """Whether each member is wrong about whether each step ended: (members, rows)."""
        predicted = np.array([ends_at(self.next_states) for ends_at in self.terminations])
        return np.asarray((predicted != self.sample.ends) & ~self.sample.steps.next_unknown)
