"""Coverage as each assumption is broken in steps. Seeds from 100,000 were used for design."""

import argparse

import numpy as np

from benchmarks.tasks.broken_assumptions import SWEEPS


def measure(sweep, size, seeds, **settings):
    """For each estimate: whether it is bounded, whether it covers, and its width."""
    pairs = [pair for seed in seeds for pair in sweep(seed, size, **settings)]
    return np.array([(estimate.bounded, truth in estimate, estimate.width) for truth, estimate in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", type=int, default=range(len(SWEEPS)), help=f"Places in {list(SWEEPS)}")
    parser.add_argument("--tasks", type=int, default=400, help="A quarter as many in training, with 8 reports each.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--assume", action="store_true", help="Pass markov=True and stationary=True, though untrue.")
    arguments = parser.parse_args()
    settings = dict.fromkeys(("markov", "stationary"), arguments.assume)
    print("| Assumption | Size | Intervals | Bounded | Coverage of those |\n" + "|---" * 5 + "|")
    for name in (list(SWEEPS)[place] for place in arguments.sweeps):
        sweep, sizes = SWEEPS[name]
        n_tasks = arguments.tasks // 4 if "env" in name else arguments.tasks
        for size in sizes:
            found = measure(sweep, size, range(arguments.first_seed, arguments.first_seed + n_tasks), **settings)
            bounded = found[:, 0] > 0
            cells = f"{len(found)} | {bounded.mean():.1%} | {found[bounded, 1].mean():.1%}"
            print(f"| {name} | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
