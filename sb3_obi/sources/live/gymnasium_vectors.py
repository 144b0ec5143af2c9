"""Adapt Gymnasium's vector envs to SB3's interface."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, map_batch, take

NEEDS_SAME_STEP = (
    "this Gymnasium vector env spends a step on each reset, which only whole episodes can do without; "
    "make it with autoreset_mode='SameStep', or pass its id"
)


def resets_late(env: VecEnv) -> bool:
    """Return whether a dummy step follows each end. It would be misread, so such an env plays single rounds."""
    core = env.unwrapped
    return isinstance(core, GymnasiumVector) and core.mode is AutoresetMode.NEXT_STEP


class GymnasiumVector(VecEnv):
    """A VecEnv that steps a Gymnasium VectorEnv, in any of its autoreset modes."""

    def __init__(self, given: VectorEnv[Any, Any, Any]) -> None:
        self.given = given
        self.listed = DictInfoToList(given)
        self.mode = AutoresetMode(given.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        super().__init__(given.num_envs, given.single_observation_space, given.single_action_space)

    def reset(self) -> Batch:
        self.seen = self.listed.reset(seed=self._seeds[0])[0]
        self._reset_seeds()
        return self.seen

    def step_async(self, actions: Array) -> None:
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        seen, rewards, terminated, truncated, infos = self.listed.step(self.actions)
        dones = terminated | truncated
        for index in np.flatnonzero(dones).tolist():
            last = infos[index]["final_obs"] if self.mode is AutoresetMode.SAME_STEP else take(seen, index)
            infos[index] |= infos[index].pop("final_info", {})
            infos[index]["terminal_observation"] = map_batch(np.array, last)
            infos[index]["TimeLimit.truncated"] = not terminated[index]
        if dones.any() and self.mode is AutoresetMode.DISABLED:
            seen = self.listed.reset(options={"reset_mask": dones})[0]
        elif dones.any() and self.mode is AutoresetMode.NEXT_STEP:
            # The next episode has not begun, so the step's own start stands in for its first observation.
            seen = map_batch(lambda new, old: np.where(dones, old.T, new.T).T, seen, self.seen)
        self.seen = seen
        return seen, rewards, dones, infos

    def close(self) -> None:
        self.given.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each env. Those in worker processes are not asked, since an error would end them."""
        core = self.given.unwrapped
        envs = getattr(core, "envs", None)
        if envs is None:
            name = "max_episode_steps" if attr_name == "_max_episode_steps" else attr_name
            return [getattr(core, name) for _ in self._get_indices(indices)]
        return [envs[index].get_wrapper_attr(attr_name) for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("set it on Gymnasium's vector env")

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        return [method(*arguments, **keywords) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Return False for each env, since the rewards that count are the ones that the vector gives."""
        return [False for _ in self._get_indices(indices)]
