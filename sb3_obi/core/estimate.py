"""The result of an evaluation."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sb3_obi.core.guards import Fit
from sb3_obi.core.settings import Settings
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.inference.spread import SCHEME_OF_KIND


@dataclass(frozen=True)
class MissingPair:
    """An action that the target takes in a state that it reaches, and that was never tried there.

    :param weight: The discounted number of times an episode that the target would take it
    :param tie: Whether the target's Q-table rates another action as highly
    """

    state: int
    action: int
    weight: float
    tie: bool


@dataclass(frozen=True, eq=False)
class Estimate:
    """A policy's value, and an interval that holds the truth with chance ``confidence_level``.

    :param value: The best guess, even where the interval is unbounded
    :param std_error: The spread of the replicates. The interval may be wider than this implies
    :param replicates: The bootstrap replicates of the value, (n_bootstrap,); empty if the interval needs none
    :param timestep: The model's ``num_timesteps`` in training; otherwise ``n_transitions``
    :param horizon: The time limit, if ``gamma`` is 1
    :param gain: "matrix", or the scalar step size
    :param note: Why the interval was widened or is unbounded
    :param caveat: What was measured or assumed, where that is not the usual
    :param missing_pairs: For a finite log: what the target needs and the log lacks, the weightiest first
    :param local_steps: For a federated estimate: those of each round that was averaged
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
        rule = IntervalRule(
            settings.interval, settings.confidence_level, settings.alternative, n_transitions, local_steps
        )
        return cls(
            **_from_fit(fit, rule),
            n_transitions=n_transitions,
            target=target,
            timestep=n_transitions,
            gamma=settings.gamma,
            horizon=settings.return_horizon,
            estimand=settings.estimand,
            method=settings.method,
            gain="matrix" if settings.step_size is None else repr(settings.step_size),
            caveat=" ".join(filter(None, (fit.assumption, caveat))) or None,
            local_steps=local_steps,
        )

    def restated(
        self,
        confidence_level: float | None = None,
        alternative: str | None = None,
        interval: str | None = None,
        *,
        fit: Fit | None = None,
    ) -> "Estimate":
        """The same result at another level, as a one-sided bound, or as another kind of interval."""
        level = self.confidence_level if confidence_level is None else confidence_level
        kind, sides = interval or self.interval, alternative or self.alternative
        rule = IntervalRule(kind, level, sides, self.n_transitions, self.local_steps)
        if rule.scheme != SCHEME_OF_KIND[self.interval] or (self.local_steps and kind != self.interval):
            raise ValueError(
                f"interval={interval!r} needs other sums than {self.interval!r} kept; evaluate again with it"
            )
        return replace(self, **_from_fit(fit or self.fit, rule))

    def unguarded(self) -> "Estimate":
        """The interval as published, without the guards that keep the promise. For studying the methods."""
        return self.restated(fit=replace(self.fit, guards=()))

    def remarking(self, caveat: str | None) -> "Estimate":
        return replace(self, caveat=" ".join(filter(None, (self.caveat, caveat))) or None)

    @property
    def estimator(self) -> str:
        """What made it: "scores", "counts" or "fixed point". See ``docs/method.md``."""
        return self.fit.estimator

    @property
    def quantity(self) -> str:
        quantity = "value" if self.estimand == "value" else "TD fixed point"
        return f"difference in {quantity}" if self.is_difference else quantity

    @property
    def width(self) -> float:
        return self.upper - self.lower

    @property
    def bounded(self) -> bool:
        """Whether it has every end that was asked for."""
        return math.isfinite(self.lower) or math.isfinite(self.upper)

    def __contains__(self, value: float) -> bool:
        return self.lower <= value <= self.upper

    def __str__(self) -> str:
        scale = min(self.width, 4 * min(self.value - self.lower, self.upper - self.value) or math.inf)
        scale = scale if 0 < scale < math.inf else abs(self.value) / 10
        digits = min(max(2 - math.floor(math.log10(scale)), 0), 12) if 0 < scale < math.inf else 2
        bounds = f"[{self.lower:.{digits}f}, {self.upper:.{digits}f}]" if self.bounded else "unbounded"
        summary = (
            f"{self.target}: {self.quantity} {self.value:.{digits}f}, {100 * self.confidence_level:g}% interval "
            f"{bounds} (gamma={self.gamma:g}, {self.n_transitions:,} transitions)"
        )
        return "\n  ".join(filter(None, (summary, self.note, self.caveat)))


def _from_fit(fit: Fit, rule: IntervalRule) -> dict[str, Any]:
    interval, note = fit.interval(rule)
    return {
        "value": fit.value,
        "lower": float(rule.opened(interval).lower),
        "upper": float(rule.opened(interval).upper),
        "std_error": rule.std_error(fit.deviations, fit.n_effective),
        "confidence_level": rule.confidence_level,
        "replicates": rule.replicates(fit.value, fit.deviations),
        "interval": rule.kind,
        "diagnostics": {name: float(number) for name, number in fit.diagnostics.items()},
        "note": note,
        "alternative": rule.alternative,
        "fit": fit,
    }
