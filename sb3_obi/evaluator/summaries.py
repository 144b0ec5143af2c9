"""Summaries: memories that hold sums but no transitions, and so can be sent elsewhere and added up."""

import copy
from typing import Any

import numpy as np

from sb3_obi.core.settings import Settings
from sb3_obi.core.target import Target
from sb3_obi.core.window import Window
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.evaluator.probe import Probe
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.evaluator.storage import Memory
from sb3_obi.lsa.weights import SEGMENTS


def check_mergeable(settings: Settings) -> None:
    if settings.step_size is not None:
        raise ValueError(
            "scalar steps follow one stream in order, so they cannot be split up or merged; "
            "leave step_size out, or use evaluate_federated"
        )
    if settings.scheme == SEGMENTS:
        raise ValueError(
            f"interval={settings.interval!r} reads one stream in order, so it cannot be split up or merged; "
            "use 'plugin' or the default"
        )


def summarize(memory: Memory, targets: list[Target], keep_groups: bool = False) -> Memory:
    """For the targets as they are now. It shares nothing with ``memory``.

    :param keep_groups: Other summaries may hold more of the same groups
    """
    check_mergeable(targets[0].settings)
    snapshot, summary = Snapshot(memory), copy.copy(memory)
    summary.window = Window(memory.window.chunk_length, memory.window.max_bytes)
    summary.episodes, summary.counts = copy.deepcopy((memory.episodes, memory.counts))
    summary.episodes.detach(keep_groups)
    summary.merged = memory.merged + [memory.episodes.digest] * (len(memory.window) > 0)
    summary.evidence = {}
    summary.trained_names = [target.name for target in targets if memory.trained(target)]
    summary.first_stamps = {target.name: target.stamp() for target in targets}
    summary.probes, summary.learners = {target.name: Probe.of(target) for target in targets}, {}
    with np.errstate(all="ignore"):
        if summary.counts is not None and memory.episodes.has_data:
            summary.counts.trim()
            summary.evidence = {target.name: snapshot.evidence(target) for target in targets}
        for target in targets:
            summary.learners[target.name] = {
                kind: snapshot.learner(kind, target) for kind in memory.learner_kinds(target)
            }
            for learner in summary.learners[target.name].values():
                learner.detach()
    return summary


def repeats(memory: Memory, summary: Memory) -> bool:
    """Whether a stream in each began alike. Two very short ones may do so by chance."""
    return summary.episodes.n_steps > 100 * len(summary.merged) and not set(summary.merged).isdisjoint(memory.merged)


def absorb(memory: Memory, summary: Memory, targets: list[Target], same_groups: bool = False) -> None:
    """Add a summary, which is used up, to an empty memory or to another summary.

    :param same_groups: Both have the same seed, and a group's steps may be in both, so it must keep its weights
    """
    if not summary.episodes.n_steps:
        return
    # Streams with one seed give their n-th episodes the same weights. Shuffling the replicates makes them independent.
    order = np.arange(targets[0].weights.n_columns)
    if not (same_groups and len(summary.episodes.groups)):
        np.random.default_rng([summary.episodes.digest, len(memory.merged)]).shuffle(order)
    with np.errstate(all="ignore"):
        if memory.counts is not None and summary.counts is not None:
            summary.counts.reorder(order)
            memory.counts.absorb(summary.counts)
        for target in targets:
            learners: dict[str, Any] = memory.learners[target.name]
            for kind, theirs in summary.learners[target.name].items():
                theirs.reorder(order)
                learners[kind] = learners[kind].merged(theirs, target) if kind in learners else theirs
    memory.episodes.absorb(summary.episodes)
    memory.merged += summary.merged
    for name, evidence in summary.evidence.items():
        memory.evidence[name] = memory.evidence.get(name, Evidence.none()) + evidence
    memory.trained_names = sorted({*memory.trained_names, *summary.trained_names})
    memory.lacks_probabilities |= summary.lacks_probabilities
