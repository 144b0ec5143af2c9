"""The part of format 3 that declares what each estimator keeps.

The axis "columns" has one entry for each bootstrap replicate, or for each cluster or segment.
"""

# mypy: disable-error-code="valid-type"

from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import MAX_HORIZON
from sb3_obi.core.stream.transitions import MAX_ENVS
from sb3_obi.core.target import MAX_ACTIONS, MAX_STATES
from sb3_obi.estimators.counts import evidence
from sb3_obi.estimators.counts.estimator import CountsEstimator
from sb3_obi.estimators.counts.past import N_FEATURES, PastSums
from sb3_obi.estimators.features import MAX_FEATURES, FeatureMap
from sb3_obi.estimators.fixed_point.learner import FixedPointLearner
from sb3_obi.estimators.fixed_point.starts import Starts
from sb3_obi.estimators.model.dynamics import Learned
from sb3_obi.estimators.model.estimator import LearnedModel
from sb3_obi.estimators.model.networks import N_MEMBERS, WIDTH, Networks, layer_shapes
from sb3_obi.estimators.model.sample import MOST_INPUTS, Scale
from sb3_obi.estimators.scores.baseline import Baseline
from sb3_obi.estimators.scores.life_table import N_SIGNED, N_SUMS, LifeTable
from sb3_obi.estimators.scores.order import Order
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.stream import ScoreStream, Stratum
from sb3_obi.evaluator.saving.schema import (
    MISMATCH,
    OTHER,
    PLAIN,
    Count,
    Integer,
    Reader,
    array,
    attributes,
    one_of,
    record,
    require,
    shared,
)
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.path import N_COLUMNS, IteratePath
from sb3_obi.lsa.scalar_gain import ScalarGain

_MOST_DENSE = MAX_FEATURES + 16
"""The largest side of a dense matrix. It leaves room for the few columns that an estimator adds to the features."""
_WEIGHTS = shared("weights")


def _has_distinct_keys(keys: Array) -> bool:
    """Test that a table of counts is not mostly spare rows, whose keys are zero. A new table has 256 of them."""
    return bool(keys.min(initial=0) >= 0 and len(keys) <= 4 * len(np.unique(keys)) + 256)


def _finish_counts(counts: CountsEstimator) -> None:
    require(counts.n_rows <= len(counts.keys) > 0, "its counts have too few rows")
    require((counts.triples()[0] <= counts.n_states).all() and (counts.counts() > 0).all(), "its counts are impossible")
    counts.reindex()


_MASK = array("mask", dtype=bool, most=2 * MAX_ACTIONS)
COUNTS = attributes(
    CountsEstimator,
    _finish_counts,
    weights=_WEIGHTS,
    n_states=Annotated[Integer, Field(ge=1, le=MAX_STATES)],
    n_actions=Annotated[Integer, Field(ge=1, le=MAX_ACTIONS)],
    n_rows=Count,
    n_skipped=Count,
    keys=array("rows", dtype=np.int64, valid=_has_distinct_keys),
    totals=array("rows", 6),
    signs=array("rows", "columns", dtype=np.int32, tensor=True),
    reward_signs=array("rows", "columns", tensor=True, may_be_empty=True),
    by_age=array(None, 3, most=MAX_HORIZON),
    masks=dict[Integer, _MASK],
    masks_follow_states=bool,
)
EVIDENCE = attributes(evidence.Evidence, sums=array(evidence.N_SUMS, 2), n_tested=float)

_FEATURE_MAP = attributes(
    FeatureMap,
    mean=array("inputs", budget=OTHER),
    inverse_scale=array("inputs"),
    projection=array("inputs", None, budget=OTHER) | None,
    frequencies=array(None, "waves", most=_MOST_DENSE),
    phases=array("waves"),
)
_LIFE_TABLE = attributes(
    LifeTable,
    weights=_WEIGHTS,
    # Every age that is kept was seen, so a file cannot use blank rows to make room for a huge table.
    sums=array("ages", N_SUMS, valid=lambda sums: not len(sums) or sums[-1].any()),
    signed=array("ages", N_SIGNED, "columns"),
    extremes=array("ages", 2, 2),
    heaviest=array("ages"),
    known_bias=array(2),
)
_START_MOMENTS = array(3, None, budget=OTHER)
_STRATUM = attributes(Stratum, table=_LIFE_TABLE, divergence=array(3), starts=_START_MOMENTS, is_played=bool)
_BASELINE = attributes(
    Baseline,
    theta=array(None, most=MAX_STATES),
    states=array(None, dtype=np.int64, most=MAX_STATES, valid=lambda states: states.max() < MAX_STATES) | None,
    feature_map=_FEATURE_MAP | None,
    age_scale=float,
)
_SCORES = attributes(
    ScoreStream,
    stamp=Count,
    strata=list[_STRATUM],
    running=attributes(
        RunningEpisodes, numbers=array("envs", 3, most=MAX_ENVS), names=array("envs", 2, dtype=np.int64)
    ),
    baseline=_BASELINE | None,
    order=attributes(Order, by_actions=bool, sums=array(4), last_return=float),
    n_steps=Count,
    n_left_out=Count,
    left_out=_START_MOMENTS,
    policy_state=PLAIN,
)

