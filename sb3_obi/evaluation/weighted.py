"""The estimator of the true value where features are only approximate.

It is TD's matrix gain with each step weighted by ``γ^t``, and a constant among the features. The constant's
equation then says that the discounted residuals of an episode sum to zero, so on-policy the estimate is
unbiased however poor the other features are. Off-policy the weights also carry earlier importance ratios,
and guards allow for the bias that remains.
"""

import copy
import math
from typing import Any

import numpy as np

from sb3_obi.arrays import Array, compiled, read_only
from sb3_obi.evaluation import mismatch
from sb3_obi.evaluation.approximation import Tally
from sb3_obi.evaluation.episodes import next_rows
from sb3_obi.evaluation.features import FeatureMap
from sb3_obi.evaluation.guards import Cover, Fit, Pad, Unbounded
from sb3_obi.evaluation.methods import Sample, td
from sb3_obi.evaluation.settings import Settings
from sb3_obi.evaluation.solution import Solution, Start, objectives
from sb3_obi.evaluation.starts import Starts, begin_apart, moments
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.transitions import Steps
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Observations, Rows

_RIDGE = 3e-3
_NEGLIGIBLE = 1e-9
_DECAYS = np.array([0.03, 0.1, 0.3])
_DISAGREEMENT_LIMIT = 2.5
_DELAYED = "Widened because actions seem to have later effects that the features miss."
_OTHER_STARTS = "Some episodes are too far from the target to be used, and they begin elsewhere than the rest."
_CHOSEN_STATE = "Approximate features give no interval for a chosen state's true value; see estimand='fixed_point'."


def _time_features(times: Array, settings: Settings) -> Array:
    """A constant, then functions of time that let the fit tell young episodes from old."""
    elapsed = np.arange(times.max() + 1)[:, None] / settings.time_scale
    # Rounding keeps out denormal numbers, which are slow.
    columns = [np.ones_like(elapsed), np.exp(-elapsed / _DECAYS).round(9)]
    return np.hstack([*columns, 1 - elapsed] if settings.gamma == 1 else columns).astype(np.float32).take(times, axis=0)


