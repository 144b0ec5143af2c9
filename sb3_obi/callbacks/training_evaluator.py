"""Follow a model's training, and estimate the targets' values and returns from its steps."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.callbacks.budget import Budget, holds_images
from sb3_obi.callbacks.eval_env import EvalEnv, EvalEnvArguments, NamedEnv, Occasion, Situation
from sb3_obi.callbacks.playing import Outcome
from sb3_obi.callbacks.recent_episodes import RecentEpisodes, undiscounted
from sb3_obi.common import sb3_internals, spaces
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Fit
from sb3_obi.core.metrics import RETURN, REWARD, name_of
from sb3_obi.core.ratio_cache import RatioCache
from sb3_obi.core.settings import LEAST_HISTORY_BYTES, NO_LIMIT
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.base import Policy
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.sb3.acting import ActingPolicy
from sb3_obi.policies.sb3.model import OPAQUE, ModelPolicy, Statistics
from sb3_obi.policies.stand_ins import Optimal
from sb3_obi.reporting.missing_bands import MissingBands
from sb3_obi.sources.live import environments, raw
from sb3_obi.sources.live.known_tables import table_checksum
from sb3_obi.sources.live.monitored import records_what_is_seen
from sb3_obi.sources.live.training import TrainingSource, check_exposes_transitions

_LONGEST_SHARED_NOISE = 64
"""gSDE's noise may last this many steps. If it lasts longer, a rollout holds too few draws to speak for the policy."""
_NETWORK_POLICIES = (ActingPolicy, ModelPolicy, EpsilonGreedy)
"""Only these have their ratios cached. Others are cheap, or may depend on more than their fingerprints show."""
_LEFT_OUT = "Some steps of training could not be used, as for a NaN, and are left out."
_MISREAD = "The model has not acted as its network's outputs say, so the steps so far are left out of the evaluation."


