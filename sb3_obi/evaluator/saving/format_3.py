"""Declare format 3, in which evaluators and callbacks are saved.

The fields here, in ``sums_3`` and in ``estimates_3`` are the file format. To rename an attribute, give its field the
old name as a pydantic ``alias``. Any other change after a release needs a new format and a migration.
"""

# mypy: disable-error-code="valid-type"

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces as gym
from pydantic import Field

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import MAX_HORIZON, Settings
from sb3_obi.core.stream.balance import LengthsByEnv
from sb3_obi.core.stream.endings import Endings
from sb3_obi.core.stream.episodes import Episodes
from sb3_obi.core.stream.transitions import MAX_ENVS, Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.estimators.features import MAX_FEATURES
from sb3_obi.evaluator.sample_outputs import SampleOutputs
from sb3_obi.evaluator.saving.estimates_3 import ESTIMATE
from sb3_obi.evaluator.saving.schema import (
    MOST_OTHER_BYTES,
    OTHER,
    PLAIN,
    ArrayRule,
    Count,
    Function,
    Integer,
    Reader,
    Type,
    array,
    attributes,
    custom,
    needed_early,
    one_of,
    record,
    require,
)
from sb3_obi.evaluator.saving.sums_3 import COUNTS, EVIDENCE, LEARNER, MODEL
from sb3_obi.evaluator.storage import Storage
from sb3_obi.inference.intervals import MAX_BOOTSTRAP
from sb3_obi.inference.spread import SCHEME_OF_KIND
from sb3_obi.lsa.scalar_gain import padded_columns
from sb3_obi.lsa.step_sizes import Constant, Polynomial
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.stand_ins import LoggedBehavior, Optimal
from sb3_obi.policies.tabular import TabularPolicy

_STORED = "stored transitions"
_LONGEST_CHUNK = 16_384
"""The most rows that any release has put in one chunk of the window."""

_BOUNDS = array(dtype=None, budget=OTHER)
_SPACES: dict[str, Type] = {}
_SPACE = one_of(_SPACES)
_SPACES |= {
    "discrete": record(gym.Discrete, n=Count, start=Integer),
    "multi-discrete": record(gym.MultiDiscrete, nvec=_BOUNDS, start=_BOUNDS),
    "multi-binary": record(gym.MultiBinary, n=PLAIN),
    "box": record(gym.Box, lambda low, high: gym.Box(low, high, dtype=low.dtype), low=_BOUNDS, high=_BOUNDS),
    # Gymnasium sorts the keys of a dict, but keeps the order of a list of pairs.
    "dict": record(gym.Dict, lambda spaces: gym.Dict(list(spaces.items())), spaces=dict[str, _SPACE]),
    "tuple": record(gym.Tuple, spaces=list[_SPACE]),
}

_SCHEDULE: dict[str, Type] = {"burn_in": Count, "step_ratio": float, "theta0": list[float] | None, "extrapolate": bool}
_STEP_SIZE = one_of(
    {
        "polynomial": record(Polynomial, alpha0=float, eta=float, t0=Count, **_SCHEDULE),
        "constant": record(Constant, alpha=float, **_SCHEDULE),
    }
)
_SETTINGS = record(
    dict,
    gamma=float,
    trace_decay=float,
    confidence_level=float,
    method=str,
    estimand=str,
    interval=str,
    alternative=str,
    weights=str,
    device=str,
    metric=str,
    estimator=str,
    features=bool,
    trained_on_data=bool,
    markov=bool,
    stationary=bool,
    horizon=Integer | None,
    time_limit=Integer | None,
    seed=Integer | None,
    return_range=tuple[float, float] | None,
    n_bootstrap=Count,
    history_bytes=Integer,
    step_size=_STEP_SIZE | None,
)
_WEIGHTS = record(
    Weights,
    lambda scheme, **rest: {each.scheme: each for each in SCHEME_OF_KIND.values()}[scheme](**rest),
    seed=Annotated[Integer, Field(ge=0, le=2**62)],
    n_columns=Annotated[Integer, Field(ge=2, le=MAX_BOOTSTRAP)],
    scheme=str,
)


