"""Turn the header of a file of format 2 into that of format 3, which adds to it and drops two tests of the past."""

from typing import Any

import numpy as np

from sb3_obi.estimators.counts.evidence import N_SUMS
from sb3_obi.evaluator.saving.schema import Scope
from sb3_obi.evaluator.saving.sums_3 import reals

Node = dict[str, Any]

NEW_SETTINGS = {"markov": False, "stationary": False}
_ASSUMED = (
    "Some of these sums are from an older release, which assumed that the observations hold all that matters and that "
    "the env never changed. Evaluate the data again to do without that."
)


def upgraded(state: Node, kind: str, scope: Scope) -> Node:
    if kind == "Evaluator":
        _upgrade(state, scope, in_training=False)
        return state
    for evaluator in filter(None, (state["evaluator"], state["returns"])):
        _upgrade(evaluator, scope, in_training=True)
    state["arguments"]["background"] = False
    return state | {"stated": NEW_SETTINGS, "table": None, "may_play": True, "budget": {"credit": 0.0, "lengths": {}}}


def _upgrade(evaluator: Node, scope: Scope, in_training: bool) -> None:
    memory, settings = evaluator["memory"], evaluator["settings"]
    episodes, counts = memory["episodes"], memory["counts"]
    settings |= NEW_SETTINGS
    episodes["endings"]["counts_events"] = False
    # The old reports' places are not known, so all their steps make one period.
    memory["reports"] = [episodes["n_steps"]] * in_training
    for evidence in memory["evidence"].values():
        scope.archive.claimed.clear()
        evidence["sums"] = {"array": reals(6, 2).check(evidence["sums"], scope)()[:N_SUMS]}
    for learners in memory["learners"].values():
        if scores := learners.get("scores"):
            scores["n_left_out"] = 0
            scores["strata"] = [stratum | {"is_played": False} for stratum in scores["strata"]]
    if counts is None:
        return
    counts["by_age"] = {"array": np.zeros((0, 3))}
    # The counts are corrected from the stored steps, and a summary has none.
    if memory["merged"]:
        settings |= dict.fromkeys(NEW_SETTINGS, True)
        episodes["endings"]["remarks"] = [*episodes["endings"]["remarks"], _ASSUMED]
