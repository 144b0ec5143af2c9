"""Log the bands to a local MLflow store. It needs mlflow; see them with ``mlflow ui``."""

import math

import mlflow
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from sb3_obi import PolicyEvaluationCallback


class ToMLflow(BaseCallback):
    def _on_step(self):
        for estimate in self.parent.return_history:
            if estimate.timestep == self.num_timesteps and math.isfinite(estimate.width):
                band = {"mean": estimate.value, "lower": estimate.lower, "upper": estimate.upper}
                mlflow.log_metrics({f"return/{estimate.target}/{k}": v for k, v in band.items()}, estimate.timestep)
        return True


mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run() as run:
    PPO("MlpPolicy", "CartPole-v1").learn(4096, callback=PolicyEvaluationCallback(callback_after_eval=ToMLflow()))

for point in mlflow.MlflowClient().get_metric_history(run.info.run_id, "return/current/lower"):
    print(f"At {point.step}, the return is at least {point.value:.1f}")
