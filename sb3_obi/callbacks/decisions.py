"""Act on the callback's reports: keep the best checkpoint, and stop once the policy is good enough."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)

from sb3_obi.callbacks.checkpoint import Checkpoint
from sb3_obi.callbacks.plain_data import from_plain_data
from sb3_obi.common.arrays import check_real
from sb3_obi.core.estimate import Estimate
from sb3_obi.inference.intervals import level_for_look
from sb3_obi.inference.spread import SCHEME_OF_KIND
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.runs.contest import FEWEST_TO_TRUST


def over_all_looks(estimate: Estimate, look: int) -> Estimate:
    """Widen the interval of report number ``look``, so that the intervals of all reports hold at once."""
    kind = "se" if SCHEME_OF_KIND[estimate.interval].has_ensemble else estimate.interval
    stricter = estimate.restated(level_for_look(estimate.confidence_level, look), interval=kind)
    return replace(stricter, confidence_level=estimate.confidence_level, interval="anytime")


class Decisions:
    """Keeps the best checkpoint and calls the child callbacks, after each report of the ``parent`` callback."""

    def __init__(
        self, parent: Any, folder: AnyPath | None, on_new_best: BaseCallback | None, after_eval: BaseCallback | None
    ) -> None:
        for name, child in (("callback_on_new_best", on_new_best), ("callback_after_eval", after_eval)):
            if not isinstance(child, BaseCallback | None):
                raise TypeError(f"{name} must be an SB3 callback, got {type(child).__name__}")
        self.parent, self.on_new_best, self.after_eval = parent, on_new_best, after_eval
        self.folder = None if folder is None else os.fspath(folder)
        self.best: Estimate | None = None
        self.improved = False

    def begin(self) -> None:
        """Make the folder, and start the child callbacks."""
        if self.folder is not None:
            Path(self.folder).mkdir(parents=True, exist_ok=True)
        for child in filter(None, (self.on_new_best, self.after_eval)):
            child.parent = self.parent
            child.init_callback(self.parent.model)
            child.on_training_start(self.parent.locals, self.parent.globals)

    def keep_if_best(self, estimate: Estimate, snapshot: Checkpoint | None) -> None:
        """Save the model if this estimate has the highest lower bound so far.

        :param snapshot: The model that the estimate is for, if training has moved on since
        """
        self.improved = False
        if estimate.lower > (-math.inf if self.best is None else self.best.lower):
            if self.folder is not None:
                (snapshot or Checkpoint.of(self.parent.model)).save_as_best(self.folder)
            self.best, self.improved = estimate, True

    def notify(self) -> bool:
        """Call the child callbacks, and say whether training should go on."""
        # The best return may rise while the value has no bound.
        is_due = self.improved or isinstance(self.on_new_best, StopTrainingOnRewardThreshold)
        children = filter(None, (self.on_new_best if is_due else None, self.after_eval))
        answers = []
        for child in children:
            if isinstance(child, StopTrainingOnNoModelImprovement) and self.parent.best_mean_reward == -math.inf:
                continue
            child.update_locals(self.parent.locals)
            answers.append(child.on_step())
        return all(answers)


class StopTrainingOnLowerBound(BaseCallback):
    """Stop once a target's value is shown to exceed ``threshold``.

    Pass it to either of our callbacks as ``callback_after_eval``. Each report is tested at a stricter level, so
    the chance of ever stopping wrongly stays within one minus the confidence level, however long training runs.

    :param target: The name of the target. By default it is the first
    """

    def __init__(self, threshold: float, target: str | None = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.threshold = from_plain_data("threshold", threshold)
        self.target = target
        check_real("threshold", self.threshold, math.isfinite, "finite")

    def _on_training_start(self) -> None:
        names = getattr(self.parent, "target_names", None)
        if names is None:
            raise ValueError("pass StopTrainingOnLowerBound to a callback of sb3_obi's, as callback_after_eval")
        if getattr(self.parent, "n_eval_episodes", math.inf) < FEWEST_TO_TRUST:
            raise ValueError(
                f"StopTrainingOnLowerBound needs n_eval_episodes of at least {FEWEST_TO_TRUST}: "
                "in fewer, a policy that often crashes may not have yet"
            )
        if self.target not in (None, *names):
            raise ValueError(f"target must be one of {names}, got {self.target!r}")

    def _on_step(self) -> bool:
        parent: Any = self.parent
        name = self.target or parent.history[0].target
        reports = [estimate for estimate in parent.history if estimate.target == name]
        bound = over_all_looks(reports[-1].restated(alternative="greater"), len(reports)).lower
        if bound > self.threshold and self.verbose:
            print(f"Stopping training: the value of {name} is at least {bound:.4g}, above {self.threshold:g}")
        return not bound > self.threshold
