import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_obi import Evaluator, PolicyEvaluationCallback, Transitions, saving
from sb3_obi import spaces as packing
from tests.helpers import LAKE, SEPSIS, Coin, assert_same, drift_evaluator, fed, lake_data, lake_evaluator, small
from tests.test_evaluator import SETUPS, setup

FIXTURES = Path(__file__).parent / "fixtures/format_1"


@pytest.mark.parametrize("name", SETUPS)
def test_a_resumed_evaluator_gives_the_same_numbers(name, tmp_path):
    make, data = setup(name)
    first = fed(make(seed=None), data[:4500])
    first.save(tmp_path / "file")
    policy = first.targets["target"].policy
    resumed = Evaluator.load(tmp_path / "file", target=policy if "box" in name else None)
    assert_same(fed(resumed, data[4500:]).estimate(), fed(first, data[4500:]).estimate())
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_nested_spaces_survive(tmp_path):
    parts = [spaces.MultiDiscrete([2, 3], start=[1, 1]), spaces.MultiBinary(2), spaces.Box(0, 9, (2,), np.uint8)]
    space = spaces.Dict([("z", spaces.Tuple(parts)), ("a", spaces.Box(-np.inf, 1, (2,)))])
    observations, rng = packing.unpack(space, packing.examples(space, 50)), np.random.default_rng(0)
    data = Transitions(observations, rng.integers(2, size=50), rng.random(50), observations, [True] * 50, [False] * 50)
    evaluator = fed(Evaluator(space, spaces.Discrete(2), Coin()), data, on_policy=True)
    evaluator.save(tmp_path / "file")
    assert_same(Evaluator.load(tmp_path / "file", Coin()).estimate(), evaluator.estimate())


def test_a_resumed_callback_gives_the_same_numbers(tmp_path):
    def run(interrupted):
        model = PPO("MlpPolicy", SEPSIS, n_steps=256, n_epochs=1, seed=0, **small())
        callback = PolicyEvaluationCallback({"agent": "current", "table": np.ones((720, 8))}, 200, gamma=0.9, seed=0)
        model.learn(512, callback=callback)
        if interrupted:
            callback.save(tmp_path / "file")
            callback = PolicyEvaluationCallback.load(tmp_path / "file")
        model.learn(512, callback=callback, reset_num_timesteps=False)
        return callback.history

    for straight, resumed in zip(run(False), run(True), strict=True):
        assert_same(straight, resumed)
    with pytest.raises(ValueError, match="not this env's"):
        PPO("MlpPolicy", LAKE).learn(10, callback=PolicyEvaluationCallback.load(tmp_path / "file"))
    with pytest.raises(ValueError, match=r"PolicyEvaluationCallback\.load"):
        Evaluator.load(tmp_path / "file")


def test_what_the_file_cannot_hold_must_be_passed_again(tmp_path):
    drift_evaluator(features=np.sin).save(tmp_path / "file")
    with pytest.raises(ValueError, match="pass those as target="):
        Evaluator.load(tmp_path / "file", features=np.sin)
    with pytest.raises(ValueError, match="features must be passed again"):
        Evaluator.load(tmp_path / "file", Coin())


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    evaluator = fed(lake_evaluator(), lake_data(100))
    evaluator.save(tmp_path / "file")

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fed(evaluator, lake_data(100)).save(tmp_path / "file")
    assert Evaluator.load(tmp_path / "file").n_transitions == 100
    assert len(list(tmp_path.iterdir())) == 1


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    evaluator, file = fed(lake_evaluator(), lake_data(500)), tmp_path / "file"
    evaluator.save(file)
    whole, messages = file.read_bytes(), []
    for place in range(0, len(whole), len(whole) // 150):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 255]) + whole[place + 1 :]):
            file.write_bytes(content)
            try:
                assert_same(Evaluator.load(file).estimate(), evaluator.estimate())
            except ValueError as error:
                messages.append(str(error))
    assert len(messages) > 250
    assert set(messages) == {f"{file} is damaged, or was not saved by sb3_obi"}


def test_foreign_files_are_refused_and_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "pickle").write_bytes(pickle.dumps(Payload()))
    np.savez(tmp_path / "arrays.npz", header=np.array(Payload()))
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    for name in ("pickle", "arrays.npz", "empty.zip"):
        with pytest.raises(ValueError, match="not saved by sb3_obi"):
            Evaluator.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FORMAT", saving.FORMAT + 1)
        lake_evaluator().save(tmp_path / "file")
    with pytest.raises(ValueError, match="upgrade"):
        Evaluator.load(tmp_path / "file")


@pytest.mark.parametrize("name", ["finite, scalar", "box, scalar"])
def test_format_1_evaluators_still_open(name):
    """Each file holds ``setup(name)`` with 20 replicates and a MiB of history, after 4,500 steps."""
    make, data = setup(name)
    opened = Evaluator.load(FIXTURES / f"{name.replace(', ', '_')}.obi", Coin() if "box" in name else None)
    resumed = fed(opened, data[4500:]).estimate()
    fresh = fed(make(n_bootstrap=20, history_bytes=2**20), data).estimate()
    np.testing.assert_allclose([resumed.lower, resumed.upper], [fresh.lower, fresh.upper], rtol=1e-4)


@pytest.mark.filterwarnings("error:Evaluation stopped")
def test_a_format_1_callback_still_opens():
    callback = PolicyEvaluationCallback.load(FIXTURES / "callback.obi")
    PPO("MlpPolicy", LAKE, n_steps=256, n_epochs=1, **small()).learn(256, callback=callback)
    assert [estimate.n_transitions for estimate in callback.history] == [512, 768]
