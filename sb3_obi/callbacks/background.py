"""Run a callback's episodes in a worker process, while training goes on."""

import inspect
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pickle import PicklingError
from types import FrameType
from typing import Any, NamedTuple, Protocol

from sb3_obi.common import sb3_internals
from sb3_obi.common.frozen import Frozen
from sb3_obi.runs.workers import Workers

_SECONDS_BETWEEN_CHECKS = 0.2
"""How often to look whether training has ended. It is too short to notice, and too long to cost anything."""
_MOST_FAILURES = 3
"""After the worker has failed this often, the episodes are played in this process."""


class Job(Protocol):
    def run(self) -> Any: ...


class _Pending(NamedTuple):
    job: Frozen
    future: Future[bytes] | None
    then: Callable[[Any], bool]


def _run(job: Frozen) -> Any:
    return job.thawed().run()


def _prepare(trainer: int) -> None:
    """Run first in the worker. Importing this package takes some seconds, which training need not wait for."""
    import sb3_obi.callbacks.policy_evaluation  # noqa: F401

    threading.Thread(target=_exit_after, args=(trainer,), daemon=True).start()


def _exit_after(trainer: int) -> None:
    """End the worker once the training process is gone. One that is killed cannot close its worker."""
    while os.getppid() == trainer:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(0)


class Background:
    """Runs one job at a time in a worker. A job that the worker fails to finish is run here, to the same result."""

    def __init__(self) -> None:
        self.workers = Workers(1, None)
        self.pending: _Pending | None = None
        self.n_failures = 0
        self.is_closed = threading.Event()
        self.workers.submit(_prepare, os.getpid())
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if learn := next((frame for frame in frames if frame.f_code.co_name == "learn"), None):
            threading.Thread(target=self._close_after, args=(learn, threading.get_ident()), daemon=True).start()

    def __reduce__(self) -> tuple[Any, ...]:
        """Become None in a copy of the callback, which is not in training."""
        return type(None), ()

    def submit(self, job: Job, then: Callable[[Any], bool]) -> bool:
        """Send a copy of the job as it is now, and say whether training should go on.

        :param then: Takes its result, and says whether training should go on
        """
        try:
            frozen, future = Frozen(job, sb3_internals.reduced_model), None
        except (TypeError, ValueError, RuntimeError, PicklingError) as error:
            self._fail(error)
            return then(job.run())
        # A worker that has died shows when the result is due.
        with suppress(RuntimeError):
            future = self.workers.submit(_run, frozen) if self.n_failures < _MOST_FAILURES else None
        self.pending = _Pending(frozen, future, then)
        return True

    def deliver(self, wait: bool) -> bool:
        """Pass on the result if there is one, and say whether training should go on."""
        pending = self.pending
        if pending is None or not (wait or pending.future is None or pending.future.done()):
            return True
        self.pending = None
        if pending.future is not None and pending.future.exception() is None:
            return pending.then(self.workers.result(pending.future))
        self._fail(None if pending.future is None else pending.future.exception())
        return pending.then(_run(pending.job))

    def _fail(self, error: BaseException | None) -> None:
        self.n_failures += 1
        self.workers.close()
        if self.n_failures == 1:
            cause = f" ({type(error).__name__})" * bool(error)
            warnings.warn(f"The background worker failed{cause}. Its episodes were played here instead.", stacklevel=2)

    def close(self) -> None:
        """End the worker."""
        self.is_closed.set()
        self.workers.close()

    def _close_after(self, learn: FrameType, thread: int) -> None:
        """End the worker once ``learn()`` is no longer running.

        SB3 tells no callback when an error or Ctrl-C ends it, so the only way to know is to look at the thread's stack.
        """
        while not self.is_closed.wait(_SECONDS_BETWEEN_CHECKS):
            innermost = sys._current_frames().get(thread)
            if innermost is None or all(frame is not learn for frame, _ in traceback.walk_stack(innermost)):
                self.close()
