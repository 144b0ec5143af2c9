"""The window gives back the steps that it took, though it stores images once."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from sb3_obi import Evaluator, Transitions
from sb3_obi.common import spaces
from tests.helpers import Coin, assert_same

IMAGE, N_ENVS, N = Box(0, 255, (1, 36, 36), np.uint8), 3, 900


@pytest.mark.parametrize("space", [IMAGE, Dict({"image": IMAGE, "speed": Box(-1, 1, (1,))})])
def test_images_come_back_as_they_went_in(space, tmp_path):
    rng, seen = np.random.default_rng(0), spaces.examples(space, N + N_ENVS)
    here, there, ends = seen[:N], seen[N_ENVS:].copy(), rng.random((2, N)) < 0.1
    there[ends.any(axis=0)] = seen[0]
    columns = spaces.unpack(space, here), rng.integers(2, size=N), rng.random(N), spaces.unpack(space, there), *ends
    data = Transitions(*columns, np.full(N, np.log(0.5)), np.arange(N) % N_ENVS)
    evaluator = Evaluator(space, Discrete(2), Coin(), seed=0, history_bytes=2**20)
    for first in range(0, N, 20):
        evaluator.update(data[first : first + 20])
    evaluator.save(tmp_path / "saved")
    loaded = Evaluator.load(tmp_path / "saved", Coin())
    assert_same(loaded.estimate(), evaluator.estimate())

    for window in (evaluator.storage.window, loaded.storage.window):
        for n_steps in (2, 101, len(window)):
            np.testing.assert_array_equal(window.last(n_steps).observations, here[-n_steps:])
            np.testing.assert_array_equal(window.last(n_steps).next_observations, there[-n_steps:])
            np.testing.assert_array_equal(window.outline(n_steps).rewards, data.rewards[-n_steps:])
        rewards = np.concatenate([part.rewards for part in window.parts(200, 70)])
        np.testing.assert_array_equal(rewards, data.rewards[-200:-70])
    learners = [
        Evaluator(space, Discrete(2), Coin(), seed=0, estimand="fixed_point", history_bytes=2**20) for _ in "ab"
    ]
    for learner, length in zip(learners, (20, N), strict=True):
        for first in range(0, N, length):
            learner.update(data[first : first + length])
    assert_same(*(learner.estimate() for learner in learners))
    chunk = evaluator.storage.window.chunks[0]
    assert np.shares_memory(chunk.observations, chunk.next_observations.frames)
    assert len(chunk.next_observations.frames) < 1.5 * len(chunk)
