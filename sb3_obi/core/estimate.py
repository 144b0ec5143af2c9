"""The result of an evaluation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sb3_obi.common.arrays import check_real
from sb3_obi.core.display import digits_for, html_table, sentences
from sb3_obi.core.guards import Fit
from sb3_obi.core.metrics import REWARD, name_of
from sb3_obi.core.policy_on_data import PolicyOnData
from sb3_obi.core.returns import EPISODES, Returns
from sb3_obi.core.settings import Settings
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.inference.spread import SCHEME_OF_KIND
from sb3_obi.lsa.weights import Weights

MEAN, QUANTILE, CVAR = "mean", "quantile", "CVaR"
PLAYED = "episodes_played"
"""The name of a diagnostic that an estimate has only if the callback played episodes for it."""
MATRIX, NO_GAIN = "matrix", "none"
_METHODS_WITHOUT_TD = {EPISODES: "monte_carlo", "model": "model"}
"""The ``method`` of each estimator that solves no TD equations."""
_MOST_ROWS = 20
"""A notebook shows so many of a history's latest estimates, which fit on a screen."""
_NO_EPISODES = (
    "a quantile or CVaR needs whole, independent episodes that the policy itself has played: evaluate it in the env "
    "with gamma=1 and no n_jobs, or 'behavior' on one log"
)


