"""Take arguments in the form that a YAML file gives them, as the RL Zoo's settings do."""

import contextlib
from collections.abc import Mapping
from typing import Any

from sb3_obi.lsa.step_sizes import Constant, Polynomial

_COUNTS = (
    "log_freq",
    "eval_steps",
    "n_eval_episodes",
    "max_eval_episodes",
    "horizon",
    "n_bootstrap",
    "seed",
    "history_bytes",
    "burn_in",
    "t0",
)
_REALS = ("threshold", "gamma", "trace_decay", "confidence_level", "alpha", "alpha0", "eta", "step_ratio")


def from_plain_data(name: str, value: Any) -> Any:
    """Convert one argument. YAML reads ``1e-3`` as text, and can give a step size only as a mapping."""
    if name == "step_size" and isinstance(value, Mapping):
        arguments = {key: from_plain_data(key, item) for key, item in value.items()}
        return (Constant if "alpha" in value else Polynomial)(**arguments)
    if name in _COUNTS + _REALS and isinstance(value, str):
        # Text that is no number is left for the argument's own check to name.
        with contextlib.suppress(ValueError):
            value = float(value)
    return int(value) if name in _COUNTS and isinstance(value, float) and value.is_integer() else value
