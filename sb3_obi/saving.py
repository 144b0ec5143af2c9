"""One versioned file for evaluators and callbacks: a zip of NumPy arrays, and JSON that arranges them.

Only the classes named here are rebuilt, and nothing is unpickled. The names of their attributes are part
of the format: a change to them needs a new ``FORMAT`` and a migration.
"""

import io
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from sb3_obi.arrays import Array
from sb3_obi.evaluation.approximation import Tally
from sb3_obi.evaluation.counts import Counts
from sb3_obi.evaluation.doubly_robust import WeightedCounts
from sb3_obi.evaluation.episodes import Episodes
from sb3_obi.evaluation.estimate import Estimate
from sb3_obi.evaluation.features import FeatureMap
from sb3_obi.evaluation.fixed_point import FixedPointLearner
from sb3_obi.evaluation.guards import Cover, Fit, Include, Pad, RareOutcomes, Reach, Remark, Unbounded
from sb3_obi.evaluation.hidden_state import Evidence
from sb3_obi.evaluation.memory import Memory
from sb3_obi.evaluation.probe import Probe
from sb3_obi.evaluation.starts import Starts
from sb3_obi.evaluation.survival import Survival
from sb3_obi.evaluation.time_limits import Endings
from sb3_obi.evaluation.transitions import Steps
from sb3_obi.evaluation.weighted import WeightedLearner
from sb3_obi.evaluation.window import Window
from sb3_obi.inference.intervals import Interval
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.path import IteratePath
from sb3_obi.lsa.scalar_gain import ScalarGain
from sb3_obi.lsa.step_sizes import Constant, Polynomial
from sb3_obi.lsa.weights import Weights
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.loading import AnyPath
from sb3_obi.policies.stand_ins import LoggedBehavior, Optimal
from sb3_obi.policies.tabular import TabularPolicy

FORMAT = 1

_PLAIN_DATA = (
    *(Memory, Episodes, Counts, Window, Steps, FixedPointLearner, WeightedLearner, Starts, Survival, Tally, FeatureMap),
    *(MatrixGain, ScalarGain, Rows, Weights, Polynomial, Constant, IteratePath, LoggedBehavior, Optimal),
    *(Estimate, Fit, Cover, Include, Pad, RareOutcomes, Reach, Remark, Unbounded, Interval),
    *(Evidence, Probe, WeightedCounts, Endings),
)
# These are rebuilt by their constructors, from the attributes of the same names.
_CONSTRUCTED: dict[type, tuple[str, ...]] = {
    TabularPolicy: ("probabilities",),
    EpsilonGreedy: ("q_table", "epsilon", "ties"),
    spaces.Discrete: ("n", "start"),
    spaces.MultiDiscrete: ("nvec", "start"),
    spaces.MultiBinary: ("n",),
    spaces.Box: ("low", "high"),
    spaces.Dict: ("spaces",),
    spaces.Tuple: ("spaces",),
}
_CLASSES = {kind.__name__: kind for kind in (*_PLAIN_DATA, *_CONSTRUCTED)}


def if_savable(policy: Any) -> Any:
    return policy if type(policy) in _CLASSES.values() and policy.model is None else None


def targets_again(saved: dict[str, Any], given: Any) -> dict[str, Any]:
    """The saved targets, with those that the file could not hold filled in."""
    missing = [name for name, policy in saved.items() if policy is None]
    if not isinstance(given, Mapping):
        given = {} if given is None else {next(iter(missing or saved)): given}
    if not set(missing) <= set(given) <= set(saved):
        raise ValueError(f"the file is for the targets {list(saved)}, and cannot hold {missing}; pass those as target=")
    return saved | dict(given)


def settings_again(saved: dict[str, Any], features: Any) -> dict[str, Any]:
    if saved["features"] != (features is not None):
        raise ValueError("features must be passed again if, and only if, they were used before saving")
    return saved | {"features": features}


def write(path: AnyPath, kind: str, state: dict[str, Any]) -> None:
    arrays: list[Array] = []
    header = json.dumps({"product": "sb3_obi", "format": FORMAT, "kind": kind, "state": _encode(state, arrays)})
    with replaced_atomically(Path(path)) as file:
        np.savez_compressed(file, *arrays, header=np.frombuffer(header.encode(), np.uint8))


@contextmanager
def replaced_atomically(path: Path) -> Iterator[io.BufferedWriter]:
    """The old file stays whole until the new one is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: AnyPath, kind: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            if archive.zip is None or archive.zip.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
            header = json.loads(archive["header"].tobytes())
            product, version, found = header["product"], int(header["format"]), header["kind"]
            if (product, version, found) == ("sb3_obi", FORMAT, kind):
                return dict(_decode(header["state"], archive))
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            raise ValueError(f"{os.fspath(path)} is damaged, or was not saved by sb3_obi") from error
    if version != FORMAT:
        raise ValueError(f"{os.fspath(path)} has format {version}, and this sb3_obi reads {FORMAT}; upgrade it")
    raise ValueError(f"{os.fspath(path)} holds a saved {found}; open it with {found}.load")


def _encode(value: Any, arrays: list[Array]) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | torch.Tensor):
        arrays.append(value if isinstance(value, np.ndarray) else value.cpu().numpy())
        return {"array" if isinstance(value, np.ndarray) else "tensor": len(arrays) - 1}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[key, _encode(item, arrays)] for key, item in value.items()]}
    kind = next((kind for kind in type(value).__mro__ if kind in _CLASSES.values()), None)
    if kind is None:
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    fields = {name: getattr(value, name) for name in _CONSTRUCTED[kind]} if kind in _CONSTRUCTED else vars(value)
    return {kind.__name__: _encode(fields, arrays)}


def _decode(value: Any, archive: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("array", "tensor"):
        array = archive[f"arr_{content}"]
        return array if tag == "array" else torch.from_numpy(array)
    if tag in ("list", "tuple"):
        return (list if tag == "list" else tuple)(_decode(item, archive) for item in content)
    if tag == "dict":
        return {key: _decode(item, archive) for key, item in content}
    kind, fields = _CLASSES[tag], _decode(content, archive)
    if kind is spaces.Box:
        return spaces.Box(**fields, dtype=fields["low"].dtype)
    if kind is spaces.Dict:
        # As pairs, the keys keep their order.
        return spaces.Dict(list(fields["spaces"].items()))
    if kind in _CONSTRUCTED:
        return kind(fields.pop(_CONSTRUCTED[kind][0]), **fields)
    instance: Any = object.__new__(kind)
    vars(instance).update(fields)
    return instance
