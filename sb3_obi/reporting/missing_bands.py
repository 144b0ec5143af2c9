"""Explain, once for each target, why its curve has no band."""

from collections import Counter
from collections.abc import Iterable

from sb3_obi.core.estimate import PLAYED, Estimate
from sb3_obi.core.guards import NO_VARIATION
from sb3_obi.reporting.tensorboard import tag_of

_PATIENCE = 3
"""A band must be missing from so many reports in a row. The first few often lack episodes, which needs no advice."""


class MissingBands:
    """Follows the reports of one training run, and notices the curves that keep lacking a band."""

    def __init__(self) -> None:
        self.n_missing = Counter[str]()
        """For each tag, the number of its latest reports that had no band."""
        self.never_drawn: dict[str, Estimate | None] = {}
        """For each tag, its latest estimate if none has had a band, and otherwise None."""
        self.explained: set[str] = set()

    def follow(self, report: list[Estimate]) -> list[str]:
        """Take note of a report, and return the explanations that are now due."""
        for estimate in report:
            tag = tag_of(estimate)
            self.n_missing[tag] = 0 if estimate.bounded else self.n_missing[tag] + 1
            self.never_drawn[tag] = None if estimate.bounded else self.never_drawn.get(tag, estimate) and estimate
        return self._explain(each for each in report if self.n_missing[tag_of(each)] >= _PATIENCE)

    def finish(self) -> list[str]:
        """Return the explanations for curves that never had a band, in a run too short for ``follow`` to give them."""
        return self._explain(filter(None, self.never_drawn.values()))

    def _explain(self, estimates: Iterable[Estimate]) -> list[str]:
        explanations = []
        for estimate in estimates:
            if estimate.target not in self.explained and not estimate.is_difference:
                self.explained.add(estimate.target)
                explanations.append(f"{tag_of(estimate)} has no band{_reason_and_remedy(estimate)}")
        return explanations


def _reason_and_remedy(estimate: Estimate) -> str:
    note = estimate.note or ""
    if note == NO_VARIATION:
        return ", because no reward has varied yet. Pass return_range=(lowest, highest) to get one."
    if "eval_env" in note and PLAYED in estimate.diagnostics:
        return ", because too few episodes ended in eval_env. Raise eval_steps to get one."
    if "eval_env" in note:
        return (
            ", because the steps of training cannot show how good that policy is. "
            "Pass eval_env='auto' to let it play in a copy of the env at every report."
        )
    return f". {note}"
