"""Run tasks on local processes, or on any ``concurrent.futures.Executor``."""

import io
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from itertools import islice
from typing import Any

import cloudpickle
import loky

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import check_count

_MOST_UNDER_WAY = 512
_MOST_RESTARTS = 2
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# A worker whose parent was killed outright ends by itself after this long.
_IDLE_SECONDS = 60


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return sb3_internals.reduced_model(value) or super().reducer_override(value)


def packed(job: object) -> bytes:
    """As bytes, lambdas and classes from a notebook get through any executor, and each task has its own copy."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(job)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise ValueError(
            f"the env, policies and features must be picklable to reach the workers ({error}); "
            "an env can be given as a function that makes one"
        ) from error
    return buffer.getvalue()


def _run_remotely(function: Callable[..., Any], *arguments: Any) -> bytes:
    try:
        # Left to themselves, some executors would send tensors through shared memory.
        return pickle.dumps(function(*arguments))
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise


class Workers:
    """With neither argument, tasks run in this process. Close it: that ends any processes that it started."""

    def __init__(self, n_jobs: int | None, executor: Executor | None) -> None:
        if n_jobs is not None and executor is not None:
            raise ValueError("give n_jobs or executor, not both")
        if not isinstance(executor, Executor | None):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, such as Dask's client.get_executor(), "
                f"got {type(executor).__name__}"
            )
        self.n_jobs = loky.cpu_count() if n_jobs == -1 else n_jobs
        if self.n_jobs is not None:
            check_count("n_jobs", self.n_jobs, 1, 16 * (os.cpu_count() or 1))
        self.executor, self.n_restarts = executor, 0

    @property
    def elsewhere(self) -> bool:
        return self.n_jobs is not None or self.executor is not None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> "Future[bytes]":
        return self._started().submit(_run_remotely, function, *arguments)

    @staticmethod
    def result(future: "Future[bytes]") -> Any:
        return pickle.loads(future.result())

    def in_order(self, function: Callable[..., Any], tasks: Iterable[tuple[Any, ...]]) -> Generator[Any, None, None]:
        """Each task's result. Few are under way at once, so that results cannot pile up behind a slow one."""
        if not self.elsewhere:
            yield from (function(*task) for task in tasks)
            return
        waiting = iter(tasks)
        room = 4 * self.n_jobs if self.n_jobs else _MOST_UNDER_WAY
        unfinished: deque[tuple[Any, ...]] = deque()
        futures: deque[Future[bytes]] = deque()
        try:
            while True:
                unfinished.extend(islice(waiting, room - len(unfinished)))
                if not unfinished:
                    return
                try:
                    for task in islice(unfinished, len(futures), None):
                        futures.append(self.submit(function, *task))
                    result = self.result(futures[0])
                except BrokenExecutor:
                    if self.n_jobs is None or self.n_restarts == _MOST_RESTARTS:
                        raise
                    self.n_restarts += 1
                    self.close()
                    futures.clear()
                    continue
                unfinished.popleft()
                futures.popleft()
                yield result
        finally:
            for future in futures if self.n_jobs is None else ():
                future.cancel()

    def _started(self) -> Executor:
        if self.executor is None:
            # Ctrl-C reaches every process of a terminal, and it is this one's job to end the others.
            deaf = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
            self.executor = loky.ProcessPoolExecutor(
                self.n_jobs, timeout=_IDLE_SECONDS, initializer=deaf, env=_ONE_THREAD
            )
        assert self.executor is not None
        return self.executor

    def close(self) -> None:
        if self.n_jobs is not None and (executor := self.executor) is not None:
            self.executor = None
            executor.shutdown(kill_workers=True)  # type: ignore[call-arg]
