"""The rules by which estimators' answers become one. One that assumes more is used only when it earns it."""

import math
from dataclasses import astuple, replace

import numpy as np
from scipy import special

from sb3_obi.core.episodes import OUT_OF_ORDER, Episodes
from sb3_obi.core.guards import Binomial, Cover, Fit, Include, Remark, Unbounded, Within, clearly_narrower
from sb3_obi.core.metrics import SUCCESS
from sb3_obi.core.returns import RATE
from sb3_obi.core.settings import Settings
from sb3_obi.core.target import Target
from sb3_obi.core.window import USUAL_STEPS
from sb3_obi.estimators.base import Data, Solution, Start
from sb3_obi.estimators.counts.estimator import CountsEstimator
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.model.sample import can_learn
from sb3_obi.estimators.scores.distance import SAME_POLICY
from sb3_obi.evaluator.storage import SCALAR
from sb3_obi.inference.intervals import Interval, IntervalRule
from sb3_obi.inference.testing import SIGNIFICANT
from sb3_obi.policies.stand_ins import StandIn

MARKOV = "This assumes that the observations are Markov: that they hold all that matters of the past."
HIDDEN = "The observations appear to hide part of the state"
UNTESTED = "The merged parts are each too small to show whether the observations hide part of the state"
_DOUBT = "Widened to hold two estimates that disagree: one from whole episodes, and one from single steps."
_FULL = (
    "The table of counts is full, so it lacks the later steps. Lower n_bootstrap to make room; or, if the observations "
    "hold all that matters and the env never changes, pass markov=True and stationary=True."
)
_SCALAR_NOTE = "Widened to hold the interval that you get without step_size, as the iterates may not have converged."
_FEATURES_NOTE = "Widened to hold an interval that does not rely on these features."
_USUAL, _STRICT = IntervalRule("se"), IntervalRule("se", 1 - 2 * float(special.ndtr(-SIGNIFICANT)))


def finding(evidence: Evidence, counts: CountsEstimator, data: Data, settings: Settings) -> str | None:
    if evidence.hides_state:
        return HIDDEN
    is_untested = data.is_merged and not settings.markov and evidence.is_scant(counts.model(data), USUAL_STEPS)
    return UNTESTED if is_untested else None


def choose(counts: Fit, scored: Solution, finding: str | None, data: Data, settings: Settings) -> Fit:
    """The counts' fit if it is clearly narrower than the scores' and the real episodes bear it out; else the scores'.

    :param finding: HIDDEN or UNTESTED, if either applies
    """
    scores = scored.fit(None)
    gap = counts.less(scores)
    if (finding and settings.markov) or 0 not in gap.interval(_STRICT)[0]:
        if scores.refusal:
            return counts.refusing(f"{HIDDEN}, so only whole episodes can be used. {scores.refusal}")
        return scores.guarded(Remark(f"{HIDDEN}, or the env to have changed, so this is from whole episodes alone."))
    agree = 0 in gap.interval(_USUAL)[0]
    if not scores.refusal and _episodes_come_first(scored, data, settings):
        may_stand_in = agree and not counts.refusal and (settings.markov or not scored.is_played)
        return replace(scores, runner_up=counts if may_stand_in else None)
    chosen, other = (counts, scores) if scores.refusal or clearly_narrower(counts, scores) else (scores, counts)
    # To trust the narrower one here would be to trust the scores just when they lack their heaviest episodes.
    if not agree:
        return chosen.guarded(Cover(other, _DOUBT))
    return replace(chosen, runner_up=None if other.refusal else other)


def _episodes_come_first(scored: Solution, data: Data, settings: Settings) -> bool:
    """Whether the target has played these episodes, and the counts could only add an assumption to them."""
    scores = scored.fit(None)
    on_policy = scores.diagnostics["mismatch"] < SAME_POLICY and (scored.n_steps or 0) >= len(data.window)
    is_exact = any(isinstance(guard, Binomial) for guard in scores.guards)
    return (scored.is_played or on_policy) and (is_exact or not settings.markov)


def confounded(counts: Fit, finding: str) -> Fit:
    """Without the chances of the actions, nothing can allow for a behaviour that saw what the observations hide."""
    return counts.refusing(
        f"{finding}, and the logged actions may depend on hidden state. "
        "Only the chances of the actions taken (action_prob, or behavior_log_probs) can correct for that."
    )


def without_counts(scored: Solution) -> Solution:
    """A table of counts that is full has left out the later steps, which may differ from the rest."""

    def fit(start: Start | None) -> Fit:
        scores = scored.fit(start)
        return scores.refusing(f"{_FULL} {scores.refusal}") if scores.refusal else scores

    return replace(scored, fit=fit)


