import math

import numpy as np
import pytest

from benchmarks.runs import federated
from benchmarks.tasks.simulate import as_frame
from sb3_obi import (
    Constant,
    EpsilonGreedy,
    Polynomial,
    compare,
    evaluate_federated,
    exact_value,
    local_sgd,
    optimal_q_table,
)
from sb3_obi.inference import random_scaling
from tests.helpers import LAKE, RUNS, Coin, Drift, assert_covers, drift_data, lake_data

Q = optimal_q_table(LAKE)


@pytest.mark.parametrize(
    ("growth", "rounds", "expected"),
    [(0, range(1, 101), 6.750), (1 / 3, range(1, 101), 6.448), (1 / 2, range(41, 401), 6.472), (0, range(5000), 6.747)],
    ids=range(4),
)
def test_critical_values_are_those_of_the_schedule(growth, rounds, expected):
    steps = tuple(math.ceil(m**growth - 1e-9) for m in rounds)
    assert random_scaling.critical_value_of_rounds(0.05, steps) == pytest.approx(expected, abs=1e-3)


def test_the_scale_weighs_rounds_by_their_steps():
    path = np.array([[1.0, 2, 4, 8]])
    assert random_scaling.scale_of_rounds(path - path.mean(), np.arange(1, 5)).item() == pytest.approx(569 / 800)


def test_rounds_match_a_plain_transcription():
    """Each log is one episode over and over, so that shuffling leaves it alone."""
    episodes = [lake_data(3000, 0.1, seed) for seed in range(2)]
    ends = [np.flatnonzero(data.terminated | data.truncated) for data in episodes]
    won = [np.flatnonzero(data.rewards[end[1:]])[0] for data, end in zip(episodes, ends, strict=True)]
    rows = [
        np.resize(np.arange(end[k], end[k + 1]) + 1, 60 * (end[k + 1] - end[k]) * 10)
        for end, k in zip(ends, won, strict=True)
    ]
    logs, weights = [data[kept] for data, kept in zip(episodes, rows, strict=True)], np.array([0.25, 0.75])
    theta, path, first = np.zeros(16), [], 0
    for m in range(1, 31):
        n_steps, local = math.ceil(20 * m**0.5 - 1e-9), []
        starts = [np.roll(log.terminated | log.truncated, 1)[first : first + n_steps].sum() / n_steps for log in logs]
        path.append((theta[0], *starts))
        for log in logs:
            own = theta.copy()
            for t in range(first, first + n_steps):
                ratio = (log.actions[t] == Q[log.observations[t]].argmax()) / np.exp(log.behavior_log_probs[t])
                outcome = log.rewards[t] + 0.9 * ~log.terminated[t] * own[log.next_observations[t]]
                own[log.observations[t]] += (
                    0.5 * m ** (-2 / 3) * 20 / n_steps * ratio * (outcome - own[log.observations[t]])
                )
            local.append(own)
        theta, first = weights @ local, first + n_steps
    values, *starts = np.array(path[6:]).T
    estimate = evaluate_federated(Q, logs, n_rounds=30, local_steps=20, growth=0.5, gamma=0.9, client_weights=[1, 3])
    assert estimate.value == pytest.approx(weights @ [np.average(values, weights=each) for each in starts], rel=1e-9)


@pytest.mark.slow
def test_intervals_cover():
    estimates = [*federated.runs(range(100), 4, 100, 200, 0), *federated.runs(range(100, 200), 4, 100, 30, 0.5)]
    assert max(estimate.width for estimate in estimates) < 0.2
    assert_covers(exact_value(federated.ENV, federated.TARGET, federated.GAMMA), estimates)


def test_iterates_that_have_not_arrived_say_so():
    estimate = evaluate_federated(Q, [LAKE] * 2, n_rounds=50, local_steps=50)
    assert not estimate.bounded
    assert "not arrived" in estimate.note
    assert exact_value(LAKE, Q) not in estimate.unguarded()


