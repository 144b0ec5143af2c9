"""Transitions from running a policy in an env."""

from collections.abc import Generator, Iterable
from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import map_batch
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Transitions
from sb3_obi.policies.base import Context, Memory, Policy
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.environments import has_attribute, statistics_held
from sb3_obi.sources.live.recorder import Recorder


def longest_useful_episode(settings: Settings) -> float:
    """Past this, a step adds almost nothing to the value from the start, and a new start is worth more."""
    if settings.gamma == 1:
        return settings.last_counted_step
    return np.inf if settings.estimand == "fixed_point" else _worthwhile(settings)


def _worthwhile(settings: Settings) -> int:
    return settings.return_horizon or max(100, round(6 * settings.time_scale))


def needs_masks(env: VecEnv, policies: Iterable[Policy]) -> bool:
    return any(policy.uses_masks for policy in policies) and env.has_attr("action_masks")


def roll_out(
    policy: Policy,
    env: VecEnv,
    n_steps: int,
    settings: Settings,
    rng: np.random.Generator,
    *,
    scored: bool,
    masked: bool,
    batch_size: int = 4096,
    whole_episodes: bool = False,
) -> Generator[Transitions, None, None]:
    """Exactly ``n_steps`` transitions, in batches.

    :param scored: Give the policy's log-probabilities
    :param masked: Ask the env for its action masks before each step
    :param whole_episodes: In a single env, go on past ``n_steps`` to the end of the episode, if it has one
    """
    # Where each life is an episode, a new game after every long one would favour first lives.
    longest = np.inf if has_attribute(env, single_env.GAME_OVER) else longest_useful_episode(settings)
    ask(env, single_env.end_game)
    envs = np.arange(env.num_envs)
    action_shape = (env.num_envs, *(env.action_space.shape or ()))
    acting_memory: Memory = {}
    scoring_memory: Memory = {}
    env.seed(int(rng.integers(2**31 - env.num_envs)))
    overdue, n_done, starts = True, 0, [np.ones(env.num_envs, bool)]

    def wants_more(n_taken: int) -> bool:
        return n_taken < n_steps or (
            whole_episodes and n_taken < n_steps + _worthwhile(settings) and not (overdue or starts[-1][0])
        )

    with statistics_held(env):
        while wants_more(n_done):
            if overdue:
                recorder = Recorder(env, env.reset(), settings.gamma == 1)
                starts = [np.ones(env.num_envs, bool)]
            overdue = False
            n_taken = n_done
            batch_end = n_done + batch_size - n_done % batch_size
            ages: list[Array] = []
            while n_taken < batch_end and wants_more(n_taken) and not (overdue or recorder.full):
                masks = np.stack(env.env_method("action_masks")).reshape(len(envs), -1) if masked else None
                seen = map_batch(np.array, recorder.seen_at(recorder.n_held))
                ages.append(recorder.n_steps - recorder.began_at)
                actions = policy.sample(seen, rng, Context(masks, envs, starts[-1], acting_memory, ages[-1]))
                # An env may change its action in place.
                step = EnvStep(np.array(actions).reshape(action_shape), *env.step(actions), masks)
                recorder.record(step)
                starts.append(step.dones.copy())
                n_taken += env.num_envs
                overdue = recorder.n_steps >= longest and recorder.n_steps - recorder.began_at.min() >= longest

            batch = recorder.take()
            if overdue:
                np.asarray(batch.truncated)[-env.num_envs :] = True
            if scored:
                allowed = None if batch.action_masks is None else np.asarray(batch.action_masks)
                context = Context(
                    allowed,
                    np.asarray(batch.env_indices),
                    np.concatenate(starts[:-1]),
                    scoring_memory,
                    np.concatenate(ages),
                )
                log_probs = policy.log_prob(batch.observations, np.asarray(batch.actions), context)
                batch = replace(batch, behavior_log_probs=np.ma.masked_invalid(log_probs))
            batch = batch if whole_episodes else batch[: n_steps - n_done]
            starts = starts[-1:]
            n_done += len(batch)
            yield batch
