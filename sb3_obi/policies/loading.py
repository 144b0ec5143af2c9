"""Load saved SB3 models and their normalisation statistics. Both formats run code when loaded."""

import importlib
import json
import os
import pickle
import random
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi import sb3_internals
from sb3_obi.policies.normalization import Normalizer, part

AnyPath = str | os.PathLike[str]

# A zip names its policy's module, not its algorithm. Algorithms that share a policy load alike.
_ALGORITHM_OF_POLICY_MODULE = {
    "stable_baselines3.common": "PPO",
    "stable_baselines3.dqn": "DQN",
    "stable_baselines3.sac": "SAC",
    "stable_baselines3.td3": "TD3",
    "sb3_contrib.common.maskable": "MaskablePPO",
    "sb3_contrib.common.recurrent": "RecurrentPPO",
    "sb3_contrib.qrdqn": "QRDQN",
    "sb3_contrib.tqc": "TQC",
    "sb3_contrib.crossq": "CrossQ",
}


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo any draws from, or seeding of, the generators that the user's training relies on."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def load_model(path: AnyPath) -> BaseAlgorithm:
    file = Path(path) if Path(path).is_file() else Path(f"{path}.zip")
    if not file.is_file():
        raise ValueError(f"no saved model at {os.fspath(path)!r}")
    try:
        with zipfile.ZipFile(file) as archive:
            module = json.loads(archive.read("data"))["policy_class"]["__module__"]
    except (zipfile.BadZipFile, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{file} is not a model saved by Stable-Baselines3") from error
    name = _ALGORITHM_OF_POLICY_MODULE.get(module.removesuffix(".policies"))
    if name is None:
        raise ValueError(f"{file} holds a policy from {module}; load it with its own class and pass the model")
    algorithm = getattr(importlib.import_module(module.split(".")[0]), name)
    # Only the policy is wanted, so leave out the seed and whatever would build or size a buffer.
    unused = {"seed": None, "buffer_size": 1, "n_steps": 1, "verbose": 0, "replay_buffer_class": None}
    unused |= {"replay_buffer_kwargs": {}, "optimize_memory_usage": False}  # type: ignore[dict-item]
    with global_generators_kept():
        model: BaseAlgorithm = algorithm.load(file, device="cpu", custom_objects=unused, n_envs=1)
    return model


def load_statistics(path: AnyPath) -> VecNormalize:
    try:
        wrapper = pickle.loads(Path(path).read_bytes())
    except (OSError, pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"vec_normalize: cannot read {os.fspath(path)!r} ({error})") from error
    if not isinstance(wrapper, VecNormalize):
        raise ValueError(f"vec_normalize: {os.fspath(path)!r} was not written by VecNormalize.save")
    return wrapper


def statistics_beside(model_path: AnyPath) -> Path | None:
    """The file that CheckpointCallback or the RL Zoo saved with this model."""
    folder, stem = Path(model_path).parent, Path(model_path).name.removesuffix(".zip")
    checkpoint = re.sub(r"(_\d+_steps)$", r"_vecnormalize\1", stem)
    named = [folder / f"{stem}_vecnormalize.pkl" if checkpoint == stem else folder / f"{checkpoint}.pkl"]
    named += [folder / stem / "vecnormalize.pkl", folder / "vecnormalize.pkl"]
    # The Zoo keeps one folder, named after the env, with the run's arguments and statistics.
    zoo = [file for file in folder.glob("*/vecnormalize.pkl") if file.with_name("args.yml").exists()]
    return next((file for file in named + (zoo if len(zoo) == 1 else []) if file.is_file()), None)


def training_statistics(model: BaseAlgorithm, path: AnyPath | None) -> VecNormalize | None:
    """The statistics that a model without its env was trained under. Raises if it shows that some are missing.

    A model keeps its last observation, and a raw one. On-policy algorithms have the raw one only under VecNormalize.
    Off-policy ones always have it, so there the evidence is a last observation that the env could not have given,
    or a file beside the model that explains it.
    """
    raw, seen = sb3_internals.observations_before_normalizing(model), sb3_internals.last_observations(model)
    space = model.observation_space
    parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    scalable = {key: box for key, box in parts.items() if isinstance(box, spaces.Box) and box.dtype != np.uint8}
    if raw is None or not scalable:
        return None
    shown = not isinstance(model, OffPolicyAlgorithm)
    pairs = {} if seen is None else {key: (part(raw, key), part(seen, key)) for key in scalable}
    for key, (before, after) in pairs.items():
        box = scalable[key]
        shown |= before.dtype != after.dtype or (all(map(box.contains, before)) and not all(map(box.contains, after)))

    file = None if path is None else statistics_beside(path)
    if file is not None:
        wrapper = load_statistics(file)
        scaled = Normalizer.of(wrapper)(raw)
        gains = (np.abs(b - a).sum() - np.abs(part(scaled, key) - a).sum() for key, (b, a) in pairs.items())
        if shown or sum(gains) >= 0:
            return wrapper
    if shown:
        raise ValueError(
            "this model was trained under VecNormalize, whose statistics are not saved with it; pass "
            "ModelPolicy(model, vec_normalize=path), or vec_normalize=False if only rewards were scaled"
        )
    return None
