"""A correction to the counts for what a state and action do not show: the episode's past, and the action's chance.

The counts give every sample of a pair the same weight. The true weight of a step is ``γ^t ρ_0 ⋯ ρ_t``, which needs no
Markov observations but is far noisier. The correction keeps the step's own ratio whole, and the earlier ones to first
order. With v = 1/μ for the behaviour's chance μ of the action, and means taken over the pair's samples:

    h_0 = 1,    h_{t+1} = γ (h_t + ρ_t − 1)
    weight = v (1 + h − h̄) / Σ v,    h̄ = Σ v h / Σ v

A pair's weights add up to 1. If the observations are Markov and the env is steady, they change nothing but the noise.
"""

from typing import NamedTuple

import numpy as np
import torch

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Sums
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.table import MAX_BYTES, find, triple_keys
from sb3_obi.estimators.counts.tabular import Residuals
from sb3_obi.lsa.ensemble import weighted_sum

N_FEATURES = 2
"""A step's weight is linear in two features, v and v h."""


def features(steps: Steps, ratios: Array, log_probs: Array, target: Target, carried: Array) -> Array:
    """Return ``v`` and ``v h`` for each step, as (2, steps).

    :param carried: Each env's h for its next step. It is updated in place
    """
    inverses = np.exp(-log_probs)
    columns = tuple(map(read_only, (steps.envs, steps.times, steps.terminated | steps.truncated, ratios)))
    pasts = 0 if target.settings.markov else _pasts(columns, float(target.settings.gamma), carried)
    return np.array([inverses, inverses * pasts])


@compiled
def _pasts(columns: Arrays, gamma: float, carried: Array) -> Array:
    envs, times, ends, ratios = columns
    pasts = np.empty(len(envs))
    for i, env in enumerate(envs):
        pasts[i] = 1.0 if times[i] == 0 else carried[env]
        carried[env] = 1.0 if ends[i] else gamma * (pasts[i] + ratios[i] - 1)
    return pasts


def coefficients(groups: Array, sums: Array) -> Array:
    """Return the factors, (2, rows), that turn each row's two features into its weight within its group."""
    total, weighted = (np.bincount(groups, each)[groups] for each in sums)
    inverse = np.divide(1, total, np.zeros(len(total)), where=total > 0)
    return np.array([(1 - weighted * inverse) * inverse, inverse])


class Correction(NamedTuple):
    """The change that the weights make to a fit.

    :param of_chances: The change in the value from v, the actions' own chances
    :param of_past: The further change from h, the past
    :param noise: The change in each replicate's deviation
    """

    of_chances: float
    of_past: float
    noise: Array


