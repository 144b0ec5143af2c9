"""Differences between estimates, and rankings."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, filterfalse
from operator import attrgetter, eq

import numpy as np

from sb3_obi.core.display import html_table, sentences
from sb3_obi.core.estimate import MEAN, QUANTILE, Estimate, table_of
from sb3_obi.core.guards import Fit, Remark, clearly_narrower
from sb3_obi.core.policy_on_data import COUNTS
from sb3_obi.inference.spread import SCHEME_OF_KIND


def compare(
    a: Estimate, b: Estimate, *, confidence_level: float | None = None, alternative: str = "two-sided"
) -> Estimate:
    """Estimate the value of ``a`` minus that of ``b``. They differ, at this level, if 0 is not in the result.

    Replicates are subtracted one by one. Those from the same data and seed share their weights, so the noise that they
    have in common cancels, as it does for episodes that were played from the same seeds. Those from other data are
    independent, so their variances add. On the same data, worst cases cancel as far as the policies act alike.

    >>> best, noisy = (evaluate(EpsilonGreedy(q_table, epsilon), LAKE, n_steps=5000) for epsilon in (0, 0.5))
    >>> compare(best, noisy).lower > 0
    True

    :param confidence_level: By default, that of ``a``
    :param alternative: "greater" gives only a lower bound, to show that ``a`` is better; "less" only an upper one
    """
    for name, estimate in (("a", a), ("b", b)):
        if not isinstance(estimate, Estimate):
            raise TypeError(f"{name} must be an Estimate, as from evaluate_policies, got {type(estimate).__name__}")
    if _measure(a) != _measure(b):
        first, second = (
            f"{e.quantity} at gamma={e.gamma:g}" + f" over {e.horizon} steps" * bool(e.horizon) for e in (a, b)
        )
        raise ValueError(f"a and b must measure the same thing, got the {first} and the {second}")
    if a.statistic == QUANTILE and a.returns is not None and b.returns is not None:
        # A quantile's interval has no replicates, so each takes half of the error rate.
        confidence_level = confidence_level or a.confidence_level
        a, b = (each.restated((1 + confidence_level) / 2, "two-sided") for each in (a, b))
    scheme = SCHEME_OF_KIND[a.interval]
    like_paths = (a.n_transitions, a.local_steps) == (b.n_transitions, b.local_steps)
    if scheme != SCHEME_OF_KIND[b.interval] or (scheme.is_path and not like_paths):
        raise ValueError(
            "a and b must have like kinds of interval, and paths must have equal lengths; "
            f"got {a.interval!r} on {a.n_transitions:,} transitions and {b.interval!r} on {b.n_transitions:,}"
        )
    with np.errstate(all="ignore"):
        fit = _best_difference(a, b)
    is_new = fit.assumption not in (a.fit.assumption, b.fit.assumption)
    difference = replace(
        a,
        target=f"{a.target} - {b.target}",
        n_transitions=min(a.n_transitions, b.n_transitions),
        timestep=max(a.timestep, b.timestep),
        method=_both(a.method, b.method),
        gain=_both(a.gain, b.gain),
        caveat=sentences(_caveat_of_both(a, b), fit.assumption if is_new else None) or None,
        missing_pairs=(),
        is_difference=True,
        returns=None,
        policy_on_data=None,
    )
    return difference.restated(confidence_level, alternative, fit=fit)


_measure = attrgetter("gamma", "horizon", "estimand", "metric", "statistic", "share")


def _both(first: str, second: str) -> str:
    return first if first == second else f"{first} and {second}"


def _caveat_of_both(a: Estimate, b: Estimate) -> str:
    """Return the sentences that both caveats hold, and then each one's own after its target's name."""
    first, second = (re.split(r"(?<=\.) ", each.caveat or "") for each in (a, b))
    parts = [sentence for sentence in first if sentence in second]
    shared = set(parts)
    for each, caveat in ((a, first), (b, second)):
        if own := sentences(*filterfalse(shared.__contains__, caveat)):
            parts.append(f"{each.target}: {own}")
    return sentences(*parts)


def _best_difference(a: Estimate, b: Estimate) -> Fit:
    """Return the fit of the difference, from whichever of the two estimates' fits or episodes suit it best."""
    fit = _difference(a, b)
    # An estimator that does little for either value may do much for their difference.
    for estimator in dict.fromkeys(each.fit.runner_up.estimator for each in (a, b) if each.fit.runner_up):
        other = _difference(a, b, estimator)
        # A near tie goes to the counts, as the scores are narrowest when they lack their heaviest episodes.
        if not clearly_narrower(fit, other) if other.estimator == COUNTS else clearly_narrower(other, fit):
            fit = other
    is_plain_mean = a.statistic == MEAN and a.estimand == "value" and a.can_use_returns
    if is_plain_mean and a.returns and b.returns and a.returns.seed is not None and a.returns.seed == b.returns.seed:
        paired = a.returns.less(b.returns, a.weights)
        # Pairing is preferred, unless an estimate rests on more than the episodes that both have played.
        fewer, more = sorted((len(a.returns), len(b.returns)))
        knows_more = more > 2 * fewer or any(each.fit.runner_up or each.fit.assumption for each in (a, b))
        if not (knows_more and clearly_narrower(fit, paired)):
            fit = paired
    if a.policy_on_data and b.policy_on_data and a.policy_on_data.is_copy_of(b.policy_on_data) and a.value == b.value:
        remark = Remark("The two are the same policy.")
        return Fit(0.0, np.zeros_like(fit.deviations), math.inf, (remark,), estimator=fit.estimator)
    return fit


