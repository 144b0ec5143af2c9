"""What a target needs and the data lack."""

from dataclasses import dataclass

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.core.estimate import MissingPair
from sb3_obi.estimators.counts.tabular import TabularSolution, target_probabilities
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy


@dataclass(frozen=True)
class Gaps:
    """``tied_states`` are those that the target reaches and where its Q-table's choice is only a tie. In
    ``blank_states`` it has no action at all."""

    missing_pairs: tuple[MissingPair, ...] = ()
    tied_states: tuple[int, ...] = ()
    blank_states: tuple[int, ...] = ()

    @classmethod
    def of(cls, solution: TabularSolution) -> "Gaps":
        model, policy = solution.model, solution.target.policy
        if not len(model.start_state):
            return cls()
        visits = solution.visits
        reached = np.flatnonzero((visits > 1e-12) & (model.states < model.counts.n_states))
        states = model.states[reached]
        n_actions = int(spaces.size(solution.target.action_space))
        pairs = np.repeat(states, n_actions), np.tile(np.arange(n_actions), len(states))
        weights = np.zeros((len(model.states), n_actions))
        weights[reached] = target_probabilities(model, solution.target, *pairs).reshape(-1, n_actions)
        blank = states[~weights[reached].any(axis=1) & (model.visits[reached] > 0)]
        weights[model.pair_state, model.pair_action] = 0
        weights = (weights * visits[:, None])[reached]

        tied = np.zeros(weights.shape, bool)
        if isinstance(policy, EpsilonGreedy) and policy.model is None:
            best = policy.q_table[states] == policy.q_table[states].max(axis=1, keepdims=True)
            tied = best & (best.sum(axis=1, keepdims=True) > 1)
        order = np.argsort(-weights, axis=None, kind="stable")[: np.count_nonzero(weights > 0)]
        missing = (
            MissingPair(int(states[row]), int(action), float(weights[row, action]), bool(tied[row, action]))
            for row, action in zip(*np.divmod(order, n_actions), strict=True)
        )
        return cls(tuple(missing), tuple(states[tied.any(axis=1)].tolist()), tuple(blank.tolist()))

    def __str__(self) -> str:
        sentences = []
        if self.missing_pairs:
            listed = _few([f"({p.state}, {p.action}{', a tie' if p.tie else ''})" for p in self.missing_pairs[:4]])
            count = len(self.missing_pairs)
            sentences.append(f"The data lack {count:,} of the (state, action) pairs that the target needs: {listed}.")
        if self.tied_states:
            count = len(self.tied_states)
            listed = _few([str(state) for state in self.tied_states[:4]])
            sentences.append(f"The Q-table's choice is only a tie in {count:,} of the states it reaches: {listed}.")
        if self.blank_states:
            listed = _few([str(state) for state in self.blank_states[:4]])
            sentences.append(
                f"The target has no action in {len(self.blank_states):,} of the states it reaches: {listed}."
            )
        return " ".join(sentences)


def _few(items: list[str]) -> str:
    return ", ".join(items[:3]) + (" and more" if len(items) > 3 else "")
