"""Off-policy GTD1, GTD2 and TDC on sepsis, for a Q-learning target: γ = 0.99, and a step ratio of 1."""

import numpy as np
from common import arguments, band, batches, figure, published, save
from gymnasium.spaces import Discrete

from sb3_obi import Evaluator, exact_value, q_learning

ENV = "obi/Sepsis-v0"
RAW = np.indices((3, 3, 2, 5, 2, 2, 2)).reshape(7, -1).T.astype(float)
# With each one's α₀.
FEATURES = {"one-hot": (None, 1.0), "seven raw variables": (RAW.__getitem__, 0.01)}
METHODS = {"gtd1": "C2", "gtd2": "C1", "tdc": "C3"}

options = arguments(__doc__)
n_steps, q_table = 4000 if options.quick else 200_000, q_learning(ENV)
truth, (picture, axes) = exact_value(ENV, q_table), figure(2, 4)
columns = iter(axes.T)

print(f"Exact value: {truth:.3f}\n\n| Data | Features | Estimator | MSPBE | Interval |\n" + "|---" * 5 + "|")
for data, epsilon in (("ε = 0.05", 0.05), ("uniform", 1)):
    stream = list(batches(ENV, q_table, epsilon, n_steps, n_batches=20))
    for name, (features, alpha0) in FEATURES.items():
        errors, values = next(columns)
        runs = {method: published(alpha0) | {"method": method, "features": features} for method in METHODS}
        for label, settings in (runs | {"default": {"seed": 0}}).items():
            evaluator, history = Evaluator(Discrete(720), Discrete(8), q_table, **settings), []
            for transitions in stream:
                evaluator.update(transitions)
                history.append(evaluator.estimate() if label == "default" else evaluator.estimate().unguarded())
            band(values, history, label, METHODS.get(label, "C0"))
            mspbe = [estimate.diagnostics["mspbe"] for estimate in history]
            if label in METHODS:
                errors.semilogy([estimate.n_transitions for estimate in history], mspbe, color=METHODS[label])
            if label in METHODS or features is None:
                interval = f"[{history[-1].lower:.3f}, {history[-1].upper:.3f}]"
                print(f"| {data} | {name} | {label} | {mspbe[-1]:.2g} | {interval} |")
        values.axhline(truth, color="black", linestyle="--", linewidth=1, label="exact")
        errors.set_title(f"{data}, {name}")
        values.set(xlabel="Steps", ylim=(-0.3, 0.8))
axes[0, 0].set_ylabel("MSPBE")
axes[1, 0].set_ylabel("Value (γ = 0.99)")
axes[1, 0].legend(fontsize=8, ncols=3)
save(picture, options.output, "sepsis")
