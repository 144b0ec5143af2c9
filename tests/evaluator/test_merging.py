from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.tasks.simulate import Simulator
from sb3_obi import EpsilonGreedy, Evaluator, Polynomial, compare, exact_value, merge, optimal_q_table
from sb3_obi.evaluator.saving import files
from tests.helpers import (
    LAKE,
    RUNS,
    SEPSIS,
    STATED,
    Coin,
    Drift,
    assert_all_hold,
    assert_covers,
    assert_same,
    drift_data,
    drift_evaluator,
    fed,
    lake_data,
    lake_evaluator,
)

Q = optimal_q_table(LAKE)


def quadratic(x):
    return np.column_stack([np.ones(len(x)), x, np.square(x)])


def pooled(evaluator, parts):
    for part in parts:
        evaluator.restart()
        evaluator.update(part)
    return evaluator


def noisy(data, seed):
    return replace(data, rewards=data.rewards + np.random.default_rng(seed).normal(size=len(data)))


LAKES = [lake_data(6000, epsilon, seed) for seed, epsilon in enumerate((0.1, 0.3, 0.5, 0.7))]
DRIFTS = [drift_data(200, chance, seed) for seed, chance in enumerate((0.5, 0.45, 0.55, 0.5))]
CASES = {
    "finite": (lake_evaluator, LAKES, {}, 1e-9),
    "noisy rewards": (lake_evaluator, [noisy(data, seed) for seed, data in enumerate(LAKES)], {}, 1e-9),
    "plain return": (lake_evaluator, LAKES, {"gamma": 1, "horizon": 100}, 1e-9),
    "plug-in": (lake_evaluator, LAKES, {"interval": "plugin"}, 1e-9),
    "traces": (lake_evaluator, LAKES, {"trace_decay": 0.5, "estimand": "fixed_point"}, 1e-6),
    "fixed point": (drift_evaluator, DRIFTS, {"features": quadratic, "estimand": "fixed_point"}, 1e-6),
    "own features": (drift_evaluator, DRIFTS, {"features": quadratic}, 0.05),
    "default features": (drift_evaluator, DRIFTS, {}, 0.1),
}


@pytest.mark.parametrize("name", CASES)
def test_saved_summaries_with_one_seed_merge_into_the_pooled_estimate(name, tmp_path):
    make, parts, settings, tolerance = CASES[name]
    settings = settings | {"n_bootstrap": 1000}
    for number, part in enumerate(parts):
        fed(make(**settings), part).summary().save(tmp_path / f"{number}.obi")
    target = Coin() if make is drift_evaluator else None
    merged = merge(sorted(tmp_path.iterdir()), target, settings.get("features")).estimate()
    whole = pooled(make(**settings), parts).estimate()
    assert merged.n_transitions == whole.n_transitions
    assert abs(merged.value - whole.value) <= tolerance * whole.std_error
    assert merged.std_error == pytest.approx(whole.std_error, rel=0.12)
    assert merged.width == pytest.approx(whole.width, rel=0.15)


def test_sites_whose_data_are_nearly_alike_still_get_independent_weights():
    data = lake_data(8000)
    merged = merge(
        [fed(lake_evaluator(n_bootstrap=1000), replace(data, rewards=data.rewards + 1e-9 * n)) for n in range(4)]
    ).estimate()
    alone = fed(lake_evaluator(n_bootstrap=1000), data).estimate()
    assert merged.std_error == pytest.approx(alone.std_error / 2, rel=0.12)


def test_a_summary_holds_no_observation(tmp_path):
    data = drift_data(100, 0.5, seed=0)
    site, observed = fed(drift_evaluator(features=quadratic, trace_decay=0.5), data), data.observations.astype("f4")

    def leaks(evaluator):
        evaluator.save(tmp_path / "file")
        with np.load(tmp_path / "file") as archive:
            arrays = [archive[name] for name in archive if archive[name].dtype.kind == "f"]
        return sum(np.isin(observed, array.astype("f4")).sum() for array in arrays)

    assert leaks(site) >= len(data)
    # The least and greatest rewards are kept, and chance matches a few numbers more.
    assert leaks(site.summary()) < 10


def test_merging_leaves_the_sites_alone_and_can_be_repeated():
    sites = [fed(lake_evaluator(seed=seed), part) for seed, part in enumerate(LAKES)]
    before, at_once = [site.estimate() for site in sites], merge(sites).estimate()
    in_stages = merge([merge(sites[2:]), lake_evaluator(), merge(sites[:2])]).estimate()
    carried_on = pooled(merge(sites[:2]), LAKES[2:]).estimate()
    for site, estimate in zip(sites, before, strict=True):
        assert_same(site.estimate(), estimate)
    for other in (in_stages, carried_on):
        assert (other.value, other.n_transitions) == (pytest.approx(at_once.value), 24_000)
        assert other.width == pytest.approx(at_once.width, rel=0.25)


def test_merged_targets_stay_paired():
    policies = {"a": EpsilonGreedy(Q, 0.25), "b": EpsilonGreedy(Q, 0.3)}
    a, b = merge([fed(lake_evaluator(policies), part) for part in LAKES]).estimates().values()
    assert compare(a, b).width < 0.5 * a.width


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: lake_evaluator(gamma=0.9), "gamma, 0.9 against 0.99"),
        (lambda: lake_evaluator(EpsilonGreedy(Q, 0.1)), "the target 'target'"),
        (lambda: lake_evaluator({"mine": Q}), "names in target"),
        (lambda: lake_evaluator(features=quadratic), "features"),
        (lambda: lake_evaluator(n_bootstrap=50), "n_bootstrap"),
        (lambda: lake_evaluator(interval="plugin"), "interval"),
        (lambda: lake_evaluator(step_size=Polynomial()), "scalar steps"),
        (lambda: Evaluator(spaces.MultiDiscrete([4, 4]), spaces.Discrete(4), Q), "observation_space"),
        (lambda: fed(lake_evaluator(seed=1), LAKES[0][:5000]), "repeats data"),
    ],
    ids=range(9),
)
def test_evaluators_that_disagree_are_refused(other, cause):
    with pytest.raises(ValueError, match=cause):
        merge([fed(lake_evaluator(), LAKES[0]), other()])


