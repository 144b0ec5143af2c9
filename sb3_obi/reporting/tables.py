"""Estimates as plain data."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from sb3_obi.core.estimate import Estimate

if TYPE_CHECKING:
    import pandas as pd

SomeEstimates = Estimate | Iterable[Estimate] | Mapping[Any, Estimate]


def listed(estimates: SomeEstimates) -> list[Estimate]:
    if isinstance(estimates, Estimate):
        return [estimates]
    return list(estimates.values() if isinstance(estimates, Mapping) else estimates)


def _shown_fields(estimate: Estimate) -> dict[str, Any]:
    return {field.name: getattr(estimate, field.name) for field in dataclasses.fields(estimate) if field.repr}


def to_frame(estimates: SomeEstimates) -> "pd.DataFrame":
    """One row for each estimate, such as those of ``callback.history``, with a column for each diagnostic.

    >>> list(to_frame(evaluate(q_table, transitions)))[:5]
    ['target', 'timestep', 'value', 'lower', 'upper']
    """
    import pandas as pd

    leading = ["target", "timestep", "value", "lower", "upper"]
    rows = [dict.fromkeys(leading) | _shown_fields(e) | e.diagnostics for e in listed(estimates)]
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
