"""Take a target's footprint, from a sample of the stored steps."""

import math
from dataclasses import replace

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.core.footprint import Footprint, Reliance
from sb3_obi.core.target import MAX_ACTIONS, Target
from sb3_obi.core.transitions import Steps
from sb3_obi.estimators.counts.tabular import TabularSolution, target_probabilities
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.policies.base import Context
from sb3_obi.policies.stand_ins import StandIn

_MOST_ROWS, _MOST_BYTES, _MOST_PAIRS = 2048, 2**24, 2**20


def footprint(snapshot: Snapshot, target: Target) -> Footprint | None:
    episodes, window = snapshot.data.episodes, snapshot.data.window
    if isinstance(target.policy, StandIn) or not episodes.has_data:
        return None
    n_rows = _MOST_BYTES // (spaces.row_bytes(target.observation_space) * _n_answers(target))
    n_rows = int(np.clip(n_rows, 2, _MOST_ROWS))
    made_up = spaces.examples(target.observation_space, n_rows // 8 + 1)
    counted = snapshot.counts.values(target, snapshot.data) if snapshot.counts and snapshot.is_counted(target) else None
    if counted is not None:
        # Unlike the others, these states are not all among those that were met.
        listed = spaces.size(target.observation_space) <= n_rows
        states = (
            np.arange(counted.model.counts.n_states) if listed else spaces.to_indices(target.observation_space, made_up)
        )
        made_up = spaces.from_indices(target.observation_space, np.setdiff1d(states, counted.model.states))
    elif episodes.endings.oldest == 1 and len(window) == episodes.n_steps:
        made_up = made_up[:0]
    unseen = answers(target, made_up)
    if not len(window):
        found = Footprint(episodes.checksum, unseen[:0], unseen, has_chances(target), math.inf)
    else:
        # A power of two takes the same rows however the window is cut into chunks.
        stride = 2 ** max(math.ceil(math.log2(len(window) / n_rows)), 0)
        steps = Steps.join([chunk[::stride] for chunk in window.chunks + window.unchunked()])
        data = Footprint.checksum(episodes.n_steps, steps.actions, steps.rewards, steps.times)
        length = min(target.settings.time_scale, episodes.endings.oldest)
        found = Footprint(data, answers(target, steps.observations, steps.masks), unseen, has_chances(target), length)
    return replace(found, reliance=_reliance(counted) if counted else None)


def has_chances(target: Target) -> bool:
    return target.policy.markov and spaces.size(target.action_space) <= MAX_ACTIONS


def _n_answers(target: Target) -> int:
    return int(spaces.size(target.action_space)) if has_chances(target) else 1


def answers(target: Target, observations: Array, masks: Array | None = None) -> Array:
    """The chance of each action; or failing that, a made-up one's density; or failing that, an action drawn."""
    n, n_answers = len(observations), _n_answers(target)
    if not n:
        return np.zeros((0, n_answers))
    if has_chances(target):
        actions = spaces.from_indices(target.action_space, np.tile(np.arange(n_answers), n))
        context = Context(None if masks is None else masks.repeat(n_answers, axis=0))
        return np.exp(target.log_probs(observations.repeat(n_answers, axis=0), actions, context)).reshape(n, -1)
    context = Context(masks, np.arange(n), np.ones(n, bool))
    log_probs = target.log_probs(observations, spaces.examples(target.action_space, n), context)
    if np.isnan(log_probs).any():
        batch = spaces.unpack(target.observation_space, observations)
        try:
            return np.reshape(target.policy.sample(batch, np.random.default_rng(0), context), (n, -1))
        except Exception:
            # A policy that is only ever scored on logs need not be able to act. NaN equals nothing.
            pass
    return log_probs[:, None]


def _reliance(solution: TabularSolution) -> Reliance | None:
    model, n_actions = solution.model, solution.model.counts.n_actions
    if not len(model.start_state) or len(model.states) * n_actions > _MOST_PAIRS:
        return None
    known = model.states < model.counts.n_states
    acted_in = known & ((model.visits > 0) | (np.bincount(model.successor, model.continues, len(known)) > 0))
    pairs = np.repeat(model.states[acted_in], n_actions), np.tile(np.arange(n_actions), acted_in.sum())
    # The last column is for no action at all.
    chances, tries = np.zeros((2, len(known), n_actions + 1))
    chances[acted_in, :-1] = target_probabilities(model, solution.target, *pairs).reshape(-1, n_actions)
    chances[:, -1] = (acted_in | ~known) & ~chances.any(axis=1)
    tries[model.pair_state, model.pair_action] = model.pair_count
    values = solution.values[0] * (model.visits > 0) / (solution.highest - solution.lowest + 1e-300)
    return Reliance(chances, solution.visits(None), tries, values)
