"""Work out a target's action probabilities on a sample of the stored steps, for ``compare``."""

import math
import zlib

import cloudpickle
import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.core.policy_on_data import Occupancy, PolicyOnData
from sb3_obi.core.stream.successors import expanded
from sb3_obi.core.stream.transitions import Steps
from sb3_obi.core.stream.window import Window
from sb3_obi.core.target import MAX_ACTIONS, Target
from sb3_obi.estimators.counts.tabular import TabularSolution, target_table
from sb3_obi.evaluator.snapshot import Snapshot
from sb3_obi.policies.base import Policy
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.functions import FunctionPolicy
from sb3_obi.policies.sb3.model import ModelPolicy
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.policies.tabular import TabularPolicy

_MOST_ROWS = 2048
"""The steps in a sample. They show any difference between two policies at more than about one step in 700."""
_MOST_BYTES = 2**24
"""The memory that a sample or an occupancy's two tables may take. It keeps this work small beside the estimate's."""


def policy_on_data(snapshot: Snapshot, target: Target) -> PolicyOnData | None:
    """Return what ``compare`` needs to know of a target, or None if it has no probabilities of its own or no data."""
    episodes = snapshot.data.episodes
    window = snapshot.data.window
    space = target.observation_space
    if isinstance(target.policy, StandIn) or not episodes.has_data:
        return None
    n_rows = int(np.clip(_MOST_BYTES // (spaces.row_bytes(space) * max(_n_actions(target), 1)), 2, _MOST_ROWS))
    made_up = spaces.examples(space, n_rows // 8 + 1)
    occupancy = None
    counted = snapshot.counts and snapshot.is_counted(target) and snapshot.counts.values(target, snapshot.data)
    if counted:
        occupancy = _occupancy(counted)
        n_states = counted.model.counts.n_states
        states = np.arange(n_states) if n_states <= n_rows else spaces.to_indices(space, made_up)
        made_up = spaces.from_indices(space, np.setdiff1d(states, counted.model.states))
    elif episodes.endings.oldest == 1 and len(window) == episodes.n_steps:
        # In a bandit, no action can lead to an observation that the data lack.
        made_up = made_up[:0]
    unseen = probabilities_at(target, made_up)
    identity = _identity(target.policy, episodes.checksum)
    if not len(window):
        return PolicyOnData(episodes.checksum, identity, unseen[:0], unseen, math.inf, occupancy)
    steps = _sample(window, n_rows)
    data = zlib.crc32(steps.actions.tobytes() + steps.rewards.tobytes() + steps.times.tobytes(), episodes.n_steps)
    length = min(target.settings.time_scale, episodes.endings.oldest)
    return PolicyOnData(
        data, identity, probabilities_at(target, steps.observations, steps.masks), unseen, length, occupancy
    )


def _sample(window: Window, n_rows: int) -> Steps:
    """Return random rows of the window, which are the same for every target. Evenly spaced ones could share one age."""
    rows = np.sort(np.random.default_rng(0).choice(len(window), min(n_rows, len(window)), replace=False))
    chunks, places = np.divmod(rows, window.chunk_length)
    return Steps.join(
        [expanded(chunk[places[chunks == i]]) for i, chunk in enumerate(window.chunks + window.unchunked())]
    )


def _identity(policy: Policy, of_data: int) -> int | None:
    """Return a checksum of the policy's contents and of the data, or None if the policy cannot be pickled.

    Its actions on the data would not do, since two policies that agree on all of those may differ elsewhere.
    """
    if isinstance(policy, TabularPolicy | EpsilonGreedy | ModelPolicy):
        contents = str(policy.fingerprint()).encode()
    else:
        try:
            contents = cloudpickle.dumps(policy.function if isinstance(policy, FunctionPolicy) else policy)
        except Exception:
            return None
    return zlib.crc32(contents, of_data)


def has_probabilities(target: Target) -> bool:
    """Return whether the probability of each of the target's actions can be listed for an observation."""
    return target.policy.markov and spaces.size(target.action_space) <= MAX_ACTIONS


def _n_actions(target: Target) -> int:
    return int(spaces.size(target.action_space)) if has_probabilities(target) else 0


def probabilities_at(target: Target, observations: Array, masks: Array | None = None) -> Array:
    """Return the probability of each action, as (observations, actions), with no columns if they cannot be listed."""
    if len(observations) and has_probabilities(target):
        return target.probabilities(observations, masks)
    return np.zeros((len(observations), _n_actions(target)))


def _occupancy(solution: TabularSolution) -> Occupancy | None:
    """Return the solution as dense tables, or None if they would be too large."""
    model = solution.model
    n_actions = model.counts.n_actions
    if not len(model.start_state) or 2 * 8 * len(model.states) * n_actions > _MOST_BYTES:
        return None
    known = model.states < model.counts.n_states
    acted_in = known & ((model.visits > 0) | (np.bincount(model.successor, model.continues, len(known)) > 0))
    # The last column is for no action at all.
    chances, tries = np.zeros((2, len(known), n_actions + 1))
    chances[acted_in, :-1] = target_table(model, solution.target, model.states[acted_in])
    chances[:, -1] = (acted_in | ~known) & ~chances.any(axis=1)
    tries[model.pair_state, model.pair_action] = model.pair_count
    values = solution.values[0] * (model.visits > 0) / (solution.highest - solution.lowest + 1e-300)
    return Occupancy(chances, solution.visits, tries, values)
