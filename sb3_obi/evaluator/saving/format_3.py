"""Format 3: evaluators and callbacks.

The names here, in ``sums_3`` and in ``estimates_3`` are the file format. To rename an attribute in the code, add it to
its record's ``attributes``. Any other change after a release needs a new format, and a migration.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.core.balance import LengthsByEnv
from sb3_obi.core.endings import Endings
from sb3_obi.core.episodes import Episodes
from sb3_obi.core.settings import MAX_HORIZON, Settings
from sb3_obi.core.transitions import MAX_ENVS, Steps
from sb3_obi.core.window import Window
from sb3_obi.estimators.features import MAX_FEATURES
from sb3_obi.evaluator.probe import Probe
from sb3_obi.evaluator.saving.estimates_3 import ESTIMATE
from sb3_obi.evaluator.saving.schema import (
    COUNT,
    FLAG,
    INTEGER,
    REAL,
    TEXT,
    AnyShape,
    Build,
    Field,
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
from sb3_obi.evaluator.saving.sums_3 import COUNTS, EVIDENCE, EXTRAS, LEARNER, MODEL, integers, reals
from sb3_obi.evaluator.storage import Storage
from sb3_obi.inference.intervals import MAX_BOOTSTRAP
from sb3_obi.inference.spread import SCHEME_OF_KIND
from sb3_obi.lsa.step_sizes import Constant, Polynomial
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.stand_ins import LoggedBehavior, Optimal
from sb3_obi.policies.tabular import TabularPolicy

_STORED, _LONGEST_CHUNK = "stored transitions", 16_384
_EXTRA_BYTES = 2**28


@dataclass
class _Packed(Numbers):
    """Rows of the observation space or the action space."""

    space: str = "observation_space"

    def check(self, data: Any, scope: Scope) -> Build:
        space, build = scope.known[self.space], super().check(data, scope)
        return lambda: spaces.pack("rows", space, spaces.unpack(space, build()))

    def check_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any], scope: Scope) -> None:
        empty = spaces.pack("space", scope.known[self.space], spaces.empty(scope.known[self.space]))
        # The names within a structured dtype are left out, as NumPy's reader of headers garbles some.
        require((shape[1:], dtype.str) == (empty.shape[1:], empty.dtype.str), "an array does not fit the spaces")
        Numbers(None, ("rows",), self.most).check_layout(shape[:1], np.dtype(int), scope)


@dataclass
class _Target(Field):
    """A policy that is plain data; one of the callback's own by name; or None, to be passed again."""

    policies: OneOf

    def encode(self, value: Any, arrays: list[Array]) -> Any:
        savable = any(type(value) is record.kind for record in self.policies.options.values()) and value.model is None
        return value if isinstance(value, str) else self.policies.encode(value, arrays) if savable else None

    def check(self, data: Any, scope: Scope) -> Build:
        return (lambda: data) if isinstance(data, str | None) else self.policies.check(data, scope)


def _made(kind: type, **fields: Field) -> Record:
    return Record(kind, fields, construct=kind)


_BOUNDS = AnyShape(None, (), budget=EXTRAS)
_SPACE = OneOf()
_SPACE.options |= {
    "discrete": _made(gym.Discrete, n=COUNT, start=INTEGER),
    "multi-discrete": _made(gym.MultiDiscrete, nvec=_BOUNDS, start=_BOUNDS),
    "multi-binary": _made(gym.MultiBinary, n=Plain(EXTRAS)),
    "box": Record(
        gym.Box, {"low": _BOUNDS, "high": _BOUNDS}, construct=lambda low, high: gym.Box(low, high, dtype=low.dtype)
    ),
    # As pairs, the keys keep their order.
    "dict": Record(gym.Dict, {"spaces": Keyed(_SPACE)}, construct=lambda spaces: gym.Dict(list(spaces.items()))),
    "tuple": _made(gym.Tuple, spaces=Items(_SPACE)),
}

