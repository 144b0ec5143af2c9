"""Write stays.csv.gz, a simulated hospital export with words, blanks and dates. It is no clinical model."""

import numpy as np
import pandas as pd

ORDERS = ["wait", "fluids", "pressors"]
STATES = np.array([[1, 0], [0, 1], [1, 1], [0, 0]])
"""Whether lactate is high, and whether pressure is low. A stay begins in one of the first three."""


def chances(troubles, order):
    """Of death; failing that, of discharge; and of each trouble at the next step. Each treatment mends one trouble."""
    later = np.where(troubles, 0.85 - 0.5 * (order == np.array([1, 2])), 0.1)
    return 0.04 * troubles.sum() + 0.02 * (order > 0), 0.6 * (not troubles.any()), later


def stay(rng, choose):
    """Its states and orders, and whether the patient survived."""
    troubles, steps = STATES[rng.integers(3)], []
    while True:
        order = choose(troubles)
        steps.append((["normal", "high"][troubles[0]], ["normal", "low"][troubles[1]], ORDERS[order]))
        death, discharge, later = chances(troubles, order)
        if rng.random() < death:
            return steps, 0
        if discharge and rng.random() < discharge:
            return steps, 1
        troubles = 1 * (rng.random(2) < later)


def best(troubles):
    return 1 if troubles[0] else 2 if troubles[1] else 0


def true_survival():
    moves, discharged = np.zeros((4, 4)), np.zeros(4)
    for state, troubles in enumerate(STATES):
        death, discharge, later = chances(troubles, best(troubles))
        discharged[state] = (1 - death) * discharge
        moves[state] = (1 - death) * (1 - discharge) * np.where(STATES, later, 1 - later).prod(axis=1)
    return np.linalg.solve(np.eye(4) - moves, discharged)[:3].mean()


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
    print(f"True survival under the protocol: {true_survival():.4f}")


if __name__ == "__main__":
    main()
