"""Evaluate policies on the steps that training takes anyway."""

import math
import pickle
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, chain, repeat
from typing import Any, Literal, Unpack

import cloudpickle
import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback

from sb3_obi.callbacks.background import Background
from sb3_obi.callbacks.budget import Budget, Lengths
from sb3_obi.callbacks.checkpoint import Checkpoint
from sb3_obi.callbacks.decisions import Decisions, over_all_looks
from sb3_obi.callbacks.eval_env import EvalEnvArguments, Occasion
from sb3_obi.callbacks.plain_data import from_plain_data
from sb3_obi.callbacks.playing import Outcome
from sb3_obi.callbacks.schedule import Schedule
from sb3_obi.callbacks.training_evaluator import TrainingEvaluator
from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import check_count
from sb3_obi.common.frozen import Frozen
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.core.comparison import compare
from sb3_obi.core.estimate import Estimate, History
from sb3_obi.core.metrics import RETURN, REWARD, name_of
from sb3_obi.core.settings import Features, Keywords, Settings
from sb3_obi.evaluator.choice import NEEDS_FIXED_TARGET
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.evaluator.saving import files
from sb3_obi.policies import conversion
from sb3_obi.policies.conversion import OWN_POLICIES, Targets
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.stand_ins import Optimal
from sb3_obi.reporting.sb3_logger import LoggerReport
from sb3_obi.sources.live.copies import freezing
from sb3_obi.sources.live.environments import AnyEnv

_MISSED_STEPS = (
    "PolicyEvaluationCallback must see every step exactly once: pass it to learn(), alone or in a list, "
    "not to an event callback such as EveryNTimesteps, and not twice"
)


