"""On finite spaces: the counts assume more than the scores, so they are used only when they earn it."""

from dataclasses import replace

from scipy import special

from sb3_obi.core.guards import Cover, Fit, Remark, clearly_narrower
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.scores.distance import SAME_POLICY
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.inference.testing import SIGNIFICANT

MARKOV = "This assumes that the observations are Markov: that they hold all that matters of the past."
HIDDEN = "The observations appear to hide part of the state"
UNTESTED = "The merged parts are each too small to show whether the observations hide part of the state"
_DOUBT = "Widened to hold the estimate that does not assume Markov observations, as there are signs that they are not."
_USUAL, _STRICT = IntervalRule("se"), IntervalRule("se", 1 - 2 * float(special.ndtr(-SIGNIFICANT)))
_SUSPICIOUS = 3.0
"""Standard errors: about one Markov data set in a hundred passes this in one of the tests of the past."""


def choose(counts: Fit, scores: Fit, evidence: Evidence, finding: str | None, lacks_probabilities: bool) -> Fit:
    """:param finding: HIDDEN or UNTESTED, if either applies"""
    diagnostics = {"hidden_state_score": float(evidence.scores.max())}
    on_policy = not scores.refusal and scores.diagnostics["mismatch"] < SAME_POLICY
    counts = replace(counts, diagnostics=counts.diagnostics | diagnostics, assumption=None if on_policy else MARKOV)
    scores = replace(scores, diagnostics=scores.diagnostics | diagnostics)
    if finding and lacks_probabilities:
        reason = "the logged actions may depend on it. Without behavior_log_probs nothing corrects for that."
        return counts.refusing(f"{finding}, and {reason}")

    gap = counts.less(scores)
    if finding or 0 not in gap.interval(_STRICT)[0]:
        finding = finding or HIDDEN
        if scores.refusal:
            return counts.refusing(f"{finding}, so only whole episodes can be used. {scores.refusal}")
        return scores.guarded(Remark(f"{finding}, so this estimate does not assume that they are Markov."))
    agree = 0 in gap.interval(_USUAL)[0] and (scores.refusal or evidence.scores.max() < _SUSPICIOUS)
    if scores.refusal or clearly_narrower(counts, scores, evidence.propensity_cost):
        # Had they merely fallen back on the scores here, it would be just when those are unlucky.
        return counts if agree else counts.guarded(Cover(scores, _DOUBT))
    return replace(scores, runner_up=counts if agree and not counts.refusal else None)


def for_chosen_start(counts: Fit, finding: str | None) -> Fit:
    """Only the counts can speak for a start that is not the data's own."""
    counts = replace(counts, assumption=MARKOV)
    return (
        counts.refusing(f"{finding}, so only whole episodes from their start can be evaluated.") if finding else counts
    )
