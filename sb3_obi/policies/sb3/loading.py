"""Load saved SB3 models. Loading one runs code from its zip file."""

import importlib
import json
import os
import zipfile
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_obi.common.generators import global_generators_kept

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


def load_model(path: AnyPath) -> BaseAlgorithm:
    """Load a model onto the CPU for evaluation, finding its algorithm from the file."""
    file = Path(path) if Path(path).is_file() else Path(f"{path}.zip")
    if not file.is_file():
        raise ValueError(f"no saved model at {os.fspath(path)!r}")
    try:
        with zipfile.ZipFile(file) as archive:
            saved = json.loads(archive.read("data"))
        module = saved["policy_class"]["__module__"]
    except (zipfile.BadZipFile, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{file} is not a model saved by Stable-Baselines3") from error
    name = _ALGORITHM_OF_POLICY_MODULE.get(module.removesuffix(".policies"))
    if name is None:
        raise ValueError(f"{file} holds a policy from {module}; load it with its own class and pass the model")
    algorithm = getattr(importlib.import_module(module.split(".")[0]), name)
    # Only the policy is wanted, so leave out the seed and whatever would build or size a buffer.
    unused: dict[str, object] = {
        "seed": None,
        "buffer_size": 1,
        "n_steps": 1,
        "verbose": 0,
        "replay_buffer_class": None,
        "replay_buffer_kwargs": {},
        "optimize_memory_usage": False,
    }
    with global_generators_kept():
        model: BaseAlgorithm = algorithm.load(file, device="cpu", custom_objects=unused, n_envs=1)
    # The true n_steps is still needed, as it sets how long gSDE keeps its noise.
    vars(model)["n_steps"] = saved.get("n_steps", 1)
    return model
