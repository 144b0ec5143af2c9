"""Turn a model's training steps into transitions, with the exact probabilities that its actions had."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, map_batch
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.policies.base import NO_CONTEXT, Context, Memory
from sb3_obi.policies.distributions import ClippedGaussian
from sb3_obi.policies.sb3 import networks
from sb3_obi.policies.sb3.acting import ActingPolicy
from sb3_obi.policies.sb3.action_checks import LOG_PROB_TOLERANCE, ActionTest, log_probs_agree
from sb3_obi.policies.sb3.model import OPAQUE, READ
from sb3_obi.sources.live.recorder import Recorder

_FIRST_CHECKS = 8
"""The first steps, all of which are checked, so that a fault shows before many steps are lost to it."""
_CHECK_EVERY = 256
"""Steps between checks of an on-policy algorithm's log-probabilities. Each takes a pass of the network."""
_SPOT_CHECK_EVERY = 64
"""Batches between passes of a Q-network that look for random actions which its action space did not draw."""
_POSITION = "sb3_obi_position"
"""The attribute of a VecEnv that says where training left it. It is kept there so that any later callback finds it."""


def check_exposes_transitions(model: BaseAlgorithm) -> None:
    """Raise unless a callback can see the model's steps and tell how their actions were chosen."""
    if type(model).__name__ == "ARS" or not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
        raise ValueError(
            f"{type(model).__name__} shows no transitions to callbacks, so its training cannot be evaluated."
        )
    if sb3_internals.acts_in_its_own_way(model):
        raise ValueError(
            f"{type(model).__name__} overrides predict or _sample_action, so the policy that acts is unknown; "
            "write it as a Policy, and use evaluate()"
        )


class _Unscored(NamedTuple):
    """A step whose log-probabilities still need a pass of the network.

    :param observations: As the network took them
    :param actions: As the model drew them, before any clipping or rescaling
    :param log_probs: An on-policy algorithm's own, which ignore clipping
    :param episode_starts: Only for a recurrent policy
    """

    observations: Batch
    actions: Array
    log_probs: list[float]
    episode_starts: Array | None