def _difference(of_a: Estimate, of_b: Estimate, estimator: str | None = None) -> Fit:
    """Subtract two estimates' fits, replicate by replicate. A runner-up from ``estimator`` takes a fit's place."""
    a, b = (
        fit.runner_up if fit.runner_up and fit.runner_up.estimator == estimator else fit for fit in (of_a.fit, of_b.fit)
    )
    if (ours := of_a.policy_on_data) and (theirs := of_b.policy_on_data):
        counted = a.estimator == b.estimator == COUNTS
        a = a.only(ours.unshared(theirs, a.diagnostics.get("unseen_mass", 0), counted))
        b = b.only(theirs.unshared(ours, b.diagnostics.get("unseen_mass", 0), counted))
    first = a.deviations[: len(b.deviations)]
    second = b.deviations[: len(first)]
    same_data, same_weights = map(eq, a.origin, b.origin)
    if same_data and not same_weights and len(of_a.replicates) and first.any():
        # The errors are related, but these replicates cannot show how, so assume the worst.
        second = -first * second.std() / first.std()
    a = replace(a, deviations=first, runner_up=None)
    b = replace(b, deviations=second, runner_up=None)
    return replace(
        a.less(b, (f"{of_a.target}: ", f"{of_b.target}: ")),
        diagnostics={"correlation": np.corrcoef(first, second)[0, 1]},
        estimator=_both(a.estimator, b.estimator),
        assumption=a.assumption or b.assumption,
    )


def all_differences(
    estimates: Mapping[str, Estimate], order: list[str], error_rate: float
) -> dict[tuple[str, str], Estimate]:
    """Compare each estimate with those after it in ``order``, sharing the error rate among the pairs (Bonferroni)."""
    pairs = list(combinations(order, 2))
    return {(a, b): compare(estimates[a], estimates[b], confidence_level=1 - error_rate / len(pairs)) for a, b in pairs}


@dataclass(frozen=True, repr=False)
class Ranking:
    """Policies in order of their values, with the difference of each pair.

    With chance ``confidence_level``, all the differences hold at once, and so does every claim made from them.

    :param order: The names, best guess first
    :param differences: For each pair ``(a, b)`` in that order, an estimate of ``a`` minus ``b``
    """

    order: list[str]
    differences: dict[tuple[str, str], Estimate]
    confidence_level: float

    def __iter__(self) -> Iterator[Estimate]:
        return iter(self.differences.values())

    def beats(self, name: str) -> list[str]:
        """Return the policies that this one is shown to be better than."""
        if name not in self.order:
            raise ValueError(f"name must be one of {self.order}, got {name!r}")
        return [b for (a, b), difference in self.differences.items() if a == name and difference.lower > 0]

    @property
    def contenders(self) -> list[str]:
        """The policies that may be the best."""
        beaten = {loser for name in self.order for loser in self.beats(name)}
        return [name for name in self.order if name not in beaten]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.order}; may be the best: {self.contenders}>"

    def _repr_html_(self) -> str:
        rows = [(name, ", ".join(self.beats(name)), "yes" * (name in self.contenders)) for name in self.order]
        return html_table(("policy", "better than", "may be the best"), rows, str(self).splitlines()[0])

    def __str__(self) -> str:
        lines = [f"Ranking, {100 * self.confidence_level:g}% sure of all its claims at once:"]
        for place, name in enumerate(self.order, start=1):
            beaten = ", ".join(self.beats(name))
            lines.append(f"  {place}. {name}" + (beaten and f", better than {beaten}"))
        return "\n".join([*lines, f"May be the best: {', '.join(self.contenders)}"])


def rank(estimates: Mapping[str, Estimate] | Iterable[Estimate], confidence_level: float | None = None) -> Ranking:
    """Rank estimates by comparing every pair, with the error rate shared among the pairs (Bonferroni).

    >>> rank(evaluate_policies({"best": q_table, "worst": -q_table}, LAKE, n_steps=5000)).order
    ['best', 'worst']
    """
    pairs = list(estimates.items()) if isinstance(estimates, Mapping) else [(e.target, e) for e in estimates]
    if not all(isinstance(estimate, Estimate) for _, estimate in pairs):
        raise TypeError("estimates must be Estimates, as from evaluate_policies")
    named = {name: replace(estimate, target=name) for name, estimate in pairs}
    if not named or len(named) != len(pairs):
        raise ValueError("estimates must be one or more, with distinct names; pass a dict of them by name")
    # Restating one checks the level.
    level = pairs[0][1].restated(confidence_level).confidence_level
    order = sorted(named, key=lambda name: math.inf if math.isnan(named[name].value) else -named[name].value)
    return Ranking(order, all_differences(named, order, 1 - level), level)


class Estimates(dict[str, Estimate]):
    """Estimates by name. Printing it shows each, then their ranking."""

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.values(), *([rank(self)] if len(self) > 1 else [])]))

    def _repr_html_(self) -> str:
        return table_of(self.values())
