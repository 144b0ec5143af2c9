"""Transitions from running a policy in an env."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch
from sb3_obi.core.metrics import RETURN
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Transitions
from sb3_obi.policies.base import Context, Memory, Policy
from sb3_obi.sources.live import environments, single_env
from sb3_obi.sources.live.asking import ask, has_attribute
from sb3_obi.sources.live.gymnasium_vectors import NEEDS_SAME_STEP, resets_late
from sb3_obi.sources.live.monitored import MonitorView
from sb3_obi.sources.live.player import Player, steady
from sb3_obi.sources.live.recorder import Recorder
from sb3_obi.sources.live.rounds import Round


def longest_useful_episode(settings: Settings) -> float:
    """Past this, a step adds almost nothing to the value from the start, and a new start is worth more."""
    if settings.gamma == 1:
        return settings.last_counted_step
    return np.inf if settings.estimand == "fixed_point" else _worthwhile(settings)


def _worthwhile(settings: Settings) -> int:
    return settings.return_horizon or max(100, round(6 * settings.time_scale))


class RecordedPlayer:
    """A player whose steps are recorded. Its policy gets the envs' own observations, from beneath any VecNormalize.

    :param scored: Give the policy's log-probabilities
    """

    def __init__(self, player: Player, seen: Batch, settings: Settings, scored: bool) -> None:
        self.player, self.scored = player, scored
        self.recorder = Recorder(player.env, seen, settings)
        self.view = MonitorView(player.env) if settings.metric == RETURN else None
        self.scoring_memory: Memory = {}
        # By step: which envs began an episode there, the ages, and which envs acted if not all.
        self.starts: list[Array] = []
        self.ages: list[Array] = []
        self.acted: list[Array] = []

    def step(self, rng: np.random.Generator, round_: Round | None = None) -> EnvStep:
        """:param round_: Only the steps of its running episodes are kept"""
        recorder = self.recorder
        self.starts.append(self.player.starts)
        self.ages.append(recorder.n_steps - recorder.began_at)
        if round_ is not None:
            self.acted.append(round_.running + recorder.n_held * recorder.n_envs)
        step = self.player.step(recorder.seen_at(recorder.n_held), rng, round_, self.ages[-1])
        recorder.record(step)
        return step

    def take(self, cut: bool) -> Transitions:
        """:param cut: The episodes under way end here"""
        batch = self.recorder.take()
        if cut:
            np.asarray(batch.truncated)[-self.recorder.n_envs :] = True
        starts, ages = np.concatenate(self.starts), np.concatenate(self.ages)
        if self.acted and len(rows := np.concatenate(self.acted)) < len(batch):
            batch, starts, ages = batch[rows], starts[rows], ages[rows]
        self.starts, self.ages, self.acted = [], [], []
        batch = batch if self.view is None else self.view(batch)
        if not self.scored:
            return batch
        allowed = None if batch.action_masks is None else np.asarray(batch.action_masks)
        context = Context(allowed, np.asarray(batch.env_indices), starts, self.scoring_memory, ages)
        log_probs = self.player.policy.log_prob(batch.observations, np.asarray(batch.actions), context)
        return replace(batch, behavior_log_probs=np.ma.masked_invalid(log_probs))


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
    longest: float | None = None,
) -> Generator[Transitions, None, None]:
    """Exactly ``n_steps`` transitions, in batches.

    :param whole_episodes: In a single env, go on past ``n_steps`` to the end of the episode, if it has one
    :param longest: The steps after which all envs start again; by default, once more would add nothing
    """
    if resets_late(env):
        raise ValueError(NEEDS_SAME_STEP)
    longest = longest or longest_episode(env, settings)
    ask(env, single_env.end_game)
    environments.seed(env, int(rng.integers(2**31 - env.num_envs)))
    overdue, n_done = True, 0

    def wants_more(n_taken: int) -> bool:
        return n_taken < n_steps or (
            whole_episodes and n_taken < n_steps + _worthwhile(settings) and not (overdue or acting.player.starts[0])
        )

    with environments.statistics_held(env), steady(policy):
        while wants_more(n_done):
            if overdue:
                acting = RecordedPlayer(Player(policy, env, masked), env.reset(), settings, scored)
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
    acting = RecordedPlayer(Player(policy, round_.env, masked), round_.reset(), settings, scored)
    n_held = 0
    with steady(policy):
        while not round_.is_over and n_steps > 0:
            n_held += len(round_.running)
            round_.follow(acting.step(rng, round_))
            if round_.is_over or acting.recorder.full or n_held >= n_steps:
                batch = acting.take(cut=round_.is_over)
                yield batch if n_held <= n_steps else batch[: int(n_steps)]
                n_steps, n_held = n_steps - n_held, 0
