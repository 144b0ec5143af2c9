"""Read the estimates back from a run's folder."""

import math
import os
import re
from collections.abc import Iterator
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


def read_history(folder: AnyPath) -> History:
    """Read a run's estimates from its ``evaluations.npz``, SB3's or ours, and from our bands in its TensorBoard files.

    Evaluations come first, then the recent episodes, the targets' returns and their values. A band is taken to be at
    95%, and a value's ``gamma`` is NaN, as the files do not hold those.
    """
    if not os.path.isdir(folder):
        raise ValueError(f"{os.fspath(folder)} is no folder")
    evaluations = _evaluations(Path(folder, "evaluations.npz"))
    bands = [estimate for estimate in _bands(folder) if not (evaluations and estimate.target == EVAL)]
    if not (evaluations or bands):
        raise ValueError(f"{os.fspath(folder)} holds no evaluations.npz, and no TensorBoard file with a band")
    bands.sort(key=lambda e: (e.metric == REWARD, e.target != EVAL, e.target != "recent"))
    return History(evaluations + bands)


def _evaluations(path: Path) -> list[Estimate]:
    """Return an estimate for each evaluation in an EvalCallback's file, if there is one."""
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


def _bands(folder: AnyPath) -> Iterator[Estimate]:
    """Yield an estimate for each point of each band in the folder's TensorBoard files."""
    events = EventAccumulator(os.fspath(folder), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    tags = events.Tags()
    series = {(RETURN, EVAL): EVAL_TAGS}
    for tag in tags["scalars"]:
        # A band whose name has a parenthesis is written twice.
        is_copy = "（" in tag and tag.replace("（", "(") in tags["scalars"]
        if not is_copy and (match := re.fullmatch(r"([^/]+)/(.+)/mean", tag)):
            metric = REWARD if match[1] == "value" else match[1]
            series[metric, match[2]] = band_tags(metric, match[2])
    for (metric, target), band in series.items():
        if not set(band) <= set(tags["scalars"]):
            continue
        text_tag = f"{notes_tag(metric, target)}/text_summary"
        notes = events.Tensors(text_tag)[::-1] if text_tag in tags["tensors"] else []
        # A run that SB3's own callback began has means without bands, so they are paired by their steps.
        means, lowers, uppers = ({point.step: point.value for point in events.Scalars(tag)} for tag in band)
        for step in lowers:
            if step in means and step in uppers:
                earlier = (note.tensor_proto.string_val[0].decode() for note in notes if note.step <= step)
                fit = _fit(means[step], Interval(lowers[step], uppers[step]), next(earlier, "This report had no band."))
                yield replace(
                    Estimate.of(fit, target, _OF_RETURNS, 0, None),
                    timestep=step,
                    metric=metric,
                    gamma=math.nan if metric == REWARD else 1,
                    method="unknown",
                    gain="unknown",
                )


def _fit(value: float, band: Interval, note: str) -> Fit:
    """Return a fit whose interval is this band, or that has none for the reason in the note."""
    if math.isfinite(band.width):
        return Fit(value, np.zeros(2), math.inf, (Include(band, ""),))
    # No number is logged without a band, but this note shows that every return was 0.
    if note.startswith(NO_VARIATION):
        value, note = 0.0, NO_VARIATION
    return Fit(value, np.zeros(2), math.inf).refusing(note)
