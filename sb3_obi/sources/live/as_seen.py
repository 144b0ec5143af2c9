"""Seeded episodes as SB3's ``evaluate_policy`` plays them: on whatever the env returns, through any wrappers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.policies.base import Context, Memory, Policy
from sb3_obi.sources.live.rollout import action_masks, needs_masks
from sb3_obi.sources.live.rounds import Rounds
from sb3_obi.sources.live.single_env import RECORD


def play_as_seen(
    policy: Policy, env: VecEnv, seeds: range, hook: Callable[..., None] | None, render: bool
) -> tuple[Array, Array]:
    """Each episode's return and length, by Monitor if there is one.

    :param hook: Called for each env and step, as the ``callback`` of ``evaluate_policy`` is
    """
    results, masked = np.zeros((2, len(seeds))), needs_masks(env, [policy])
    with Rounds(env) as rounds:
        for round_ in rounds.over(seeds):
            observations, rng = round_.reset(), round_.generator()
            sums, starts = np.zeros(env.num_envs), np.ones(env.num_envs, bool)
            memory: Memory = {}
            while not round_.is_over:
                rows = round_.acting
                context = Context(action_masks(env)[rows] if masked else None, rows, starts[rows], memory)
                actions = round_.for_every_env(policy.sample(spaces.take(observations, rows), rng, context))
                step = EnvStep(actions, *env.step(actions), None)
                sums += step.rewards
                if hook is not None:
                    _show(hook, step, round_.running, {"env": env, "model": policy.model, "observations": observations})
                for i in round_.follow(step):
                    record = step.infos[i][RECORD] if rounds.monitored else {"r": sums[i], "l": round_.n_steps}
                    results[:, round_.seeds[i] - seeds.start] = record["r"], record["l"]
                observations, starts = step.new_observations, step.dones
                if render:
                    env.render()
    return results[0], results[1]


def _show(hook: Callable[..., None], step: EnvStep, running: Array, names: dict[str, Any]) -> None:
    names |= {name: getattr(step, name) for name in ("actions", "new_observations", "rewards", "dones", "infos")}
    for i in running.tolist():
        hook(names | {"i": i, "reward": step.rewards[i], "done": step.dones[i], "info": step.infos[i]}, {})
