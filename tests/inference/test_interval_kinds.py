"""Each kind of interval, through an evaluator and the callback."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.estimators.finite_coverage import CASES
from sb3_obi import (
    EpsilonGreedy,
    Evaluator,
    PolicyEvaluationCallback,
    Polynomial,
    compare,
    evaluate,
    evaluate_policies,
    exact_value,
    optimal_q_table,
)
from sb3_obi.inference import random_scaling
from tests.helpers import (
    LAKE,
    RUNS,
    Coin,
    Drift,
    assert_covers,
    assert_same,
    drift_data,
    drift_evaluator,
    events,
    fed,
    lake_data,
    lake_evaluator,
    quick_ppo,
)

KINDS, Q = ["plugin", "batch_means", "random_scaling"], optimal_q_table(LAKE)


def test_random_scaling_check_values():
    """The quantiles are those of Abadir and Paruolo; the scale was worked out in fractions."""
    levels = np.array([0.5, 0.8, 0.9, 0.95, 0.99, 0.999])
    found = [random_scaling.critical_value(error_rate) for error_rate in 1 - levels]
    np.testing.assert_allclose(found, [1.8596, 3.8749, 5.3227, 6.7473, 10.0173, 14.6590], atol=1e-4)
    assert np.quantile(random_scaling.joint_statistics(1), 0.95) ** 0.5 == pytest.approx(6.747, rel=0.02)
    for offset in (0, 1e8):
        assert random_scaling.scale_of_segments((np.array([1, 2, 4, 8]) + offset) / 4, np.ones(4)) == pytest.approx(
            367 / 512
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_coverage_on_finite_spaces(kind):
    truths, pooled = [], []
    for name in (
        "Sepsis, optimal from ε = 0.05",
        "Sepsis, optimal from uniform",
        "Hidden diabetes, on-policy, ε = 0.25",
    ):
        truth, estimates = CASES[name].run(70, interval=kind, n_bootstrap=0)
        assert not np.median([estimate.width for estimate in estimates]) > 1.6 * CASES[name].bound
        truths += [truth] * len(estimates)
        pooled += estimates
    assert_covers(truths, pooled)
    assert len(pooled[0].replicates) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_coverage_on_box_observations(kind):
    estimates = [
        fed(drift_evaluator(Coin(0.6), interval=kind), drift_data(600, 0.5, seed)).estimate() for seed in range(RUNS)
    ]
    assert_covers(Drift.value(0.6, 0.99), estimates, widest=8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step_size", [None, Polynomial()])
def test_batching_and_saving_change_nothing_and_the_guards_apply(kind, step_size, tmp_path):
    data, settings = lake_data(20_000), {"interval": kind, "n_bootstrap": 0, "step_size": step_size}
    fed(lake_evaluator(**settings), data[:7], data[7:17_000]).save(tmp_path / "file")
    estimate = fed(Evaluator.load(tmp_path / "file"), data[17_000:]).estimate()
    assert_same(estimate, fed(lake_evaluator(**settings), data).estimate())
    assert estimate.bounded
    assert 0.542026 in estimate
    assert (0.542026 in estimate.unguarded()) == (step_size is None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_differences_and_the_callback(kind, tmp_path):
    policies = {"a": EpsilonGreedy(Q, 0.2), "b": EpsilonGreedy(Q, 0.3)}
    truth = exact_value(LAKE, policies["a"]) - exact_value(LAKE, policies["b"])
    pairs = (evaluate_policies(policies, lake_data(10_000, seed=seed), interval=kind) for seed in range(RUNS))
    assert_covers(truth, (compare(*pair.values()) for pair in pairs))
    callback = PolicyEvaluationCallback(EpsilonGreedy(Q, 1), interval=kind, n_bootstrap=0)
    quick_ppo(LAKE, tensorboard_log=str(tmp_path)).learn(2048, callback=callback)
    assert events(tmp_path).Scalars("value/target/upper")[-1].value == pytest.approx(callback.estimate().upper)
    assert callback.estimate().bounded


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PolicyEvaluationCallback(interval="random_scaling"), "must not change"),
        (lambda: lake_evaluator(n_bootstrap=0), "need no ensemble"),
        (lambda: lake_evaluator(interval="plugin").ensemble(), "keeps no ensemble"),
        (lambda: lake_evaluator(interval="batch_means").update(replace(lake_data(5), groups=range(5))), "time order"),
        (lambda: evaluate(Q, lake_data(500)).restated(interval="plugin"), "evaluate again"),
        (lambda: compare(evaluate(Q, lake_data(500)), evaluate(Q, lake_data(500), interval="plugin")), "like kinds"),
        (lambda: lake_evaluator(trace_decay=0.5, method="tdc"), "needs method='td'"),
        (lambda: Polynomial(extrapolate=True), "needs a Constant"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_path_is_unbounded_once_its_target_changes():
    policy = Coin()
    evaluator = fed(drift_evaluator(policy, interval="random_scaling"), drift_data(100, 0.5, 0))
    policy.chance = 0.6
    assert "must not change" in evaluator.estimate().note


@pytest.mark.slow
def test_random_scaling_covers_when_the_behaviour_changes():
    def estimate(seed):
        evaluator = fed(lake_evaluator(interval="random_scaling"), lake_data(10_000, 0, seed))
        evaluator.restart()
        return fed(evaluator, lake_data(30_000, 1, 999 + seed)).estimate()

    truth = exact_value(LAKE, optimal_q_table(LAKE))
    assert_covers(truth, map(estimate, range(RUNS)), level=0.92)
