"""Keep the bands in an offline Weights & Biases run, for ``wandb sync`` to upload later. It needs wandb."""

import wandb
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from sb3_obi import PolicyEvaluationCallback, to_frame


class ToWandb(BaseCallback):
    def _on_step(self):
        recent = self.parent.return_history[-1]
        wandb.log(
            {"return/mean": recent.value, "return/lower": recent.lower, "return/upper": recent.upper}, recent.timestep
        )
        return True


with wandb.init(project="cartpole", mode="offline") as run:
    callback = PolicyEvaluationCallback(callback_after_eval=ToWandb())
    PPO("MlpPolicy", "CartPole-v1").learn(4096, callback=callback)
    columns = ["target", "timestep", "value", "lower", "upper"]
    run.log({"returns": wandb.Table(dataframe=to_frame(callback.return_history)[columns])})
    print(f"The return is at least {run.summary['return/lower']:.1f}")
