"""One added line shows the value of the policy being trained. Here the exact value is known, to compare."""

import argparse

from stable_baselines3 import PPO

from sb3_obi import ModelPolicy, PolicyEvaluationCallback, exact_value

ENV = "sb3_obi:obi/FrozenLake4x4-v0"


def main(n_steps=40_960, folder="runs"):
    model = PPO("MlpPolicy", ENV, seed=0, tensorboard_log=folder)
    callback = PolicyEvaluationCallback(target={"current": "current", "greedy": "greedy"}, seed=0)
    model.learn(n_steps, callback=callback)

    for name, policy in [("current", ModelPolicy(model)), ("greedy", ModelPolicy(model, deterministic=True))]:
        print(callback.estimate(name))
        print(f"  Exact value: {exact_value(ENV, policy, gamma=model.gamma):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_960)
    main(parser.parse_args().steps)
