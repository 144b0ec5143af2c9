"""The callback's ``eval_env``: roll out the targets that the training data cannot speak for."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_obi import targets
from sb3_obi.core.estimate import Estimate
from sb3_obi.core.target import Target
from sb3_obi.estimators.scores.distance import FAR
from sb3_obi.evaluating import evaluate
from sb3_obi.policies.loading import global_generators_kept
from sb3_obi.policies.stand_ins import StandIn
from sb3_obi.sources import copying, environments
from sb3_obi.sources.environments import AnyEnv

_MUCH_UNSEEN = 0.05


class EvalEnv:
    def __init__(self, given: AnyEnv, training_env: VecEnv, n_steps: int, evaluated: list[Target]) -> None:
        self.n_steps = n_steps
        self.latest: dict[str, tuple[int, Estimate]] = {}
        with global_generators_kept():
            if isinstance(given, str) and given == "auto":
                self.env = copying.copy_of("eval_env='auto'", training_env)()
            elif isinstance(given, VecEnv):
                self.env = given
            else:
                self.env = copying.wrapped_like(training_env, environments.vectorized("eval_env", given))
        if environments.shares_envs(self.env, training_env):
            raise ValueError("eval_env must not be the training env, whose episodes it would break; try 'auto'")
        for target in evaluated:
            argument = f"eval_env: target {target.name!r}"
            targets.bound(argument, target.policy, self.env.observation_space, self.env.action_space)

    def improve(self, target: Target, from_training: Estimate) -> Estimate:
        diagnostics = from_training.diagnostics
        near = diagnostics.get("mismatch", 0) < FAR and diagnostics.get("unseen_mass", 0) < _MUCH_UNSEEN
        if (from_training.bounded and near) or isinstance(target.policy, StandIn):
            return from_training
        # Seeded by the policy, so the result does not depend on when, or how often, it was asked for.
        stamp = target.stamp()
        if self.latest.get(target.name, (None,))[0] != stamp:
            settings: dict[str, Any] = vars(target.settings) | {
                "seed": target.weights.seed ^ stamp,
                "trained_on_data": False,
            }
            with global_generators_kept():
                estimate = evaluate(
                    {target.name: target.policy}, self.env, None, self.n_steps, progress_bar=False, **settings
                )
            self.latest[target.name] = stamp, estimate.remarking("From rollouts in eval_env.")
        from_rollouts = self.latest[target.name][1]
        return from_rollouts if from_rollouts.bounded or not from_training.bounded else from_training