def _note_spaces(both: list[spaces.Space], reader: Reader) -> None:
    # The callback's own targets come after its evaluator, so the outermost scope must know the sizes.
    known = reader.known.maps[-1]
    for name, axis, space in zip(("observation_space", "action_space"), ("states", "actions"), both, strict=True):
        require(spaces.row_bytes(space) <= MOST_OTHER_BYTES, "a space is too large")
        known[name] = space
        known[axis] = spaces.size(space)


def _note_settings(saved: dict[str, Any], reader: Reader) -> None:
    settings = Settings.of(saved | {"features": None, "device": None})
    n_runs = 2 if settings.step_size and settings.step_size.extrapolate else 1
    reader.known.maps[-1].update(settings=settings, step_size=settings.step_size, runs=n_runs)
    # The window keeps two chunks of one row each even where they do not fit.
    reader.budgets[_STORED] = 2 * settings.history_bytes + 8 * spaces.row_bytes(reader.known["observation_space"])


def _note_weights(weights: Weights, reader: Reader) -> None:
    settings = reader.known["settings"]
    expected = settings.scheme.from_seed(weights.seed, settings.n_bootstrap)
    require(replace(weights, seed=expected.seed) == expected, "its replicates do not add up")
    reader.known.maps[-1].update(weights=weights, columns=weights.n_columns, padded_columns=padded_columns(weights))


HEAD = {
    "spaces": needed_early(list[_SPACE], _note_spaces),
    "settings": needed_early(_SETTINGS, _note_settings),
    "weights": needed_early(_WEIGHTS, _note_weights),
}
"""The fields of an evaluator on which the shapes of all its arrays depend."""

_TABLE = array("states", "actions")
_POLICY = one_of(
    {
        "table": record(TabularPolicy, probabilities=_TABLE),
        "epsilon-greedy": record(
            EpsilonGreedy,
            lambda q_table, **rest: EpsilonGreedy(q_table, **rest),
            q_table=_TABLE,
            epsilon=float,
            ties=str,
        ),
        "behavior": record(LoggedBehavior),
        "optimal": record(Optimal),
    }
)


def _save_target(target: Any, arrays: list[Array], handler: Function) -> Any:
    """Save a policy that is plain data, or a name such as "greedy". Any other is None, and must be passed again."""
    if type(target) in (TabularPolicy, EpsilonGreedy, LoggedBehavior, Optimal) and target.model is None:
        return handler(target)
    return target if isinstance(target, str) else None


_TARGET = custom(_save_target, lambda data, _, handler: handler(data) if isinstance(data, dict) else data, _POLICY)


def _rows_of(space_name: str, **options: Any) -> Type:
    """Return the type of a packed batch from the observation space or the action space."""

    def read(data: Any, reader: Reader, handler: Function) -> Any:
        space = reader.known[space_name]
        empty = spaces.pack("space", space, spaces.empty(space))
        rows = ArrayRule(empty.dtype, ("rows", *empty.shape[1:]), **options).read(data, reader)
        # Packing again checks that the values lie in the space.
        return spaces.pack("rows", space, spaces.unpack(space, rows)) if reader.builds else None

    return custom(ArrayRule().save, read)


def _column(dtype: type, valid: Function | None = None) -> Type:
    return array("rows", dtype=dtype, valid=valid, budget=_STORED)


_STEPS = record(
    Steps,
    **dict.fromkeys(
        ("observations", "next_observations"), _rows_of("observation_space", most=_LONGEST_CHUNK, budget=_STORED)
    ),
    actions=_rows_of("action_space", budget=_STORED),
    **dict.fromkeys(("rewards", "log_probs"), _column(np.float64)),
    **dict.fromkeys(("terminated", "truncated", "timed_out", "next_unknown", "one_flag"), _column(bool)),
    **dict.fromkeys(("episode_ids", "actors"), _column(np.int64)),
    times=_column(np.int64, lambda times: times.min() >= -1),
    blocks=_column(np.int64, lambda blocks: blocks.min() >= 0),
    envs=_column(np.int64, lambda envs: 0 <= envs.min() <= envs.max() < MAX_ENVS),
    masks=array("rows", None, dtype=bool, budget=_STORED) | None,
)


