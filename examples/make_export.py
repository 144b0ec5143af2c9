"""Write stays.csv.gz, a simulated hospital export with words, blanks and dates. It is no clinical model."""

import numpy as np
import pandas as pd

ORDERS = ["wait", "fluids", "pressors"]


def stay(rng, choose):
    """Its states and orders, and whether the patient survived. Fluids mend lactate, and pressors mend pressure."""
    troubles, steps = np.array([[1, 0], [0, 1], [1, 1]])[rng.integers(3)], []
    while True:
        order = choose(troubles)
        steps.append((["normal", "high"][troubles[0]], ["normal", "low"][troubles[1]], ORDERS[order]))
        if rng.random() < 0.04 * troubles.sum() + 0.02 * (order > 0):
            return steps, 0
        if not troubles.any() and rng.random() < 0.6:
            return steps, 1
        troubles = 1 * (rng.random(2) < np.where(troubles, 0.85 - 0.5 * (order == np.array([1, 2])), 0.1))


def best(troubles):
    return 1 if troubles[0] else 2 if troubles[1] else 0


def main():
    rng, rows = np.random.default_rng(0), []
    for number in range(3000):
        steps, survived = stay(rng, lambda troubles: best(troubles) if rng.random() < 0.5 else rng.integers(3))
        key, admitted = (
            (["north", "south"][number % 2], number // 2),
            pd.Timestamp("2024-01-01") + pd.Timedelta(hours=2 * number),
        )
        for step, cells in enumerate([*((*step, None) for step in steps), (None, None, None, survived)]):
            rows.append((*key, admitted + pd.Timedelta(hours=4 * step), *cells))
    export = pd.DataFrame(rows, columns=["ward", "bed", "charted", "lactate", "pressure", "order", "survived"])
    export.sort_values("charted", ascending=False).convert_dtypes().to_csv("stays.csv.gz", index=False)
    survival = np.mean([stay(rng, best)[1] for _ in range(20_000)])
    print(f"Survival under the protocol, from 20,000 more stays: {survival:.3f}")


if __name__ == "__main__":
    main()
