"""The function through which a worker runs every task.

Dask unpickles a submitted function in the thread that sends the worker's heartbeats. If that imported torch, a worker
on a busy machine would fall silent for so long that the scheduler would restart it. So this module imports only the
standard library, and the real task arrives as bytes.
"""

import pickle
import threading
from functools import partial

_importing = threading.Lock()
"""Threads that import the same packages at once can meet half-initialised modules."""


def run_pickled(function: bytes, arguments: bytes) -> bytes:
    """Call a pickled function with pickled arguments, and return the pickled result.

    The result is pickled here because some executors would send tensors through shared memory. An error that would not
    survive pickling is raised as a RuntimeError with the same text.
    """
    try:
        with _importing:
            call = partial(pickle.loads(function), *pickle.loads(arguments))
        return pickle.dumps(call())
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise
