"""Four hospitals treat sepsis in their own ways. Each shares only a summary, and one interval comes of all four."""

import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_obi import EpsilonGreedy, Evaluator, Transitions, exact_value, merge, optimal_q_table, q_learning

ENV, N_STEPS = "obi/Sepsis-v0", 15_000
proposed, learnt = optimal_q_table(ENV), q_learning(ENV)
# The charts hold all that matters, and patients respond alike in every hospital.
KNOWN = {"markov": True, "stationary": True}
HOSPITALS = {
    "strict": EpsilonGreedy(proposed, 0.05),
    "loose": EpsilonGreedy(proposed, 0.3),
    "self-taught": EpsilonGreedy(learnt, 0.1),
    "short-sighted": EpsilonGreedy(optimal_q_table(ENV, gamma=0.7), 0.2),
}


def records(env, behavior, seed):
    """What a hospital has, and may not send."""
    rng, (state, _), rows = np.random.default_rng([seed, 1]), env.reset(seed=seed), []
    for _ in range(N_STEPS):
        action = behavior.sample(np.array([state]), rng)[0]
        next_state, reward, terminated, truncated, _ = env.step(action)
        rows.append((state, action, reward, next_state, terminated, truncated))
        state = env.reset()[0] if terminated or truncated else next_state
    columns = list(map(np.array, zip(*rows, strict=True)))
    return Transitions(*columns, behavior_log_probs=behavior.log_prob(columns[0], columns[1]))


with tempfile.TemporaryDirectory() as outbox:
    for number, (name, behavior) in enumerate(HOSPITALS.items()):
        env = gym.make(ENV)
        site = Evaluator(env.observation_space, env.action_space, {"proposed": proposed}, seed=0, **KNOWN)
        site.update(records(env, behavior, number))
        site.summary().save(Path(outbox, f"{name}.obi"))
        print(f"At the {name} hospital, {site.estimate()}")
    print(f"\nMerged, {merge(sorted(Path(outbox).iterdir())).estimate()}")
print(f"Exact value: {exact_value(ENV, proposed):.4f}")
