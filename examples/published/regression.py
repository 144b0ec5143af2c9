"""Linear regression with Markov noise: the regressors and the noise are AR(1) with coefficient 0.8. α₀ = 0.5."""

import numpy as np
from common import arguments, figure, save
from scipy.signal import lfilter

from sb3_obi import LinearSolver, Polynomial

THETA, STEPS = np.array([1.0, -0.5, 0.25]), (2000, 5000, 10_000, 20_000, 50_000)
ESTIMATORS = {
    "published: a weight for each step": {"step_size": Polynomial(0.5), "weights": "step", "interval": "quantile"},
    "published steps, block weights": {"step_size": Polynomial(0.5), "interval": "quantile"},
    "default": {},
}
options = arguments(__doc__)
n_runs, results = 4 if options.quick else 200, {name: [] for name in ESTIMATORS}

for seed in range(n_runs):
    series = lfilter([0.6], [1, -0.8], np.random.default_rng([seed, 1]).normal(size=(STEPS[-1], 4)), axis=0)
    x, y = series[:, :3], series[:, :3] @ THETA + series[:, 3]
    for name, settings in ESTIMATORS.items():
        solver = LinearSolver(3, seed=seed, **settings)
        for n_steps in STEPS:
            rows = slice(solver.n_steps, n_steps)
            solver.update(x[rows], x[rows], y[rows])
            estimate = solver.estimate([1, 0, 0])
            results[name].append((estimate.lower <= THETA[0] <= estimate.upper, estimate.upper - estimate.lower))

picture, (left, right) = figure(1, 2)
print(f"| Estimator | Coverage at {STEPS[-1]:,} steps | Mean width |\n|---|---|---|")
for name, found in results.items():
    coverage, width = np.reshape(found, (n_runs, len(STEPS), 2)).mean(axis=0).T
    left.semilogx(STEPS, coverage, "o-", label=name)
    right.loglog(STEPS, width, "o-")
    print(f"| {name} | {coverage[-1]:.1%} | {width[-1]:.4f} |")
left.axhline(0.95, color="black", linestyle="--", linewidth=1)
left.set(xlabel="Steps", ylabel="Coverage", ylim=(0, 1))
right.set(xlabel="Steps", ylabel="Width")
for ax in (left, right):
    ax.tick_params(which="minor", labelbottom=False)
left.legend(fontsize=8)
save(picture, options.output, "regression")
