"""The bare solver and the TD family, against dense transcriptions of their systems."""

import numpy as np
import pytest

from benchmarks.tasks.simulate import two_state_chain
from sb3_obi import Constant, LinearSolver, Polynomial
from sb3_obi.core.methods import METHODS, Sample
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.lsa.matrix_gain import MatrixGain
from sb3_obi.lsa.observations import Rows
from sb3_obi.lsa.path import segment_of
from sb3_obi.lsa.scalar_gain import ScalarGain
from sb3_obi.lsa.weights import Segments, Weights
from tests.helpers import RUNS, assert_covers

N, D, KAPPA = 300, 4, 0.7
WEIGHTS, BLOCKS = Weights(seed=5, n_columns=7), np.arange(N) // 9


def problem(one_hot):
    rng = np.random.default_rng(0)
    states = rng.integers(D, size=(2, N))
    dense = np.eye(D)[states] if one_hot else rng.normal(size=(2, N, D)) / 2
    rows = [Rows.one_hot(s, D) for s in states] if one_hot else [Rows.dense(phi) for phi in dense]
    return dense, Sample(*rows, rng.normal(size=N), 0.9 * (rng.random(N) > 0.1), rng.choice([0, 0.5, 2], N))


def dense_system(method, phi, next_phi, reward, discount, ratio):
    a, b, c = ratio * np.outer(phi, phi - discount * next_phi), ratio * reward * phi, np.outer(phi, phi)
    if method == "td":
        return a, b
    top = [a, discount * ratio * np.outer(next_phi, phi)] if method == "tdc" else [0 * a, -a.T]
    bottom = [KAPPA * a, KAPPA * (np.eye(D) if method == "gtd1" else c)]
    return np.block([top, bottom]), np.concatenate([b * (method == "tdc"), KAPPA * b])


def systems(method, dense, s):
    return [dense_system(method, *step) for step in zip(*dense, s.reward, s.discount, s.ratio, strict=True)]