class PolicyEvaluationCallback(BaseCallback):
    """Logs the value and the episode return of a policy, with confidence intervals, as the model trains.

    ``history`` holds each report's values. ``return_history`` holds its returns, and last that of the recent episodes.

    >>> callback = PolicyEvaluationCallback()
    >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=256).learn(256, callback=callback)
    >>> callback.history[-1].bounded
    True

    :param target: "current" for the acting policy, exploration included; "greedy" for its deterministic
        form; another policy, SB3 model, saved model or Q-table; or a dict of these by name. With "optimal" among
        them, on finite spaces, each other's distance from it is reported too
    :param log_freq: Timesteps between reports, over all envs. By default a report comes at the end of a rollout, for
        the policy that acted, once 2,048 have passed for each three targets; with images, eight times as many.
        Every ``learn()`` also ends with one
    :param eval_env: Where a target plays episodes, if the steps of training cannot show how good it is. By default it
        plays in copies of the training env, but only if that env is one of the libraries' own simulators, and for at
        most about a tenth of training's time. "auto" allows a copy of any env, at every report. False forbids playing.
        Given an id, Env or VecEnv, every target plays there at every report
    :param eval_steps: About how many steps a target plays each time, if ``eval_env`` is "auto" or an env
    :param background: Play in a worker process while training goes on. The results are the same, but come later
    :param episode_return: False leaves out each target's return
    :param best_model_save_path: A folder for the model, and its VecNormalize, whenever the first target's lower
        bound is the highest so far
    :param callback_on_new_best: Called whenever that lower bound is a new best. Training stops if it returns False
    :param callback_after_eval: Called after each report, and can stop training too; see ``StopTrainingOnLowerBound``
    :param verbose: 1 prints each estimate, and logs its diagnostics too
    :param seed: Seeds the bootstrap and the episodes. By default it is the model's
    :param settings: The keywords of ``Settings``. ``gamma`` defaults to the model's
    """

    def __init__(
        self,
        target: Targets = "current",
        log_freq: int | None = None,
        *,
        eval_env: AnyEnv | Literal[False] | None = None,
        eval_steps: int = 4096,
        background: bool = False,
        episode_return: bool = True,
        best_model_save_path: AnyPath | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        verbose: int = 0,
        seed: int | None = None,
        **settings: Unpack[Keywords],
    ) -> None:
        super().__init__(verbose)
        self.log_freq: int | None = from_plain_data("log_freq", log_freq)
        self.eval_steps: int = from_plain_data("eval_steps", eval_steps)
        if self.log_freq is not None:
            check_count("log_freq", self.log_freq, 1)
        check_count("eval_steps", self.eval_steps, 1)
        given = {**settings, "seed": seed}
        keywords = {name: from_plain_data(name, value) for name, value in given.items() if value is not None}
        # Check now all that does not depend on the model.
        checked = Settings.of({k: v for k, v in keywords.items() if (k, v) != ("features", "network")}, horizon=1)
        self._targets = {
            name: given if isinstance(given, str) and given in OWN_POLICIES else conversion.as_policy("target", given)
            for name, given in conversion.named(target).items()
        }
        optimal = [name for name, given in self._targets.items() if isinstance(given, Optimal)]
        self._gaps = [(best, other) for best in optimal for other in self._targets if other not in optimal]
        if checked.scheme.is_path and any(isinstance(given, str) for given in self._targets.values()):
            raise ValueError(NEEDS_FIXED_TARGET)
        self.eval_env, self.background = eval_env, background
        self._worker: Background | None = None
        self._decisions = Decisions(self, best_model_save_path, callback_on_new_best, callback_after_eval)
        self.episode_return = episode_return
        self.history = History()
        self.return_history = History()
        self.best_mean_reward = self.last_mean_reward = -math.inf
        self._training = TrainingEvaluator(self._targets, keywords, episode_return)
        self._recent = next(name for name in accumulate(repeat("_"), initial="recent") if name not in self._targets)
        self._report: LoggerReport | None = None
        self._schedule: Schedule | None = None
        self._token, self._expected_timestep = object(), -1

    @property
    def evaluator(self) -> Evaluator | None:
        """The evaluator of the targets' values, once the callback has a model."""
        return next(iter(self._training.evaluators), None)

    @property
    def target_names(self) -> list[str]:
        return list(self._targets)

    @property
    def best(self) -> Estimate | None:
        """The first target's report with the highest lower bound. As the highest of many, it is biased upwards."""
        return self._decisions.best

    def estimate(self, name: str | None = None, *, gamma: float | None = None) -> Estimate:
        """Estimate a target's value for the weights as they are now.

        :param name: The target's name, by default the first's. "recent" gives the mean of the latest episodes
        :param gamma: Pass 1 for the episode return, in the units of ``ep_rew_mean``
        """
        if name == self._recent:
            return self._training.recent_estimate(name)
        if name is not None and name not in self._targets:
            raise ValueError(f"name must be one of the targets, {list(self._targets)}, got {name!r}")
        training = self._training
        name = name or self.target_names[0]
        training.updated()
        fitting = [
            each for each in training.evaluators if name in each.targets and gamma in (None, each.settings.gamma)
        ]
        if not fitting:
            raise ValueError(
                f"this callback has no estimate at gamma={gamma!r}; give that gamma to the callback itself"
            )
        estimates = training.estimates(fitting[0 if gamma is None else -1], [name], reporting=False)
        situation = training.situation(estimates, Occasion.REQUEST)
        if situation and training.eval_env and (job := training.eval_env.job(situation)):
            estimates = training.with_episodes(estimates, job.run())
        return self._over_all_looks(estimates)[0]

    def ensemble(self, name: str | None = None) -> torch.Tensor:
        """Give the bootstrap replicates of θ, (n_bootstrap, d)."""
        with global_generators_kept():
            return self._training.updated().ensemble(name)

    def save(self, path: AnyPath) -> None:
        """Write the data and history to one file, atomically. It holds no models, envs or functions."""
        if not self._training.saved:
            self._training.updated()
        of_value, *of_return = self._training.states()
        budget = self._training.budget
        state = {
            "evaluator": of_value,
            "returns": of_return[0] if of_return else None,
            "recent": list(self._training.recent.returns),
            "targets": self._targets,
            "arguments": {
                **{name: getattr(self, name) for name in ("log_freq", "eval_steps", "episode_return", "verbose")},
                "background": self.background,
                "eval_env": self.eval_env if isinstance(self.eval_env, str) else None,
                "best_model_save_path": self._decisions.folder,
            },
            "history": self.history,
            "return_history": self.return_history,
            "best_mean_reward": self.best_mean_reward,
            "best": self.best,
            "may_play": self.eval_env is not False,
            "budget": {"credit": budget.credit, "lengths": {k: v._asdict() for k, v in budget.lengths.items()}},
            "task": self._training.task,
            "stated": self._training.stated,
            "table": self._training.table,
            "trouble": self._training.trouble,
        }
        files.write(path, "PolicyEvaluationCallback", state)

    @classmethod
    def load(
        cls, path: AnyPath, target: Targets | None = None, features: Features | None = None, **arguments: Any
    ) -> "PolicyEvaluationCallback":
        """Continue from a saved callback, on the same task. No code from the file is run.

        Pass again what the file cannot hold: targets that are models, a function for features or the metric,
        an ``eval_env`` and child callbacks.
        """
        state = files.read(path, "PolicyEvaluationCallback")
        settings = files.settings_again(state["evaluator"]["settings"], features, arguments.pop("metric", None))
        settings |= {name: arguments.pop(name, is_stated) for name, is_stated in state["stated"].items()}
        state["arguments"] |= {} if state["may_play"] else {"eval_env": False}
        callback = cls(files.targets_again(state["targets"], target), **state["arguments"] | arguments, **settings)
        callback._decisions.best = state["best"]
        callback.history, callback.return_history = History(state["history"]), History(state["return_history"])
        callback.best_mean_reward = state["best_mean_reward"]
        callback._training.saved = [each for each in (state["evaluator"], state["returns"]) if each]
        callback._training.recent.returns.extend(state["recent"])
        for name in ("task", "trouble", "table"):
            setattr(callback._training, name, state[name])
        budget = state["budget"]
        callback._training.budget = Budget(budget["credit"], {k: Lengths(**v) for k, v in budget["lengths"].items()})
        return callback

    def __deepcopy__(self, memo: object) -> Any:
        return Frozen(self, _apart_from_training).thawed()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps(Frozen(self, _apart_from_training)),)

    def _init_callback(self) -> None:
        with global_generators_kept():
            if not self._training.attach(self.model, EvalEnvArguments(self.eval_env, self.eval_steps, self.background)):
                self._decisions.best, self.best_mean_reward = None, -math.inf

    def _on_training_start(self) -> None:
        saw_last_step = bool(self.history) and self.history[-1].timestep == self.num_timesteps
        self._training.begin(saw_last_step, sb3_internals.trains_with_masks(self.locals))
        self._decisions.begin()
        metric = name_of(self._training.metric)
        series = [(metric, name) for name in (*self._targets, *map(" - ".join, self._gaps))]
        series += [(RETURN if metric == REWARD else metric, name) for name in (*self._targets, self._recent)]
        self._report = LoggerReport(self.logger, series, self._token, bool(self.verbose))
        self._schedule = Schedule(self.model, self.log_freq, len(self._targets))
        self._expected_timestep = -1
        self._worker = Background() if self.background and self._training.eval_env else None

    def _on_rollout_start(self) -> None:
        self._expected_timestep = self.model.num_timesteps + self.model.n_envs
        if self._schedule is not None:
            self._schedule.begin_rollout()

    def _on_step(self) -> bool:
        if self._schedule is None or self.num_timesteps != self._expected_timestep:
            raise ValueError(_MISSED_STEPS)
        self._expected_timestep += self.model.n_envs
        self._training.record(self.locals)
        is_due = self._schedule.is_due(self.locals)
        goes_on = self._worker is None or self._worker.deliver(wait=is_due)
        return self._write_report() if is_due and goes_on else goes_on

    def _on_rollout_end(self) -> None:
        self._training.end_rollout()

    def _on_training_end(self) -> None:
        if self._schedule is not None and self._report is not None:
            self._schedule.is_last = True
            self._collect()
            if self._schedule.reported_at != self.model.num_timesteps:
                self._write_report()
            self._collect()
            if self._worker is not None:
                self._worker.close()
            self._without_stopping(self._report.finish)
            self._warn_if_nothing_kept()
            self._training.finish()
            self._schedule = self._report = self._worker = None

    def _collect(self) -> None:
        if self._worker is not None:
            self._worker.deliver(wait=True)

    def _over_all_looks(self, estimates: list[Estimate]) -> list[Estimate]:
        """Widen anytime intervals to hold over all reports. The usual one is for a policy that never changes."""
        if not any(estimate.interval == "anytime" for estimate in estimates):
            return estimates
        look = 1 + sum(estimate.target == self.history[0].target for estimate in self.history)
        return [over_all_looks(estimate, look) for estimate in estimates]

    def _write_report(self) -> bool:
        """Make a report, and say whether training should go on. With a worker, the report is finished later."""
        training, schedule, eval_env = self._training, self._schedule, self._training.eval_env
        assert schedule is not None
        schedule.due_at = self.model.num_timesteps
        try:
            training.check_table()
            recent = training.recent_estimate(self._recent)
        except Exception as error:
            training.warn_once(f"A report could not be made ({error}).")
            return True
        by_measure = (training.estimates(each, self.target_names, reporting=True) for each in training.evaluators)
        estimates = list(chain.from_iterable(by_measure))
        situation = training.situation(estimates, Occasion.LAST_REPORT if schedule.is_last else Occasion.REPORT)
        training.gap = None
        try:
            job = situation and eval_env and eval_env.job(situation)
        except ValueError as error:
            training.warn_once(f"No episodes could be played for a report: {error}.")
            job = situation = None
        if not job and situation and eval_env and self.log_freq is None and eval_env.is_saving_up(situation):
            return True
        schedule.reported_at = schedule.due_at
        if not job:
            return self._finish_report(estimates, recent, None)
        is_late = self._worker is not None and self._decisions.folder is not None
        snapshot = Checkpoint.of(self.model) if is_late else None

        def finish(outcome: Outcome) -> bool:
            assert eval_env is not None
            assert situation is not None
            eval_env.charge(job, outcome, situation)
            return self._finish_report(training.with_episodes(estimates, outcome), recent, snapshot)

        if self._worker is None:
            return finish(job.run())
        return self._worker.submit(job, finish)

    def _finish_report(self, found: list[Estimate], recent: Estimate, snapshot: Checkpoint | None) -> bool:
        """Log a report and act on it, and say whether training should go on.

        :param found: Each target's value, and then their returns
        """
        assert self._report is not None
        n_values, n_returns = len(self.history), len(self.return_history)
        self._without_stopping(self._extend_history, found[: len(self._targets)], found[len(self._targets) :], recent)
        estimates, returns = self.history[n_values:], self.return_history[n_returns:]
        if not estimates:
            return True
        if self.verbose:
            self._without_stopping(print, "\n".join(map(str, estimates + returns)))
        self._without_stopping(self._report.write, estimates + returns)
        self._without_stopping(self._decisions.keep_if_best, estimates[0], snapshot)
        self._training.explain(self._training.missing_bands.follow(estimates + returns))
        if len(self.history) > 2 * len(estimates):
            self._warn_if_nothing_kept()
        return self._decisions.notify()

    def _extend_history(self, values: list[Estimate], returns: list[Estimate], recent: Estimate) -> None:
        training = self._training
        returns = [replace(e, metric=RETURN) for e in values] if training.value_is_return else returns
        returns = self._over_all_looks([*returns, recent])
        by_name = dict(zip(self._targets, self._over_all_looks(values), strict=True))
        self.history += by_name.values()
        self.history += [compare(by_name[best], by_name[other]) for best, other in self._gaps]
        self.return_history += returns
        # What SB3's stopping callbacks read: the first target's return, or failing that the recent episodes'.
        own = by_name[self.target_names[0]] if returns[-1].metric == values[0].metric else returns[0]
        if own.target == self.target_names[0] and own.bounded:
            self.last_mean_reward = own.value
        elif returns[-1].bounded and not len(training.recent.outlasting()):
            self.last_mean_reward = returns[-1].value
        self.best_mean_reward = max(self.best_mean_reward, self.last_mean_reward)

    def _without_stopping(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._training.warn_once(f"A log or checkpoint could not be written ({error}); callback.history is whole.")

    def _warn_if_nothing_kept(self) -> None:
        if self._decisions.folder is not None and self.best is None:
            self._training.warn_once(
                "No checkpoint has been kept, as no report has had a lower bound yet; see eval_env=."
            )


def _apart_from_training(item: Any) -> Any:
    """Say how to copy a part of a callback. Models keep their weights, and nothing keeps the run's env or logger."""
    if isinstance(item, BaseCallback):
        ours = {"_report": None, "_schedule": None} if isinstance(item, PolicyEvaluationCallback) else {}
        return object.__new__, (type(item),), vars(item) | {"locals": {}, "globals": {}} | ours
    return (Frozen.thawed, (freezing.frozen(item),)) if isinstance(item, gym.Env) else sb3_internals.reduced_model(item)


def _unpickled(data: bytes) -> Any:
    return pickle.loads(data).thawed()
