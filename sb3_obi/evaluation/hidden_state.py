"""Test whether a discrete observation hides state, and if so estimate without the Markov assumption."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.evaluation import doubly_robust
from sb3_obi.evaluation.episodes import episode_numbers, sums_before
from sb3_obi.evaluation.fitted_model import FittedModel
from sb3_obi.evaluation.guards import Cover, Fit, Remark, Unbounded
from sb3_obi.evaluation.solution import Start
from sb3_obi.evaluation.tabular import TabularSolution
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.transitions import GROUPED, Steps

# Centring within a pair makes errors look slightly anticorrelated, so that side needs more evidence.
_MEMORY_LIMITS, _DISAGREEMENT_LIMIT = (-6.0, 3.5), 4.0
_FEWEST_EPISODES, _ENOUGH_TRIES, _AMPLE_STEPS = 20, 5, 20_000
_FINDING = "The observations appear to hide part of the state"
_UNTESTED = "The merged parts are each too small to show whether the observations hide part of the state"


@dataclass(frozen=True)
class Evidence:
    """What the steps say about hidden state, as sums that add up over streams.

    :param sums: For the next state and for the reward: the sum of some products, and of their squares. The first
        over the root of the second is standard normal if the state is Markov
    :param lowest: The least of any one stream's scores. Small streams all lean that way, so those do not add up
    :param lacks_probabilities: Whether any action's probability is unknown
    :param n_tested: The steps whose pair was tried often enough, in their own stream, for a surprise to show
    """

    sums: Array
    lowest: float
    lacks_probabilities: bool
    n_tested: float

    def __add__(self, other: "Evidence") -> "Evidence":
        lacks = self.lacks_probabilities or other.lacks_probabilities
        return Evidence(self.sums + other.sums, min(self.lowest, other.lowest), lacks, self.n_tested + other.n_tested)

    def is_scant(self, model: FittedModel) -> bool:
        """Whether one stream with all of the model's steps would have been tested far better."""
        return bool(self.n_tested < min(model.pair_count[model.pair_count >= _ENOUGH_TRIES].sum() / 3, _AMPLE_STEPS))

    @property
    def highest(self) -> float:
        return float(_scores(self.sums).max())

    @property
    def shows_memory(self) -> bool:
        return not (_MEMORY_LIMITS[0] < self.lowest and self.highest < _MEMORY_LIMITS[1])


def _scores(sums: Array) -> Array:
    return np.asarray(sums[:, 0] / np.sqrt(sums[:, 1] + 1e-300))


class RecentSteps:
    """The window's steps as triples of the fitted model. It serves every target."""

    def __init__(self, steps: Steps, model: FittedModel, target: Target) -> None:
        rows = model.counts.rows(steps, target.observation_space, target.action_space)
        self.steps = steps
        self.triples = (np.cumsum(model.is_move) - 1)[rows]
        self.pairs = model.pair[self.triples]
        surprise = -np.log(model.chance * np.maximum(model.weight, model.blind))
        errors = [(~model.blind * (surprise - model.by_pair(model.weight * surprise)[model.pair]))[self.triples]]
        if len(model.counts.reward_signs):
            errors.append(steps.rewards - model.by_pair(model.reward)[self.pairs])
        sums = np.zeros((2, 2))
        sums[: len(errors)] = [self._persistence(series) for series in errors]
        n_tested = float(np.count_nonzero((model.pair_count >= _ENOUGH_TRIES)[self.pairs]))
        self.evidence = Evidence(sums, float(_scores(sums).min()), bool(np.isnan(steps.log_probs).any()), n_tested)

    def _persistence(self, errors: Array) -> tuple[float, float]:
        """Whether a block's past errors predict its next."""
        blocks, grouped = self.steps.blocks, self.steps.blocks.max() >= GROUPED
        runs = episode_numbers(self.steps.envs, self.steps.times) + 1 if grouped else blocks - blocks.min()
        products = errors * sums_before(errors, runs) / np.sqrt(sums_before(np.ones(len(errors)), runs) + 1)
        if grouped:
            products = np.bincount(np.unique(blocks, return_inverse=True)[1], products)
        squares = products @ products
        return (products.sum(), squares) if np.sqrt(squares) > 1e-9 * np.abs(errors).max() ** 2 else (0, 0)


@dataclass(frozen=True)
class SecondOpinion:
    """An estimate that does not assume that the observations are Markov.

    :param fit: Worked out only if it is needed
    :param disagreement: Its gap from the one that does, in paired standard errors; 0 if it is no fair test
    :param suffices: Whether its interval holds without the other's
    """

    fit: Callable[[], Fit | None]
    disagreement: float = 0.0
    suffices: bool = True

    @classmethod
    def testing(cls, robust: Fit | None, markov: Fit, solution: TabularSolution, on_policy: bool) -> "SecondOpinion":
        return cls(lambda: robust, _disagreement(robust, markov, solution), on_policy)

    @classmethod
    def of_window(cls, markov: Fit, solution: TabularSolution, recent: RecentSteps) -> "SecondOpinion":
        model, log_probs = solution.model, recent.steps.log_probs
        frequencies = (model.pair_count / model.visits[model.pair_state])[recent.pairs]
        ratios = solution.probabilities[recent.pairs] / np.where(np.isnan(log_probs), frequencies, np.exp(log_probs))
        return cls.testing(
            doubly_robust.from_steps(solution, recent.steps, recent.triples, ratios),
            markov,
            solution,
            np.ptp(ratios) < 1e-4,
        )


def guard_hidden_state(
    fit: Fit, start: Start | None, evidence: Evidence, opinion: SecondOpinion, untested: bool
) -> Fit:
    score = max(evidence.lowest, evidence.highest, opinion.disagreement, key=abs)
    fit = replace(fit, diagnostics=fit.diagnostics | {"hidden_state_score": score})
    found = evidence.shows_memory or opinion.disagreement > _DISAGREEMENT_LIMIT
    if not (found or untested):
        return fit
    finding = _FINDING if found else _UNTESTED
    robust = None if start is not None else opinion.fit()
    if start is None and evidence.lacks_probabilities:
        reason = "the logged actions may depend on it. Without behavior_log_probs nothing corrects for that."
        guess = robust if robust is not None and np.isfinite(robust.value) else fit
        return replace(guess, guards=(Unbounded(f"{finding}, and {reason}"),), diagnostics=fit.diagnostics)
    if robust is None:
        return fit.guarded(Unbounded(f"{finding}, so only whole episodes from their start can be evaluated."))
    robust = replace(robust, diagnostics=fit.diagnostics | robust.diagnostics)
    robust = robust.guarded(Remark(f"{finding}, so this estimate does not assume that they are Markov."))
    return robust if opinion.suffices else robust.guarded(Cover(fit, "Widened to hold the one that does."))


def _disagreement(robust: Fit | None, markov: Fit, solution: TabularSolution) -> float:
    """The gap between the two estimates, in paired standard errors."""
    if robust is None or robust.n_blocks < _FEWEST_EPISODES or not markov.diagnostics:
        return 0.0
    spread = solution.highest - solution.lowest
    gap = max(abs(robust.value - markov.value) - markov.diagnostics["unseen_mass"] * spread, 0)
    # Neither what one episode could supply, nor rounding, is evidence.
    noise = np.std(robust.deviations - markov.deviations) + spread / robust.n_blocks + 1e-9 * abs(markov.value)
    return float(gap / (noise + 1e-300))
