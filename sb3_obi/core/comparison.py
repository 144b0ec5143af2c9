"""Differences between estimates, and rankings."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from sb3_obi.core.display import html_table
from sb3_obi.core.estimate import MEAN, QUANTILE, Estimate, table_of
from sb3_obi.core.footprint import COUNTS, Footprint
from sb3_obi.core.guards import Fit, Remark, clearly_narrower
from sb3_obi.inference.spread import SCHEME_OF_KIND

_COPIES = "The two are the same policy."


def compare(
    a: Estimate, b: Estimate, *, confidence_level: float | None = None, alternative: str = "two-sided"
) -> Estimate:
    """The value of ``a`` less that of ``b``. They differ, at this level, if 0 is not in the result.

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
    measured = [
        f"{e.quantity} at gamma={e.gamma:g}" + (f" over {e.horizon} steps" if e.horizon else "") for e in (a, b)
    ]
    if measure_of(a) != measure_of(b):
        raise ValueError(f"a and b must measure the same thing, got the {measured[0]} and the {measured[1]}")
    if a.statistic == QUANTILE and a.returns is not None and b.returns is not None:
        # A quantile's interval has no replicates, so each takes half of the error rate.
        level = 1 - (1 - (confidence_level or a.confidence_level)) / 2
        confidence_level = confidence_level or a.confidence_level
        a, b = (each.restated(level, "two-sided") for each in (a, b))
    scheme = SCHEME_OF_KIND[a.interval]
    like_paths = (a.n_transitions, a.local_steps) == (b.n_transitions, b.local_steps)
    if scheme != SCHEME_OF_KIND[b.interval] or (scheme.is_path and not like_paths):
        raise ValueError(
            "a and b must have like kinds of interval, and paths must have equal lengths; "
            f"got {a.interval!r} on {a.n_transitions:,} transitions and {b.interval!r} on {b.n_transitions:,}"
        )
    with np.errstate(all="ignore"):
        fit = _difference(a, b, a.fit, b.fit)
        # An estimator that does little for either value may do much for their difference.
        for estimator in dict.fromkeys(each.fit.runner_up.estimator for each in (a, b) if each.fit.runner_up):
            other = _difference(a, b, _fit_by(estimator, a.fit), _fit_by(estimator, b.fit))
            # A near tie goes to the counts, as the scores are narrowest when they lack their heaviest episodes.
            wins = not clearly_narrower(fit, other) if other.estimator == COUNTS else clearly_narrower(other, fit)
            fit = other if wins else fit
        if (paired := _by_episode(a, b)) and not (_knows_more(a, b) and clearly_narrower(fit, paired)):
            fit = paired
        if _are_copies(a, b):
            fit = Fit(0.0, np.zeros(len(fit.deviations)), math.inf, (Remark(_COPIES),), estimator=fit.estimator)
    difference = replace(
        a,
        target=f"{a.target} - {b.target}",
        n_transitions=min(a.n_transitions, b.n_transitions),
        timestep=max(a.timestep, b.timestep),
        caveat=_caveat_of_both(a, b),
        missing_pairs=(),
        is_difference=True,
        returns=None,
        footprint=None,
    )
    unsaid = fit.assumption not in (a.fit.assumption, b.fit.assumption)
    return difference.remarking(fit.assumption if unsaid else None).restated(confidence_level, alternative, fit=fit)


def measure_of(estimate: Estimate) -> tuple[object, ...]:
    """Equal for estimates that measure the same thing."""
    return estimate.gamma, estimate.horizon, estimate.estimand, estimate.metric, estimate.statistic, estimate.share


def _caveat_of_both(a: Estimate, b: Estimate) -> str | None:
    """What holds of both comes first, and once."""
    first, second = (re.split(r"(?<=\.) ", each.caveat or "") for each in (a, b))
    shared = [sentence for sentence in first if sentence in second]
    own = ((each, " ".join(s for s in sentences if s not in shared)) for each, sentences in ((a, first), (b, second)))
    return " ".join([*shared, *(f"{each.target}: {text}" for each, text in own if text)]).strip() or None


