"""SB3's EvalCallback, with an interval and a paired choice of checkpoint."""

import os
import shutil
import warnings
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_obi.callbacks.background import Background
from sb3_obi.callbacks.checkpoint import Checkpoint
from sb3_obi.callbacks.evaluation import Candidate, Evaluation, Result, candidate_in
from sb3_obi.callbacks.plain_data import from_plain_data
from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import check_count
from sb3_obi.common.frozen import Frozen
from sb3_obi.core.estimate import Estimate, History
from sb3_obi.core.metrics import RETURN
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.evaluator.saving.archive import replaced_atomically
from sb3_obi.policies.sb3.predicting import as_predicted
from sb3_obi.reporting.sb3_logger import boards_of, pending_held
from sb3_obi.reporting.tensorboard import EVAL, EVAL_TAGS
from sb3_obi.sources.live import environments
from sb3_obi.sources.live.copies import copying, repeats
from sb3_obi.sources.live.copies.copying import EnvMaker
from sb3_obi.sources.live.monitored import is_monitored
from sb3_obi.sources.live.rounds import first_seed
from sb3_obi.sources.live.sb3_episodes import Played

_MOST_COPIES = 10
"""With this many copies the network takes little time beside the envs. More would cost 7 ms each in MuJoCo."""
_NO_MONITOR = "Evaluation environment is not wrapped with a ``Monitor``, so its other wrappers may alter the returns."


