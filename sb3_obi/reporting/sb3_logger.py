"""Send estimates to every output of an SB3 logger, without making it dump anyone else's values."""

import math
import zlib
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.logger import HumanOutputFormat, Logger, TensorBoardOutputFormat

from sb3_obi.core.display import digits_for
from sb3_obi.core.estimate import Estimate
from sb3_obi.reporting.tensorboard import TensorBoardReport, band_scalars, diagnostic_scalars, section_of

_OUTPUTS = ("stdout", "log", "csv", "json", "tensorboard")
_LONGEST_PRINTED_LABEL = 26

_owners: MutableMapping[Logger, dict[tuple[str, str], object]] = WeakKeyDictionary()


def boards_of(logger: Logger, with_diagnostics: bool = False) -> list[TensorBoardReport]:
    outputs = logger.output_formats
    return [
        TensorBoardReport(output.writer, with_diagnostics)
        for output in outputs
        if isinstance(output, TensorBoardOutputFormat)
    ]


@contextmanager
def pending_held(logger: Logger) -> Iterator[None]:
    """Keep what has been recorded so far out of any dump within this."""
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
    """
    :param series: The metric and the target of each
    :param owner: Stands for the callback. If two share a logger and a target's name, the second is numbered
    """

    def __init__(self, logger: Logger, series: list[tuple[str, str]], owner: object, with_diagnostics: bool) -> None:
        self.logger, self.with_diagnostics = logger, with_diagnostics
        self.boards = boards_of(logger, with_diagnostics)
        owners, self.labels = _owners.setdefault(logger, {}), {}
        for metric, name in series:
            candidates = (name if number == 1 else f"{name}_{number}" for number in range(1, len(owners) + 2))
            free = (label for label in candidates if owners.setdefault((metric, label), owner) is owner)
            self.labels[metric, name] = next(free)
        self.values: dict[str, float | str] = {}
        self.excluded: dict[str, tuple[str, ...]] = {}
        self.timestep = 0
        self.reached_files = False

    def write(self, estimates: list[Estimate]) -> None:
        """TensorBoard gets them now, and the other outputs with SB3's next dump."""
        self.reached_files |= self._was_dumped()
        self.values, self.timestep = {}, estimates[0].timestep
        outputs: dict[str, set[str]] = {}
        for estimate in estimates:
            for key, number, wanted_in in _entries(
                self.labels[estimate.metric, estimate.target], estimate, self.with_diagnostics
            ):
                self.values[key], outputs[key] = number, outputs.get(key, set()) | wanted_in
        self.excluded = {key: tuple(name for name in _OUTPUTS if name not in outputs[key]) for key in self.values}
        for key, number in self.values.items():
            self.logger.record(key, number, self.excluded[key])
        for board in self.boards:
            for estimate in estimates:
                board.write(self.labels[estimate.metric, estimate.target], estimate)
            board.writer.flush()

    def _was_dumped(self) -> bool:
        return any(key not in self.logger.name_to_value for key in self.values)

    def finish(self) -> None:
        """No dump follows the end of training. Files get a row of our own only if they would have none."""
        if self._was_dumped() or not self.values:
            return
        for key in self.values:
            del self.logger.name_to_value[key], self.logger.name_to_excluded[key]
        is_empty = all(len(names) == len(_OUTPUTS) for names in self.excluded.values())
        for output in () if is_empty else self.logger.output_formats:
            printed = isinstance(output, HumanOutputFormat)
            if printed or not (self.reached_files or isinstance(output, TensorBoardOutputFormat)):
                output.write(self.values, self.excluded, self.timestep)


def _entries(label: str, estimate: Estimate, with_diagnostics: bool) -> Iterator[tuple[str, float | str, set[str]]]:
    """Each key, its value, and the outputs that want it."""
    # SB3 cuts long keys short when it prints them, and raises if two then match.
    short = label if len(label) <= _LONGEST_PRINTED_LABEL else f"{label[:17]}~{zlib.crc32(label.encode()):08x}"
    digits = digits_for(estimate.value, estimate.lower, estimate.upper)
    band = f"{estimate.value:.{digits}f} [{estimate.lower:.{digits}f}, {estimate.upper:.{digits}f}]"
    yield f"{section_of(estimate.metric)}/{short}", band, {"stdout", "log"} if estimate.bounded else set()
    diagnostics = diagnostic_scalars(label, estimate) if with_diagnostics else {}
    for key, number in (band_scalars(label, estimate) | diagnostics).items():
        yield key, number, {"json"} if math.isfinite(number) else set()
        # SB3 writes the CSV header unquoted.
        yield (
            '"' + key.replace('"', '""') + '"' if set(key) & set(',"') else key,
            number,
            set() if math.isnan(number) else {"csv"},
        )
