"""Estimate the optimal value of an env with finite spaces, from data in which every action is tried everywhere."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, check_choice, check_count, check_real
from sb3_obi.common.spaces import Batch, Space
from sb3_obi.core.estimate import NO_GAIN, Estimate
from sb3_obi.core.guards import Fit, Include, Unbounded
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.envs.tables import TransitionTable
from sb3_obi.estimators.counts.averaged_q import AveragedQ
from sb3_obi.estimators.counts.fitted_model import FittedModel
from sb3_obi.estimators.counts.optimal import OptimalSolution, Planner
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.evaluator.choice import chosen_fit
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.step_sizes import Polynomial, StepSize
from sb3_obi.policies.base import NO_CONTEXT, Context, Policy
from sb3_obi.policies.distributions import Categorical, epsilon_greedy
from sb3_obi.runs.feeds import LONGEST_TURN, REFIT_GROWTH
from sb3_obi.sources.live import environments, raw
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.rollout import roll_out

_EXPLORER_EPSILON = 0.3
"""The explorer acts at random this often, which frees it from a plan that has gone stale."""
_EXPLORER_GAMMA = 0.98
"""The discount of its plans, so that it looks about fifty steps ahead."""
_UNTRIED_WORTH = 10.0
"""What a state with an untried action is worth to it: twenty times the most that a tried action earns."""
_NOT_ARRIVED = "Widened to hold the fitted model's interval: Q-learning may not have converged, and ties mislead it."


@dataclass(frozen=True, eq=False, repr=False)
class OptimalValue(Estimate):
    """An estimate of the optimal value.

    :param q_value: ``q_value(state, action)`` estimates one entry of Q*. Its intervals hold one at a time
    """

    q_value: Callable[[int, int], Estimate] = field(kw_only=True, repr=False)


def optimal_value(
    env: AnyEnv,
    gamma: float = 0.99,
    n_steps: int = 500_000,
    seed: int | None = 0,
    *,
    method: str = "model",
    step_size: StepSize | None = None,
    n_bootstrap: int = 200,
    confidence_level: float = 0.95,
) -> OptimalValue:
    """Estimate the best value that any policy has, in an env with finite spaces.

    >>> 0.542 in optimal_value(LAKE, n_steps=20_000)
    True

    :param n_steps: The number of transitions to sample, whatever the method
    :param method: "model" solves the fitted model; it samples all pairs equally if the env has a table ``P``, and
        otherwise explores. "synchronous" and "trajectory" are averaged Q-learning with random scaling, on samples of
        the table and along the episodes of a uniformly random policy
    :param step_size: The step size of Q-learning, by each pair's own visits. Its burn-in counts all steps. By default
        it is ``Polynomial(1, 0.6)``
    :param n_bootstrap: The number of replicates of the fitted model, which every method needs
    """
    check_count("n_steps", n_steps, 1)
    check_real("gamma", gamma, lambda x: 0 <= x < 1, "at least 0 and below 1")
    check_choice("method", method, ("model", "synchronous", "trajectory"))
    if step_size is not None:
        if method == "model" or not isinstance(step_size, StepSize) or step_size.extrapolate:
            raise ValueError(
                "step_size must be a plain Polynomial or Constant, with method 'synchronous' or 'trajectory'"
            )
        if step_size(np.ones(1))[0] > 1 or step_size.burn_in >= n_steps:
            raise ValueError("step_size must not exceed 1 for Q-learning, and its burn_in must be below n_steps")
    check_count("n_bootstrap", n_bootstrap, 2)
    vec_env = environments.vectorized("env", env)
    table = None if method == "trajectory" else environments.table_of(vec_env, np.random.default_rng(seed))
    if table is None and method == "synchronous":
        raise ValueError("method='synchronous' needs a table `P` of what the agent observes; try method='trajectory'")
    both = raw.observation_space(vec_env), vec_env.action_space
    evaluator = Evaluator(
        *both, "optimal", seed=seed, gamma=gamma, n_bootstrap=n_bootstrap, confidence_level=confidence_level
    )
    explorer = Explorer(*both)
    rng = np.random.default_rng(seed)
    if table is None:
        n_pairs = 1
        batches = roll_out(
            explorer, vec_env, n_steps, evaluator.settings, rng, scored=False, masked=False, batch_size=1024
        )
    else:
        pairs = np.flatnonzero(table.reached(np.ones_like(explorer.scores)).repeat(table.n_actions))
        n_pairs = len(pairs)
        batches = _sample_pairs(table, pairs, n_steps, rng)
    learner = None
    if method != "model":
        learner = AveragedQ(*explorer.scores.shape, gamma, step_size or Polynomial(1, 0.6), n_pairs)

    next_plan = 0.0
    with closing(batches):
        for transitions in batches:
            evaluator.update(transitions)
            if learner:
                steps = transitions.checked(*both)
                states, actions, next_states, terminated = steps.indices(*both)
                learner.update(states, actions, steps.rewards, next_states, terminated)
            elif table is None and evaluator.storage.counts and evaluator.n_transitions > next_plan:
                next_plan = REFIT_GROWTH * evaluator.n_transitions
                explorer.plan(evaluator.storage.counts)
    environments.close_if_made(env, vec_env)
    return _result(evaluator, table, learner, method)


def _sample_pairs(
    table: TransitionTable, pairs: Array, n_steps: int, rng: np.random.Generator
) -> Generator[Transitions, None, None]:
    """Yield batches that hold one sampled outcome of each state and action in turn, over and over."""
    # The chances of each pair sum to one, so those of pair p run from p to p + 1.
    cumulative = np.cumsum(table.chance)
    first_row = np.searchsorted(table.pair, np.arange(table.pair[-1] + 2))
    for first in range(0, n_steps, LONGEST_TURN):
        pair = pairs[np.arange(first, min(first + LONGEST_TURN, n_steps)) % len(pairs)]
        rows = np.searchsorted(cumulative, pair + rng.random(len(pair))).clip(first_row[pair], first_row[pair + 1] - 1)
        states, actions = np.divmod(pair, table.n_actions)
        outcomes = table.reward[rows], table.next_state[rows], table.terminated[rows]
        yield Transitions(states, actions, *outcomes, truncated=np.ones(len(pair), bool))


class Explorer(Policy):
    """A policy that heads for the states and actions that have been tried least. It is uniform until it has a plan."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.scores = np.zeros((int(spaces.size(observation_space)), int(spaces.size(action_space))))

    def plan(self, counts: Counts) -> None:
        """Solve the fitted model for a reward of 1 / (1 + n) for an action that has been tried n times."""
        model = FittedModel(counts)
        novelty = 1 / (1 + model.pair_count)
        complete = model.by_state(np.ones_like(novelty)) == counts.n_actions
        q, _ = Planner(model, _EXPLORER_GAMMA).best(novelty[model.pair], np.where(complete, -np.inf, _UNTRIED_WORTH))
        self.scores[:] = np.inf
        self.scores[model.states[model.pair_state], model.pair_action] = q

    def _distribution(self, observations: Batch) -> Categorical:
        states = spaces.to_indices(self.observation_space, spaces.pack("states", self.observation_space, observations))
        return Categorical([epsilon_greedy(self.scores[states], _EXPLORER_EPSILON, "uniform")])

    def sample(self, observations: Batch, rng: np.random.Generator, context: Context = NO_CONTEXT) -> Array:
        return spaces.from_indices(self.action_space, self._distribution(observations).sample(rng)[:, 0])

    def log_prob(self, observations: Batch, actions: Array, context: Context = NO_CONTEXT) -> Array:
        return self._distribution(observations).log_prob(spaces.to_indices(self.action_space, actions)[:, None])


