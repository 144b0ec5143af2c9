"""Say once for each target why its band is missing."""

from sb3_obi.core.estimate import Estimate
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
                explanations.append(f"{tag} has no band. {estimate.note}")
        return explanations
