"""Run a policy in an env, and yield its transitions."""

from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import MOST_BATCH_ROWS, Batch, take
from sb3_obi.core.metrics import RETURN
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.policies.base import Context, Memory, Policy
from sb3_obi.policies.conversion import underlying
from sb3_obi.policies.sb3.model import ModelPolicy
from sb3_obi.sources.live import environments, single_env
from sb3_obi.sources.live.env_access import has_attribute, map_envs
from sb3_obi.sources.live.gymnasium_vectors import NEEDS_SAME_STEP, resets_late
from sb3_obi.sources.live.monitored import MonitorView
from sb3_obi.sources.live.recorder import Recorder
from sb3_obi.sources.live.rounds import Round


def needs_masks(env: VecEnv, policies: Iterable[Policy]) -> bool:
    """Return whether the env has action masks and any of these policies uses them."""
    return any(policy.uses_masks for policy in policies) and has_attribute(env, "action_masks")


def fixed_layers(policy: Policy) -> AbstractContextManager[None]:
    """Return a context in which the layers of a policy's network, if it has one, are not inspected at every step."""
    source = underlying(policy)
    return source.fixed_layers() if isinstance(source, ModelPolicy) else nullcontext()


def longest_useful_episode(settings: Settings) -> float:
    """Return the age past which a step adds almost nothing to the value, so that a new start is worth more."""
    if settings.gamma == 1:
        return settings.last_counted_step
    return np.inf if settings.estimand == "fixed_point" else _effective_horizon(settings)


def _effective_horizon(settings: Settings) -> int:
    """Return the horizon, or else the age at which the discount has fallen to e⁻⁶, but at least 100."""
    return settings.return_horizon or max(100, round(6 * settings.time_scale))


def longest_episode(env: VecEnv, settings: Settings) -> float:
    """Return the age at which a rollout starts its envs again.

    It never does where each life of a game is an episode, because that would favour first lives.
    """
    in_lives = settings.metric != RETURN and has_attribute(env, single_env.GAME_OVER)
    return np.inf if in_lives else longest_useful_episode(settings)


class Player:
    """Steps the envs of a vector from a reset on, with one call of the policy for all of them.

    ``ages`` holds the steps that each env has taken in its present episode.

    :param masked: Ask the envs for their action masks before each step
    """

    def __init__(self, policy: Policy, env: VecEnv, rng: np.random.Generator, masked: bool) -> None:
        self.policy = policy
        self.env = env
        self.rng = rng
        self.masked = masked
        self.ages: Array = np.zeros(env.num_envs, np.int64)
        self.memory: Memory = {}

    def step(self, observations: Batch, rows: Array) -> EnvStep:
        """Take one step. Only the envs in ``rows`` need actions; the others are idle, and ignore theirs."""
        n_envs, ages = self.env.num_envs, self.ages[rows]
        masks = None
        if self.masked:
            masks = np.reshape(self.env.env_method("action_masks", indices=rows.tolist()), (len(rows), -1)).astype(bool)
        actions = self.policy.sample(
            take(observations, rows), self.rng, Context(masks, rows, ages == 0, self.memory, ages)
        )
        if len(rows) < n_envs:
            # Each idle env gets a copy of the first row.
            places = np.zeros(n_envs, np.int64)
            places[rows] = np.arange(len(rows))
            actions = np.asarray(actions)[places]
            masks = None if masks is None else masks[places]
        # An env may change its action in place, so the step holds a copy.
        kept = np.array(actions).reshape(n_envs, *(self.env.action_space.shape or ()))
        step = EnvStep(kept, *self.env.step(actions), masks)
        self.ages = np.where(step.dones, 0, self.ages + 1)
        return step