def _result(
    evaluator: Evaluator, table: TransitionTable | None, learner: AveragedQ | None, method: str
) -> OptimalValue:
    """Solve the fitted model, and return its estimate of the optimal value, or Q-learning's if that ran."""
    snapshot = Snapshot(evaluator.storage)
    target = evaluator.targets["optimal"]
    assert snapshot.counts is not None
    solution = snapshot.counts.optimum(target, snapshot.data)
    start = evaluator.start(None, None if table is None else table.start)
    with np.errstate(all="ignore"):
        of_model = evaluator.describe("optimal", chosen_fit(snapshot, target, start))
    caveat = None if table is None else "From samples of the env's table `P`."
    of_model = replace(of_model, method=method, gain=NO_GAIN, caveat=caveat)
    q_values = _QValues(of_model, solution, learner)
    estimate = q_values.by_learner(of_model, (solution.model.states, -1), solution.greedy.start_vector(start)[0])
    return OptimalValue(**vars(estimate), q_value=q_values.estimate)


class _QValues:
    """Estimates entries of Q*, from the fitted model or from Q-learning.

    :param whole: The fitted model's estimate of the optimal value
    """

    def __init__(self, whole: Estimate, solution: OptimalSolution, learner: AveragedQ | None) -> None:
        self.whole = whole
        self.solution = solution
        self.shape = solution.model.counts.n_states, solution.model.counts.n_actions
        self.learnt = (repr(learner.step_size), learner.ensemble()) if learner else None

    def estimate(self, state: int, action: int) -> Estimate:
        check_count("state", state, 0, self.shape[0] - 1)
        check_count("action", action, 0, self.shape[1] - 1)
        refusals = (guard for guard in self.whole.fit.guards if isinstance(guard, Unbounded))
        with np.errstate(all="ignore"):
            fit = self.solution.q_fit(state, action).guarded(*refusals)
        of_model = replace(self.whole, target=f"Q*({state}, {action})").restated(fit=fit)
        return self.by_learner(of_model, (state, action), 1)

    def by_learner(self, of_model: Estimate, entries: tuple[Any, int], weights: Array | float) -> Estimate:
        """Return Q-learning's estimate of the same quantity, widened to hold the model's, if Q-learning ran.

        :param entries: The rows and the column of its table that are summed with these weights. The last column is V
        """
        if self.learnt is None:
            return of_model
        gain, ensemble = self.learnt
        table = np.zeros(np.add(self.shape, (0, 1)))
        table[entries] = weights
        value, deviations = ensemble.project(table.ravel())
        guard = Include(Interval(of_model.lower, of_model.upper), _NOT_ARRIVED)
        progress = {"distance_to_go": of_model.value - value, **self.solution.objectives(ensemble.theta.numpy())}
        fit = Fit(value, deviations, np.inf, (guard,), of_model.diagnostics | progress)
        fit = fit if of_model.bounded else fit.refusing(str(of_model.note))
        return replace(of_model, interval="random_scaling", gain=gain).restated(fit=fit)
