"""Evaluate a policy by federated TD, on data that stay with their owners."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import NO_VARIATION, Fit, Pad, Unbounded
from sb3_obi.core.settings import Features
from sb3_obi.core.target import Target, can_count
from sb3_obi.estimators.fixed_point.learner import n_scalar_parameters
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.federated.rounds import HALF, MAIN, SHIFTED, Path, Schedule, random_offset, shares
from sb3_obi.federated.td_clients import LARGEST_REWARD, N_STARTS, SHORTFALL, SQUARED_SHORTFALL, EnvClient, LogClient
from sb3_obi.lsa.step_sizes import Polynomial, StepSize
from sb3_obi.policies import conversion
from sb3_obi.policies.conversion import PolicyLike
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.runs.workers import Workers
from sb3_obi.sources.live import environments, raw
from sb3_obi.sources.live.copies import copying, repeats
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.logs.opening import AnyLog, is_log, is_path

_DEFAULT_STEP = Polynomial(0.5)
"""A tabular TD step is stable while its size times the importance ratio is under 1, so this allows ratios of 2."""
_CAVEAT = "Federated TD assumes that the observations are Markov, and cannot test it."


def evaluate_federated(
    target: PolicyLike,
    clients: Sequence["AnyEnv | AnyLog"],
    behavior: PolicyLike | Mapping[int, PolicyLike] | None = None,
    *,
    n_rounds: int = 200,
    local_steps: int = 200,
    growth: float = 0.0,
    step_size: StepSize = _DEFAULT_STEP,
    client_weights: ArrayLike | None = None,
    gamma: float | None = None,
    features: Features | None = None,
    confidence_level: float = 0.95,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Executor | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
) -> Estimate:
    """Estimate a policy's value from several envs or logs, without pooling their data.

    In each round every client takes TD steps from the shared parameters, which are then averaged.

    >>> evaluate_federated(q_table, [LAKE, LAKE], gamma=0.8, n_rounds=25, local_steps=20).n_transitions
    1000

    :param clients: For each, an env or a log, as for ``evaluate``
    :param behavior: The policy that acts in the envs, or a dict of them by client number. By default the target
    :param local_steps: Of each client in the first round
    :param growth: Round m has ``m ** growth`` times as many
    :param step_size: Of a local step in round m, where they do not grow; it shrinks as they do. Its burn-in counts
        rounds, and is a fifth of them unless given
    :param client_weights: In the average; equal by default
    :param features: Needed unless the spaces are finite. The estimate is then of TD's fixed point
    :param seed: Seeds the envs, the actions, and the order of a log's episodes
    :param n_jobs: With ``executor``, where the clients run, as for ``evaluate``. By default, in this process
    """
    if not isinstance(clients, list | tuple):
        raise TypeError(f"clients must be a list of envs or logs, got {type(clients).__name__}")
    schedule = Schedule(n_rounds, local_steps, growth, step_size)
    weights = shares(client_weights, len(clients))
    workers = Workers(n_jobs, executor)
    entropy = np.random.SeedSequence(seed).entropy
    envs = {number: _Env.of(given) for number, given in enumerate(clients) if not is_log(given)}
    acting = dict(behavior) if isinstance(behavior, Mapping) else dict.fromkeys(envs, behavior)
    if acting.keys() - envs.keys() or (behavior is not None and not envs):
        raise ValueError(f"behavior applies only to the clients that are envs, which are numbers {list(envs)}")
    settings = {"gamma": gamma, "features": features, "confidence_level": confidence_level, "step_size": step_size}
    evaluated = _target(target, list(envs.values()), (observation_space, action_space), settings)
    both = evaluated.observation_space, evaluated.action_space

    def client(number: int, given: Any) -> EnvClient | LogClient:
        identity = f"client {number}", evaluated, [entropy, 3, number]
        if number not in envs:
            return LogClient(*identity, os.path.abspath(given) if is_path(given) else given, columns)
        actor = acting.get(number)
        if actor is not None:
            actor = conversion.as_policy("behavior", actor, envs[number].statistics)
            actor = conversion.bound("behavior", actor, *both)
        return EnvClient(*identity, envs[number].make, actor)

    dim = n_scalar_parameters(evaluated)
    start = step_size.first_iterate(dim)
    members = [client(*numbered) for numbered in enumerate(clients)]
    path = Path.run(members, weights, start, random_offset(start) if features else np.ones(dim), schedule, workers)
    n_steps = len(clients) * schedule.n_steps
    caveat = None if features else _CAVEAT
    with np.errstate(all="ignore"):
        fit = _fit(path, weights, schedule, evaluated)
        return Estimate.of(fit, evaluated.name, evaluated.settings, n_steps, caveat, schedule.averaged_steps)


@dataclass(frozen=True)
class _Env:
    """What the server needs of a client's env: how to copy it, its spaces, and its VecNormalize."""

    make: copying.EnvMaker
    spaces: tuple[Space, Space]
    statistics: VecNormalize | None

    @classmethod
    def of(cls, given: Any) -> "_Env":
        """Describe an env. Raises if its copies would all play the same episodes."""
        env = environments.vectorized("a client", given)
        described = cls(
            copying.maker_of(given, env), (raw.observation_space(env), env.action_space), unwrap_vec_normalize(env)
        )
        is_repeating = repeats.copies_repeat(env, partial(copying.made_apart, described.make, np.random.default_rng(0)))
        environments.close_if_made(given, env)
        if is_repeating:
            raise ValueError(
                "a client's env takes no notice of its seed, so each new copy of it would play the same episodes; "
                "make it draw from self.np_random, or give that client a log"
            )
        return described


