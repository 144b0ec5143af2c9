"""Evaluate a way of learning a policy from a log, by cross-validation on that log."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any, Unpack

import numpy as np
from gymnasium.spaces import Discrete, Tuple

from sb3_obi.common import spaces
from sb3_obi.common.arrays import check_count
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.common.spaces import Space
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Fit
from sb3_obi.core.metrics import REWARD
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.target import MAX_ACTIONS, Target
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies import conversion
from sb3_obi.policies.advice import ByFold
from sb3_obi.policies.base import Context, Policy
from sb3_obi.policies.conversion import PolicyLike
from sb3_obi.policies.functions import checksum
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.runs.evaluate import EvaluateKeywords, Source, evaluate
from sb3_obi.runs.logs.advice import for_first_parts
from sb3_obi.runs.logs.cross_fitting import N_FOLDS, estimated_log_probs, folds_of, whole_log
from sb3_obi.runs.logs.feed import LogFeed, layout_for
from sb3_obi.sources.logs.base import ROW, Layout
from sb3_obi.sources.logs.opening import as_one_table, is_log, is_table

_SAMPLED_STEPS = 2048
"""The steps on which policies are compared. They give a rate of disagreement to about one part in a hundred."""


def evaluate_learner(
    fit: Callable[[Any], PolicyLike],
    log: Source,
    n_folds: int = N_FOLDS,
    seed: int | None = 0,
    **keywords: Unpack[EvaluateKeywords],
) -> Estimate:
    """Estimates the mean value of the policies that ``fit`` learns from all but one fold, each judged on that fold.

    That is not quite the value of the policy learnt from the whole log, which has seen more and is usually a little
    better. To see whether it beats what was done, ``compare`` it with ``evaluate("behavior", log)``.

    >>> evaluate_learner(lambda rows: q_table, transitions).target
    'learner'

    :param fit: Takes some episodes, as a frame of a table's own rows or else as ``Transitions``, and returns a policy
    :param log: Any log that ``evaluate`` takes. It is held in memory. A group is never split between folds
    :param seed: Seeds the folds, the bootstrap, and the global generators while ``fit`` runs
    :param keywords: The keywords of ``evaluate``
    """
    check_count("n_folds", n_folds, 2)
    given: dict[str, Any] = dict(keywords)
    if "n_steps" in given:
        raise TypeError("evaluate_learner reads the whole log, so it takes no n_steps; pass fewer rows")
    layout = Layout(given.pop("columns", None) or {}, given.pop("ends", None))
    source: Any = as_one_table(log, layout, always=True) if isinstance(log, list | tuple) else log
    if not is_log(source):
        raise TypeError(f"log must be a frame, a path, a replay buffer or a Minari dataset, got {type(log).__name__}")
    from sb3_obi.sources.logs.table_in_memory import by_row, loaded

    frame, source = loaded(source) if is_table(source) else (None, source)
    layout = layout_for([source], layout, given.get("metric") or REWARD)
    feed = LogFeed([source], layout, None, (given.pop("observation_space", None), given.pop("action_space", None)))
    transitions, steps = whole_log(feed, *feed.spaces({}))
    folds = folds_of(transitions, steps, n_folds, seed)
    data = transitions if frame is None else frame
    of_rows = folds if frame is None else by_row(source, layout, transitions.infos[ROW], folds)
    sample = _sample(steps)
    learnt, stamps = {}, []
    for fold in range(n_folds):
        with global_generators_kept(seed):
            learnt[f"of fold {fold}"] = policy = fit(data[of_rows != fold])
        stamps.append(_stamp(policy, feed, sample))
    if stamps != [_stamp(policy, feed, sample) for policy in learnt.values()]:
        raise ValueError(
            "a later call of fit changed the policy that an earlier one returned, which has thus seen the episodes "
            "that judge it; make a new model, or table, inside fit"
        )
    opened = feed.open(learnt)
    both = feed.spaces(opened)
    policies = [conversion.bound(f"policy {name}", policy, *both) for name, policy in opened.items()]
    if (classifier := given.pop("propensity_model", None)) is not None:
        feed.log_probs = estimated_log_probs(classifier, feed, both, seed)

    transitions, steps = whole_log(feed, *both)
    joint: dict[str, Any] = {"observation_space": Tuple([both[0], Discrete(n_folds)]), "action_space": both[1]}
    with_folds = replace(
        transitions,
        observations=(transitions.observations, folds),
        next_observations=(transitions.next_observations, folds),
    )
    held_out = replace(feed.log, batches=lambda *_: iter([with_folds]), spaces=None)
    if given.get("metric", REWARD) == REWARD:
        given.setdefault("gamma", getattr(policies[0].model, "gamma", None))
    estimate = evaluate({"learner": ByFold(policies)}, held_out, None, None, seed, **for_first_parts(given) | joint)
    fitted = _allowing_for_overlap(estimate.fit, _instability(policies, _sample(steps), *both))
    return replace(estimate.restated(fit=fitted), policy_on_data=None).remarking(
        f"This is the mean value of the {n_folds} policies that were each learnt from {1 - 1 / n_folds:.0%} of the "
        "log, not that of one learnt from all of it."
    )


def _sample(steps: Steps) -> Steps:
    return steps[np.random.default_rng(0).permutation(len(steps))[:_SAMPLED_STEPS]]


def _stamp(given: PolicyLike, feed: LogFeed, sample: Steps) -> tuple[int, int]:
    """Returns two hashes that change if a policy does: its own, and that of its log-probabilities on the sample."""
    opened = feed.open({"": given})
    both = feed.spaces(opened)
    target = Target("", conversion.bound("policy from fit", opened[""], *both), *both, Settings(), Weights(0, 2))
    if isinstance(target.policy, StandIn) or not target.policy.markov:
        raise ValueError("fit must return a policy that acts on the present observation alone")
    return target.stamp(), checksum(target.log_probs(sample.observations, sample.actions, Context()))


def _instability(policies: list[Policy], sample: Steps, observation_space: Space, action_space: Space) -> float:
    """Returns, from 0 to 1, how often two policies would disagree if they were learnt from unrelated data.

    Two of these policies differ in only one of their K − 1 folds, so their mean total variation distance is multiplied
    by K − 1. Where the actions are too many to list, the result is the worst case, 1.
    """
    if spaces.size(action_space) > MAX_ACTIONS:
        return 1.0
    observations = spaces.unpack(observation_space, sample.observations)
    chances = [policy.probabilities_of_all(observations, action_space) for policy in policies]
    distance = np.mean([abs(first - second).sum(axis=1) / 2 for first, second in combinations(chances, 2)])
    return min((len(policies) - 1) * float(distance), 1.0)


def _allowing_for_overlap(fit: Fit, instability: float) -> Fit:
    """Returns the fit with its variance multiplied by 1 + ``instability``.

    The noise in one fold also shapes the policies that the other folds judge, which can double the variance.
    """
    shuffled = np.random.default_rng(0).permutation(fit.deviations)
    runner_up = fit.runner_up and _allowing_for_overlap(fit.runner_up, instability)
    return replace(fit, deviations=fit.deviations + np.sqrt(instability) * shuffled, runner_up=runner_up)
