"""Send estimates to every output of an SB3 logger, without making it dump anyone else's values."""

import math
import zlib
from collections.abc import Iterator, MutableMapping
from weakref import WeakKeyDictionary

from stable_baselines3.common.logger import HumanOutputFormat, Logger, TensorBoardOutputFormat

from sb3_obi.evaluation.estimate import Estimate
from sb3_obi.reporting.tensorboard import TensorBoardReport, band_scalars, diagnostic_scalars

_OUTPUTS = ("stdout", "log", "csv", "json", "tensorboard")
_LONGEST_PRINTED_LABEL = 26

_owners: MutableMapping[Logger, dict[str, object]] = WeakKeyDictionary()


class LoggerReport:
    """
    :param owner: Stands for the callback. If two share a logger and a target's name, the second is numbered
    """

    def __init__(self, logger: Logger, names: list[str], owner: object) -> None:
        self.logger = logger
        boards = [output for output in logger.output_formats if isinstance(output, TensorBoardOutputFormat)]
        self.boards = [TensorBoardReport(output.writer) for output in boards]
        owners, self.labels = _owners.setdefault(logger, {}), {}
        for name in names:
            candidates = (name if number == 1 else f"{name}_{number}" for number in range(1, len(owners) + 2))
            self.labels[name] = next(label for label in candidates if owners.setdefault(label, owner) is owner)
        self.recorded: list[str] = []
        self.reached_files = False

    def write(self, estimates: list[Estimate], last: bool) -> None:
        """TensorBoard gets them now, and the other outputs with SB3's next dump."""
        for board in self.boards:
            for estimate in estimates:
                board.write(self.labels[estimate.target], estimate)
        self.reached_files |= any(key not in self.logger.name_to_value for key in self.recorded)
        values: dict[str, float] = {}
        outputs: dict[str, set[str]] = {}
        for estimate in estimates:
            for key, number, wanted_in in _entries(self.labels[estimate.target], estimate):
                values[key], outputs[key] = number, outputs.get(key, set()) | wanted_in
        excluded = {key: tuple(name for name in _OUTPUTS if name not in outputs[key]) for key in values}
        if not last:
            for key, number in values.items():
                self.logger.record(key, number, excluded[key])
            self.recorded = list(values)
            return
        # No dump follows the end of training. Files get a row of our own only if they would have none.
        for output in self.logger.output_formats:
            printed = isinstance(output, HumanOutputFormat)
            if printed or not (self.reached_files or isinstance(output, TensorBoardOutputFormat)):
                output.write(values, excluded, estimates[0].timestep)


def _entries(label: str, estimate: Estimate) -> Iterator[tuple[str, float, set[str]]]:
    # SB3 cuts long keys short when it prints them, and raises if two then match.
    short = label if len(label) <= _LONGEST_PRINTED_LABEL else f"{label[:17]}~{zlib.crc32(label.encode()):08x}"
    for key, number in band_scalars(short, estimate).items():
        yield key, number, {"stdout", "log"}
    for key, number in (band_scalars(label, estimate) | diagnostic_scalars(label, estimate)).items():
        yield key, number, {"json"} if math.isfinite(number) else set()
        # SB3 writes the CSV header unquoted.
        yield '"' + key.replace('"', '""') + '"' if set(key) & set(',"') else key, number, {"csv"}
