"""Write estimates to TensorBoard, with a shaded band for each target."""

import math
import os
import warnings
from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch.utils.tensorboard import SummaryWriter

from sb3_obi.core.display import sentences
from sb3_obi.core.estimate import MATRIX, NO_GAIN, Estimate
from sb3_obi.core.metrics import RETURN, REWARD
from sb3_obi.policies.sb3.loading import AnyPath

EVAL = "eval"
EVAL_TAGS = ["eval/mean_reward", "eval/reward_lower", "eval/reward_upper"]
"""The tags of ``EvalCallback``'s band. The first is SB3's own."""
_charts: MutableMapping[SummaryWriter, dict[str, list[object]]] = WeakKeyDictionary()
"""Each writer's charts. TensorBoard keeps only a run's last layout, so every layout must hold all of them."""


def section_of(metric: str) -> str:
    """Return the first part of the tags for this metric."""
    return "value" if metric == REWARD else metric


def tag_of(estimate: Estimate) -> str:
    """Return the name of the curve that an estimate belongs to, such as "value/current"."""
    return f"{section_of(estimate.metric)}/{estimate.target}"


def band_tags(metric: str, label: str) -> list[str]:
    """Return the tags of a curve's mean, lower end and upper end."""
    return [f"{section_of(metric)}/{label}/{name}" for name in ("mean", "lower", "upper")]


def notes_tag(metric: str, label: str) -> str:
    """Return the tag of a curve's notes and caveats."""
    return f"{section_of(metric)}_notes/{label}"


def scalars(label: str, estimate: Estimate, with_diagnostics: bool) -> dict[str, float]:
    """Return an estimate's numbers by tag. Without an interval the band's are NaN, which leaves a gap in the curve."""
    band = (estimate.value, estimate.lower, estimate.upper) if estimate.bounded else (math.nan,) * 3
    numbers = dict(zip(band_tags(estimate.metric, label), band, strict=True))
    # The return's diagnostics would only repeat the value's.
    if with_diagnostics and estimate.metric != RETURN:
        for name, number in {"width": estimate.width, **estimate.diagnostics}.items():
            # These two measure how far scalar steps are from the solution, and are otherwise always 0.
            if name not in ("mspbe", "neu") or estimate.gain not in (MATRIX, NO_GAIN):
                numbers[f"{section_of(estimate.metric)}_diagnostics/{label}/{name}"] = number
    return numbers


@dataclass
class TensorBoardReport:
    """Writes estimates with a TensorBoard writer.

    :param with_diagnostics: Whether to write more than the bands and the reason why one is missing
    :param remarks: The text that was last written under each curve's notes
    """

    writer: SummaryWriter
    with_diagnostics: bool
    remarks: dict[str, str] = field(default_factory=dict)

    def write(self, label: str, estimate: Estimate) -> None:
        """Add an estimate to the curve with this label."""
        numbers = scalars(label, estimate, self.with_diagnostics)
        # TensorBoard draws no band for a tag with an opening parenthesis, so such a band gets a copy without one.
        drawn = {tag.replace("(", "（"): numbers[tag] for tag in band_tags(estimate.metric, label)}
        text_tag = notes_tag(estimate.metric, label)
        if text_tag not in self.remarks:
            self.add_chart(label, estimate, list(drawn))
        for tag, number in (numbers | drawn).items():
            self.writer.add_scalar(tag, number, estimate.timestep)
        # NumPy cannot cut a range into bins if it is all rounding error, or if it overflows.
        has_bins = len(estimate.replicates) and 1e-9 * abs(estimate.value) < estimate.std_error < 1e150
        if len(numbers) > len(drawn) and estimate.bounded and has_bins:
            tag = f"{section_of(estimate.metric)}_replicates/{label}"
            self.writer.add_histogram(tag, estimate.replicates, estimate.timestep, "auto")
        remarks = sentences(estimate.note if self.with_diagnostics or not estimate.bounded else None, estimate.caveat)
        if remarks != self.remarks.get(text_tag, ""):
            self.writer.add_text(text_tag, remarks or "Nothing to note.", estimate.timestep)
        self.remarks[text_tag] = remarks

    def add_chart(self, label: str, estimate: Estimate, tags: list[str]) -> None:
        """Add a band to the Custom Scalars tab, from the tags of its mean, lower end and upper end."""
        discount = f", gamma={estimate.gamma:g}" * (estimate.metric != RETURN)
        charts = _charts.setdefault(self.writer, {})
        charts[f"{label}: {estimate.quantity}{discount}, {100 * estimate.confidence_level:g}% band"] = ["Margin", tags]
        self.writer.add_custom_scalars(
            {"Policy value (no band means an unbounded interval; the Text tab says why)": charts}
        )


class TensorBoardFolder:
    """Writes estimates to a TensorBoard run of their own. If the disk fills, it warns and stops writing."""

    def __init__(self, path: AnyPath) -> None:
        self.report = TensorBoardReport(SummaryWriter(os.fspath(path)), with_diagnostics=True)
        self.failed = False

    def write(self, estimates: dict[str, Estimate]) -> None:
        if self.failed:
            return
        try:
            for label, estimate in estimates.items():
                self.report.write(label, estimate)
            self.report.writer.flush()
        except OSError as error:
            self.failed = True
            warnings.warn(f"tensorboard_log could not be written ({error}); the result is whole.", stacklevel=2)

    def close(self) -> None:
        # Every write was flushed, so any failure has been reported.
        with suppress(OSError):
            self.report.writer.close()
