"""The estimator that runs a TD method on the stream as it comes, and so finds TD's fixed point."""

import math

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, product
from sb3_obi.core.guards import NO_RATIO, NO_START, NO_VARIATION, Fit, Guard, Unbounded
from sb3_obi.core.methods import METHODS, Sample, eligibility_traces, td, td_lambda
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Estimator, Solution, Start
from sb3_obi.estimators.features import MAX_FEATURES, FeatureMap, user_features
from sb3_obi.estimators.fixed_point.starts import Starts
from sb3_obi.lsa.ensemble import Ensemble
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.scalar_gain import ScalarGain
from sb3_obi.lsa.systems import DenseSystem
from sb3_obi.policies.base import Memory

FIXED_POINT = "fixed point"
_MOST_SCALAR_PARAMETERS = 50_000_000
"""The most parameters of scalar steps, over all replicates. With their running average they take 800 MB."""
_RECENT_STEPS = 256
"""How many of the latest steps' features are kept, to see whether the values have diverged."""
_DIVERGED_FACTOR = 10
"""Values count as diverged beyond this multiple of the largest possible one. Early iterates may overshoot by less."""
DIVERGED = "The iterates diverged. Leave out step_size, make it smaller, or use method='tdc'."


def n_scalar_parameters(target: Target) -> int:
    """Return the number of features that scalar steps use for this target."""
    return FixedPointLearner(target, scalar=True).features(target, spaces.examples(target.observation_space, 2)).dim


def check_sizes(target: Target) -> None:
    """Raise ValueError if the target's traces or scalar steps would take too much memory."""
    step_size = target.settings.step_size
    if step_size is None and not target.settings.trace_decay:
        return
    dim = n_scalar_parameters(target)
    if target.settings.trace_decay and dim > MAX_FEATURES:
        raise ValueError(
            f"trace_decay: traces are dense, and {dim:,} states are more than {MAX_FEATURES:,}; pass features="
        )
    if step_size is not None:
        step_size.first_iterate(dim)
    if dim * target.weights.n_columns > _MOST_SCALAR_PARAMETERS:
        raise ValueError(f"step_size: {dim:,} parameters are too many for scalar steps; lower n_bootstrap, or drop it")


