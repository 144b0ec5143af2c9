"""The demonstration that ``sb3-obi demo`` runs."""

from stable_baselines3 import PPO

from sb3_obi.callbacks.policy_evaluation import PolicyEvaluationCallback
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.sb3.model import ModelPolicy
from sb3_obi.runs.evaluate import evaluate
from sb3_obi.runs.exact import exact_value, q_learning

LAKE, SEPSIS = "obi/FrozenLake4x4-v0", "obi/Sepsis-v0"


def run(folder: str, n_steps: int, tensorboard: str) -> None:
    """Evaluate policies in training and off-policy, and print each estimate beside the exact value."""
    print("Training PPO on FrozenLake, with the callback attached...\n")
    callback = PolicyEvaluationCallback({"current": "current", "greedy": "greedy"}, seed=0)
    model = PPO("MlpPolicy", LAKE, seed=0, tensorboard_log=folder).learn(n_steps, callback=callback)
    for name, policy in (("current", ModelPolicy(model)), ("greedy", model)):
        print(f"{callback.estimate(name)}\n  Exact value: {exact_value(LAKE, policy):.4f}")

    print("\nEvaluating a sepsis policy from the steps of a noisier one...\n")
    q_table = q_learning(SEPSIS)
    print(evaluate({"Q-learning": q_table}, SEPSIS, EpsilonGreedy(q_table, 0.05), n_steps))
    print(f"  Exact value: {exact_value(SEPSIS, q_table):.4f}")
    print(f"\nTo see the bands, run\n  {tensorboard} --logdir {folder}\nand open http://localhost:6006/#custom_scalars")
