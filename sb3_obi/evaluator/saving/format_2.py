"""Turn the header of a file of format 2 into a header of format 3."""

from typing import Any

import numpy as np

from sb3_obi.estimators.counts.evidence import N_SUMS
from sb3_obi.evaluator.saving.archive import Archive
from sb3_obi.evaluator.saving.schema import array, load

Node = dict[str, Any]

NEW_SETTINGS = {"markov": False, "stationary": False}
_ASSUMED = (
    "Some of these sums are from an older release, which assumed that the observations hold all that matters and that "
    "the env never changed. Evaluate the data again to do without that."
)


def upgrade(state: Node, kind: str, archive: Archive) -> None:
    """Add the fields that format 2 lacks, in place."""
    if kind == "Evaluator":
        _upgrade_evaluator(state, archive, in_training=False)
        return
    for evaluator in filter(None, (state["evaluator"], state["returns"])):
        _upgrade_evaluator(evaluator, archive, in_training=True)
    state["arguments"]["background"] = False
    state |= {"stated": NEW_SETTINGS, "table": None, "may_play": True, "budget": {"credit": 0.0, "lengths": {}}}


def _upgrade_evaluator(evaluator: Node, archive: Archive, in_training: bool) -> None:
    storage = evaluator["memory"]
    endings = storage["episodes"]["endings"]
    evaluator["settings"] |= NEW_SETTINGS
    endings["counts_events"] = False
    # The file does not say when each report was made, so all its steps count as one period.
    storage["reports"] = [storage["episodes"]["n_steps"]] * in_training
    # Format 3 keeps only the first few of the six tests for hidden state.
    for evidence in storage["evidence"].values():
        evidence["sums"] = load(array(6, 2), evidence["sums"], archive, {})[:N_SUMS]
    for learners in storage["learners"].values():
        if scores := learners.get("scores"):
            scores["n_left_out"] = 0
            for stratum in scores["strata"]:
                stratum["is_played"] = False
    if storage["counts"] is not None:
        storage["counts"]["by_age"] = np.zeros((0, 3))
        # The counts' correction is made from the stored steps, and a summary has none.
        if storage["merged"]:
            evaluator["settings"] |= dict.fromkeys(NEW_SETTINGS, True)
            endings["remarks"].append(_ASSUMED)
