"""Feed an evaluator from a log."""

import copy
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.metrics import Metric, key_of
from sb3_obi.core.returns import Returns
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Policy
from sb3_obi.policies.conversion import PolicyLike
from sb3_obi.policies.tabular import ActionTable
from sb3_obi.runs.feeds import recorded_returns
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.opening import is_table, open_log, with_vocabulary

GivenSpaces = tuple[Space | None, Space | None]
_BY_ROW = (
    "an array or series of actions must have one for each state, but this has one for each row of the log; "
    "make it a column, and pass Column(name)"
)
_CONTINUOUS = "The actions are taken as continuous. If they are labels, such as ids, make their column categorical."
_ESTIMATED = (
    "The chances of the actions taken were estimated by propensity_model, from other episodes. This assumes that they "
    "depended only on the observations, and that the classifier has them right."
)


def layout_for(sources: Sequence[Any], layout: Layout, metric: Metric) -> Layout:
    """Returns the layout with the tables' vocabulary, and with the column that the metric names, if it names one."""
    if (key := key_of(metric)) and all(map(is_table, sources)):
        layout = replace(layout, renamed={**layout.renamed, "metric": key})
    return with_vocabulary(sources, layout)


class LogFeed:
    """Feeds an evaluator from the first of ``sources``. Spaces that must be inferred are inferred from them all.

    ``log_probs`` may be set to an estimate of the behaviour's log-probability at each step. Those estimates are used
    where the log has none of its own.

    :param n_steps: The most steps to read, or None for the whole log
    :param spaces: The observation and action spaces that the user gave, each of which may be None
    """

    n_episodes = None

    def __init__(self, sources: Sequence[Any], layout: Layout, n_steps: int | None, spaces: GivenSpaces) -> None:
        self.sources = sources
        self.layout = layout
        self.given_spaces = spaces
        self.log = open_log(sources[0], layout)
        self.limit = n_steps or sys.maxsize
        self.n_rows = self.log.n_rows if n_steps is None else min(n_steps, self.log.n_rows or n_steps)
        self.limits = {"horizon": self.log.time_limit}
        self.caveat: str | None = None
        self.log_probs: Array | None = None
        self.guessed_actions: Space | None = None

    def reading(self, advice: tuple[str, ...]) -> "LogFeed":
        """Returns a feed of the same log, with these columns as the second part of each observation."""
        feed = copy.copy(self)
        feed.layout = replace(self.layout, advice=(advice, *self.layout.advice), reads_advice=True)
        feed.log = open_log(self.sources[0], feed.layout)
        return feed

    def open(self, given: Mapping[str, PolicyLike]) -> dict[str, Policy]:
        """Returns the targets as policies that know the log's column names and words."""
        for policy in given.values():
            table: Any = getattr(policy, "frame", policy)
            if hasattr(table, "reindex") and table.index.names == [None] and len(table) == self._n_rows():
                raise ValueError(_BY_ROW)
        return {name: conversion.for_log("target", policy, self.layout.vocabulary) for name, policy in given.items()}

    @cached_property
    def _inferred(self) -> tuple[Space, Space, int]:
        """The least spaces that hold the log, and its number of rows."""
        # This imports pandas, which a job without a log should not wait for.
        from sb3_obi.sources.logs.survey import inferred_spaces

        return inferred_spaces(self.sources, self.layout)

    def _n_rows(self) -> int:
        return self.log.n_rows or self._inferred[2]

    def spaces(self, policies: Mapping[str, Policy]) -> tuple[Space, Space]:
        """Returns the spaces that the user gave, or else the log's own, a target's, or the least that hold the log."""
        observation_space, action_space = self.given_spaces
        if observation_space is None or action_space is None:
            known = self.log.spaces or next(filter(None, (policy.spaces for policy in policies.values())), None)
            known = known or self._widened([p.actions for p in policies.values() if isinstance(p, ActionTable)])
            observation_space = known[0] if observation_space is None else observation_space
            action_space = known[1] if action_space is None else action_space
        return observation_space, action_space

    def _widened(self, tables: list[Array]) -> tuple[Space, Space]:
        """Returns the inferred spaces, widened to hold the states and actions of targets that are arrays."""
        states, actions, n_rows = self._inferred
        for table in tables:
            if len(table) == n_rows and states != Discrete(n_rows):
                raise ValueError(_BY_ROW)
            if isinstance(states, Discrete) and isinstance(actions, Discrete) and not (states.start or actions.start):
                states, actions = Discrete(max(int(states.n), len(table))), Discrete(max(actions.n, table.max() + 1))
        self.guessed_actions = actions
        return states, actions

    def caveat_for(self, evaluator: Evaluator) -> str | None:
        """Returns what the evaluator's estimates should say about how the log was read."""
        guessed = evaluator.action_space is self.guessed_actions and isinstance(evaluator.action_space, Box)
        matters = guessed and any(target.policy.markov for target in evaluator.targets.values())
        return " ".join(filter(None, (self.caveat, _CONTINUOUS * matters))) or None

    def returns(self, evaluator: Evaluator, name: str) -> Returns | None:
        return recorded_returns(evaluator, name, None, None)

    def batches(self, observation_space: Space, action_space: Space) -> Iterator[Transitions]:
        """Yields the log's batches up to the limit on steps, with any estimated probabilities filled in."""
        n_done = 0
        for batch in self.log.batches(observation_space, action_space):
            if is_cut := len(batch) > self.limit - n_done:
                batch = batch[: self.limit - n_done]
                self.caveat = "Only the log's first rows were used."
            if self.log_probs is not None and len(batch):
                batch = _with_estimates(batch, self.log_probs[n_done : n_done + len(batch)])
            n_done += len(batch)
            yield batch
            if is_cut:
                return

    def run(self, evaluator: Evaluator) -> Generator[None, None, None]:
        """Updates the evaluator with each batch, and yields after each."""
        evaluator.restart(self.log.mid_episode)
        settings, endings = evaluator.settings, evaluator.storage.episodes.endings
        limit = self.log.time_limit
        for transitions in self.batches(evaluator.observation_space, evaluator.action_space):
            evaluator.update(transitions)
            if settings.gamma == 1 and limit and settings.horizon == limit < endings.oldest:
                raise ValueError(
                    f"the log states a time limit of {limit:,} steps, but an episode has {endings.oldest:,}; "
                    "pass the real limit as horizon= or --horizon"
                )
            yield


def _with_estimates(batch: Transitions, estimates: Array) -> Transitions:
    """Returns the batch with estimated log-probabilities in place of those that it lacks."""
    own: Any = np.ma.masked_array(estimates, True) if batch.behavior_log_probs is None else batch.behavior_log_probs
    unknown = np.ma.getmaskarray(own)
    log_probs = np.where(unknown, estimates, np.ma.filled(own, 0))
    return replace(batch, behavior_log_probs=log_probs, remarks=batch.remarks + (_ESTIMATED,) * bool(unknown.any()))
