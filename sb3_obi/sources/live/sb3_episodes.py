"""Play episodes and count their returns as SB3's ``evaluate_policy`` does: through whatever wrappers the env has."""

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
from sb3_obi.sources.live.rollout import Player, fixed_layers, needs_masks
from sb3_obi.sources.live.rounds import Rounds, can_idle
from sb3_obi.sources.live.single_env import RECORD

Hook = Callable[[dict[str, Any], dict[str, Any]], None]


class Played(NamedTuple):
    """The results of some episodes. If the env has a Monitor, the returns and lengths are those that it recorded."""

    returns: Array
    lengths: Array
    successes: list[bool]


def play_like_sb3(
    policy: Policy, env: VecEnv, seeds: range, deterministic: bool, hook: Hook | None, render: bool
) -> Played:
    """Play one episode for each seed.

    Where a hook, a wrapper or rendering could notice idle envs, SB3's own loop plays instead, and then only each env's
    first episode is seeded.

    :param policy: A model's policy, on the observations that its ``predict`` takes
    :param hook: The ``callback`` of ``evaluate_policy``
    """
    with global_generators_kept(seeds.start):
        if resets_late(env) or (hook is None and not render and can_idle(env) and not counts_each_life(env)):
            return _in_rounds(policy, env, seeds)
        return _with_sb3s_loop(policy, env, seeds, deterministic, hook, render)


def _in_rounds(policy: Policy, env: VecEnv, seeds: range) -> Played:
    results = np.zeros((2, len(seeds)))
    successes = []
    masked = needs_masks(env, [policy])
    with Rounds(env) as rounds, fixed_layers(policy):
        for round_ in rounds.over(seeds):
            seen = round_.reset()
            player = Player(policy, env, round_.generator(), masked)
            sums = np.zeros(env.num_envs)
            while not round_.is_over:
                step = player.step(seen, round_.acting)
                seen = step.new_observations
                sums += step.rewards
                for i in round_.follow(step):
                    record = step.infos[i][RECORD] if rounds.monitored else {"r": sums[i], "l": round_.n_steps}
                    results[:, round_.seeds[i] - seeds.start] = record["r"], record["l"]
                    successes += _success(step.infos[i])
    return Played(results[0], results[1], successes)


def _with_sb3s_loop(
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

    # Only sb3-contrib's models take masks, so that package is installed if it is needed.
    package = "sb3_contrib.common.maskable" if needs_masks(env, [policy]) else "stable_baselines3.common"
    evaluate_policy = import_module(f"{package}.evaluation").evaluate_policy
    environments.seed(env, seeds.start)
    with environments.statistics_held(env):
        results = evaluate_policy(
            policy.model, env, len(seeds), deterministic, render, follow, return_episode_rewards=True, warn=False
        )
    # SB3 lists episodes as they end. Pairing two such lists would match short with short, and understate the noise.
    order = sorted(range(len(seeds)), key=places.__getitem__)
    returns, lengths = np.array(results, float)[:, order]
    return Played(returns, lengths, successes)


def _success(info: dict[str, Any]) -> list[bool]:
    return [] if info.get(SUCCESS_KEY) is None else [info[SUCCESS_KEY]]
