"""Choose one fit among the estimators'. An estimator that assumes more is used only when it is clearly narrower."""

import math
from dataclasses import astuple, replace

import numpy as np
from scipy import special

from sb3_obi.core.guards import Binomial, Cover, Fit, Include, Remark, Unbounded, Within, clearly_narrower
from sb3_obi.core.metrics import SUCCESS
from sb3_obi.core.returns import RATE
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.episodes import OUT_OF_ORDER, Episodes
from sb3_obi.core.stream.window import USUAL_STEPS, Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Start, Sums
from sb3_obi.estimators.model.solution import MODEL
from sb3_obi.estimators.scores.distance import SAME_POLICY
from sb3_obi.estimators.scores.stream import ScoreStream
from sb3_obi.evaluator.kinds import Kind
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.inference.intervals import Interval, IntervalRule
from sb3_obi.inference.testing import SIGNIFICANT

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
NEEDS_FIXED_TARGET = (
    "Batch means and random scaling read the path of one policy's estimate, so the target must not change; "
    "use interval='plugin' or the default."
)
_OTHER_STARTS = (
    "A learned model could not stand in, as the stored episodes start elsewhere than the rest; shuffle them."
)
_CONFOUNDED = (
    "and the logged actions may depend on hidden state. "
    "Only the chances of the actions taken (action_prob, or behavior_log_probs) can correct for that."
)
_NEEDS_OWN_STARTS = "so only whole episodes can be evaluated; ask for the value without choosing a start."
_MODEL_IS_FAR = "Widened to hold the real episodes' estimate, which the model's is far from."
_USUAL = IntervalRule("se")
_STRICT = IntervalRule("se", 1 - 2 * float(special.ndtr(-SIGNIFICANT)))


def chosen_fit(snapshot: Snapshot, target: Target, start: Start | None = None) -> Fit:
    """Give the target's fit from this start distribution, or from the data's own."""
    if reason := reason_for_no_fit(snapshot, target):
        return Fit.unbounded(reason, target.weights.n_columns, math.nan)
    kinds = snapshot.kinds(target)
    if kinds == [Kind.SCORES] and target.settings.estimator == MODEL:
        fit = _model_or_scores(snapshot, target, start)
    elif kinds[-1] is Kind.COUNTS and target.settings.estimand == "value":
        fit = _counts_or_scores(snapshot, target, start)
    else:
        fit = snapshot.solution(kinds[-1], target).fit(start)
    if fit.refusal and snapshot.lacks_later_counts(target):
        fit = fit.refusing(f"{_FULL} {fit.refusal}")
    if len(kinds) > 1:
        fit = _as_asked_for(snapshot, target, start, fit)
    return _limited_by_the_data(snapshot, target, start, fit)


def reason_for_no_fit(snapshot: Snapshot, target: Target) -> str | None:
    """Say why no estimator can be solved for this target, if that is so."""
    if not snapshot.data.episodes.has_data:
        return "No data yet."
    has_changed = target.weights.is_path and target.stamp() != snapshot.storage.first_stamps[target.name]
    return NEEDS_FIXED_TARGET if has_changed else None


def _counts_or_scores(snapshot: Snapshot, target: Target, start: Start | None) -> Fit:
    """Choose on finite spaces. The counts assume that the observations are Markov, and the scores do not."""
    assert snapshot.counts is not None
    fit = snapshot.solution(Kind.COUNTS, target).fit(start)
    evidence = snapshot.evidence(target)
    may_be_untested = snapshot.data.is_merged and not target.settings.markov
    is_untested = may_be_untested and evidence.is_scant(snapshot.counts.model(snapshot.data), USUAL_STEPS)
    finding = HIDDEN if evidence.hides_state else UNTESTED if is_untested else None
    if start is not None:
        # Only the counts can speak for a start that is not the data's own.
        fit = replace(fit, assumption=MARKOV)
        fit = fit.refusing(f"{finding}, {_NEEDS_OWN_STARTS}") if finding else fit
    elif finding and snapshot.storage.lacks_probabilities:
        fit = fit.refusing(f"{finding}, {_CONFOUNDED}")
    else:
        fit = _checked_counts(snapshot, target, fit, is_refuted=bool(finding) and target.settings.markov)
    return replace(fit, diagnostics=fit.diagnostics | {"hidden_state_score": float(evidence.z.max())})


