"""Make the running sums that a file from an older release lacks. That needs the targets, which no file holds."""

import numpy as np

from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import Target
from sb3_obi.evaluator.kinds import Kind, new_sums
from sb3_obi.evaluator.storage import Storage


@np.errstate(all="ignore")
def make_missing_sums(storage: Storage, targets: list[Target]) -> None:
    """Add the sums that can be made from the stored steps. Most need every step that was counted to be stored."""
    episodes, stored = storage.episodes, storage.window
    is_whole = len(stored) == episodes.n_steps - episodes.endings.n_left_out - storage.n_forgotten
    for target in targets:
        own = storage.running_sums(target)
        empty = [own[Kind.SCORES]] if target.name in storage.unscored and Kind.SCORES in own else []
        if own and is_whole and Kind.PAST in storage.needed_sums(target) and Kind.PAST not in own:
            empty.append(own.setdefault(Kind.PAST.value, new_sums(Kind.PAST, target)))
        window = Window(stored.chunk_length, stored.max_bytes)
        for chunk in stored.chunks:
            window.chunks.append(chunk)
            for sums in empty:
                sums.add(target, chunk, window)
    storage.unscored = []
    if storage.counts is not None and is_whole and not len(storage.counts.by_age):
        for part in stored.parts(len(stored)):
            storage.counts.count_ages(part)
