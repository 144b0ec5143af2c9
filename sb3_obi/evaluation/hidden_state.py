"""Test whether a discrete observation hides state, and if so estimate without the Markov assumption."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sb3_obi.arrays import Array
from sb3_obi.evaluation.episodes import episode_numbers, sums_before
from sb3_obi.evaluation.fitted_model import FittedModel
from sb3_obi.evaluation.guards import Cover, Fit, RareOutcomes, Remark, Unbounded
from sb3_obi.evaluation.solution import Start
from sb3_obi.evaluation.tabular import TabularSolution
from sb3_obi.evaluation.target import Target
from sb3_obi.evaluation.transitions import GROUPED, Steps

# Centring within a pair makes errors look slightly anticorrelated, so that side needs more evidence.
_MEMORY_LIMITS, _DISAGREEMENT_LIMIT = (-6.0, 3.5), 4.0
_FEWEST_EPISODES = 20
_FINDING = "The observations appear to hide part of the state"


@dataclass(frozen=True)
class Evidence:
    """What the steps say about hidden state, as sums that add up over streams.

    :param sums: For the next state and for the reward: the sum of some products, and of their squares. The first
        over the root of the second is standard normal if the state is Markov
    :param lowest: The least of any one stream's scores. Small streams all lean that way, so those do not add up
    :param lacks_probabilities: Whether any action's probability is unknown
    """

    sums: Array
    lowest: float
    lacks_probabilities: bool

    def __add__(self, other: "Evidence") -> "Evidence":
        lacks = self.lacks_probabilities or other.lacks_probabilities
        return Evidence(self.sums + other.sums, min(self.lowest, other.lowest), lacks)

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
        self.steps, self.episodes = steps, episode_numbers(steps.envs, steps.times)
        self.triples = (np.cumsum(model.is_move) - 1)[rows]
        self.pairs = model.pair[self.triples]
        surprise = -np.log(model.chance * np.maximum(model.weight, model.blind))
        errors = [(~model.blind * (surprise - model.by_pair(model.weight * surprise)[model.pair]))[self.triples]]
        if len(model.counts.reward_signs):
            errors.append(steps.rewards - model.by_pair(model.reward)[self.pairs])
        sums = np.zeros((2, 2))
        sums[: len(errors)] = [self._persistence(series) for series in errors]
        self.evidence = Evidence(sums, float(_scores(sums).min()), bool(np.isnan(steps.log_probs).any()))

    def _persistence(self, errors: Array) -> tuple[float, float]:
        """Whether a block's past errors predict its next."""
        blocks, grouped = self.steps.blocks, self.steps.blocks.max() >= GROUPED
        runs = self.episodes + 1 if grouped else blocks - blocks.min()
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
    def doubly_robust(cls, markov: Fit, solution: TabularSolution, recent: RecentSteps) -> "SecondOpinion":
        model, log_probs = solution.model, recent.steps.log_probs
        frequencies = (model.pair_count / model.visits[model.pair_state])[recent.pairs]
        ratios = solution.probabilities[recent.pairs] / np.where(np.isnan(log_probs), frequencies, np.exp(log_probs))
        return cls.testing(_doubly_robust(solution, recent, ratios), markov, solution, np.ptp(ratios) < 1e-4)


def guard_hidden_state(fit: Fit, start: Start | None, evidence: Evidence, opinion: SecondOpinion) -> Fit:
    score = max(evidence.lowest, evidence.highest, opinion.disagreement, key=abs)
    fit = replace(fit, diagnostics=fit.diagnostics | {"hidden_state_score": score})
    if not (evidence.shows_memory or opinion.disagreement > _DISAGREEMENT_LIMIT):
        return fit
    robust = opinion.fit()
    if start is not None or robust is None:
        return fit.guarded(Unbounded(f"{_FINDING}, so only whole episodes from their start can be evaluated."))
    robust = replace(robust, diagnostics=fit.diagnostics | robust.diagnostics)
    if evidence.lacks_probabilities:
        reason = "the logged actions may depend on it. Without behavior_log_probs nothing corrects for that."
        value = robust.value if np.isfinite(robust.value) else fit.value
        return replace(robust, value=value, guards=(Unbounded(f"{_FINDING}, and {reason}"),))
    robust = robust.guarded(Remark(f"{_FINDING}, so this estimate does not assume that they are Markov."))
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


def _doubly_robust(solution: TabularSolution, recent: RecentSteps, ratios: Array) -> Fit | None:
    """The model's value plus its residuals, under self-normalised products of ratios (Thomas and Brunskill, 2016)."""
    model, settings = solution.model, solution.target.settings
    last_time = len(solution.values) - 2 if settings.gamma == 1 else 20 * settings.time_scale
    usable = (recent.episodes >= 0) & (recent.steps.times <= last_time)
    # Other targets that took turns to act need not cover this one's actions.
    own = recent.steps.actors == solution.target.stamp()
    rows = np.flatnonzero(usable & own if own.any() else usable)
    episodes, times, triples = recent.episodes[rows], recent.steps.times[rows], recent.triples[rows]
    first = times == 0
    if own.any() and len(rows):
        episodes = episode_numbers(recent.steps.envs[rows], times)
        rows, episodes, times, triples, first = (x[episodes >= 0] for x in (rows, episodes, times, triples, first))
    if not first.any():
        return None

    with np.errstate(divide="ignore"):
        log_ratios = np.log(ratios[rows])
    products = np.exp(np.minimum(sums_before(log_ratios, episodes) + log_ratios, 300))
    last = np.zeros(episodes.max() + 1, np.int64)
    last[episodes] = np.arange(len(rows))
    # An episode that has ended keeps its last product in the totals of later times.
    ended = np.cumsum(np.bincount(times[last] + 1, products[last]))
    totals = np.maximum(np.bincount(times, products, len(ended)) + ended, 1e-300)

    if settings.gamma == 1:
        q = np.array([model.by_pair(solution.outcomes(later)) for later in solution.values[1 : len(totals)]])
        now, after = times, times + 1
    else:
        q, now, after = model.by_pair(solution.outcomes(solution.values[0]))[None], 0 * times, 0 * times
    outcomes = (
        recent.steps.rewards[rows] + solution.discount[triples] * solution.values[after, model.successor[triples]]
    )
    weights = products / totals[times]
    corrections = (settings.gamma ** np.arange(len(totals)))[times] * weights * (outcomes - q[now, recent.pairs[rows]])
    by_time = np.bincount(times, corrections, len(totals))
    start_values = solution.values[0, model.source[triples[first]]]
    value = float(start_values.mean() + by_time.sum())

    influence = (start_values - start_values.mean()) / len(last)
    influence += np.bincount(episodes, corrections - weights * by_time[times])
    influence -= products[last] * np.cumsum((by_time / totals)[::-1])[::-1][times[last] + 1]
    deviations = influence @ solution.target.weights.signs(recent.steps.blocks[rows[first]])
    n_effective = max(products[last].sum() ** 2 / max((products[last] ** 2).sum(), 1e-300), 2.0)
    rare = RareOutcomes.worst(value, n_effective, 1.0, value - solution.lowest, solution.highest - value)
    return Fit(value, deviations, n_effective, (rare,))