class TrainingSource:
    """Records the steps of one ``learn()``. Call ``score`` before the weights change.

    ``resumed`` says whether the model has trained before, and ``undisturbed`` whether its env is just as that training
    left it. ``misread`` becomes true when the model is seen to act otherwise than ``acting`` says.
    """

    def __init__(self, acting: ActingPolicy, settings: Settings) -> None:
        self.acting = acting
        self.model = model = acting.model
        self.on_policy = isinstance(model, OnPolicyAlgorithm)
        self.continuous = isinstance(model.action_space, Box)
        self.recurrent = networks.is_recurrent(model.policy)
        self.recorder = Recorder(model.get_env(), sb3_internals.last_observations(model), settings)
        self.resumed = model.num_timesteps > 0
        if not self.resumed:
            self.recorder.view.check(sb3_internals.last_observations(model))
        then, now = vars(model.get_env().unwrapped).get(_POSITION), sb3_internals.position(model)
        self.undisturbed = bool(then and now and all(map(operator.is_, then, now)))
        # An env that has been used meanwhile is no longer at the observation that the model holds.
        self.drops_next_step = self.resumed and not self.undisturbed
        self.last_seen = None
        self.n_steps = 0
        self.misread = False
        self.action_test = ActionTest()
        self.log_probs: list[float] = []
        # For a DQN: each step's chance of a random action, and the rows whose action was not the greedy one.
        self.epsilons: list[float] = []
        self.off_greedy: list[int] = []
        # The steps that wait to be scored are the latest, and are either all in the warm-up or all after it.
        self.unscored: list[_Unscored] = []
        self.warming_up = False
        self.lstm_memory: Memory = {}
        self.exploration_mark = object()
        self.n_batches = 0

    def record(self, local_variables: dict[str, Any]) -> None:
        """Record the step that a callback's ``locals`` describe."""
        model = self.model
        step = sb3_internals.env_step(local_variables, self.on_policy)
        self.recorder.record(step)
        self.last_seen = step.new_observations
        if self.drops_next_step:
            self.drops_next_step = False
            self.recorder.take()
            return
        own_log_probs = []
        if self.on_policy:
            own_log_probs = sb3_internals.sampled_log_probs(local_variables)
            self.n_steps += 1
            if self.n_steps <= _FIRST_CHECKS or self.n_steps % _CHECK_EVERY == 0:
                self.misread |= not log_probs_agree(self.acting, step, np.array(own_log_probs))
            if not self.continuous:
                self.log_probs += own_log_probs
                return
        if self.warming_up != self.acting.warms_up(model.num_timesteps - model.n_envs):
            self.score()
            self.warming_up = not self.warming_up
        if not self.continuous:
            self.epsilons.append(1.0 if self.warming_up else model.exploration_rate)
            if self.warming_up:
                return
        if self.recurrent and not self.unscored:
            self.lstm_memory = sb3_internals.last_lstm_states(model)
        observations = self.recorder.observations[-2]
        if self.recorder.view.keys:
            observations = map_batch(np.array, sb3_internals.last_observations(model))
        starts = sb3_internals.last_episode_starts(model) if self.recurrent else None
        self.unscored.append(_Unscored(observations, self.recorder.actions[-1], own_log_probs, starts))

    def score(self) -> None:
        """Work out the log-probabilities of the waiting steps, in one pass of the network."""
        steps, self.unscored = self.unscored, []
        if not steps or self.acting.access == OPAQUE or (not self.continuous and self._were_all_greedy()):
            return
        observations = map_batch(lambda *parts: np.concatenate(parts), *(step.observations for step in steps))
        actions = np.array([step.actions for step in steps])
        if self.continuous:
            self.log_probs += self._continuous_log_probs(observations, actions, steps).tolist()
        else:
            greedy = self.acting.scores(observations, NO_CONTEXT).argmax(axis=1)
            first_row = (len(self.epsilons) - len(steps)) * self.model.n_envs
            self.off_greedy += (first_row + (actions.ravel() != greedy).nonzero()[0]).tolist()

    def _were_all_greedy(self) -> bool:
        """Say whether the waiting steps are known to have been greedy. That spares most passes of a Q-network."""
        before = self.exploration_mark
        self.exploration_mark = sb3_internals.exploration_mark(self.model)
        self.n_batches += 1
        is_spot_check = self.n_batches <= _SPOT_CHECK_EVERY or self.n_batches % _SPOT_CHECK_EVERY == 0
        # A policy that acts in its own way may also explore in its own way.
        return self.acting.access == READ and before == self.exploration_mark and not is_spot_check

    def _epsilon_greedy_log_probs(self) -> Array:
        epsilons = np.array(self.epsilons)
        off_greedy = np.zeros((len(epsilons), self.model.n_envs), bool)
        off_greedy.flat[self.off_greedy] = True
        of_each_action = epsilons / self.model.action_space.n
        is_tested = epsilons < 1
        self.action_test.add_epsilon_greedy(off_greedy.mean(axis=1)[is_tested], (epsilons - of_each_action)[is_tested])
        with np.errstate(divide="ignore"):
            return np.ravel(np.log(of_each_action[:, None] + (1 - epsilons[:, None]) * ~off_greedy))

    def _continuous_log_probs(self, observations: Batch, actions: Array, steps: list[_Unscored]) -> Array:
        drawn = actions.reshape(len(steps) * self.model.n_envs, -1)
        starts = np.ravel([step.episode_starts for step in steps]) if self.recurrent else None
        context = Context(None, np.arange(len(drawn)) % self.model.n_envs, starts, self.lstm_memory)
        distribution = self.acting.continuous_distribution(observations, context, self.warming_up)
        log_probs = distribution.log_prob(sb3_internals.as_executed(self.model, drawn).reshape(drawn.shape))
        if self.on_policy and type(distribution) is ClippedGaussian:
            # Another callback may have changed the weights since the steps. If so, log(then / now) corrects for that.
            changes = np.ravel([step.log_probs for step in steps]) - distribution.log_density(drawn).sum(axis=1)
            if np.abs(changes).max() > LOG_PROB_TOLERANCE:
                log_probs += changes
        if not (self.on_policy or self.warming_up or np.isnan(log_probs).any()):
            self.action_test.add_continuous(distribution, log_probs)
        return log_probs

    def take(self) -> Transitions | None:
        """Return the steps since the last call, or None if there are none."""
        if not self.recorder.n_held:
            return None
        self.score()
        if self.acting.access == OPAQUE:
            log_probs = np.full(self.recorder.n_held * self.model.n_envs, np.nan)
        else:
            log_probs = self._epsilon_greedy_log_probs() if self.epsilons else np.array(self.log_probs)
        if self.action_test.fails:
            self.misread = True
            self.action_test = ActionTest()
        transitions = self.recorder.take()
        self.log_probs = []
        self.epsilons = []
        self.off_greedy = []
        actions = sb3_internals.as_executed(self.model, np.asarray(transitions.actions))
        return replace(transitions, actions=actions, behavior_log_probs=np.ma.masked_invalid(log_probs))

    def finish(self) -> None:
        """Note where training left the env, unless it was stopped before the model took in its last step."""
        if self.last_seen is sb3_internals.last_observations(self.model):
            vars(self.model.get_env().unwrapped)[_POSITION] = sb3_internals.position(self.model)
