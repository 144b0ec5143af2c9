"""Read the estimates back from a run's folder."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_obi.core.estimate import Estimate, History
from sb3_obi.core.guards import NO_VARIATION, Fit, Include
from sb3_obi.core.metrics import RETURN, REWARD
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.inference.intervals import Interval
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.reporting.tensorboard import EVAL, EVAL_TAGS, band_tags, notes_tag

_OF_RETURNS = Settings(1, seed=0, time_limit=NO_LIMIT, metric=RETURN)
_UNBOUNDED = "This report had no band."


def read_history(folder: AnyPath) -> History:
    """From ``evaluations.npz``, SB3's or ours, and from our bands in TensorBoard's files.

    Evaluations come first, then the recent episodes, the targets' returns and their values. A band is taken to be at
    95%, and a value's ``gamma`` is NaN, as the files do not hold those.
    """
    if not os.path.isdir(folder):
        raise ValueError(f"{os.fspath(folder)} is no folder")
    evaluations = _evaluations(Path(folder, "evaluations.npz"))
    bands = [estimate for estimate in _bands(folder) if not (evaluations and estimate.target == EVAL)]
    if not evaluations + bands:
        raise ValueError(f"{os.fspath(folder)} holds no evaluations.npz, and no TensorBoard file with a band")
    return History(
        evaluations + sorted(bands, key=lambda e: (e.metric == REWARD, e.target != EVAL, e.target != "recent"))
    )


def _evaluations(path: Path) -> list[Estimate]:
    if not path.exists():
        return []
    try:
        with np.load(path) as arrays:
            rows = list(zip(arrays["timesteps"], arrays["results"].astype(float), arrays["ep_lengths"], strict=True))
    except Exception as error:
        raise ValueError(f"{path} is damaged, or was not written by an EvalCallback") from error
    return [
        replace(Estimate.of_returns(Returns(returns), EVAL, _OF_RETURNS, int(lengths.sum())), timestep=int(timestep))
        for timestep, returns, lengths in rows
    ]


def _bands(folder: AnyPath) -> list[Estimate]:
    events = EventAccumulator(os.fspath(folder), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    tags, estimates = events.Tags()["scalars"], []
    series = {(RETURN, EVAL): EVAL_TAGS}
    for match in filter(None, (re.fullmatch(r"([^/]+)/(.+)/mean", tag) for tag in tags)):
        metric = REWARD if match[1] == "value" else match[1]
        # A band whose name has a parenthesis is written twice.
        if "（" not in match[0] or match[0].replace("（", "(") not in tags:
            series[metric, match[2]] = band_tags(metric, match[2])
    for (metric, target), band in series.items():
        if set(band) <= set(tags):
            # A run that SB3's own callback began has means without bands, so they are paired by their steps.
            means, lowers, uppers = ({point.step: point.value for point in events.Scalars(tag)} for tag in band)
            notes = _notes(events, notes_tag(metric, target))
            for step in filter(means.__contains__, filter(uppers.__contains__, lowers)):
                note = next((text for written, text in reversed(notes) if written <= step), _UNBOUNDED)
                estimate = _estimate(target, means[step], Interval(lowers[step], uppers[step]), note)
                gamma = math.nan if metric == REWARD else 1
                estimates.append(replace(estimate, timestep=step, metric=metric, gamma=gamma))
    return estimates


def _notes(events: EventAccumulator, tag: str) -> list[tuple[int, str]]:
    written = events.Tensors(text) if (text := f"{tag}/text_summary") in events.Tags()["tensors"] else []
    return [(each.step, each.tensor_proto.string_val[0].decode()) for each in written]


def _estimate(target: str, value: float, band: Interval, note: str) -> Estimate:
    """No number is logged without a band, but the note tells of a run whose every return was 0."""
    if not math.isfinite(band.width) and note.startswith(NO_VARIATION):
        value, note = 0.0, NO_VARIATION
    fit = Fit(value, np.zeros(2), math.inf, (Include(band, ""),))
    return Estimate.of(fit if math.isfinite(band.width) else fit.refusing(note), target, _OF_RETURNS, 0, None)