@dataclass(frozen=True)
class MissingPair:
    """An action that the target takes in a state that it reaches, and that was never tried there.

    :param weight: The discounted number of times in an episode that the target would take it
    :param tie: Whether the target's Q-table rates another action as highly
    """

    state: int
    action: int
    weight: float
    tie: bool


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A policy's value, and an interval that holds the truth with chance ``confidence_level``.

    :param value: The best guess. Where the interval is unbounded it may be far off, so it is then not printed or drawn
    :param std_error: The spread of the replicates. The interval may be wider than this implies
    :param replicates: The bootstrap replicates of the value, (n_bootstrap,); empty if the interval needs none
    :param timestep: The model's ``num_timesteps`` in training; otherwise ``n_transitions``
    :param horizon: The time limit, if ``gamma`` is 1
    :param method: The update that ran. It is the keyword ``method`` only under scalar steps. It is "td" where TD's
        equations were solved exactly, "monte_carlo" for whole episodes' returns, and "model" for a model's answer
    :param gain: "matrix" for that exact solution, the step size under scalar steps, and otherwise "none"
    :param note: Why the interval was widened or is unbounded
    :param caveat: What was measured or assumed, where that is not the usual
    :param missing_pairs: For a finite log, the actions that the target needs and the log lacks, the weightiest first
    :param local_steps: For a federated estimate, the local steps of each round that was averaged
    :param metric: The name of what is summed over an episode
    :param statistic: "mean", or what else is taken over the episodes or runs
    :param share: The share of episodes that defines a quantile or CVaR
    :param returns: The returns of the whole episodes that the policy itself played, where they are a fair sample
    :param policy_on_data: What ``compare`` needs for worst cases to cancel. Reports in training have none
    """

    value: float
    lower: float
    upper: float
    std_error: float
    confidence_level: float
    n_transitions: int
    replicates: torch.Tensor
    target: str
    timestep: int
    gamma: float
    horizon: int | None
    estimand: str
    method: str
    gain: str
    interval: str
    diagnostics: dict[str, float]
    note: str | None
    caveat: str | None
    alternative: str
    fit: Fit = field(repr=False)
    missing_pairs: tuple[MissingPair, ...] = ()
    local_steps: tuple[int, ...] = ()
    is_difference: bool = False
    metric: str = REWARD
    statistic: str = MEAN
    share: float | None = None
    returns: Returns | None = field(default=None, repr=False)
    policy_on_data: PolicyOnData | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        fit: Fit,
        target: str,
        settings: Settings,
        n_transitions: int,
        caveat: str | None,
        local_steps: tuple[int, ...] = (),
    ) -> "Estimate":
        """Return the estimate that a fit gives under these settings."""
        rule = IntervalRule(
            settings.interval, settings.confidence_level, settings.alternative, n_transitions, local_steps
        )
        update: dict[str, Any] = {"method": "td", "gain": MATRIX}
        if settings.step_size is not None:
            update = {"method": settings.method, "gain": repr(settings.step_size)}
        return cls(
            **update | _from_fit(fit, rule),
            n_transitions=n_transitions,
            target=target,
            timestep=n_transitions,
            gamma=settings.gamma,
            horizon=None if settings.is_open_ended else settings.return_horizon,
            estimand=settings.estimand,
            caveat=sentences(fit.assumption, caveat) or None,
            local_steps=local_steps,
            metric=name_of(settings.metric),
        )

    @classmethod
    def of_returns(cls, returns: Returns, target: str, settings: Settings, n_transitions: int) -> "Estimate":
        """Return the estimate of the mean of some returns. It has replicates, whatever interval the settings name."""
        if not settings.scheme.has_ensemble:
            settings = replace(settings, interval="auto", n_bootstrap=Settings.n_bootstrap)
        weights = Weights.from_seed(settings.seed if returns.seed is None else returns.seed, settings.n_bootstrap)
        return replace(cls.of(returns.mean(weights), target, settings, n_transitions, None), returns=returns)

    def restated(
        self,
        confidence_level: float | None = None,
        alternative: str | None = None,
        interval: str | None = None,
        *,
        fit: Fit | None = None,
    ) -> "Estimate":
        """Return the same result at another level, as a one-sided bound, or as another kind of interval.

        :param fit: A fit to take the place of this estimate's
        """
        level = self.confidence_level if confidence_level is None else confidence_level
        kind = interval or self.interval
        rule = IntervalRule(kind, level, alternative or self.alternative, self.n_transitions, self.local_steps)
        if rule.scheme != SCHEME_OF_KIND[self.interval] or (self.local_steps and kind != self.interval):
            raise ValueError(
                f"interval={interval!r} needs other sums than {self.interval!r} kept; evaluate again with it"
            )
        if fit is None and self.share is not None and self.returns is not None:
            return self._of_tail(self.statistic, self.share, rule)
        return replace(self, **_from_fit(fit or self.fit, rule))

    def quantile(self, share: float) -> "Estimate":
        """Estimate the return that this share of episodes stay at or below. A share of 0.5 gives the median.

        >>> evaluate(q_table, LAKE, n_episodes=100, metric="length").quantile(0.5).quantity
        '50% quantile of length'
        """
        return self._of_tail(QUANTILE, share)

    def cvar(self, share: float) -> "Estimate":
        """Estimate the mean return of the ``share`` of episodes that have the lowest returns."""
        return self._of_tail(CVAR, share)

    def _of_tail(self, statistic: str, share: float, rule: IntervalRule | None = None) -> "Estimate":
        check_real("share", share, lambda x: 0 < x < 1, "between 0 and 1")
        if self.returns is None:
            raise ValueError(_NO_EPISODES)
        rule = rule or IntervalRule("se", self.confidence_level, self.alternative)
        of_tail = self.returns.quantile if statistic == QUANTILE else self.returns.cvar
        fit = of_tail(share, rule.tail, self.weights)
        return replace(self, **_from_fit(fit, rule), statistic=statistic, share=share)

    @property
    def weights(self) -> Weights:
        """The bootstrap weights to use on ``returns``, so that their replicates pair with this estimate's."""
        return Weights(self.fit.origin[1], len(self.replicates) or Settings.n_bootstrap)

    @property
    def can_use_returns(self) -> bool:
        """Whether the mean of whole episodes may replace this estimate, as the user asked for no particular update."""
        return len(self.replicates) > 0 and self.gain in (MATRIX, NO_GAIN)

    def unguarded(self) -> "Estimate":
        """Return the interval as published, without the guards that keep the promise. For studying the methods."""
        return self.restated(fit=replace(self.fit, guards=()))

    def remarking(self, caveat: str | None) -> "Estimate":
        """Return a copy with this added to its caveat."""
        return replace(self, caveat=sentences(self.caveat, caveat) or None)

    @property
    def estimator(self) -> str:
        """The estimator that gave the number: "scores", "counts", "model", "episodes" or "fixed point"."""
        return self.fit.estimator

    @property
    def quantity(self) -> str:
        """What is estimated, in words, such as "value" or "difference in 50% quantile of length"."""
        quantity = "TD fixed point" if self.estimand != "value" else "value" if self.metric == REWARD else self.metric
        if self.statistic != MEAN:
            share = "" if self.share is None else f"{100 * self.share:g}% "
            quantity = f"{share}{self.statistic} of {'return' if self.share and quantity == 'value' else quantity}"
        return f"difference in {quantity}" if self.is_difference else quantity

    @property
    def width(self) -> float:
        return self.upper - self.lower

    @property
    def bounded(self) -> bool:
        """Whether the interval has every end that was asked for."""
        return math.isfinite(self.lower) or math.isfinite(self.upper)

    def __contains__(self, value: float) -> bool:
        return self.lower <= value <= self.upper

    def as_text(self) -> tuple[str, str]:
        """Return the value and the interval as text, with as many decimals as the interval warrants."""
        if not self.bounded:
            return "unknown", "unbounded"
        digits = digits_for(self.value, self.lower, self.upper)
        return f"{self.value:.{digits}f}", f"[{self.lower:.{digits}f}, {self.upper:.{digits}f}]"

    def _numbers(self) -> tuple[str, str]:
        value, interval = self.as_text()
        return value, f"{100 * self.confidence_level:g}% interval {interval}"

    def __str__(self) -> str:
        summary = (
            f"{self.target}: {self.quantity} {', '.join(self._numbers())} "
            f"(gamma={self.gamma:g}, {self.n_transitions:,} transitions)"
        )
        return "\n  ".join(filter(None, (summary, self.note, self.caveat)))

    def __repr__(self) -> str:
        return f"<Estimate {self.target!r} at {self.timestep:,}: {self.quantity} {', '.join(self._numbers())}>"

    def _repr_html_(self) -> str:
        return table_of([self])