def may_use_model(target: Target) -> bool:
    settings = target.settings
    wanted = not (settings.scheme.is_path or settings.is_open_ended)
    return wanted and can_learn(target) and not isinstance(target.policy, StandIn)


def checked_model(modelled: Fit, scores: Fit) -> Fit:
    """The learned model's fit, widened to hold that of the real episodes where the two disagree."""
    if modelled.refusal:
        diagnostics = modelled.diagnostics | scores.diagnostics
        return replace(scores, diagnostics=diagnostics).refusing(f"{scores.refusal or ''} {modelled.refusal}".strip())
    if scores.refusal or 0 in modelled.less(scores).interval(_USUAL)[0]:
        return modelled
    return modelled.guarded(
        Cover(scores, "Widened to hold the real episodes' estimate, which the model's is far from.")
    )


def for_chosen_start(counts: Fit, finding: str | None) -> Fit:
    """Only the counts can speak for a start that is not the data's own."""
    counts = replace(counts, assumption=MARKOV)
    advice = "so only whole episodes can be evaluated; ask for the value without choosing a start."
    return counts.refusing(f"{finding}, {advice}") if finding else counts


def holding(solutions: list[Solution], kinds: list[str], target: Target) -> Solution:
    """The first solution, widened to hold the intervals of the others, which cover the true value."""
    solution, *references = solutions
    notes = [_SCALAR_NOTE if kind == SCALAR else _FEATURES_NOTE for kind in kinds]

    def fit(start: Start | None) -> Fit:
        result, *others = (each.fit(start) for each in solutions)
        covers = [Cover(replace(other, runner_up=None), note) for other, note in zip(others, notes, strict=False)]
        diagnostics = others[-1].diagnostics | result.diagnostics
        if kinds[0] == SCALAR and len(theta := solution.ensemble().theta.numpy()):
            diagnostics |= {"distance_to_go": others[0].value - result.value, **references[0].objectives(theta)}
            if target.settings.interval == "plugin":
                # The sandwich does not depend on the gain.
                result = replace(result, deviations=others[0].deviations)
        if not math.isfinite(result.value) or any(isinstance(guard, Unbounded) for guard in result.guards):
            result = replace(result, value=others[-1].value)
        return replace(result, diagnostics=diagnostics, assumption=others[-1].assumption).guarded(*covers)

    return replace(solution, fit=fit) if references else solution


def for_these_episodes(
    fit: Fit, start: Start | None, target: Target, data: Data, counts: CountsEstimator | None
) -> Fit:
    """What holds of the data whatever the estimator."""
    episodes, n = data.episodes, data.episodes.n_effective
    runner_up = fit.runner_up and for_these_episodes(fit.runner_up, start, target, data, counts)
    origin = episodes.checksum, target.weights.seed
    fit = replace(fit, n_effective=min(fit.n_effective, n), origin=origin, runner_up=runner_up)
    if len(episodes.groups) and n > 1:
        # The fit absorbs one group's worth of the spread.
        fit = replace(fit, deviations=fit.deviations * math.sqrt(n / (n - 1)))
    if ambiguity := episodes.endings.refusal(counts, target.settings):
        return fit.refusing(ambiguity)
    return fit.refusing(OUT_OF_ORDER) if start is None and episodes.out_of_order else fit


def within_range(fit: Fit, settings: Settings, episodes: Episodes) -> Fit:
    """Where the data cannot tell, a range that the user has stated is the interval."""
    possible = settings.return_range or (astuple(RATE.values) if settings.metric == SUCCESS else None)
    if possible is None:
        return fit
    low, high = possible
    endings = episodes.endings
    are_whole = not endings.by_kind[:, 0].any() and endings.oldest <= (settings.return_horizon or math.inf)
    for seen in (episodes.lowest_return, episodes.highest_return) if are_whole and settings.return_range else ():
        if math.isfinite(seen) and not math.isclose(seen, min(max(seen, low), high), rel_tol=1e-6, abs_tol=1e-9):
            return replace(fit, runner_up=None).refusing(
                f"An episode's return is {seen:.6g} at gamma={settings.gamma:g}, which is outside return_range."
            )
    if fit.refusal and settings.finite_range and not math.isnan(fit.value):
        guards = (Include(Interval(low, high), f"Only return_range bounds it. {fit.refusal}"),)
        fit = replace(fit, deviations=np.zeros(len(fit.deviations)), n_effective=math.inf, guards=guards)
    runner_up = fit.runner_up and within_range(fit.runner_up, settings, episodes)
    return replace(fit, value=float(np.clip(fit.value, low, high)), runner_up=runner_up).guarded(
        Within(Interval(low, high))
    )
