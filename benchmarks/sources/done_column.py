"""Logs whose one flag, like an old ``done`` column, marks time limits as well as real ends."""

from dataclasses import replace

from benchmarks.estimators.other_envs import ENVS, cell, registered, solved
from benchmarks.tasks.simulate import as_frame
from sb3_obi import EpsilonGreedy, evaluate, exact_value

N_RUNS, N_STEPS = 200, 30_000
CASES = {
    "FrozenLake 8x8": lambda seed: registered("obi/FrozenLake8x8-v0"),
    **{name: ENVS[name] for name in ("Random lakes", "Random MDPs", "CliffWalking, slippery", "Sepsis")},
}


def run(env, seed):
    q, simulator = solved(env, 0.99)
    data = simulator.sample(EpsilonGreedy(q, 0.3).source.probabilities, N_STEPS, seed)
    done = as_frame(replace(data, terminated=data.terminated | data.truncated)).drop(columns="truncated")
    logs = [(data, None), (done, simulator.time_limit), (done, None), (done.assign(truncated=False), None)]
    truth = exact_value(env, q)
    return [(truth, evaluate(q, log, seed=seed, horizon=horizon, progress_bar=False)) for log, horizon in logs]


def main():
    print(
        "| Env | Both flags | One flag, with `horizon` | One flag | Limits marked as real ends |\n" + "|---" * 5 + "|"
    )
    for name, make_env in CASES.items():
        runs = [run(make_env(seed), seed) for seed in range(N_RUNS)]
        print(f"| {name} | {' | '.join(map(cell, zip(*runs, strict=True)))} |", flush=True)


if __name__ == "__main__":
    main()
