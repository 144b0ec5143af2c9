"""Lists of the states and actions that a target needs and the data lack."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3_obi.core.estimate import MissingPair
from sb3_obi.estimators.counts.fitted_model import ROUNDING
from sb3_obi.estimators.counts.tabular import TabularSolution, target_table
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy


@dataclass(frozen=True)
class Gaps:
    """The gaps in the data or in a target, for the user to read.

    :param missing_pairs: The untried pairs that the target would take, with the most visited first
    :param tied_states: The states that it reaches where several actions of its Q-table tie for the best
    :param blank_states: The states that it reaches where it has no action at all
    """

    missing_pairs: tuple[MissingPair, ...] = ()
    tied_states: tuple[int, ...] = ()
    blank_states: tuple[int, ...] = ()

    @classmethod
    def of(cls, solution: TabularSolution) -> "Gaps":
        """Find the gaps that the target meets from the data's own starts."""
        model, policy = solution.model, solution.target.policy
        if not len(model.start_state):
            return cls()
        reached = np.flatnonzero((solution.visits > ROUNDING) & (model.states < model.counts.n_states))
        states = model.states[reached]
        weights = target_table(model, solution.target, states)
        blank = states[~weights.any(axis=1) & (model.visits[reached] > 0)]
        tried = np.isin(model.pair_state, reached)
        weights[np.searchsorted(reached, model.pair_state[tried]), model.pair_action[tried]] = 0
        weights *= solution.visits[reached, None]
        tied = np.zeros(weights.shape, bool)
        if isinstance(policy, EpsilonGreedy) and policy.model is None:
            best = policy.q_table[states] == policy.q_table[states].max(axis=1, keepdims=True)
            tied = best & (best.sum(axis=1, keepdims=True) > 1)
        rows, actions = np.nonzero(weights > 0)
        columns = (states[rows], actions, weights[rows, actions], tied[rows, actions])
        missing = sorted(map(MissingPair, *(column.tolist() for column in columns)), key=lambda pair: -pair.weight)
        return cls(tuple(missing), tuple(states[tied.any(axis=1)].tolist()), tuple(blank.tolist()))

    def __str__(self) -> str:
        pairs = [f"({pair.state}, {pair.action}{', a tie' if pair.tie else ''})" for pair in self.missing_pairs]
        findings = {
            "The data lack {:,} of the (state, action) pairs that the target needs: {}.": pairs,
            "The Q-table's choice is only a tie in {:,} of the states it reaches: {}.": self.tied_states,
            "The target has no action in {:,} of the states it reaches: {}.": self.blank_states,
        }
        return " ".join(sentence.format(len(items), _few(items)) for sentence, items in findings.items() if items)


def _few(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:3])) + (" and more" if len(items) > 3 else "")
