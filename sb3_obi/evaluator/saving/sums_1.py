"""Turn the sums of format 1's two weighted estimators into scores, for transitions that the file no longer holds.

The old sums enter the life table as one-step episodes that pay the old estimate, with its bootstrap noise and its
allowances for bias. The formulas and their factors are the first release's, and must not be tuned.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from sb3_obi.common.arrays import Array
from sb3_obi.estimators.scores import life_table as lt
from sb3_obi.evaluator.saving.archive import Archive
from sb3_obi.evaluator.saving.format_2 import Node
from sb3_obi.evaluator.saving.format_3 import HEAD
from sb3_obi.evaluator.saving.schema import OTHER, Type, array, load, record
from sb3_obi.evaluator.saving.sums_3 import COUNTS, MATRIX_GAIN, STARTS
from sb3_obi.lsa.systems import SparseSystem

_HEAD = record(dict, **HEAD)
_VECTOR = array(None, budget=OTHER)
_PAIR = array(2)
_NOISE = array("columns")


class OldSums:
    """Reads the arrays of one evaluator of format 1, with the same checks of size as for the present format."""

    def __init__(self, evaluator: Node, archive: Archive) -> None:
        self.evaluator = evaluator
        self.archive = archive
        self.known: Node = {}
        self.weights = self.read(evaluator, _HEAD)["weights"]
        self.settings = self.known["settings"]

    def read(self, data: Any, kind: Type) -> Any:
        """Return the value of part of the header."""
        return load(kind, data, self.archive, self.known)

    def add_anchors(self, gain: Node) -> None:
        """Give a saved matrix gain the two arrays that format 1 kept only for an interval from the path."""
        if not isinstance(gain["anchors"], dict):
            n_segments = self.weights.n_columns if self.weights.is_path else 1
            dim = len(self.read(gain["vector"], _VECTOR))
            gain.update(anchors=np.zeros((dim, n_segments)), lengths=np.zeros(n_segments))

    def from_weighted_td(self, learner: Node) -> list[Node]:
        """Return the strata for TD in which each step was weighted by ``γ^t`` and by a trace of the ratios."""
        if learner["gain"] is None or not learner["starts"]["count"]:
            return []
        self.add_anchors(learner["gain"])
        gain = self.read(learner["gain"], MATRIX_GAIN)
        starts = self.read(learner["starts"], STARTS)
        value, deviations = starts.value(gain.ensemble(gain.system()))
        totals = learner["tally"]
        running, ended = (self.read(totals["survival"][key], _VECTOR) for key in ("running", "ended"))
        outcomes, rewards = (self.read(totals[key], _PAIR) for key in ("outcomes", "rewards"))
        chi_squared, uncorrected, ratio = (
            totals[key] / totals["n_steps"] for key in ("chi_squared", "uncorrected", "ratio")
        )
        gamma, time_scale = self.settings.gamma, self.settings.time_scale
        survival = np.cumprod(np.append(1, gamma * (1 - ended / np.maximum(running, 1))))
        length = survival[:-1].sum()
        n_effective = min(running @ gamma ** np.arange(len(running)) / length + 0.5, starts.count)
        mismatch = chi_squared * length

        # The allowance for the early ratios that the trace had forgotten.
        shift = abs(value - totals["discounted_reward"] / totals["discounted_ends"]) if totals["discounted_ends"] else 0
        forgotten = 0.4 * mismatch * deviations.std() * math.sqrt(n_effective / (mismatch + 5))
        bias = uncorrected * (forgotten + shift * min(1, mismatch / 3) / 2)
        bias += shift * min(1, 10 * mismatch) * min(1, 5 / n_effective)
        if abs(learner["forgotten"]) > 2.5 * self.read(learner["forgotten_noise"], _NOISE).std():
            bias += abs(learner["forgotten"]) / starts.count

        # The allowance for actions that the target takes and the data lack.
        lacking = 1 - ratio - 3 * math.sqrt(max(chi_squared - (1 - ratio) ** 2, 0) / totals["n_steps"])
        bias -= math.expm1(-max(lacking - 1e-6, 0) * length) * abs(outcomes - value)

        # The allowance for the steps after the longest episode that was seen.
        beyond = survival[-1] * (time_scale - len(running) * (gamma == 1))
        if ended.any() or rewards[0] == rewards[1]:
            rewards = np.array([min(rewards[0], 0), max(rewards[1], 0)])
        else:
            beyond *= min(1, 2 * beyond / (length + beyond)) ** 3
        bias += beyond * abs(rewards - value / time_scale)

        stratum = self._stratum(value, deviations, starts.count, n_effective, starts.signed_count, bias, mismatch)
        if not self.evaluator["settings"]["features"] and isinstance(learner["used"], dict):
            stratum["starts"] = learner["used"]
        return [stratum]

    def from_weighted_counts(self, sums: Node | None) -> list[Node]:
        """Return the strata for doubly robust counts, which held ``γ^t`` times the ratios' product as their reward."""
        if not sums:
            return []
        weighted, counts = (
            self.read(each["counts"] | {"by_age": np.zeros((0, 3))}, COUNTS)
            for each in (sums, self.evaluator["memory"])
        )
        states, _, next_states, terminated = weighted.triples()
        is_start = states == weighted.n_states
        discounts = self.settings.gamma * ~terminated

        # The control variate is TD's solution under those weights. The last bit of a key only says whether it ended.
        keys = counts.keys[: counts.n_rows] // 2
        order = np.argsort(keys)
        rows = order.take(np.searchsorted(keys, weighted.keys[: weighted.n_rows] // 2, sorter=order), mode="clip")
        weights = ~is_start * weighted.counts() * weighted.mean_rewards()
        size = weighted.n_states + 1
        flows = sparse.coo_array((weights * discounts, (states, next_states)), (size, size))
        matrix = sparse.diags_array(np.bincount(states, weights, size) + 1e-6) - flows
        values = SparseSystem(matrix).solve(np.bincount(states, weights * counts.mean_rewards()[rows], size))

        n_episodes = weighted.counts() @ is_start
        errors = ~is_start * (discounts * values[next_states] - values[states])
        by_row = errors * weighted.mean_rewards() + is_start * values[next_states]
        value = (weighted.counts() @ by_row + sums["reward"]) / n_episodes
        one_group = np.zeros_like(states)
        (noise,) = weighted.signed_sums(one_group, 1, by_row - is_start * value, errors)
        (signed_count,) = weighted.signed_sums(one_group, 1, 1.0 * is_start, np.zeros_like(errors))
        deviations = (noise + self.read(sums["reward_noise"], _NOISE)) / n_episodes
        total, squares = self.read(sums["moments"], _PAIR)
        n_effective = np.clip(total**2 / max(squares, 1e-300), 1, n_episodes)
        bias = max(1 - total / n_episodes, 0) * abs(self._extremes(value) - value)
        mismatch = math.log(n_episodes / n_effective)
        return [self._stratum(value, deviations, n_episodes, n_effective, signed_count, bias, mismatch)]

    def _extremes(self, value: float) -> Array:
        """Return the lowest and the highest return that was seen, widened to hold the value."""
        episodes = self.evaluator["memory"]["episodes"]
        return np.array([min(episodes["lowest_return"], value), max(episodes["highest_return"], value)])

    def _stratum(
        self,
        value: float,
        deviations: Array,
        n: float,
        n_effective: float,
        signed_count: Array,
        bias: Array,
        mismatch: float,
    ) -> Node:
        """Return a saved stratum of ``n`` one-step episodes whose mean is ``value``.

        :param signed_count: The sum over the episodes of each replicate's weight less one
        :param bias: The most that the value may be off by, below and above
        :param mismatch: The divergence of the target from the behaviour, over an episode
        """
        sums = np.zeros((1, lt.N_SUMS))
        sums[0, [lt.WEIGHT, lt.ENDED, lt.EARLIER_WEIGHT, lt.N_STEPS, lt.N_ENDED]] = n
        sums[0, [lt.REWARD, lt.REWARDS, lt.LAST_REWARDS]] = n * value
        sums[0, lt.SQUARED_WEIGHT] = n**2 / n_effective
        sums[0, lt.SQUARED_REWARDS] = n * (value**2 + n * deviations.var())
        signed = np.zeros((1, lt.N_SIGNED, len(deviations)))
        signed[0, [lt.WEIGHT, lt.ENDED]] = signed_count
        signed[0, lt.REWARD] = n * deviations + value * signed_count
        table = {
            "sums": sums,
            "signed": signed / self.weights.scale,
            "extremes": np.array([[[np.inf, -np.inf], self._extremes(value)]]),
            "heaviest": np.zeros(1),
            "known_bias": n * bias,
        }
        return {"table": table, "divergence": n * mismatch ** np.arange(3), "starts": np.zeros((3, 1))}
