"""A callback that sets each of its reports beside the truth, and beside the plain interval from the same steps."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks.estimators.random_coverage import plain_interval
from sb3_obi import Estimate, PolicyEvaluationCallback
from sb3_obi.estimators.scores.products import RunningEpisodes

COLUMNS = "Bounded | Coverage | Mean error | Median width | Plain's coverage | Over plain's width: median | most"


@dataclass
class Report:
    """``plain`` is from the episodes that finished since the report before."""

    estimate: Estimate
    truth: float
    plain: tuple[float, float]


class Watcher(PolicyEvaluationCallback):
    """It plays no episodes unless it is given an ``eval_env``. ``truth`` maps a policy and a discount to the value."""

    def __init__(self, truth, *arguments, **keywords):
        super().__init__(*arguments, **{"eval_env": False} | keywords)
        self.truth, self.reports, self.running, self.n_seen = truth, [], RunningEpisodes(), 0

    def _write_report(self):
        evaluator = self._training.updated()
        steps, gamma = evaluator.storage.window.last(evaluator.n_transitions - self.n_seen), evaluator.settings.gamma
        returns = self.running.follow(steps, np.ones(len(steps)), gamma).returns
        plain, self.n_seen = plain_interval(returns[steps.terminated | steps.truncated]), evaluator.n_transitions
        goes_on = super()._write_report()
        for estimate in self.history[-len(evaluator.targets) :]:
            truth = self.truth(evaluator.targets[estimate.target].policy, gamma)
            self.reports.append(Report(replace(estimate, replicates=None), truth, plain))
        return goes_on


def summary(reports, with_plain=True):
    """The cells of COLUMNS. Our coverage is of the bounded reports; widths are compared where plain's is above 0."""
    bounded = [report for report in reports if report.estimate.bounded]
    cells = [f"{len(bounded) / len(reports):.0%}"]
    if bounded:
        cells.append(f"{np.mean([r.truth in r.estimate for r in bounded]):.1%}")
        cells.append(f"{np.mean([r.estimate.value - r.truth for r in bounded]):+.3g}")
        cells.append(f"{np.median([r.estimate.width for r in bounded]):.3g}")
    ratios = [r.estimate.width / np.ptp(r.plain) for r in bounded if 1e-9 < np.ptp(r.plain) < np.inf]
    if with_plain and ratios:
        cells.append(f"{np.mean([r.plain[0] <= r.truth <= r.plain[1] < np.inf for r in reports]):.0%}")
        cells += [f"{np.median(ratios):.2f}", f"{max(ratios):.1f}"]
    return " | ".join(cells + [""] * (7 - len(cells)))