def table_of(estimates: Iterable[Estimate], caption: str = "") -> str:
    """Return an HTML table with a row for each estimate."""
    header = "target", "timestep", "quantity", "gamma", "estimate", "interval", "notes"
    rows = (
        (e.target, f"{e.timestep:,}", e.quantity, f"{e.gamma:g}", *e._numbers(), sentences(e.note, e.caveat))
        for e in estimates
    )
    return html_table(header, rows, caption)


class History(list[Estimate]):
    """Estimates in the order of their reports."""

    def __getitem__(self, index: Any) -> Any:
        """Return an estimate, or a slice as a History, which ``aggregate`` takes for one run and not for several."""
        return History(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def _repr_html_(self) -> str:
        return table_of(self[-_MOST_ROWS:], f"The last {_MOST_ROWS} of {len(self):,}" if len(self) > _MOST_ROWS else "")


def _from_fit(fit: Fit, rule: IntervalRule) -> dict[str, Any]:
    """Return the fields of an Estimate that follow from its fit."""
    interval, note = fit.interval(rule)
    interval = rule.opened(interval)
    method = _METHODS_WITHOUT_TD.get(fit.estimator)
    return ({"method": method, "gain": NO_GAIN} if method else {}) | {
        "value": fit.value,
        "lower": float(interval.lower),
        "upper": float(interval.upper),
        "std_error": rule.std_error(fit.deviations, fit.n_effective),
        "confidence_level": rule.confidence_level,
        "replicates": rule.replicates(fit.value, fit.deviations),
        "interval": rule.kind,
        "diagnostics": {name: float(number) for name, number in fit.diagnostics.items()},
        "note": note,
        "alternative": rule.alternative,
        "fit": fit,
    }