def _knows_more(a: Estimate, b: Estimate) -> bool:
    """Than the episodes that both have played."""
    n_played = [len(each.returns or ()) for each in (a, b)]
    return max(n_played) > 2 * min(n_played) or any(each.fit.runner_up or each.fit.assumption for each in (a, b))


def _by_episode(a: Estimate, b: Estimate) -> Fit | None:
    if a.returns is None or b.returns is None or a.returns.seed is None or a.returns.seed != b.returns.seed:
        return None
    plain = (a.statistic, a.estimand, a.gain) == (MEAN, "value", "matrix") and len(a.replicates)
    return a.returns.less(b.returns, a.weights) if plain else None


def _fit_by(estimator: str, fit: Fit) -> Fit:
    return fit.runner_up if fit.runner_up and fit.runner_up.estimator == estimator else fit


def _are_copies(a: Estimate, b: Estimate) -> bool:
    return bool(a.footprint and b.footprint and a.footprint.is_copy_of(b.footprint) and a.value == b.value)


def _uncancelled(fit: Fit, other: Fit, ours: Footprint | None, theirs: Footprint | None) -> Fit:
    if ours is None or theirs is None:
        return fit
    return fit.only(
        ours.unshared(theirs, fit.diagnostics.get("unseen_mass", 0), fit.estimator == other.estimator == COUNTS)
    )


def _difference(of_a: Estimate, of_b: Estimate, a: Fit, b: Fit) -> Fit:
    names, scheme = (f"{of_a.target}: ", f"{of_b.target}: "), SCHEME_OF_KIND[of_a.interval]
    a, b = _uncancelled(a, b, of_a.footprint, of_b.footprint), _uncancelled(b, a, of_b.footprint, of_a.footprint)
    n_replicates = min(len(a.deviations), len(b.deviations))
    first, second = a.deviations[:n_replicates], b.deviations[:n_replicates]
    (data, weights), (other_data, other_weights) = a.origin, b.origin
    if data == other_data and weights != other_weights and scheme.has_ensemble and first.any():
        # The errors are related, but these replicates cannot show how, so assume the worst.
        second = -first * second.std() / first.std()
    return replace(
        replace(a, deviations=first, runner_up=None).less(replace(b, deviations=second, runner_up=None), names),
        diagnostics={"correlation": float(np.corrcoef(first, second)[0, 1])},
        estimator=" and ".join(dict.fromkeys((a.estimator, b.estimator))),
        assumption=a.assumption or b.assumption,
    )


@dataclass(frozen=True, repr=False)
class Ranking:
    """With chance ``confidence_level``, all the differences hold at once, and so does every claim made from them.

    :param order: The names, best guess first
    :param differences: For each pair ``(a, b)`` in that order, an estimate of ``a`` less ``b``
    """

    order: list[str]
    differences: dict[tuple[str, str], Estimate]
    confidence_level: float

    def __iter__(self) -> Iterator[Estimate]:
        return iter(self.differences.values())

    def beats(self, name: str) -> list[str]:
        """The policies that this one is shown to be better than."""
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
            lines.append(
                f"  {place}. {name}" + (f", better than {', '.join(won)}" if (won := self.beats(name)) else "")
            )
        return "\n".join([*lines, f"May be the best: {', '.join(self.contenders)}"])


def rank(estimates: Mapping[str, Estimate] | Iterable[Estimate], confidence_level: float | None = None) -> Ranking:
    """Compare every pair, sharing the error rate among them (Bonferroni).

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
    each = 1 - (1 - level) / max(math.comb(len(order), 2), 1)
    differences = {(a, b): compare(named[a], named[b], confidence_level=each) for a, b in combinations(order, 2)}
    return Ranking(order, differences, level)


class Estimates(dict[str, Estimate]):
    """Estimates by name. Printing it shows each, then their ranking."""

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.values(), *([rank(self)] if len(self) > 1 else [])]))

    def _repr_html_(self) -> str:
        return table_of(self.values())