class _RecordedPlayer:
    """Records a player's steps. The policy gets the envs' own observations, from beneath any VecNormalize.

    :param seen: The observations that the env's reset returned
    :param scored: Whether the transitions should hold the policy's log-probabilities
    """

    def __init__(self, player: Player, seen: Batch, settings: Settings, scored: bool) -> None:
        self.player = player
        self.scored = scored
        self.recorder = Recorder(player.env, seen, settings)
        self.view = MonitorView(player.env) if settings.metric == RETURN else None
        self.scoring_memory: Memory = {}
        self.ages: list[Array] = []

    def step(self, rows: Array) -> EnvStep:
        self.ages.append(self.player.ages)
        step = self.player.step(self.recorder.observations[-1], rows)
        self.recorder.record(step)
        return step

    def take(self, cut: bool, rows: Array | None = None) -> Transitions:
        """Return the steps since the last call.

        :param cut: Mark the episodes under way as truncated
        :param rows: The rows to keep, if not all
        """
        batch, ages = self.recorder.take(), np.concatenate(self.ages)
        self.ages = []
        if cut:
            np.asarray(batch.truncated)[-self.player.env.num_envs :] = True
        if rows is not None and len(rows) < len(batch):
            batch, ages = batch[rows], ages[rows]
        batch = batch if self.view is None else self.view(batch)
        if not self.scored:
            return batch
        masks = None if batch.action_masks is None else np.asarray(batch.action_masks)
        context = Context(masks, np.asarray(batch.env_indices), ages == 0, self.scoring_memory, ages)
        log_probs = self.player.policy.log_prob(batch.observations, np.asarray(batch.actions), context)
        return replace(batch, behavior_log_probs=np.ma.masked_invalid(log_probs))


def roll_out(
    policy: Policy,
    env: VecEnv,
    n_steps: int,
    settings: Settings,
    rng: np.random.Generator,
    *,
    scored: bool,
    masked: bool,
    batch_size: int = MOST_BATCH_ROWS,
    whole_episodes: bool = False,
    longest: float | None = None,
) -> Generator[Transitions, None, None]:
    """Yield exactly ``n_steps`` transitions of a policy, in batches.

    :param scored: Whether the transitions should hold the policy's log-probabilities
    :param masked: Ask the envs for their action masks before each step
    :param whole_episodes: In a single env, go on past ``n_steps`` to the end of the episode, if that comes soon enough
    :param longest: The age at which all envs start again; by default, ``longest_episode``
    """
    if resets_late(env):
        raise ValueError(NEEDS_SAME_STEP)
    longest = longest or longest_episode(env, settings)
    map_envs(env, single_env.end_game)
    environments.seed(env, int(rng.integers(2**31 - env.num_envs)))
    every_env = np.arange(env.num_envs)
    n_taken = 0
    with environments.statistics_held(env), fixed_layers(policy):
        while n_taken < n_steps:
            acting = _RecordedPlayer(Player(policy, env, rng, masked), env.reset(), settings, scored)
            is_over = False
            while not is_over:
                step = acting.step(every_env)
                n_taken += env.num_envs
                is_cut = max(acting.player.ages.tolist()) >= longest
                is_over = is_cut or n_taken >= n_steps
                if is_over and whole_episodes and not (is_cut or step.dones[0]):
                    is_over = n_taken >= n_steps + _effective_horizon(settings)
                if is_over or acting.recorder.full or n_taken % batch_size < env.num_envs:
                    batch = acting.take(is_cut)
                    yield batch if whole_episodes else batch[: len(batch) + n_steps - n_taken]


def play_round(
    policy: Policy, round_: Round, settings: Settings, *, scored: bool, masked: bool, n_steps: float = np.inf
) -> Generator[Transitions, None, None]:
    """Yield the transitions of a round's episodes in batches, stopping early after ``n_steps`` of them."""
    acting = _RecordedPlayer(Player(policy, round_.env, round_.generator(), masked), round_.reset(), settings, scored)
    # The recorder's rows that belong to the round's episodes. The rest are from envs that have finished theirs.
    rows: list[int] = []
    with fixed_layers(policy):
        while not round_.is_over and n_steps > 0:
            rows += (round_.running + acting.recorder.n_held * round_.env.num_envs).tolist()
            round_.follow(acting.step(round_.acting))
            if round_.is_over or acting.recorder.full or len(rows) >= n_steps:
                batch = acting.take(round_.is_over, np.array(rows))
                yield batch if len(rows) <= n_steps else batch[: int(n_steps)]
                n_steps -= len(rows)
                rows = []
