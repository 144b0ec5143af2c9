"""The result of an evaluation."""

import math
from dataclasses import dataclass, replace

import torch

from sb3_obi.evaluation.guards import Fit
from sb3_obi.evaluation.settings import Settings


@dataclass(frozen=True, eq=False)
class Estimate:
    """A policy's value, and an interval that holds the truth with chance ``confidence_level``.

    :param value: The best guess, even where the interval is unbounded
    :param std_error: The spread of the replicates. The interval may be wider than this implies
    :param replicates: The bootstrap replicates of the value, (n_bootstrap,)
    :param timestep: The model's ``num_timesteps`` in training; otherwise ``n_transitions``
    :param gain: "matrix", or the scalar step size
    :param note: Why the interval was widened or is unbounded
    :param caveat: What was measured or assumed, where that is not the usual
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
    estimand: str
    method: str
    gain: str
    interval: str
    diagnostics: dict[str, float]
    note: str | None
    caveat: str | None

    @classmethod
    def of(cls, fit: Fit, target: str, settings: Settings, n_transitions: int, caveat: str | None) -> "Estimate":
        interval, note = fit.interval(settings.rule)
        return cls(
            value=fit.value,
            lower=float(interval.lower),
            upper=float(interval.upper),
            std_error=float(fit.deviations.std(ddof=1)),
            confidence_level=settings.confidence_level,
            n_transitions=n_transitions,
            replicates=torch.from_numpy(fit.value + fit.deviations),
            target=target,
            timestep=n_transitions,
            gamma=settings.gamma,
            estimand=settings.estimand,
            method=settings.method,
            gain="matrix" if settings.step_size is None else repr(settings.step_size),
            interval=settings.interval,
            diagnostics={name: float(number) for name, number in fit.diagnostics.items()},
            note=note,
            caveat=caveat,
        )

    def remarking(self, caveat: str | None) -> "Estimate":
        return replace(self, caveat=" ".join(filter(None, (self.caveat, caveat))) or None)

    @property
    def quantity(self) -> str:
        return "value" if self.estimand == "value" else "TD fixed point"

    @property
    def width(self) -> float:
        return self.upper - self.lower

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.width)

    def __contains__(self, value: float) -> bool:
        return self.lower <= value <= self.upper

    def __str__(self) -> str:
        scale = self.width if self.bounded and self.width > 0 else abs(self.value) / 10
        digits = min(max(2 - math.floor(math.log10(scale)), 0), 12) if 0 < scale < math.inf else 2
        bounds = f"[{self.lower:.{digits}f}, {self.upper:.{digits}f}]" if self.bounded else "unbounded"
        summary = (
            f"{self.target}: {self.quantity} {self.value:.{digits}f}, {100 * self.confidence_level:g}% interval "
            f"{bounds} (gamma={self.gamma:g}, {self.n_transitions:,} transitions)"
        )
        return "\n  ".join(filter(None, (summary, self.note, self.caveat)))
