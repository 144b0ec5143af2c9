"""Fit the learned model, check it, and give its estimate only if it passes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from sb3_obi.core.guards import MOSTLY_UNSEEN, Fit
from sb3_obi.core.target import Target
from sb3_obi.estimators.base import Data, Start
from sb3_obi.estimators.model import checks
from sb3_obi.estimators.model.dynamics import Dynamics, Learned
from sb3_obi.estimators.model.networks import N_PAIRS
from sb3_obi.estimators.model.sample import Sample
from sb3_obi.estimators.model.simulation import STARTS_PER_MEMBER, Simulation
from sb3_obi.estimators.model.solution import MODEL, simulated_fit, with_own_bias

_FEWEST_STEPS = 1000
"""With fewer steps, a half of them is too few to fit a last layer of up to 129 weights and to test it."""
_FEWEST_STARTS = 5
"""With fewer episodes, a half may hold only one."""
_HOPELESS = 0.3
"""If random hidden layers give a larger held-out error, the env is taken to be noisy, and they are not trained."""
_AMPLE = 0.003
"""If they give a smaller one, which is a tenth of the limit, training them is not worth its time."""
_RETRAINING_GROWTH = 1.5
"""The hidden layers are trained again once the stream has grown by this factor, so their cost is logarithmic."""
_MOST_ERRORS = {"model_error": 0.03, "rare_error": 0.25, "ending_error": 0.95, "replay_error": 0.1, "novel_share": 0.1}
"""The limit on each check. They are heuristic, and ``benchmarks.callbacks.learned_model`` measures their coverage."""
_FAR_OFF = 2 * _MOST_ERRORS["model_error"]
"""A model with a larger error is unlikely to pass with a little more data, so it is not fitted at every report."""
_RETRY_GROWTH = 8
"""Such a model is fitted again once the stream has grown by this factor, so that a hopeless env costs little."""
_FAILURES = {
    "model_error": "its predictions of held-out steps are off by {:.1%} of their spread",
    "rare_error": "it misses rare jumps in the states or the rewards, by {:.0%} of their spread",
    "ending_error": "it mistakes the endings of {:.0%} as many held-out steps as there are ends",
    "novel_share": "{:.0%} of its steps are like none in the data",
    "replay_error": "its returns on held-out episodes are off by {:.0%}",
}


class LearnedModel:
    """The estimator that simulates a target in a learned model. All the targets share it.

    Only ``learned`` is saved, and only a report in training changes it. The rest is a cache for the present data.
    """

    def __init__(self, learned: Learned | None = None) -> None:
        self.learned = learned
        self.latest: Learned | None = None
        self.moment: tuple[int, ...] | None = None
        self.dynamics: Dynamics | None = None
        self.checked: dict[str, float] = {}
        self.simulations: dict[tuple[int, bytes], list[Simulation]] = {}

    def __reduce__(self) -> tuple[type, tuple[Learned | None]]:
        return LearnedModel, (self.learned,)

    def forget(self) -> None:
        """Drop the networks and the cache, as after a change in the env."""
        self.learned = self.moment = self.dynamics = None

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Keep the networks that are fitted inside this block, so that later fits start from them."""
        self.latest = None
        yield
        self.learned = self.latest or self.learned

    def fit(self, target: Target, data: Data, start: Start | None) -> Fit:
        """Return the simulated value, or an unbounded fit that names the check that the model failed."""
        errors: dict[str, float] = {}

        def refusal(reason: str) -> Fit:
            note = f"A learned model could not stand in, as {reason}."
            return replace(Fit.unbounded(note, target.weights.n_columns, math.nan), estimator=MODEL, diagnostics=errors)

        if reason := _obstacle(data):
            return refusal(reason)
        last = self.learned
        if last and last.error > _FAR_OFF and data.episodes.n_steps < _RETRY_GROWTH * last.n_steps:
            return refusal(_FAILURES["model_error"].format(last.error))
        dynamics = self._dynamics(target, data)
        if dynamics is None:
            return refusal(f"it needs {_FEWEST_STARTS} episodes with steps that go on, and rewards or ends that vary")
        self.latest = dynamics.learned
        errors["model_error"] = dynamics.error
        if not _failure(errors):
            self.checked = self.checked or {
                "rare_error": checks.rare_error(dynamics),
                "ending_error": checks.ending_error(dynamics),
                "replay_error": checks.replay_error(dynamics),
            }
            errors |= self.checked
        if reason := _failure(errors):
            return refusal(reason)
        start = start or _starts(dynamics)
        key = target.stamp(), start.observations.tobytes()
        if key not in self.simulations:
            self.simulations[key] = [Simulation(dynamics, target, start.observations, each) for each in (False, True)]
        try:
            fit = with_own_bias(*(simulated_fit(simulation, target, start) for simulation in self.simulations[key]))
        except Exception as error:
            # A policy that is only ever scored on logs need not be able to act.
            del self.simulations[key]
            return refusal(f"the policy could not be run in it ({error!r})")
        errors |= fit.diagnostics
        if reason := _failure(errors):
            return refusal(f"where this policy goes, {reason}")
        # If the data hold no end, a policy that leaves them might meet one, with a reward of a kind that they lack.
        if errors["unseen_mass"] > (MOSTLY_UNSEEN if dynamics.sample.ends.any() else 1 - MOSTLY_UNSEEN):
            return refusal("this policy soon goes where the data do not")
        return replace(fit, diagnostics=errors)

    def _dynamics(self, target: Target, data: Data) -> Dynamics | None:
        """Return the cached model of the present data, or None if they are too few or never vary."""
        moment = data.episodes.n_steps, len(data.window)
        if self.moment != moment:
            self.moment = moment
            self.checked = {}
            self.simulations = {}
            sample = Sample(data.window.last(len(data.window)), target)
            varies = sample.ends.any() or np.ptp(sample.steps.rewards) > 0
            has_starts = (sample.steps.times == 0).sum() >= _FEWEST_STARTS
            is_usable = varies and has_starts and (sample.halves & sample.regular).any(axis=1).all()
            self.dynamics = self._refitted(sample, target, data.episodes.n_steps) if is_usable else None
        return self.dynamics

    def _refitted(self, sample: Sample, target: Target, n_steps: int) -> Dynamics:
        """Solve the last layers on the sample, after training the hidden layers if that is due and worth it."""

        def rng(use: int) -> np.random.Generator:
            return np.random.default_rng([target.weights.seed, n_steps, use])

        learned = self.learned or Learned.untrained(sample, rng(0))
        dynamics = Dynamics(learned, sample, target, rng(1))
        if n_steps < _RETRAINING_GROWTH * learned.n_steps or dynamics.error < _AMPLE:
            return dynamics
        if dynamics.error < _HOPELESS:
            dynamics = Dynamics(learned.trained(sample, target.settings.device, rng(2)), sample, target, rng(1))
        dynamics.learned = replace(dynamics.learned, n_steps=n_steps, error=dynamics.error)
        return dynamics


def _obstacle(data: Data) -> str | None:
    """Return why no model can be learnt from these data, if so."""
    if data.is_merged:
        return "summaries hold no transitions to learn from"
    if len(data.window) < _FEWEST_STEPS:
        return f"it needs {_FEWEST_STEPS:,} steps"
    if data.unlike_envs or data.window.last(1).masks is not None or len(data.episodes.groups):
        return "it takes neither unlike envs, action masks nor groups"
    return None


def _failure(errors: dict[str, float]) -> str | None:
    """Return a description of the first check that is over its limit or is NaN, if any."""
    failed = (name for name, most in _MOST_ERRORS.items() if not errors.get(name, 0) <= most)
    return next((_FAILURES[name].format(errors[name]) for name in failed), None)


def _starts(dynamics: Dynamics) -> Start:
    """Return as many starts as the pairs can play, spread evenly over the stored episodes."""
    steps = dynamics.sample.steps
    rows = np.flatnonzero(steps.times == 0)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), N_PAIRS * STARTS_PER_MEMBER)).astype(np.int64)]
    return Start(steps.observations[rows], np.full(len(rows), 1 / len(rows)), steps.blocks[rows])