class EvalCallback(callbacks.EvalCallback):
    """Evaluates the model as SB3's EvalCallback does, and adds an interval. ``history`` holds each ``Estimate``.

    Every evaluation plays the same seeds, so that checkpoints differ by their skill more than by chance.

    >>> callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=256, verbose=0)
    >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=256).learn(256, callback=callback)
    >>> callback.last_mean_reward in callback.history[-1]
    True

    :param max_eval_episodes: Keep a checkpoint if it beats the best so far on the same seeds. While that is in doubt,
        both play more episodes, up to this many. Those count for nothing else
    :param seed: Seeds the episodes. By default it is the model's
    :param background: Play in a worker process, in a copy of ``eval_env``, while training goes on. Each result is
        logged at the timestep of the weights that played, and those weights are the ones that are kept as the best.
        Child callbacks are called when the result comes, and see the model as it is by then
    """

    def __init__(
        self,
        eval_env: gym.Env[Any, Any] | VecEnv | VectorEnv[Any, Any, Any],
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10000,
        log_path: str | None = None,
        best_model_save_path: str | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        *,
        max_eval_episodes: int | None = None,
        confidence_level: float = 0.95,
        seed: int | None = None,
        background: bool = False,
    ) -> None:
        n_eval_episodes = from_plain_data("n_eval_episodes", n_eval_episodes)
        children, paths = (callback_on_new_best, callback_after_eval), (log_path, best_model_save_path)
        env = environments.vectorized("eval_env", eval_env)
        super().__init__(env, *children, n_eval_episodes, eval_freq, *paths, deterministic, render, verbose, warn)
        check_count("n_eval_episodes", n_eval_episodes, 1)
        self.max_eval_episodes = from_plain_data("max_eval_episodes", max_eval_episodes)
        if max_eval_episodes is not None:
            check_count("max_eval_episodes", self.max_eval_episodes, n_eval_episodes)
        self.target_names = [EVAL]
        self.history = History()
        self._settings = Settings(1, confidence_level=confidence_level, seed=seed, time_limit=NO_LIMIT, metric=RETURN)
        self._first_seed: int | None = None
        self._shares_env = False
        self._best: Candidate | None = None
        self.background = background
        self._worker: Background | None = None
        self._hook_is_replaced = not sb3_internals.is_stock(self._log_success_callback)
        if background and (render or self._hook_is_replaced):
            raise ValueError(
                "background=True plays in another process, which cannot render or call your _log_success_callback"
            )

    def _init_callback(self) -> None:
        super()._init_callback()
        self._shares_env = environments.shares_envs(self.eval_env, self.training_env)
        if self._shares_env and (self.max_eval_episodes is not None or self.background):
            raise ValueError("with max_eval_episodes or background, eval_env must not be the training env")
        if self.background and self.parent is not None:
            raise ValueError(
                "with background=True, pass the callback to learn(); an event callback hides the end from it"
            )
        if not self._shares_env:
            repeats.seed_apart(self.eval_env)
        if self.background:
            copying.check_background_copy(self.eval_env)
        if self._first_seed is None:
            self._first_seed = first_seed(self.model.seed if self._settings.seed is None else self._settings.seed)
        is_resumed = self.model.num_timesteps or sb3_internals.n_updates(self.model)
        if is_resumed and not self.evaluations_timesteps and os.path.exists(path := f"{self.log_path}.npz"):
            self._take_up(Path(path))

    def _take_up(self, path: Path) -> None:
        """Go on from an earlier run's evaluations. A file whose rows cannot all be kept is first copied aside."""
        try:
            with np.load(path) as file:
                earlier = dict(file)
            is_alike = earlier["results"].shape[1:] == (self.n_eval_episodes,)
            kept = is_alike & (earlier["timesteps"] <= self.model.num_timesteps)
            columns = [earlier[name][kept].tolist() for name in ("timesteps", "results", "ep_lengths")]
            successes, is_whole = earlier.get("successes", np.zeros(0))[: kept.sum()].tolist(), kept.all()
        except (OSError, ValueError, LookupError, EOFError, BadZipFile):
            columns, successes, is_whole = [[], [], []], [], False
        if not is_whole:
            names = (path.with_stem(f"{path.stem}_earlier_{number}") for number in count(1))
            shutil.copyfile(path, next(name for name in names if not name.exists()))
        self.evaluations_timesteps, self.evaluations_results, self.evaluations_length = columns
        self.evaluations_successes = successes
        if (
            self.evaluations_timesteps
            and self.best_model_save_path
            and Path(self.best_model_save_path, "best_model.zip").exists()
        ):
            # Otherwise the next checkpoint would replace the earlier run's best, however bad it was.
            self.best_mean_reward = float(earlier["results"].mean(axis=1).max())

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._worker = Background() if self.background else None

    def _on_step(self) -> bool:
        is_due = self.eval_freq > 0 and not self.n_calls % self.eval_freq
        goes_on = self._worker is None or self._worker.deliver(wait=is_due)
        if not (is_due and goes_on):
            return goes_on
        job = self._evaluation()
        if self._worker is None:
            return self._conclude(job, self.num_timesteps, None, job.run())
        snapshot = None if self.best_model_save_path is None else Checkpoint.of(self.model)
        return self._worker.submit(job, partial(self._conclude, job, self.num_timesteps, snapshot))

    def _on_training_end(self) -> None:
        if (worker := self._worker) is not None:
            self._worker = None
            with closing(worker):
                worker.deliver(wait=True)

    def _evaluation(self) -> Evaluation:
        assert self._first_seed is not None
        if self.model.get_vec_normalize_env() is not None:
            self._copy_statistics()
        if self.warn and not is_monitored(self.eval_env):
            warnings.warn(_NO_MONITOR, stacklevel=2)
        if self._shares_env:
            # Training would otherwise meet the same episodes after every evaluation.
            self._first_seed += self.n_eval_episodes
        policy = as_predicted(self.model, self.deterministic, sb3_internals.trains_with_masks(self.locals))
        present = candidate_in(self.eval_env, policy)
        if self.max_eval_episodes is not None:
            # It may have to play again, after the model has moved on.
            present = Frozen(present, sb3_internals.reduced_model).thawed()
        self._is_success_buffer = []
        return Evaluation(
            [present] if self._best is None else [present, self._best],
            self._env_to_play_in(),
            self._first_seed,
            self.n_eval_episodes,
            self.max_eval_episodes or self.n_eval_episodes,
            self.deterministic,
            self._log_success_callback if self._hook_is_replaced else None,
            self.render,
        )

    def _env_to_play_in(self) -> VecEnv | EnvMaker:
        env, n_copies = self.eval_env, min(self.n_eval_episodes, _MOST_COPIES)
        is_watched = self.render or self._hook_is_replaced or self._shares_env
        if n_copies >= 2 * env.num_envs and not is_watched and copying.gains_by_copies(env):
            with suppress(ValueError):
                return copying.widened_copy(env, n_copies)
        return env if self._worker is None else copying.whole_copy(env)

    def _copy_statistics(self) -> None:
        try:
            sync_envs_normalization(self.training_env, self.eval_env)
        except AttributeError as error:
            raise AssertionError("eval_env must have the training env's wrappers, VecNormalize included") from error

    def _conclude(self, job: Evaluation, timestep: int, snapshot: Checkpoint | None, result: Result) -> bool:
        """Log a result, keep the model if it is the best, and say whether training should go on."""
        self._report(result.first, job.first_seed, timestep)
        improved = self.last_mean_reward > self.best_mean_reward if result.is_better is None else result.is_better
        if self.max_eval_episodes is not None and (improved or self._best is not None):
            winner = 0 if improved else 1
            self._best = replace(job.candidates[winner], returns=result.returns[winner])
        if improved:
            self.best_mean_reward = float(result.returns[0].mean())
        if improved and self.verbose:
            print("New best mean reward!")
        if improved and self.best_model_save_path is not None:
            (snapshot or Checkpoint.of(self.model)).save_as_best(self.best_model_save_path)
        on_new_best = self.callback_on_new_best if improved else None
        return (on_new_best is None or on_new_best.on_step()) and self._on_event()

    def _report(self, played: Played, seed: int, timestep: int) -> None:
        returns, lengths = played.returns, played.lengths.astype(np.int64)
        if not self._hook_is_replaced:
            self._is_success_buffer = played.successes
        successes = self._is_success_buffer
        estimate = Estimate.of_returns(Returns(returns, seed), EVAL, self._settings, int(lengths.sum()))
        self.history.append(estimate := replace(estimate, timestep=timestep))
        self.last_mean_reward = estimate.value
        if self.log_path is not None:
            self.evaluations_timesteps.append(timestep)
            self.evaluations_results.append(returns.tolist())
            self.evaluations_length.append(lengths.tolist())
            self.evaluations_successes += [successes] if successes else []
            arrays: dict[str, Any] = {"successes": self.evaluations_successes} if successes else {}
            arrays |= {"results": self.evaluations_results, "ep_lengths": self.evaluations_length}
            with replaced_atomically(Path(f"{self.log_path}.npz")) as file:
                np.savez(file, timesteps=self.evaluations_timesteps, **arrays)
        if self.verbose:
            print(f"Eval num_timesteps={timestep}, episode_reward={returns.mean():.2f} +/- {returns.std():.2f}")
            print(f"Episode length: {lengths.mean():.2f} +/- {lengths.std():.2f}")
            print(*([f"Success rate: {np.mean(successes):.2%}"] if successes else []), estimate, sep="\n")

        for board in boards_of(self.logger):
            board.add_chart(EVAL, estimate, EVAL_TAGS)
        mean, *ends = EVAL_TAGS
        scalars = {mean: estimate.value, "eval/mean_ep_length": lengths.mean()}
        scalars |= {"eval/success_rate": np.mean(successes)} if successes else {}
        # A result that comes late must not take SB3's newer numbers back to its own timestep.
        with pending_held(self.logger) if timestep != self.num_timesteps else nullcontext():
            for tag, number in scalars.items():
                self.logger.record(tag, number, exclude=None if np.isfinite(number) else "json")
            for tag, end in zip(ends, (estimate.lower, estimate.upper), strict=True):
                # Without an interval, only TensorBoard gets anything: a NaN, which leaves a gap in the band.
                hidden = None if estimate.bounded else ("stdout", "log", "csv", "json")
                self.logger.record(tag, end if estimate.bounded else np.nan, exclude=hidden)
            self.logger.record("time/total_timesteps", timestep, exclude="tensorboard")
            self.logger.dump(timestep)
