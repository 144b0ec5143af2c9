"""Send estimates to every output of an SB3 logger, without making it dump anyone else's values."""

import math
import zlib
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.logger import HumanOutputFormat, Logger, TensorBoardOutputFormat

from sb3_obi.core.estimate import Estimate
from sb3_obi.reporting.tensorboard import TensorBoardReport, scalars, section_of

_OUTPUTS = ("stdout", "log", "csv", "json", "tensorboard")
_LONGEST_PRINTED_LABEL = 26
"""SB3 cuts a longer key short when it prints it, and raises if two keys then match."""
_owners: MutableMapping[Logger, dict[tuple[str, str], object]] = WeakKeyDictionary()
"""For each logger, the callback that writes each metric and label."""


def boards_of(logger: Logger, with_diagnostics: bool = False) -> list[TensorBoardReport]:
    """Return a report for each of the logger's TensorBoard outputs."""
    return [
        TensorBoardReport(output.writer, with_diagnostics)
        for output in logger.output_formats
        if isinstance(output, TensorBoardOutputFormat)
    ]


@contextmanager
def pending_held(logger: Logger) -> Iterator[None]:
    """Hide the values that the logger has recorded so far from any dump inside the block, and then restore them."""
    tables: list[dict[str, Any]] = [logger.name_to_value, logger.name_to_count, logger.name_to_excluded]
    held = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, entries in zip(tables, held, strict=True):
            table.update(entries)


class LoggerReport:
    """Writes one callback's estimates to an SB3 logger.

    :param series: The metric and the target of each curve
    :param owner: An object that stands for the callback. If two share a logger and a target's name, the second's
        labels get a number
    """

    def __init__(self, logger: Logger, series: list[tuple[str, str]], owner: object, with_diagnostics: bool) -> None:
        self.logger = logger
        self.with_diagnostics = with_diagnostics
        self.boards = boards_of(logger, with_diagnostics)
        self.labels = {}
        owners = _owners.setdefault(logger, {})
        for metric, name in series:
            labels = (f"{name}_{number}" if number > 1 else name for number in count(1))
            self.labels[metric, name] = next(
                each for each in labels if owners.setdefault((metric, each), owner) is owner
            )
        self.values: dict[str, float | str] = {}
        self.excluded: dict[str, tuple[str, ...]] = {}
        self.timestep = 0
        self.reached_files = False

    def write(self, estimates: list[Estimate]) -> None:
        """Record a report. TensorBoard gets it now, and the other outputs with SB3's next dump."""
        self.reached_files |= self._was_dumped()
        self.values, self.excluded = {}, {}
        self.timestep = estimates[0].timestep
        labelled = [(self.labels[estimate.metric, estimate.target], estimate) for estimate in estimates]
        for label, estimate in labelled:
            short = label if len(label) <= _LONGEST_PRINTED_LABEL else f"{label[:17]}~{zlib.crc32(label.encode()):08x}"
            printed = f"{section_of(estimate.metric)}/{short}"
            self._record(printed, " ".join(estimate.as_text()), estimate.bounded, "stdout", "log")
            for key, number in scalars(label, estimate, self.with_diagnostics).items():
                self._record(key, number, math.isfinite(number), "json")
                # SB3 writes the CSV header unquoted.
                quoted = '"' + key.replace('"', '""') + '"' if set(key) & set(',"') else key
                self._record(quoted, number, not math.isnan(number), "csv")
        for board in self.boards:
            for each in labelled:
                board.write(*each)
            board.writer.flush()

    def _record(self, key: str, value: float | str, is_shown: bool, *outputs: str) -> None:
        """Record a value, and if it ``is_shown``, add these to the outputs that get it."""
        self.values[key] = value
        self.excluded[key] = tuple(
            name for name in self.excluded.get(key, _OUTPUTS) if not (is_shown and name in outputs)
        )
        self.logger.record(key, value, self.excluded[key])

    def _was_dumped(self) -> bool:
        return not self.values.keys() <= self.logger.name_to_value.keys()

    def finish(self) -> None:
        """Print the last report, as no dump follows the end of training. Files get it only if they have no other."""
        if self._was_dumped():
            return
        for key in self.values:
            del self.logger.name_to_value[key], self.logger.name_to_excluded[key]
        if set(self.excluded.values()) <= {_OUTPUTS}:
            return
        for output in self.logger.output_formats:
            is_printed = isinstance(output, HumanOutputFormat)
            if is_printed or not (self.reached_files or isinstance(output, TensorBoardOutputFormat)):
                output.write(self.values, self.excluded, self.timestep)
