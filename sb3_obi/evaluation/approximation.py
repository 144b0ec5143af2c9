"""What the weighted estimator notes about its data, and the guards that follow for approximate features."""

import math

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.evaluation import mismatch
from sb3_obi.evaluation.guards import NO_VARIATION, Guard, Pad, RareOutcomes, Unbounded
from sb3_obi.evaluation.settings import Settings
from sb3_obi.evaluation.survival import Survival
from sb3_obi.evaluation.transitions import Steps

TOO_FAR = (
    "The data come from policies too far from this target to speak for it. "
    "Roll the target out itself, with eval_env= or evaluate()."
)


class Tally:
    """Sums and extremes over the steps that the estimator has used."""

    def __init__(self) -> None:
        self.survival, self.n_steps = Survival(), 0
        self.weight = self.squared_weight = self.ratio = self.chi_squared = 0.0
        self.uncorrected = self.discounted_reward = self.discounted_ends = 0.0
        # The least and greatest rewards, of those that an episode went on from, and of the outcomes.
        self.rewards = self.recurring_rewards = self.outcomes = np.array([np.inf, -np.inf])

    def add_steps(self, steps: Steps, decay: Array, discounts: Array, outcomes: Array, gamma: float) -> None:
        """``decay`` is ``γ^t``, and ``outcomes`` is ``r + γV(s′)``."""
        self.survival.add(steps.times, (discounts == 0) & (gamma > 0))
        self.n_steps += len(steps)
        self.discounted_reward += float(decay @ steps.rewards)
        self.discounted_ends += float(decay @ (1 - discounts))
        self.rewards, self.outcomes = _extended(self.rewards, steps.rewards), _extended(self.outcomes, outcomes)
        self.recurring_rewards = _extended(self.recurring_rewards, steps.rewards[discounts > 0])

    def add_weights(self, weights: Array, ratios: Array, share_uncorrected: float) -> None:
        self.weight += float(weights.sum())
        self.squared_weight += float(weights @ weights)
        self.ratio += float(ratios.sum())
        self.chi_squared += float((ratios - 1) @ (ratios - 1))
        self.uncorrected += share_uncorrected * len(ratios)

    def absorb(self, other: "Tally") -> None:
        self.survival.add_counts(other.survival.running, other.survival.ended)
        for name, theirs in vars(other).items():
            if isinstance(theirs, np.ndarray):
                setattr(self, name, _extended(getattr(self, name), theirs[np.isfinite(theirs)]))
            elif theirs is not other.survival:
                setattr(self, name, getattr(self, name) + theirs)

    def mismatch(self, gamma: float) -> float:
        return self.chi_squared / self.n_steps * self.survival.length(gamma)

    def predicted_width(self, gamma: float) -> float:
        if not self.n_steps:
            return math.inf
        share = self.uncorrected / self.n_steps
        return float(mismatch.predicted_width(self.mismatch(gamma), self.survival.n_episodes(gamma), share))

    def possible_values(self, settings: Settings) -> Array:
        """The least and the most that these rewards could add up to."""
        if not self._may_end:
            return np.asarray(self.rewards * settings.time_scale)
        recurring = _extended(self.recurring_rewards, np.zeros(1))
        return np.asarray(recurring * (settings.time_scale - 1) + _extended(self.rewards, np.zeros(1)))

    @property
    def _may_end(self) -> bool:
        """With a constant reward, an ending is the only thing that could matter."""
        return bool(self.rewards[0] == self.rewards[1] or self.survival.ended.any())

    def _unseen_mass(self, gamma: float) -> float:
        """Ratios that average clearly under one mean that the target has actions which the behaviour lacks."""
        shortfall = 1 - self.ratio / self.n_steps
        noise = math.sqrt(max(self.chi_squared / self.n_steps - shortfall**2, 0) / self.n_steps)
        return -math.expm1(-max(shortfall - 3 * noise - 1e-6, 0) * self.survival.length(gamma))

    def diagnostics(self, settings: Settings) -> dict[str, float]:
        beyond = self.survival.beyond(settings)
        return {
            "effective_sample_size": self.weight**2 / max(self.squared_weight, 1e-300),
            "unseen_mass": self._unseen_mass(settings.gamma),
            "mismatch": self.mismatch(settings.gamma),
            "extrapolated_share": beyond / (self.survival.length(settings.gamma) + beyond),
        }

    def _shift(self, value: float) -> float:
        """From the behaviour's own value."""
        return value - self.discounted_reward / self.discounted_ends if self.discounted_ends else 0.0

    def overfit(self, gamma: float, value: float) -> Guard:
        """Fitted to few episodes, the features absorb part of what the ratios would correct."""
        missed = self._shift(value) * min(1, 10 * self.mismatch(gamma)) * min(1, 5 / self.survival.n_episodes(gamma))
        return Pad(-missed, missed, "Widened because few episodes from other policies understate the difference.")

    def guards(self, settings: Settings, value: float, spread: float) -> tuple[Guard, ...]:
        """``spread`` is the standard deviation that one episode contributes."""
        _, unseen, distance, tail = self.diagnostics(settings).values()
        possible, beyond = self.possible_values(settings), self.survival.beyond(settings)
        credible = possible + np.ptp(possible) * np.array([-1, 1])
        shift = abs(self._shift(value)) * min(1, distance / 3) / 2
        bias = self.uncorrected / self.n_steps * (float(mismatch.bias_allowance(distance)) * spread + shift)
        if not self.rewards.any():
            return (Unbounded(NO_VARIATION),)
        if unseen > 0.5:
            return (Unbounded("The target takes actions that the data never do."),)
        if not credible[0] <= value <= credible[1]:
            return (Unbounded("The fit is unstable: no policy could earn its value from the rewards seen."),)
        if 2 * bias > np.ptp(possible):
            return (Unbounded(TOO_FAR),)

        outcomes = _extended(self.outcomes, np.zeros(1)) if self._may_end else self.outcomes
        loss, gain = np.abs(np.clip(outcomes, *credible) - value)
        # A short tail is extrapolated well if the task just runs on, but not if it might end at any step.
        doubt = beyond / settings.time_scale * (1 if self._may_end else min(1, 2 * tail) ** 3)
        advice = "gamma=1 gives the return within the time limit" if settings.gamma < 1 else "the horizon is longer"
        extrapolated = f"Widened because {tail:.1%} of the weight lies beyond the longest episode seen; {advice}."
        return (
            RareOutcomes.worst(value, self.n_steps, self.survival.length(settings.gamma) + beyond, loss, gain),
            Pad(bias, bias, f"Widened because the data come from other policies (mismatch {distance:.2g})."),
            Pad(unseen * loss, unseen * gain, "Widened for actions that the target takes and the data never do."),
            Pad(doubt * (value - possible[0]), doubt * (possible[1] - value), extrapolated),
        )


def _extended(extremes: Array, values: Array) -> Array:
    return np.array([values.min(initial=extremes[0]), values.max(initial=extremes[1])])
