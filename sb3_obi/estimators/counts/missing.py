"""What a target needs and the data lack."""

from dataclasses import dataclass

import numpy as np

from sb3_obi.core.estimate import MissingPair
from sb3_obi.estimators.counts.tabular import TabularSolution, target_table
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
        n_actions = solution.target.n_actions
        weights = target_table(model, solution.target, states)
        blank = states[~weights.any(axis=1) & (model.visits[reached] > 0)]
        tried = np.isin(model.pair_state, reached)
        weights[np.searchsorted(reached, model.pair_state[tried]), model.pair_action[tried]] = 0
        weights *= visits[reached, None]
        tied = np.zeros(weights.shape, bool)
        if isinstance(policy, EpsilonGreedy) and policy.model is None:
            best = policy.q_table[states] == policy.q_table[states].max(axis=1, keepdims=True)
            tied = best & (best.sum(axis=1, keepdims=True) > 1)
        needed = np.flatnonzero(weights > 0)
        order = needed[np.argsort(-weights.ravel()[needed], kind="stable")]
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
