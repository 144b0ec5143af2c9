"""The part of format 3 that declares estimates, as a callback's history holds them."""

# mypy: disable-error-code="valid-type"

from typing import Annotated, ForwardRef

import numpy as np
from pydantic import Field

from sb3_obi.core import guards
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.returns import Returns
from sb3_obi.evaluator.saving.schema import OTHER, Count, Type, array, custom, one_of, record
from sb3_obi.inference.intervals import MAX_BOOTSTRAP, Interval

_INTERVAL = record(Interval, lower=float, upper=float)
# A mixture's few numbers go in the header: an array in the zip for each would slow the saving of a long history.
_VECTOR = custom(
    lambda values, _, handler: handler(values), lambda data, _, handler: np.array(handler(data)), list[float]
)
_FLAG = Annotated[bool, Field(default=False)]
"""Older formats lack these flags."""
_GUARDS: dict[str, Type] = {}
_GUARD = one_of(_GUARDS)
_FIT = record(
    guards.Fit,
    value=float,
    deviations=array(None, most=MAX_BOOTSTRAP),
    n_effective=Annotated[float, Field(alias="n_blocks")],
    guards=tuple[_GUARD, ...],
    diagnostics=dict[str, float],
    origin=tuple[Count, Count],
    estimator=str,
    assumption=str | None,
    runner_up=ForwardRef("_FIT | None", module=__name__),
)
_GUARDS |= {
    "unbounded": record(guards.Unbounded, note=str),
    "within": record(guards.Within, values=_INTERVAL, note=str),
    "remark": record(guards.Remark, note=str),
    "pad": record(guards.Pad, below=float, above=float, note=str, for_unseen=_FLAG, is_measured=_FLAG),
    "include": record(guards.Include, values=_INTERVAL, note=str, for_unseen=_FLAG),
    "cover": record(guards.Cover, other=_FIT, note=str),
    "difference": record(guards.Difference, first=_FIT, second=_FIT, note=str),
    "binomial": record(guards.Binomial, value=float, n_episodes=float),
    "mixture": record(guards.Mixture, chances=_VECTOR, means=_VECTOR, std_errors=_VECTOR, note=str),
    "rare outcome": record(
        guards.RareOutcome, value=float, n_chances=float, loss=float, gain=float, exposure=float, note=str
    ),
}
ESTIMATE = record(
    Estimate,
    value=float,
    lower=float,
    upper=float,
    std_error=float,
    confidence_level=float,
    gamma=float,
    target=str,
    estimand=str,
    method=str,
    gain=str,
    interval=str,
    alternative=str,
    metric=str,
    n_transitions=Count,
    timestep=Count,
    horizon=Count | None,
    replicates=array(None, most=MAX_BOOTSTRAP, tensor=True),
    diagnostics=dict[str, float],
    note=str | None,
    caveat=str | None,
    fit=_FIT,
    is_difference=bool,
    returns=record(Returns, values=array(None, budget=OTHER), seed=Count | None, is_rate=bool) | None,
)
