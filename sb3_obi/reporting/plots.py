"""Plot estimates with matplotlib."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_obi.common import extras
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import RETURN
from sb3_obi.reporting.tables import SomeRuns, runs_of
from sb3_obi.reporting.tensorboard import tag_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D


def _axes(ax: "Axes | None", estimates: list[Estimate], height: float) -> "Axes":
    """Return the axes to draw these estimates on, in a new figure if none are given."""
    if not estimates:
        raise ValueError("there are no estimates to plot")
    if ax is None:
        ax = extras.require("matplotlib.pyplot", "plot").subplots(figsize=(7, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _limits(estimates: list[Estimate], *also: float) -> tuple[float, float]:
    """Return the ends of an axis that holds every finite number, so that what is unbounded can run to its edges."""
    ends = (x for e in estimates if e.bounded for x in (e.lower, e.value, e.upper) if np.isfinite(x))
    numbers = [*also, *ends] or [0]
    margin = 0.08 * (np.ptp(numbers) or max(abs(numbers[0]), 1))
    return min(numbers) - margin, max(numbers) + margin


def _label(estimates: list[Estimate]) -> str:
    """Name each quantity among the estimates once, with its discount where that is known and matters."""
    labels = (
        e.quantity if e.metric == RETURN or np.isnan(e.gamma) else f"{e.quantity} (γ = {e.gamma:g})" for e in estimates
    )
    return ", ".join(dict.fromkeys(labels))


def draw_band(ax: "Axes", curve: list[Estimate], color: Any, limits: tuple[float, float]) -> "Line2D":
    """Draw the estimates' values against their timesteps, with their intervals as a band, and return the line."""
    steps, value, lower, upper = np.array([(e.timestep, e.value, e.lower, e.upper) for e in curve]).T
    bounded = np.array([estimate.bounded for estimate in curve])
    lower, upper = np.clip([lower, upper], *limits)
    (line,) = ax.plot(steps, np.where(bounded, value, np.nan), marker=".", color=color)
    ax.fill_between(steps, lower, upper, where=bounded, color=line.get_color(), alpha=0.2, linewidth=0)
    # The band has no area at a report between two gaps.
    ax.vlines(steps[bounded], lower[bounded], upper[bounded], color=line.get_color(), alpha=0.2)
    return line


def plot_history(history: SomeRuns, ax: "Axes | None" = None, *, series: str | None = None) -> "Axes":
    """Plot each target's value over training, with its band. A report with no interval leaves a gap.

    :param history: A history, a run's folder, or a list or dict of those. Runs under one key share their colours
    :param series: Plot only the curve with this tag, such as "return/recent"
    """
    runs = [(place, [e for e in run if series in (None, tag_of(e))]) for place, run in runs_of(history)]
    estimates = [estimate for _, run in runs for estimate in run]
    ax = _axes(ax, estimates, 4)
    limits = _limits(estimates)
    is_mixed = len({estimate.quantity for estimate in estimates}) > 1
    lines: dict[str, Line2D] = {}
    for place, run in runs:
        curves: dict[str, list[Estimate]] = {}
        for estimate in run:
            words = *map(str, place[:1]), estimate.target, *[estimate.quantity] * is_mixed
            curves.setdefault(", ".join(words), []).append(estimate)
        for name, curve in curves.items():
            lines[name] = draw_band(ax, curve, lines[name].get_color() if name in lines else None, limits)
    ax.set(xlabel="Timestep", ylim=limits)
    ax.set_ylabel(_label(estimates), parse_math=False)
    legend = ax.legend(lines.values(), lines, title=f"{100 * estimates[0].confidence_level:g}% bands")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax


def plot_comparison(
    estimates: Estimate | Iterable[Estimate] | Mapping[Any, Estimate], ax: "Axes | None" = None
) -> "Axes":
    """Draw a forest plot of values, or of differences such as a ranking's. An arrow marks an unbounded end."""
    rows = [estimate for run in runs_of(estimates) for estimate in run.estimates]
    ax = _axes(ax, rows, 1 + 0.4 * len(rows))
    are_differences = all(row.is_difference for row in rows)
    low, high = _limits(rows, 0) if are_differences else _limits(rows)
    for place, row in enumerate(rows):
        color = "gray" if are_differences and 0 in row else "C0"
        ax.plot(np.clip([row.lower, row.upper], low, high), [place, place], color=color)
        ax.plot(row.value if row.bounded else np.nan, place, "o", color=color)
        for end, edge, arrow in ((row.lower, low, "<"), (row.upper, high, ">")):
            if np.isinf(end):
                ax.plot(edge, place, arrow, color=color, clip_on=False)
    if are_differences:
        ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(range(len(rows)), [row.target for row in rows], parse_math=False)
    ax.set_xlabel(f"{_label(rows)}, with {100 * rows[0].confidence_level:.4g}% intervals", parse_math=False)
    ax.set(xlim=(low, high), ylim=(len(rows) - 0.5, -0.5))
    return ax