class TrainingEvaluator:
    """Feeds the steps of training to an evaluator for each measure: the value, and the return.

    Once training has begun, it raises no error. An error becomes a warning, and the note of an unbounded estimate.

    :param given: The targets by name, each a policy, "current" or "greedy"
    :param keywords: Those of ``Settings``
    :param with_return: Estimate each target's episode return too
    """

    def __init__(self, given: dict[str, Policy | str], keywords: dict[str, Any], with_return: bool) -> None:
        self.given = given
        self.keywords = keywords
        self.with_return = with_return and self.metric == REWARD
        self.value_is_return = False
        # The value's evaluator comes first. The return's follows, if it is wanted and is not the value itself.
        self.evaluators: list[Evaluator] = []
        # The evaluators' states to go on from, where the env that they came from is no longer at hand.
        self.saved: list[dict[str, Any]] = []
        self.recent = RecentEpisodes()
        self.source: TrainingSource | None = None
        self.env: VecEnv | None = None
        self.eval_env: EvalEnv | None = None
        self.budget = Budget()
        self.task: str | None = None
        # The checksum of the transition table that has described the env throughout the data, if one has.
        self.table: int | None = None
        # Why evaluation has stopped for good, and why some steps since the last report were left out.
        self.trouble: str | None = None
        self.gap: str | None = None
        self.warned: set[str] = set()
        self.missing_bands = MissingBands()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None, "env": None, "saved": self.states()}

    @property
    def metric(self) -> Any:
        """What the value sums, which is the reward by default."""
        return self.keywords.get("metric", REWARD)

    @property
    def stated(self) -> dict[str, bool]:
        """The assumptions that the user has stated."""
        return {name: self.keywords.get(name, False) for name in ("markov", "stationary")}

    def states(self) -> list[dict[str, Any]]:
        """Give each evaluator's state, for saving or for a new model."""
        return self.saved or [evaluator.state() for evaluator in self.evaluators]

    def attach(self, model: BaseAlgorithm, eval_env: EvalEnvArguments) -> bool:
        """Get ready for a model, and say whether the earlier data still count. Bad arguments raise here."""
        check_exposes_transitions(model)
        self.source = None
        env = model.get_env()
        assert env is not None
        opened = self.eval_env if env is self.env else eval_env.opened(env, self.budget)
        judged_in = opened.env if isinstance(opened, NamedEnv) else env
        gamma = getattr(model, "gamma", None) if self.metric == REWARD else 1
        time_limit = environments.time_limit(judged_in) or NO_LIMIT
        keywords = {"gamma": gamma, "time_limit": time_limit, "seed": model.seed} | self.keywords
        task = environments.task_of(env)
        keep = self._data_still_count(env, task, keywords["gamma"])
        states = self.states() if keep else []
        if states and self.evaluators:
            keywords["features"] = self.evaluators[0].settings.features

        statistics: Statistics = None if model.get_vec_normalize_env() else False
        acting = ActingPolicy(model, statistics)
        both = raw.observation_space(env), env.action_space
        conversion.bound("the model", acting, *both)
        own = {"current": acting, "greedy": ModelPolicy(model, True, statistics)}
        policies = {name: own[given] if isinstance(given, str) else given for name, given in self.given.items()}
        keywords = conversion.with_network_features(keywords, acting)
        if states:
            evaluator = Evaluator.from_state(states[0], policies, keywords.get("features"), keywords.get("metric"))
        else:
            evaluator = Evaluator(*both, policies, **keywords)
        if isinstance(opened, NamedEnv):
            opened.check(evaluator.targets)

        self.evaluators = [evaluator]
        self.saved = []
        self.acting = acting
        self.env = env
        self.eval_env = opened
        self.task = task.text
        self.table = self.table if evaluator.n_transitions else table_checksum(env)
        self.trouble = self.trouble if keep else None
        self.caveats = {name_of(metric): environments.reward_caveat(env, metric) for metric in (self.metric, RETURN)}
        self.recent.attach(evaluator.settings, sb3_internals.n_recent_episodes(model), keep)
        self.value_is_return = self.with_return and evaluator.settings.gamma == 1 and records_what_is_seen(judged_in)
        if self.with_return and not self.value_is_return:
            try:
                self._add_return(env, states[1:])
            except ValueError as error:
                self.warn_once(f"The targets' episode returns are not drawn: {error}")
        self.check_table()
        return keep

    def _data_still_count(self, env: VecEnv, task: environments.Task, gamma: float | None) -> bool:
        """Say whether the data so far are from this task. Others would give a narrow interval around a wrong value."""
        if self.evaluators and self.env is not None:
            is_same_task = env is self.env or (task.complete and task.text == self.task)
            if not (is_same_task and gamma == self.evaluators[0].settings.gamma):
                return False
        for state in self.states()[:1]:
            if not all(map(spaces.are_alike, state["spaces"], (raw.observation_space(env), env.action_space))):
                raise ValueError(f"the callback's data are from the spaces {state['spaces']}, not this env's")
        if self.saved and task.text and self.task and task.text != self.task:
            raise ValueError(
                f"the callback's data are from {self.task}, not this env's {task.text}; start a new callback"
            )
        return True

    def _add_return(self, env: VecEnv, states: list[dict[str, Any]]) -> None:
        """Add the return's evaluator, for every target but the optimum.

        :param states: Holds the state to go on from, if there is one
        """
        of_value = self.evaluators[0]
        policies = {name: t.policy for name, t in of_value.targets.items() if not isinstance(t.policy, Optimal)}
        if not policies:
            return
        if states:
            of_return = Evaluator.from_state(states[0], policies, None)
        else:
            history_bytes = of_value.settings.history_bytes
            # Images are shared with the value's evaluator, and so cost nothing more.
            if not holds_images(of_value.observation_space):
                history_bytes = max(history_bytes // 4, LEAST_HISTORY_BYTES)
            settings = undiscounted(of_value.settings, metric=RETURN, history_bytes=history_bytes)
            of_return = Evaluator(of_value.observation_space, of_value.action_space, policies, **vars(settings))
        if records_what_is_seen(env):
            of_return.storage.model = of_value.storage.model
        self.evaluators.append(of_return)

    def check_table(self) -> None:
        """Set ``markov`` and ``stationary`` if the user stated them, or if the env's transition table is unchanged."""
        if self.table is not None and self.env is not None and table_checksum(self.env) != self.table:
            self.table = None
        for evaluator in self.evaluators:
            evaluator.assume(**{name: is_stated or self.table is not None for name, is_stated in self.stated.items()})

    def begin(self, saw_last_step: bool, with_masks: bool) -> None:
        """Start on a ``learn()``.

        :param saw_last_step: The model has taken no step since the last report
        :param with_masks: Training uses the env's action masks
        """
        of_value = self.evaluators[0]
        for name, target in of_value.targets.items():
            if isinstance(self.given[name], str) and isinstance(target.policy, ModelPolicy):
                target.policy.heeds_masks = with_masks
        self._share_ratios()
        self.source = TrainingSource(self.acting, of_value.settings)
        if self.eval_env is not None:
            self.eval_env.begin(self.acting.model)
        carries_on = self.source.undisturbed and saw_last_step and of_value.n_transitions
        for evaluator in self.evaluators:
            if not (carries_on and evaluator.n_transitions):
                evaluator.restart(self.source.resumed)
        if not (carries_on and self.recent.is_following):
            self.recent.restart(self.source.model.get_env(), self.source.resumed)

    def _share_ratios(self) -> None:
        """Give each network one new cache of ratios, which the value and the return both use."""
        caches = {name: RatioCache() for name in self.given}
        for evaluator in self.evaluators:
            for name, target in evaluator.targets.items():
                if target.policy.model is not None and type(target.policy) in _NETWORK_POLICIES:
                    evaluator.targets[name] = replace(target, cache=caches[name])

    def record(self, local_variables: dict[str, Any]) -> None:
        """Record one step of training. It runs at every step, so it makes few calls."""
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
        """Read what needs the present weights, which are about to change."""
        if self.source is not None and self._actor():
            self.updated()
        elif self.source is not None and self.source.unscored and self.trouble is None:
            # This runs every few steps of an off-policy algorithm, so it avoids the cost of a context manager.
            try:
                self.source.score()
            except Exception as error:
                self._give_up(error)

    def finish(self) -> None:
        """End a ``learn()``."""
        if self.source is not None and self.trouble is None:
            with self._giving_up_on_error():
                self.source.finish()
        if self.eval_env is not None:
            self.eval_env.earn(self.acting.model)
        self.source = None
        self.explain(self.missing_bands.finish())

    def updated(self) -> Evaluator:
        """Feed in every step so far, and give the value's evaluator."""
        if not self.evaluators:
            raise ValueError("the callback has no model yet: pass it to model.learn() first")
        source = self.source
        if source is not None and self.trouble is None and (source.recorder.n_held or source.misread):
            with global_generators_kept(), self._giving_up_on_error():
                transitions = source.take()
                try:
                    self._feed(transitions, source)
                except ValueError as error:
                    self._leave_out(error)
        return self.evaluators[0]

    def _feed(self, transitions: Transitions | None, source: TrainingSource) -> None:
        monitored = transitions and self.recent.follow(transitions)
        # An env that the user has named gives every estimate, so the return's evaluator would never be read.
        fed = self.evaluators[:1] if isinstance(self.eval_env, NamedEnv) else self.evaluators
        if source.misread:
            source.misread = False
            self.acting.distrust()
            self._share_ratios()
            for evaluator in fed:
                evaluator.forget()
            self.warn_once(_MISREAD)
        elif transitions is not None and monitored is not None:
            for evaluator in fed:
                evaluator.update(monitored if evaluator.settings.metric == RETURN else transitions, self._actor())
            for of_return in fed[1:]:
                of_return.storage.window.share_with(fed[0].storage.window)

    def _actor(self) -> str:
        """Name the target that took these steps, if they have no probabilities to weight them by.

        Such steps can still evaluate that one target. In any other case the name is empty.
        """
        acting = self.acting
        if not acting.own.as_in_training or self.trouble is not None:
            return ""
        is_own = acting.sde_noise_lasts <= _LONGEST_SHARED_NOISE if acting.model.use_sde else acting.access == OPAQUE
        return next((name for name, given in self.given.items() if is_own and given == "current"), "")

    def _leave_out(self, error: ValueError) -> None:
        """Go on without a batch of steps that holds something unusable, such as a NaN. The next report says so."""
        self.recent.restart(self.acting.model.get_env(), mid_episode=True)
        self.gap = f"Some steps before timestep {self.timestep} could not be used: {error}."
        for evaluator in self.evaluators:
            evaluator.restart(mid_episode=True)
            evaluator.storage.episodes.endings.note(False, [_LEFT_OUT])
        if _LEFT_OUT not in self.warned:
            self.warned.add(_LEFT_OUT)
            self.warn_once(self.gap)

    def estimates(self, evaluator: Evaluator, names: list[str], reporting: bool) -> list[Estimate]:
        """Estimate one measure from the steps of training, for those of these targets that have it.

        :param reporting: Whether this is for a report. Only then may older data be dropped
        """
        names = [name for name in names if name in evaluator.targets]
        if isinstance(self.eval_env, NamedEnv):
            return [self._unbounded(evaluator, name, "It has not played in eval_env.") for name in names]
        try:
            with global_generators_kept():
                found = evaluator.report(names) if reporting else evaluator.estimates(names)
        except Exception as error:
            if len(names) > 1:
                return [self.estimates(evaluator, [name], reporting)[0] for name in names]
            failure = f"No estimate could be made for {names[0]!r} ({type(error).__name__}); see its note."
            self.warn_once(self.trouble or failure)
            return [self._unbounded(evaluator, names[0], self.trouble or f"No estimate could be made: {error}")]
        return [self._qualified(estimate) for estimate in found.values()]

    def recent_estimate(self, name: str) -> Estimate:
        """Estimate the mean of the latest episodes, as they were played."""
        n_transitions = self.updated().n_transitions
        return self._qualified(self.recent.estimate(name, n_transitions))

    def _qualified(self, estimate: Estimate) -> Estimate:
        """Add the timestep and any caveat about the rewards. If steps are missing, take the interval away."""
        if reason := self.trouble or self.gap:
            estimate = estimate.restated(fit=estimate.fit.refusing(reason))
        return replace(estimate.remarking(self.caveats[estimate.metric]), timestep=self.timestep)

    def _unbounded(self, evaluator: Evaluator, name: str, note: str) -> Estimate:
        fit = Fit.unbounded(note, evaluator.targets[name].weights.n_columns, math.nan)
        return replace(
            Estimate.of(fit, name, evaluator.settings, evaluator.n_transitions, None), timestep=self.timestep
        )

    def situation(self, estimates: list[Estimate], occasion: Occasion) -> Situation | None:
        """Gather what decides which targets play, given these estimates. It gives None if none may play."""
        if self.eval_env is None or ((self.trouble or self.gap) and not isinstance(self.eval_env, NamedEnv)):
            return None
        if occasion is not Occasion.REQUEST:
            self.eval_env.earn(self.acting.model)
        return Situation.of(estimates, self.evaluators, occasion, self.timestep, self.recent.longest)

    def with_episodes(self, estimates: list[Estimate], outcome: Outcome) -> list[Estimate]:
        """Replace estimates from training by those from played episodes, and warn of targets that could not play."""
        chosen = list(map(outcome.in_place_of, estimates))
        for name in (each.target for each in chosen if each.target in outcome.errors and not each.bounded):
            self.warn_once(f"No estimate could be made for {name!r}, as it could not play; see its note.")
        return chosen

    @property
    def timestep(self) -> int:
        """The model's present timestep."""
        return int(self.acting.model.num_timesteps)

    def explain(self, missing_bands: list[str]) -> None:
        """Warn of missing bands, unless an earlier warning has already given their cause."""
        for explanation in missing_bands if self.trouble is None and _LEFT_OUT not in self.warned else ():
            self.warn_once(explanation)

    def warn_once(self, message: str) -> None:
        """Give a warning, unless this callback has given it before."""
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.trouble = f"Evaluation stopped at timestep {self.timestep}: {error}."
        self.warn_once(self.trouble)
