"""SB3's EvalCallback, with an interval and a paired choice of checkpoint."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

from sb3_obi.callbacks.decisions import save_checkpoint
from sb3_obi.callbacks.plain_data import from_plain_data
from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array, check_count
from sb3_obi.common.frozen import Frozen
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.core.estimate import Estimate, History
from sb3_obi.core.metrics import RETURN
from sb3_obi.core.settings import NO_LIMIT, Settings
from sb3_obi.policies.base import Policy
from sb3_obi.policies.sb3.predicting import as_predicted
from sb3_obi.reporting.sb3_logger import boards_of
from sb3_obi.reporting.tensorboard import EVAL, EVAL_TAGS
from sb3_obi.runs.contest import Contestant, is_better
from sb3_obi.sources.live import environments
from sb3_obi.sources.live.as_seen import play_as_seen
from sb3_obi.sources.live.monitored import is_monitored
from sb3_obi.sources.live.raw import wrappers
from sb3_obi.sources.live.rounds import first_seed

_NO_MONITOR = "Evaluation environment is not wrapped with a ``Monitor``, so its other wrappers may alter the returns."


class EvalCallback(callbacks.EvalCallback):
    """It takes SB3's arguments and gives SB3's outputs. ``history`` holds each evaluation as an ``Estimate``.

    Every evaluation plays the same seeds, so that checkpoints differ by their skill more than by their luck.

    >>> callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=256, verbose=0)
    >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=256).learn(256, callback=callback)
    >>> callback.last_mean_reward in callback.history[-1]
    True

    :param max_eval_episodes: Keep a checkpoint if it beats the best so far on the same seeds. While that is in doubt,
        both play more episodes, up to this many. Those count for nothing else
    :param seed: Of the episodes; by default the model's
    """

    def __init__(
        self,
        eval_env: gym.Env[Any, Any] | VecEnv,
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
    ) -> None:
        n_eval_episodes = from_plain_data("n_eval_episodes", n_eval_episodes)
        children, paths = (callback_on_new_best, callback_after_eval), (log_path, best_model_save_path)
        super().__init__(eval_env, *children, n_eval_episodes, eval_freq, *paths, deterministic, render, verbose, warn)
        check_count("n_eval_episodes", n_eval_episodes, 1)
        self.max_eval_episodes = from_plain_data("max_eval_episodes", max_eval_episodes)
        if max_eval_episodes is not None:
            check_count("max_eval_episodes", self.max_eval_episodes, n_eval_episodes)
        self.target_names = [EVAL]
        self.history = History()
        self._settings = Settings(1, confidence_level=confidence_level, seed=seed, time_limit=NO_LIMIT, metric=RETURN)
        self._first_seed: int | None = None
        self._shares_env = False
        self._best: Contestant | None = None

    def _init_callback(self) -> None:
        super()._init_callback()
        self._shares_env = environments.shares_envs(self.eval_env, self.training_env)
        if self._shares_env and self.max_eval_episodes is not None:
            raise ValueError("max_eval_episodes replays seeds, so eval_env must not be the training env")
        if self._first_seed is None:
            self._first_seed = first_seed(self.model.seed if self._settings.seed is None else self._settings.seed)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        assert self._first_seed is not None
        if self.model.get_vec_normalize_env() is not None:
            self._copy_statistics()
        if self.warn and not is_monitored(self.eval_env):
            warnings.warn(_NO_MONITOR, stacklevel=2)
        if self._shares_env:
            # Training would otherwise meet the same episodes after every evaluation.
            self._first_seed += self.n_eval_episodes
        with global_generators_kept():
            policy = as_predicted(self.model, self.deterministic)
            self._is_success_buffer = []
            present = Contestant(partial(self._play, policy, self._log_success_callback), self._first_seed)
            present.play_up_to(self.n_eval_episodes)
            self._report(present)
            improved = self._is_new_best(present, policy)
        if improved and self.verbose:
            print("New best mean reward!")
        if improved and self.best_model_save_path is not None:
            save_checkpoint(self.model, self.best_model_save_path)
        on_new_best = self.callback_on_new_best if improved else None
        return (on_new_best is None or on_new_best.on_step()) and self._on_event()

    def _copy_statistics(self) -> None:
        try:
            sync_envs_normalization(self.training_env, self.eval_env)
        except AttributeError as error:
            raise AssertionError("eval_env must have the training env's wrappers, VecNormalize included") from error

    def _play(self, policy: Policy, hook: Callable[..., None] | None, episodes: range) -> tuple[Array, Array]:
        assert self._first_seed is not None
        seeds = range(self._first_seed + episodes.start, self._first_seed + episodes.stop)
        return play_as_seen(policy, self.eval_env, seeds, hook, self.render)

    def _is_new_best(self, present: Contestant, policy: Policy) -> bool:
        present.play = partial(self._play, policy, None)
        if self._best is None or self.max_eval_episodes is None:
            improved = self.last_mean_reward > self.best_mean_reward
        else:
            improved = is_better(present, self._best, self.max_eval_episodes)
        if improved:
            self.best_mean_reward = present.mean
        if improved and self.max_eval_episodes is not None:
            kept = Frozen(policy, sb3_internals.reduced_model).thawed()
            present.play = partial(self._play_under, copy.deepcopy(_moments(self.eval_env)), kept)
            self._best = present
        return improved

    def _play_under(self, moments: list[Any], policy: Policy, episodes: range) -> tuple[Array, Array]:
        with _moments_set(self.eval_env, moments):
            return self._play(policy, None, episodes)

    def _report(self, played: Contestant) -> None:
        returns, lengths, successes = played.returns.values, played.lengths, self._is_success_buffer
        estimate = Estimate.of_returns(played.returns, EVAL, self._settings, int(lengths.sum()))
        self.history.append(estimate := replace(estimate, timestep=self.num_timesteps))
        self.last_mean_reward = estimate.value
        if self.log_path is not None:
            self.evaluations_timesteps.append(self.num_timesteps)
            self.evaluations_results.append(returns.tolist())
            self.evaluations_length.append(lengths.tolist())
            self.evaluations_successes += [successes] if successes else []
            arrays: dict[str, Any] = {"successes": self.evaluations_successes} if successes else {}
            arrays |= {"results": self.evaluations_results, "ep_lengths": self.evaluations_length}
            np.savez(self.log_path, timesteps=self.evaluations_timesteps, **arrays)
        if self.verbose:
            print(
                f"Eval num_timesteps={self.num_timesteps}, episode_reward={returns.mean():.2f} +/- {returns.std():.2f}"
            )
            print(f"Episode length: {lengths.mean():.2f} +/- {lengths.std():.2f}")
            print(*([f"Success rate: {np.mean(successes):.2%}"] if successes else []), estimate, sep="\n")

        scalars = dict(zip(EVAL_TAGS, (estimate.value, estimate.lower, estimate.upper), strict=True))
        scalars["eval/mean_ep_length"] = lengths.mean()
        for tag, number in (scalars | ({"eval/success_rate": np.mean(successes)} if successes else {})).items():
            self.logger.record(tag, number, exclude=None if np.isfinite(number) else "json")
        for board in boards_of(self.logger):
            board.add_chart(EVAL, estimate, EVAL_TAGS)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)


def _normalizers(env: VecEnv) -> list[VecNormalize]:
    return [wrapper for wrapper in wrappers(env) if isinstance(wrapper, VecNormalize) and wrapper.norm_obs]


def _moments(env: VecEnv) -> list[Any]:
    return [normalizer.obs_rms for normalizer in _normalizers(env)]


@contextmanager
def _moments_set(env: VecEnv, moments: list[Any]) -> Iterator[None]:
    """An earlier checkpoint needs the statistics of its own time."""

    def put(values: list[Any]) -> None:
        for normalizer, value in zip(_normalizers(env), values, strict=True):
            normalizer.obs_rms = value

    present = _moments(env)
    put(moments)
    try:
        yield
    finally:
        put(present)
