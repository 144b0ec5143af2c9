"""Evaluate policies in one call, from an env or a log."""

import math
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal, TypeAlias, Unpack, cast

import numpy as np
from tqdm.auto import tqdm

from sb3_obi.common.arrays import check_count, check_real
from sb3_obi.common.spaces import Space
from sb3_obi.core.comparison import Estimates
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import REWARD, Metric, check_metric
from sb3_obi.core.settings import Keywords
from sb3_obi.core.target import can_count
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.advice import Column, ReadsRows
from sb3_obi.policies.conversion import PolicyLike, Targets
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.reporting.tensorboard import TensorBoardFolder
from sb3_obi.runs.contest import episodes_to_show
from sb3_obi.runs.env_runner import EnvRunner
from sb3_obi.runs.feeds import REFIT_GROWTH, EnvFeed, keep_returns, with_returns
from sb3_obi.runs.logs.advice import followed, for_first_parts
from sb3_obi.runs.logs.cross_fitting import estimated_log_probs
from sb3_obi.runs.logs.feed import GivenSpaces, LogFeed, layout_for
from sb3_obi.runs.tasks import EpisodeTasks, LogTasks, StepTasks
from sb3_obi.runs.workers import Workers
from sb3_obi.sources.live.environments import AnyEnv
from sb3_obi.sources.live.rounds import MOST_EPISODES
from sb3_obi.sources.logs.base import ColumnNames, Layout, Log
from sb3_obi.sources.logs.opening import AnyLog, as_one_table, is_log, is_path

Source: TypeAlias = "AnyEnv | AnyLog | Log | list[AnyLog] | tuple[AnyLog, ...]"
Job = tuple[EnvFeed | LogFeed, Evaluator]
"""An evaluator, after the feed that gives it its data."""

_DEFAULT_STEPS = 100_000
"""The steps taken in an env if the user sets no budget. They hold a hundred episodes of 1,000 steps."""
_FEWEST_TO_STOP = episodes_to_show(0.01, 0.025)
"""The episodes that ``precision`` waits for. An interval that lacks a rare outcome is narrow for that very reason, and
an outcome with a chance of 1% is absent from so many episodes only 2.5% of the time."""


