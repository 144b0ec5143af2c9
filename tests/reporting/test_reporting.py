"""Real event files and real SB3 logs."""

import csv
import json
import re

import numpy as np
import pytest
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.logger import configure
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from sb3_obi import PolicyEvaluationCallback
from tests.helpers import SEPSIS, Drift, events, small


def train(folder, callback, n_steps=1024):
    model = PPO("MlpPolicy", SEPSIS, n_steps=256, n_epochs=1, seed=0, **small())
    model.set_logger(configure(str(folder), ["stdout", "csv", "json", "tensorboard"]))
    model.learn(n_steps, callback=callback).logger.close()
    with (folder / "progress.csv").open() as file:
        return list(csv.DictReader(file))


def bands(folder):
    layout = Layout.FromString(events(folder).Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    return [(s.value, s.lower, s.upper) for chart in layout.category[0].chart for s in chart.margin.series]


def test_every_output_gets_the_numbers(tmp_path):
    callback = PolicyEvaluationCallback(log_freq=512, seed=0, verbose=1, eval_env=False)
    rows, board, history = train(tmp_path, callback), events(tmp_path), callback.history
    for tag, field in [("mean", "value"), ("lower", "lower"), ("upper", "upper")]:
        points = board.Scalars(f"value/current/{tag}")
        assert [point.step for point in points] == [512, 1024]
        np.testing.assert_allclose([point.value for point in points], [getattr(e, field) for e in history], rtol=1e-6)
        assert float(rows[1][f"value/current/{tag}"]) == getattr(history[0], field)
    for name in ("width", "effective_sample_size", "unseen_mass"):
        assert len(board.Scalars(f"value_diagnostics/current/{name}")) == 2
    assert board.Histograms("value_replicates/current")[-1].histogram_value.num == 200
    assert bands(tmp_path) == [
        (f"{tag}/mean", f"{tag}/lower", f"{tag}/upper") for tag in ("value/current", "return/current", "return/recent")
    ]


def test_by_default_only_the_bands_are_shown(tmp_path, capsys):
    callback = PolicyEvaluationCallback(log_freq=512, seed=0, eval_env=False)
    rows, tags = train(tmp_path, callback), events(tmp_path).Tags()
    wanted = {tag for band in bands(tmp_path) for tag in band}
    for logged in (rows[0], tags["scalars"] + tags["histograms"]):
        assert {tag for tag in logged if tag.startswith(("value", "return"))} == wanted
    assert len(wanted) == 9
    printed = re.findall(r"\| +(current|recent) +\| (\S+) \[(\S+), (\S+)\]", capsys.readouterr().out)
    last = callback.history[-1]
    assert len(printed) == 2 * 3
    assert list(map(float, printed[-1][1:])) == pytest.approx([last.value, last.lower, last.upper], abs=1e-3)


def test_sb3s_own_logs_are_unchanged(tmp_path):
    plain, watched = train(tmp_path / "a", None), train(tmp_path / "b", PolicyEvaluationCallback(log_freq=100))
    assert [row["train/loss"] for row in plain] == [row["train/loss"] for row in watched]
    first, second = ([point.step for point in events(tmp_path / run).Scalars("train/loss")] for run in "ab")
    assert first == second


@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_a_run_with_no_interval_in_which_sb3_never_dumps(algorithm, tmp_path):
    model = algorithm("MlpPolicy", Drift(ending=0), **small())
    model.set_logger(configure(str(tmp_path), ["csv", "json", "tensorboard"]))
    model.learn(200, callback=PolicyEvaluationCallback())
    model.logger.close()
    board = events(tmp_path)
    for tag in ("mean", "lower", "upper"):
        np.testing.assert_equal(
            [(each.step, each.value) for each in board.Scalars(f"value/current/{tag}")], [(200, np.nan)]
        )
    assert b"eval_env" in board.Tensors("value_notes/current/text_summary")[0].tensor_proto.string_val[0]
    assert (tmp_path / "progress.csv").read_text() == (tmp_path / "progress.json").read_text() == ""


def test_the_files_get_a_row_if_sb3_never_dumps(tmp_path):
    model = A2C("MlpPolicy", "CartPole-v1", **small())
    model.set_logger(configure(str(tmp_path), ["csv", "json"]))
    model.learn(200, callback=PolicyEvaluationCallback(verbose=1)).logger.close()
    assert "value/current/mean" in (tmp_path / "progress.csv").read_text()
    assert "value/current/mean" in json.loads((tmp_path / "progress.json").read_text(), parse_constant=pytest.fail)


def test_two_callbacks_each_get_a_band(tmp_path):
    train(
        tmp_path, [PolicyEvaluationCallback(), PolicyEvaluationCallback(gamma=0.5), PolicyEvaluationCallback("greedy")]
    )
    assert [band[0] for band in bands(tmp_path) if band[0].startswith("value")] == [
        f"value/{name}/mean" for name in ("current", "current_2", "greedy")
    ]


def test_awkward_names_stay_text(tmp_path):
    names = ['ε=0.1, "old" (v1.*', "a" * 40 + "1", "a" * 40 + "2"]
    callback = PolicyEvaluationCallback(dict.fromkeys(names, "current"), log_freq=256)
    rows = train(tmp_path, callback, 512)
    for name in names:
        assert float(rows[0][f"value/{name}/mean"]) == callback.history[0].value
        assert events(tmp_path).Scalars(f"value/{name}/mean")
    assert all("(" not in tag and events(tmp_path).Scalars(tag) for band in bands(tmp_path) for tag in band)
