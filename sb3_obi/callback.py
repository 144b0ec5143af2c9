"""Evaluate policies on the steps that training takes anyway."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi import targets
from sb3_obi.arrays import check_count
from sb3_obi.core.comparison import compare
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.guards import Fit
from sb3_obi.core.settings import Settings
from sb3_obi.decisions import Decisions, over_all_looks
from sb3_obi.eval_env import EvalEnv
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.evaluator.saving import files
from sb3_obi.evaluator.snapshot import NEEDS_FIXED_TARGET
from sb3_obi.lsa.weights import SEGMENTS
from sb3_obi.plain_data import from_plain_data
from sb3_obi.policies.acting import ActingPolicy
from sb3_obi.policies.loading import AnyPath
from sb3_obi.policies.model import ModelPolicy, Statistics
from sb3_obi.policies.stand_ins import Optimal
from sb3_obi.reporting.sb3_logger import LoggerReport
from sb3_obi.schedule import Schedule
from sb3_obi.sources import environments
from sb3_obi.sources.environments import AnyEnv
from sb3_obi.sources.training import TrainingSource, check_exposes_transitions
from sb3_obi.targets import OWN_POLICIES, PolicyLike

_LONGEST_SHARED_NOISE = 64
_NO_RATIOS = (
    "This model's actions have no usable probabilities (no noise, noise with memory, or gSDE), so only steps "
    "taken by a target itself can be used for it. Pass eval_env='auto' to roll the targets out."
)
_MISSED_STEPS = (
    "PolicyEvaluationCallback must see every step exactly once: pass it to learn(), alone or in a list, "
    "not to an event callback such as EveryNTimesteps, and not twice"
)


class PolicyEvaluationCallback(BaseCallback):
    """Logs the value of a policy, with a confidence interval, as the model trains.

    :param target: "current" for the acting policy, exploration included; "greedy" for its deterministic
        form; another policy, SB3 model, saved model or Q-table; or a dict of these by name. With "optimal" among
        them, on finite spaces, each other's distance from it is reported too
    :param log_freq: Timesteps between reports, over all envs. By default a report comes at the end of a rollout, for
        the policy that acted, once 2,048 have passed. Every ``learn()`` also ends with one
    :param eval_env: Where to roll out a target that the training data cannot speak for: an id, Env, VecEnv,
        or "auto" for a copy of the training env. Without it the callback takes no steps of its own
    :param eval_steps: The steps that each such rollout takes
    :param best_model_save_path: A folder for the model, and its VecNormalize, whenever the first target's lower
        bound is the highest so far
    :param callback_on_new_best: Called then. Training stops if it returns False
    :param callback_after_eval: Called after each report, likewise; see ``StopTrainingOnLowerBound``
    :param verbose: 1 prints each estimate
    :param settings: The keywords of ``Settings``. ``gamma`` defaults to the model's
    """

    def __init__(
        self,
        target: PolicyLike | Mapping[str, PolicyLike] = "current",
        log_freq: int | None = None,
        *,
        eval_env: AnyEnv | None = None,
        eval_steps: int = 4096,
        best_model_save_path: AnyPath | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        verbose: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__(verbose)
        self.log_freq: int | None = from_plain_data("log_freq", log_freq)
        self.eval_steps: int = from_plain_data("eval_steps", eval_steps)
        if self.log_freq is not None:
            check_count("log_freq", self.log_freq, 1)
        check_count("eval_steps", self.eval_steps, 1)
        self._keywords = {name: from_plain_data(name, value) for name, value in settings.items() if value is not None}
        # Check now all that does not depend on the model.
        checked = Settings.of({k: v for k, v in self._keywords.items() if (k, v) != ("features", "network")}, horizon=1)
        self._targets = {
            name: given if isinstance(given, str) and given in OWN_POLICIES else targets.as_policy("target", given)
            for name, given in targets.named(target).items()
        }
        optimal = [name for name, given in self._targets.items() if isinstance(given, Optimal)]
        self._gaps = [(best, other) for best in optimal for other in self._targets if other not in optimal]
        if checked.scheme == SEGMENTS and any(isinstance(given, str) for given in self._targets.values()):
            raise ValueError(NEEDS_FIXED_TARGET)
        self.eval_env = eval_env
        self._decisions = Decisions(self, best_model_save_path, callback_on_new_best, callback_after_eval)
        self.history: list[Estimate] = []
        self.evaluator: Evaluator | None = None
        self._saved: dict[str, Any] | None = None
        self._data_env: VecEnv | None = None
        self._rollouts: EvalEnv | None = None
        self._source: TrainingSource | None = None
        self._task: str | None = None
        self._trouble: str | None = None
        self._warned: set[str] = set()
        self._token, self._expected_timestep = object(), -1

    @property
    def best(self) -> Estimate | None:
        """The first target's report with the highest lower bound. Being the highest, it is somewhat lucky."""
        return self._decisions.best

    def estimate(self, name: str | None = None) -> Estimate:
        """A target's value for the weights as they are now; the first target's, given no name."""
        if name is not None and name not in self._targets:
            raise ValueError(f"name must be one of the targets, {list(self._targets)}, got {name!r}")
        return self._estimates([name or next(iter(self._targets))])[0]

    def ensemble(self, name: str | None = None) -> torch.Tensor:
        """The bootstrap replicates of θ, (n_bootstrap, d)."""
        return self._updated().ensemble(name)

    def save(self, path: AnyPath) -> None:
        """Write the data and history to one file, atomically. It holds no models, envs or functions."""
        state = {
            "evaluator": self._saved or self._updated().state(),
            "targets": self._targets,
            "arguments": {
                **{name: getattr(self, name) for name in ("log_freq", "eval_steps", "verbose")},
                "eval_env": self.eval_env if isinstance(self.eval_env, str) else None,
                "best_model_save_path": self._decisions.folder,
            },
            "history": self.history,
            "best": self.best,
            "task": self._task,
            "trouble": self._trouble,
        }
        files.write(path, "PolicyEvaluationCallback", state)

    @classmethod
    def load(
        cls, path: AnyPath, target: PolicyLike = None, features: Any = None, **arguments: Any
    ) -> "PolicyEvaluationCallback":
        """Continue from a saved callback, on the same task. No code from the file is run.

        Pass again what the file cannot hold: targets that are models, features, an ``eval_env`` and child callbacks.
        """
        state = files.read(path, "PolicyEvaluationCallback")
        settings = files.settings_again(state["evaluator"]["settings"], features)
        callback = cls(files.targets_again(state["targets"], target), **state["arguments"] | arguments, **settings)
        callback._decisions.best = state["best"]
        callback.history, callback._saved = state["history"], state["evaluator"]
        callback._task, callback._trouble = state["task"], state["trouble"]
        return callback

    def _init_callback(self) -> None:
        check_exposes_transitions(self.model)
        env, self._source = self.training_env, None
        statistics: Statistics = None if self.model.get_vec_normalize_env() else False
        self._acting = ActingPolicy(self.model, vec_normalize=statistics)
        targets.bound("the model", self._acting, env.observation_space, env.action_space)
        own = {"current": self._acting, "greedy": ModelPolicy(self.model, True, statistics)}
        policies = {name: own[t] if isinstance(t, str) else t for name, t in self._targets.items()}
        defaults = {"gamma": getattr(self.model, "gamma", None), "horizon": environments.time_limit(env)}
        keywords, state, task = defaults | self._keywords, self._saved, environments.task_description(env)
        if self.evaluator is not None and self._data_env is not None:
            # Data from another task would give a narrow interval around the wrong value.
            same_task = env is self._data_env or (task is not None and task == self._task)
            if same_task and keywords["gamma"] == self.evaluator.settings.gamma:
                keywords["features"], state = self.evaluator.settings.features, self.evaluator.state()
            else:
                self._trouble = self._decisions.best = None
        keywords = targets.with_network_features(keywords, self._acting)
        if state is None:
            self.evaluator = Evaluator(env.observation_space, env.action_space, policies, **keywords)
        elif state["spaces"] != [env.observation_space, env.action_space]:
            raise ValueError(f"the callback's data are from the spaces {state['spaces']}, not this env's")
        elif self._saved and task and self._task and task != self._task and "0x" not in task:
            raise ValueError(f"the callback's data are from {self._task}, not this env's {task}; start a new callback")
        else:
            self.evaluator = Evaluator.from_state(state, policies, keywords.get("features"))
        if self.eval_env is not None and not (self._rollouts and env is self._data_env):
            self._rollouts = EvalEnv(self.eval_env, env, self.eval_steps, list(self.evaluator.targets.values()))
        self._saved, self._data_env, self._task, self._caveat = None, env, task, environments.reward_caveat(env)

    def _on_training_start(self) -> None:
        assert self.evaluator is not None
        self._source = TrainingSource(self._acting, self.evaluator.settings.return_horizon)
        saw_last_step = (
            self.evaluator.n_transitions and self.history and self.history[-1].timestep == self.num_timesteps
        )
        if not (self._source.undisturbed and saw_last_step):
            self.evaluator.restart(mid_episode=self._source.resumed)
        self._decisions.begin()
        self._report = LoggerReport(self.logger, [*self._targets, *map(" - ".join, self._gaps)], self._token)
        self._schedule = Schedule(self.model, self.log_freq)
        self._expected_timestep = -1
        # gSDE gives no ratios, but an on-policy rollout is the acting policy's own, if its noise is redrawn often.
        own_data = (
            self._source.on_policy and self.model.use_sde and self._acting.sde_noise_lasts <= _LONGEST_SHARED_NOISE
        )
        acting = [name for name, target in self._targets.items() if isinstance(target, str) and target == "current"]
        self._actor = acting[0] if own_data and acting else ""

    def _on_rollout_start(self) -> None:
        self._expected_timestep = self.model.num_timesteps + self.model.n_envs
        if self._source is not None:
            self._schedule.begin_rollout()

    def _on_step(self) -> bool:
        source = self._source
        if source is None or self.num_timesteps != self._expected_timestep:
            raise ValueError(_MISSED_STEPS)
        self._expected_timestep += self.model.n_envs
        if self._trouble is None:
            self._without_stopping(source.record, self.locals)
        if source.recorder.full:
            self._updated()
        return self._write_report() if self._schedule.is_due(self.locals) else True

    def _on_rollout_end(self) -> None:
        if self._actor:
            self._updated()
        elif self._source is not None and self._source.unscored and self._trouble is None:
            self._without_stopping(self._source.score)

    def _on_training_end(self) -> None:
        if self._source is not None:
            if self._schedule.reported_at != self.model.num_timesteps:
                self._write_report()
            self._without_losing(self._report.finish)
            self._warn_if_nothing_kept()
            self._source.finish()
            self._source = None

    def _updated(self) -> Evaluator:
        """The evaluator, with every step so far."""
        if self.evaluator is None:
            raise ValueError("the callback has no model yet: pass it to model.learn() first")
        if self._source is not None and self._trouble is None:
            self._without_stopping(self._feed, self._source, self.evaluator)
        return self.evaluator

    def _feed(self, source: TrainingSource, evaluator: Evaluator) -> None:
        transitions = source.take()
        if transitions is not None:
            evaluator.update(transitions, on_policy=self._actor)
            if self.eval_env is None and np.ma.is_masked(transitions.behavior_log_probs):
                self._warn_once(_NO_RATIOS)

    def _without_stopping(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._trouble = f"Evaluation stopped at timestep {self.model.num_timesteps}: {error}."
            self._warn_once(self._trouble)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _estimates(self, names: list[str], reporting: bool = False) -> list[Estimate]:
        evaluator = self._updated()
        try:
            found = evaluator.estimates_since_change(names) if reporting else evaluator.estimates(names)
            estimates = [estimate.remarking(self._caveat) for estimate in found.values()]
            if self._trouble is not None:
                estimates = [e.restated(fit=e.fit.refusing(self._trouble)) for e in estimates]
            elif self._rollouts is not None:
                estimates = [self._rollouts.improve(evaluator.targets[e.target], e) for e in estimates]
        except Exception as error:
            if len(names) > 1:
                return [self._estimates([name], reporting)[0] for name in names]
            self._warn_once(
                self._trouble or f"No estimate could be made for {names[0]!r} ({type(error).__name__}); see its note."
            )
            note = self._trouble or f"No estimate could be made: {error}"
            fit = Fit.unbounded(note, evaluator.targets[names[0]].weights.n_columns, math.nan)
            estimates = [evaluator.describe(names[0], fit)]
        # The usual anytime interval is for one policy; these reports may each be of another.
        look = 1 + sum(estimate.target == names[0] for estimate in self.history)
        estimates = [over_all_looks(e, look) if e.interval == "anytime" else e for e in estimates]
        return [replace(estimate, timestep=self.model.num_timesteps) for estimate in estimates]

    def _write_report(self) -> bool:
        """Returns whether training should go on."""
        self._schedule.reported_at = self.model.num_timesteps
        estimates = self._estimates(list(self._targets), reporting=True)
        by_name = {estimate.target: estimate for estimate in estimates}
        estimates += [compare(by_name[best], by_name[other]) for best, other in self._gaps]
        self.history += estimates
        if self.verbose:
            print(*estimates, sep="\n")
        self._without_losing(self._report.write, estimates)
        self._without_losing(self._decisions.keep_if_best, estimates[0])
        if len(self.history) > 2 * len(estimates):
            self._warn_if_nothing_kept()
        return self._decisions.notify()

    def _without_losing(self, write: Callable[..., None], *arguments: Any) -> None:
        try:
            write(*arguments)
        except OSError as error:
            self._warn_once(f"A log or checkpoint could not be written ({error}); callback.history is whole.")

    def _warn_if_nothing_kept(self) -> None:
        if self._decisions.folder is not None and self.best is None:
            self._warn_once("No checkpoint has been kept, as no report has had a lower bound yet; see eval_env=.")