def _target(target: PolicyLike, envs: list[_Env], given: tuple[Any, Any], settings: dict[str, Any]) -> Target:
    """Return the target, bound to the clients' spaces, after checking that federated TD can evaluate it."""
    (name, policy), *others = conversion.named(target).items()
    if others:
        raise ValueError("target must be one policy")
    policy = conversion.as_policy("target", policy, envs[0].statistics if envs else None)
    features = settings["features"]
    known = envs[0].spaces if envs else policy.spaces or (None, None)
    both: Any = tuple(own if space is None else space for space, own in zip(given, known, strict=True))
    if None in both or any(env.spaces != both for env in envs):
        raise ValueError("the clients must share their spaces; for logs, pass observation_space= and action_space=")
    if isinstance(policy, StandIn) or not policy.markov or settings["gamma"] == 1 or not (features or can_count(*both)):
        raise ValueError("federated TD needs a policy without memory, gamma below 1, and finite spaces or features=")
    settings |= {"interval": "random_scaling", "estimand": "fixed_point" if features else "value"}
    return Evaluator(both[0], both[1], {name: policy}, **settings).targets[name]


def _fit(path: Path, weights: Array, schedule: Schedule, target: Target) -> Fit:
    """Return the mean value of the clients' start states. Their noise is part of each round's estimate."""
    per_step = path.reports / np.array(schedule.averaged_steps)[:, None, None]
    start_rates = per_step[:, :, N_STARTS].mean(axis=0)
    if not start_rates.all():
        return Fit.unbounded("A client saw no episode start after the burn-in.", len(per_step), math.nan)
    values = per_step[:, :, :N_STARTS].mean(axis=0) / start_rates[:, None]
    errors = (per_step[:, :, MAIN] - per_step[:, :, N_STARTS] * values[:, MAIN]) / start_rates
    by_run = weights @ values
    moved = np.abs(path.means[:, MAIN] - path.start)
    largest_reward = float(path.reports[:, :, LARGEST_REWARD].max())
    # In a table each value is an average of others, so a run that starts 1 higher bounds what any start leaves.
    remembered = abs(by_run[SHIFTED] - by_run[MAIN])
    distance = max(float(moved.max()), largest_reward)
    if target.settings.features is not None:
        remembered = path.remembered()
        distance = max(float(np.abs(values[:, MAIN]).max()), largest_reward)
    fit = path.fit(by_run[MAIN] + errors @ weights, by_run[HALF], remembered, distance)
    if not largest_reward:
        return replace(fit, guards=(Unbounded(NO_VARIATION),))

    # Ratios that average clearly under one mean that the target has actions which the behaviour lacks.
    totals = path.reports.sum(axis=0)
    by_start = weights / totals[:, N_STARTS]
    shortfall = by_start @ totals[:, SHORTFALL] - 3 * np.sqrt(by_start**2 @ totals[:, SQUARED_SHORTFALL])
    unseen = 2 * distance * min(shortfall, 1)
    return fit.guarded(Pad(unseen, unseen, "Widened for actions that the target takes and the data never do."))
