"""Format 3: what each estimator keeps. The axis "columns" is the number of replicates, clusters or segments."""

from typing import Any

import numpy as np

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import MAX_HORIZON
from sb3_obi.core.target import MAX_ACTIONS, MAX_STATES
from sb3_obi.core.transitions import MAX_ENVS
from sb3_obi.estimators.counts import evidence
from sb3_obi.estimators.counts.estimator import CountsEstimator
from sb3_obi.estimators.counts.past import N_FEATURES, PastSums
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.estimators.features import MAX_FEATURES, FeatureMap
from sb3_obi.estimators.fixed_point.learner import FixedPointLearner
from sb3_obi.estimators.fixed_point.starts import Starts
from sb3_obi.estimators.model.dynamics import Learned
from sb3_obi.estimators.model.estimator import LearnedModel
from sb3_obi.estimators.model.networks import N_MEMBERS, WIDTH, Networks
from sb3_obi.estimators.model.sample import MOST_INPUTS, Scale
from sb3_obi.estimators.scores.baseline import Baseline
from sb3_obi.estimators.scores.life_table import N_SIGNED, N_SUMS, LifeTable
from sb3_obi.estimators.scores.order import Order
from sb3_obi.estimators.scores.products import RunningEpisodes
from sb3_obi.estimators.scores.stream import ScoreStream, Stratum
from sb3_obi.evaluator.saving.schema import (
    COUNT,
    FLAG,
    INTEGER,
    REAL,
    Items,
    Keyed,
    Maybe,
    Numbers,
    OneOf,
    Plain,
    Record,
    Scalar,
    Scope,
    Shared,
    require,
)
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.path import N_COLUMNS, IteratePath
from sb3_obi.lsa.scalar_gain import ScalarGain, padded_columns

EXTRAS = "small arrays"
"""The budget for arrays whose size follows from nothing else."""
MOST_DENSE = MAX_FEATURES + 16
_POLICY_STATE = Plain(EXTRAS)


def reals(*shape: int | str | None, **options: Any) -> Numbers:
    return Numbers(np.float64, shape, **options)


def integers(*shape: int | str | None, **options: Any) -> Numbers:
    return Numbers(np.int64, shape, **options)


class _RowsOrNone(Numbers):
    def check_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any], scope: Scope) -> None:
        super().check_layout(shape, dtype, scope)
        require(shape[0] in (0, scope.known["rows"]), "its arrays do not fit together")


def _has_distinct_keys(keys: Array) -> bool:
    """The spare rows, which are zero, are at most as many again."""
    return bool(keys.min(initial=0) >= 0 and len(keys) <= 4 * len(np.unique(keys)) + 256)


def _finish_counts(counts: Counts) -> None:
    require(counts.n_rows <= len(counts.keys) > 0, "its counts have too few rows")
    require((counts.triples()[0] <= counts.n_states).all() and (counts.counts() > 0).all(), "its counts are impossible")
    counts.reindex()


COUNTS = Record(
    CountsEstimator,
    {
        "n_states": Scalar(int, 1, MAX_STATES),
        "n_actions": Scalar(int, 1, MAX_ACTIONS),
        "n_rows": COUNT,
        "n_skipped": COUNT,
        "keys": integers("rows", most=2**28, valid=_has_distinct_keys),
        "totals": reals("rows", 6),
        "signs": Numbers(np.int32, ("rows", "columns"), tensor=True),
        "reward_signs": _RowsOrNone(np.float64, (None, "columns"), tensor=True),
        "by_age": reals(None, 3, most=MAX_HORIZON),
        "masks": Keyed(Numbers(bool, ("mask",), 2 * MAX_ACTIONS), int),
        "masks_follow_states": FLAG,
    },
    shared=("weights",),
    finish=_finish_counts,
)
EVIDENCE = Record(evidence.Evidence, {"sums": reals(evidence.N_SUMS, 2), "n_tested": REAL})

_FEATURE_MAP = Record(
    FeatureMap,
    {
        "mean": reals("inputs", budget=EXTRAS),
        "inverse_scale": reals("inputs"),
        "projection": Maybe(reals("inputs", None, budget=EXTRAS)),
        "frequencies": reals(None, "waves", most=MOST_DENSE),
        "phases": reals("waves"),
    },
)

_LIFE_TABLE = Record(
    LifeTable,
    {
        # Every age that is kept was seen, so blank rows cannot make room for a huge table.
        "sums": reals("ages", N_SUMS, most=2**25, valid=lambda sums: not len(sums) or sums[-1].any()),
        "signed": reals("ages", N_SIGNED, "columns"),
        "extremes": reals("ages", 2, 2),
        "heaviest": reals("ages"),
        "known_bias": reals(2),
    },
    shared=("weights",),
)
_START_MOMENTS = reals(3, None, budget=EXTRAS)
_SCORES = Record(
    ScoreStream,
    {
        "stamp": COUNT,
        "strata": Items(
            Record(Stratum, {"table": _LIFE_TABLE, "divergence": reals(3), "starts": _START_MOMENTS, "is_played": FLAG})
        ),
        "running": Record(RunningEpisodes, {"numbers": reals("envs", 3, most=MAX_ENVS), "names": integers("envs", 2)}),
        "baseline": Maybe(
            Record(
                Baseline,
                {
                    "theta": reals(None, most=MAX_STATES),
                    "states": Maybe(integers(None, most=MAX_STATES, valid=lambda states: states.max() < MAX_STATES)),
                    "feature_map": Maybe(_FEATURE_MAP),
                    "age_scale": REAL,
                },
            )
        ),
        "order": Record(Order, {"by_actions": FLAG, "sums": reals(4), "last_return": REAL}),
        "n_steps": COUNT,
        "n_left_out": COUNT,
        "left_out": _START_MOMENTS,
        "policy_state": _POLICY_STATE,
    },
)

