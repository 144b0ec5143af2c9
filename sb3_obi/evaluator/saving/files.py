"""Write files in the present format, and read files of any format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sb3_obi.common.arrays import Array, has_device
from sb3_obi.core.metrics import Metric, saved_form
from sb3_obi.evaluator.saving import format_1, format_2, format_3
from sb3_obi.evaluator.saving.archive import Archive, write_archive
from sb3_obi.evaluator.saving.schema import convert, load
from sb3_obi.policies.sb3.loading import AnyPath

FORMAT = 3


def write(path: AnyPath, kind: str, state: dict[str, Any]) -> None:
    """Save the state of an "Evaluator" or a "PolicyEvaluationCallback", atomically."""
    arrays: list[Array] = []
    encoded = convert(format_3.KINDS[kind], state, arrays)
    write_archive(Path(path), {"product": "sb3_obi", "format": FORMAT, "kind": kind, "state": encoded}, arrays)


def read(path: AnyPath, kind: str) -> dict[str, Any]:
    """Return the saved state. Raises a ValueError if the file is damaged, too new or of the other kind."""
    with open(path, "rb") as file:
        try:
            archive = Archive(file)
            header = archive.header()
            version, found = int(header["format"]), header["kind"]
            if header["product"] != "sb3_obi" or version < 1 or (version <= FORMAT and found not in format_3.KINDS):
                raise ValueError("its header is another's")
            if version <= FORMAT and found == kind:
                return _state(archive, header["state"], version, kind)
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{os.fspath(path)} is damaged, or was not saved by sb3_obi") from error
    if version > FORMAT:
        raise ValueError(f"{os.fspath(path)} has format {version}, and this sb3_obi reads up to {FORMAT}; upgrade it")
    raise ValueError(f"{os.fspath(path)} holds a saved {found}; open it with {found}.load")


def _state(archive: Archive, state: Any, version: int, kind: str) -> dict[str, Any]:
    if version == 1:
        state = format_1.upgraded(state, kind, archive)
    if version <= 2:
        format_2.upgrade(state, kind, archive)
    return dict(load(format_3.KINDS[kind], state, archive, {}))


def targets_again(saved: dict[str, Any], given: Any) -> dict[str, Any]:
    """Return the saved targets, with the given ones in place of those that the file could not hold."""
    missing = [name for name, policy in saved.items() if policy is None]
    if not isinstance(given, Mapping):
        given = {} if given is None else {next(iter(missing or saved)): given}
    if not set(missing) <= set(given) <= set(saved):
        raise ValueError(f"the file is for the targets {list(saved)}, and cannot hold {missing}; pass those as target=")
    return saved | dict(given)


def settings_again(saved: dict[str, Any], features: Any, metric: Metric | None) -> dict[str, Any]:
    """Return the saved settings, with the given functions in place of those that the file could not hold."""
    if saved["features"] != (features is not None):
        raise ValueError("features must be passed again if, and only if, they were used before saving")
    if metric is not None and saved_form(metric) != saved["metric"]:
        raise ValueError(f"the file is for the metric {saved['metric']!r}, not {saved_form(metric)!r}")
    # A file that was made with a GPU may be opened on a machine without one.
    device = saved["device"] if has_device(saved["device"]) else "cpu"
    return saved | {"device": device, "features": features, "metric": metric or saved["metric"]}
