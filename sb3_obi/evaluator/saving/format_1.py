"""Turn the header of a file of format 1 into a header of format 2.

Format 1 named classes and their attributes, most of which carry over. Its two weighted estimators are gone. Where the
file holds every transition, those are scored afresh. Otherwise ``sums_1`` turns the old sums into scores.
"""

import math
from typing import Any

import numpy as np

from sb3_obi.core.settings import MAX_HORIZON
from sb3_obi.estimators.fixed_point.starts import Starts
from sb3_obi.evaluator.saving.archive import Archive, member_name
from sb3_obi.evaluator.saving.format_2 import NEW_SETTINGS, Node
from sb3_obi.evaluator.saving.schema import array, load
from sb3_obi.evaluator.saving.sums_1 import OldSums

_TYPES = {
    "MultiDiscrete": "multi-discrete",
    "MultiBinary": "multi-binary",
    "TabularPolicy": "table",
    "EpsilonGreedy": "epsilon-greedy",
    "LoggedBehavior": "behavior",
    "MatrixGain": "matrix",
    "ScalarGain": "scalar",
    "FixedPointLearner": "fixed point",
    "Reach": "difference",
}
"""Each class's name in format 2, where that is not its old name in lower case."""


@np.errstate(all="ignore")
def upgraded(tagged: Any, kind: str, archive: Archive) -> Node:
    """Return the state in format 2."""
    state: Node = _untagged(tagged, archive)
    evaluator = state
    if kind != "Evaluator":
        evaluator = state["evaluator"]
        state |= {"returns": None, "recent": [], "return_history": [], "best_mean_reward": -math.inf}
        state["arguments"]["episode_return"] = True
        # A task's name that holds a memory address would never match again.
        if " at 0x" in (state["task"] or ""):
            state["task"] = None
    evaluator["settings"].update(NEW_SETTINGS, time_limit=None, metric="reward", estimator="auto", return_range=None)
    _upgrade_storage(evaluator["memory"], OldSums(evaluator, archive))
    return state


def _untagged(value: Any, archive: Archive) -> Any:
    """Return a value without the ``{class: content}`` wrappers of format 1, with the fields that its class gained."""
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("array", "tensor"):
        return {"array": content}
    if tag in ("list", "tuple"):
        return [_untagged(item, archive) for item in content]
    if tag == "dict":
        return {key: _untagged(item, archive) for key, item in content}
    fields: Node = _untagged(content, archive) | {"type": _TYPES.get(tag, tag.lower())}
    match tag:
        # These two fields are ``PLAIN``, which is still tagged.
        case "FixedPointLearner":
            fields["policy_state"] = dict(content["dict"])["memory"]
        case "MultiBinary":
            fields["n"] = dict(content["dict"])["n"]
        case "Estimate":
            is_difference = any(guard["type"] == "difference" for guard in fields["fit"]["guards"])
            fields.update(is_difference=is_difference, metric="reward", returns=None)
        case "Steps":
            fields["timed_out"] = np.broadcast_to(False, archive.layout(member_name(fields["terminated"]))[0])
        case "Fit":
            guards = [new for old in fields["guards"] for new in _guards(old, archive)]
            fields.update(guards=guards, estimator="", assumption=None, runner_up=None)
    return fields


def _guards(guard: Node, archive: Archive) -> list[Node]:
    """Return the guards that replace an old one. Format 1 kept all of a fit's rare outcomes in one guard."""
    if guard["type"] != "rareoutcomes":
        return [guard]
    common = guard | {"type": "rare outcome"}
    # An outcome could strike only once among its repeats. That is folded into its exposure, at the 95% level.
    return [
        common
        | {"n_chances": n, "loss": loss, "gain": gain, "exposure": exposure / (1 + repeats * (1 - 0.025 ** (1 / n)))}
        for n, exposure, repeats, loss, gain in load(array(None, 5, most=8), guard["sources"], archive, {})
    ]


def _upgrade_storage(storage: Node, old: OldSums) -> None:
    window, episodes, evidence = storage["window"], storage["episodes"], storage["evidence"]
    endings = episodes["endings"]
    by_kind = old.read(endings["by_kind"], array(3, None, dtype=np.int64, most=MAX_HORIZON + 1))
    endings.update(
        by_kind=np.pad(by_kind, ((0, 1), (0, 0))),
        oldest=by_kind.shape[1] - 1,
        by_env={"sums": np.zeros((0, 3))},
        from_a_file=False,
        has_reset_rows=False,
        remarks=[],
    )
    episodes["n_blocks_forgotten"] = 0
    storage.update(model={"learned": None}, n_forgotten=0, unscored=[], evidence={})
    n_stored = len(window["chunks"]) * window["chunk_length"] + window["n_pending"]
    all_stored = not storage["merged"] and n_stored == episodes["n_steps"] - endings["n_left_out"]
    for name, learners in storage["learners"].items():
        if evidence:
            sums = np.pad(old.read(evidence["sums"], array(2, 2)), ((0, 4), (0, 0)))
            storage["evidence"][name] = evidence | {"sums": sums}
        weighted = learners.pop("weighted", None)
        for learner in learners.values():
            _upgrade_learner(learner, old)
        if weighted and not all_stored:
            learners["scores"] = _scores(weighted["stamp"], old.from_weighted_td(weighted))
        elif weighted or (storage["counts"] and old.settings.estimand == "value"):
            strata = old.from_weighted_counts(storage["weighted_counts"].get(name))
            learners["scores"] = _scores(storage["first_stamps"][name], strata)
            storage["unscored"].append(name)


def _upgrade_learner(learner: Node, old: OldSums) -> None:
    """Add the empty arrays that a fixed-point learner of format 1 left out until it needed them."""
    learner.setdefault("starts", vars(Starts(0, old.weights)))
    learner.setdefault("second_moment", np.zeros((0, 0)))
    learner.setdefault("recent_features", None)
    if len(old.archive.layout(member_name(learner["traces"]))[0]) == 1:
        learner["traces"] = np.zeros((0, 0))
    if learner["gain"] and learner["gain"]["type"] == "matrix":
        old.add_anchors(learner["gain"])


def _scores(stamp: int, strata: list[Node]) -> Node:
    """Return a saved ``ScoreStream`` that has these strata and no episode under way."""
    return {
        "type": "scores",
        "stamp": stamp,
        "strata": strata,
        "running": {"numbers": np.zeros((0, 3)), "names": np.zeros((0, 2), np.int64)},
        "baseline": None,
        "order": {"by_actions": False, "sums": np.zeros(4), "last_return": math.nan},
        "n_steps": 0,
        "left_out": np.zeros((3, 1)),
        "policy_state": {"dict": []},
    }