_STEP_SIZE: dict[str, Field] = {"burn_in": COUNT, "step_ratio": REAL, "theta0": Maybe(Items(REAL)), "extrapolate": FLAG}
_SETTINGS = Record(
    dict,
    {
        **dict.fromkeys(("gamma", "trace_decay", "confidence_level"), REAL),
        **dict.fromkeys(
            ("method", "estimand", "interval", "alternative", "weights", "device", "metric", "estimator"), TEXT
        ),
        **dict.fromkeys(("features", "trained_on_data", "markov", "stationary"), FLAG),
        "horizon": Maybe(INTEGER),
        "time_limit": Maybe(INTEGER),
        "seed": Maybe(INTEGER),
        "return_range": Maybe(Items(REAL, tuple)),
        "n_bootstrap": COUNT,
        "history_bytes": INTEGER,
        "step_size": Maybe(
            OneOf(
                {
                    "polynomial": _made(Polynomial, alpha0=REAL, eta=REAL, t0=COUNT, **_STEP_SIZE),
                    "constant": _made(Constant, alpha=REAL, **_STEP_SIZE),
                }
            )
        ),
    },
)
_TABLE = reals("states", "actions")
_TARGETS = Keyed(
    _Target(
        OneOf(
            {
                "table": _made(TabularPolicy, probabilities=_TABLE),
                "epsilon-greedy": Record(
                    EpsilonGreedy,
                    {"q_table": _TABLE, "epsilon": REAL, "ties": TEXT},
                    construct=lambda q_table, **rest: EpsilonGreedy(q_table, **rest),
                ),
                "behavior": _made(LoggedBehavior),
                "optimal": _made(Optimal),
            }
        )
    )
)


def _column(dtype: Any, **options: Any) -> Numbers:
    return Numbers(dtype, ("rows",), budget=_STORED, **options)


_STEPS = Record(
    Steps,
    {
        **dict.fromkeys(("observations", "next_observations"), _Packed(None, (), _LONGEST_CHUNK, budget=_STORED)),
        "actions": _Packed(None, (), _LONGEST_CHUNK, budget=_STORED, space="action_space"),
        **dict.fromkeys(("rewards", "log_probs"), _column(np.float64)),
        **dict.fromkeys(("terminated", "truncated", "timed_out", "next_unknown", "one_flag"), _column(bool)),
        **dict.fromkeys(("episode_ids", "actors"), _column(np.int64)),
        "times": _column(np.int64, valid=lambda times: times.min() >= -1),
        "blocks": _column(np.int64, valid=lambda blocks: blocks.min() >= 0),
        "envs": _column(np.int64, valid=lambda envs: 0 <= envs.min() <= envs.max() < MAX_ENVS),
        "masks": Maybe(Numbers(bool, ("rows", None), budget=_STORED)),
    },
)


def _finish_window(window: Window) -> None:
    window.n_pending = sum(map(len, window.pending))
    require(window.n_pending < window.chunk_length, "too many transitions are pending")
    require(all(len(chunk) == window.chunk_length for chunk in window.chunks), "a chunk has the wrong length")
    window.compact()


_WINDOW = Record(
    Window,
    {
        "chunk_length": Scalar(int, 1, _LONGEST_CHUNK),
        "max_bytes": INTEGER,
        "n_envs": Scalar(int, 1, MAX_ENVS),
        "chunks": Items(_STEPS),
        "pending": Items(_STEPS),
    },
    finish=_finish_window,
)
_EPISODES = Record(
    Episodes,
    {
        "envs": integers("envs", 6, most=MAX_ENVS),
        "returns": reals("envs", 2),
        **dict.fromkeys(
            ("status_of_new_envs", "n_steps", "n_blocks", "n_blocks_forgotten", "n_breaks", "checksum", "digest"), COUNT
        ),
        "lowest_return": REAL,
        "highest_return": REAL,
        "endings": Record(
            Endings,
            {
                "by_kind": integers(4, None, most=MAX_HORIZON + 1),
                **dict.fromkeys(("n_taken_for_limit", "n_left_out", "oldest"), COUNT),
                "from_a_file": FLAG,
                "has_reset_rows": FLAG,
                "counts_events": FLAG,
                "remarks": Items(TEXT),
                "by_env": Record(LengthsByEnv, {"sums": reals(None, 3, most=MAX_ENVS)}),
            },
        ),
        "groups": integers("groups", budget=EXTRAS),
        "group_sizes": reals("groups"),
    },
)
_PROBE = Record(
    Probe,
    {
        "observations": _Packed(None, (), 64),
        "actions": _Packed(None, (), 64, space="action_space"),
        "log_probs": reals("rows"),
        "features": Maybe(Numbers(None, ("rows", None), MAX_FEATURES)),
    },
)
_MEMORY = Record(
    Storage,
    {
        "episodes": _EPISODES,
        "counts": Maybe(COUNTS),
        "window": _WINDOW,
        "model": MODEL,
        "learners": Keyed(Keyed(LEARNER)),
        "first_stamps": Keyed(COUNT),
        "lacks_probabilities": FLAG,
        "n_forgotten": COUNT,
        "reports": Items(COUNT),
        "probes": Keyed(_PROBE),
        "merged": Items(COUNT),
        "evidence": Keyed(EVIDENCE),
        "trained_names": Items(TEXT),
        "unscored": Items(TEXT),
    },
    attributes={"learners": "estimators"},
)


