"""Evaluate a Q-learning policy on sepsis with TDC, from the steps of a noisier policy."""

import numpy as np

from sb3_obi import EpsilonGreedy, Polynomial, evaluate, exact_value, q_learning

ENV = "sb3_obi:obi/Sepsis-v0"


def main():
    q_table = q_learning(ENV)
    behavior = EpsilonGreedy(q_table, epsilon=0.05)
    print(f"Exact value of the Q-learning policy: {exact_value(ENV, q_table):.4f}")
    print(evaluate({"TDC, default gain": q_table}, ENV, behavior, n_steps=50_000, method="tdc"))

    published = {"step_size": Polynomial(alpha0=1, eta=2 / 3), "weights": "step"}
    estimate = evaluate({"TDC, published steps": q_table}, ENV, behavior, n_steps=50_000, method="tdc", **published)
    print(estimate)
    lower, upper = np.quantile(estimate.replicates, [0.025, 0.975])
    print(f"  Its replicates alone give [{lower:.4f}, {upper:.4f}],", end=" ")
    print(f"with {estimate.diagnostics['distance_to_go']:.4f} still to go.")


if __name__ == "__main__":
    main()
