"""A change in the env, told apart from a change in the behaviour."""

import numpy as np
import pytest
from scipy import special

from benchmarks.tasks.broken_assumptions import drifting_env, stepping_env
from sb3_obi import Transitions
from tests.helpers import RUNS, assert_covers, drift_evaluator

LIMIT = 100


def walks(n_episodes, care, rng, edge=5):
    """Each step pays 1 until the walk reaches an edge. With ``care``, the behaviour turns back as it nears one."""
    x, ups, chances = np.zeros((n_episodes, LIMIT + 1)), *np.zeros((2, n_episodes, LIMIT))
    for t in range(LIMIT):
        chances[:, t] = special.expit(-care * x[:, t])
        ups[:, t] = rng.random(n_episodes) < chances[:, t]
        x[:, t + 1] = x[:, t] + 2 * ups[:, t] - 1
    ends = np.abs(x[:, 1:]) >= edge
    kept = np.cumsum(ends, axis=1) - ends == 0
    here, there, last = x[:, :-1][kept, None], x[:, 1:][kept, None], kept.nonzero()[1] == LIMIT - 1
    log_probs = np.log(np.where(ups, chances, 1 - chances)[kept])
    return Transitions(here, ups[kept].astype(int), np.ones(len(here)), there, ends[kept], last, log_probs)


def followed(*stages, seed, **settings):
    """For a fair coin as the target. A stage is a number of episodes, the behaviour's care and the edge."""
    evaluator, rng = drift_evaluator(**settings), np.random.default_rng(seed)
    for n_episodes, care, edge in stages:
        evaluator.update(walks(n_episodes, care, rng, edge))
        estimate = evaluator.report(["target"])["target"]
    return estimate


def value(edge):
    moves = (np.eye(2 * edge - 1, k=1) + np.eye(2 * edge - 1, k=-1)) / 2
    return np.linalg.inv(np.eye(len(moves)) - 0.99 * moves)[edge - 1].sum()


@pytest.mark.slow
@pytest.mark.parametrize("care", [0.6, 1])
def test_a_behaviour_that_leaves_the_target_behind_is_no_change(care):
    stages = (600, 0, 5), (100, care, 5), (100, care, 5)
    estimates = [followed(*stages, seed=seed) for seed in range(30)]
    assert [(estimate.bounded, estimate.caveat) for estimate in estimates] == [(True, None)] * 30


@pytest.mark.slow
def test_a_change_is_allowed_for_after_a_behaviour_has_come_from_far_away():
    stages = (30, 2, 5), (200, 0, 5), (150, 0, 3)
    assert_covers(value(3), (followed(*stages, seed=seed) for seed in range(RUNS)), widest=25)


@pytest.mark.slow
def test_a_change_is_allowed_for_even_as_the_behaviour_moves():
    assert_covers(value(3), (followed((600, 0, 5), (200, 0.6, 3), seed=seed) for seed in range(RUNS)), widest=25)


@pytest.mark.slow
@pytest.mark.parametrize(("sweep", "size"), [(stepping_env, 2), (drifting_env, 0.3)])
def test_a_change_too_small_to_be_sure_of_is_paid_for(sweep, size):
    """One run's reports err together, so each run gives only three, well apart."""
    pairs = [pair for seed in range(80) for pair in list(sweep(seed, size))[seed % 3 :: 3]]
    truths, estimates = zip(*(pair for pair in pairs if pair[1].bounded), strict=True)
    assert_covers(np.array(truths), estimates)


def test_a_steady_env_still_gains_from_pooling_and_more_if_that_is_stated():
    stages = [(100, 0, 5)] * 16
    alone, pooled, stated = (
        np.median([followed(*chosen, seed=seed, stationary=flag).width for seed in range(9)])
        for chosen, flag in ((stages[:1], False), (stages, False), (stages, True))
    )
    assert stated < 0.3 * alone < pooled < 0.65 * alone