@pytest.mark.parametrize("step_size", [Polynomial(0.5, 0.6, t0=3, burn_in=120), Constant(0.05)])
@pytest.mark.parametrize("one_hot", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_scalar_steps_match_a_dense_loop(method, one_hot, step_size):
    dense, sample = problem(one_hot)
    observations = METHODS[method](sample, KAPPA)
    gain = ScalarGain(np.ones(observations.u[0].dim), step_size, WEIGHTS)
    for part in (slice(0, 100), slice(100, N)):
        gain.update(observations[part], BLOCKS[part])

    weights = np.column_stack([np.ones(N), 1 + WEIGHTS.signs(BLOCKS)])
    theta, path = np.ones((observations.u[0].dim, 8)), []
    for t, (a, b) in enumerate(systems(method, dense, sample), start=1):
        alpha = 0.05 if isinstance(step_size, Constant) else 0.5 * (t + 3) ** -0.6
        theta = theta + alpha * weights[t - 1] * (b[:, None] - a @ theta)
        path.append(theta)
    average = np.mean(path[step_size.burn_in :], axis=0)
    np.testing.assert_allclose(gain.ensemble().theta, average[:, 0], atol=1e-12)
    np.testing.assert_allclose(gain.ensemble().replicates, average[:, 1:].T, atol=1e-12)


@pytest.mark.parametrize("one_hot", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_the_matrix_gain_on_td_matches_a_dense_solve_of_every_method(method, one_hot):
    dense, sample = problem(one_hot)
    gain = MatrixGain(D, WEIGHTS)
    gain.update(METHODS["td"](sample, KAPPA), BLOCKS)
    a, b = map(np.array, zip(*systems(method, dense, sample), strict=True))
    theta = np.linalg.solve(a.sum(0), b.sum(0))
    replicates = theta + np.linalg.solve(a.sum(0), (b - a @ theta).T @ WEIGHTS.signs(BLOCKS)).T
    np.testing.assert_allclose(gain.ensemble(gain.system()).replicates, replicates[:, :D], atol=1e-9)


def test_one_step_worked_by_hand():
    solver = LinearSolver(2, step_size=Constant(0.5, theta0=[1, 1]), n_bootstrap=50, seed=0)
    solver.update(u=[[1, 0]], v=[[1, -0.5]], r=[2])
    # δ = 2 − (1 − 0.5) = 1.5, so θ₀ moves by 0.75 times a weight of 0, 1 or 2.
    assert solver.theta.tolist() == [1.75, 1]
    assert set(solver.ensemble()[:, 0].tolist()) == {1, 2.5}


def test_weights_have_mean_one_variance_one_and_no_correlation():
    signs = Weights(3, 200).signs(np.arange(20_000))
    assert set(np.unique(signs)) == {-1, 1}
    assert np.abs(signs.mean(axis=0)).max() < 0.03
    assert np.abs(np.corrcoef(signs.T) - np.eye(200)).max() < 0.04
    assert abs(np.mean(signs[1:] * signs[:-1])) < 0.002


def test_intervals_follow_their_definitions():
    deviations = np.random.default_rng(0).exponential(size=5000) - 1
    quantile, se, auto = (IntervalRule(kind, 0.9)(3.0, deviations, 10**9) for kind in ("quantile", "se", "auto"))
    np.testing.assert_allclose([quantile.lower, quantile.upper], 3 + np.percentile(deviations, [5, 95]))
    np.testing.assert_allclose([se.lower, se.upper], 3 + np.array([-1.645, 1.645]) * deviations.std(), rtol=1e-3)
    assert (auto.lower, auto.upper) == (se.lower, quantile.upper)


@pytest.mark.slow
@pytest.mark.parametrize("interval", ["auto", "quantile", "se"])
@pytest.mark.parametrize("step_size", [None, Polynomial(0.5, burn_in=2000)])
def test_block_weights_cover_under_markov_noise(step_size, interval):
    def estimates(weights, n_runs):
        for seed in range(n_runs):
            solver = LinearSolver(1, step_size=step_size, weights=weights, interval=interval, seed=seed)
            solver.update(*two_state_chain(seed, 20_000))
            yield solver.estimate([1])

    assert_covers(0.392157, estimates("block", RUNS), level=0.92 if interval == "quantile" else 0.95)
    assert sum(each.lower <= 0.392157 <= each.upper for each in estimates("step", 100)) < 70


@pytest.mark.parametrize("step_size", [None, Polynomial(0.5)])
def test_batching_and_looking_change_nothing(step_size):
    data = two_state_chain(0, 5000)
    whole, pieces = (LinearSolver(1, step_size=step_size, seed=0) for _ in range(2))
    whole.update(*data)
    for first in range(0, 5000, 777):
        pieces.update(*(column[first : first + 777] for column in data))
        pieces.estimate([1])
    np.testing.assert_array_equal(whole.ensemble(), pieces.ensemble())


def test_only_determined_combinations_get_an_interval():
    x = np.random.default_rng(0).normal(size=(500, 1)) * [1e-6, 1e-6, 0]
    solver = LinearSolver(3, seed=0)
    solver.update(x, x, 2e6 * x[:, 0])
    assert solver.estimate([1, 1, 0]).value == pytest.approx(2e6)
    assert np.isfinite(solver.estimate([1, 1, 0]).upper)
    assert solver.estimate([1, 0, 0]).upper == solver.estimate([0, 0, 1]).upper == np.inf


@pytest.mark.parametrize(
    ("change", "message"),
    [({"u": [[1, 2]]}, "u must have shape"), ({"r": [np.nan]}, "r has NaN"), ({"blocks": [1, 2]}, "blocks must")],
)
def test_bad_observations_are_refused(change, message):
    solver = LinearSolver(1)
    with pytest.raises(ValueError, match=message):
        solver.update(**{"u": [[1]], "v": [[1]], "r": [1]} | change)
    assert solver.n_steps == 0


def test_every_step_has_a_segment_even_if_the_first_have_no_block():
    blocks = np.array([-1, -1, 0, 0, 5000, 5000, -1])
    columns = Segments.from_seed(0, 0).columns(blocks)
    assert len(columns) == len(blocks)
    assert columns[2:6].tolist() == segment_of(blocks[2:6]).tolist()
