"""Take a target's footprint, from a sample of the stored steps."""

import math
import zlib
from dataclasses import replace

import cloudpickle
import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.core.footprint import Footprint, Reliance
from sb3_obi.core.successors import expanded
from sb3_obi.core.target import MAX_ACTIONS, Target
from sb3_obi.core.transitions import Steps
from sb3_obi.core.window import Window
from sb3_obi.estimators.counts.tabular import TabularSolution, target_table
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.policies.base import Policy
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.functions import FunctionPolicy
from sb3_obi.policies.sb3.model import ModelPolicy
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.policies.tabular import TabularPolicy

_MOST_ROWS, _MOST_BYTES, _MOST_PAIRS = 2048, 2**24, 2**20


def footprint(snapshot: Snapshot, target: Target) -> Footprint | None:
    episodes, window = snapshot.data.episodes, snapshot.data.window
    if isinstance(target.policy, StandIn) or not episodes.has_data:
        return None
    n_rows = _MOST_BYTES // (spaces.row_bytes(target.observation_space) * max(_n_chances(target), 1))
    n_rows = int(np.clip(n_rows, 2, _MOST_ROWS))
    made_up = spaces.examples(target.observation_space, n_rows // 8 + 1)
    counted = snapshot.counts.values(target, snapshot.data) if snapshot.counts and snapshot.is_counted(target) else None
    if counted is not None:
        # The states that were met are in its reliance on the counts.
        listed = spaces.size(target.observation_space) <= n_rows
        states = (
            np.arange(counted.model.counts.n_states) if listed else spaces.to_indices(target.observation_space, made_up)
        )
        made_up = spaces.from_indices(target.observation_space, np.setdiff1d(states, counted.model.states))
    elif episodes.endings.oldest == 1 and len(window) == episodes.n_steps:
        made_up = made_up[:0]
    unseen, identity = chances_at(target, made_up), _identity(target.policy, episodes.checksum)
    if not len(window):
        found = Footprint(episodes.checksum, identity, unseen[:0], unseen, math.inf)
    else:
        steps = _sample(window, n_rows)
        data = Footprint.checksum(episodes.n_steps, steps.actions, steps.rewards, steps.times)
        length = min(target.settings.time_scale, episodes.endings.oldest)
        found = Footprint(data, identity, chances_at(target, steps.observations, steps.masks), unseen, length)
    return replace(found, reliance=_reliance(counted) if counted else None)


def _sample(window: Window, n_rows: int) -> Steps:
    """The same rows however the window is cut into chunks. A stride could meet only one age of the episodes."""
    rows = np.sort(np.random.default_rng(0).choice(len(window), min(n_rows, len(window)), replace=False))
    chunks, places = np.divmod(rows, window.chunk_length)
    return Steps.join(
        [expanded(chunk[places[chunks == i]]) for i, chunk in enumerate(window.chunks + window.unchunked())]
    )


def _identity(policy: Policy, of_data: int) -> int | None:
    """To agree on every step of the data is not to be a copy: two policies may part in the next."""
    if isinstance(policy, TabularPolicy | EpsilonGreedy | ModelPolicy):
        contents = str(policy.fingerprint()).encode()
    else:
        try:
            contents = cloudpickle.dumps(policy.function if isinstance(policy, FunctionPolicy) else policy)
        except Exception:
            return None
    return zlib.crc32(contents, of_data % 2**32)


def has_chances(target: Target) -> bool:
    return target.policy.markov and spaces.size(target.action_space) <= MAX_ACTIONS


def _n_chances(target: Target) -> int:
    return int(spaces.size(target.action_space)) if has_chances(target) else 0


def chances_at(target: Target, observations: Array, masks: Array | None = None) -> Array:
    """(observations, actions)"""
    n, n_actions = len(observations), _n_chances(target)
    if not n * n_actions:
        return np.zeros((n, n_actions))
    return target.probabilities(observations, masks)


def _reliance(solution: TabularSolution) -> Reliance | None:
    model, n_actions = solution.model, solution.model.counts.n_actions
    if not len(model.start_state) or len(model.states) * n_actions > _MOST_PAIRS:
        return None
    known = model.states < model.counts.n_states
    acted_in = known & ((model.visits > 0) | (np.bincount(model.successor, model.continues, len(known)) > 0))
    # The last column is for no action at all.
    chances, tries = np.zeros((2, len(known), n_actions + 1))
    chances[acted_in, :-1] = target_table(model, solution.target, model.states[acted_in])
    chances[:, -1] = (acted_in | ~known) & ~chances.any(axis=1)
    tries[model.pair_state, model.pair_action] = model.pair_count
    values = solution.values[0] * (model.visits > 0) / (solution.highest - solution.lowest + 1e-300)
    return Reliance(chances, solution.visits, tries, values)
