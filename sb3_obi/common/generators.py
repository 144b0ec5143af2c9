"""Protect the global random generators of Python, NumPy and torch, which the user's training draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def global_generators_kept(seed: int | None = None) -> Iterator[None]:
    """Restore the global generators to their present states when the block ends.

    :param seed: Seeds them inside the block. Without it, successive blocks would draw the same numbers
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)  # noqa: NPY002
                for generator in (torch.default_generator, *torch.cuda.default_generators):
                    generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def next_global_draws() -> tuple[float, ...]:
    """Return one draw from each global generator, to show whether other code has drawn from any of them.

    Call it inside ``global_generators_kept``.
    """
    generators = (torch.default_generator, *torch.cuda.default_generators)
    of_torch = (torch.rand(1, generator=each, device=each.device).item() for each in generators)
    return random.random(), np.random.random(), *of_torch  # noqa: NPY002
