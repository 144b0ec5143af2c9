"""Merge evaluators that were filled apart."""

import os
from collections.abc import Iterable
from typing import Any

from sb3_obi.common.spaces import are_alike
from sb3_obi.core.metrics import saved_form
from sb3_obi.core.settings import Features
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.evaluator.summaries import absorb, repeats
from sb3_obi.policies.conversion import Targets
from sb3_obi.policies.sb3.loading import AnyPath


def merge(
    evaluators: Iterable[Evaluator | AnyPath], target: Targets | None = None, features: Features | None = None
) -> Evaluator:
    """Make one evaluator for the data of all. They may have any seeds, and are left as they are.

    Groups of different evaluators are different groups. The level and the kind of interval are the first one's.

    >>> sites = [Evaluator(Discrete(16), Discrete(4), q_table) for _ in range(2)]
    >>> sites[0].update(transitions[:2000]), sites[1].update(transitions[2000:])
    (None, None)
    >>> merge(site.summary() for site in sites).n_transitions
    5000

    :param evaluators: Evaluators, their summaries, or files of either
    :param target: The targets that the files cannot hold, as for ``Evaluator.load``
    :param features: The function for features, if the files were made with one
    """
    if isinstance(evaluators, Evaluator | str | os.PathLike):
        raise TypeError("evaluators must be a list of evaluators, or of their files")
    merged = None
    for place, given in enumerate(evaluators):
        if not isinstance(given, Evaluator | str | os.PathLike):
            raise TypeError(f"evaluators[{place}] must be an Evaluator or a path, got {type(given).__name__}")
        site = given if isinstance(given, Evaluator) else Evaluator.load(given, target, features)
        if merged is None:
            policies = {name: each.policy for name, each in site.targets.items()}
            merged = Evaluator(site.observation_space, site.action_space, policies, **vars(site.settings))
        name = f"evaluators[{place}]" if site is given else str(given)
        for subject in _disagreements(merged, site):
            raise ValueError(f"{name} cannot be merged: it disagrees on {subject}")
        summary = site.summary().storage
        if repeats(merged.storage, summary):
            raise ValueError(f"{name} cannot be merged: it repeats data that an earlier one holds")
        # The sites share one env, so what any has stated of it holds for all.
        merged.assume(
            merged.settings.markov or site.settings.markov, merged.settings.stationary or site.settings.stationary
        )
        absorb(merged.storage, summary, list(merged.targets.values()))
    if merged is None:
        raise ValueError("evaluators must hold at least one evaluator")
    return merged


def _terms(evaluator: Evaluator) -> dict[str, Any]:
    """Give everything that two evaluators must agree on, by the name that an error message uses."""
    settings, weights = evaluator.settings, next(iter(evaluator.targets.values())).weights
    return {
        "observation_space": evaluator.observation_space,
        "action_space": evaluator.action_space,
        "the names in target": sorted(evaluator.targets),
        **{name: getattr(settings, name) for name in ("gamma", "estimand", "trace_decay", "weights")},
        "metric": saved_form(settings.metric),
        "horizon": settings.return_horizon,
        "the sums that its interval keeps": weights.scheme,
        "n_bootstrap": weights.n_columns,
    }


def _disagreements(merged: Evaluator, site: Evaluator) -> Iterable[str]:
    """Name each thing that keeps the site from being merged."""
    for (name, ours), theirs in zip(_terms(merged).items(), _terms(site).values(), strict=True):
        if not are_alike(ours, theirs):
            yield f"{name}, {theirs} against {ours}"
    for name, target in merged.targets.items():
        own = site.targets[name]
        # With transitions to read again, a target may have changed since the sums began.
        changed = own.stamp() != site.storage.first_stamps[name]
        differences = site.storage.sample_outputs[name].differences(target)
        if "features" in differences:
            yield "features"
        if own.stamp() != target.stamp() or (not len(site.storage.window) if changed else "target" in differences):
            yield f"the target {name!r}; a model counts as the same only in the same form, such as deterministic"