def test_files_made_with_other_functions_are_refused(tmp_path):
    class Unmarked(Coin):
        def fingerprint(self):
            return 0

    def merged(**second):
        for number, keywords in enumerate([{}, second]):
            site = drift_evaluator(**{"target": Unmarked(), "features": quadratic} | keywords)
            fed(site, DRIFTS[number]).summary().save(tmp_path / str(number))
        return merge([tmp_path / "0", tmp_path / "1"], Unmarked(), quadratic)

    assert merged().estimate().bounded
    with pytest.raises(ValueError, match="disagrees on features"):
        merged(features=lambda x: quadratic(np.abs(x)))
    with pytest.raises(ValueError, match="disagrees on the target"):
        merged(target=Unmarked(0.6))


@pytest.mark.slow
def test_many_small_sites_cover_off_policy():
    def estimate(seed):
        sites = [fed(drift_evaluator(Coin(0.55), n_bootstrap=50), drift_data(15, 0.5, 99 * seed + k)) for k in range(8)]
        return merge(sites).estimate()

    assert_covers(Drift.value(0.55, 0.99), map(estimate, range(RUNS)))


def test_a_site_far_from_the_target_counts_like_any_other():
    parts = [drift_data(200, chance, 0) for chance in (0.9, 0.3)]
    near, far = (fed(drift_evaluator(Coin(0.9)), part) for part in parts)
    merged = merge([far, near]).estimate()
    assert merged.width > 2 * near.estimate().width
    assert_all_hold(Drift.value(0.9, 0.99), [merged])
    assert not merge([fed(drift_evaluator(Coin(1.0)), drift_data(200, 0.05, 0))]).estimate().bounded


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "gamma"), [(0.25, 0.99), (0, 0.99), (0.25, 1)])
def test_hidden_state_is_allowed_for_across_sites(epsilon, gamma):
    env, q = gym.make(SEPSIS, p_diabetes=0.2), optimal_q_table(SEPSIS)
    policy, behavior = EpsilonGreedy(q, epsilon), EpsilonGreedy(q, 0.25).source.probabilities
    simulator, truth, settings = Simulator(env), exact_value(env, policy, gamma), {"gamma": gamma, "horizon": 200}

    def make():
        return Evaluator(env.observation_space, env.action_space, policy, seed=0, **settings)

    data = [[simulator.sample(behavior, 10_000, 10 * seed + k) for k in range(5)] for seed in range(10)]
    estimates = [merge([fed(make(), part) for part in parts]).estimate() for parts in data]
    ratios = [
        estimate.width / pooled(make(), parts).estimate().width for estimate, parts in zip(estimates, data, strict=True)
    ]
    assert np.median(ratios) == pytest.approx(1, abs=0.2)
    assert_all_hold(truth, estimates)
    blind = merge([fed(make(), replace(part, behavior_log_probs=None)) for part in data[0]]).estimate()
    assert "Only the chances of the actions taken" in blind.note


def test_a_file_from_a_gpu_opens_without_one(tmp_path):
    evaluator = fed(lake_evaluator(), lake_data(500))
    files.write(
        tmp_path / "file",
        "Evaluator",
        evaluator.state() | {"settings": evaluator.state()["settings"] | {"device": "cuda:99"}},
    )
    assert Evaluator.load(tmp_path / "file").estimate().value == evaluator.estimate().value


def test_a_missing_gpu_is_named():
    with pytest.raises(ValueError, match="no such GPU"):
        drift_evaluator(device="cuda:99")


def test_a_site_whose_episodes_begin_elsewhere_is_never_just_dropped():
    def site(chance, shift):
        data = drift_data(300, chance, seed=shift)
        moved = replace(data, observations=data.observations + shift, next_observations=data.next_observations + shift)
        return fed(drift_evaluator(Coin(0.9)), replace(moved, rewards=data.rewards + shift))

    home, truth = site(0.9, 0), Drift.value(0.9, 0.99) + 5 / (1 - 0.99 * 0.95) / 2
    assert truth not in home.estimate()
    assert truth in merge([home, site(0.7, 5)]).estimate()
    assert not merge([home, site(0.05, 5)]).estimate().bounded


def test_sites_too_small_to_test_are_not_taken_to_be_markov():
    data = replace(lake_data(4000), behavior_log_probs=None)
    parts = np.split(np.arange(4000), np.flatnonzero(data.terminated)[:-1] + 1)
    sites = [fed(lake_evaluator(n_bootstrap=20), data[rows[:12]]) for rows in parts]
    assert "too small to show" in merge(sites).estimate().note


@pytest.mark.parametrize("order", [1, -1])
def test_what_one_site_has_stated_holds_for_all(order):
    large, small = lake_data(20_000), lake_data(1500, seed=1)
    mixed = merge([fed(lake_evaluator(**STATED), large), fed(lake_evaluator(), small)][::order]).estimate()
    stated = merge([fed(lake_evaluator(**STATED), part) for part in (large, small)][::order]).estimate()
    assert_same(mixed, stated)
