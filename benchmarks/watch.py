"""A callback that sets each of its reports beside the truth, and beside one from the last steps alone."""

from dataclasses import dataclass, replace

import numpy as np

from sb3_obi import Estimate, Evaluator, PolicyEvaluationCallback, Transitions, spaces

RECENT = 2048


@dataclass
class Report:
    estimate: Estimate
    truth: float
    recent_width: float


class Watcher(PolicyEvaluationCallback):
    """``truth`` maps a policy to its value."""

    def __init__(self, truth, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.truth, self.reports = truth, []

    def _write_report(self):
        goes_on = super()._write_report()
        recent = self._from_recent_steps().estimates()
        for estimate in self.history[-len(recent) :]:
            truth = self.truth(self.evaluator.targets[estimate.target].policy)
            self.reports.append(Report(replace(estimate, replicates=None), truth, recent[estimate.target].width))
        return goes_on

    def _from_recent_steps(self):
        full, steps = self.evaluator, self.evaluator.memory.window.last(RECENT)
        policies = {name: target.policy for name, target in full.targets.items()}
        evaluator = Evaluator(full.observation_space, full.action_space, policies, **vars(full.settings))
        evaluator.restart(mid_episode=steps.times[0] != 0)
        here, there = (spaces.unpack(full.observation_space, x) for x in (steps.observations, steps.next_observations))
        ends, log_probs = (steps.terminated, steps.truncated), np.ma.masked_invalid(steps.log_probs)
        evaluator.update(Transitions(here, steps.actions, steps.rewards, there, *ends, log_probs, steps.envs))
        return evaluator

    @staticmethod
    def summary(reports):
        """Bounded share, then over the bounded reports: coverage, mean error, median width and median width ratio."""
        bounded = [report for report in reports if report.estimate.bounded]
        if not bounded:
            return "0% | | | |"
        coverage = np.mean([report.truth in report.estimate for report in bounded])
        error = np.mean([report.estimate.value - report.truth for report in bounded])
        width = np.median([report.estimate.width for report in bounded])
        ratios = [r.estimate.width / r.recent_width for r in bounded if np.isfinite(r.recent_width)]
        ratio = f"{np.median(ratios):.2f}" if ratios else ""
        return f"{len(bounded) / len(reports):.0%} | {coverage:.1%} | {error:+.3g} | {width:.3g} | {ratio}"
