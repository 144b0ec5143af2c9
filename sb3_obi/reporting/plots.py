"""Pictures of estimates. They need matplotlib."""

from typing import TYPE_CHECKING

import numpy as np

from sb3_obi.common import extras
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import RETURN
from sb3_obi.reporting.tables import Run, SomeEstimates, SomeRuns, listed, runs_of
from sb3_obi.reporting.tensorboard import tag_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D


def _axes(ax: "Axes | None", height: float) -> "Axes":
    if ax is None:
        ax = extras.require("matplotlib.pyplot", "plot").subplots(figsize=(7, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _nonempty(estimates: SomeEstimates) -> list[Estimate]:
    if not (found := listed(estimates)):
        raise ValueError("there are no estimates to plot")
    return found


def _limits(estimates: list[Estimate], *also: float) -> tuple[float, float]:
    """An axis that holds every finite number, so that what is unbounded can run to its edges."""
    numbers = np.array([*also, *(x for e in estimates if e.bounded for x in (e.lower, e.value, e.upper))])
    numbers = numbers[np.isfinite(numbers)] if np.isfinite(numbers).any() else np.zeros(1)
    margin = 0.08 * (np.ptp(numbers) or max(abs(numbers[0]), 1))
    return numbers.min() - margin, numbers.max() + margin


def _label(estimates: list[Estimate]) -> str:
    discounts = (f" (γ = {e.gamma:g})" if e.metric != RETURN and not np.isnan(e.gamma) else "" for e in estimates)
    return ", ".join(dict.fromkeys(e.quantity + discount for e, discount in zip(estimates, discounts, strict=True)))


def plot_history(history: SomeRuns, ax: "Axes | None" = None, *, series: str | None = None) -> "Axes":
    """Each target's value over training, with its band. A report with no interval leaves a gap.

    :param history: Or a run's folder, or a list or dict of runs. Those under one key share their colours
    :param series: Only the curve with this tag, such as "return/recent"
    """
    runs = [Run(run.place, [e for e in run.estimates if series in (None, tag_of(e))]) for run in runs_of(history)]
    estimates, ax = _nonempty([estimate for run in runs for estimate in run.estimates]), _axes(ax, 4)
    limits, mixed = _limits(estimates), len({estimate.quantity for estimate in estimates}) > 1
    handles: dict[str, Line2D] = {}
    for run in runs:
        curves: dict[str, list[Estimate]] = {}
        for estimate in run.estimates:
            words = *map(str, run.place[:1]), estimate.target, *[estimate.quantity] * mixed
            curves.setdefault(", ".join(words), []).append(estimate)
        for name, curve in curves.items():
            steps, value, lower, upper = np.array([(e.timestep, e.value, e.lower, e.upper) for e in curve]).T
            bounded = np.array([estimate.bounded for estimate in curve])
            shared = handles[name].get_color() if name in handles else None
            (handles[name],) = ax.plot(steps, np.where(bounded, value, np.nan), marker=".", color=shared)
            color, band = handles[name].get_color(), np.clip([lower, upper], *limits)
            ax.fill_between(steps, band[0], band[1], where=bounded, color=color, alpha=0.2, linewidth=0)
            ax.vlines(steps[bounded], *band[:, bounded], color=color, alpha=0.2)

    ax.set(xlabel="Timestep", ylim=limits)
    ax.set_ylabel(_label(estimates), parse_math=False)
    legend = ax.legend(handles.values(), handles, title=f"{100 * estimates[0].confidence_level:g}% bands")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax


def plot_comparison(estimates: SomeEstimates, ax: "Axes | None" = None) -> "Axes":
    """A forest plot of values, or of differences such as a ranking's. An arrow marks an unbounded end."""
    rows = _nonempty(estimates)
    ax = _axes(ax, 1 + 0.4 * len(rows))
    differences = all(row.is_difference for row in rows)
    low, high = _limits(rows, 0) if differences else _limits(rows)
    for place, row in enumerate(rows):
        color = "C0" if not differences or 0 not in row else "gray"
        ax.plot(np.clip([row.lower, row.upper], low, high), [place, place], color=color)
        ax.plot(row.value if row.bounded else np.nan, place, "o", color=color)
        for end, edge, arrow in ((row.lower, low, "<"), (row.upper, high, ">")):
            if np.isinf(end):
                ax.plot(edge, place, arrow, color=color, clip_on=False)
    if differences:
        ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(range(len(rows)), [row.target for row in rows], parse_math=False)
    label = f"{_label(rows)}, with {100 * rows[0].confidence_level:.4g}% intervals"
    ax.set_xlabel(label, parse_math=False)
    ax.set(xlim=(low, high), ylim=(len(rows) - 0.5, -0.5))
    return ax