MATRIX_GAIN = attributes(
    MatrixGain,
    weights=_WEIGHTS,
    matrix=array("dim", "dim", most=_MOST_DENSE),
    vector=array("dim"),
    theta=array("dim"),
    noise=array("dim", "columns", tensor=True),
    n_steps=Count,
    solved_at=Count,
    anchors=array("dim", "segments", most=N_COLUMNS),
    lengths=array("segments"),
)
_ITERATES = array("runs", "parameters", "padded_columns", tensor=True)
_SCALAR_GAIN = attributes(
    ScalarGain,
    weights=_WEIGHTS,
    step_size=shared("step_size"),
    n_steps=Count,
    theta=_ITERATES,
    lag=_ITERATES,
    path=attributes(IteratePath, totals=array("parameters", N_COLUMNS), burn_in=Count) | None,
)
STARTS = attributes(
    Starts,
    weights=_WEIGHTS,
    count=Count,
    total=array("dim", most=MAX_STATES),
    signed_total=array("dim", "columns"),
    signed_count=array("columns"),
    settled=array("columns"),
)


def _check_iterates(learner: Any, info: Any) -> Any:
    """Check the number of a scalar gain's parameters, since its compiled loop checks no bounds."""
    if isinstance(info.context, Reader) and isinstance(getattr(learner, "gain", None), ScalarGain):
        n_vectors = 1 if info.context.known["settings"].method == "td" else 2
        require(learner.gain.theta.shape[1] == n_vectors * len(learner.starts.total), MISMATCH)
    return learner


_FIXED_POINT = attributes(
    FixedPointLearner,
    scalar=bool,
    stamp=Count,
    finite=bool,
    starts=STARTS,
    gain=one_of({"matrix": MATRIX_GAIN, "scalar": _SCALAR_GAIN}) | None,
    feature_map=_FEATURE_MAP | None,
    pair_counts=dict[Integer, Integer],
    policy_state=PLAIN,
    largest_reward=float,
    traces=array(None, None, budget=OTHER),
    second_moment=array("dim", "dim", most=_MOST_DENSE),
    recent_features=attributes(
        Rows,
        values=array("rows", "width", budget=OTHER),
        indices=array("rows", "width", dtype=np.int64) | None,
        dim=Count,
    )
    | None,
)
_PAST = attributes(
    PastSums,
    lambda past: require(len(past.signed) in (N_FEATURES, 2 * N_FEATURES), MISMATCH),
    stamp=Count,
    keys=array("rows", dtype=np.int64, valid=lambda keys: len(np.unique(keys)) == len(keys)),
    first_rewards=array("rows"),
    sums=array(2 * N_FEATURES, "rows"),
    signed=array(None, "rows", "columns", dtype=np.float32, most=2 * N_FEATURES),
    pairs=array("pairs", dtype=np.int64, budget=OTHER),
    frequencies=array("pairs"),
    carried=array(None, most=MAX_ENVS),
    is_full=bool,
)
LEARNER = Annotated[
    one_of({"scores": _SCORES, "past": _PAST, "fixed point": _FIXED_POINT}), AfterValidator(_check_iterates)
]


def _check_layers(learned: Learned) -> None:
    shapes = layer_shapes(len(learned.inputs.mean), len(learned.outputs.mean))
    require([layer.shape for layer in learned.networks.layers] == shapes, MISMATCH)


_SCALE = record(Scale, mean=array("dim", most=MOST_INPUTS + 1), spread=array("dim"))
_LAYER = array(N_MEMBERS, None, None, dtype=np.float32, most=MOST_INPUTS + WIDTH + 1, tensor=True, budget=OTHER)
_LEARNED = attributes(
    Learned,
    _check_layers,
    networks=record(Networks, layers=list[_LAYER]),
    inputs=_SCALE,
    outputs=_SCALE,
    n_steps=Count,
    error=float,
    is_trained=bool,
)
MODEL = record(LearnedModel, learned=_LEARNED | None)