def _note_spaces(both: list[Any], scope: Scope) -> None:
    for name, space in zip(("observation_space", "action_space"), both, strict=True):
        spaces.check_supported(name, space)
        require(spaces.row_bytes(space) <= _EXTRA_BYTES, "a space is too large")
    sizes = {"states": spaces.size(both[0]), "actions": spaces.size(both[1])}
    # The callback's own list of targets comes after its evaluator.
    scope.known.maps[-1].update(sizes, observation_space=both[0], action_space=both[1])


def _note_settings(settings: dict[str, Any], scope: Scope) -> None:
    checked = Settings.of(settings | {"features": None, "device": None})
    scope.known.update(step_size=checked.step_size, settings=checked, has_features=settings["features"])
    # Two chunks of one row each are kept even where they do not fit.
    scope.budgets[_STORED] = 2 * checked.history_bytes + 8 * spaces.row_bytes(scope.known["observation_space"])


def _note_weights(weights: Weights, scope: Scope) -> None:
    settings = scope.known["settings"]
    expected = settings.scheme.from_seed(weights.seed, settings.n_bootstrap)
    require(replace(weights, seed=expected.seed) == expected, "its replicates do not add up")
    scope.known.update(weights=weights, columns=weights.n_columns)


HEAD: dict[str, Field] = {
    "spaces": Shared(Items(_SPACE), _note_spaces),
    "settings": Shared(_SETTINGS, _note_settings),
    "weights": Shared(
        Record(
            Weights,
            {"seed": Scalar(int, 0, 2**62), "n_columns": Scalar(int, 2, MAX_BOOTSTRAP), "scheme": TEXT},
            construct=lambda scheme, **rest: {each.scheme: each for each in SCHEME_OF_KIND.values()}[scheme](**rest),
        ),
        _note_weights,
    ),
}
_EVALUATOR = Record(dict, {**HEAD, "targets": _TARGETS, "memory": _MEMORY}, {"memory": "storage"})
_CALLBACK = Record(
    dict,
    {
        "evaluator": _EVALUATOR,
        "returns": Maybe(_EVALUATOR),
        "recent": Items(REAL),
        "targets": _TARGETS,
        "arguments": Record(
            dict,
            {
                "log_freq": Maybe(COUNT),
                "eval_steps": COUNT,
                "episode_return": FLAG,
                "background": FLAG,
                "verbose": INTEGER,
                "eval_env": Maybe(TEXT),
                "best_model_save_path": Maybe(TEXT),
            },
        ),
        "history": Items(ESTIMATE),
        "return_history": Items(ESTIMATE),
        "best_mean_reward": REAL,
        "best": Maybe(ESTIMATE),
        "may_play": FLAG,
        "budget": Record(dict, {"credit": REAL, "lengths": Keyed(Record(dict, {"mean": REAL, "longest": REAL}))}),
        "task": Maybe(TEXT),
        "stated": Record(dict, {"markov": FLAG, "stationary": FLAG}),
        "table": Maybe(COUNT),
        "trouble": Maybe(TEXT),
    },
)
KINDS = {"Evaluator": _EVALUATOR, "PolicyEvaluationCallback": _CALLBACK}
BUDGETS = {EXTRAS: _EXTRA_BYTES}
