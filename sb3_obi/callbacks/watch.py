"""Follow a model's training, and estimate the targets' values from its steps or from ``eval_env``."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.callbacks.budget import Budget, Lengths
from sb3_obi.callbacks.episode_return import EpisodeReturn
from sb3_obi.callbacks.eval_env import EvalEnv, EvalEnvArguments, NamedEnv, Occasion, Situation
from sb3_obi.callbacks.playing import Outcome
from sb3_obi.common import sb3_internals, spaces
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Fit
from sb3_obi.core.memo import Memo
from sb3_obi.core.metrics import RETURN, REWARD, name_of
from sb3_obi.core.settings import NO_LIMIT
from sb3_obi.core.transitions import Transitions
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Policy
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.sb3.acting import ActingPolicy
from sb3_obi.policies.sb3.model import OPAQUE, ModelPolicy, Statistics
from sb3_obi.reporting.missing_bands import MissingBands
from sb3_obi.sources.live import environments, raw
from sb3_obi.sources.live.known_tables import table_checksum
from sb3_obi.sources.live.monitored import records_what_is_seen
from sb3_obi.sources.live.training import TrainingSource, check_exposes_transitions

_LONGEST_SHARED_NOISE = 64
_NETWORK_POLICIES = (ActingPolicy, ModelPolicy, EpsilonGreedy)
_LEFT_OUT = "Some steps of training could not be used, as for a NaN, and are left out."
_MISREAD = "The model has not acted as its network's outputs say, so the steps so far are left out of the evaluation."


def _unbounded(evaluator: Evaluator, name: str, note: str) -> Estimate:
    fit = Fit.unbounded(note, evaluator.targets[name].weights.n_columns, math.nan)
    return Estimate.of(fit, name, evaluator.settings, evaluator.n_transitions, None)


class Watch:
    """Once training has begun, no error leaves it: that becomes ``trouble``, or the note of an unbounded estimate.

    :param given: The targets by name, each a policy, "current" or "greedy"
    :param keywords: Those of ``Settings``
    :param with_return: Estimate each target's episode return too
    """

    def __init__(self, given: dict[str, Policy | str], keywords: dict[str, Any], with_return: bool) -> None:
        self.given, self.keywords = given, keywords
        self.with_return = with_return and keywords.get("metric", REWARD) == REWARD
        self.episodes = EpisodeReturn()
        self.value_is_return = False
        self.evaluator: Evaluator | None = None
        self.acting: ActingPolicy | None = None
        self.source: TrainingSource | None = None
        self.rollouts: EvalEnv | None = None
        self.budget = Budget()
        # The data to go on from, where the env that they came from is no longer at hand.
        self.saved: dict[str, Any] | None = None
        self.env: VecEnv | None = None
        self.task: str | None = None
        self.caveats: dict[str, str | None] = {}
        # The checksum of the transition table that has described the env throughout the data, if one has.
        self.table: int | None = None
        self.trouble: str | None = None
        # Why some steps since the last report were left out, if any were.
        self.gap: str | None = None
        self.warned: set[str] = set()
        self.missing_bands = MissingBands()
        self.memos: dict[str, Memo] = {}

    def __getstate__(self) -> dict[str, Any]:
        saved = self.saved or (self.evaluator and self.evaluator.state())
        return vars(self) | {"source": None, "env": None, "saved": saved}

    def attach(self, model: BaseAlgorithm, eval_env: EvalEnvArguments) -> bool:
        """Raises if the model, the env and the arguments do not fit. Returns whether any earlier data still count."""
        check_exposes_transitions(model)
        env, self.source = model.get_env(), None
        assert env is not None
        both = raw.observation_space(env), env.action_space
        statistics: Statistics = None if model.get_vec_normalize_env() else False
        acting = ActingPolicy(model, statistics)
        conversion.bound("the model", acting, *both)
        own = {"current": acting, "greedy": ModelPolicy(model, True, statistics)}
        policies = {name: own[given] if isinstance(given, str) else given for name, given in self.given.items()}

        rollouts = self.rollouts if env is self.env else eval_env.opened(env, self.budget)
        limit = rollouts.time_limit if isinstance(rollouts, NamedEnv) else environments.time_limit(env)
        gamma = getattr(model, "gamma", None) if self.keywords.get("metric", REWARD) == REWARD else 1
        keywords = {"gamma": gamma, "time_limit": limit or NO_LIMIT, "seed": model.seed} | self.keywords
        state, task, kept = self.saved, environments.task_of(env), True
        if self.evaluator is not None and self.env is not None:
            # Data from another task would give a narrow interval around the wrong value.
            same_task = env is self.env or (task.complete and task.text == self.task)
            kept = same_task and keywords["gamma"] == self.evaluator.settings.gamma
            state = self.evaluator.state() if kept else None
        if state is not None and self.evaluator is not None:
            keywords["features"] = self.evaluator.settings.features
        keywords = conversion.with_network_features(keywords, acting)
        if state is None:
            evaluator = Evaluator(*both, policies, **keywords)
        elif not all(map(spaces.are_alike, state["spaces"], both)):
            raise ValueError(f"the callback's data are from the spaces {state['spaces']}, not this env's")
        elif self.saved and task.text and self.task and task.text != self.task:
            raise ValueError(
                f"the callback's data are from {self.task}, not this env's {task.text}; start a new callback"
            )
        else:
            evaluator = Evaluator.from_state(state, policies, keywords.get("features"), keywords.get("metric"))
        for target in evaluator.targets.values() if isinstance(rollouts, NamedEnv) else ():
            assert isinstance(rollouts, NamedEnv)
            rollouts.check(target)
        self.table = self.table if evaluator.n_transitions else table_checksum(env)
        self.evaluator, self.acting, self.rollouts = evaluator, acting, rollouts
        self.saved, self.env, self.task = None, env, task.text
        measures = evaluator.settings.metric, RETURN
        self.caveats = {name_of(metric): environments.reward_caveat(env, metric) for metric in measures}
        self.trouble = self.trouble if kept else None
        judged_in = rollouts.env if isinstance(rollouts, NamedEnv) else env
        self.value_is_return = self.with_return and evaluator.settings.gamma == 1 and records_what_is_seen(judged_in)
        try:
            wanted = self.with_return and not self.value_is_return
            self.episodes.attach(evaluator, sb3_internals.n_recent_episodes(model), kept, wanted)
            if self.episodes.evaluator and records_what_is_seen(env):
                self.episodes.evaluator.storage.model = evaluator.storage.model
        except ValueError as error:
            self.warn_once(f"The targets' episode returns are not drawn: {error}")
        self.check_table()
        return kept

    @property
    def stated(self) -> dict[str, bool]:
        """The assumptions that the user has stated."""
        return {name: self.keywords.get(name, False) for name in ("markov", "stationary")}

    def check_table(self) -> None:
        """While a known table describes the env and stays the same, both assumptions hold without being stated."""
        if self.table is not None and self.env is not None and table_checksum(self.env) != self.table:
            self.table = None
        for evaluator in filter(None, (self.evaluator, self.episodes.evaluator)):
            evaluator.assume(**{name: is_stated or self.table is not None for name, is_stated in self.stated.items()})

    def begin(self, saw_last_step: bool, with_masks: bool) -> None:
        assert self.evaluator is not None
        assert self.acting is not None
        for name, target in self.evaluator.targets.items():
            if isinstance(self.given[name], str) and isinstance(target.policy, ModelPolicy):
                target.policy.heeds_masks = with_masks
        self._share_memos()
        self.source = TrainingSource(self.acting, self.evaluator.settings)
        if self.rollouts is not None:
            self.rollouts.begin(self.acting.model)
        carries_on = bool(self.source.undisturbed and saw_last_step and self.evaluator.n_transitions)
        if not carries_on:
            self.evaluator.restart(mid_episode=self.source.resumed)
        self.episodes.begin(self.acting.model.get_env(), carries_on, self.source.resumed)

    def _share_memos(self) -> None:
        """New ones, for the networks. Other policies are cheap, or may depend on more than their stamps show."""
        self.memos = {}
        for evaluator in filter(None, (self.evaluator, self.episodes.evaluator)):
            for name, target in evaluator.targets.items():
                if target.policy.model is not None and type(target.policy) in _NETWORK_POLICIES:
                    evaluator.targets[name] = replace(target, memo=self.memos.setdefault(name, Memo()))

    @contextmanager
    def remembering(self, learns: bool = True) -> Iterator[None]:
        """No policy may change within this."""
        with ExitStack() as stack:
            for memo in self.memos.values():
                stack.enter_context(memo.held(learns))
            yield

    def record(self, local_variables: dict[str, Any]) -> None:
        """It runs at every step of training, so it makes few calls."""
        source = self.source
        assert source is not None
        if self.trouble is None:
            try:
                source.record(local_variables)
            except Exception as error:
                self._give_up(error)
        if source.recorder.full or source.misread:
            self.updated()

    def end_rollout(self) -> None:
        """The weights are about to change."""
        if self.source is not None and self._actor():
            self.updated()
        elif self.source is not None and self.source.unscored:
            self._without_stopping(self.source.score)

    def finish(self) -> None:
        if self.source is not None:
            self._without_stopping(self.source.finish)
        if self.rollouts is not None and self.acting is not None:
            self.rollouts.earn(self.acting.model)
        self.source = None
        self._say(self.missing_bands.finish())

    def updated(self) -> Evaluator:
        """The evaluator, with every step so far."""
        if self.evaluator is None:
            raise ValueError("the callback has no model yet: pass it to model.learn() first")
        if self.source is not None and (self.source.recorder.n_held or self.source.misread):
            with global_generators_kept(), self.remembering():
                self._without_stopping(self._feed, self.source, self.evaluator)
        return self.evaluator

    def estimates(self, names: list[str], reporting: bool) -> list[Estimate]:
        """:param reporting: Only then may older data be dropped, so that asking changes nothing"""
        return self._safely(self.updated(), names, reporting)

    def returns(self, names: list[str], reporting: bool) -> list[Estimate]:
        """The episode returns of those targets that have them apart from their values."""
        evaluator = self.episodes.evaluator
        names = [name for name in names if evaluator and name in evaluator.targets]
        return self._safely(evaluator, names, reporting) if evaluator and names else []

    def situation(self, estimates: list[Estimate], occasion: Occasion) -> Situation | None:
        """For these estimates from the training steps. None if no target may play."""
        if self.rollouts is None or ((self.trouble or self.gap) and not isinstance(self.rollouts, NamedEnv)):
            return None
        assert self.acting is not None
        if occasion is not Occasion.REQUEST:
            self.rollouts.earn(self.acting.model)
        evaluators = list(filter(None, (self.evaluator, self.episodes.evaluator)))
        by_metric = {name_of(evaluator.settings.metric): evaluator for evaluator in evaluators}
        found = [(by_metric[estimate.metric].targets[estimate.target], estimate) for estimate in estimates]
        # An episode of the return may hold several of the value's, as a game holds its lives.
        endings = [evaluator.storage.episodes.endings for evaluator in evaluators]
        mean = max(evaluators[0].n_transitions, 1) / max(min(each.n_finished for each in endings), 1)
        longest = max(self.episodes.longest, *(each.longest for each in endings))
        return Situation(found, occasion, self._timestep, Lengths(mean, longest))

    def with_episodes(self, estimates: list[Estimate], outcome: Outcome) -> list[Estimate]:
        """Those from the episodes that were played take the place of those from training, unless they have no band."""
        played = {(estimate.target, estimate.metric): estimate for estimate in outcome.estimates}
        chosen = []
        for estimate in estimates:
            other = played.get((estimate.target, estimate.metric))
            if other is not None and (other.bounded or not estimate.bounded):
                chosen.append(replace(other, timestep=estimate.timestep))
            elif estimate.target in outcome.errors and not estimate.bounded:
                self.warn_once(
                    f"No estimate could be made for {estimate.target!r}, as it could not play; see its note."
                )
                note = f"No estimate could be made: {outcome.errors[estimate.target]}"
                chosen.append(estimate.restated(fit=estimate.fit.refusing(note)))
            else:
                chosen.append(estimate)
        return chosen

    def recent(self, name: str) -> Estimate:
        estimate = self.episodes.of_recent(name, self.updated().n_transitions)
        if reason := self.trouble or self.gap:
            estimate = estimate.restated(fit=estimate.fit.refusing(reason))
        return replace(estimate.remarking(self.caveats[estimate.metric]), timestep=self._timestep)

    def _safely(self, evaluator: Evaluator, names: list[str], reporting: bool) -> list[Estimate]:
        try:
            with global_generators_kept(), self.remembering(learns=reporting):
                estimates = self._estimates(evaluator, names, reporting)
        except Exception as error:
            if len(names) > 1:
                return [self._safely(evaluator, [name], reporting)[0] for name in names]
            failure = f"No estimate could be made for {names[0]!r} ({type(error).__name__}); see its note."
            self.warn_once(self.trouble or failure)
            estimates = [_unbounded(evaluator, names[0], self.trouble or f"No estimate could be made: {error}")]
        return [replace(estimate, timestep=self._timestep) for estimate in estimates]

    def explain_missing_bands(self, report: list[Estimate]) -> None:
        self._say(self.missing_bands.follow(report))

    def _say(self, explanations: list[str]) -> None:
        for explanation in explanations if self.trouble is None and _LEFT_OUT not in self.warned else ():
            self.warn_once(explanation)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    @property
    def _timestep(self) -> int:
        assert self.acting is not None
        return int(self.acting.model.num_timesteps)

    def _estimates(self, evaluator: Evaluator, names: list[str], reporting: bool) -> list[Estimate]:
        if isinstance(self.rollouts, NamedEnv):
            return [_unbounded(evaluator, name, "It has not played in eval_env.") for name in names]
        found = evaluator.report(names) if reporting else evaluator.estimates(names)
        estimates = [estimate.remarking(self.caveats[estimate.metric]) for estimate in found.values()]
        if reason := self.trouble or self.gap:
            return [estimate.restated(fit=estimate.fit.refusing(reason)) for estimate in estimates]
        return estimates

    def _actor(self) -> str:
        """Without ratios, an on-policy rollout still speaks for "current", unless gSDE's noise lasts too long."""
        acting = self.acting
        if acting is None or not acting.own.as_in_training or self.trouble is not None:
            return ""
        own = acting.sde_noise_lasts <= _LONGEST_SHARED_NOISE if acting.model.use_sde else acting.access == OPAQUE
        return next((name for name, given in self.given.items() if own and given == "current"), "")

    def _feed(self, source: TrainingSource, evaluator: Evaluator) -> None:
        transitions = source.take()
        try:
            self._pass_on(transitions, source, evaluator)
        except ValueError as error:
            self._leave_out(error)

    def _leave_out(self, error: ValueError) -> None:
        """Go on without a batch of steps that holds something unusable, such as a NaN. The next report says so."""
        assert self.env is not None
        assert self.evaluator is not None
        self.evaluator.restart(mid_episode=True)
        self.episodes.begin(self.env, carries_on=False, mid_episode=True)
        self.gap = f"Some steps before timestep {self._timestep} could not be used: {error}."
        for evaluator in filter(None, (self.evaluator, self.episodes.evaluator)):
            evaluator.storage.episodes.endings.note(False, [_LEFT_OUT])
        if _LEFT_OUT not in self.warned:
            self.warned.add(_LEFT_OUT)
            self.warn_once(self.gap)

    def _pass_on(self, transitions: Transitions | None, source: TrainingSource, evaluator: Evaluator) -> None:
        recorded = transitions and self.episodes.follow(transitions)
        second = None if isinstance(self.rollouts, NamedEnv) else self.episodes.evaluator
        if source.misread:
            source.misread = False
            source.acting.distrust()
            for memo in self.memos.values():
                memo.clear()
            for each in filter(None, (evaluator, second)):
                each.forget()
            self.warn_once(_MISREAD)
        elif transitions is not None and recorded is not None:
            for each in filter(None, (evaluator, second)):
                each.update(recorded if each.settings.metric == RETURN else transitions, on_policy=self._actor())
            if second is not None:
                second.storage.window.share_with(evaluator.storage.window)

    def _without_stopping(self, work: Callable[..., None], *arguments: object) -> None:
        if self.trouble is None:
            try:
                work(*arguments)
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.trouble = f"Evaluation stopped at timestep {self._timestep}: {error}."
        self.warn_once(self.trouble)