def test_actions_that_no_client_takes_widen_the_interval():
    target, behavior = EpsilonGreedy(federated.Q, 0.8), EpsilonGreedy(federated.Q, 0)
    estimate = evaluate_federated(target, [federated.ENV], behavior, n_rounds=40, gamma=0.7)
    assert estimate.bounded
    assert exact_value(federated.ENV, target, 0.7) in estimate
    assert exact_value(federated.ENV, target, 0.7) not in estimate.unguarded()


def test_features_give_the_fixed_point_and_differences_are_paired():
    def estimate(chance):
        logs, keywords = [drift_data(1200, 0.5, seed) for seed in range(3)], {"n_rounds": 100, "gamma": 0.7}
        keywords |= {"observation_space": Drift().observation_space, "action_space": Drift.action_space}
        features, step_size = lambda x: np.hstack([np.ones_like(x), x]), Polynomial(0.1)
        return evaluate_federated(Coin(chance), logs, features=features, step_size=step_size, **keywords)

    first, second = estimate(0.55), estimate(0.5)
    assert "fixed point" in str(first)
    assert Drift.value(0.55, 0.7) in first.restated(0.99)
    assert first.width < 0.5
    difference = compare(first, second, confidence_level=0.99)
    assert difference.bounded
    assert Drift.value(0.55, 0.7) - Drift.value(0.5, 0.7) in difference


def quadratic_loss(centre, curvature):
    return lambda theta, rng: curvature * (theta - centre - rng.normal(size=2))


@pytest.mark.slow
def test_local_sgd_covers_the_minimum_of_the_weighted_losses():
    gradients = [quadratic_loss(np.array([1, 0]), 1.0), quadratic_loss(np.array([3, 0]), 2.0)]
    options = {"client_weights": [3, 1], "n_rounds": 200, "local_steps": 4}
    estimates = [local_sgd(gradients, [0, 5], seed=seed, **options).estimate([1, 0]) for seed in range(RUNS)]
    assert_covers((3 * 1 + 2 * 3) / (3 + 2), estimates, widest=0.5)


@pytest.mark.parametrize(("alpha", "cause"), [(1e-5, "not arrived"), (3.0, "diverged")])
def test_local_sgd_says_why_it_has_no_interval(alpha, cause):
    estimate = local_sgd([quadratic_loss(1, 1.0)], [0, 0], n_rounds=30, step_size=Constant(alpha)).estimate([1, 0])
    assert (estimate.lower, estimate.upper) == (-np.inf, np.inf)
    assert cause in estimate.note


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"clients": LAKE}, "list of envs or logs"),
        ({"clients": []}, "at least one client"),
        ({"clients": [LAKE, "obi/Sepsis-v0"]}, "share their spaces"),
        ({"clients": [LAKE, lake_data(100)]}, "client 1 ran out of data"),
        ({"clients": [lake_data(900)[np.random.default_rng(0).permutation(900)]]}, "time order"),
        ({"clients": [as_frame(lake_data(900)).assign(group=1)]}, "groups have no place"),
        ({"client_weights": [1, -1]}, "client_weights"),
        ({"behavior": {5: Q}}, "behavior applies only"),
        ({"n_rounds": 10}, "n_rounds must leave"),
        ({"growth": 1}, "growth"),
        ({"gamma": 1}, "gamma below 1"),
    ],
    ids=range(11),
)
def test_bad_requests_are_refused(keywords, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        evaluate_federated(Q, **{"clients": [LAKE, LAKE]} | keywords)


def test_a_log_sorted_by_outcome_is_read_fairly():
    frame = as_frame(lake_data(120_000, 0.1))
    frame = frame.assign(won=frame.groupby("episode").reward.transform("sum")).sort_values("won", kind="stable")
    estimate = evaluate_federated(Q, [frame], gamma=0.9, n_rounds=100, local_steps=600)
    assert estimate.width < 0.1
    assert exact_value(LAKE, Q, 0.9) in estimate
