"""Evaluate policies in one call, from an env or a log."""

import math
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias, Unpack, cast

from tqdm.auto import tqdm

from sb3_obi.common.arrays import check_count, check_real
from sb3_obi.common.spaces import Space
from sb3_obi.core.comparison import Estimates
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import REWARD, Metric, check_metric
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import Keywords
from sb3_obi.core.target import can_count
from sb3_obi.estimators.scores.solution import SCORES
from sb3_obi.estimators.scores.tally import Tally
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.conversion import PolicyLike, Targets
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.stand_ins import LoggedBehavior
from sb3_obi.reporting.tensorboard import TensorBoardFolder
from sb3_obi.runs.feeds import EnvFeed, LogFeed
from sb3_obi.runs.tasks import EnvTasks, LogTasks
from sb3_obi.runs.workers import Workers
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.rounds import MOST_EPISODES
from sb3_obi.sources.logs.opening import AnyLog, open_as_one, open_log, with_metric

Source: TypeAlias = "AnyEnv | AnyLog | list[AnyLog] | tuple[AnyLog, ...]"
_DEFAULT_STEPS = 100_000
FEWEST_TO_STOP = math.ceil(math.log(0.025) / math.log(0.99))
"""Episodes. An interval that lacks a rare outcome is narrow for that very reason, so ``precision`` waits until one that
comes once in a hundred episodes would have shown."""


class EvaluateKeywords(Keywords, total=False):
    n_episodes: int | None
    n_jobs: int | None
    executor: Executor | None
    precision: float | None
    progress_bar: bool | None
    tensorboard_log: AnyPath | None
    log_freq: int
    columns: Mapping[str, str | Sequence[str]] | None
    observation_space: Space | None
    action_space: Space | None


def evaluate(
    target: Targets,
    env: Source,
    behavior: Targets | None = None,
    n_steps: int | None = None,
    seed: int | None = 0,
    **keywords: Unpack[EvaluateKeywords],
) -> Estimate:
    """The value of one policy. The arguments are those of ``evaluate_policies``.

    >>> print(evaluate(q_table, LAKE, n_steps=5000))
    target: value 0.5..., 95% interval [0..., 0...] (gamma=0.99, 5,000 transitions)

    :param target: A policy, SB3 model, saved model or Q-table. ``{name: policy}`` gives it a name
    """
    if isinstance(target, Mapping) and len(target) > 1:
        raise ValueError("target must be one policy; evaluate_policies takes several")
    (estimate,) = evaluate_policies(conversion.named(target), env, behavior, n_steps, seed, **keywords).values()
    return estimate


