"""Data for estimating an optimal value: every action has to be tried everywhere."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.core.transitions import Transitions
from sb3_obi.envs.tables import TransitionTable
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.optimal import Planner
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import Categorical, epsilon_greedy


def reachable_pairs(table: TransitionTable) -> Array:
    live = ~table.terminated & (table.chance > 0)
    edges = (table.pair[live] // table.n_actions, table.next_state[live])
    graph = sparse.csr_matrix((np.ones(live.sum()), edges), (table.n_states,) * 2)
    distances = csgraph.dijkstra(graph, indices=np.flatnonzero(table.start), min_only=True)
    return np.flatnonzero(np.repeat(np.isfinite(distances), table.n_actions))


def sample_pairs(table: TransitionTable, pairs: Array, n_steps: int, rng: np.random.Generator) -> Iterator[Transitions]:
    """One outcome of each pair in turn, round after round."""
    # Each pair's chances sum to one, so those of pair p run from p to p + 1.
    cumulative = np.cumsum(table.chance)
    last_row = np.searchsorted(table.pair, table.pair, side="right") - 1
    for first in range(0, n_steps, 2**16):
        pair = pairs[np.arange(first, min(first + 2**16, n_steps)) % len(pairs)]
        lowest = np.searchsorted(table.pair, pair)
        rows = np.clip(np.searchsorted(cumulative, pair + rng.random(len(pair))), lowest, last_row[lowest])
        states, actions = np.divmod(pair, table.n_actions)
        outcomes = (table.reward[rows], table.next_state[rows], table.terminated[rows])
        yield Transitions(states, actions, *outcomes, truncated=np.ones(len(pair), bool))


class Explorer(Policy):
    """Heads for the pairs that have been tried least, by planning in the fitted model. Uniform until it has one."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.scores = np.zeros((int(spaces.size(observation_space)), int(spaces.size(action_space))))

    def plan(self, counts: Counts) -> None:
        model = FittedModel(counts)
        novelty, untried_worth = 1 / (1 + model.pair_count), 10.0
        complete = model.by_state(np.ones(len(novelty))) == counts.n_actions
        q, _ = Planner(model, 0.98).best(novelty[model.pair], np.where(complete, -np.inf, untried_worth))
        self.scores[:] = np.inf
        self.scores[model.states[model.pair_state], model.pair_action] = q

    def _distribution(self, observations: Batch, context: Context) -> Categorical:
        states = spaces.to_indices(self.observation_space, spaces.pack("states", self.observation_space, observations))
        return Categorical([epsilon_greedy(self.scores[states], 0.3, "uniform", context.action_masks)])

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        return spaces.from_indices(self.action_space, self._distribution(observations, context).sample(rng)[:, 0])

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        return self._distribution(observations, context).log_prob(
            spaces.to_indices(self.action_space, actions)[:, None]
        )
