"""The estimator of the true value where features are only approximate.

It is TD's matrix gain with each step weighted by ``γ^t``, and a constant among the features. The constant's
equation then says that the discounted residuals of an episode sum to zero, so on-policy the estimate is
unbiased however poor the other features are. Off-policy the weights also carry earlier importance ratios,
and a guard allows for the bias that remains.
"""

import math
from typing import Any

import numpy as np

from sb3_obi.arrays import Array, compiled, read_only
from sb3_obi.evaluation import mismatch
from sb3_obi.evaluation.features import FeatureMap
from sb3_obi.evaluation.guards import NO_VARIATION, Fit, Guard, Pad, RareOutcomes, Solution, Start, Unbounded
from sb3_obi.evaluation.methods import Sample, td
from sb3_obi.evaluation.settings import Settings
from sb3_obi.evaluation.starts import Starts
from sb3_obi.evaluation.survival import Survival
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.transitions import Steps
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Observations, Rows

TOO_FAR = (
    "The data come from policies too far from this target to speak for it. "
    "Roll the target out itself, with eval_env= or evaluate()."
)
_RIDGE = 3e-3
_NEGLIGIBLE = 1e-9
_DECAYS = np.array([0.03, 0.1, 0.3])
_WEIGHT, _SQUARED_WEIGHT, _RATIO, _SQUARED_RATIO, _CHI_SQUARED, _UNCORRECTED, _REWARD, _LOSS = range(8)


def _time_features(times: Array, settings: Settings) -> Array:
    """A constant, then functions of time that let the fit tell young episodes from old."""
    elapsed = np.arange(times.max() + 1)[:, None] / settings.time_scale
    columns = [np.ones_like(elapsed), np.exp(-elapsed / _DECAYS)]
    return np.hstack([*columns, 1 - elapsed] if settings.gamma == 1 else columns).take(times, axis=0)


