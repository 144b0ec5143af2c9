"""Format 3: estimates, as a callback's history holds them."""

from typing import Any

import numpy as np

from sb3_obi.core import guards
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.returns import Returns
from sb3_obi.evaluator.saving.schema import COUNT, FLAG, REAL, TEXT, Field, Items, Keyed, Maybe, Numbers, OneOf, Record
from sb3_obi.evaluator.saving.sums_3 import EXTRAS
from sb3_obi.inference.intervals import MAX_BOOTSTRAP, Interval


def _plain(kind: type, **fields: Field) -> Record:
    return Record(kind, fields, construct=kind)


def _replicates(**options: Any) -> Numbers:
    return Numbers(np.float64, (None,), MAX_BOOTSTRAP, **options)


RETURNS = Numbers(np.float64, (None,), budget=EXTRAS)
_GUARD = OneOf()
_FIT_FIELDS: dict[str, Field] = {
    "value": REAL,
    "deviations": _replicates(),
    "n_blocks": REAL,
    "guards": Items(_GUARD, tuple),
    "diagnostics": Keyed(REAL),
    "origin": Items(COUNT, tuple),
    "estimator": TEXT,
    "assumption": Maybe(TEXT),
}
_FIT = Record(guards.Fit, _FIT_FIELDS, {"n_blocks": "n_effective"}, construct=guards.Fit)
_FIT_FIELDS["runner_up"] = Maybe(_FIT)
_GUARD.options |= {
    "unbounded": _plain(guards.Unbounded, note=TEXT),
    "within": _plain(guards.Within, values=_plain(Interval, lower=REAL, upper=REAL), note=TEXT),
    "remark": _plain(guards.Remark, note=TEXT),
    "pad": _plain(guards.Pad, below=REAL, above=REAL, note=TEXT),
    "include": _plain(guards.Include, values=_plain(Interval, lower=REAL, upper=REAL), note=TEXT),
    "cover": _plain(guards.Cover, other=_FIT, note=TEXT),
    "difference": _plain(guards.Difference, first=_FIT, second=_FIT, note=TEXT),
    "binomial": _plain(guards.Binomial, value=REAL, n_episodes=REAL),
    "mixture": _plain(
        guards.Mixture, **dict.fromkeys(("chances", "means", "std_errors"), Items(REAL, np.array)), note=TEXT
    ),
    "rare outcome": _plain(
        guards.RareOutcome, value=REAL, n_chances=REAL, loss=REAL, gain=REAL, exposure=REAL, note=TEXT
    ),
}

ESTIMATE = _plain(
    Estimate,
    **dict.fromkeys(("value", "lower", "upper", "std_error", "confidence_level", "gamma"), REAL),
    **dict.fromkeys(("target", "estimand", "method", "gain", "interval", "alternative", "metric"), TEXT),
    n_transitions=COUNT,
    timestep=COUNT,
    horizon=Maybe(COUNT),
    replicates=_replicates(tensor=True),
    diagnostics=Keyed(REAL),
    note=Maybe(TEXT),
    caveat=Maybe(TEXT),
    fit=_FIT,
    is_difference=FLAG,
    returns=Maybe(_plain(Returns, values=RETURNS, seed=Maybe(COUNT), is_rate=FLAG)),
)
