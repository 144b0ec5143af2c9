"""Evaluate a policy by running an env."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm

from sb3_obi import targets
from sb3_obi.arrays import check_count
from sb3_obi.evaluation.estimate import Estimate
from sb3_obi.evaluator import Evaluator
from sb3_obi.policies.loading import AnyPath
from sb3_obi.reporting.tensorboard import TensorBoardReport
from sb3_obi.sources import environments
from sb3_obi.sources.environments import AnyEnv
from sb3_obi.sources.rollout import longest_useful_episode, roll_out
from sb3_obi.targets import PolicyLike

_MOST_ENVS, _EPISODES_PER_ENV = 32, 8


def evaluate(
    target: PolicyLike,
    env: AnyEnv,
    behavior: PolicyLike = None,
    n_steps: int = 100_000,
    seed: int | None = 0,
    *,
    progress_bar: bool | None = None,
    tensorboard_log: AnyPath | None = None,
    log_freq: int = 2048,
    **settings: Any,
) -> Estimate:
    """The value of ``target``, from ``n_steps`` steps of ``behavior`` in ``env``.

    :param target: A policy, SB3 model, saved model or Q-table. ``{name: policy}`` gives it a name
    :param env: An id, Env or VecEnv. It is seeded and reset
    :param behavior: The policy that acts; by default the target itself
    :param seed: Seeds the env, the actions and the bootstrap
    :param progress_bar: By default, shown on a terminal
    :param tensorboard_log: A folder for an estimate every ``log_freq`` steps
    :param settings: The keywords of ``Settings``
    """
    check_count("n_steps", n_steps, 1)
    check_count("log_freq", log_freq, 1)
    if isinstance(target, Mapping) and len(target) > 1:
        raise ValueError("target must be one policy; Evaluator and the callback take several")
    with ExitStack() as cleanup:
        vec_env = environments.vectorized("env", env)
        if isinstance(env, str):
            cleanup.callback(vec_env.close)
        statistics, limit = unwrap_vec_normalize(vec_env), environments.time_limit(vec_env)
        policies = {
            name: targets.as_policy("target", given, statistics) for name, given in targets.named(target).items()
        }
        settings |= {"horizon": settings.get("horizon") or limit, "seed": seed}
        evaluator = Evaluator(vec_env.observation_space, vec_env.action_space, policies, **settings)
        acting = policy = next(iter(evaluator.targets.values())).policy
        if behavior is not None:
            acting = targets.as_policy("behavior", behavior, statistics)
            acting = targets.bound("behavior", acting, vec_env.observation_space, vec_env.action_space)
        if isinstance(env, str):
            vec_env = _with_copies(
                env, vec_env, n_steps / min(limit or math.inf, longest_useful_episode(evaluator.settings))
            )
            cleanup.callback(vec_env.close)

        report = None
        if tensorboard_log is not None:
            report = TensorBoardReport(cleanup.enter_context(SummaryWriter(str(tensorboard_log))))
        hidden = None if progress_bar is None else not progress_bar
        progress = cleanup.enter_context(tqdm(total=n_steps, unit="step", disable=hidden))
        caveat, reported = environments.reward_caveat(vec_env), 0
        batches = roll_out(
            acting,
            vec_env,
            n_steps,
            evaluator.settings,
            np.random.default_rng(None if seed is None else [seed, 1]),
            scored=behavior is not None,
            masked=(acting.uses_masks or policy.uses_masks) and vec_env.has_attr("action_masks"),
            batch_size=log_freq,
        )
        for transitions in cleanup.enter_context(closing(batches)):
            evaluator.update(transitions, on_policy=behavior is None)
            progress.update(len(transitions))
            if (
                report is not None
                and reported < evaluator.n_transitions // log_freq
                and evaluator.n_transitions < n_steps
            ):
                reported, estimate = (evaluator.n_transitions // log_freq, evaluator.estimate().remarking(caveat))
                report.write(estimate.target, estimate)
        estimate = evaluator.estimate().remarking(caveat)
        if report is not None:
            report.write(estimate.target, estimate)
        return estimate


def _with_copies(env_id: str, single: VecEnv, n_episodes: float) -> VecEnv:
    """Several envs share each forward pass, but each leaves its last episode unfinished."""
    n_envs = min(int(n_episodes / _EPISODES_PER_ENV), _MOST_ENVS)
    return environments.vectorized("env", env_id, n_envs) if n_envs > 1 else single
