"""Evaluate policies in one call, from an env or a log."""

import math
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from typing import Any, Literal, NoReturn, TypeAlias, Unpack, cast

import numpy as np
from tqdm.auto import tqdm

from sb3_obi.common.arrays import check_count, check_real
from sb3_obi.common.spaces import Space
from sb3_obi.core.comparison import Estimates
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import REWARD, Metric, check_metric
from sb3_obi.core.settings import Keywords
from sb3_obi.core.target import can_count
from sb3_obi.estimators.scores.tally import Tally
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.advice import Column, ReadsRows
from sb3_obi.policies.base import Policy
from sb3_obi.policies.conversion import PolicyLike, Targets
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.stand_ins import LoggedBehavior
from sb3_obi.reporting.tensorboard import TensorBoardFolder
from sb3_obi.runs.advice import followed, for_first_parts
from sb3_obi.runs.cross_fitting import estimated_log_probs
from sb3_obi.runs.feeds import EnvFeed, with_returns
from sb3_obi.runs.log_feed import GivenSpaces, LogFeed, layout_for
from sb3_obi.runs.tasks import EnvTasks, EpisodeTasks, LogTasks
from sb3_obi.runs.workers import Workers
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.rounds import MOST_EPISODES
from sb3_obi.sources.logs.base import ColumnNames, Layout, Log
from sb3_obi.sources.logs.opening import AnyLog, as_one_table, is_log, is_path

