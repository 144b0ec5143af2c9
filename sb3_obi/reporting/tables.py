"""Gather estimates from histories and folders, and turn them into data frames and JSON."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from sb3_obi.core.estimate import Estimate
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.reporting.run_folders import read_history

if TYPE_CHECKING:
    import pandas as pd

SomeRuns: TypeAlias = "Estimate | AnyPath | Iterable[SomeRuns] | Mapping[Any, SomeRuns]"


class Run(NamedTuple):
    """The estimates of one training run.

    :param place: The keys and indices that lead to it in the lists and dicts that the user gave
    """

    place: tuple[object, ...]
    estimates: list[Estimate]

    @property
    def name(self) -> object:
        """Its place as one label."""
        return self.place[0] if len(self.place) == 1 else "/".join(map(str, self.place)) or 0


def runs_of(given: SomeRuns, place: tuple[object, ...] = ()) -> list[Run]:
    """Return the runs in any nesting of lists and dicts of estimates, histories and folders.

    In a list of estimates, a new run begins wherever a curve goes back in time.
    """
    if isinstance(given, str | os.PathLike):
        return [Run(place, read_history(given))]
    if isinstance(given, Estimate):
        return [Run(place, [given])]
    if isinstance(given, Mapping):
        items: list[tuple[object, Any]] = list(given.items())
    elif isinstance(given, Iterable):
        items = [(os.fspath(item) if isinstance(item, str | os.PathLike) else k, item) for k, item in enumerate(given)]
    else:
        raise TypeError(f"expected estimates, such as callback.history, or a run's folder; got {type(given).__name__}")
    if not all(isinstance(item, Estimate) for _, item in items):
        return [run for key, item in items for run in runs_of(item, (*place, key))]
    histories: list[list[Estimate]] = [[]]
    latest: dict[tuple[str, str], int] = {}
    for _, estimate in items:
        curve = estimate.target, estimate.quantity
        if estimate.timestep <= latest.get(curve, -1):
            histories.append([])
            latest.clear()
        histories[-1].append(estimate)
        latest[curve] = estimate.timestep
    return [Run((*place, index) if len(histories) > 1 else place, each) for index, each in enumerate(histories)]


def _public_fields(result: Any) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in dataclasses.fields(result) if field.repr}


def to_frame(estimates: SomeRuns) -> "pd.DataFrame":
    """Return a data frame with a row for each estimate, as in ``callback.history``, and a column for each diagnostic.

    Given a list or dict of histories or run folders, the column "run" says which each row is from.

    >>> list(to_frame(evaluate(q_table, transitions)))[:5]
    ['target', 'timestep', 'value', 'lower', 'upper']
    """
    import pandas as pd

    leading = ["target", "timestep", "value", "lower", "upper", "run"]
    rows = [
        dict.fromkeys(leading) | _public_fields(e) | e.diagnostics | {"run": run.name}
        for run in runs_of(estimates)
        for e in run.estimates
    ]
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=leading)
    return frame.drop(columns=["replicates", "diagnostics", "missing_pairs"], errors="ignore")


def to_json(result: object) -> str:
    """Return estimates, in any lists and dicts, as standard JSON, which has null in place of infinities and NaN."""
    text = json.dumps(result, default=lambda each: each.tolist() if hasattr(each, "tolist") else _public_fields(each))
    return json.dumps(json.loads(text, parse_constant=lambda _: None))
