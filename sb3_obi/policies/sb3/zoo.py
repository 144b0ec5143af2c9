"""Read the settings that the RL Zoo saves beside its models. Like a model's zip, they run code when loaded."""

import importlib
import pkgutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import gymnasium as gym
import yaml
from gymnasium.envs.registration import parse_env_id
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack

from sb3_obi.policies.sb3.loading import AnyPath

AnyEnv = TypeVar("AnyEnv", gym.Env[Any, Any], VecEnv)
_ENV_SETTINGS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack")


@dataclass(frozen=True)
class ZooRun:
    """The settings of one training run of the RL Zoo.

    :param env_settings: The settings that change the env
    :param packages: The modules to import so that the env is registered
    """

    folder: Path
    env_id: str
    normalizes: bool
    env_settings: dict[str, Any]
    packages: list[str] = field(default_factory=list)

    @classmethod
    def beside(cls, model_path: AnyPath) -> "ZooRun | None":
        """Return the run that a model belongs to, if exactly one folder beside the model holds a run's settings."""
        folders = [file.parent for file in Path(model_path).parent.glob("*/args.yml")]
        if len(folders) != 1 or not (folders[0] / "config.yml").is_file():
            return None
        arguments, config = (_read(folders[0] / name) for name in ("args.yml", "config.yml"))
        config["env_kwargs"] = arguments.get("env_kwargs") or config.get("env_kwargs")
        settings = {name: config[name] for name in _ENV_SETTINGS if config.get(name)}
        packages = arguments.get("gym_packages") or []
        return cls(folders[0], str(arguments.get("env")), bool(config.get("normalize")), settings, packages)

    def _is_own(self, env_id: str) -> bool:
        """Return whether an id names the run's env. It may add the module that registers it, or omit the version."""
        (*own, own_version), (*given, version) = (parse_env_id(each.split(":")[-1]) for each in (self.env_id, env_id))
        return own == given and (version == own_version or None in (version, own_version))

    def caveat(self, env_id: str) -> str | None:
        """Return a remark that lists the run's settings that an env made from this id gets."""
        used = [name for name in self.env_settings if name != "env_kwargs" or self._is_own(env_id)]
        return f"The env has the Zoo run's {', '.join(used)}." if used else None

    def make_env(self, env_id: str, n_envs: int) -> VecEnv:
        """Make an env as the Zoo did, but without VecNormalize, which the policy applies itself.

        If the id is not that of the run, the env gets the run's wrappers but not its arguments.
        """
        try:
            for package in self.packages:
                importlib.import_module(package)
            inner, outer = (_wrappers(self.env_settings.get(name)) for name in ("env_wrapper", "vec_env_wrapper"))
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"the env of the Zoo run in {self.folder} cannot be rebuilt ({error}); install what is missing, "
                "or pass an env in place of its id"
            ) from error

        keywords = self.env_settings.get("env_kwargs", {}) if self._is_own(env_id) else {}

        def make() -> gym.Env[Any, Any]:
            return wrapped(Monitor(gym.make(env_id, **keywords)), inner)

        env: VecEnv = wrapped(DummyVecEnv([make] * n_envs), outer)
        return VecFrameStack(env, self.env_settings["frame_stack"]) if "frame_stack" in self.env_settings else env


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(yaml.unsafe_load(file.read_bytes()) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"the Zoo's {file} cannot be read: {error}") from error


def _wrappers(listed: Any) -> list[Any]:
    """Return a function for each wrapper in a Zoo setting.

    The setting is one item or a list. An item is a class or its dotted name, or a dict from that to its arguments.
    """
    items = listed if isinstance(listed, list) else [listed] if listed else []
    pairs: list[Any] = [next(iter(item.items())) if isinstance(item, dict) else (item, {}) for item in items]
    return [partial(pkgutil.resolve_name(kind) if isinstance(kind, str) else kind, **given) for kind, given in pairs]


def wrapped(env: AnyEnv, wrappers: list[Any]) -> AnyEnv:
    """Return the env inside these wrappers, with the first of them innermost."""
    for wrapper in wrappers:
        env = wrapper(env)
    return env