class FixedPointLearner(Estimator):
    """Turns steps into LSA observations, and feeds them to a scalar gain or to the matrix gain.

    Under the matrix gain every method has the same ensemble as TD, so TD's smaller system is the one solved.
    """

    def __init__(self, target: Target, scalar: bool) -> None:
        self.scalar, self.stamp = scalar, target.stamp()
        self.finite = target.countable
        self.gain: MatrixGain | ScalarGain | None = None
        self.feature_map: FeatureMap | None = None
        self.pair_counts: dict[int, int] = {}
        self.policy_state: Memory = {}
        self.largest_reward = 0.0
        self.traces = np.zeros((0, 0))
        # These are sized by the first steps. A matrix gain needs the second moment, and a scalar one recent features.
        self.starts = Starts(0, target.weights)
        self.second_moment = np.zeros((0, 0))
        self.recent_features: Rows | None = None

    def features(self, target: Target, observations: Array) -> Rows:
        """Return the user's features; else one-hot codes on finite spaces, and the default features on others."""
        space = target.observation_space
        if target.settings.features is not None:
            return Rows.dense(user_features(target, observations))
        if self.finite:
            return Rows.one_hot(spaces.to_indices(space, observations), int(spaces.size(space)))
        inputs = FeatureMap.inputs(target, observations)
        self.feature_map = self.feature_map or FeatureMap.fitted(target, inputs)
        return Rows.dense(self.feature_map(inputs, np.ones((len(inputs), 1))))

    def _behavior(self, target: Target, steps: Steps) -> Array:
        """Return the behaviour's log-probabilities. On finite spaces, frequencies so far stand in for unknown ones."""
        unknown = np.isnan(steps.log_probs)
        if not (self.finite and unknown.any()):
            return steps.log_probs
        states, actions, *_ = steps.indices(target.observation_space, target.action_space)
        pairs = states * target.n_actions + actions

        def totals(keys: Array) -> Array:
            distinct, position, counts = np.unique(keys, return_inverse=True, return_counts=True)
            for key, count in zip(distinct.tolist(), counts.tolist(), strict=True):
                self.pair_counts[key] = self.pair_counts.get(key, 0) + count
            return np.array([self.pair_counts[key] for key in distinct.tolist()])[position]

        # States are counted under negative keys.
        return np.where(unknown, np.log(totals(pairs) / totals(-1 - states)), steps.log_probs)

    def _begin(self, target: Target, dim: int) -> MatrixGain | ScalarGain:
        self.starts = Starts(dim, target.weights)
        step_size = target.settings.step_size
        if not self.scalar or step_size is None:
            self.second_moment = np.zeros((dim, dim))
            return MatrixGain(dim, target.weights)
        first = step_size.first_iterate(dim)
        return ScalarGain(
            first if target.settings.method == "td" else np.pad(first, (0, dim)), step_size, target.weights
        )

    def _traces(self, target: Target, steps: Steps, phi: Rows, ratios: Array) -> Rows:
        missing = max(int(steps.envs.max()) + 1 - len(self.traces), 0)
        self.traces = np.pad(self.traces.reshape(-1, phi.dim), ((0, missing), (0, 0)))
        decay = target.settings.gamma * target.settings.trace_decay
        return eligibility_traces(
            self.traces, phi, ratios, steps.envs, decay * (steps.times != 0), steps.terminated | steps.truncated
        )

    def sample(self, target: Target, steps: Steps) -> tuple[Steps, Sample] | None:
        """Return the steps that have a valid importance ratio, with their features; or None if there are none."""
        ratios = target.ratios(steps, self.stamp, self.policy_state, self._behavior(target, steps))
        if np.isnan(ratios).any():
            steps, ratios = steps[~np.isnan(ratios)], ratios[~np.isnan(ratios)]
        if not len(steps):
            return None
        phi, next_phi = (self.features(target, steps.observations), self.features(target, steps.next_observations))
        return steps, Sample(phi, next_phi, steps.rewards, target.discounts(steps), ratios)

    def add(self, target: Target, steps: Steps, window: Window) -> None:
        usable = self.sample(target, steps)
        if usable is None:
            return
        steps, sample = usable
        phi, ratios = sample.phi, sample.ratio
        self.gain = self.gain or self._begin(target, phi.dim)
        if target.settings.trace_decay:
            observations = td_lambda(sample, self._traces(target, steps, phi, ratios))
        elif isinstance(self.gain, ScalarGain):
            observations = METHODS[target.settings.method](sample, self.gain.step_size.step_ratio)
        else:
            observations = td(sample)
        if isinstance(self.gain, ScalarGain):
            self.gain.update(observations, steps.blocks)
            self.recent_features = phi[np.arange(len(phi))[-_RECENT_STEPS:]]
        else:
            self.gain.update(observations, steps.blocks, device := target.settings.device)
            self.second_moment = np.asarray(self.second_moment + product(phi.matrix().T, phi.matrix(), device))
        first = np.flatnonzero(steps.times == 0)
        self.starts.add(phi[first], steps.blocks[first])
        self.largest_reward = max(self.largest_reward, float(steps.rewards.max()), -float(steps.rewards.min()))

    def detach(self) -> None:
        self.traces, self.policy_state = np.zeros((0, 0)), {}
        if isinstance(self.gain, MatrixGain):
            self.starts.settle(self.gain.theta)
            # The machine that receives the sums may have no GPU.
            self.gain.noise = self.gain.noise.cpu()

    def merged(self, other: "FixedPointLearner", order: Array, target: Target) -> "FixedPointLearner":
        if not isinstance(other.gain, MatrixGain):
            return self
        other.gain.noise = other.gain.noise[:, order]
        other.starts.reorder(order)
        if not isinstance(self.gain, MatrixGain):
            return other
        if self.feature_map and other.feature_map:
            basis = self.feature_map.basis_from(other.feature_map)
            other.gain.change_basis(basis)
            other.starts.total = basis @ other.starts.total
            other.second_moment = basis @ other.second_moment @ basis.T
        self.gain.absorb(other.gain)
        self.starts.absorb(other.starts)
        self.second_moment += other.second_moment
        self.largest_reward = max(self.largest_reward, other.largest_reward)
        return self

    def solve(self, target: Target, data: Data) -> Solution:
        gain, n_columns = self.gain, target.weights.n_columns
        if gain is None:
            return Solution.unbounded(NO_RATIO, n_columns)
        if isinstance(gain, ScalarGain):
            system = None
            ensemble = gain.ensemble().head(len(self.starts.total))
        else:
            ensemble = gain.ensemble(system := gain.system(target.settings.device))
        guards: list[Guard] = [Unbounded(DIVERGED)] if self._diverged(target, ensemble) else []
        if not self.largest_reward:
            guards.append(Unbounded(NO_VARIATION))

        def objectives_at(theta: Array) -> dict[str, float]:
            """From the mean TD update ``g = b − Aθ`` and ``C = E φφᵀ``: MSPBE is ``gᵀC⁻¹g``, and NEU ``gᵀg``."""
            if isinstance(gain, ScalarGain):
                return {}
            g = (gain.vector - gain.matrix @ theta) / gain.n_steps
            return {"mspbe": float(g @ DenseSystem(self.second_moment / gain.n_steps).solve(g)), "neu": float(g @ g)}

        def fit(start: Start | None) -> Fit:
            if start is None and not self.starts.count:
                return Fit.unbounded(NO_START, n_columns)
            c = self.starts.mean
            if start is not None:
                c = self.features(target, start.observations).matrix().T @ start.probabilities
            value, deviations = self.starts.value(ensemble) if start is None else ensemble.project(c)
            result = Fit(
                value,
                deviations,
                data.episodes.n_blocks,
                tuple(guards),
                objectives_at(ensemble.theta.numpy(force=True)),
                estimator=FIXED_POINT,
            )
            if system is not None and math.isfinite(value) and not system.determines(c):
                return result.guarded(Unbounded("Too few steps are like the start; add data, or use fewer features."))
            return result

        return Solution(fit, lambda: ensemble, objectives_at)

    def _diverged(self, target: Target, ensemble: Ensemble) -> bool:
        """Whether the fitted values are far beyond any that these rewards could give."""
        if not isinstance(self.gain, ScalarGain) or self.recent_features is None:
            return False
        at_first = np.abs(self.recent_features @ self.gain.step_size.first_iterate(len(ensemble.theta))).max()
        limit = _DIVERGED_FACTOR * (at_first + self.largest_reward * target.settings.time_scale)
        return not np.abs(self.recent_features @ ensemble.theta.numpy()).max() <= limit
