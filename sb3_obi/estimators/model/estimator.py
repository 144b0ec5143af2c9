"""The learned model's estimate, where the model has earned trust."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from sb3_obi.core.guards import MOSTLY_UNSEEN, Fit
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Start
from sb3_obi.estimators.model.dynamics import Dynamics, Learned
from sb3_obi.estimators.model.sample import Sample
from sb3_obi.estimators.model.simulation import N_PAIRS, STARTS_PER_MEMBER, Simulation
from sb3_obi.estimators.model.solution import MODEL, simulated_fit, with_own_bias

MOST_STARTS = N_PAIRS * STARTS_PER_MEMBER
_FEWEST_STEPS, _FEWEST_STARTS = 1000, 5
_HOPELESS, _AMPLE = 0.3, 0.003
"""The held-out errors above which, and below which, the hidden layers are not worth training."""
MOST_ERRORS = {"model_error": 0.03, "rare_error": 0.25, "ending_error": 0.95, "replay_error": 0.1, "novel_share": 0.1}
_FAR_OFF = 2 * MOST_ERRORS["model_error"]
"""Such a model is left alone until the stream has grown eightfold."""
_FAILURES = {
    "model_error": "its predictions of held-out steps are off by {:.1%} of their spread",
    "rare_error": "it misses rare jumps in the states or the rewards, by {:.0%} of their spread",
    "ending_error": "it mistakes the endings of {:.0%} as many held-out steps as there are ends",
    "novel_share": "{:.0%} of its steps are like none in the data",
    "replay_error": "its returns on held-out episodes are off by {:.0%}",
}


class LearnedModel:
    """Only ``learned`` lasts, and only a report in training changes it. The rest is for the data at one moment."""

    def __init__(self, learned: Learned | None = None) -> None:
        self.learned = learned
        self.latest: Learned | None = None
        self.moment: tuple[int, ...] | None = None
        self.dynamics: Dynamics | None = None
        self.simulations: dict[tuple[int, bytes], tuple[Simulation, Simulation]] = {}

    def __reduce__(self) -> tuple[type, tuple[Learned | None]]:
        return LearnedModel, (self.learned,)

    def forget(self) -> None:
        self.learned = self.moment = self.dynamics = None

    @contextmanager
    def learning(self) -> Iterator[None]:
        """The next fit starts from any that is used in here."""
        self.latest = None
        yield
        self.learned = self.latest or self.learned

    def fit(self, target: Target, data: Data, start: Start | None) -> Fit:
        def refusal(reason: str) -> Fit:
            note = f"A learned model could not stand in, as {reason}."
            return replace(Fit.unbounded(note, target.weights.n_columns, math.nan), estimator=MODEL)

        if reason := _obstacle(data):
            return refusal(reason)
        if self.learned and self.learned.error > _FAR_OFF and data.episodes.n_steps < 8 * self.learned.n_steps:
            return refusal(_FAILURES["model_error"].format(self.learned.error))
        dynamics = self._dynamics(target, data)
        if dynamics is None:
            return refusal(f"it needs {_FEWEST_STARTS} episodes with steps that go on, and rewards or ends that vary")
        self.latest = dynamics.learned
        errors = {"model_error": dynamics.error}
        if not _failure(errors):
            errors |= {name: getattr(dynamics, name) for name in ("rare_error", "ending_error", "replay_error")}
        if reason := _failure(errors):
            return replace(refusal(reason), diagnostics=errors)
        start = start or _starts(dynamics)
        key = target.stamp(), start.observations.tobytes()
        if key not in self.simulations:
            plain, corrected = (Simulation(dynamics, target, start.observations, each) for each in (False, True))
            self.simulations[key] = plain, corrected
        try:
            fit = with_own_bias(*(simulated_fit(simulation, target, start) for simulation in self.simulations[key]))
        except Exception as error:
            # A policy that is only ever scored on logs need not be able to act.
            del self.simulations[key]
            return refusal(f"the policy could not be run in it ({error!r})")
        fit = replace(fit, diagnostics=errors | fit.diagnostics)
        if reason := _failure(fit.diagnostics):
            return replace(refusal(f"where this policy goes, {reason}"), diagnostics=fit.diagnostics)
        # Out there it may even meet an end, with a reward of a kind that the data lack.
        if fit.diagnostics["unseen_mass"] > (MOSTLY_UNSEEN if dynamics.sample.ends.any() else 1 - MOSTLY_UNSEEN):
            return replace(refusal("this policy soon goes where the data do not"), diagnostics=fit.diagnostics)
        return fit

    def _dynamics(self, target: Target, data: Data) -> Dynamics | None:
        n_steps = data.episodes.n_steps
        if self.moment != (n_steps, len(data.window)):
            self.moment, self.simulations = (n_steps, len(data.window)), {}
            sample = Sample(data.window.last(len(data.window)), target)
            varies = sample.ends.any() or np.ptp(sample.steps.rewards) > 0
            enough = (sample.steps.times == 0).sum() >= _FEWEST_STARTS and (sample.halves & sample.regular).any(
                axis=1
            ).all()
            self.dynamics = self._refitted(sample, target, n_steps) if varies and enough else None
        return self.dynamics

    def _refitted(self, sample: Sample, target: Target, n_steps: int) -> Dynamics:
        """The hidden layers are trained again once the stream has grown by half."""

        def rng(use: int) -> np.random.Generator:
            return np.random.default_rng([target.weights.seed, n_steps, use])

        learned = self.learned or Learned.untrained(sample, rng(0))
        dynamics = Dynamics(learned, sample, target, rng(1))
        if n_steps < 1.5 * learned.n_steps or dynamics.error < _AMPLE:
            return dynamics
        if dynamics.error < _HOPELESS:
            dynamics = Dynamics(learned.trained(sample, target.settings.device, rng(2)), sample, target, rng(1))
        dynamics.learned = replace(dynamics.learned, n_steps=n_steps, error=dynamics.error)
        return dynamics


def _obstacle(data: Data) -> str | None:
    if data.is_merged:
        return "summaries hold no transitions to learn from"
    if len(data.window) < _FEWEST_STEPS:
        return f"it needs {_FEWEST_STEPS:,} steps"
    if data.unlike_envs or data.window.last(1).masks is not None or len(data.episodes.groups):
        return "it takes neither unlike envs, action masks nor groups"
    return None


def _failure(errors: dict[str, float]) -> str | None:
    failed = (name for name, most in MOST_ERRORS.items() if not errors.get(name, 0) <= most)
    return next((_FAILURES[name].format(errors[name]) for name in failed), None)


def _starts(dynamics: Dynamics) -> Start:
    """Spread evenly over the stored steps."""
    steps = dynamics.sample.steps
    rows = np.flatnonzero(steps.times == 0)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_STARTS)).astype(np.int64)]
    return Start(steps.observations[rows], np.full(len(rows), 1 / len(rows)), steps.blocks[rows])