Source: TypeAlias = "AnyEnv | AnyLog | Log | list[AnyLog] | tuple[AnyLog, ...]"
Job = tuple[EnvFeed | LogFeed, Evaluator]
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
    columns: ColumnNames | None
    ends: Literal["real", "cut", "bandit"] | None
    propensity_model: Any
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

    :param target: A policy, SB3 model, saved model, Q-table, array of actions, function, classifier or ``Column``.
        ``{name: policy}`` gives it a name
    """
    if len(policies := conversion.named(target)) > 1:
        raise ValueError("target must be one policy; evaluate_policies takes several")
    (estimate,) = evaluate_policies(policies, env, behavior, n_steps, seed, **keywords).values()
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
    columns: ColumnNames | None = None,
    ends: Literal["real", "cut", "bandit"] | None = None,
    propensity_model: Any = None,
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
    :param ends: For a table with no end flag: "real" if each episode really ended at its last row, or "cut"; "bandit"
        if each row is an episode. For any other log, "real" vouches that no terminated end is a time limit
    :param propensity_model: A classifier that estimates the chances of a log's actions, where it has none. Copies of
        it are fitted, each to four fifths of the episodes
    :param observation_space: With ``action_space``, for a log. By default the targets', or the least that hold it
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
    advice = tuple(policy.names for policy in policies.values() if isinstance(policy, Column))
    layout, given_spaces = Layout(columns or {}, ends, advice), (observation_space, action_space)
    feed: EnvFeed | LogFeed
    if isinstance(env, list | tuple) or is_log(env):
        if behavior is not None:
            raise ValueError("behavior applies only to an env; a log gives its own, as action_prob")
        if n_episodes is not None:
            raise ValueError("n_episodes applies only to an env; for part of a log, give n_steps")
        as_one = bool(advice) or propensity_model is not None
        feed = _log_feed(env, layout, metric, n_steps, given_spaces, workers, as_one)
    elif layout != Layout() or given_spaces != (None, None) or propensity_model is not None:
        raise ValueError(
            "a Column, columns, ends, propensity_model, observation_space and action_space apply only to a log"
        )
    else:
        feed = _env_feed(cast(AnyEnv, env), behavior, n_steps, n_episodes, seed, log_freq, workers)

    with ExitStack() as cleanup:
        cleanup.callback(feed.close)
        cleanup.callback(workers.close)
        targets = conversion.named(policies)
        named = feed.open({name: policy for name, policy in targets.items() if not isinstance(policy, Column)})
        given = {name: value for name, value in keywords.items() if value is not None}
        settings: dict[str, Any] = {**feed.limits, **given, "seed": seed}
        if any(getattr(policy.model, "replay_buffer", None) is env for policy in named.values()):
            settings = {"trained_on_data": True} | settings
        if isinstance(feed, EnvFeed):
            jobs = _env_jobs(feed, named, settings)
        else:
            if propensity_model is not None:
                feed.log_probs = estimated_log_probs(propensity_model, feed, feed.spaces(named), seed)
            jobs = _log_jobs(feed, named, {k: v for k, v in targets.items() if isinstance(v, Column)}, settings)
        plays = isinstance(feed, EnvFeed) and behavior is None
        for _, evaluator in jobs if not workers.elsewhere else ():
            if plays or any(isinstance(target.policy, LoggedBehavior) for target in evaluator.targets.values()):
                evaluator.tally = Tally(evaluator.settings)

        report = None
        if tensorboard_log is not None:
            report = cleanup.enter_context(closing(TensorBoardFolder(str(tensorboard_log))))
        each = n_episodes or feed.n_rows
        hidden = None if progress_bar is None else not progress_bar
        progress = cleanup.enter_context(
            tqdm(total=each and each * len(jobs), unit="episode" if n_episodes else "step", disable=hidden)
        )
        results: dict[str, Estimate] = {}
        for job in jobs:
            results |= _run(*job, progress, report, log_freq, precision)
        return Estimates((name, results[name]) for name in targets)


def _env_feed(
    env: AnyEnv,
    behavior: Targets | None,
    n_steps: int | None,
    n_episodes: int | None,
    seed: int | None,
    log_freq: int,
    workers: Workers,
) -> EnvFeed:
    if n_episodes is not None:
        check_count("n_episodes", n_episodes, 1, MOST_EPISODES)
        if workers.elsewhere and n_steps is not None:
            raise ValueError("with n_jobs or executor, give n_episodes or n_steps, not both")
        if workers.elsewhere:
            return EpisodeTasks(env, behavior, n_episodes, seed, workers)
    job = (env, behavior, n_steps or (sys.maxsize if n_episodes else _DEFAULT_STEPS), seed)
    return EnvTasks(*job, workers) if workers.elsewhere else EnvFeed(*job, log_freq, n_episodes)


def _log_feed(
    log: Any, layout: Layout, metric: Metric, n_steps: int | None, spaces: GivenSpaces, workers: Workers, as_one: bool
) -> LogFeed:
    if not isinstance(log, list | tuple):
        return LogFeed([log], layout_for([log], layout, metric), n_steps, spaces)
    if n_steps is not None:
        raise ValueError("n_steps applies to an env or a single log; a list of logs is read whole")
    if not log or len({os.path.abspath(part) if is_path(part) else id(part) for part in log}) < len(log):
        raise ValueError("a list of logs must hold at least one, and none twice")
    layout = layout_for(log, layout, metric)
    table = as_one_table(log, layout, always=as_one)
    return LogTasks(log, layout, spaces, workers) if table is None else LogFeed([table], layout, None, spaces)


def _env_jobs(feed: EnvFeed, named: dict[str, Policy], settings: dict[str, Any]) -> list[Job]:
    both = feed.spaces(named)
    evaluator = Evaluator(*both, named, **settings)
    pooled = can_count(*both) and all(policy.markov for policy in named.values())
    if pooled or feed.behavior is not None or len(named) == 1:
        return [(feed, evaluator)]
    # Features cannot carry one policy's steps over to another, so each is judged on its own share.
    feed.n_rows, feed.is_seeded = max(feed.n_rows // len(named), 1), True
    settings = settings | {"gamma": evaluator.settings.gamma}
    return [(feed, Evaluator(*both, {name: policy}, **settings)) for name, policy in named.items()]


def _log_jobs(
    feed: LogFeed, named: dict[str, Policy], columns: dict[str, Column], settings: dict[str, Any]
) -> list[Job]:
    """Advice that joins the observation needs an evaluator of its own. The same seed keeps all of them paired."""
    both = feed.spaces(named)
    advised = {name: followed(column, feed, *both) for name, column in columns.items()}
    named = named | {name: advised.pop(name)[0] for name in columns if advised[name][1] is feed}
    settings = (
        settings | {"seed": np.random.default_rng().integers(2**31)}
        if settings["seed"] is None and advised
        else settings
    )
    jobs: list[Job] = [(feed, Evaluator(*both, named, **settings))] if named else []
    settings = for_first_parts(settings) | ({"gamma": jobs[0][1].settings.gamma} if jobs else {})
    return jobs + [
        (own, Evaluator(joint, both[1], {name: policy}, **settings)) for name, (policy, own, joint) in advised.items()
    ]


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

    n_done, shown_before = 0, progress.n
    next_check = 0.0 if isinstance(feed, EnvFeed) else math.inf
    reported_at = None
    with closing(feed.run(evaluator)) as batches:
        for _ in batches:
            n_before, n_done = n_done, evaluator.n_transitions
            progress.update(
                shown_before + (feed.progress(evaluator) if isinstance(feed, EnvFeed) else n_done) - progress.n
            )
            if report is not None and n_done // log_freq > n_before // log_freq:
                reported_at = n_done
                report.write(estimates())
            if precision and n_done >= next_check and evaluator.storage.episodes.endings.n_finished >= FEWEST_TO_STOP:
                next_check = 1.05 * n_done
                if all(estimate.width <= 2 * precision for estimate in estimates().values()):
                    break
    # A state that something has joined has a number that would mean nothing to the user.
    joined = any(isinstance(target.policy, ReadsRows) for target in evaluator.targets.values())
    results = estimates(with_gaps=isinstance(feed, LogFeed) and not joined)
    results = {
        name: with_returns(e, feed.returns(evaluator, name), feed.n_episodes, evaluator) for name, e in results.items()
    }
    if report is not None and reported_at != n_done:
        report.write(results)
    short = f"The data ran out before the interval was within ±{precision}."
    return {name: e.remarking(short if precision and e.width > 2 * precision else None) for name, e in results.items()}
