"""Reference environments, registered on import, and their exact solutions."""

import gymnasium as gym

for _size, _time_limit in (("4x4", 100), ("8x8", 200)):
    gym.register(
        f"obi/FrozenLake{_size}-v0",
        entry_point="gymnasium.envs.toy_text.frozen_lake:FrozenLakeEnv",
        kwargs={"map_name": _size},
        max_episode_steps=_time_limit,
    )
gym.register("obi/Sepsis-v0", entry_point="sb3_obi.envs.sepsis:SepsisEnv", max_episode_steps=200)
