"""An ensemble of dynamics models. Each member is fitted to half of the episodes, and tested on the rest."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy
import torch

from sb3_obi.common.arrays import Array
from sb3_obi.core.episodes import previous_rows
from sb3_obi.core.target import Target
from sb3_obi.estimators.model.networks import N_MEMBERS, Networks
from sb3_obi.estimators.model.sample import Possible, Sample, Scale
from sb3_obi.estimators.model.termination import Termination

_TRAINING_ROWS, _SOLVED_ROWS, _TESTED_ROWS = 16_384, 4096, 2048
_FIRST_UPDATES, _LATER_UPDATES = 1200, 600
_N_REPLAYS, _REPLAYED_STEPS, _N_EXTREMES = 48, 20, 16
_N_NEIGHBORS = 32
_SMALL_GAP = 0.05
"""In standard deviations. Smooth dynamics hold no surprise within it, however dense the data are elsewhere."""
_LARGEST_NOISE, _NOISE_SIZES = 4, (0.75, 1.25)
_MARGIN = 0.05
"""Of the data's range in each coordinate. A rollout further out than this is beyond the data."""


@dataclass(frozen=True)
class Learned:
    """What is carried from one fit to the next.

    :param n_steps: Of the stream, when the hidden layers were last trained or found not worth it
    :param error: The typical held-out error then
    """

    networks: Networks
    inputs: Scale
    outputs: Scale
    n_steps: int = 0
    error: float = 0.0
    is_trained: bool = False

    @classmethod
    def untrained(cls, sample: Sample, rng: np.random.Generator) -> "Learned":
        networks = Networks.random(sample.inputs.shape[1], sample.outputs.shape[1], rng)
        return cls(networks, Scale.of(sample.inputs), Scale.of(sample.outputs[sample.regular]))

    def tensors(self, sample: Sample, rows: Array, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, outputs = self.inputs(sample.inputs[rows]), self.outputs(sample.outputs[rows])
        return torch.from_numpy(inputs).to(device), torch.from_numpy(outputs).to(device)

    def trained(self, sample: Sample, device: str, rng: np.random.Generator) -> "Learned":
        data = self.tensors(sample, sample.rows(min(_TRAINING_ROWS, len(sample.ends)), rng), device)
        networks = self.networks.to(device).trained(*data, _LATER_UPDATES if self.is_trained else _FIRST_UPDATES, rng)
        return replace(self, networks=networks.to("cpu"), is_trained=True)


class Dynamics:
    """The networks with their last layers solved on the sample as it is now, and what their held-out steps show."""

    def __init__(self, learned: Learned, sample: Sample, target: Target, rng: np.random.Generator) -> None:
        self.learned = learned
        self.sample = sample
        self.device = target.settings.device
        self.rng = rng
        self.possible = Possible.of(sample.states, target)
        n_rows = len(sample.ends)
        data = learned.tensors(sample, sample.rows(min(_SOLVED_ROWS, n_rows), rng), self.device)
        self.networks = learned.networks.to(self.device).solved(*data)
        self.tested = sample.rows(min(_TESTED_ROWS, n_rows), rng, held_out=True)
        self.spread = Scale.of(sample.outputs[sample.regular]).spread
        self.residuals = (self.predict(sample.inputs[self.tested]) - sample.outputs[self.tested]) / self.spread
        self.errors = np.sqrt(np.mean(self.residuals**2, axis=2))
        self.error = float(np.median(self.errors))
        low, high = sample.inputs.min(axis=0), sample.inputs.max(axis=0)
        margin = _MARGIN * (high - low) + 1e-6 * np.abs(high)
        self.box = low - margin, high + margin

    def predict(self, inputs: Array) -> Array:
        """:param inputs: (members, rows, n_inputs)"""
        scaled = self.networks(torch.from_numpy(self.learned.inputs(inputs)).to(self.device)).cpu().numpy()
        return np.asarray(scaled * self.learned.outputs.spread + self.learned.outputs.mean)

    def predict_by_all(self, inputs: Array) -> Array:
        return self.predict(np.broadcast_to(inputs, (N_MEMBERS, *inputs.shape)))

    @cached_property
    def _last_steps(self) -> tuple[Array, Array]:
        """Every step's successor, with those that a log lacks filled in; and what each last reward adds."""
        sample = self.sample
        predicted = self.predict_by_all(sample.inputs[sample.ends]).mean(axis=0)
        changes = sample.outputs[:, :-1].copy()
        changes[sample.ends] = np.where(
            changes[sample.ends].any(axis=1, keepdims=True), changes[sample.ends], predicted[:, :-1]
        )
        return sample.states + changes, sample.outputs[sample.ends, -1] - predicted[:, -1]

    @cached_property
    def _state_scale(self) -> Scale:
        return Scale.of(self.sample.states)

    @cached_property
    def _terminations(self) -> list[Termination]:
        states, known = self._state_scale(self._last_steps[0]).astype(float), ~self.sample.steps.next_unknown
        return [
            Termination.fitted(states[half & known], self.sample.ends[half & known], self.rng)
            for half in self.sample.halves
        ]

    def step(
        self, states: Array, inputs: Array, rng: np.random.Generator | None = None, errors: Array | float = 0.0
    ) -> tuple[Array, Array, Array]:
        """The next states, the rewards and the ends, each (members, rows, ...).

        :param rng: For adding held-out residuals, which may be the env's own noise
        :param errors: To take off the predictions
        """
        predicted = self.predict(inputs) - errors
        states, rewards = states + predicted[..., :-1], predicted[..., -1]
        if rng is not None:
            states += self._noise[:, rng.integers(self._noise.shape[1], size=states.shape[1])]
        states = self.possible(states)
        if not self.sample.ends.any():
            return states, rewards, np.zeros(states.shape[:2], bool)
        scaled = self._state_scale(states)
        ends = np.array([ends_at(each) for ends_at, each in zip(self._terminations, scaled, strict=True)])
        if ends.any() and np.ptp(bonuses := self._last_steps[1]) > 1e-3 * self.spread[-1]:
            rewards[ends] += bonuses[self._known_ends.query(np.nan_to_num(scaled[ends]))[1]]
        else:
            rewards += ends * self._last_steps[1][0]
        return states, rewards, ends

    @cached_property
    def _known_ends(self) -> "scipy.spatial.KDTree":
        return scipy.spatial.KDTree(self._state_scale(self._last_steps[0][self.sample.ends]))

    @cached_property
    def _noise(self) -> Array:
        """The largest residuals are misfit at the data's edge, so they are cut down. A pair's members get less and more
        than the rest suggest, so that their gap shows how much it matters.
        """
        shrinkage = np.minimum(1, _LARGEST_NOISE * self.error / (self.errors + 1e-30))
        sizes = np.repeat(_NOISE_SIZES, N_MEMBERS // 2)[:, None] * shrinkage
        return np.asarray(-(self.residuals * self.spread)[..., :-1] * sizes[..., None])

    def errors_near(self, inputs: Array) -> Array:
        """Each member's error on the real step that is nearest to each of its inputs: (members, rows, outputs)."""
        tree, errors = self._real_steps
        nearest = tree.query(np.nan_to_num(self.learned.inputs(inputs)), eps=1)[1]
        return np.asarray(errors[np.arange(N_MEMBERS)[:, None], nearest])

    @cached_property
    def _real_steps(self) -> tuple["scipy.spatial.KDTree", Array]:
        sample = self.sample
        rows = np.flatnonzero(sample.regular)[-_TRAINING_ROWS:]
        errors = self.predict_by_all(sample.inputs[rows]) - sample.outputs[rows]
        return scipy.spatial.KDTree(self.learned.inputs(sample.inputs[rows])), errors

    def error_and_novelty_at(self, inputs: Array) -> tuple[float, float]:
        """The typical one-step error at these inputs, over the outputs' spread; and the share that are like no step.

        The error at each is that of the nearest held-out step, or the members' disagreement if that is more. An input
        is novel if it is further from half of the episodes than the other half's steps almost ever are.
        """
        sample, scaled = self.sample, self.learned.inputs(inputs)
        nearest = scipy.spatial.KDTree(self.learned.inputs(sample.inputs[self.tested[0]])).query(scaled)[1]
        halves = (np.flatnonzero(sample.halves[m]) for m in (0, N_MEMBERS // 2))
        known, others = (self.learned.inputs(sample.inputs[_evenly(rows)]) for rows in halves)
        tree = scipy.spatial.KDTree(known)
        is_novel = tree.query(scaled)[0] > max(np.quantile(tree.query(others[::3])[0], 0.99), _SMALL_GAP)
        disagreement = np.sqrt(np.mean((self.predict_by_all(inputs) / self.spread).var(axis=0, ddof=1), axis=1))
        return float(np.median(np.maximum(self.errors[0, nearest], disagreement))), float(is_novel.mean())

    @cached_property
    def rare_error(self) -> float:
        """The worst output's, over its spread. It is a root mean square, so that it sees a rare prize or jump."""
        sample = self.sample
        regular = np.flatnonzero(sample.regular)
        ordered = np.argsort(sample.outputs[regular], axis=0)
        extreme = regular[np.union1d(ordered[:_N_EXTREMES], ordered[-_N_EXTREMES:])]
        missed = (self.predict_by_all(sample.inputs[extreme]) - sample.outputs[extreme]) / self.spread
        squares = np.maximum((self.residuals**2).mean(axis=(0, 1)), (missed**2).mean(axis=0).sum(axis=0) / len(regular))
        # Steps with no known successor are learnt from nowhere, and a last one may pay a prize.
        if (unknown := sample.steps.next_unknown).any():
            gaps = self.predict_by_all(sample.inputs[unknown])[..., -1].mean(axis=0) - sample.outputs[unknown, -1]
            squares[-1] += gaps @ gaps / self.spread[-1] ** 2 / len(regular)
        rewards, of_last = sample.steps.rewards, 0.0
        if sample.ends.sum() > 1:
            bonuses = self._last_steps[1]
            nearest = self._known_ends.query(self._known_ends.data, [2])[1][:, 0]
            of_last = np.mean((bonuses - bonuses[nearest]) ** 2) / 2 / (rewards.var() + rewards.mean() ** 2 + 1e-300)
        return float(np.sqrt(max(squares.max(), of_last)))

    @cached_property
    def _mistaken(self) -> Array:
        """(members, rows): whether a member mistakes a step's ending."""
        states, sample = self._state_scale(self._last_steps[0]), self.sample
        mistaken = np.array([ends_at(states) != sample.ends for ends_at in self._terminations])
        return np.asarray(mistaken & ~sample.steps.next_unknown)

    @property
    def ending_error(self) -> float:
        """The held-out steps whose ending is mistaken, over those that end."""
        sample = self.sample
        return (
            float((self._mistaken & ~sample.halves).sum() / (N_MEMBERS / 2 * sample.ends.sum()))
            if sample.ends.any()
            else 0.0
        )

    def hazard_at(self, inputs: Array) -> float:
        """The chance at each step of an end that the state does not explain, even to a member that has seen it.

        It is that of the data, or of the steps nearest to these inputs if that is more.
        """
        sample = self.sample
        unexplained = (
            (self._mistaken & sample.halves & sample.ends).sum(axis=0) / (N_MEMBERS / 2) if sample.ends.any() else None
        )
        if unexplained is None or not unexplained.any():
            return 0.0
        tree = scipy.spatial.KDTree(self.learned.inputs(sample.inputs), balanced_tree=False)
        nearest = tree.query(self.learned.inputs(inputs), _N_NEIGHBORS)[1]
        return float(max(unexplained.mean(), unexplained[nearest].mean()))

    @cached_property
    def replay_error(self) -> float:
        """Members replay the actions of held-out stretches. This is their error in the stretch's rewards, step by step.

        It is over the rewards' spread, or their size too where episodes can end.
        """
        sample, steps = self.sample, self.sample.steps
        following, previous = np.full(len(steps), -1), previous_rows(steps.envs, steps.times)
        following[previous[previous >= 0]] = np.flatnonzero(previous >= 0)
        rows = self.tested[:, :_N_REPLAYS]
        states, n_states = sample.states[rows], sample.states.shape[1]
        real, simulated, counted = np.ones((3, *rows.shape), bool)
        gaps, n_counted = np.zeros(rows.shape), 0
        for _ in range(_REPLAYED_STEPS):
            states, rewards, ends = self.step(states, np.concatenate([states, sample.inputs[rows, n_states:]], axis=2))
            gaps += np.where(counted & simulated, rewards, 0) - counted * real * steps.rewards[rows]
            n_counted += counted.sum()
            real, simulated = real & ~sample.ends[rows], simulated & ~ends
            # After a real end its last action goes on, to show how much later the model ends.
            counted &= ~real | (following[rows] >= 0)
            rows = np.where(following[rows] >= 0, following[rows], rows)
        size = steps.rewards.std() + sample.ends.any() * np.abs(steps.rewards.mean())
        return float(np.abs(gaps).sum() / n_counted / (size + 1e-300))


def _evenly(rows: Array) -> Array:
    """A stride could keep in step with episodes of one length."""
    return np.random.default_rng(0).permutation(rows)[:_TESTED_ROWS]