def evaluate_policies(
    policies: Mapping[str, PolicyLike],
    env: Source,
    behavior: Targets | None = None,
    n_steps: int | None = None,
    seed: int | None = 0,
    *,
    n_episodes: int | None = None,
    n_jobs: int | None = None,
    executor: Executor | None = None,
    precision: float | None = None,
    progress_bar: bool | None = None,
    tensorboard_log: AnyPath | None = None,
    log_freq: int = 2048,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    **keywords: Unpack[Keywords],
) -> Estimates:
    """The values of several policies from one stream of data, ready for ``compare`` and ``rank``.

    >>> list(evaluate_policies({"best": q_table, "noisy": EpsilonGreedy(q_table, 0.5)}, LAKE, n_steps=5000))
    ['best', 'noisy']

    :param policies: By name. The policy "behavior" is whatever made the data
    :param env: An id, Env or VecEnv, which is seeded and reset, or a function that makes one. Or a log: a frame, CSV
        or Parquet file, SB3 replay buffer, Minari dataset or ``Transitions``; or a list of logs
    :param behavior: The policy that acts in an env, or a dict of them to act in turns. By default the targets do
    :param n_steps: In all. By default 100,000 in an env, and the whole of a log
    :param seed: Seeds the env, the actions and the bootstrap
    :param n_episodes: In an env, each policy that acts plays this many whole episodes, from the same seeds. With
        ``n_steps`` too, it stops at whichever comes first
    :param n_jobs: Share an env's steps, or a list of logs, among this many local processes; -1 for one on each core
    :param executor: Or among the workers of this, such as Dask's ``client.get_executor()``
    :param precision: Stop early, once every interval is within ± this and 368 episodes have finished. A log is read
        whole, as it may be sorted
    :param progress_bar: By default, shown on a terminal
    :param tensorboard_log: A folder for estimates, about every ``log_freq`` steps
    :param columns: A table's own names for its columns, such as ``{"observation": ["x", "y"], "episode": "stay"}``
    :param observation_space: With ``action_space``, for a table whose targets do not give them
    :param keywords: Those of ``Settings``
    """
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies must be a dict of policies by name, got {type(policies).__name__}")
    check_count("n_steps", _DEFAULT_STEPS if n_steps is None else n_steps, 1)
    check_count("log_freq", log_freq, 1)
    if precision is not None:
        check_real("precision", precision, lambda x: x > 0, "above 0")
        if keywords.get("alternative", "two-sided") != "two-sided":
            raise ValueError("precision needs a two-sided interval; restate the result as one-sided afterwards")
    workers = Workers(n_jobs, executor)
    metric = keywords.get("metric") or REWARD
    check_metric(metric)
    feed = _feed(
        env, behavior, n_steps, n_episodes, seed, log_freq, columns, (observation_space, action_space), workers, metric
    )

    with ExitStack() as cleanup:
        cleanup.callback(feed.close)
        cleanup.callback(workers.close)
        named = feed.open(conversion.named(policies))
        given = {name: value for name, value in keywords.items() if value is not None}
        settings: dict[str, Any] = {**feed.limits, **given, "seed": seed}
        if any(getattr(policy.model, "replay_buffer", None) is env for policy in named.values()):
            settings = {"trained_on_data": True} | settings
        evaluators = [Evaluator(*feed.spaces(named), named, **settings)]
        pooled = can_count(*feed.spaces(named)) and all(policy.markov for policy in named.values())
        if isinstance(feed, EnvFeed) and behavior is None and not pooled and len(named) > 1:
            # Features cannot carry one policy's steps over to another, so each is judged on its own share.
            feed.n_rows = max(feed.n_rows // len(named), 1)
            feed.is_seeded = True
            settings["gamma"] = evaluators[0].settings.gamma
            evaluators = [Evaluator(*feed.spaces(named), {name: named[name]}, **settings) for name in named]
        plays = isinstance(feed, EnvFeed) and behavior is None
        if not workers.elsewhere and (plays or any(isinstance(policy, LoggedBehavior) for policy in named.values())):
            for evaluator in evaluators:
                evaluator.tally = Tally(evaluator.settings)

        report = None
        if tensorboard_log is not None:
            report = cleanup.enter_context(closing(TensorBoardFolder(str(tensorboard_log))))
        total = None if feed.n_rows is None or n_episodes else feed.n_rows * len(evaluators)
        hidden = None if progress_bar is None else not progress_bar
        progress = cleanup.enter_context(tqdm(total=total, unit="step", disable=hidden))
        results = Estimates()
        for evaluator in evaluators:
            results |= _run(feed, evaluator, progress, report, log_freq, precision)
        return results


def _feed(
    env: Source,
    behavior: Targets | None,
    n_steps: int | None,
    n_episodes: int | None,
    seed: int | None,
    log_freq: int,
    columns: Mapping[str, str | Sequence[str]] | None,
    given_spaces: tuple[Space | None, Space | None],
    workers: Workers,
    metric: Metric,
) -> EnvFeed | LogFeed:
    in_parts = isinstance(env, list | tuple)
    log = None if in_parts else open_log(env, with_metric(columns, metric, env))
    if log is None and not in_parts:
        if given_spaces != (None, None):
            raise ValueError("observation_space and action_space apply only to a log; an env has its own")
        if n_episodes is not None:
            check_count("n_episodes", n_episodes, 1, MOST_EPISODES)
            if workers.elsewhere:
                raise ValueError("n_episodes plays in this process; with n_jobs or executor, give n_steps instead")
        job = (cast(AnyEnv, env), behavior, n_steps or (sys.maxsize if n_episodes else _DEFAULT_STEPS), seed)
        return EnvTasks(*job, workers) if workers.elsewhere else EnvFeed(*job, log_freq, n_episodes)
    if behavior is not None:
        raise ValueError("behavior applies only to an env; a log gives its own, as action_prob")
    if n_episodes is not None:
        raise ValueError("n_episodes applies only to an env; for part of a log, give n_steps")
    if log is not None:
        return LogFeed(log, n_steps, given_spaces)
    if n_steps is not None:
        raise ValueError("n_steps applies to an env or a single log; a list of logs is read whole")
    parts = cast(Sequence[AnyLog], env)
    columns = with_metric(columns, metric, *parts)
    tasks, log = LogTasks(parts, columns, given_spaces, workers), open_as_one(parts, columns)
    return tasks if log is None else LogFeed(log, None, given_spaces)


def _run(
    feed: EnvFeed | LogFeed,
    evaluator: Evaluator,
    progress: "tqdm[NoReturn]",
    report: TensorBoardFolder | None,
    log_freq: int,
    precision: float | None,
) -> dict[str, Estimate]:
    def estimates(with_gaps: bool = False) -> dict[str, Estimate]:
        found = evaluator.estimates(with_gaps=with_gaps)
        return {name: estimate.remarking(feed.caveat_for(evaluator)) for name, estimate in found.items()}

    n_done = 0
    next_check = 0.0 if isinstance(feed, EnvFeed) else math.inf
    reported_at = None
    with closing(feed.run(evaluator)) as batches:
        for _ in batches:
            n_before, n_done = n_done, evaluator.n_transitions
            progress.update(n_done - n_before)
            if report is not None and n_done // log_freq > n_before // log_freq:
                reported_at = n_done
                report.write(estimates())
            if precision and n_done >= next_check and evaluator.storage.episodes.endings.n_finished >= FEWEST_TO_STOP:
                next_check = 1.05 * n_done
                if all(estimate.width <= 2 * precision for estimate in estimates().values()):
                    break
    results = estimates(with_gaps=isinstance(feed, LogFeed))
    results = {name: _with_returns(e, feed.returns(evaluator, name), feed.n_episodes) for name, e in results.items()}
    if report is not None and reported_at != n_done:
        report.write(results)
    short = f"The data ran out before the interval was within ±{precision}."
    return {name: e.remarking(short if precision and e.width > 2 * precision else None) for name, e in results.items()}


def _with_returns(estimate: Estimate, returns: Returns | None, n_episodes: int | None) -> Estimate:
    """On just these episodes, the scores are their mean. Taken so, it has no bootstrap noise. A rate has a range."""
    if returns is not None and len(estimate.replicates) and estimate.gain == "matrix":
        plain = len(returns) == n_episodes and estimate.estimator == SCORES and estimate.fit.runner_up is None
        if plain or (returns.is_rate and not estimate.bounded):
            estimate = estimate.restated(fit=returns.mean(estimate.weights))
    return replace(estimate, returns=returns)
