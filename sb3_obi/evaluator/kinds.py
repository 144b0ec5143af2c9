"""The kinds of estimator, and which of them a target's settings call for."""

from enum import StrEnum, auto

from sb3_obi.core import policy_on_data
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Sums
from sb3_obi.estimators.counts.past import PastSums
from sb3_obi.estimators.fixed_point import learner
from sb3_obi.estimators.model.sample import can_learn
from sb3_obi.estimators.scores import solution as scores
from sb3_obi.estimators.scores.stream import ScoreStream
from sb3_obi.policies.stand_ins import Optimal, StandIn


class Kind(StrEnum):
    """A kind of estimator. Saved files name a target's sums by these values."""

    SCORES = scores.SCORES
    """TD with one feature for each age of an episode, which is importance sampling."""
    COUNTS = policy_on_data.COUNTS
    """TD with one feature for each state. Its answer is checked against the scores."""
    PAST = auto()
    """The sums that correct the counts for hidden state. They give no answer of their own."""
    FIXED_POINT = learner.FIXED_POINT
    """TD with the user's features or traces, solved exactly."""
    SCALAR = auto()
    """TD with scalar steps, as published."""
    OPTIMAL = auto()
    """The value of the best policy, by planning on the counts."""


def kinds_for(target: Target, countable: bool) -> list[Kind]:
    """List the estimator that the settings ask for, and then those whose intervals its own must hold.

    The last one's interval covers the true value, so the promise is kept whatever was asked for.
    """
    settings = target.settings
    has_scalar_steps = settings.step_size is not None
    if isinstance(target.policy, Optimal):
        return [Kind.OPTIMAL]
    first = [Kind.SCALAR] if has_scalar_steps else []
    if countable and settings.features is None and not settings.trace_decay:
        return [*first, Kind.COUNTS]
    if settings.estimand == "fixed_point":
        return [*first, Kind.FIXED_POINT]
    if countable:
        return [*first, Kind.FIXED_POINT, Kind.COUNTS] if settings.gamma < 1 else [Kind.COUNTS]
    return [*first, Kind.FIXED_POINT, Kind.SCORES] if has_scalar_steps or settings.trace_decay else [Kind.SCORES]


def sums_for(target: Target, kinds: list[Kind]) -> list[Kind]:
    """List the running sums that a target needs for these estimators. All targets share the counts themselves."""
    needed: list[Kind] = [kind for kind in kinds if kind not in (Kind.COUNTS, Kind.OPTIMAL)]
    if Kind.COUNTS in kinds and target.settings.estimand == "value":
        needed.append(Kind.SCORES)
        if not (target.settings.markov and target.settings.stationary):
            needed.append(Kind.PAST)
    return needed


def new_sums(kind: str, target: Target) -> Sums:
    """Make empty sums of this kind."""
    if kind in (Kind.SCALAR, Kind.FIXED_POINT):
        return learner.FixedPointLearner(target, scalar=kind == Kind.SCALAR)
    return ScoreStream(target) if kind == Kind.SCORES else PastSums(target)


def may_use_model(target: Target) -> bool:
    """Say whether a learned model of the env could evaluate this target."""
    settings = target.settings
    suits_settings = not (settings.scheme.is_path or settings.is_open_ended)
    return suits_settings and can_learn(target) and not isinstance(target.policy, StandIn)
