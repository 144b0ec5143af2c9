"""Say once for each target why its band is missing."""

from sb3_obi.core.estimate import PLAYED, Estimate
from sb3_obi.core.guards import NO_VARIATION
from sb3_obi.reporting.tensorboard import tag_of

_PATIENCE = 3
"""Reports in a row. The first few often lack episodes, which needs no advice."""


class MissingBands:
    """``runs`` holds, by tag, the latest reports in a row that had no band; ``drawn`` the tags that have had one."""

    def __init__(self) -> None:
        self.runs: dict[str, list[Estimate]] = {}
        self.drawn: set[str] = set()
        self.explained: set[str] = set()

    def follow(self, report: list[Estimate]) -> list[str]:
        """What to say now."""
        for estimate in report:
            tag = tag_of(estimate)
            self.runs[tag] = [] if estimate.bounded else [*self.runs.get(tag, [])[1 - _PATIENCE :], estimate]
            self.drawn |= {tag} if estimate.bounded else set()
        return self._explain([tag for tag, run in self.runs.items() if len(run) == _PATIENCE])

    def finish(self) -> list[str]:
        return self._explain([tag for tag in self.runs if tag not in self.drawn])

    def _explain(self, tags: list[str]) -> list[str]:
        explanations = []
        for tag in tags:
            estimate = self.runs[tag][-1]
            if estimate.target not in self.explained and not estimate.is_difference:
                self.explained.add(estimate.target)
                explanations.append(f"{tag} has no band{_reason_and_remedy(estimate)}")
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
