import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

from benchmarks.tasks.simulate import as_frame
from sb3_obi import EpsilonGreedy, ModelPolicy, compare, evaluate, evaluate_policies, optimal_q_table
from sb3_obi.cli.commands import main
from tests.helpers import LAKE, lake_data, small

Q = optimal_q_table(LAKE)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("best.npy", Q)
    np.save("down.npy", np.eye(4)[[1] * 16])
    as_frame(lake_data(5000)).to_csv("log.csv", index=False)

    def command(line):
        code = main(line.split())
        return code, *capsys.readouterr()

    return command


def parsed(output):
    return json.loads(output, parse_constant=pytest.fail)


def test_a_q_table_in_an_env(run):
    code, output, _ = run(f"evaluate best.npy --env {LAKE} --epsilon 0.3 --gamma 0.9 --seed 3 --steps 3000 --json")
    expected = evaluate(Q, LAKE, EpsilonGreedy(Q, 0.3), 3000, seed=3, gamma=0.9)
    assert (code, parsed(output)["lower"], parsed(output)["target"]) == (0, expected.lower, "best.npy")
    assert set(parsed(output)) == set(vars(expected)) - {"fit", "returns", "policy_on_data"}


def test_a_model_in_an_env(run):
    model = PPO("MlpPolicy", "CartPole-v1", gamma=0.9, seed=0, **small())
    model.save("agent")
    expected = evaluate({"agent.zip": ModelPolicy(model)}, "CartPole-v1", n_steps=1000)
    assert run("evaluate agent.zip --env CartPole-v1 --steps 1000 --stochastic")[:2] == (0, f"{expected}\n")


def test_a_log_with_other_names_and_an_unbounded_result(run):
    as_frame(lake_data(500, epsilon=0)).rename(columns={"reward": "pay"}).to_parquet("log.parquet")
    result = parsed(run("evaluate down.npy --log log.parquet --column reward=pay --json")[1])
    assert (result["lower"], result["upper"], result["missing_pairs"][0]["action"]) == (None, None, 1)


def test_compare(run):
    expected = compare(*evaluate_policies({"best.npy": Q, "behavior": "behavior"}, "log.csv").values())
    assert parsed(run("compare best.npy behavior --log log.csv --json")[1])["lower"] == expected.lower
    ranked = run("compare down.npy best.npy behavior --log log.csv --markov --stationary")[1]
    assert "1. best.npy, better than behavior, down.npy" in ranked
    assert len(parsed(run("compare down.npy best.npy behavior --log log.csv --json")[1])) == 3


@pytest.mark.slow
def test_demo(run):
    code, output, _ = run("demo --steps 2048")
    assert (code, output.count("Exact value"), "--logdir runs" in output) == (0, 3, True)
    assert list(Path("runs").rglob("events.*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate best.npy", "either --env or --log"),
        ("evaluate missing.npy --log log.csv", "missing.npy"),
        ("evaluate missing.zip --log log.csv", "no saved model"),
        ("evaluate log.csv --log log.csv", "not a model"),
        ("evaluate best.npy --log missing.csv", "no log file"),
        ("evaluate best.npy --log best.npy", "not text"),
        ("evaluate best.npy --env Lake-v9", "cannot be made"),
        ("evaluate best.npy --env FrozenLake-v0", "FrozenLake-v1"),
        ("evaluate best.npy --env CartPole-v1", "does not fit"),
        (f"evaluate best.npy --env {LAKE} --epsilon 2", "epsilon must be from 0 to 1"),
        ("evaluate best.npy --log log.csv --epsilon 0.1", "only to --env"),
        ("evaluate best.npy --log log.csv --gamma high", "--gamma"),
        ("evaluate best.npy --log log.csv --gamma 1", "horizon"),
        ("evaluate best.npy --log log.csv --column reward", "reward=payoff"),
        ("compare best.npy --log log.csv", "at least two"),
        ("evalute", "No such command"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    code, output, error = run(line)
    assert (code != 0, output, error.count("\n")) == (True, "", 1)
    assert message in error


def test_help_needs_nothing_heavy():
    script = "from sb3_obi.cli.commands import *; main(['evaluate', '--help']); assert 'torch' not in sys.modules"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "runs code" in output
