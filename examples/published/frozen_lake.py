"""On-policy TD on FrozenLake 8x8, for ε-greedy Q-policies: one-hot features, γ = 0.95, α₀ = 10."""

from common import arguments, band, batches, figure, published, save
from gymnasium.spaces import Discrete

from sb3_obi import EpsilonGreedy, Evaluator, exact_value, q_learning

ENV, GAMMA = "obi/FrozenLake8x8-v0", 0.95
options = arguments(__doc__)
n_steps, q_table = 40_000 if options.quick else 2_000_000, q_learning(ENV, GAMMA)
picture, axes = figure(1, 3)

print("| ε | Exact | Published: estimate | Quantile interval | SE interval | Default |\n" + "|---" * 6 + "|")
for ax, epsilon in zip(axes, (0.2, 0.3, 0.5), strict=True):
    policy, theirs, ours = EpsilonGreedy(q_table, epsilon), [], []
    evaluators = [Evaluator(Discrete(64), Discrete(4), policy, gamma=GAMMA, **s) for s in (published(10), {"seed": 0})]
    for transitions in batches(ENV, q_table, epsilon, n_steps):
        for evaluator, history in zip(evaluators, (theirs, ours), strict=True):
            evaluator.update(transitions)
            history.append(evaluator.estimate())
    quantile, se = (
        [estimate.unguarded().restated(interval=kind) for estimate in theirs] for kind in ("quantile", "se")
    )
    truth = exact_value(ENV, policy, GAMMA)
    band(ax, quantile, "published, quantile", "C1")
    band(ax, se, "published, SE", "C1", filled=False)
    band(ax, ours, "default", "C0")
    ax.axhline(truth, color="black", linestyle="--", linewidth=1, label="exact")
    ax.set(title=f"ε = {epsilon}", xlabel="Steps", ylim=(0, 1.8 * truth))
    intervals = " | ".join(f"[{history[-1].lower:.4f}, {history[-1].upper:.4f}]" for history in (quantile, se, ours))
    print(f"| {epsilon} | {truth:.4f} | {se[-1].value:.4f} | {intervals} |")
axes[0].set_ylabel("Value (γ = 0.95)")
axes[0].legend(fontsize=8)
save(picture, options.output, "frozen_lake")