class WeightedLearner:
    """:param trained: Whether the target has learnt from these steps"""

    def __init__(self, target: Target, trained: bool) -> None:
        self.stamp, self.trained = target.stamp(), trained
        self.gain: MatrixGain | None = None
        self.tally, self.n_skipped = Tally(), 0
        self.traces = np.zeros((0, 2))
        self.second_moment: Any = 0.0
        # The moments of the start states that were used, and of those that were left out.
        self.used: Any = 0.0
        self.left_out: Any = 0.0
        self.memory: dict[int, Any] = {}
        # What whole products of ratios would add to the residuals' sum, and its bootstrap noise.
        self.forgotten, self.forgotten_noise = 0.0, np.zeros(target.weights.n_columns)

    @property
    def on_policy(self) -> bool:
        return not self.n_skipped and self.tally.chi_squared < 1e-6 * self.tally.n_steps

    def add(self, target: Target, steps: Steps) -> None:
        """Take the next chunk of a stream, unless its behaviour is much further off than the rest."""
        ratios = target.ratios(steps, self.stamp, self.memory)
        chi_squared, shunned = (float(d.mean()) * self._length(target, steps) for d in mismatch.divergences(ratios))
        usual = self.tally.mismatch(target.settings.gamma) if self.tally.n_steps else math.inf
        if shunned < mismatch.HOPELESS and chi_squared < min(mismatch.HOPELESS, max(2, 3 * usual)):
            self.use(target, steps, ratios)
        else:
            self.n_skipped += len(steps)
            self.traces[:] = np.nan
            if (steps.times == 0).any():
                self.left_out += moments(FeatureMap.inputs(target, steps.observations[steps.times == 0]))

    def _length(self, target: Target, steps: Steps) -> float:
        gamma = float(target.settings.gamma)
        if self.tally.n_steps:
            return self.tally.survival.length(gamma)
        return max(float((gamma ** steps.times[steps.times >= 0]).sum() / max((steps.times == 0).sum(), 1)), 1.0)

    def use(self, target: Target, steps: Steps, ratios: Array) -> None:
        settings, tally, length = target.settings, self.tally, self._length(target, steps)
        n_episodes = (self.starts.count if self.gain else 0) + int((steps.times == 0).sum())
        distance = (tally.chi_squared + ((ratios - 1) ** 2).sum()) / (tally.n_steps + len(steps)) * length
        rate = float(mismatch.forgetting(distance, n_episodes, length, self.trained))
        new_envs = max(steps.envs.max() + 1 - len(self.traces), 0)
        self.traces = np.pad(self.traces, ((0, new_envs), (0, 0)), constant_values=np.nan)
        traces = _follow_on(self.traces, read_only(steps.envs), read_only(steps.times), read_only(ratios), rate)
        decay = float(settings.gamma) ** np.maximum(steps.times, 0)
        counts = ~np.isnan(traces[:, 0]) & (decay > _NEGLIGIBLE) & (steps.times < (settings.return_horizon or np.inf))
        if not counts.all():
            steps, ratios, traces, decay = steps[counts], ratios[counts], traces[counts], decay[counts]
        if not len(steps):
            return

        (weights, products), discounts = decay * ratios * traces.T, target.discounts(steps)
        values, outcomes = self._learn(target, steps, weights, discounts, n_episodes)
        if rate > 0 and distance > 1e-6:
            forgotten = (products - weights) * (outcomes - values)
            self.forgotten += float(forgotten.sum())
            self.forgotten_noise += target.weights.signed_total(forgotten, steps.blocks)
        if settings.gamma == 1:
            # Late in an episode little is left to earn, so only the surprise is comparable with a whole return.
            assert self.gain is not None
            outcomes += (steps.times > 0.1 * settings.time_scale) * (self.starts.mean @ self.gain.theta - values)
        tally.add_steps(steps, decay, discounts, outcomes, settings.gamma)
        tally.add_weights(weights, ratios, float(mismatch.uncorrected(distance, n_episodes, length, self.trained)))

    def _learn(
        self, target: Target, steps: Steps, weights: Array, discounts: Array, n_episodes: int
    ) -> tuple[Array, Array]:
        """Update the gain, and return each step's ``V(s)`` and ``r + γV(s′)``."""
        n, following = len(steps), next_rows(read_only(steps.envs), read_only(steps.times))
        # Most next observations are a later step's own, and need no features of their own.
        alone = np.flatnonzero(following < 0)
        following[alone] = n + np.arange(len(alone))
        inputs = FeatureMap.inputs(target, np.concatenate([steps.observations, steps.next_observations[alone]]))
        time_features = _time_features(np.append(steps.times, steps.times[alone] + 1), target.settings)
        if self.gain is None:
            self.feature_map = FeatureMap.fitted(target, inputs[:n])
            dim = time_features.shape[1] + self.feature_map.dim
            self.gain, self.starts = MatrixGain(dim, target.weights), Starts(dim, target.weights)
        features = self.feature_map(inputs, time_features)
        phi = Rows(features, None, features.shape[1])

        # A ridge steadies the fit while episodes are few. The constant's equation must stay exact.
        ridge = np.full(phi.dim, _RIDGE * weights.mean() * min(1, 100 / n_episodes))
        ridge[: time_features.shape[1]] *= 0.01 * (np.arange(time_features.shape[1]) > 0)
        # In training the sums are made afresh at each report, so speed matters most. A guard allows for rounding.
        factors = np.array([discounts, weights], np.float32 if self.trained else np.float64)

        def observations(rows: slice) -> Observations:
            plain = td(Sample(phi[rows], phi[following[rows]], steps.rewards[rows], *factors[:, rows]))
            return Observations(plain.u, plain.v, plain.r, ridge)

        self.gain.update_in_parts(observations, steps.blocks, target.settings.device)
        # Only the MSPBE needs this, and a sample serves.
        sample = features[:n:16].astype(np.float64)
        self.second_moment = self.second_moment + 16 * sample.T @ (weights[::16, None] * sample)
        first = np.flatnonzero(steps.times == 0)
        self.starts.add(Rows.dense(features[first]), steps.blocks[first])
        self.used += moments(inputs[first])
        values = phi @ self.gain.theta
        return values[:n], steps.rewards + discounts * values[following]

    def detach(self) -> None:
        """Forget the episodes under way, and keep only sums."""
        self.traces, self.memory = np.zeros((0, 2)), {}
        if self.gain is not None:
            self.starts.settle(self.gain.theta)

    def reorder(self, order: Array) -> None:
        if self.gain is not None:
            self.gain.reorder(order)
            self.starts.reorder(order)
            self.forgotten_noise = self.forgotten_noise[order]

    def merged(self, other: "WeightedLearner", target: Target) -> "WeightedLearner":
        """Both streams, unless one alone promises a clearly narrower interval. Either may be changed."""
        both = copy.deepcopy(self.tally)
        both.absorb(other.tally)
        mine, theirs, together = (t.predicted_width(target.settings.gamma) for t in (self.tally, other.tally, both))
        if (
            self.gain is None
            or other.gain is None
            or (together > 1.1 * min(mine, theirs) and not begin_apart(self.used, other.used))
        ):
            kept, left = (self, other) if other.gain is None or mine < theirs else (other, self)
            kept.n_skipped += left.n_skipped + left.tally.n_steps
            kept.left_out += left.left_out + left.used
            return kept
        basis = self.feature_map.basis_from(other.feature_map, len(self.gain.theta) - self.feature_map.dim)
        self.gain.absorb(other.gain, basis)
        self.starts.absorb(other.starts, basis)
        self.second_moment = self.second_moment + basis @ other.second_moment @ basis.T
        self.tally, self.n_skipped = both, self.n_skipped + other.n_skipped
        self.used, self.left_out = self.used + other.used, self.left_out + other.left_out
        self.forgotten += other.forgotten
        self.forgotten_noise += other.forgotten_noise
        return self

    def solve(self, target: Target) -> Solution:
        assert self.gain is not None
        settings, ensemble, tally = (
            target.settings,
            self.gain.ensemble(self.gain.system(target.settings.device)),
            self.tally,
        )
        value, deviations = self.starts.value(ensemble)
        n_episodes = min(tally.survival.n_episodes(settings.gamma) + 0.5, self.starts.count)
        # The fitted constant hides one episode's worth of the spread.
        deviations *= math.sqrt(n_episodes / max(n_episodes - 1, 1))
        guards = tally.guards(settings, value, float(np.std(deviations)) * math.sqrt(n_episodes))
        if abs(self.forgotten) > _DISAGREEMENT_LIMIT * np.std(self.forgotten_noise):
            shift, noise = self.forgotten / self.starts.count, self.forgotten_noise / self.starts.count
            guards += (Cover(Fit(value + shift, deviations + noise, n_episodes), _DELAYED),)
        if self.trained:
            rounding = abs(value) * (2e-4 + 1e-7 * settings.time_scale)
            guards += (Pad(rounding, rounding, "Widened for rounding in single precision."),)
        else:
            # A trained target forgets earlier ratios, and its allowance for that is the larger.
            guards += (tally.overfit(settings.gamma, value),)
        if begin_apart(self.used, self.left_out):
            guards += (Unbounded(_OTHER_STARTS),)
        # An unstable fit is still to give a guess that some policy could earn.
        guess = float(np.clip(value, *tally.possible_values(settings)))
        update = (self.gain.vector - self.gain.matrix @ ensemble.theta.numpy()) / max(tally.weight, 1e-300)
        diagnostics = tally.diagnostics(settings) | objectives(update, self.second_moment / max(tally.weight, 1e-300))
        whole = Fit(guess, deviations, n_episodes, guards, diagnostics)

        def fit(start: Start | None) -> Fit:
            if start is None:
                return whole
            inputs = FeatureMap.inputs(target, start.observations)
            phi = self.feature_map(inputs, _time_features(np.zeros(len(inputs), np.int64), settings))
            return Fit(*ensemble.project(start.probabilities @ phi), n_episodes, (Unbounded(_CHOSEN_STATE),))

        return Solution(fit, lambda: ensemble)


@compiled
def _follow_on(state: Array, envs: Array, times: Array, ratios: Array, forgetting: float) -> Array:
    """``F′ = f + (1 − f)ρF`` from 1 at an episode's start, and beside it the whole product of the ratios.

    Both are NaN where that start is not in the data.
    """
    traces = np.empty((len(envs), 2))
    for i in range(len(envs)):
        for k, rate in enumerate((forgetting, 0.0)):
            traces[i, k] = state[envs[i], k] if times[i] > 0 else 1.0 if times[i] == 0 else np.nan
            state[envs[i], k] = rate + (1 - rate) * ratios[i] * traces[i, k]
    return traces
