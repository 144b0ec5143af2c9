"""Write estimates to TensorBoard, with a shaded band for each target."""

import math
import warnings
from collections.abc import MutableMapping
from contextlib import suppress
from weakref import WeakKeyDictionary

from torch.utils.tensorboard import SummaryWriter

from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import RETURN, REWARD

EVAL = "eval"
EVAL_TAGS = ["eval/mean_reward", "eval/reward_lower", "eval/reward_upper"]
# TensorBoard keeps only the last layout of a run, so everyone who shares a writer must send all of them.
_charts: MutableMapping[SummaryWriter, dict[str, list[object]]] = WeakKeyDictionary()


def section_of(metric: str) -> str:
    return "value" if metric == REWARD else metric


def tag_of(estimate: Estimate) -> str:
    return f"{section_of(estimate.metric)}/{estimate.target}"


def band_tags(metric: str, label: str) -> list[str]:
    return [f"{section_of(metric)}/{label}/{name}" for name in ("mean", "lower", "upper")]


def notes_tag(metric: str, label: str) -> str:
    return f"{section_of(metric)}_notes/{label}"


def band_scalars(label: str, estimate: Estimate) -> dict[str, float]:
    return _band(band_tags(estimate.metric, label), estimate)


def _band(tags: list[str], estimate: Estimate) -> dict[str, float]:
    """Without an interval all three are NaN, which leaves a gap in the curve."""
    numbers = (estimate.value, estimate.lower, estimate.upper) if estimate.bounded else (math.nan,) * 3
    return dict(zip(tags, numbers, strict=True))


def diagnostic_scalars(label: str, estimate: Estimate) -> dict[str, float]:
    """Those of the return would only repeat the value's."""
    numbers = {} if estimate.metric == RETURN else {"width": estimate.width, **estimate.diagnostics}
    # The matrix gain solves TD's equations exactly, so these are always 0.
    solved = ("mspbe", "neu") if estimate.gain == "matrix" else ()
    section = f"{section_of(estimate.metric)}_diagnostics/{label}"
    return {f"{section}/{name}": number for name, number in numbers.items() if name not in solved}


class TensorBoardReport:
    """:param with_diagnostics: Otherwise it writes only the bands, and why one is missing"""

    def __init__(self, writer: SummaryWriter, with_diagnostics: bool) -> None:
        self.writer, self.with_diagnostics = writer, with_diagnostics
        self.remarks: dict[str, str] = {}

    def write(self, label: str, estimate: Estimate) -> None:
        section, tags = section_of(estimate.metric), band_tags(estimate.metric, label)
        # TensorBoard draws no band for a tag with an opening parenthesis, so such a band gets a copy without.
        drawn = [tag.replace("(", "（") for tag in tags]
        if tags[0] not in self.remarks:
            self.add_chart(label, estimate, drawn)
        diagnostics = diagnostic_scalars(label, estimate) if self.with_diagnostics else {}
        for tag, number in (_band(tags, estimate) | _band(drawn, estimate) | diagnostics).items():
            self.writer.add_scalar(tag, number, estimate.timestep)
        # NumPy cannot cut a range that is all rounding into bins.
        if (
            diagnostics
            and estimate.bounded
            and len(estimate.replicates)
            and 1e-9 * abs(estimate.value) < estimate.std_error < 1e150
        ):
            self.writer.add_histogram(f"{section}_replicates/{label}", estimate.replicates, estimate.timestep, "auto")
        note = estimate.note if self.with_diagnostics or not estimate.bounded else None
        remarks = " ".join(filter(None, (note, estimate.caveat)))
        if remarks != self.remarks.get(tags[0], ""):
            self.writer.add_text(notes_tag(estimate.metric, label), remarks or "Nothing to note.", estimate.timestep)
        self.remarks[tags[0]] = remarks

    def add_chart(self, label: str, estimate: Estimate, tags: list[str]) -> None:
        """:param tags: Of the mean, the lower end and the upper"""
        discount = f", gamma={estimate.gamma:g}" * (estimate.metric != RETURN)
        charts = _charts.setdefault(self.writer, {})
        charts[f"{label}: {estimate.quantity}{discount}, {100 * estimate.confidence_level:g}% band"] = ["Margin", tags]
        self.writer.add_custom_scalars(
            {"Policy value (no band means an unbounded interval; the Text tab says why)": charts}
        )


class TensorBoardFolder:
    """A run of its own. If the disk fills, it stops writing, so that the evaluation is not lost with it."""

    def __init__(self, path: str) -> None:
        self.report = TensorBoardReport(SummaryWriter(path), with_diagnostics=True)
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
