"""Synchronous averaged Q-learning with random scaling, on FrozenLake 4x4: γ = 0.9, α₀ = 1, a tenth as burn-in."""

import numpy as np
from common import arguments, figure, save

from sb3_obi import Polynomial, exact_value, optimal_q_table, optimal_value

ENV, GAMMA = "obi/FrozenLake4x4-v0", 0.9
options = arguments(__doc__)
steps, n_runs = ((3000, 10_000), 2) if options.quick else ((10_000, 30_000, 100_000, 300_000, 1_000_000), 100)
truth, results = exact_value(ENV, optimal_q_table(ENV, GAMMA), GAMMA), {"published": [], "default": []}

print("| Steps | Published: coverage, width | Default: coverage, width |\n|---|---|---|")
for n_steps in steps:
    learning = {"method": "synchronous", "step_size": Polynomial(1, 2 / 3, burn_in=n_steps // 10), "n_bootstrap": 2}
    runs = {
        "published": [optimal_value(ENV, GAMMA, n_steps, seed, **learning).unguarded() for seed in range(n_runs)],
        "default": [optimal_value(ENV, GAMMA, n_steps, seed) for seed in range(n_runs)],
    }
    for name, estimates in runs.items():
        results[name].append((np.mean([truth in e for e in estimates]), np.median([e.width for e in estimates])))
    print(f"| {n_steps:,} |", *("{:.0%}, {:.4f} |".format(*found[-1]) for found in results.values()), flush=True)

picture, (left, right) = figure(1, 2)
for name, found in results.items():
    left.semilogx(steps, np.array(found)[:, 0], "o-", label=name)
    right.loglog(steps, np.array(found)[:, 1], "o-")
left.axhline(0.95, color="black", linestyle="--", linewidth=1)
left.set(xlabel="Sampled transitions", ylabel="Coverage", ylim=(0, 1.02))
right.set(xlabel="Sampled transitions", ylabel="Width")
left.legend(fontsize=8)
save(picture, options.output, "q_learning")
