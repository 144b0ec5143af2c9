"""Log an interval as it narrows, then read it back from the event file."""

from pathlib import Path
from tempfile import mkdtemp

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_obi import EpsilonGreedy, evaluate, exact_value, optimal_q_table

ENV = "sb3_obi:obi/FrozenLake8x8-v0"

Path("runs").mkdir(exist_ok=True)
folder = mkdtemp(prefix="off_policy_", dir="runs")
q_table = optimal_q_table(ENV)
evaluate({"optimal": q_table}, ENV, EpsilonGreedy(q_table, 0.2), n_steps=50_000, tensorboard_log=folder, log_freq=5000)

events = EventAccumulator(folder).Reload()
print(f"{'step':>6}  {'lower':>6}  {'mean':>6}  {'upper':>6}")
for points in zip(*(events.Scalars(f"value/optimal/{tag}") for tag in ("lower", "mean", "upper")), strict=True):
    print(f"{points[0].step:>6}", *(f"{point.value:6.3f}" for point in points), sep="  ")
print(f"Exact value: {exact_value(ENV, q_table):.3f}")
print("For the shaded band, run `tensorboard --logdir runs` and open the Custom Scalars tab.")
