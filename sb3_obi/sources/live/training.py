"""Transitions from a model's training steps, with the exact probabilities that its actions had."""

import operator
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, map_batch
from sb3_obi.core.settings import Settings
from sb3_obi.core.transitions import Transitions
from sb3_obi.policies.base import NO_CONTEXT, Context, Memory
from sb3_obi.policies.distributions import ClippedGaussian
from sb3_obi.policies.sb3 import networks
from sb3_obi.policies.sb3.acting import ActingPolicy
from sb3_obi.policies.sb3.model import OPAQUE, READ
from sb3_obi.sources.live import audit
from sb3_obi.sources.live.recorder import Recorder

_ROUNDING = 1e-3
_left_off: MutableMapping[BaseAlgorithm, tuple[tuple[Any, ...], Any]] = WeakKeyDictionary()


def check_exposes_transitions(model: BaseAlgorithm) -> None:
    if type(model).__name__ == "ARS" or not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
        raise ValueError(
            f"{type(model).__name__} shows no transitions to callbacks, so its training cannot be evaluated."
        )
    if sb3_internals.acts_in_its_own_way(model):
        raise ValueError(
            f"{type(model).__name__} overrides predict or _sample_action, so the policy that acts is unknown; "
            "write it as a Policy, and use evaluate()"
        )


def _moved_since(now: ClippedGaussian, drawn: Array, handed: Array) -> Array:
    """``log(then / now)`` for actions before clipping, in case another callback has changed the weights meanwhile.

    A ratio then leads from the policy that acted to the present one, and from that to the target.
    """
    gaps: Array = handed - now.log_density(drawn).sum(axis=1)
    return gaps if np.abs(gaps).max() > _ROUNDING else np.zeros_like(gaps)


