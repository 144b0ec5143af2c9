"""Episodes as SB3's ``evaluate_policy`` counts them: on whatever the env returns, through any wrappers."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.core.metrics import SUCCESS_KEY
from sb3_obi.policies.base import Policy
from sb3_obi.sources.live import environments
from sb3_obi.sources.live.gymnasium_vectors import resets_late
from sb3_obi.sources.live.monitored import counts_each_life
from sb3_obi.sources.live.player import Player, needs_masks, steady
from sb3_obi.sources.live.rounds import Rounds, can_idle
from sb3_obi.sources.live.single_env import RECORD

Hook = Callable[[dict[str, Any], dict[str, Any]], None]


class Played(NamedTuple):
    """The returns and lengths are Monitor's, if there is one."""

    returns: Array
    lengths: Array
    successes: list[bool]


def play_as_seen(
    policy: Policy, env: VecEnv, seeds: range, deterministic: bool, hook: Hook | None, render: bool
) -> Played:
    """Each episode has its own seed, unless something might notice that the envs are run otherwise than by SB3.

    :param policy: A model's, on the observations that its ``predict`` takes
    :param hook: The ``callback`` of ``evaluate_policy``
    """
    with global_generators_kept(seeds.start):
        if resets_late(env) or (hook is None and not render and can_idle(env) and not counts_each_life(env)):
            return _in_rounds(policy, env, seeds)
        return _as_sb3_does(policy, env, seeds, deterministic, hook, render)


def _in_rounds(policy: Policy, env: VecEnv, seeds: range) -> Played:
    results, successes, masked = np.zeros((2, len(seeds))), [], needs_masks(env, [policy])
    with Rounds(env) as rounds, steady(policy):
        for round_ in rounds.over(seeds):
            seen, rng, player = round_.reset(), round_.generator(), Player(policy, env, masked)
            sums = np.zeros(env.num_envs)
            while not round_.is_over:
                step = player.step(seen, rng, round_)
                seen = step.new_observations
                sums += step.rewards
                for i in round_.follow(step):
                    record = step.infos[i][RECORD] if rounds.monitored else {"r": sums[i], "l": round_.n_steps}
                    results[:, round_.seeds[i] - seeds.start] = record["r"], record["l"]
                    successes += _success(step.infos[i])
    return Played(results[0], results[1], successes)


def _as_sb3_does(
    policy: Policy, env: VecEnv, seeds: range, deterministic: bool, hook: Hook | None, render: bool
) -> Played:
    places: dict[int, tuple[int, int]] = {}
    successes = []

    def follow(names: dict[str, Any], global_names: dict[str, Any]) -> None:
        if names["done"]:
            places[len(names["episode_rewards"])] = names["episode_counts"][names["i"]], names["i"]
            successes.extend(_success(names["info"]))
        if hook is not None:
            hook(names, global_names)

    # Only a model from sb3-contrib takes masks, so that package is installed then.
    package = "sb3_contrib.common.maskable" if needs_masks(env, [policy]) else "stable_baselines3.common"
    evaluate_policy = import_module(f"{package}.evaluation").evaluate_policy
    environments.seed(env, seeds.start)
    with environments.statistics_held(env):
        results = evaluate_policy(
            policy.model, env, len(seeds), deterministic, render, follow, return_episode_rewards=True, warn=False
        )
    # SB3 lists the short episodes first, which would make two evaluations look more alike than they are.
    order = sorted(range(len(seeds)), key=places.__getitem__)
    returns, lengths = np.array(results, float)[:, order]
    return Played(returns, lengths, successes)


def _success(info: dict[str, Any]) -> list[bool]:
    return [] if info.get(SUCCESS_KEY) is None else [info[SUCCESS_KEY]]
