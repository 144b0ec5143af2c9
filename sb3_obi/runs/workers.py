"""Run tasks in this process, on local processes, or on any ``concurrent.futures.Executor``."""

import io
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from itertools import islice, starmap
from typing import Any

import cloudpickle
import loky

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import check_count
from sb3_obi.common.remote import run_pickled

AMPLE_TASKS = 256
"""So many tasks keep a large cluster busy. Up to twice as many are submitted at once, and no more, to bound memory."""
_MOST_JOBS_PER_CORE = 16
"""An env that waits on a server gains from several processes on a core, but more than this is surely a mistake."""
_MOST_RESTARTS = 2
"""Local processes that die more often than this are probably killed by the task itself."""
_IDLE_SECONDS = 60
"""An idle local process ends after this long, so that none outlives a parent that was killed."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return sb3_internals.reduced_model(value) or super().reducer_override(value)


def packed(job: object) -> bytes:
    """Pickle an object for the workers, lambdas and a notebook's classes included. Models go without their buffers."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(job)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise ValueError(
            f"the env, policies and features must be picklable to reach the workers ({error}); "
            "an env can be given as a function that makes one"
        ) from error
    return buffer.getvalue()


class Workers:
    """Runs tasks on ``n_jobs`` local processes, on an executor, or with neither in this process.

    The local processes start with the first task, and ``close`` ends them.
    """

    def __init__(self, n_jobs: int | None, executor: Executor | None) -> None:
        if n_jobs is not None and executor is not None:
            raise ValueError("give n_jobs or executor, not both")
        if not isinstance(executor, Executor | None):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, such as Dask's client.get_executor(), "
                f"got {type(executor).__name__}"
            )
        self.n_jobs = loky.cpu_count() if n_jobs == -1 else n_jobs
        if n_jobs is not None:
            check_count("n_jobs", self.n_jobs, 1, _MOST_JOBS_PER_CORE * (os.cpu_count() or 1))
        self.executor: Any = executor
        self.elsewhere = n_jobs is not None or executor is not None
        """Whether tasks leave this process."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[bytes]:
        """Start one task on the workers. Its ``result`` raises any error, such as that it cannot be pickled."""
        return self._submit(packed(function), arguments)

    def _submit(self, function: bytes, arguments: tuple[Any, ...]) -> Future[bytes]:
        if self.executor is None:
            # Ctrl-C reaches every process of a terminal, and it is this one's job to end the others.
            ignore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
            self.executor = loky.ProcessPoolExecutor(
                self.n_jobs, timeout=_IDLE_SECONDS, initializer=ignore_ctrl_c, env=_ONE_THREAD
            )
        future: Future[bytes] = Future()
        try:
            future = self.executor.submit(run_pickled, function, packed(arguments))
        except ValueError as error:
            future.set_exception(error)
        return future

    @staticmethod
    def result(future: Future[bytes]) -> Any:
        """Wait for a submitted task, and return its result or raise its error."""
        return pickle.loads(future.result())

    def in_order(self, function: Callable[..., Any], tasks: Iterable[tuple[Any, ...]]) -> Generator[Any, None, None]:
        """Yield ``function(*task)`` for each task in order.

        On workers, each task gets its own copy of the function as it was before the first result. If a local process
        dies, all are restarted and the unfinished tasks run again.
        """
        if not self.elsewhere:
            yield from starmap(function, tasks)
            return
        job = packed(function)
        unfinished = deque(tasks)
        futures: deque[Future[bytes]] = deque()
        n_restarts = 0
        try:
            while unfinished:
                try:
                    for task in islice(unfinished, len(futures), 2 * AMPLE_TASKS):
                        futures.append(self._submit(job, task))
                    result = self.result(futures[0])
                except BrokenExecutor:
                    if self.n_jobs is None or n_restarts == _MOST_RESTARTS:
                        raise
                    n_restarts += 1
                    self.close()
                    futures.clear()
                else:
                    unfinished.popleft()
                    futures.popleft()
                    yield result
        finally:
            if self.n_jobs is None:
                for future in futures:
                    future.cancel()

    def close(self) -> None:
        """End the local processes, if any were started. A user's executor is left running."""
        if self.n_jobs is not None and (executor := self.executor):
            self.executor = None
            executor.shutdown(kill_workers=True)