def _checked_counts(snapshot: Snapshot, target: Target, counts: Fit, is_refuted: bool) -> Fit:
    """Give the counts' fit if it is clearly narrower than the scores' and agrees with it, and otherwise the scores'.

    :param is_refuted: The user has stated that the observations are Markov, and the data show that they are not
    """
    scored = snapshot.solution(Kind.SCORES, target)
    scores = scored.fit(None)
    gap = counts.less(scores)
    if is_refuted or 0 not in gap.interval(_STRICT)[0]:
        if scores.refusal:
            return counts.refusing(f"{HIDDEN}, so only whole episodes can be used. {scores.refusal}")
        return scores.guarded(Remark(f"{HIDDEN}, or the env to have changed, so this is from whole episodes alone."))
    agree = 0 in gap.interval(_USUAL)[0]
    is_markov = target.settings.markov
    if not scores.refusal:
        uses_every_step = (scored.n_steps or 0) >= len(snapshot.data.window)
        is_on_policy = scored.is_played or (uses_every_step and scores.diagnostics["mismatch"] < SAME_POLICY)
        is_exact = any(isinstance(guard, Binomial) for guard in scores.guards)
        if is_on_policy and (is_exact or not is_markov):
            # The target has played these episodes, so the counts could only add an assumption to them.
            may_stand_in = agree and not counts.refusal and (is_markov or not scored.is_played)
            return replace(scores, runner_up=counts if may_stand_in else None)
    chosen, other = (counts, scores) if scores.refusal or clearly_narrower(counts, scores) else (scores, counts)
    # Taking the narrower one here would trust the scores just when they lack their heaviest episodes.
    if not agree:
        return chosen.guarded(Cover(other, _DOUBT))
    return replace(chosen, runner_up=None if other.refusal else other)


def _model_or_scores(snapshot: Snapshot, target: Target, start: Start | None) -> Fit:
    """Give the learned model's fit, widened to hold that of the real episodes where the two disagree."""
    data = snapshot.data
    scores = snapshot.solution(Kind.SCORES, target).fit(start)
    modelled = snapshot.storage.model.fit(data.as_seen(target), data, start)
    stream = snapshot.storage.estimators[target.name].get(Kind.SCORES)
    # The model learns from the stored steps, which in a long sorted log are unlike the rest.
    if start is None and not modelled.refusal and _begins_apart(stream, target, data.window):
        modelled = modelled.refusing(_OTHER_STARTS)
    if modelled.refusal:
        diagnostics = modelled.diagnostics | scores.diagnostics
        return replace(scores, diagnostics=diagnostics).refusing(f"{scores.refusal or ''} {modelled.refusal}".strip())
    if scores.refusal or 0 in modelled.less(scores).interval(_USUAL)[0]:
        return modelled
    return modelled.guarded(Cover(scores, _MODEL_IS_FAR))


def _begins_apart(sums: Sums | None, target: Target, window: Window) -> bool:
    """Say whether the stored episodes start in other states than those of the whole stream do."""
    return isinstance(sums, ScoreStream) and sums.begins_apart(target, window.last(len(window)))


def _as_asked_for(snapshot: Snapshot, target: Target, start: Start | None, covering: Fit) -> Fit:
    """Give the fit of the published method that was asked for, widened to hold the intervals of the other estimators.

    :param covering: The fit of the last of them, whose interval covers the true value
    """
    kinds = snapshot.kinds(target)
    fit, *others = [*(snapshot.solution(kind, target).fit(start) for kind in kinds[:-1]), covering]
    notes = [_SCALAR_NOTE if kind is Kind.SCALAR else _FEATURES_NOTE for kind in kinds[:-1]]
    covers = [Cover(replace(other, runner_up=None), note) for other, note in zip(others, notes, strict=True)]
    diagnostics = covering.diagnostics | fit.diagnostics
    if kinds[0] is Kind.SCALAR and len(theta := snapshot.solution(Kind.SCALAR, target).ensemble().theta.numpy()):
        diagnostics["distance_to_go"] = others[0].value - fit.value
        diagnostics |= snapshot.solution(kinds[1], target).objectives(theta)
        if target.settings.interval == "plugin":
            # The plug-in covariance does not depend on the step size.
            fit = replace(fit, deviations=others[0].deviations)
    if not math.isfinite(fit.value) or any(isinstance(guard, Unbounded) for guard in fit.guards):
        fit = replace(fit, value=covering.value)
    return replace(fit, diagnostics=diagnostics, assumption=covering.assumption).guarded(*covers)


def _limited_by_the_data(snapshot: Snapshot, target: Target, start: Start | None, fit: Fit) -> Fit:
    """Apply what holds whatever the estimator: the number of independent groups, and flaws in the episodes' ends."""
    episodes = snapshot.data.episodes
    n = episodes.n_effective
    runner_up = fit.runner_up and _limited_by_the_data(snapshot, target, start, fit.runner_up)
    origin = episodes.checksum, target.weights.seed
    fit = replace(fit, n_effective=min(fit.n_effective, n), origin=origin, runner_up=runner_up)
    if len(episodes.groups) and n > 1:
        # The fit absorbs one group's worth of the spread.
        fit = replace(fit, deviations=fit.deviations * math.sqrt(n / (n - 1)))
    if ambiguity := episodes.endings.refusal(snapshot.counts, target.settings):
        return fit.refusing(ambiguity)
    return fit.refusing(OUT_OF_ORDER) if start is None and episodes.out_of_order else fit


def within_range(fit: Fit, settings: Settings, episodes: Episodes) -> Fit:
    """Keep a fit within the possible returns. Where the data cannot tell, a stated range becomes the interval."""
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
