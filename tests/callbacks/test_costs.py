"""The defaults that depend on how heavy the callback's work is."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_obi import PolicyEvaluationCallback
from sb3_obi.callbacks.costs import least_gap
from tests.helpers import Bandit, Coin, quick_ppo

ATARI, VECTOR = Box(0, 255, (4, 84, 84), np.uint8), Box(-1, 1, (376,), np.float64)


def test_reports_are_rarer_for_images_and_for_many_targets():
    assert [least_gap(VECTOR, n_targets) for n_targets in (1, 3, 4, 10)] == [2048, 2048, 4096, 8192]
    assert least_gap(ATARI, 1) == 16_384


@pytest.mark.parametrize(
    ("space", "given", "mebibytes"), [(VECTOR, None, (256, 64)), (ATARI, None, (128, 64)), (ATARI, 2**29, (512, 256))]
)
def test_fewer_images_are_kept_unless_more_are_asked_for(space, given, mebibytes):
    callback = PolicyEvaluationCallback(history_bytes=given)
    callback.init_callback(quick_ppo(Bandit(observation_space=space)))
    evaluators = callback.evaluator, callback._watch.episodes.evaluator
    assert tuple(each.settings.history_bytes // 2**20 for each in evaluators) == mebibytes


@pytest.mark.slow
@pytest.mark.parametrize(("log_freq", "timesteps"), [(None, {4096, 4352}), (2048, {2048, 4096, 4352})])
def test_log_freq_overrules_the_gap(log_freq, timesteps):
    callback = PolicyEvaluationCallback({name: Coin() for name in "abcd"}, log_freq, seed=0)
    quick_ppo("CartPole-v1").learn(4352, callback=callback)
    assert {estimate.timestep for estimate in callback.history} == timesteps
