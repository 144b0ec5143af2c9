"""The examples and the snippets in the docs run, and print what they promise."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import sb3_obi
from sb3_obi.core.settings import Keywords, Settings
from tests.helpers import LAKE, lake_data

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend((ROOT / "examples" / name).parent)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def intervals(output):
    return [(float(low), float(high)) for low, high in re.findall(r"\[(\S+), (\S+)\]", output)]


def exact_values(output):
    return [float(number) for number in re.findall(r"Exact value.*: (\S+)", output)]


@pytest.mark.slow
def test_attach_to_training(run, tmp_path):
    output = run("attach_to_training.py", "--steps", "4096")
    assert [low <= v <= high for (low, high), v in zip(intervals(output), exact_values(output), strict=True)] == [
        True
    ] * 2
    assert list(tmp_path.glob("runs/PPO_1/events.*"))


def test_sepsis_off_policy(run):
    output = run("sepsis_off_policy.py")
    assert [low <= exact_values(output)[0] <= high for low, high in intervals(output)] == [True, True, False]


def test_inspect_in_tensorboard(run):
    output = run("inspect_in_tensorboard.py")
    step, low, _, high = map(float, output.splitlines()[10].split())
    assert step == 50_000
    assert low <= exact_values(output)[0] <= high


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n_rows"), [("frozen_lake", 3), ("sepsis", 14), ("regression", 3), ("q_learning", 2)])
def test_published_experiments(run, name, n_rows, tmp_path):
    output = run(f"published/{name}.py", "--quick")
    assert len(re.findall(r"^\| .*\d\.\d", output, re.MULTILINE)) == n_rows
    assert (tmp_path / f"runs/{name}.png").stat().st_size > 5000


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_in_order(page, run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"`examples/(make_\w+\.py)`", page.read_text()):
        run(example)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(re.sub(r"\.learn\([\d_]+", ".learn(2048", code), {"__name__": "__main__"})
    assert re.search(r"\d\.\d", capsys.readouterr().out)


def test_the_recipe_for_a_raw_export_finds_the_true_gain(run, capsys):
    truth, names = float(run("make_export.py").split()[-1]), {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/logs.md").read_text(), re.DOTALL)[1], names)
    assert truth in names["survival"]["protocol"]
    assert "Adopt it." in capsys.readouterr().out


DOCUMENTED = [name for name in sb3_obi.__all__ if ">>>" in (getattr(sb3_obi, name).__doc__ or "")]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_examples(name):
    """They take the public names for granted, with the lake, its best Q-table and 5,000 of its transitions."""
    names = {each: getattr(sb3_obi, each) for each in sb3_obi.__all__} | {"np": np, "PPO": PPO, "Discrete": Discrete}
    names |= {"make_vec_env": make_vec_env}
    names |= {"LAKE": LAKE, "q_table": sb3_obi.optimal_q_table(LAKE), "transitions": lake_data(5000)}
    examples = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples) == (0, len(examples.examples))


def test_the_typed_keywords_are_the_settings():
    assert {*Keywords.__annotations__, "seed", "time_limit", "counts_events"} == set(vars(Settings()))


def test_sepsis_sites(run):
    output = run("sepsis_sites.py")
    *sites, (low, high) = intervals(output)
    assert len(sites) == 4
    assert low <= exact_values(output)[0] <= high
    assert high - low < min(upper - lower for lower, upper in sites)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optuna_pruning", "mlflow_store", "wandb_offline"])
def test_recipes(run, name, monkeypatch):
    """Their packages are large, so they are no part of the dev extra."""
    for variable, value in (("MLFLOW_DISABLE_TELEMETRY", "true"), ("WANDB_ERROR_REPORTING", "false")):
        monkeypatch.setenv(variable, value)
    pytest.importorskip(name.split("_")[0])
    assert re.search(r"return (is at least )?\d+\.\d", run(f"recipes/{name}.py"))


@pytest.mark.slow
def test_dqn_from_a_log(run):
    output = run("dqn_from_a_log.py", "--steps", "3000")
    (low, high), real = intervals(output)
    assert low <= np.mean(real) <= high
    assert "learned model" in output
