"""Transitions from running a policy in an env."""

from collections.abc import Generator, Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch, map_batch
from sb3_obi.core.metrics import RETURN
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Transitions
from sb3_obi.policies.base import Context, Memory, Policy
from sb3_obi.policies.sb3.model import ModelPolicy
from sb3_obi.sources.live import single_env
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.environments import has_attribute, statistics_held
from sb3_obi.sources.live.monitored import MonitorView
from sb3_obi.sources.live.recorder import Recorder
from sb3_obi.sources.live.rounds import Round


def longest_useful_episode(settings: Settings) -> float:
    """Past this, a step adds almost nothing to the value from the start, and a new start is worth more."""
    if settings.gamma == 1:
        return settings.last_counted_step
    return np.inf if settings.estimand == "fixed_point" else _worthwhile(settings)


def _worthwhile(settings: Settings) -> int:
    return settings.return_horizon or max(100, round(6 * settings.time_scale))


def needs_masks(env: VecEnv, policies: Iterable[Policy]) -> bool:
    return any(policy.uses_masks for policy in policies) and env.has_attr("action_masks")


class Acting:
    """A policy that acts in an env from a reset on, with its steps recorded.

    :param scored: Give the policy's log-probabilities
    :param masked: Ask the env for its action masks before each step
    """

    def __init__(
        self, policy: Policy, env: VecEnv, seen: Batch, settings: Settings, scored: bool, masked: bool
    ) -> None:
        self.policy = policy
        self.env = env
        self.scored = scored
        self.masked = masked
        self.recorder = Recorder(env, seen, settings)
        self.view = MonitorView(env) if settings.metric == RETURN else None
        self.envs = np.arange(env.num_envs)
        self.acting_memory: Memory = {}
        self.scoring_memory: Memory = {}
        # By step: which envs began an episode there, the ages, and which envs acted if not all.
        self.starts = [np.ones(env.num_envs, bool)]
        self.ages: list[Array] = []
        self.acted: list[Array] = []

    def step(self, rng: np.random.Generator, round_: Round | None = None) -> EnvStep:
        """:param round_: Only the steps of its running episodes are kept"""
        recorder, rows = self.recorder, slice(None) if round_ is None else round_.acting
        masks = action_masks(self.env) if self.masked else None
        self.ages.append(recorder.n_steps - recorder.began_at)
        seen = map_batch(lambda part: np.array(part[rows]), recorder.seen_at(recorder.n_held))
        allowed = None if masks is None else masks[rows]
        context = Context(allowed, self.envs[rows], self.starts[-1][rows], self.acting_memory, self.ages[-1][rows])
        actions = self.policy.sample(seen, rng, context)
        if round_ is not None:
            self.acted.append(round_.running + recorder.n_held * len(self.envs))
            actions = round_.for_every_env(actions)
        # An env may change its action in place.
        shape = len(self.envs), *(self.env.action_space.shape or ())
        step = EnvStep(np.array(actions).reshape(shape), *self.env.step(actions), masks)
        recorder.record(step)
        self.starts.append(step.dones.copy())
        return step

    def take(self, cut: bool) -> Transitions:
        """:param cut: The episodes under way end here"""
        batch = self.recorder.take()
        batch = batch if self.view is None else self.view(batch)
        if cut:
            np.asarray(batch.truncated)[-len(self.envs) :] = True
        starts, ages = np.concatenate(self.starts[:-1]), np.concatenate(self.ages)
        if self.acted:
            rows = np.concatenate(self.acted)
            batch, starts, ages = batch[rows], starts[rows], ages[rows]
        self.starts, self.ages, self.acted = self.starts[-1:], [], []
        if not self.scored:
            return batch
        allowed = None if batch.action_masks is None else np.asarray(batch.action_masks)
        context = Context(allowed, np.asarray(batch.env_indices), starts, self.scoring_memory, ages)
        log_probs = self.policy.log_prob(batch.observations, np.asarray(batch.actions), context)
        return replace(batch, behavior_log_probs=np.ma.masked_invalid(log_probs))


def action_masks(env: VecEnv) -> Array:
    return np.stack(env.env_method("action_masks")).reshape(env.num_envs, -1)


def longest_episode(env: VecEnv, settings: Settings) -> float:
    """Where each life is an episode, a new game after every long one would favour first lives."""
    in_lives = settings.metric != RETURN and has_attribute(env, single_env.GAME_OVER)
    return np.inf if in_lives else longest_useful_episode(settings)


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

    :param whole_episodes: In a single env, go on past ``n_steps`` to the end of the episode, if it has one
    """
    longest = longest_episode(env, settings)
    ask(env, single_env.end_game)
    env.seed(int(rng.integers(2**31 - env.num_envs)))
    overdue, n_done = True, 0

    def wants_more(n_taken: int) -> bool:
        return n_taken < n_steps or (
            whole_episodes and n_taken < n_steps + _worthwhile(settings) and not (overdue or acting.starts[-1][0])
        )

    with statistics_held(env), policy.steady() if isinstance(policy, ModelPolicy) else nullcontext():
        while wants_more(n_done):
            if overdue:
                acting = Acting(policy, env, env.reset(), settings, scored, masked)
            recorder = acting.recorder
            overdue = False
            n_taken = n_done
            batch_end = n_done + batch_size - n_done % batch_size
            while n_taken < batch_end and wants_more(n_taken) and not (overdue or recorder.full):
                acting.step(rng)
                n_taken += env.num_envs
                overdue = recorder.n_steps >= longest and recorder.n_steps - recorder.began_at.min() >= longest
            batch = acting.take(cut=overdue)
            batch = batch if whole_episodes else batch[: n_steps - n_done]
            n_done += len(batch)
            yield batch


def play_round(
    policy: Policy, round_: Round, settings: Settings, *, scored: bool, masked: bool, n_steps: float = np.inf
) -> Generator[Transitions, None, None]:
    """Its transitions, in batches; at most ``n_steps`` of them."""
    rng = round_.generator()
    acting = Acting(policy, round_.env, round_.reset(), settings, scored, masked)
    n_held = 0
    while not round_.is_over and n_steps > 0:
        n_held += len(round_.running)
        round_.follow(acting.step(rng, round_))
        if round_.is_over or acting.recorder.full or n_held >= n_steps:
            batch = acting.take(cut=round_.is_over)
            yield batch if n_held <= n_steps else batch[: int(n_steps)]
            n_steps, n_held = n_steps - n_held, 0