class TrainingSource:
    """Lasts for one ``learn()``. Call ``score`` before the weights change."""

    def __init__(self, acting: ActingPolicy, settings: Settings) -> None:
        self.acting, self.model = acting, acting.model
        self.on_policy = isinstance(self.model, OnPolicyAlgorithm)
        self.continuous = isinstance(self.model.action_space, Box)
        self.recorder = Recorder(self.model.get_env(), sb3_internals.last_observations(self.model), settings)
        self.resumed, self.last_seen = self.model.num_timesteps > 0, None
        position, ages = _left_off.get(self.model, ((), None))
        now = sb3_internals.position(self.model)
        self.undisturbed = now is not None and len(now) == len(position) and all(map(operator.is_, now, position))
        # Otherwise the env may have moved on from the observation that the model holds, to anywhere in an episode.
        self.doubts_next_step = self.resumed and not self.undisturbed
        if self.resumed:
            self.recorder.began_at -= ages if self.undisturbed else 2**40
        else:
            self.recorder.view.check(sb3_internals.last_observations(self.model))
        # Whether the model has just been seen to act otherwise than we took it to.
        self.misread, self.typicality = False, audit.Typicality()
        self.log_probs = np.empty((self.recorder.capacity, self.model.n_envs))
        self.next_audit = 1
        # An on-policy algorithm's own log-probabilities, which know nothing of clipping.
        self.handed: list[float] = []
        # Every step's chance of a uniformly random action, and for DQN whether the action was not the greedy one.
        self.epsilons: list[float] = []
        self.off_greedy = np.zeros(self.log_probs.shape, bool)
        # The places of the steps that still need the network, and any normalised observations of theirs.
        self.unscored: list[int] = []
        self.normalized: list[Batch] = []
        self.n_actions = 0 if self.on_policy or self.continuous else int(self.model.action_space.n)
        self.exploration_mark, self.n_batches = object(), 0
        self.recurrent = networks.is_recurrent(self.model.policy)
        self.warming_up = True
        self.lstm_memory: Memory = {}
        self.episode_starts: list[Array] = []

    def record(self, local_variables: dict[str, Any]) -> None:
        model, recorder = self.model, self.recorder
        step = sb3_internals.env_step(local_variables, self.on_policy)
        recorder.record(step)
        self.last_seen = step.new_observations
        if self.doubts_next_step:
            self.doubts_next_step = False
            recorder.take()
            return
        place = recorder.n_held - 1
        if self.on_policy:
            handed = sb3_internals.sampled_log_probs(local_variables)
            self.handed += handed
            if recorder.n_steps >= self.next_audit:
                self.next_audit = audit.next_after(recorder.n_steps, model.n_envs)
                self.misread |= not audit.log_probs_agree(self.acting, step, np.array(handed))
            if not self.continuous:
                return
        warm_up = self.warming_up = self.warming_up and self.acting.warms_up(model.num_timesteps - model.n_envs)
        self.epsilons.append(1.0 if warm_up else 0.0 if self.continuous else model.exploration_rate)
        if warm_up and not self.continuous:
            return
        if self.recurrent:
            self._note_lstm_state()
        if recorder.view.keys:
            self.normalized.append(map_batch(np.array, sb3_internals.last_observations(model)))
        self.unscored.append(place)

    def finish(self) -> None:
        """Note where training left off, unless it was stopped before the model took in its last step."""
        position = sb3_internals.position(self.model)
        if position is not None and self.last_seen is sb3_internals.last_observations(self.model):
            _left_off[self.model] = position, self.recorder.n_steps - self.recorder.began_at

    def _note_lstm_state(self) -> None:
        if not self.unscored:
            self.lstm_memory = sb3_internals.last_lstm_states(self.model)
        self.episode_starts.append(sb3_internals.last_episode_starts(self.model))

    def score(self) -> None:
        if not self.unscored or self.acting.access == OPAQUE or self._were_all_greedy():
            self.unscored, self.normalized, self.episode_starts = [], [], []
            return
        # The steps that wait are always the latest.
        places = slice(self.unscored[0], self.unscored[-1] + 1)
        n_envs = self.model.n_envs
        if self.normalized:
            observations = map_batch(lambda *parts: np.concatenate(parts), *self.normalized)
        else:
            observations = map_batch(lambda part: part[places].reshape(-1, *part.shape[2:]), self.recorder.observations)
        if self.continuous:
            self.log_probs[places] = self._continuous_log_probs(observations, places).reshape(-1, n_envs)
        else:
            best = self.acting.scores(observations, NO_CONTEXT).argmax(axis=1).reshape(-1, n_envs)
            self.off_greedy[places] = self.recorder.actions[places] != best
        self.unscored, self.normalized, self.episode_starts = [], [], []

    def _were_all_greedy(self) -> bool:
        """Whether the steps since the last call are known to have taken the greedy action, without the network."""
        # A policy that acts in its own way may also explore in its own way.
        if not self.n_actions or self.acting.access != READ:
            return False
        before, self.exploration_mark = self.exploration_mark, sb3_internals.exploration_mark(self.model)
        self.n_batches += 1
        return before == self.exploration_mark and not audit.is_spot_check(self.n_batches)

    def _continuous_log_probs(self, observations: Batch, places: slice) -> Array:
        warming_up = np.repeat([epsilon == 1 for epsilon in self.epsilons[places]], self.model.n_envs)
        drawn = self.recorder.actions[places].reshape(len(warming_up), -1)
        actions = sb3_internals.as_executed(self.model, drawn).reshape(drawn.shape)
        envs = np.arange(len(actions)) % self.model.n_envs
        starts = np.concatenate(self.episode_starts) if self.episode_starts else None
        context = Context(None, envs, starts, self.lstm_memory)
        log_probs = np.empty(len(actions))
        for phase in set(warming_up.tolist()):
            distribution = self.acting.continuous_distribution(observations, context, phase)
            of_all = distribution.log_prob(actions)
            if self.on_policy and type(distribution) is ClippedGaussian:
                of_all += _moved_since(distribution, drawn, np.array(self.handed[-len(drawn) :]))
            log_probs[warming_up == phase] = of_all[warming_up == phase]
            if not (self.on_policy or phase or np.isnan(of_all).any()):
                self.typicality.add_draws(distribution, of_all, ~warming_up)
        return log_probs

    def take(self) -> Transitions | None:
        if not self.recorder.n_held:
            return None
        self.score()
        held = slice(self.recorder.n_held)
        epsilons = np.array(self.epsilons)[:, None]
        if self.acting.access == OPAQUE:
            self.log_probs[held] = np.nan
        elif self.on_policy and not self.continuous:
            self.log_probs[held] = np.reshape(self.handed, (-1, self.model.n_envs))
        elif self.n_actions:
            with np.errstate(divide="ignore"):
                self.log_probs[held] = np.log(epsilons / self.n_actions + (1 - epsilons) * ~self.off_greedy[held])
            chances = epsilons[:, 0] * (1 - 1 / self.n_actions)
            scored = epsilons[:, 0] < 1
            self.typicality.add_choices(self.off_greedy[held].mean(axis=1)[scored], chances[scored])
        if self.typicality.fails:
            self.misread, self.typicality = True, audit.Typicality()
        log_probs = np.ma.masked_invalid(self.log_probs[held].ravel())
        self.epsilons, self.handed = [], []
        self.off_greedy[held] = False
        transitions = self.recorder.take()
        actions = sb3_internals.as_executed(self.model, np.asarray(transitions.actions))
        return replace(transitions, actions=actions, behavior_log_probs=log_probs)