class EvaluateKeywords(Keywords, total=False):
    """The keywords of ``evaluate_policies``, for the functions that pass them on."""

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
    """Estimate the value of one policy. The arguments are those of ``evaluate_policies``.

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
    """Estimate the values of several policies from one stream of data, ready for ``compare`` and ``rank``.

    >>> list(evaluate_policies({"best": q_table, "noisy": EpsilonGreedy(q_table, 0.5)}, LAKE, n_steps=5000))
    ['best', 'noisy']

    :param policies: The policies by name. The policy "behavior" is whatever made the data
    :param env: An id, Env or VecEnv, which is seeded and reset, or a function that makes one. Or a log: a frame, CSV
        or Parquet file, SB3 replay buffer, Minari dataset or ``Transitions``; or a list of logs
    :param behavior: The policy that acts in an env, or a dict of them to act in turns. By default the targets do
    :param n_steps: The steps of all the policies together. By default 100,000 in an env, and the whole of a log
    :param seed: Seeds the env, the actions and the bootstrap
    :param n_episodes: In an env, each policy that acts plays this many whole episodes, from the same seeds. With
        ``n_steps`` too, it stops at whichever comes first
    :param n_jobs: Share an env's steps, or a list of logs, among this many local processes; -1 for one on each core
    :param executor: Share them among the workers of this executor instead, such as Dask's ``client.get_executor()``
    :param precision: Stop early, once every interval is within ± this and 368 episodes have finished. A log is read
        whole, as it may be sorted
    :param progress_bar: Whether to show one. By default it is shown on a terminal
    :param tensorboard_log: A folder for estimates, about every ``log_freq`` steps
    :param columns: A table's own names for its columns, such as ``{"observation": ["x", "y"], "episode": "stay"}``
    :param ends: For a table with no end flag: "real" if each episode really ended at its last row, or "cut"; "bandit"
        if each row is an episode. For any other log, "real" vouches that no terminated end is a time limit
    :param propensity_model: A classifier that estimates the chances of a log's actions, where it has none. Copies of
        it are fitted, each to four fifths of the episodes
    :param observation_space: With ``action_space``, the spaces of a log. By default they are the targets', or else the
        smallest that hold the log
    :param keywords: The shared keywords, which ``Settings`` describes
    """
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies must be a dict of policies by name, got {type(policies).__name__}")
    check_count("n_steps", _DEFAULT_STEPS if n_steps is None else n_steps, 1)
    check_count("log_freq", log_freq, 1)
    if precision is not None:
        check_real("precision", precision, lambda x: x > 0, "above 0")
        if keywords.get("alternative", "two-sided") != "two-sided":
            raise ValueError("precision needs a two-sided interval; restate the result as one-sided afterwards")
    targets = conversion.named(policies)
    settings: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None} | {"seed": seed}
    metric = settings.get("metric", REWARD)
    check_metric(metric)
    advice = tuple(policy.names for policy in policies.values() if isinstance(policy, Column))
    layout = Layout(columns or {}, ends, advice)
    given_spaces = observation_space, action_space

    with ExitStack() as cleanup:
        workers = cleanup.enter_context(closing(Workers(n_jobs, executor)))
        if isinstance(env, list | tuple) or is_log(env):
            if behavior is not None:
                raise ValueError("behavior applies only to an env; a log gives its own, as action_prob")
            if n_episodes is not None:
                raise ValueError("n_episodes applies only to an env; for part of a log, give n_steps")
            as_one = bool(advice) or propensity_model is not None
            feed = _log_feed(env, layout, metric, n_steps, given_spaces, workers, as_one)
            jobs = _log_jobs(feed, env, targets, settings, propensity_model)
        elif layout != Layout() or given_spaces != (None, None) or propensity_model is not None:
            raise ValueError(
                "a Column, columns, ends, propensity_model, observation_space and action_space apply only to a log"
            )
        else:
            runner = cleanup.enter_context(EnvRunner(cast(AnyEnv, env), seed, workers))
            jobs = _env_jobs(runner, targets, behavior, settings, n_steps, n_episodes, log_freq)
        board = None if tensorboard_log is None else cleanup.enter_context(closing(TensorBoardFolder(tensorboard_log)))
        results: dict[str, Estimate] = {}
        for job in jobs:
            results |= _run(*job, progress_bar, board, log_freq, precision)
    return Estimates((name, results[name]) for name in targets)


def _env_jobs(
    runner: EnvRunner,
    targets: Mapping[str, PolicyLike],
    behavior: Targets | None,
    settings: dict[str, Any],
    n_steps: int | None,
    n_episodes: int | None,
    batch_size: int,
) -> list[Job]:
    """Open the env, and return one job for all the targets, or one for each if they cannot share their steps."""
    if n_episodes is not None:
        check_count("n_episodes", n_episodes, 1, MOST_EPISODES)
        if runner.workers.elsewhere and n_steps is not None:
            raise ValueError("with n_jobs or executor, give n_episodes or n_steps, not both")
    policies = runner.open(targets, behavior)
    settings = runner.known_settings | settings
    evaluator = Evaluator(*runner.spaces, policies, **settings)
    kind = EnvFeed if runner.make_remote is None else EpisodeTasks if n_episodes else StepTasks
    feed = kind(runner, n_steps or (sys.maxsize if n_episodes else _DEFAULT_STEPS), n_episodes, batch_size)
    shares_counts = can_count(*runner.spaces) and all(policy.markov for policy in policies.values())
    if shares_counts or runner.behaviors or len(policies) == 1:
        return [(feed, evaluator)]
    # Each target is judged on its own share of the steps, and all play the same seeds so that they can be paired.
    feed = replace(feed, n_rows=max(feed.n_rows // len(policies), 1), is_seeded=True)
    settings["gamma"] = evaluator.settings.gamma
    return [(feed, Evaluator(*runner.spaces, {name: policy}, **settings)) for name, policy in policies.items()]


def _log_feed(
    log: Any, layout: Layout, metric: Metric, n_steps: int | None, spaces: GivenSpaces, workers: Workers, as_one: bool
) -> LogFeed:
    """Return the feed of a log or a list of logs.

    :param as_one: Read a list of tables as one table, and so in this process
    """
    if not isinstance(log, list | tuple):
        return LogFeed([log], layout_for([log], layout, metric), n_steps, spaces)
    if n_steps is not None:
        raise ValueError("n_steps applies to an env or a single log; a list of logs is read whole")
    if not log or len({os.path.abspath(part) if is_path(part) else id(part) for part in log}) < len(log):
        raise ValueError("a list of logs must hold at least one, and none twice")
    layout = layout_for(log, layout, metric)
    table = as_one_table(log, layout, always=as_one)
    return LogTasks(log, layout, spaces, workers) if table is None else LogFeed([table], layout, None, spaces)


def _log_jobs(
    feed: LogFeed, log: object, targets: Mapping[str, Any], settings: dict[str, Any], propensity_model: Any
) -> list[Job]:
    """Return one job for the targets that act on the log's observations, and one for each ``Column`` that saw more.

    All the evaluators get the same seed, so that their estimates are paired.
    """
    policies = feed.open({name: target for name, target in targets.items() if not isinstance(target, Column)})
    spaces = feed.spaces(policies)
    settings = {**feed.limits, **settings}
    if any(getattr(policy.model, "replay_buffer", None) is log for policy in policies.values()):
        settings.setdefault("trained_on_data", True)
    if propensity_model is not None:
        feed.log_probs = estimated_log_probs(propensity_model, feed, spaces, settings["seed"])
    advised = []
    for name, target in targets.items():
        if isinstance(target, Column):
            policy, own_feed, own_space = followed(target, feed, *spaces)
            if own_feed is feed:
                policies[name] = policy
            else:
                advised.append((own_feed, own_space, {name: policy}))
    if advised and settings["seed"] is None:
        settings["seed"] = np.random.default_rng().integers(2**31)
    jobs: list[Job] = []
    if policies:
        evaluator = Evaluator(*spaces, policies, **settings)
        keep_returns(evaluator, targets_act=False)
        settings["gamma"] = evaluator.settings.gamma
        jobs.append((feed, evaluator))
    for own_feed, own_space, named in advised:
        jobs.append((own_feed, Evaluator(own_space, spaces[1], named, **for_first_parts(settings))))
    return jobs


def _run(
    feed: EnvFeed | LogFeed,
    evaluator: Evaluator,
    progress_bar: bool | None,
    board: TensorBoardFolder | None,
    log_freq: int,
    precision: float | None,
) -> dict[str, Estimate]:
    """Feed the evaluator until the data run out or the precision is reached, and return its estimates."""
    reads_log = isinstance(feed, LogFeed)
    next_check = math.inf if reads_log else 0.0
    reported_at = 0
    hidden = None if progress_bar is None else not progress_bar
    unit = "episode" if feed.n_episodes else "step"
    progress = tqdm(total=feed.n_episodes or feed.n_rows, unit=unit, disable=hidden)
    with progress, closing(feed.run(evaluator)) as batches:
        for n_episodes in batches:
            n_steps = evaluator.n_transitions
            progress.update(((n_episodes or 0) if feed.n_episodes else n_steps) - progress.n)
            if board and n_steps // log_freq > reported_at // log_freq:
                reported_at = n_steps
                board.write(_estimates(feed, evaluator))
            if precision and n_steps >= next_check and evaluator.storage.episodes.endings.n_finished >= _FEWEST_TO_STOP:
                next_check = REFIT_GROWTH * n_steps
                if all(estimate.width <= 2 * precision for estimate in evaluator.estimates().values()):
                    break
    # The gaps in a log are listed by state, and a state that includes advice has a number that the user does not know.
    with_gaps = reads_log and not any(isinstance(target.policy, ReadsRows) for target in evaluator.targets.values())
    results = {
        name: with_returns(estimate, feed.returns(evaluator, name), feed.n_episodes, evaluator)
        for name, estimate in _estimates(feed, evaluator, with_gaps).items()
    }
    if board and reported_at != evaluator.n_transitions:
        board.write(results)
    for name, estimate in results.items():
        if precision and estimate.width > 2 * precision:
            results[name] = estimate.remarking(f"The data ran out before the interval was within ±{precision}.")
    return results


def _estimates(feed: EnvFeed | LogFeed, evaluator: Evaluator, with_gaps: bool = False) -> dict[str, Estimate]:
    estimates = evaluator.estimates(with_gaps=with_gaps)
    return {name: estimate.remarking(feed.caveat_for(evaluator)) for name, estimate in estimates.items()}
