"""What it adds, on Box observations, to read steps from before the last update under the policy as it is now.

Two callbacks watch each run and play no episodes. One of them is given no ratio for the steps of older policies.
"""

import warnings
from unittest import mock

import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO

from sb3_obi import PolicyEvaluationCallback
from sb3_obi.core.target import Target

RUNS = [(PPO, "CartPole-v1"), (PPO, "Pendulum-v1"), (PPO, "LunarLander-v3"), (A2C, "CartPole-v1"), (DQN, "CartPole-v1")]
N_STEPS, N_SEEDS = 20_480, 2


class LatestRolloutOnly(PolicyEvaluationCallback):
    def _write_report(self):
        ratios_of = Target.ratios

        def own_ratios(*arguments, **keywords):
            ratios = ratios_of(*arguments, **keywords)
            return np.where(np.abs(ratios - 1) < 1e-4, ratios, np.nan)

        with mock.patch.object(Target, "ratios", own_ratios):
            return super()._write_report()


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Run | Values with a band | Without older steps | Median width, over that without |\n" + "|---" * 4 + "|")
    for algorithm, env_id in RUNS:
        widths = []
        for seed in range(N_SEEDS):
            callbacks = [kind(eval_env=False, seed=seed) for kind in (PolicyEvaluationCallback, LatestRolloutOnly)]
            algorithm("MlpPolicy", env_id, seed=seed).learn(N_STEPS, callback=callbacks)
            widths += [(a.width, b.width) for a, b in zip(*(each.history for each in callbacks), strict=True)]
        bounded = np.isfinite(widths)
        both = np.array(widths)[bounded.all(axis=1)]
        ratio = f"{np.median(both[:, 0] / both[:, 1]):.2f}" if len(both) else ""
        shares = " | ".join(f"{share:.0%}" for share in bounded.mean(axis=0))
        print(f"| {algorithm.__name__}, {env_id} | {shares} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
