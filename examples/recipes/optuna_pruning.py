"""Prune a trial only once even its upper bound is below the median of the earlier trials. It needs optuna."""

import optuna
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from sb3_obi import PolicyEvaluationCallback


class Prune(BaseCallback):
    def __init__(self, trial):
        super().__init__()
        self.trial, self.pruned = trial, False

    def _on_step(self):
        recent = self.parent.return_history[-1]
        self.trial.report(recent.value, recent.timestep)
        finished = self.trial.study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        earlier = sorted(trial.intermediate_values[recent.timestep] for trial in finished)
        self.pruned = len(earlier) >= 2 and recent.upper < earlier[len(earlier) // 2]
        return not self.pruned


def objective(trial):
    prune = Prune(trial)
    callback = PolicyEvaluationCallback(callback_after_eval=prune)
    learning_rate = trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True)
    PPO("MlpPolicy", "CartPole-v1", learning_rate, batch_size=512, seed=trial.number).learn(8192, callback=callback)
    if prune.pruned:
        raise optuna.TrialPruned
    return callback.return_history[-1].value


study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=6)
print(f"Best return {study.best_value:.1f}; trials: {[trial.state.name for trial in study.trials]}")
