"""The window gives back the steps that it took, though it stores images once."""

import copy
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from sb3_obi import Evaluator, Transitions
from sb3_obi.common import spaces
from tests.helpers import Coin, assert_same

IMAGE, N_ENVS, N = Box(0, 255, (1, 36, 36), np.uint8), 3, 900


def steps_in(space):
    rng, seen = np.random.default_rng(0), spaces.examples(space, N + N_ENVS)
    here, there, ends = seen[:N], seen[N_ENVS:].copy(), rng.random((2, N)) < 0.1
    there[ends.any(axis=0)] = seen[0]
    columns = spaces.unpack(space, here), rng.integers(2, size=N), rng.random(N), spaces.unpack(space, there), *ends
    return Transitions(*columns, np.full(N, np.log(0.5)), np.arange(N) % N_ENVS), here, there


def fed_in_parts(space, data, length, **settings):
    evaluator = Evaluator(space, Discrete(2), Coin(), seed=0, history_bytes=2**20, **settings)
    for first in range(0, N, length):
        evaluator.update(data[first : first + length])
    return evaluator


@pytest.mark.parametrize("features", [None, lambda images: images.mean(axis=(1, 2))])
def test_td_reads_the_successors_however_they_were_stored(features):
    data = steps_in(IMAGE)[0]
    assert_same(*(fed_in_parts(IMAGE, data, n, estimand="fixed_point", features=features).estimate() for n in (20, N)))


@pytest.mark.parametrize("space", [IMAGE, Dict({"image": IMAGE, "speed": Box(-1, 1, (1,))})])
def test_images_come_back_as_they_went_in(space, tmp_path):
    data, here, there = steps_in(space)
    evaluator = fed_in_parts(space, data, 20)
    evaluator.save(tmp_path / "saved")
    loaded = Evaluator.load(tmp_path / "saved", Coin())
    assert_same(loaded.estimate(), evaluator.estimate())

    for window in (evaluator.storage.window, loaded.storage.window, copy.deepcopy(evaluator.storage.window)):
        for n_steps in (2, 101, len(window)):
            np.testing.assert_array_equal(window.last(n_steps).observations, here[-n_steps:])
            np.testing.assert_array_equal(window.last(n_steps).next_observations, there[-n_steps:])
            np.testing.assert_array_equal(window.outline(n_steps).rewards, data.rewards[-n_steps:])
        rewards = np.concatenate([part.rewards for part in window.parts(200, 70)])
        np.testing.assert_array_equal(rewards, data.rewards[-200:-70])
        chunk = window.chunks[0]
        assert np.shares_memory(chunk.observations, chunk.next_observations.frames)
        assert len(chunk.next_observations.frames) < 1.5 * len(chunk)


def test_windows_share_no_images_that_differ():
    data, here, _ = steps_in(IMAGE)
    other = replace(data, observations=255 - data.observations, next_observations=255 - data.next_observations)
    own, theirs = (fed_in_parts(IMAGE, each, 20).storage.window for each in (data, other))
    own.share_with(theirs)
    np.testing.assert_array_equal(own.last(200).observations, here[-200:])


def test_windows_that_forget_unlike_amounts_go_on_sharing():
    data = steps_in(IMAGE)[0]
    first, second = (fed_in_parts(IMAGE, data[:500], 20) for _ in range(2))
    for evaluator, n_steps in ((first, 190), (second, 251)):
        evaluator.storage.keep_only(n_steps, list(evaluator.targets.values()))
        evaluator.update(data[500:])
    first.storage.window.share_with(second.storage.window)
    assert np.shares_memory(first.storage.window.chunks[-1].observations, second.storage.window.chunks[-1].observations)


@pytest.mark.parametrize("space", [IMAGE, Discrete(5)])
def test_stored_steps_go_with_their_evaluator_without_waiting_for_a_collection(space):
    evaluator = fed_in_parts(space, steps_in(space)[0], N)
    gc.disable()
    try:
        evaluator.estimate()
        window = weakref.ref(evaluator.storage.window)
        del evaluator
        assert window() is None
    finally:
        gc.enable()
