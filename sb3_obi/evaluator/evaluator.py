"""Evaluate policies from a stream of transitions."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from gymnasium.spaces import Dict, Tuple
from numpy.typing import ArrayLike

from sb3_obi.common import spaces
from sb3_obi.common.arrays import distributions, finite
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.core import metrics
from sb3_obi.core.comparison import Estimates
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Fit
from sb3_obi.core.metrics import Metric
from sb3_obi.core.returns import NEVER_HAPPENED
from sb3_obi.core.settings import Features, Keywords, Settings
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.core.target import Target, can_count
from sb3_obi.estimators.base import Start
from sb3_obi.estimators.counts.estimator import CountsEstimator
from sb3_obi.estimators.counts.missing import Gaps
from sb3_obi.estimators.counts.optimal import check_plannable
from sb3_obi.estimators.features import user_features
from sb3_obi.estimators.fixed_point.learner import check_sizes
from sb3_obi.estimators.model.sample import MOST_INPUTS
from sb3_obi.estimators.scores.return_recorder import ReturnRecorder
from sb3_obi.evaluator.choice import chosen_fit, reason_for_no_fit, within_range
from sb3_obi.evaluator.kinds import Kind, may_use_model
from sb3_obi.evaluator.policy_on_data import policy_on_data
from sb3_obi.evaluator.saving import files
from sb3_obi.evaluator.saving.missing_sums import make_missing_sums
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.evaluator.storage import Storage
from sb3_obi.evaluator.stream_start import look_for_reset_rows
from sb3_obi.evaluator.summaries import summarize
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Context
from sb3_obi.policies.conversion import Targets
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.stand_ins import Optimal

_MOST_VALUES = 10**8
"""With ``gamma=1`` the counts keep a value for each state and time. This many take 800 MB."""
_UNCONFOUNDED = (
    "Without behaviour probabilities, this assumes that the logged actions depended only on the observations."
)


class Evaluator:
    """Takes transitions from any source, and gives each target's value with an interval.

    >>> evaluator = Evaluator(Discrete(16), Discrete(4), q_table)
    >>> evaluator.update(transitions)
    >>> evaluator.estimate().n_transitions
    5000

    :param target: A policy, SB3 model, saved model or Q-table; or a dict of them by name
    :param settings: The keywords of ``Settings``. ``gamma`` defaults to the first target's, if it is a model
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        target: Targets,
        *,
        seed: int | None = None,
        **settings: Unpack[Keywords],
    ) -> None:
        spaces.check_supported("observation_space", observation_space)
        spaces.check_supported("action_space", action_space)
        if isinstance(action_space, Dict | Tuple):
            raise ValueError(f"action_space must be Discrete, MultiDiscrete, MultiBinary or Box, got {action_space}")
        self.observation_space, self.action_space = observation_space, action_space
        both = (observation_space, action_space)
        named = conversion.named(target)
        policies = {name: conversion.bound(f"target {name!r}", given, *both) for name, given in named.items()}
        first = next(iter(policies.values()))
        model_gamma = getattr(first.model, "gamma", Settings.gamma)
        self.settings = Settings.of(
            conversion.with_network_features({**settings, "seed": seed}, first), gamma=model_gamma
        )
        weights = IntervalRule(self.settings.interval).weights(self.settings.seed, self.settings.n_bootstrap)
        self.targets = {
            name: Target(name, policy, observation_space, action_space, self.settings, weights, len(policies))
            for name, policy in policies.items()
        }
        check_sizes(self._target(None))
        if self.settings.estimator == "model" and not all(map(may_use_model, self.targets.values())):
            raise ValueError(
                f"estimator='model' needs vectors of real numbers and Discrete or Box actions, {MOST_INPUTS} in all; "
                "a target that can act; an interval that reads no path; and with gamma=1, a time limit"
            )
        counts = None
        if can_count(observation_space, action_space):
            counts = CountsEstimator(int(spaces.size(observation_space)), int(spaces.size(action_space)), weights)
            if counts.n_states * (self.settings.return_horizon or 1) > _MOST_VALUES:
                raise ValueError(
                    f"gamma=1 keeps a value for each state and time, at most {_MOST_VALUES:,}; "
                    "lower horizon, or use gamma below 1"
                )
        if any(isinstance(policy, Optimal) for policy in policies.values()):
            check_plannable(self.settings, counts is not None)
        self.storage = Storage(list(self.targets.values()), counts)
        self.return_recorder: ReturnRecorder | None = None

    @property
    def n_transitions(self) -> int:
        return self.storage.episodes.n_steps

    def update(self, transitions: Transitions, on_policy: bool | str = False) -> None:
        """Continue the stream. Bad input raises, and changes nothing.

        :param on_policy: True, or a target's name, if that target as it is now chose these actions. It then
            needs no ``behavior_log_probs``
        """
        if not isinstance(transitions, Transitions):
            raise TypeError(f"transitions must be a Transitions, got {type(transitions).__name__}")
        if transitions.timed_out is not None and self.settings.gamma < 1:
            raise ValueError("timed_out needs gamma=1: a discounted sum runs on past a time limit")
        steps = transitions.checked(self.observation_space, self.action_space)
        if not len(steps):
            return
        if self.settings.metric != metrics.REWARD:
            measured = metrics.measured(self.settings.metric, transitions)
            steps = replace(steps, rewards=measured.astype(np.float64))
            self.storage.episodes.endings.counts_events |= measured.dtype == bool
        if transitions.groups is not None and self.settings.scheme.is_path:
            raise ValueError("groups have no place in a path's time order; use interval='plugin' or the default")
        if self.settings.features is not None:
            finite("features", user_features(self._target(None), steps.observations[:8]))
        if on_policy:
            actor = self._target(on_policy if isinstance(on_policy, str) else None)
            steps = replace(steps, actors=np.broadcast_to(actor.stamp(), len(steps)))
            if self.storage.counts is not None and transitions.behavior_log_probs is None and actor.policy.markov:
                log_probs = actor.log_probs(steps.observations, steps.actions, Context(steps.masks))
                if np.isinf(log_probs).any():
                    raise ValueError(f"on_policy: {actor.name!r} would never take some of these actions")
                steps = replace(steps, log_probs=log_probs)
        with np.errstate(all="ignore"):
            if self.settings.time_limit is None and not transitions.from_a_file:
                look_for_reset_rows(steps, self.storage.window, self.storage.episodes)
            self.storage.add(steps, list(self.targets.values()), self.return_recorder)
        self.storage.episodes.endings.note(transitions.from_a_file, transitions.remarks)

    def restart(self, mid_episode: bool = False) -> None:
        """Cut every running episode short. The next rows begin new ones, unless ``mid_episode``."""
        self.storage.episodes.restart(mid_episode)

    def forget(self) -> None:
        """Drop all the data. The episodes under way do not count as starts."""
        old, counts = self.storage, self.storage.counts
        self.storage = Storage(
            list(self.targets.values()), counts and CountsEstimator(counts.n_states, counts.n_actions, counts.weights)
        )
        self.storage.first_stamps = old.first_stamps
        self.restart(mid_episode=True)

    def estimate(
        self, name: str | None = None, *, start_states: Batch = None, start_distribution: ArrayLike | None = None
    ) -> Estimate:
        """Estimate a target's value from all the data so far. Given no name, it is the first target's.

        :param start_states: Observations to start from, in place of the data's own starts
        :param start_distribution: The chance of each of those; without them, of every state of a finite space
        """
        target, start = self._target(name), self.start(start_states, start_distribution)
        if start is None:
            return self.estimates([target.name])[target.name]
        with Snapshot.of(self.storage) as snapshot:
            return self.describe(target.name, chosen_fit(snapshot, target, start))

    def estimates(self, names: Iterable[str] | None = None, *, with_gaps: bool = False) -> Estimates:
        """Estimate the values of these targets, or of all.

        :param with_gaps: On finite spaces, list what each target needs and the data lack, and its Q-table's ties
        """
        wanted = [self._target(name) for name in (self.targets if names is None else names)]
        with Snapshot.of(self.storage) as snapshot:
            estimates = self._estimates(snapshot, wanted)
            for target in wanted:
                counted = with_gaps and snapshot.is_counted(target) and snapshot.counts
                values = counted and counted.values(target, snapshot.data)
                gaps = Gaps.of(values) if values else Gaps()
                estimates[target.name] = replace(
                    estimates[target.name].remarking(str(gaps)),
                    missing_pairs=gaps.missing_pairs,
                    policy_on_data=policy_on_data(snapshot, target),
                )
        return estimates

    def report(self, names: Iterable[str]) -> Estimates:
        """Give the estimates for a report in training. From the second on, they allow for a change in the env.

        After a change that is beyond doubt, the earlier steps are dropped for good. The allowance is right only to
        first order around the pooled estimate, which would stay far off for a long time.
        """
        wanted = [self._target(name) for name in names]
        self.storage.note_report()
        with self.storage.model.learning(), Snapshot.of(self.storage) as snapshot:
            estimates = self._estimates(snapshot, wanted)
            if not snapshot.data.steps_since_changes:
                return estimates
            self.storage.keep_only(min(snapshot.data.steps_since_changes), list(self.targets.values()))
            with Snapshot.of(self.storage) as since_the_change:
                return self._estimates(since_the_change, wanted)

    def assume(self, markov: bool, stationary: bool) -> None:
        """Change these two settings, for the data so far and those to come."""
        self.settings = replace(self.settings, markov=markov, stationary=stationary)
        self.targets = {name: replace(target, settings=self.settings) for name, target in self.targets.items()}

    def state_values(self, states: Batch, name: str | None = None) -> list[Estimate]:
        """Estimate the value of each state. The intervals hold one at a time, not all at once."""
        packed = spaces.pack("states", self.observation_space, states)
        target = self._target(name)
        starts = [Start(packed[i : i + 1], np.ones(1)) for i in range(len(packed))]
        with Snapshot.of(self.storage) as snapshot:
            return [self.describe(target.name, chosen_fit(snapshot, target, start)) for start in starts]

    def ensemble(self, name: str | None = None) -> torch.Tensor:
        """Give the bootstrap replicates of θ, (n_bootstrap, d). On finite spaces θ is the value of each state."""
        if not self.settings.scheme.has_ensemble:
            raise ValueError(f"interval={self.settings.interval!r} keeps no ensemble")
        target = self._target(name)
        with Snapshot.of(self.storage) as snapshot:
            if reason_for_no_fit(snapshot, target):
                return torch.zeros(target.weights.n_columns, 0, dtype=torch.float64, device=self.settings.device)
            return snapshot.solution(snapshot.kinds(target)[0], target).ensemble().replicates.to(self.settings.device)

    def _target(self, name: str | None) -> Target:
        if name is not None and name not in self.targets:
            raise ValueError(f"name must be one of the targets, {list(self.targets)}, got {name!r}")
        return next(iter(self.targets.values())) if name is None else self.targets[name]

    def start(self, states: Batch, distribution: ArrayLike | None) -> Start | None:
        """Check a start distribution that the user has given. None stands for the data's own."""
        if states is None and distribution is None:
            return None
        if states is not None:
            packed = spaces.pack("start_states", self.observation_space, states)
        elif self.storage.counts is not None:
            packed = spaces.from_indices(self.observation_space, np.arange(self.storage.counts.n_states))
        else:
            raise ValueError("start_distribution needs start_states, unless the spaces are finite")
        chances = np.ones(len(packed)) / max(len(packed), 1) if distribution is None else distribution
        chances = distributions("start_distribution", chances)
        if chances.shape != (len(packed),):
            raise ValueError(f"start_distribution must have shape ({len(packed)},), got {chances.shape}")
        return Start(packed[chances > 0], chances[chances > 0])

    def _estimates(self, snapshot: Snapshot, wanted: list[Target]) -> Estimates:
        estimates = Estimates()
        for target in wanted:
            estimates[target.name] = self.describe(target.name, chosen_fit(snapshot, target))
            snapshot.release(target)
        return estimates

    def describe(self, name: str, fit: Fit) -> Estimate:
        """Turn a fit into an estimate under this evaluator's settings."""
        counts = self.storage.counts
        caveats = list(filter(None, [self.targets[name].policy.caveat]))
        if self.storage.lacks_probabilities and self.targets[name].policy.markov:
            caveats.append(_UNCONFOUNDED)
        if counts is not None and counts.n_skipped and fit.estimator == Kind.COUNTS:
            caveats.append(f"The table of counts is full, and left out the last {counts.n_skipped:,} transitions.")
        if n_forgotten := self.storage.n_forgotten:
            caveats.append(f"The env appears to have changed, so the first {n_forgotten:,} transitions are left out.")
        if n_cut := self.storage.episodes.endings.n_taken_for_limit:
            caveats.append(f"The {n_cut:,} ends at the horizon were taken for the time limit.")
        if self.storage.episodes.endings.counts_events and fit.value == 0 and not fit.refusal:
            caveats.append(NEVER_HAPPENED)
        caveats += self.storage.episodes.endings.caveats(counts, self.settings)
        fit = within_range(fit, self.settings, self.storage.episodes)
        return Estimate.of(fit, name, self.settings, self.n_transitions, " ".join(caveats) or None)

    def summary(self) -> "Evaluator":
        """Make a copy with counts and sums but no transitions, for the targets as they are now. See ``merge``."""
        summary = copy.copy(self)
        summary.storage = summarize(self.storage, list(self.targets.values()))
        return summary

    def save(self, path: AnyPath) -> None:
        """Write one file, atomically. It holds tabular targets, but no models and no functions.

        It also holds the latest transitions. Where those must not leave, save the ``summary()`` instead.
        """
        files.write(path, "Evaluator", self.state())

    @classmethod
    def load(
        cls,
        path: AnyPath,
        target: Targets | None = None,
        features: Features | None = None,
        metric: Metric | None = None,
    ) -> "Evaluator":
        """Continue from a saved evaluator. No code from the file is run.

        :param target: The targets that the file cannot hold, as they were given at first
        :param features: The function for features, if there was one
        :param metric: The metric, if it was a function and more data are to come
        """
        return cls.from_state(files.read(path, "Evaluator"), target, features, metric)

    def state(self) -> dict[str, Any]:
        """Give everything that ``save`` writes."""
        return {
            "spaces": [self.observation_space, self.action_space],
            "settings": vars(self.settings)
            | {"features": self.settings.features is not None, "metric": metrics.saved_form(self.settings.metric)},
            "targets": {name: target.policy for name, target in self.targets.items()},
            "weights": self._target(None).weights,
            "storage": self.storage,
        }

    @classmethod
    def from_state(
        cls, state: dict[str, Any], target: Targets | None, features: Features | None, metric: Metric | None = None
    ) -> "Evaluator":
        """Continue from what ``state`` gave. The other arguments are those of ``load``."""
        policies = files.targets_again(state["targets"], target)
        observation_space, action_space = state["spaces"]
        evaluator = cls(
            observation_space, action_space, policies, **files.settings_again(state["settings"], features, metric)
        )
        evaluator.targets = {name: replace(t, weights=state["weights"]) for name, t in evaluator.targets.items()}
        evaluator.storage = state["storage"]
        make_missing_sums(evaluator.storage, list(evaluator.targets.values()))
        return evaluator
