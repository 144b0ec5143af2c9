"""Judge a policy that is learnt from the very log that judges it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any, Unpack

import numpy as np
from gymnasium.spaces import Discrete, Tuple

from sb3_obi.common.arrays import Array, check_count
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.common.spaces import Space
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.footprint import parting
from sb3_obi.core.guards import Fit
from sb3_obi.core.metrics import REWARD
from sb3_obi.core.settings import Settings
from sb3_obi.core.target import Target
from sb3_obi.core.transitions import Steps, Transitions
from sb3_obi.evaluator.footprints import chances_at, has_chances
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies import conversion
from sb3_obi.policies.advice import ByFold
from sb3_obi.policies.base import Context, Policy
from sb3_obi.policies.conversion import PolicyLike
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.runs.advice import for_first_parts
from sb3_obi.runs.cross_fitting import N_FOLDS, estimated_log_probs, folds_of, whole_log
from sb3_obi.runs.evaluate import EvaluateKeywords, Source, evaluate
from sb3_obi.runs.log_feed import LogFeed, layout_for
from sb3_obi.sources.logs.base import ROW, Layout
from sb3_obi.sources.logs.opening import as_one_table, is_log, is_table

_SAMPLED_STEPS = 2048


def evaluate_learner(
    fit: Callable[[Any], PolicyLike],
    log: Source,
    n_folds: int = N_FOLDS,
    seed: int | None = 0,
    **keywords: Unpack[EvaluateKeywords],
) -> Estimate:
    """The mean value of the policies that ``fit`` learns from all but one fold of a log, each judged on that fold.

    That is not quite the value of the policy learnt from the whole log, which has seen more and is usually a little
    better. To see whether it beats what was done, ``compare`` it with ``evaluate("behavior", log)``.

    >>> evaluate_learner(lambda rows: q_table, transitions).target
    'learner'

    :param fit: Takes some episodes, as a frame of a table's own rows or else as ``Transitions``, and returns a policy
    :param log: As for ``evaluate``. It is held in memory. A group is never split between folds
    :param seed: Seeds the folds, the bootstrap, and the global generators while ``fit`` runs
    :param keywords: Those of ``evaluate``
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
    folds, learnt = folds_of(transitions, steps, n_folds, seed), {}
    data = transitions if frame is None else frame
    of_rows = folds if frame is None else by_row(source, layout, transitions.infos[ROW], folds)
    stamps = []
    for fold in range(n_folds):
        with global_generators_kept(seed):
            learnt[f"of fold {fold}"] = policy = fit(data[of_rows != fold])
        stamps.append(_stamp(policy, feed, steps))
    if stamps != [_stamp(policy, feed, steps) for policy in learnt.values()]:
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
    held_out = replace(feed.log, batches=lambda *_: iter([_with_folds(transitions, folds)]), spaces=None)
    given = {
        "gamma": getattr(policies[0].model, "gamma", None) if given.get("metric", REWARD) == REWARD else None
    } | given
    estimate = evaluate({"learner": ByFold(policies)}, held_out, None, None, seed, **for_first_parts(given) | joint)
    fitted = _allowing_for_overlap(estimate.fit, _unsteadiness(policies, _sample(steps).observations, both))
    return replace(estimate.restated(fit=fitted), footprint=None).remarking(
        f"This is the mean value of the {n_folds} policies that were each learnt from {1 - 1 / n_folds:.0%} of the "
        "log, not that of one learnt from all of it."
    )


def _sample(steps: Steps) -> Steps:
    return steps[np.random.default_rng(0).permutation(len(steps))[:_SAMPLED_STEPS]]


def _stamp(given: PolicyLike, feed: LogFeed, steps: Steps) -> tuple[int, bytes]:
    """It changes if the policy does."""
    opened = feed.open({"": given})
    both = feed.spaces(opened)
    target = Target("", conversion.bound("policy from fit", opened[""], *both), *both, Settings(), Weights(0, 2))
    if isinstance(target.policy, StandIn) or not target.policy.markov:
        raise ValueError("fit must return a policy that acts on the present observation alone")
    sample = _sample(steps)
    return target.stamp(), target.log_probs(sample.observations, sample.actions, Context()).round(5).tobytes()


def _with_folds(transitions: Transitions, folds: Array) -> Transitions:
    return replace(
        transitions,
        observations=(transitions.observations, folds),
        next_observations=(transitions.next_observations, folds),
    )


def _unsteadiness(policies: list[Policy], observations: Array, both: tuple[Space, Space]) -> float:
    """From 0 to 1. Two policies share all but one of their folds, so they part that much less than unrelated ones."""
    targets = [Target("", policy, *both, Settings(), Weights(0, 2)) for policy in policies]
    if not has_chances(targets[0]):
        return 1.0
    pairs = combinations([chances_at(target, observations) for target in targets], 2)
    return min((len(policies) - 1) * float(np.mean([parting(*pair) for pair in pairs])), 1.0)


def _allowing_for_overlap(fit: Fit, unsteadiness: float) -> Fit:
    """A fold's luck also shapes the policies that the others judge, which can double the variance of their mean."""
    shuffled = np.random.default_rng(0).permutation(fit.deviations)
    runner_up = fit.runner_up and _allowing_for_overlap(fit.runner_up, unsteadiness)
    return replace(fit, deviations=fit.deviations + np.sqrt(unsteadiness) * shuffled, runner_up=runner_up)
