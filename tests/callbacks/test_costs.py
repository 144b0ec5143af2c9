"""The defaults that depend on how heavy the callback's work is."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_obi import PolicyEvaluationCallback
from sb3_obi.callbacks.schedule import least_gap
from tests.helpers import Bandit, Coin, quick_ppo

ATARI, VECTOR = Box(0, 255, (4, 84, 84), np.uint8), Box(-1, 1, (376,), np.float64)


def test_reports_are_rarer_for_images_and_for_many_targets():
    assert [least_gap(VECTOR, n_targets) for n_targets in (1, 3, 4, 10)] == [2048, 2048, 4096, 8192]
    assert least_gap(ATARI, 1) == 16_384


def test_the_return_keeps_fewer_steps_than_the_value():
    callback = PolicyEvaluationCallback()
    callback.init_callback(quick_ppo(Bandit(observation_space=VECTOR)))
    assert callback._training.evaluators[1].settings.history_bytes == callback.evaluator.settings.history_bytes / 4


def test_but_as_many_images_which_are_stored_once_for_both():
    callback = PolicyEvaluationCallback(history_bytes=2**23, estimator="scores")
    quick_ppo(Bandit(observation_space=ATARI), n_steps=256).learn(256, callback=callback)
    of_value, of_return = (each.storage.window for each in (callback.evaluator, callback._training.evaluators[1]))
    assert 100 < len(of_value) == len(of_return) < 256
    for first, second in zip(of_value.chunks, of_return.chunks, strict=True):
        assert np.shares_memory(first.observations, second.observations)


@pytest.mark.slow
@pytest.mark.parametrize(("log_freq", "timesteps"), [(None, {4096, 4352}), (2048, {2048, 4096, 4352})])
def test_log_freq_overrules_the_gap(log_freq, timesteps):
    callback = PolicyEvaluationCallback({name: Coin() for name in "abcd"}, log_freq, seed=0)
    quick_ppo("CartPole-v1").learn(4352, callback=callback)
    assert {estimate.timestep for estimate in callback.history} == timesteps
