"""Make and add up summaries. A summary is a storage with sums but no transitions, so it can be sent elsewhere."""

import copy

import numpy as np

from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.estimators.counts.evidence import Evidence
from sb3_obi.estimators.model.estimator import LearnedModel
from sb3_obi.evaluator.kinds import new_sums
from sb3_obi.evaluator.sample_outputs import SampleOutputs
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.evaluator.storage import Storage

_ALIKE_BY_CHANCE = 100
"""Two streams of up to this many steps may be equal by chance, as on a small deterministic task."""


def check_mergeable(settings: Settings) -> None:
    """Raise if these settings need one stream in time order."""
    if settings.step_size is not None:
        raise ValueError(
            "scalar steps follow one stream in order, so they cannot be split up or merged; "
            "leave step_size out, or use evaluate_federated"
        )
    if settings.scheme.is_path:
        raise ValueError(
            f"interval={settings.interval!r} reads one stream in order, so it cannot be split up or merged; "
            "use 'plugin' or the default"
        )


def summarize(storage: Storage, targets: list[Target], keep_groups: bool = False) -> Storage:
    """Make a summary for the targets as they are now. It shares no memory with ``storage``.

    :param keep_groups: Other summaries may hold more of the same groups
    """
    check_mergeable(targets[0].settings)
    summary = copy.copy(storage)
    summary.window = Window(storage.window.chunk_length, storage.window.max_bytes)
    summary.episodes, summary.counts = copy.deepcopy((storage.episodes, storage.counts))
    summary.episodes.detach(keep_groups)
    summary.merged = storage.merged + [storage.episodes.digest] * (len(storage.window) > 0)
    summary.evidence = {}
    summary.model = LearnedModel()
    summary.trained_names = [target.name for target in targets if storage.trained(target)]
    summary.first_stamps = {target.name: target.stamp() for target in targets}
    summary.sample_outputs = {target.name: SampleOutputs.of(target) for target in targets}
    summary.estimators = {}
    with Snapshot.of(storage) as snapshot:
        if summary.counts is not None and storage.episodes.has_data:
            summary.counts.detach()
            summary.evidence = {target.name: snapshot.evidence(target) for target in targets}
        for target in targets:
            summary.estimators[target.name] = {
                kind.value: snapshot.sums(kind, target) for kind in storage.needed_sums(target)
            }
            for estimator in summary.estimators[target.name].values():
                estimator.detach()
    return summary


def repeats(storage: Storage, summary: Storage) -> bool:
    """Say whether the summary holds a stream that began exactly as one in the storage did."""
    return summary.episodes.n_steps > _ALIKE_BY_CHANCE * len(summary.merged) and not set(summary.merged).isdisjoint(
        storage.merged
    )


def absorb(storage: Storage, summary: Storage, targets: list[Target], same_groups: bool = False) -> None:
    """Add a summary, which is used up, to an empty storage or to another summary.

    :param same_groups: Both have the same seed, and a group's steps may be in both, so it must keep its weights
    """
    if not summary.episodes.n_steps:
        return
    # Streams with one seed give their n-th episodes the same weights. Shuffling the replicates makes them independent.
    order = np.arange(targets[0].weights.n_columns)
    if not (same_groups and len(summary.episodes.groups)):
        np.random.default_rng([summary.episodes.digest, len(storage.merged)]).shuffle(order)
    with np.errstate(all="ignore"):
        if storage.counts is not None and summary.counts is not None:
            storage.counts.merged(summary.counts, order, targets[0])
        for target in targets:
            ours = storage.estimators[target.name]
            for kind, theirs in summary.estimators[target.name].items():
                ours[kind] = (ours.get(kind) or new_sums(kind, target)).merged(theirs, order, target)
    storage.episodes.absorb(summary.episodes)
    storage.merged += summary.merged
    for name, evidence in summary.evidence.items():
        storage.evidence[name] = storage.evidence.get(name, Evidence.none()) + evidence
    storage.trained_names = sorted({*storage.trained_names, *summary.trained_names})
    storage.lacks_probabilities |= summary.lacks_probabilities
