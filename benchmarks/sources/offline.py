"""A greedy target on logs of FrozenLake 8x8, beside per-decision importance sampling and d3rlpy's FQE.

d3rlpy pins other versions, so give it an environment of its own: ``python -m venv fqe``, then
``fqe/bin/pip install torch==2.13.0 d3rlpy==2.8.1``, and pass ``--fqe-python fqe/bin/python``.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

from benchmarks.estimators.decisions import LAKE, Q, lake_log
from benchmarks.tasks.simulate import as_frame
from sb3_obi import evaluate, exact_value


def ours(file):
    estimate = evaluate(Q, file)
    return estimate.value, estimate.lower, estimate.upper


def importance_sampling(file):
    log = pd.read_csv(file)
    ratios = (log.action == Q.argmax(axis=1)[log.observation]) / log.action_prob
    weights = ratios.groupby(log.episode).cumprod() * 0.99 ** log.groupby("episode").cumcount()
    returns = (weights * log.reward).groupby(log.episode).sum()
    half_width = stats.t.ppf(0.975, len(returns) - 1) * returns.sem()
    return returns.mean(), returns.mean() - half_width, returns.mean() + half_width


def timed(method, file):
    began = time.perf_counter()
    return *method(file), time.perf_counter() - began


def fqe(python, file):
    arrays = {name: column.to_numpy() for name, column in pd.read_csv(file).items()}
    np.savez(file.with_suffix(".npz"), greedy=Q.argmax(axis=1), **arrays)
    command = [python, Path(__file__).with_name("d3rlpy_fqe.py"), file.with_suffix(".npz")]
    value, seconds = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    return value, np.nan, np.nan, seconds


def show(name, results):
    truth, (value, lower, upper, seconds) = exact_value(LAKE, Q), np.array(results).T
    interval = f"{np.mean((lower <= truth) & (truth <= upper)):.1%} | {np.median(upper - lower):.4f}"
    print(
        f"| {name} | {len(value)} | {np.sqrt(np.mean((value - truth) ** 2)):.4f} |",
        "none | " if np.isnan(lower).all() else interval,
        f"| {np.median(seconds):.3g} |",
        flush=True,
    )


def large_logs(folder):
    """Peak memory is that of a fresh process, which includes torch."""
    print("\n| File | Rows | Seconds | Peak memory, MiB |\n|---|---|---|---|")
    script = (
        "import re, sys, time; from sb3_obi import evaluate, optimal_q_table; q = optimal_q_table(sys.argv[1]);"
        "began = time.perf_counter(); evaluate(q, sys.argv[2]); seconds = time.perf_counter() - began;"
        "peak = re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1];"
        "print(f'{seconds:.1f} | {int(peak) / 1024:.0f}')"
    )
    for n_rows in (1_000_000, 10_000_000):
        frame = as_frame(lake_log(0, n_rows))
        frame["step"] = frame.groupby("episode").cumcount()
        for order, rows in (("in order", frame), ("shuffled", frame.sample(frac=1, random_state=0))):
            for suffix, write in (("csv", rows.to_csv), ("parquet", rows.to_parquet)):
                write(file := folder / f"large.{suffix}", index=False)
                result = subprocess.run([sys.executable, "-c", script, LAKE, file], capture_output=True, check=True)
                print(f"| {suffix}, {order} | {n_rows:,} | {result.stdout.decode().strip()} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--fqe-python")
    parser.add_argument("--fqe-runs", type=int, default=3)
    arguments, results = parser.parse_args(), {"sb3_obi": [], "Per-decision importance sampling": [], "d3rlpy FQE": []}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "log.csv")
        for seed in range(arguments.runs):
            as_frame(lake_log(seed)).to_csv(file, index=False)
            results["sb3_obi"].append(timed(ours, file))
            results["Per-decision importance sampling"].append(timed(importance_sampling, file))
            if arguments.fqe_python and seed < arguments.fqe_runs:
                results["d3rlpy FQE"].append(fqe(arguments.fqe_python, file))
        print("| Method | Logs | RMS error | Coverage | Median width | Seconds |\n|---|---|---|---|---|---|")
        for name, found in results.items():
            if found:
                show(name, found)
        large_logs(Path(folder))


if __name__ == "__main__":
    main()