MATRIX_GAIN = Record(
    MatrixGain,
    {
        "matrix": reals("dim", "dim", most=MOST_DENSE),
        "vector": reals("dim"),
        "theta": reals("dim"),
        "noise": reals("dim", "columns", tensor=True),
        "n_steps": COUNT,
        "solved_at": COUNT,
        "anchors": reals("dim", "segments", most=N_COLUMNS),
        "lengths": reals("segments"),
    },
    shared=("weights",),
)


class _Iterates(Numbers):
    """Their compiled loop checks no bounds."""

    def check_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any], scope: Scope) -> None:
        super().check_layout(shape, dtype, scope)
        settings, weights, dim = (scope.known[name] for name in ("settings", "weights", "features"))
        expected = (
            1 + settings.step_size.extrapolate,
            dim * (1 if settings.method == "td" else 2),
            padded_columns(weights),
        )
        require(shape == expected, "its arrays do not fit together")


_SCALAR_GAIN = Record(
    ScalarGain,
    {
        "n_steps": COUNT,
        "theta": _Iterates(np.float64, ("runs", "parameters", "padded columns"), tensor=True),
        "lag": reals("runs", "parameters", "padded columns", tensor=True),
        "path": Maybe(Record(IteratePath, {"totals": reals("parameters", N_COLUMNS), "burn_in": COUNT})),
    },
    shared=("weights", "step_size"),
)
STARTS = Record(
    Starts,
    {
        "count": COUNT,
        "total": reals("dim", most=MAX_STATES),
        "signed_total": reals("dim", "columns"),
        "signed_count": reals("columns"),
        "settled": reals("columns"),
    },
    shared=("weights",),
)


_FIXED_POINT = Record(
    FixedPointLearner,
    {
        "scalar": FLAG,
        "stamp": COUNT,
        "finite": FLAG,
        "starts": Shared(STARTS, lambda starts, scope: scope.known.update(features=len(starts.total))),
        "gain": Maybe(OneOf({"matrix": MATRIX_GAIN, "scalar": _SCALAR_GAIN})),
        "feature_map": Maybe(_FEATURE_MAP),
        "pair_counts": Keyed(INTEGER, int),
        "policy_state": _POLICY_STATE,
        "largest_reward": REAL,
        "traces": reals(None, None, budget=EXTRAS),
        "second_moment": reals("dim", "dim", most=MOST_DENSE),
        "recent_features": Maybe(
            Record(
                Rows,
                {
                    "values": reals("rows", "width", budget=EXTRAS),
                    "indices": Maybe(integers("rows", "width")),
                    "dim": COUNT,
                },
            )
        ),
    },
)


def _finish_past(past: PastSums) -> None:
    require(len(past.signed) in (N_FEATURES, 2 * N_FEATURES), "its arrays do not fit together")


_PAST = Record(
    PastSums,
    {
        "stamp": COUNT,
        "keys": integers("rows", most=2**28, valid=lambda keys: len(np.unique(keys)) == len(keys)),
        "first_rewards": reals("rows"),
        "sums": reals(2 * N_FEATURES, "rows"),
        "signed": Numbers(np.float32, (None, "rows", "columns"), 2 * N_FEATURES),
        "pairs": integers("pairs", budget=EXTRAS),
        "frequencies": reals("pairs"),
        "carried": reals(None, most=MAX_ENVS),
        "is_full": FLAG,
    },
    finish=_finish_past,
)
LEARNER = OneOf({"scores": _SCORES, "past": _PAST, "fixed point": _FIXED_POINT})

_SCALE = Record(Scale, {"mean": reals("dim", most=MOST_INPUTS + 1), "spread": reals("dim")})
_LAYER = Numbers(np.float32, (N_MEMBERS, None, None), MOST_INPUTS + WIDTH + 1, tensor=True, budget=EXTRAS)


def _finish_learned(learned: Learned) -> None:
    like = Networks.random(len(learned.inputs.mean), len(learned.outputs.mean), np.random.default_rng(0))
    require(
        [each.shape for each in learned.networks.layers] == [each.shape for each in like.layers], "its model is broken"
    )


_LEARNED = Record(
    Learned,
    {
        "networks": Record(Networks, {"layers": Items(_LAYER)}),
        "inputs": _SCALE,
        "outputs": _SCALE,
        "n_steps": COUNT,
        "error": REAL,
        "is_trained": FLAG,
    },
    finish=_finish_learned,
)
MODEL = Record(LearnedModel, {"learned": Maybe(_LEARNED)}, construct=LearnedModel)