class WeightedLearner:
    def __init__(self, target: Target) -> None:
        self.stamp = target.stamp()
        self.gain: MatrixGain | None = None
        self.survival = Survival()
        self.traces = np.zeros(0)
        self.memory: dict[int, Any] = {}
        self.sums, self.n_steps, self.n_skipped = np.zeros(8), 0, 0
        self.reward_range, self.outcome_range = np.array([np.inf, -np.inf]), np.array([np.inf, -np.inf])

    def add(self, target: Target, steps: Steps) -> None:
        """Take the next chunk of a stream, unless its behaviour is much further off than the rest."""
        ratios = target.ratios(steps, self.stamp, self.memory)
        length = self._length(target, steps)
        chi_squared, shunned = (float(d.mean()) * length for d in mismatch.divergences(ratios))
        usual = self._mismatch(length) if self.n_steps else math.inf
        if shunned < mismatch.HOPELESS and chi_squared < min(mismatch.HOPELESS, max(2, 3 * usual)):
            self.use(target, steps, ratios)
        else:
            self.n_skipped += len(steps)
            self.traces[:] = np.nan

    def _length(self, target: Target, steps: Steps) -> float:
        gamma = float(target.settings.gamma)
        if self.n_steps:
            return self.survival.length(gamma)
        return max(float((gamma ** steps.times[steps.times >= 0]).sum() / max((steps.times == 0).sum(), 1)), 1.0)

    def _mismatch(self, length: float) -> float:
        return float(self.sums[_CHI_SQUARED] / self.n_steps * length)

    def use(self, target: Target, steps: Steps, ratios: Array) -> None:
        settings, length = target.settings, self._length(target, steps)
        gamma = float(settings.gamma)
        n_episodes = (self.starts.count if self.gain else 0) + int((steps.times == 0).sum())
        distance = (self.sums[_CHI_SQUARED] + ((ratios - 1) ** 2).sum()) / (self.n_steps + len(steps)) * length
        self.traces = np.pad(self.traces, (0, max(steps.envs.max() + 1 - len(self.traces), 0)), constant_values=np.nan)
        rate = float(mismatch.forgetting(distance, n_episodes, length))
        traces = _follow_on(self.traces, read_only(steps.envs), read_only(steps.times), read_only(ratios), rate)
        decay = gamma ** np.maximum(steps.times, 0)
        counts = ~np.isnan(traces) & (decay > _NEGLIGIBLE) & ((steps.times < settings.time_scale) | (gamma < 1))
        if not counts.all():
            steps, ratios, traces, decay = steps[counts], ratios[counts], traces[counts], decay[counts]
        if not len(steps):
            return

        weights, discounts = decay * traces * ratios, target.discounts(steps)
        outcomes = self._learn(target, steps, weights, discounts, n_episodes)
        self.survival.add(steps.times, (discounts == 0) & (gamma > 0))
        share = mismatch.uncorrected(distance, n_episodes, length)
        self.sums += [
            *(weights.sum(), weights @ weights, ratios.sum(), ratios @ ratios, (ratios - 1) @ (ratios - 1)),
            *(share * len(steps), decay @ steps.rewards, decay @ (1 - discounts)),
        ]
        self.n_steps += len(steps)
        _extend(self.reward_range, steps.rewards)
        _extend(self.outcome_range, outcomes)

    def _learn(self, target: Target, steps: Steps, weights: Array, discounts: Array, n_episodes: int) -> Array:
        """Update the gain, and return each step's ``r + γV(s′)``."""
        inputs, next_inputs = (FeatureMap.inputs(target, x) for x in (steps.observations, steps.next_observations))
        time_features = _time_features(steps.times, target.settings)
        if self.gain is None:
            self.feature_map = FeatureMap.fitted(target, inputs)
            dim = time_features.shape[1] + self.feature_map.dim
            self.gain, self.starts = MatrixGain(dim, target.weights), Starts(dim, target.weights)
        phi = Rows.dense(self.feature_map(inputs, time_features))
        next_phi = Rows.dense(self.feature_map(next_inputs, _time_features(steps.times + 1, target.settings)))

        # A ridge steadies the fit while episodes are few. The constant's equation must stay exact.
        ridge = np.full(phi.dim, _RIDGE * weights.mean() * min(1, 100 / n_episodes))
        ridge[: time_features.shape[1]] *= 0.01 * (np.arange(time_features.shape[1]) > 0)
        plain = td(Sample(phi, next_phi, steps.rewards, discounts, weights))
        self.gain.update(Observations(plain.u, plain.v, plain.r, ridge), steps.blocks)
        first = np.flatnonzero(steps.times == 0)
        self.starts.add(phi[first], steps.blocks[first])
        theta = self.gain.theta
        outcomes: Array = steps.rewards + discounts * (next_phi @ theta)
        if target.settings.gamma == 1:
            # Late in an episode little is left to earn, so only the surprise is comparable with a whole return.
            late = steps.times > 0.1 * target.settings.time_scale
            outcomes += late * (self.starts.mean @ theta - phi @ theta)
        return outcomes

    def predicted_width(self, settings: Settings) -> float:
        if not self.n_steps:
            return math.inf
        distance, n_episodes = (
            self._mismatch(self.survival.length(settings.gamma)),
            self.survival.n_episodes(settings.gamma),
        )
        return float(mismatch.predicted_width(distance, n_episodes, self.sums[_UNCORRECTED] / self.n_steps))

    @property
    def on_policy(self) -> bool:
        return not self.n_skipped and bool(self.sums[_CHI_SQUARED] < 1e-6 * self.n_steps)

    def solve(self, target: Target) -> Solution:
        assert self.gain is not None
        settings, ensemble = target.settings, self.gain.ensemble()
        value, deviations = self.starts.value(ensemble)
        n_episodes = min(self.survival.n_episodes(settings.gamma) + 0.5, self.starts.count)
        # The fitted constant hides one episode's worth of the spread.
        deviations *= math.sqrt(n_episodes / max(n_episodes - 1, 1))
        guards, diagnostics = self._guards(settings, value, float(np.std(deviations)) * math.sqrt(n_episodes))
        # An unstable fit is still to give a guess that some policy could earn.
        possible = np.append(self.reward_range * settings.time_scale, 0)
        whole = Fit(float(np.clip(value, possible.min(), possible.max())), deviations, n_episodes, guards, diagnostics)

        def fit(start: Start | None) -> Fit:
            if start is None:
                return whole
            inputs = FeatureMap.inputs(target, start.observations)
            phi = self.feature_map(inputs, _time_features(np.zeros(len(inputs), np.int64), settings))
            note = "Approximate features give no interval for a chosen state's true value; see estimand='fixed_point'."
            return Fit(*ensemble.project(start.probabilities @ phi), n_episodes, (Unbounded(note),))

        return Solution(fit, lambda: ensemble)

    def _guards(self, settings: Settings, value: float, spread: float) -> tuple[tuple[Guard, ...], dict[str, float]]:
        """``spread`` is the standard deviation that one episode contributes."""
        sums, n = self.sums, self.n_steps
        length, beyond = self.survival.length(settings.gamma), self.survival.beyond(settings)
        distance, tail = self._mismatch(length), beyond / (length + beyond)
        mean_ratio = sums[_RATIO] / n
        # Ratios that average clearly under one mean that the target has actions the behaviour lacks.
        missing = 1 - mean_ratio - 3 * math.sqrt(max(sums[_SQUARED_RATIO] / n - mean_ratio**2, 0) / n)
        unseen = -math.expm1(-max(missing - 1e-6, 0) * length)
        diagnostics = {
            "effective_sample_size": float(sums[_WEIGHT] ** 2 / sums[_SQUARED_WEIGHT]),
            "unseen_mass": unseen,
            "mismatch": distance,
            "extrapolated_share": tail,
        }
        rewards, outcomes = self.reward_range.copy(), self.outcome_range.copy()
        if not rewards.any():
            return (Unbounded(NO_VARIATION),), diagnostics
        if unseen > 0.5:
            return (Unbounded("The target takes actions that the data never do."),), diagnostics
        if rewards[0] == rewards[1] or self.survival.ended.any():
            # An episode that ends earns nothing more; with a constant reward, nothing else can happen.
            _extend(rewards, np.zeros(1))
            _extend(outcomes, np.zeros(1))
        possible = rewards * settings.time_scale
        loss, gain = np.abs(np.clip(outcomes, *(possible + np.ptp(possible) * np.array([-1, 1]))) - value)

        behavior_value = sums[_REWARD] / sums[_LOSS] if sums[_LOSS] else value
        shift = abs(value - behavior_value) * min(1, distance / 3) / 2
        bias = sums[_UNCORRECTED] / n * (float(mismatch.bias_allowance(distance)) * spread + shift)
        doubt = beyond * min(1, 2 * tail) ** 3 / settings.time_scale
        advice = "gamma=1 gives the return within the time limit" if settings.gamma < 1 else "the horizon is longer"
        guards: tuple[Guard, ...] = (
            RareOutcomes(value, n, length + beyond, loss, gain),
            Pad(bias, bias, f"Widened because the data come from other policies (mismatch {distance:.2g})."),
            Pad(unseen * loss, unseen * gain, "Widened for actions that the target takes and the data never do."),
            Pad(
                doubt * (value - possible[0]),
                doubt * (possible[1] - value),
                f"Widened because {tail:.0%} of the value lies beyond the longest episode seen; {advice}.",
            ),
        )
        if 2 * bias > np.ptp(possible):
            guards = (Unbounded(TOO_FAR),)
        if not possible[0] - np.ptp(possible) <= value <= possible[1] + np.ptp(possible):
            guards = (Unbounded("The fit is unstable: no policy could earn its value from the rewards seen."),)
        return guards, diagnostics


def _extend(extremes: Array, values: Array) -> None:
    extremes[:] = np.minimum(extremes[0], values.min()), np.maximum(extremes[1], values.max())


@compiled
def _follow_on(state: Array, envs: Array, times: Array, ratios: Array, forgetting: float) -> Array:
    """``F′ = f + (1 − f)ρF``, from 1 at an episode's start; NaN where that start is not in the data."""
    traces = np.empty(len(envs))
    for i in range(len(envs)):
        traces[i] = state[envs[i]] if times[i] > 0 else 1.0 if times[i] == 0 else np.nan
        state[envs[i]] = forgetting + (1 - forgetting) * ratios[i] * traces[i]
    return traces
