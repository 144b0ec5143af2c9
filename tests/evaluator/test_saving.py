import io
import json
import os
import pickle
import tracemalloc
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_obi import Evaluator, PolicyEvaluationCallback, Transitions
from sb3_obi.common import spaces as packing
from sb3_obi.evaluator.saving import files
from tests.helpers import (
    LAKE,
    SEPSIS,
    Coin,
    assert_same,
    drift_evaluator,
    fed,
    lake_data,
    lake_evaluator,
    quick_ppo,
    small,
)
from tests.setups import SETUPS, setup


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
        patch.setattr(files, "FORMAT", files.FORMAT + 1)
        lake_evaluator().save(tmp_path / "file")
    with pytest.raises(ValueError, match="upgrade"):
        Evaluator.load(tmp_path / "file")


def rewritten(source, destination, edit=lambda header: None, **members):
    """A copy of a file with its header edited in place, and some members' bytes replaced by an iterable of parts."""
    with np.load(source) as archive:
        edited = json.loads(archive["header"].tobytes())
    edit(edited)
    buffer = io.BytesIO()
    np.save(buffer, np.frombuffer(json.dumps(edited).encode(), np.uint8))
    members = {"header": [buffer.getvalue()]} | members
    with (
        zipfile.ZipFile(source) as old,
        zipfile.ZipFile(destination, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for name in old.namelist():
            with new.open(name, "w", force_zip64=True) as member:
                member.writelines(members.get(name.removesuffix(".npy"), [old.read(name)]))
    return destination


def npy_header(shape, descr):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": descr, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


@pytest.fixture(params=["format 1", "format 3"])
def saved(request, tmp_path):
    if request.param == "format 1":
        return Path(__file__).parents[1] / "fixtures/format_1/lake_traces.obi"
    fed(lake_evaluator(trace_decay=0.5, history_bytes=2**20), lake_data(4500)).save(tmp_path / "file")
    return tmp_path / "file"


def peak_bytes_of_refusal(file):
    tracemalloc.start()
    try:
        Evaluator.load(file)
    except ValueError as error:
        assert "damaged" in str(error)  # noqa: PT017
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return None


@pytest.mark.slow
def test_a_huge_array_in_any_place_is_refused_unread(saved, tmp_path):
    with np.load(saved) as archive:
        arrays = {name: archive[name] for name in archive}
    peaks = []
    for name, array in arrays.items():
        rows = 2**25 // max(array[:1].nbytes, array.itemsize * np.prod(array.shape[1:], dtype=int), 1)
        shape = (int(rows), *array.shape[1:])
        zeros = [npy_header(shape, array.dtype.str), bytes(int(np.prod(shape)) * array.itemsize)]
        for content in (zeros, [npy_header((10**12, *array.shape[1:]), array.dtype.str)]):
            peaks.append(peak_bytes_of_refusal(rewritten(saved, tmp_path / "huge", **{name: content})))
    refused = [peak for peak in peaks if peak is not None]
    # The rest are arrays that format 1 held and nothing reads, or that have no columns.
    assert len(refused) > 0.9 * len(peaks)
    assert max(refused) < 2**24


def leaves(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from ((key, *path) for path in leaves(item)) if isinstance(item, dict | list) and item else [(key,)]


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [10**15, -1, "text", None, []], ids=repr)
def test_any_wrong_field_is_refused_on_loading_or_harmless(saved, wrong, tmp_path):
    with np.load(saved) as archive:
        paths = list(leaves(json.loads(archive["header"].tobytes())))
    n_refused, paths = 0, paths[:: 1 + len(paths) // 100]
    for *parents, last in paths:
        file = rewritten(
            saved, tmp_path / "wrong", lambda h, p=parents, k=last: reduce(getitem, p, h).__setitem__(k, wrong)
        )
        try:
            evaluator = Evaluator.load(file)
        except ValueError:
            n_refused += 1
        else:
            evaluator.estimate()
    assert n_refused > len(paths) / 2


def test_a_header_with_many_faults_is_refused_at_the_first(tmp_path):
    lake_evaluator().save(tmp_path / "file")
    faults = np.random.default_rng(0).integers(10, size=200_000).tolist()
    file = rewritten(
        tmp_path / "file", tmp_path / "wrong", lambda h: h["state"]["storage"]["window"].update(chunks=faults)
    )
    assert peak_bytes_of_refusal(file) < 2**23


def test_an_array_may_not_be_used_twice(tmp_path):
    def share(header):
        storage = header["state"]["storage"]
        storage["episodes"]["endings"]["by_env"]["sums"] = storage["counts"]["by_age"]

    lake_evaluator().save(tmp_path / "file")
    with pytest.raises(ValueError, match="damaged"):
        Evaluator.load(rewritten(tmp_path / "file", tmp_path / "wrong", share))


def test_numpy_integers_and_a_policys_own_state_come_back_exactly(tmp_path):
    evaluator = drift_evaluator()
    evaluator.storage.episodes.digest = np.uint64(2**64 - 3)
    state = {3: (np.arange(2), [torch.ones(1), "text", None]), "array": np.float32(0.5)}
    evaluator.storage.estimators["target"]["scores"].policy_state = state
    evaluator.save(tmp_path / "file")
    loaded = Evaluator.load(tmp_path / "file", Coin()).storage
    assert loaded.episodes.digest == 2**64 - 3
    assert repr(loaded.estimators["target"]["scores"].policy_state) == repr(state | {"array": 0.5})
    state["other"] = object()
    with pytest.raises(TypeError, match="cannot be saved"):
        evaluator.save(tmp_path / "file")


def test_the_file_names_no_class(tmp_path):
    fed(lake_evaluator(), lake_data(100)).save(tmp_path / "file")
    with np.load(tmp_path / "file") as archive:
        assert json.dumps(json.loads(archive["header"].tobytes(), parse_constant=str.lower)["state"]).islower()


def test_a_saved_history_keeps_which_guards_cancel_in_a_difference(tmp_path):
    targets = {"left": np.zeros(16, int), "nearly": np.eye(16, dtype=int)[14]}
    callback = PolicyEvaluationCallback(targets, seed=0, eval_env=False)
    quick_ppo(LAKE, n_steps=2048).learn(2048, callback=callback)
    callback.save(tmp_path / "saved")
    loaded = PolicyEvaluationCallback.load(tmp_path / "saved", targets)

    def flags(history):
        return [getattr(guard, "for_unseen", False) for estimate in history for guard in estimate.fit.guards]

    assert any(flags(callback.history))
    assert flags(loaded.history) == flags(callback.history)