def _finish_window(window: Window) -> None:
    window.n_pending = sum(map(len, window.pending))
    require(window.n_pending < window.chunk_length, "too many transitions are pending")
    require(all(len(chunk) == window.chunk_length for chunk in window.chunks), "a chunk has the wrong length")
    window.compact()


_WINDOW = attributes(
    Window,
    _finish_window,
    chunk_length=Annotated[Integer, Field(ge=1, le=_LONGEST_CHUNK)],
    max_bytes=Integer,
    n_envs=Annotated[Integer, Field(ge=1, le=MAX_ENVS)],
    chunks=list[_STEPS],
    pending=list[_STEPS],
)
_ENDINGS = attributes(
    Endings,
    by_kind=array(4, None, dtype=np.int64, most=MAX_HORIZON + 1),
    n_taken_for_limit=Count,
    n_left_out=Count,
    oldest=Count,
    from_a_file=bool,
    has_reset_rows=bool,
    counts_events=bool,
    remarks=list[str],
    by_env=attributes(LengthsByEnv, sums=array(None, 3, most=MAX_ENVS)),
)
_EPISODES = attributes(
    Episodes,
    envs=array("envs", 6, dtype=np.int64, most=MAX_ENVS),
    returns=array("envs", 2),
    status_of_new_envs=Count,
    n_steps=Count,
    n_blocks=Count,
    n_blocks_forgotten=Count,
    n_breaks=Count,
    checksum=Count,
    digest=Count,
    lowest_return=float,
    highest_return=float,
    endings=_ENDINGS,
    groups=array("groups", dtype=np.int64, budget=OTHER),
    group_sizes=array("groups"),
)
_SAMPLE_OUTPUTS = record(
    SampleOutputs,
    observations=_rows_of("observation_space", most=64),
    actions=_rows_of("action_space"),
    log_probs=array("rows"),
    features=array("rows", None, dtype=None, most=MAX_FEATURES) | None,
)
_STORAGE = attributes(
    Storage,
    episodes=_EPISODES,
    counts=COUNTS | None,
    window=_WINDOW,
    model=MODEL,
    estimators=Annotated[dict[str, dict[str, LEARNER]], Field(alias="learners")],
    first_stamps=dict[str, Count],
    lacks_probabilities=bool,
    n_forgotten=Count,
    reports=list[Count],
    sample_outputs=Annotated[dict[str, _SAMPLE_OUTPUTS], Field(alias="probes")],
    merged=list[Count],
    evidence=dict[str, EVIDENCE],
    trained_names=list[str],
    unscored=list[str],
)
_EVALUATOR = record(dict, **HEAD, targets=dict[str, _TARGET], storage=Annotated[_STORAGE, Field(alias="memory")])
_LENGTHS = record(dict, mean=float, longest=float)
_CALLBACK = record(
    dict,
    evaluator=_EVALUATOR,
    returns=_EVALUATOR | None,
    recent=list[float],
    targets=dict[str, _TARGET],
    arguments=record(
        dict,
        log_freq=Count | None,
        eval_steps=Count,
        episode_return=bool,
        background=bool,
        verbose=Integer,
        eval_env=str | None,
        best_model_save_path=str | None,
    ),
    history=list[ESTIMATE],
    return_history=list[ESTIMATE],
    best_mean_reward=float,
    best=ESTIMATE | None,
    may_play=bool,
    budget=record(dict, credit=float, lengths=dict[str, _LENGTHS]),
    task=str | None,
    stated=record(dict, markov=bool, stationary=bool),
    table=Count | None,
    trouble=str | None,
)
KINDS = {"Evaluator": _EVALUATOR, "PolicyEvaluationCallback": _CALLBACK}
