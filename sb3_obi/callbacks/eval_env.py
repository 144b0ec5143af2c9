"""The callback's ``eval_env``: where its targets are rolled out."""

from collections.abc import Hashable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.core.estimate import Estimate
from sb3_obi.core.metrics import name_of
from sb3_obi.core.settings import NO_LIMIT
from sb3_obi.core.target import Target
from sb3_obi.estimators.scores.distance import FAR
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies import conversion
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.runs.evaluate import evaluate
from sb3_obi.sources.live import copying, environments, raw, single_env
from sb3_obi.sources.live.asking import ask
from sb3_obi.sources.live.environments import AnyEnv

_MUCH_UNSEEN = 0.05
_TRIAL_STEPS = 256
_AUTO = "eval_env='auto'"


class _Rollouts:
    """``training_env`` is None in a copy of the callback, which goes on with what it last saw of that."""

    def __init__(self, training_env: VecEnv, n_steps: int) -> None:
        self.training_env: VecEnv | None = training_env
        self.n_steps = n_steps
        self.latest: dict[tuple[str, str], tuple[Hashable, Estimate]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"training_env": None}

    @property
    def open_env(self) -> VecEnv | None:
        """Users ask for an estimate after they have closed the training env, too."""
        env = self.training_env
        return None if env is None or getattr(env.unwrapped, "closed", False) else env

    def _estimate(self, target: Target, env: VecEnv, occasion: Hashable, **limit: int | None) -> Estimate:
        key, series = (target.stamp(), occasion), (target.name, name_of(target.settings.metric))
        if self.latest.get(series, (None,))[0] != key:
            self.latest[series] = key, _rolled_out(target, env, self.n_steps, **limit)
        return self.latest[series][1]


def _rolled_out(target: Target, env: VecEnv, n_steps: int, **limit: int | None) -> Estimate:
    """Seeded by the policy, so the result does not depend on when, or how often, it was asked for."""
    settings: dict[str, Any] = {**vars(target.settings), **limit, "trained_on_data": False, "estimator": "scores"}
    # What holds of the training env need not hold of this one, which evaluate looks at for itself.
    settings |= {"markov": None, "stationary": None}
    settings["seed"] = target.weights.seed ^ target.stamp()
    estimate = evaluate({target.name: target.policy}, env, n_steps=n_steps, progress_bar=False, **settings)
    return replace(estimate, footprint=None).remarking("From rollouts in eval_env.")


class NamedEnv(_Rollouts):
    """An env that the user has named may differ from the training env, so every estimate comes from it."""

    def __init__(self, given: AnyEnv, training_env: VecEnv, n_steps: int) -> None:
        super().__init__(training_env, n_steps)
        self.moments = _moments(training_env)
        made = given() if callable(given) else given
        self.env = environments.vectorized("eval_env", made)
        if not isinstance(made, VecEnv):
            self.env = copying.wrapped_like(training_env, self.env)
        if environments.shares_envs(self.env, training_env):
            raise ValueError("eval_env must not be the training env, whose episodes it would break; try 'auto'")
        if self.moments and {len(own) for own in ask(self.env, single_env.observation_moments)} != {len(self.moments)}:
            raise ValueError(
                "the training env is wrapped in NormalizeObservation, and eval_env is not; pass 'auto', or an env "
                "with that wrapper, which then gets the training env's statistics"
            )
        self.time_limit = environments.time_limit(self.env) or NO_LIMIT

    def check(self, target: Target) -> None:
        if isinstance(target.policy, StandIn):
            raise ValueError(f"target {target.name!r} cannot be rolled out in eval_env; pass 'auto' or leave it out")
        argument = f"eval_env: target {target.name!r}"
        conversion.bound(argument, target.policy, raw.observation_space(self.env), self.env.action_space)

    def estimate(self, target: Target, timestep: int) -> Estimate:
        if self.moments:
            self.moments = self.moments if self.open_env is None else _moments(self.open_env)
            ask(self.env, partial(single_env.set_observation_moments, self.moments))
        return self._estimate(target, self.env, timestep, time_limit=self.time_limit)


def _moments(env: VecEnv) -> list[RunningMeanStd]:
    """Those of Gymnasium's NormalizeObservation, which are part of the policy."""
    return next(iter(ask(env, single_env.observation_moments)), [])


class CopiedEnv(_Rollouts):
    """For the targets that the training data cannot speak for. The env may change, so each rollout has a new copy."""

    def __init__(self, training_env: VecEnv, n_steps: int) -> None:
        super().__init__(training_env, n_steps)
        self.make = copying.copy_of(_AUTO, training_env)

    def improve(self, evaluator: Evaluator, from_training: Estimate) -> Estimate:
        target, diagnostics = evaluator.targets[from_training.target], from_training.diagnostics
        near = diagnostics.get("mismatch", 0) < FAR and diagnostics.get("unseen_mass", 0) < _MUCH_UNSEEN
        if (from_training.bounded and near) or isinstance(target.policy, StandIn):
            return from_training
        if self.open_env is not None:
            self.make = copying.copy_of(_AUTO, self.open_env, tried=False)
        with closing(self.make()) as env:
            # A short rollout from the same seed shows whether the env is still as it was.
            trial = _rolled_out(target, env, min(self.n_steps, _TRIAL_STEPS))
            from_rollouts = self._estimate(target, env, (evaluator.storage.n_forgotten, repr(trial.value)))
        return from_rollouts if from_rollouts.bounded or not from_training.bounded else from_training
