"""Estimates as plain data."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from sb3_obi.core.estimate import Estimate
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.reporting.run_folders import read_history

if TYPE_CHECKING:
    import pandas as pd

SomeEstimates = Estimate | Iterable[Estimate] | Mapping[Any, Estimate]
SomeRuns: TypeAlias = "Estimate | AnyPath | Iterable[SomeRuns] | Mapping[Any, SomeRuns]"


class Run(NamedTuple):
    """:param place: The keys and indices that led to it"""

    place: tuple[object, ...]
    estimates: list[Estimate]

    @property
    def name(self) -> object:
        return "/".join(map(str, self.place)) if len(self.place) > 1 else self.place[0] if self.place else 0


def runs_of(given: SomeRuns) -> list[Run]:
    """Histories and folders, in any lists and dicts. Where a curve goes back in time, another run has begun."""
    if isinstance(given, str | os.PathLike):
        return [Run((), read_history(given))]
    if not isinstance(given, Estimate | Iterable):
        raise TypeError(f"expected estimates, such as callback.history, or a run's folder; got {type(given).__name__}")
    items = dict(given if isinstance(given, Mapping) else enumerate([given] if isinstance(given, Estimate) else given))
    if not all(isinstance(item, Estimate) for item in items.values()):
        keys = (
            os.fspath(item) if isinstance(item, str | os.PathLike) and not isinstance(given, Mapping) else key
            for key, item in items.items()
        )
        return [
            Run((key, *run.place), run.estimates)
            for key, item in zip(keys, items.values(), strict=True)
            for run in runs_of(item)
        ]
    histories: list[list[Estimate]] = [[]]
    latest: dict[tuple[object, ...], int] = {}
    for estimate in cast(Iterable[Estimate], items.values()):
        curve = estimate.target, estimate.quantity
        if estimate.timestep <= latest.get(curve, -1):
            histories.append([])
            latest = {}
        histories[-1].append(estimate)
        latest[curve] = estimate.timestep
    return [Run((index,) * (len(histories) > 1), history) for index, history in enumerate(histories)]


def listed(estimates: SomeEstimates) -> list[Estimate]:
    if isinstance(estimates, Estimate):
        return [estimates]
    return list(estimates.values() if isinstance(estimates, Mapping) else estimates)


def _shown_fields(estimate: Estimate) -> dict[str, Any]:
    return {field.name: getattr(estimate, field.name) for field in dataclasses.fields(estimate) if field.repr}


def to_frame(estimates: SomeRuns) -> "pd.DataFrame":
    """One row for each estimate, such as those of ``callback.history``, with a column for each diagnostic.

    Given a list or dict of histories or run folders, the column "run" says which each row is from.

    >>> list(to_frame(evaluate(q_table, transitions)))[:5]
    ['target', 'timestep', 'value', 'lower', 'upper']
    """
    import pandas as pd

    leading = ["target", "timestep", "value", "lower", "upper", "run"]
    rows = [
        dict.fromkeys(leading) | _shown_fields(e) | e.diagnostics | {"run": run.name}
        for run in runs_of(estimates)
        for e in run.estimates
    ]
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=leading)
    return frame.drop(columns=["replicates", "diagnostics", "missing_pairs"], errors="ignore")


def to_json(value: object) -> Any:
    """Estimates as standard JSON data, which has null in place of infinities and NaN."""
    if isinstance(value, Estimate):
        return to_json(_shown_fields(value) | {"replicates": value.replicates.tolist()})
    if dataclasses.is_dataclass(value):
        return to_json(vars(value))
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
