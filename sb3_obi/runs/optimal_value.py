"""The optimal value of an env, with an interval."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, check_choice, check_count, check_real
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Fit, Include, Unbounded
from sb3_obi.core.transitions import Transitions
from sb3_obi.envs.tables import TransitionTable
from sb3_obi.estimators.counts.averaged_q import AveragedQ
from sb3_obi.evaluator.choice import chosen_fit
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.step_sizes import Polynomial, StepSize
from sb3_obi.runs.exploring import Explorer, reachable_pairs, sample_pairs
from sb3_obi.sources.live import environments, raw
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.rollout import roll_out

_NOT_ARRIVED = "Widened to hold the fitted model's interval: Q-learning may not have converged, and ties mislead it."


@dataclass(frozen=True, eq=False)
class OptimalValue(Estimate):
    """``q_value(state, action)`` estimates an entry of Q*. The intervals hold one at a time."""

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
    """The best value that any policy has, in an env with finite spaces.

    >>> 0.542 in optimal_value(LAKE, n_steps=20_000)
    True

    :param n_steps: The transitions sampled, in every mode
    :param method: "model" solves the fitted model; it samples all pairs equally if the env has a table ``P``, and
        otherwise explores. "synchronous" and "trajectory" are averaged Q-learning with random scaling, on samples of
        the table and along the episodes of a uniformly random policy
    :param step_size: For Q-learning, by each pair's own visits; its burn-in counts all steps. By default
        ``Polynomial(1, 0.6)``
    :param n_bootstrap: For the fitted model, which every method needs
    """
    check_count("n_steps", n_steps, 1)
    check_real("gamma", gamma, lambda x: 0 <= x < 1, "at least 0 and below 1")
    check_choice("method", method, ("model", "synchronous", "trajectory"))
    if step_size is not None and (method == "model" or not isinstance(step_size, StepSize) or step_size.extrapolate):
        raise ValueError("step_size must be a plain Polynomial or Constant, with method 'synchronous' or 'trajectory'")
    if step_size is not None and (step_size(np.ones(1))[0] > 1 or step_size.burn_in >= n_steps):
        raise ValueError("step_size must not exceed 1 for Q-learning, and its burn_in must be below n_steps")
    check_count("n_bootstrap", n_bootstrap, 2)
    vec_env = environments.vectorized("env", env)
    table = environments.table_of(vec_env, np.random.default_rng(seed)) if method != "trajectory" else None
    if table is None and method == "synchronous":
        raise ValueError("method='synchronous' needs a table `P` of what the agent observes; try method='trajectory'")
    both_spaces = (raw.observation_space(vec_env), vec_env.action_space)
    rng = np.random.default_rng(seed)
    settings: dict[str, Any] = {"gamma": gamma, "n_bootstrap": n_bootstrap, "confidence_level": confidence_level}
    evaluator = Evaluator(*both_spaces, "optimal", seed=seed, **settings)
    n_states, n_actions = (int(spaces.size(space)) for space in both_spaces)
    pairs = np.zeros(1) if table is None else reachable_pairs(table)
    learner = (
        None
        if method == "model"
        else AveragedQ(n_states, n_actions, gamma, step_size or Polynomial(1, 0.6), len(pairs))
    )

    explorer = Explorer(*both_spaces)
    if table is not None:
        _feed(evaluator, sample_pairs(table, pairs, n_steps, rng), learner, None)
    else:
        options: dict[str, Any] = {"scored": False, "masked": False, "batch_size": 1024}
        with closing(roll_out(explorer, vec_env, n_steps, evaluator.settings, rng, **options)) as batches:
            _feed(evaluator, batches, learner, explorer if learner is None else None)
    environments.close_if_made(env, vec_env)
    return _result(evaluator, table, learner, method)


def _feed(
    evaluator: Evaluator, batches: Iterator[Transitions], learner: AveragedQ | None, explorer: Explorer | None
) -> None:
    planned_at = 0
    for transitions in batches:
        evaluator.update(transitions)
        if learner is not None:
            steps = transitions.checked(evaluator.observation_space, evaluator.action_space)
            states, actions, next_states, terminated = steps.indices(
                evaluator.observation_space, evaluator.action_space
            )
            learner.update(states, actions, steps.rewards, next_states, terminated)
        if explorer is not None and evaluator.storage.counts and evaluator.n_transitions > 1.05 * planned_at:
            planned_at = evaluator.n_transitions
            explorer.plan(evaluator.storage.counts)


def _result(
    evaluator: Evaluator, table: TransitionTable | None, learner: AveragedQ | None, method: str
) -> OptimalValue:
    snapshot = Snapshot(evaluator.storage)
    target = evaluator.targets["optimal"]
    assert snapshot.counts is not None
    solution = snapshot.counts.optimum(target, snapshot.data)
    start = evaluator.start(None, None if table is None else table.start)
    caveat = None if table is None else "From samples of the env's table `P`."
    with np.errstate(all="ignore"):
        whole = replace(
            evaluator.describe("optimal", chosen_fit(snapshot, target, start)), method=method, caveat=caveat
        )
    n_states, n_actions = solution.model.counts.n_states, solution.model.counts.n_actions
    ensemble = None if learner is None else learner.ensemble()

    def from_learner(of_model: Estimate, weights: Array) -> Estimate:
        if learner is None or ensemble is None:
            return of_model
        value, deviations = ensemble.project(weights.ravel())
        guard = Include(Interval(of_model.lower, of_model.upper), _NOT_ARRIVED)
        progress = {"distance_to_go": of_model.value - value, **solution.objectives(ensemble.theta.numpy())}
        diagnostics = of_model.diagnostics | progress
        fit = Fit(
            value, deviations, np.inf, (guard if of_model.bounded else Unbounded(str(of_model.note)),), diagnostics
        )
        return replace(of_model, interval="random_scaling", gain=repr(learner.step_size)).restated(fit=fit)

    def q_value(state: int, action: int) -> Estimate:
        check_count("state", state, 0, n_states - 1)
        check_count("action", action, 0, n_actions - 1)
        weights = np.zeros((n_states, n_actions + 1))
        weights[state, action] = 1
        with np.errstate(all="ignore"):
            fit = solution.q_fit(state, action).guarded(*(g for g in whole.fit.guards if isinstance(g, Unbounded)))
        return from_learner(replace(whole, target=f"Q*({state}, {action})").restated(fit=fit), weights)

    weights = np.zeros((n_states, n_actions + 1))
    weights[solution.model.states, -1] = solution.greedy.start_vector(start)[0]
    return OptimalValue(**vars(from_learner(whole, weights)), q_value=q_value)
