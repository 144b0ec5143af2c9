"""Write estimates to TensorBoard, with a shaded band for each target."""

import warnings
from collections.abc import MutableMapping
from contextlib import suppress
from weakref import WeakKeyDictionary

from torch.utils.tensorboard import SummaryWriter

from sb3_obi.core.estimate import Estimate

# TensorBoard keeps only the last layout of a run, so everyone who shares a writer must send all of them.
_charts: MutableMapping[SummaryWriter, dict[str, list[object]]] = WeakKeyDictionary()


def band_scalars(label: str, estimate: Estimate) -> dict[str, float]:
    bounds = {"mean": estimate.value, "lower": estimate.lower, "upper": estimate.upper}
    return {f"value/{label}/{name}": number for name, number in bounds.items()}


def _chart_scalars(label: str, estimate: Estimate) -> dict[str, float]:
    """TensorBoard draws no band for a tag with an opening parenthesis, so such a target gets a copy without."""
    return band_scalars(label.replace("(", "（"), estimate)


def diagnostic_scalars(label: str, estimate: Estimate) -> dict[str, float]:
    numbers = {"width": estimate.width, **estimate.diagnostics}
    return {f"value_diagnostics/{label}/{name}": number for name, number in numbers.items()}


class TensorBoardReport:
    def __init__(self, writer: SummaryWriter) -> None:
        self.writer = writer
        self.remarks: dict[str, str] = {}

    def write(self, label: str, estimate: Estimate) -> None:
        if label not in self.remarks:
            self._add_chart(label, estimate)
        scalars = band_scalars(label, estimate) | _chart_scalars(label, estimate) | diagnostic_scalars(label, estimate)
        for tag, number in scalars.items():
            self.writer.add_scalar(tag, number, estimate.timestep)
        # NumPy cannot cut a range that is all rounding into bins.
        if len(estimate.replicates) and 1e-9 * abs(estimate.value) < estimate.std_error < 1e150:
            self.writer.add_histogram(f"value_replicates/{label}", estimate.replicates, estimate.timestep, "auto")
        remarks = " ".join(filter(None, (estimate.note, estimate.caveat)))
        if remarks != self.remarks.get(label, ""):
            self.writer.add_text(f"value_notes/{label}", remarks or "Not widened.", estimate.timestep)
        self.remarks[label] = remarks
        self.writer.flush()

    def _add_chart(self, label: str, estimate: Estimate) -> None:
        title = f"{label}: {estimate.quantity}, gamma={estimate.gamma:g}, {100 * estimate.confidence_level:g}% band"
        charts = _charts.setdefault(self.writer, {})
        charts[title] = ["Margin", list(_chart_scalars(label, estimate))]
        self.writer.add_custom_scalars(
            {"Policy value (no band means an unbounded interval; the Text tab says why)": charts}
        )


class TensorBoardFolder:
    """A run of its own. If the disk fills, it stops writing, so that the evaluation is not lost with it."""

    def __init__(self, path: str) -> None:
        self.report = TensorBoardReport(SummaryWriter(path))
        self.failed = False

    def write(self, estimates: dict[str, Estimate]) -> None:
        if self.failed:
            return
        try:
            for label, estimate in estimates.items():
                self.report.write(label, estimate)
        except OSError as error:
            self.failed = True
            warnings.warn(f"tensorboard_log could not be written ({error}); the result is whole.", stacklevel=2)

    def close(self) -> None:
        # Every write was flushed, so any failure has been reported.
        with suppress(OSError):
            self.report.writer.close()