class PastSums(Sums):
    """One target's sums of the two features over each distinct (state, action, next state).

    ``sums`` is (4, rows): the two features, and then each times the reward's excess over the row's ``first_rewards``.
    ``signed`` holds the same under each replicate's weights. It has the last two only once a reward has varied.
    ``pairs`` and ``frequencies`` stand in for the behaviour's chances where those are unknown.
    """

    def __init__(self, target: Target) -> None:
        self.stamp = target.stamp()
        self.keys = np.zeros(0, np.int64)
        self.first_rewards = np.zeros(0)
        self.sums = np.zeros((2 * N_FEATURES, 0))
        self.signed = np.zeros((N_FEATURES, 0, target.weights.n_columns), np.float32)
        self.pairs = np.zeros(0, np.int64)
        self.frequencies = np.zeros(0)
        self.carried = np.ones(0)
        self.is_full = False

    def add(self, target: Target, steps: Steps, window: Window) -> None:
        if self.is_full:
            return
        self.carried = np.append(self.carried, np.ones(max(int(steps.envs.max()) + 1 - len(self.carried), 0)))
        keys, pairs = triple_keys(steps, target.observation_space, target.action_space)
        log_probs = self._log_probs(steps.log_probs, pairs, target)
        ratios = target.ratios(steps, self.stamp, {}, log_probs)
        ratios = np.where(np.isnan(ratios), 1.0, ratios)
        of_steps = features(steps, ratios, np.where(np.isnan(log_probs), 0, log_probs), target, self.carried)
        rows = self._rows(keys, steps.rewards)
        excesses = steps.rewards - self.first_rewards[rows]
        if not self._make_room(target, with_rewards=bool(excesses.any())):
            return
        for place, terms in enumerate([*of_steps, *(of_steps * excesses)][: len(self.signed)]):
            if (used := terms.nonzero()[0]).size:
                self.sums[place] += np.bincount(rows, terms, len(self.keys))
                target.weights.add_signed(self.signed[place], rows[used], terms[used], steps.blocks[used])

    def _log_probs(self, logged: Array, pairs: Array, target: Target) -> Array:
        """Return the logged log-probabilities, with the actions' frequencies standing in for unknown ones.

        The frequencies come from the first chunk that needs them, and are NaN for a pair that it lacks. They are not
        updated later, since in a sorted log they would then give away how an episode ends.
        """
        unknown = np.isnan(logged)
        if not unknown.any():
            return logged
        if not len(self.pairs):
            self.pairs, counts = np.unique(pairs[unknown], return_counts=True)
            states = np.unique(self.pairs // target.n_actions, return_inverse=True)[1]
            self.frequencies = counts / np.bincount(states, counts)[states]
        log_frequencies = np.append(np.log(self.frequencies), np.nan)
        return np.where(unknown, log_frequencies[find(pairs, self.pairs)], logged)

    def _rows(self, keys: Array, rewards: Array) -> Array:
        """Return each key's row. New keys get new rows, with the reward at which they first come."""
        rows = find(keys, self.keys)
        unknown = np.flatnonzero(rows < 0)
        new, firsts, places = np.unique(keys[unknown], return_index=True, return_inverse=True)
        rows[unknown] = len(self.keys) + places
        self.keys = np.append(self.keys, new)
        self.first_rewards = np.append(self.first_rewards, rewards[unknown[firsts]])
        return rows

    def _make_room(self, target: Target, with_rewards: bool) -> bool:
        """Grow the sums to a row for each key, and return whether they fit in this target's share of the memory."""
        n_kinds, n_rows, n_columns = self.signed.shape
        shape = max(n_kinds, N_FEATURES * (1 + with_rewards)), len(self.keys), n_columns
        if np.prod(shape) * self.signed.itemsize > MAX_BYTES / target.n_targets:
            vars(self).update(vars(PastSums(target)), stamp=self.stamp, is_full=True)
        elif shape != self.signed.shape:
            self.sums = np.pad(self.sums, ((0, 0), (0, len(self.keys) - n_rows)))
            self.signed, before = np.zeros(shape, np.float32), self.signed
            self.signed[:n_kinds, :n_rows] = before
        return not self.is_full

    def detach(self) -> None:
        self.carried, self.pairs, self.frequencies = self.carried[:0], self.pairs[:0], self.frequencies[:0]

    def merged(self, other: "PastSums", order: Array, target: Target) -> "PastSums":
        if self.is_full or other.is_full:
            return self if self.is_full else other
        rows = self._rows(other.keys, other.first_rewards)
        # The other sums measured each excess from their own first reward.
        shifts = other.first_rewards - self.first_rewards[rows]
        if not self._make_room(target, with_rewards=len(other.signed) > N_FEATURES or bool(shifts.any())):
            return self
        signed = other.signed[:, :, order]
        self.sums[:, rows] += other.sums
        self.sums[N_FEATURES:, rows] += shifts * other.sums[:N_FEATURES]
        self.signed[: len(signed), rows] += signed
        if shifts.any():
            self.signed[N_FEATURES:, rows] += shifts[:, None] * signed[:N_FEATURES]
        return self

    def correction(self, model: FittedModel, residuals: Residuals, device: str) -> Correction:
        """Return the change from weighting each pair's steps as the module describes, instead of equally."""
        triples = model.triples_of(self.keys)
        pairs, is_counted = model.pair[triples], model.count[triples] >= 1
        weights = coefficients(pairs, self.sums[:N_FEATURES] * is_counted) * is_counted
        of_rewards = residuals.of_rewards[triples]
        of_rows = residuals.of_triples[triples] + of_rewards * (self.first_rewards - model.reward[triples])
        factors = np.vstack([weights * of_rows, weights * of_rewards])
        table = torch.as_tensor(self.signed, device="cpu").flatten(end_dim=1)
        noise = weighted_sum(factors[: len(self.signed)].ravel(), table, device)[0] * model.counts.weights.scale
        # The counts' own noise is taken out for the pairs that are weighted anew.
        is_weighted = (np.bincount(pairs, is_counted, len(model.pair_count)) > 0)[model.pair] * (model.count >= 1)
        equal = is_weighted / model.pair_count[model.pair]
        own = model.noise(device, equal * residuals.of_triples, equal * residuals.of_rewards)
        inverses = self.sums[0] * is_counted
        means = np.bincount(pairs, inverses * of_rows + of_rewards * self.sums[N_FEATURES] * is_counted)
        of_chances = float(np.nansum(means / np.bincount(pairs, inverses)))
        return Correction(of_chances, float((factors * self.sums).sum()) - of_chances, noise.numpy(force=True) - own)
